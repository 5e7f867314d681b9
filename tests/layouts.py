"""The same values under other strides."""

import random

import torch


def stored_as(array, *order):
    """The same values, with the axes laid out in memory in this order."""
    return (
        array.permute(order).contiguous().permute([order.index(axis) for axis in range(array.ndim)])
    )


def inside_nans(array, offset=0, padding=None):
    """The same values in a larger buffer, everything else in which is NaN."""
    padding = padding or [0] * array.ndim
    shape = torch.Size(extent + extra for extent, extra in zip(array.shape, padding, strict=True))
    buffer = array.new_full((shape.numel() + offset + 64,), torch.nan)
    view = buffer[offset : offset + shape.numel()].view(shape)[tuple(map(slice, array.shape))]
    return view.copy_(array)


LAYOUTS = {
    "heads_first": lambda x: stored_as(x, 0, 2, 1, 3),
    "seq_first": lambda x: stored_as(x, 1, 0, 2, 3),
    "dim_outside_seq": lambda x: stored_as(x, 0, 2, 3, 1),
    "offset_1": lambda x: inside_nans(x, 1),
    "offset_2": lambda x: inside_nans(x, 2),
    "offset_3": lambda x: inside_nans(x, 3),
    "aligned_padding": lambda x: inside_nans(x, padding=(1, 9, 1, 8)),
    "odd_padding": lambda x: inside_nans(x, padding=(0, 1, 0, 1)),
    "every_other_element": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}


def in_random_layout(array):
    order = random.sample(range(array.ndim), array.ndim)
    if random.random() < 0.8:
        order.sort(key=lambda axis: axis == array.ndim - 1)
    padding = [random.choice([0, 0, 1, 8]) for _ in order]
    stored = inside_nans(array.permute(order), random.choice([0, 0, 0, 1, 2, 3]), padding)
    return stored.permute([order.index(axis) for axis in range(array.ndim)])
