"""Rotary position embedding of a decoding step's queries and keys."""

import torch
from torch import Tensor

from attnkit.compat.flash_attn._arguments import check_axes, check_device


def checked_tables(cos: Tensor | None, sin: Tensor | None, q: Tensor) -> tuple[Tensor, Tensor]:
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin: expected both or neither, got one")
    check_axes("rotary_cos", cos, "positions", "rotary_dim / 2")
    check_axes("rotary_sin", sin, *cos.shape)
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        if not table.is_floating_point():
            raise TypeError(f"{name}: expected a float dtype, got {table.dtype}")
        check_device(name, table, q)
    if cos.shape[0] == 0 or 2 * cos.shape[1] > q.shape[-1]:
        raise ValueError(
            f"rotary_cos: expected at least 1 row and at most dim / 2 = {q.shape[-1] // 2} "
            f"columns, got shape {list(cos.shape)}"
        )
    return cos, sin


def rows_from(tables: tuple[Tensor, Tensor], first: Tensor, count: int, q: Tensor) -> Tensor:
    """The cosines and sines, `[2, batch, count, 1, pairs]`, from each sequence's `first` on."""
    positions = first[:, None, None] + torch.arange(count, device=first.device)[:, None]
    # A bad length must not read outside the tables. The attention call then fails its sequence.
    positions = positions.clamp(0, tables[0].shape[0] - 1)
    rows = torch.stack([table[positions] for table in tables])
    return rows.to(torch.promote_types(q.dtype, torch.float32))


def rotate(x: Tensor, rows: Tensor, interleaved: bool) -> Tensor:
    """Turns the leading pairs of columns in the precision of `rows`, and rounds once."""
    cos, sin = rows.unbind()
    pairs = cos.shape[-1]
    axis, shape = (-1, (pairs, 2)) if interleaved else (-2, (2, pairs))
    real, imaginary = x[..., : 2 * pairs].unflatten(-1, shape).unbind(axis)
    parts = (real * cos).addcmul(imaginary, sin, value=-1), (real * sin).addcmul(imaginary, cos)
    turned = torch.stack(parts, axis).flatten(-2).to(x.dtype)
    return turned if 2 * pairs == x.shape[-1] else torch.cat([turned, x[..., 2 * pairs :]], -1)
