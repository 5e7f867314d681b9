"""Values and sizes that have broken other attention kernels."""

import pytest
import torch

import attnkit
from checking import Expected, assert_zero, check_attention, random_d_out, run_attention
from targets import EACH_DEVICE, GPU_DIMS, INSTRUCTION_SETS, ONE_GENERAL, USUAL, Target, on

BF16 = [Target(isa, "bf16", 64) for isa in INSTRUCTION_SETS]
BF16 += [Target(backend, "bf16", dim) for backend in ("cuda", "sm80") for dim in GPU_DIMS]
WIDE_RANGE = BF16 + [Target(isa, "fp32", 128) for isa in INSTRUCTION_SETS]
WIDE_RANGE += [Target("cuda", "fp32", dim) for dim in (128, 130)]
# With USUAL, each number of slices that the sm80 kernels cut fp32 rows into.
FP32_SLICES = [Target("cuda", "fp32", dim) for dim in (64, 256)]


@on(USUAL)
def test_rows_before_the_first_key_are_empty(target):
    results = check_attention(*target.qkv(5, 2), causal=True)
    assert_zero(results["out"][:, :3], results["d_q"][:, :3])
    assert (results["lse"][:, :3] == -torch.inf).all()


@on(WIDE_RANGE)
@pytest.mark.parametrize(("query", "key"), [(32, -32), (133120, 133120), (133120, -133120)])
def test_one_key_with_a_huge_score_gives_its_value(target, query, key):
    q, k, v = target.qkv(1)
    v[0] = 133120
    out, lse = attnkit.attention(q.fill_(query), k.fill_(key), v, return_lse=True)
    assert torch.equal(out, v)
    torch.testing.assert_close(
        lse, torch.full_like(lse, query * key * target.dim**0.5), rtol=1e-5, atol=0
    )


@on([*USUAL, *(Target("cuda", "fp16", dim) for dim in (64, 128)), *FP32_SLICES])
@pytest.mark.parametrize("rise", [-100, -9, 3, 6, 9, 12, 100])
@pytest.mark.parametrize("rows", [slice(None), slice(77, 78)], ids=["all", "one"])
def test_scores_that_outgrow_each_earlier_maximum(target, rise, rows):
    q, k, v = target.qkv(130, 640, batch=1)
    q[..., 0] = 0
    q[:, rows, :, 0] = target.dim**0.5
    k[..., 0] = (rise * (2 - torch.arange(640, device=target.device) // 128))[:, None]
    check_attention(q, k, v)


@on(USUAL)
@pytest.mark.parametrize("causal", [False, True])
def test_nan_in_a_query_stays_in_its_row(target, causal):
    q, k, v = target.qkv(150)
    d_out = random_d_out(q, v)
    expected = Expected(q, k, v, d_out, causal=causal)
    q[1, 70, 0, 3] = torch.nan
    results = run_attention(q, k, v, d_out, causal=causal)
    others = {name: results[name] for name in ("out", "lse", "d_q")}
    for name, result in others.items():
        assert result[1, 70, 0].isnan().all(), name
        result[1, 70, 0] = expected.exact[name][1, 70, 0]
    expected.check(others)


@on(BF16)
def test_tied_maxima_round_without_bias(target):
    q, k, v = target.qkv(1024, batch=1)
    q, k = q * 4, k[:, ::2].repeat_interleave(2, 1) + 1
    v, d_out = -1 - torch.rand_like(v), torch.rand_like(v)
    results = run_attention(q, k, v, d_out)
    exact = Expected(q, k, v, d_out).exact
    out_error, d_q_error = (results[name] - exact[name] for name in ("out", "d_q"))
    # Truncation would give half a unit in the last place.
    assert out_error.mean().abs() < 0.05 * torch.finfo(target.dtype).eps
    assert d_q_error.mean().abs() < 0.3 * d_q_error.std()


@on(EACH_DEVICE + ONE_GENERAL)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("batch", "q_len", "k_len"), [(2, 0, 9), (2, 9, 0), (2, 0, 0), (0, 9, 9)])
def test_empty_arrays(target, causal, batch, q_len, k_len):
    q, k, v = target.qkv(q_len, k_len, batch=batch)
    results = run_attention(q, k, v, random_d_out(q, v), causal=causal)
    assert results["out"].shape == q.shape
    assert results["lse"].shape == q.shape[:-1]
    assert (results["lse"] == -torch.inf).all()
    assert_zero(results["out"], results["d_q"], results["d_k"], results["d_v"])


@on([Target("cpu", "fp32", 4), Target("cuda", "bf16", 64), Target("cuda", "fp32", 4)])
@pytest.mark.parametrize(("batch", "heads"), [(65537, 1), (1, 65537)])
def test_more_sequences_or_heads_than_a_grid_axis_holds(target, batch, heads):
    check_attention(*target.qkv(2, 3, batch=batch, heads=heads), causal=True)
