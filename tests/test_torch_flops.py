"""`FlopCounterMode`, against what it counts for plain PyTorch."""

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as stock
from torch.utils.flop_counter import FlopCounterMode, sdpa_backward_flop_count

import attnkit
from processes import run_python
from targets import EACH_DEVICE, ONE_CPU, on


def flops(function, *arguments, **options):
    with FlopCounterMode(display=False) as counter:
        function(*arguments, **options)
    return counter.get_total_flops()


def plain_flops(q, k, v):
    with sdpa_kernel(SDPBackend.MATH):
        return flops(stock, *(x.transpose(-3, -2) for x in (q, k, v)), enable_gqa=True)


@on(EACH_DEVICE)
@pytest.mark.parametrize("on_meta", [False, True])
def test_attention_counts_as_pytorchs_does(target, on_meta):
    q, k, v = target.qkv(7, 9, heads=4)
    q, k, v = (x.to("meta" if on_meta else x.device).requires_grad_() for x in (q, k, v[..., :32]))
    assert flops(attnkit.attention, q, k, v, causal=True) == plain_flops(q, k, v) > 0
    assert flops(attnkit.attention, q, k, None, v_dim=32) == plain_flops(q, k, v)
    assert flops(attnkit.attention, q, k, v, return_max_logit=True) == plain_flops(q, k, v)

    # The forward runs before the counter starts.
    out = attnkit.attention(q, k, v)
    expected = sdpa_backward_flop_count(*(x.transpose(1, 2).shape for x in (out, q, k, v)))
    assert flops(out.backward, torch.ones_like(out)) == expected


@on(ONE_CPU)
def test_packed_sequences_and_caches_count_their_own_lengths(target):
    q, k, v = target.packed_qkv(10, 12)
    offsets = {"cu_seqlens_q": [0, 2, 10], "cu_seqlens_k": [0, 9, 12]}
    expected = plain_flops(q[:2], k[:9], v[:9]) + plain_flops(q[2:], k[9:], v[9:])
    assert flops(attnkit.attention, q, k, v, **offsets) == expected

    q, k, v = target.qkv(3, 20)
    expected = sum(plain_flops(q[0], k[0, :n], v[0, :n]) for n in (7, 12))
    assert flops(attnkit.attention_with_cache, q, k, v, [7, 12]) == expected
    assert flops(attnkit.attention_with_cache, q, k, v, [4, 9], k=q, v=q) == expected
    assert flops(attnkit.mla_decode, q, k[:, :, 0], [7, 12], rank=64, scale=1.0) == expected


@on(ONE_CPU)
def test_the_other_operations(target):
    q, k, v = target.qkv(7)
    latents, weights = target.randn(2, 7, 5), target.randn(5, 2, 64)
    expansion = flops(torch.einsum, "bsr,rhd->bshd", latents, weights)
    expected = 2 * expansion + plain_flops(q, k, v)
    assert flops(attnkit.mla_attention, q, latents, weights, weights) == expected

    with_states = flops(torch.einsum, "bshd,bhde->bshe", q, target.randn(2, 2, 64, 64))
    assert flops(attnkit.linear_attention, q, k, v) == 2 * with_states
    assert flops(attnkit.delta_attention, q, k, v, q[..., 0].sigmoid()) == 3 * with_states
    scores = flops(torch.einsum, "bihd,bjd->bihj", q, k[:, :, 0])
    assert flops(attnkit.top_keys, q, k[:, :, 0], q[..., 0], 3) == scores
    assert flops(attnkit.merge, [q, k], [q[..., 0], k[..., 0]]) == 0


def test_a_counter_made_before_the_first_call():
    program = """
import torch, attnkit
from torch.utils.flop_counter import FlopCounterMode
with FlopCounterMode(display=False) as counter:
    attnkit.attention(*torch.ones(3, 1, 5, 2, 8))
print(counter.get_total_flops())
"""
    assert run_python(program) == [str(2 * 2 * (5 * 5 * 2 * 8))]
