"""The running maximum is exact, whatever the sign and size of the scores."""

import pytest
import torch

import attnkit
from checking import check_attention
from targets import GPU_DIMS, INSTRUCTION_SETS, Target, on

BF16 = [Target(isa, "bf16", 64) for isa in INSTRUCTION_SETS]
BF16 += [Target("cuda", "bf16", dim) for dim in GPU_DIMS]
NARROW = [*BF16, Target("cuda", "fp16", 128), Target("sm80", "bf16", 128)]


def shift_scores(q, k, shift):
    """Adds `shift`, a number or one for each query, to the logits."""
    q[..., 0] = torch.as_tensor(shift, device=q.device).reshape(-1, 1)
    k[..., 0] = q.shape[-1] ** 0.5


@on(NARROW)
@pytest.mark.parametrize("spread", [2, 3])
@pytest.mark.parametrize("shift", [0, -40])
def test_the_heaviest_weight_is_not_rounded(target, spread, shift):
    """A maximum that lags makes the error about 1.1 times that of this arithmetic."""
    q, k, v = target.qkv(512, 2048, batch=1)
    q *= spread
    shift_scores(q, k, shift)
    scores = torch.einsum("bqhd,bkhd->bqhk", q.double(), k.double()) * target.dim**-0.5
    weights = (scores - scores.amax(-1, keepdim=True)).exp()

    def average_by(used):
        return torch.einsum("bqhk,bkhd->bqhd", used.double(), v.double()) / weights.sum(-1, True)

    exact = average_by(weights)
    rounded = average_by(weights.to(target.dtype)).to(target.dtype)
    assert (attnkit.attention(q, k, v) - exact).norm() <= 1.04 * (rounded - exact).norm()


@on(NARROW)
@pytest.mark.parametrize("causal", [False, True])
def test_maxima_of_both_signs(target, causal):
    q, k, v = target.qkv(200, 700, batch=1)
    shift_scores(q, k, torch.linspace(-5, 0, 200))
    check_attention(q, k, v, causal=causal)


@on(NARROW)
@pytest.mark.parametrize("shift", [-50, 50, 30000, torch.nan])
def test_a_row_has_the_same_bits_beside_any_other(target, shift):
    q, k, v = target.qkv(200, 700, batch=1)
    odd_one = torch.arange(200, device=target.device) % 16 == 5
    shift_scores(q, k, 0)
    before = attnkit.attention(q, k, v, return_lse=True)
    shift_scores(q, k, torch.where(odd_one, shift, 0))
    after = attnkit.attention(q, k, v, return_lse=True)
    for one, other in zip(before, after, strict=True):
        assert torch.equal(one[:, ~odd_one], other[:, ~odd_one])


@on(BF16)
@pytest.mark.parametrize("key", [0, 300])
def test_a_huge_score_after_ordinary_ones_gives_its_value(target, key):
    q, k, v = target.qkv(130, 700, batch=1)
    q[..., 0], k[..., 0] = 133120, 0
    k[:, key, :, 0] = 133120
    assert torch.equal(attnkit.attention(q, k, v), v[:, key : key + 1].expand_as(q))
