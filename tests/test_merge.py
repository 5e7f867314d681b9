"""Joining partial results."""

import re

import hypothesis
import numpy as np
import pytest
import torch
from hypothesis import strategies

import attnkit
from checking import Expected, assert_zero, random_d_out
from merge_cases import check_merge, partials, reference_merge, results_and_gradients
from targets import CPU, DTYPES, EACH_DEVICE, ONE_CPU, ONE_GPU, Target, on

TARGETS = CPU + [Target("cuda", dtype, 128) for dtype in DTYPES if dtype != "fp64"]
FP32 = [Target("cpu", "fp32", 24), Target("cuda", "fp32", 24)]


@on(TARGETS)
@pytest.mark.parametrize("count", [1, 2, 5, 40])
def test_results_and_gradients(target, count):
    check_merge(*partials(target, count, 2, 33, 3, target.dim))


@on([*EACH_DEVICE, FP32[1]])
@pytest.mark.parametrize(
    "shape",
    [(7,), (5, 1), (70, 3, 33), (3, 576), (2, 3, 4, 5, 6, 8), (0, 4, 8), (70_000, 8)],
    ids=str,
)
def test_any_leading_shape(target, shape):
    check_merge(*partials(target, 3, *shape))


@on(EACH_DEVICE)
def test_strided_parts(target):
    outs, lses = partials(target, 3, 2, 40, 3, 64)
    outs[0], lses[0] = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (outs[0], lses[0]))
    outs[1] = torch.cat([outs[1], outs[1]], -1)[..., 1:65].copy_(outs[1])
    outs[2] = outs[2].mT.contiguous().mT
    check_merge(outs, lses)


@on(TARGETS)
def test_an_empty_part_is_the_identity(target):
    (out,), (lse,) = partials(target, 1, 50, target.dim)
    merged = attnkit.merge([torch.zeros_like(out), out], [torch.full_like(lse, -torch.inf), lse])
    assert torch.equal(merged[0], out)
    torch.testing.assert_close(merged[1], lse)


@on(TARGETS)
def test_two_empty_parts(target):
    out = target.randn(5, target.dim).zero_()
    lse = target.randn(5, dtype=target.lse_dtype).fill_(-torch.inf)
    upstream = torch.ones_like(out), torch.ones_like(lse)
    out, lse, *gradients = results_and_gradients(attnkit.merge, [out] * 2, [lse] * 2, upstream)
    assert (lse == -torch.inf).all()
    assert_zero(out, *gradients)


@on(FP32)
def test_parts_far_apart_do_not_overflow(target):
    outs, (lse, _) = [target.randn(9, 24) for _ in range(2)], target.randn(2, 9)
    out, merged_lse = attnkit.merge(outs, [lse + 5000, lse - 5000])
    torch.testing.assert_close((out, merged_lse), (outs[0], lse + 5000))


@on(FP32)
def test_any_order_and_bracketing_gives_the_same_result(target, seed):
    outs, lses = partials(target, 8, 64, target.dim)
    expected = attnkit.merge(outs, lses)

    @hypothesis.seed(seed)
    @hypothesis.settings(max_examples=30)
    @hypothesis.given(strategies.permutations(range(8)), strategies.data())
    def merges_alike(order, data):
        parts = [(outs[at], lses[at]) for at in order]
        while len(parts) > 1:
            first = data.draw(strategies.integers(0, len(parts) - 2))
            group = slice(first, first + data.draw(strategies.integers(2, 3)))
            parts[group] = [attnkit.merge(*zip(*parts[group], strict=True))]
        torch.testing.assert_close(parts[0], expected, rtol=1e-5, atol=2e-5)

    merges_alike()


def in_pieces(k, v):
    return zip(k.split([130, 1, 169], 1), v.split([130, 1, 169], 1), strict=True)


@on(EACH_DEVICE)
def test_attention_over_pieces_of_the_keys_merges_to_the_whole(target):
    q, k, v = (x.requires_grad_() for x in target.qkv(100, 300))
    d_out = random_d_out(q, v)
    parts = [attnkit.attention(q, *piece, return_lse=True) for piece in in_pieces(k, v)]
    out, lse = attnkit.merge(*zip(*parts, strict=True))
    out.backward(d_out)
    results = {"out": out, "lse": lse, "d_q": q.grad, "d_k": k.grad, "d_v": v.grad}
    Expected(q, k, v, d_out).check(results)


@on(EACH_DEVICE)
def test_backward_over_pieces_of_the_keys_sums_to_the_whole(target):
    q, k, v = target.qkv(100, 300)
    d_out = random_d_out(q, v)
    whole = attnkit.attention(q, k, v, return_lse=True)
    parts = [attnkit.attention_backward(d_out, q, *piece, *whole) for piece in in_pieces(k, v)]
    d_q, d_k, d_v = zip(*parts, strict=True)
    results = {"d_q": torch.stack(d_q).sum(0), "d_k": torch.cat(d_k, 1), "d_v": torch.cat(d_v, 1)}
    Expected(q, k, v, d_out).check(results)


@on(ONE_CPU)
def test_numpy_arrays(target):
    outs, lses = partials(target, 3, 2, 9, 16)
    merged = attnkit.merge(np.stack(outs), np.stack(lses))
    for got, expected in zip(merged, reference_merge(outs, lses), strict=True):
        assert isinstance(got, np.ndarray)
        np.testing.assert_allclose(got, expected, atol=1e-5)


OUT, LSE = torch.zeros(3, 4), torch.zeros(3)
MANY_AXES = torch.zeros(1, 2, 3, 4, 5)


@pytest.mark.parametrize(
    ("outs", "lses", "error", "message"),
    [
        ([], [], ValueError, "outs: expected at least one partial result"),
        ([OUT, OUT], [LSE], ValueError, "lses: expected 2 arrays like outs, got 1"),
        ([OUT, OUT.T], [LSE, LSE], ValueError, "outs[1]: expected shape [3, 4], got shape [4, 3]"),
        ([OUT, OUT], [LSE, OUT], ValueError, "lses[1]: expected shape [3], got shape [3, 4]"),
        ([OUT, OUT.half()], [LSE, LSE], TypeError, "outs[1]: expected dtype float32 like outs[0]"),
        ([OUT], [LSE.half()], TypeError, "lses[0]: expected dtype float32, got float16"),
        ([OUT], [LSE.numpy()], TypeError, "lses: expected a PyTorch tensor"),
        ([MANY_AXES], [MANY_AXES[..., 0].mT], ValueError, "lses[0]: expected shape [1, 2, 3, 4]"),
    ],
)
def test_malformed_parts(outs, lses, error, message):
    with pytest.raises(error, match=re.escape(message)):
        attnkit.merge(outs, lses)


@on(ONE_GPU)
def test_mixed_devices(target):
    with pytest.raises(ValueError, match=re.escape("lses[0]: expected device cuda:0 like outs[0]")):
        attnkit.merge([OUT.to(target.device)], [LSE])
