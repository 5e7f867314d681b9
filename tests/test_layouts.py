"""Arrays with any strides give the same results."""

import pytest
import torch

import attnkit
from checking import Expected, check_attention, random_d_out
from layouts import LAYOUTS
from targets import EACH_DEVICE, USUAL, on


@on(USUAL)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_layout(target, layout):
    q, k, v = target.qkv(131, 150, heads=4, kv_heads=2)
    q, k, v, d_out = map(LAYOUTS[layout], (q, k, v, random_d_out(q, v)))
    check_attention(q, k, v, d_out=d_out, causal=layout != "aligned_padding")


@on(USUAL)
def test_each_array_in_its_own_layout(target):
    q, k, v = target.qkv(131, 150)
    d_out = LAYOUTS["seq_first"](random_d_out(q, v))
    check_attention(LAYOUTS["offset_1"](q), k, LAYOUTS["heads_first"](v), d_out=d_out)


@on(USUAL)
def test_slices_of_one_projection(target):
    check_attention(*target.randn(2, 140, 3, 4, target.dim).unbind(2), causal=True)
    check_attention(*target.randn(2, 140, 8, target.dim).split([4, 2, 2], 2), causal=True)


@on(USUAL)
@pytest.mark.parametrize("axis", range(3), ids=["batch", "seq", "heads"])
def test_expanded_keys_and_values(target, axis):
    q, k, v = target.qkv(70, 140, heads=3)
    v = v.narrow(axis, 0, 1).expand_as(v)
    # With every key alike as well, no gradient would be left to check.
    k = k if axis == 1 else k.narrow(axis, 0, 1).expand_as(k)
    check_attention(q, k, v, causal=True)


@on(USUAL)
def test_output_gradient_of_stride_0(target):
    q, k, v = (x.requires_grad_() for x in target.qkv(140))
    attnkit.attention(q, k, v, causal=True).sum().backward()
    expected = Expected(q, k, v, torch.ones_like(q), causal=True)
    expected.check({"d_q": q.grad, "d_k": k.grad, "d_v": v.grad})
    check_attention(q, k, v, d_out=target.randn(target.dim).expand_as(q))


@on(EACH_DEVICE)
def test_strides_of_axes_with_one_element_mean_nothing(target):
    arrays = target.qkv(100, batch=1, heads=1)
    check_attention(*(x.as_strided(x.shape, (3, target.dim, 7, 1)) for x in arrays))


@on(EACH_DEVICE)
def test_gradients_keep_the_memory_order_of_their_inputs(target):
    q, k, v = map(LAYOUTS["heads_first"], target.qkv(70))
    results = check_attention(q, k, v)
    assert results["d_q"].stride() == results["d_k"].stride() == q.stride()


@on(EACH_DEVICE)
@pytest.mark.parametrize("axis", [0, 1], ids=["batch", "seq"])
def test_offsets_above_2_to_the_31(target, axis):
    arrays = target.qkv(3, batch=3)
    size = arrays[0].numel()
    strides = list(arrays[0].stride())
    strides[axis] = 2**30 + 4 * size
    # The CPU maps only the pages that are touched.
    buffer = torch.empty(2**31 + 16 * size, dtype=target.dtype, device=target.device)
    spread = [
        buffer.as_strided(x.shape, strides, at * size).copy_(x) for at, x in enumerate(arrays)
    ]
    d_out = random_d_out(arrays[0], arrays[2])
    out, lse = attnkit.attention(*spread, return_lse=True)
    d_q, d_k, d_v = attnkit.attention_backward(d_out, *spread, out, lse)
    Expected(*arrays, d_out).check({"out": out, "lse": lse, "d_q": d_q, "d_k": d_k, "d_v": d_v})
