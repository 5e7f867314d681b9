"""Dropout: which elements it keeps, and where its seed comes from."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnkit
from checking import Expected, check_attention, random_d_out
from dropout_masks import kept_on_the_cpu
from graphs import capture, differentiated
from mask_cases import Draw
from targets import EACH_DEVICE, ONE_CPU, ONE_GPU, USUAL, on

SEED = 0xFEDC_BA98_7654_3210


@on(USUAL)
def test_every_backend_keeps_the_same_elements(target):
    q, k, _ = target.qkv(200, target.dim)
    identity = torch.eye(target.dim, dtype=target.dtype, device=target.device)
    v = identity[:, None].expand_as(k)
    out = attnkit.attention(q.zero_(), k, v, dropout_p=0.5, seed=SEED).transpose(1, 2)
    kept = kept_on_the_cpu(q, k, dropout_p=0.5, seed=SEED)
    torch.testing.assert_close(out, (kept.double() * 2 / target.dim).to(target.dtype))


@pytest.mark.parametrize("probability", [0.1, 0.5, 0.9])
def test_elements_are_dropped_independently_at_the_asked_rate(probability, seed):
    q = torch.empty(2, 256, 2, 1)
    kept, other = (kept_on_the_cpu(q, q, dropout_p=probability, seed=seed + n) for n in range(2))
    standard = (kept.double() - (1 - probability)) / (probability * (1 - probability)) ** 0.5
    # Six standard deviations, allowing for the pairs that an axis of length 2 counts twice.
    limit = 6 * (2 / kept.numel()) ** 0.5
    assert standard.mean().abs() < limit
    assert (standard * other).mean().abs() < limit
    for axis, shift in [(0, 1), (1, 1), (2, 1), (2, 8), (2, 16), (3, 1), (3, 2), (3, 8), (3, 16)]:
        assert (standard * standard.roll(shift, axis)).mean().abs() < limit, (axis, shift)


@on(USUAL)
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
def test_results_and_gradients(target, causal):
    q, k, v = target.qkv(210, 333, heads=4, kv_heads=2)
    dropout = {"dropout_p": 0.3, "seed": SEED}
    check_attention(q, k, v, causal=causal, kept=kept_on_the_cpu(q, k, **dropout), **dropout)


@on(USUAL)
def test_with_packing_a_mask_and_every_modifier(target):
    dropout = {"dropout_p": 0.2, "seed": -7}
    check_attention(
        *target.packed_qkv(340),
        cu_seqlens_q=target.offsets([131, 0, 209]),
        d_lse=target.randn(340, 2, dtype=target.lse_dtype),
        softcap=5.0,
        alibi_slopes=[0.1, 0.01],
        bias=target.randn(2, 209, 209),
        sinks=target.randn(2),
        kept=kept_on_the_cpu(*target.qkv(209, batch=3)[:2], **dropout),
        **Draw(target, 209, 209, packed_tokens=(340, 340)).ranges().options,
        **dropout,
    )


@on(EACH_DEVICE)
def test_follows_the_generator_of_pytorch(target):
    q, k, v = target.qkv(70)

    def two_draws():
        torch.manual_seed(3)
        return [attnkit.attention(q, k, v, dropout_p=0.5) for _ in range(2)]

    first, second = two_draws()
    assert not torch.equal(first, second)
    assert all(map(torch.equal, two_draws(), (first, second)))


def test_follows_the_generator_of_numpy():
    q = np.random.randn(1, 70, 2, 8)

    def two_draws():
        np.random.seed(3)
        return [attnkit.attention(q, q, q, dropout_p=0.5) for _ in range(2)]

    assert not np.array_equal(*two_draws())
    np.testing.assert_array_equal(two_draws(), two_draws())


@on(ONE_CPU)
def test_the_generator_is_left_alone_when_it_is_not_needed(target):
    q, k, v = target.qkv(7)
    state = torch.get_rng_state()
    attnkit.attention(q, k, v)
    attnkit.attention(q, k, v, dropout_p=0.5, seed=1)
    attnkit.explain(q, k, v, dropout_p=0.5)
    assert torch.equal(torch.get_rng_state(), state)


def identity_values(target, k):
    """With these values, a row of the output shows which of its keys were kept."""
    return torch.eye(target.dim, dtype=k.dtype, device=k.device)[:, None].expand_as(k).clone()


def check_against_the_mask_in_the_output(q, k, v, d_out, results):
    kept = results["out"].transpose(1, 2) != 0
    Expected(q, k, v, d_out, dropout_p=0.5, kept=kept).check(results)
    assert 0.4 < kept.double().mean() < 0.6
    return kept


@on(EACH_DEVICE)
@pytest.mark.parametrize("reentrant", [None, False, True], ids=["plain", "checkpoint", "reentrant"])
def test_the_backward_repeats_a_drawn_seed(target, reentrant):
    q, k, _ = target.qkv(100, target.dim)
    q, k, v = (x.requires_grad_() for x in (q, k, identity_values(target, k)))
    d_out = random_d_out(q, v)

    def layer(*arrays):
        return attnkit.attention(*arrays, dropout_p=0.5)

    out = (
        layer(q, k, v) if reentrant is None else checkpoint(layer, q, k, v, use_reentrant=reentrant)
    )
    layer(q, k, v)
    out.backward(d_out)
    results = {"out": out.detach(), "d_q": q.grad, "d_k": k.grad, "d_v": v.grad}
    check_against_the_mask_in_the_output(q, k, v, d_out, results)


@on(ONE_GPU)
def test_each_replay_of_a_graph_draws_afresh(target):
    q, k, _ = target.qkv(100, target.dim)
    v = identity_values(target, k)
    d_out = random_d_out(q, v)
    graph, results = capture(lambda: differentiated(q, k, v, d_out, dropout_p=0.5))
    kept = []
    for _ in range(2):
        graph.replay()
        kept.append(check_against_the_mask_in_the_output(q, k, v, d_out, results))
    assert not torch.equal(*kept)


@on(ONE_CPU)
def test_the_explicit_backward_needs_the_seed(target):
    q, k, v = target.qkv(7)
    out, lse = attnkit.attention(q, k, v, dropout_p=0.5, return_lse=True)
    with pytest.raises(ValueError, match="seed: expected the forward call's seed"):
        attnkit.attention_backward(out, q, k, v, out, lse, dropout_p=0.5)
