"""Linear attention on arrays with any strides, offsets and framework."""

from functools import partial

import numpy as np
import pytest
import torch

import attnkit
from layouts import inside_nans
from linear_cases import (
    EACH_KERNEL,
    FLOATS,
    Expected,
    check_linear,
    draw,
    draw_upstream,
)
from targets import Target, on


def _heads_first(array):
    return array.transpose(1, 2).contiguous().transpose(1, 2)


def _last_axes_swapped(array):
    return array.mT.contiguous().mT


def _amid_nans(array, offset):
    memory = array.new_full((array.numel() + 8192,), torch.nan)
    return memory[offset : offset + array.numel()].view(array.shape).copy_(array)


def _padded_rows(array):
    return inside_nans(array, padding=[0] * (array.ndim - 1) + [8])


LAYOUTS = {
    "heads first": _heads_first,
    "last axes swapped": _last_axes_swapped,
    "padded rows": _padded_rows,
    "broadcast batch": lambda array: array[:1].expand_as(array),
    **{f"offset {offset}": partial(_amid_nans, offset=offset) for offset in range(4)},
}


@on(EACH_KERNEL)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts(target, layout):
    arguments = draw(target, 100)
    upstream = tuple(map(LAYOUTS[layout], draw_upstream(arguments)))
    arguments |= {name: LAYOUTS[layout](x) for name, x in arguments.items() if name != "slope"}
    arguments["slope"] = arguments["slope"].repeat_interleave(2)[::2]
    check_linear(arguments, upstream)


@on(EACH_KERNEL)
def test_gradients_of_stride_zero(target):
    arguments = draw(target, 100)
    check_linear(arguments, [d.new_ones(()).expand_as(d) for d in draw_upstream(arguments)])


@on([Target("cuda", "bf16", 128), Target("cuda", "bf16", 40)])
def test_offsets_above_two_to_the_31(target):
    arguments = draw(target, 70)
    memory = torch.empty(2**31 + 2**20, dtype=target.dtype, device=target.device)
    for at, name in enumerate("qkv"):
        array = arguments[name]
        far = memory.as_strided(array.shape, (2**31, *array.stride()[1:]), at * 2**18)
        arguments[name] = far.copy_(array)
    check_linear(arguments)


@on([Target("cpu", dtype, 20) for dtype in ("fp16", "fp32", "fp64")])
@pytest.mark.parametrize("return_gate_grads", [False, True])
def test_numpy(target, return_gate_grads):
    arguments = draw(target, 100, v_dim=9, lengths=[30, 70]) | {"scale": 0.5}
    upstream = draw_upstream(arguments)
    # Reversed twice over, to keep the values under negative strides.
    arrays = {n: np.flip(np.flip(x.numpy()).copy()) for n, x in arguments.items() if n in FLOATS}
    arrays |= {"scale": 0.5, "cu_seqlens": [0, 30, 100]}
    d_out, d_final_state = (d.numpy() for d in upstream)
    results = attnkit.linear_attention(**arrays) + attnkit.linear_attention_backward(
        d_out, **arrays, d_final_state=d_final_state, return_gate_grads=return_gate_grads
    )
    names = ["out", "final_state", "d_q", "d_k", "d_v", "d_state"]
    names += ["d_slope", "d_log_gate"] if return_gate_grads else []
    tensors = (torch.from_numpy(x.copy()) for x in results)
    Expected(arguments, upstream).check(dict(zip(names, tensors, strict=True)))
