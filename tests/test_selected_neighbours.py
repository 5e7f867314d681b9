"""Selections of so many queries that neighbours share their gathered keys on Hopper."""

import pytest
import torch

import attnkit
from cache_cases import assert_same_bits
from head_shapes import Heads, SeenKeysCase, check_seen, on_heads
from mask_cases import selected, window
from selected_cases import (
    GROUPS_OF_8,
    GROUPS_OF_16,
    LATENTS,
    ONE_CPU,
    Selecting,
    gpu,
    random_indices,
)
from test_max_logit import check as check_max_logit
from test_selected import INDICES

# And how many tokens share a list.
SHARING = {
    GROUPS_OF_8: 8,
    GROUPS_OF_16: 4,
    LATENTS.but(count=16): 4,
    LATENTS.but(count=24, target=gpu("fp16", 576), values="own"): 2,
    Heads(gpu("bf16", 512), 8, values="keys"): 8,
    Heads(gpu("fp16", 88), 10, 2, block_size=37): 8,
    Heads(gpu("bf16", 64), 3, 3): 8,
}
ALL = [ONE_CPU, *SHARING]
SOME = [ONE_CPU, GROUPS_OF_8, LATENTS.but(count=16)]


def tokens_for(heads):
    """Enough for all sequences together, and not a whole number of lists."""
    return SHARING[heads] * 512 // heads.kv_heads + 6 if heads in SHARING else 46


def long_call(heads, keys=90):
    return Selecting(heads, q_len=tokens_for(heads) // 2, keys=keys)


def assert_shares(heads, explanation):
    if heads in SHARING and heads.target.on_hopper:
        assert f"keys of {SHARING[heads]} queries" in explanation


@on_heads(ALL)
@pytest.mark.parametrize("band", ["none", "causal", "window"])
def test_results_and_gradients(target, heads, band):
    call = long_call(heads)
    arrays, indices = call.qkv(), call.indices()
    indices[:, :, ::5], indices[1, :, 8:24] = -1, -1
    case = call.case(indices)
    if band == "window":
        case &= window(call.k_len // 2, 3)
    assert_shares(heads, attnkit.explain(*arrays, mask=case.mask))
    sinks = target.randn(heads.count, dtype=target.lse_dtype) + 2
    check_seen(*arrays, case, causal=band == "causal", sinks=sinks, with_d_lse=True)


@on_heads(SOME)
@pytest.mark.parametrize("name", INDICES)
def test_forms_of_indices(target, heads, name):
    call = long_call(heads, keys=40)
    check_seen(*call.qkv(), call.case(INDICES[name](call)))


@on_heads(ALL)
def test_neighbours_with_nothing_in_common(target, heads):
    call = long_call(heads)
    order = torch.randperm(call.blocks, device=target.device)[: 8 * call.count].view(-1, 8).T
    indices = order[torch.arange(call.q_len, device=target.device) % 8]
    check_seen(*call.qkv(), call.case(indices[None, None]))


@on_heads([Heads(gpu("bf16", 64), 3, 3)])
def test_keys_a_power_of_two_apart(target, heads):
    q, k, v = heads.qkv(tokens_for(heads), 1 << 15, batch=1)
    indices = target.randint(0, 32, 1, 1, q.shape[1], 6) * 1024
    check_seen(q, k, v, selected(indices))


@on_heads(SOME)
def test_max_logit(target, heads):
    call = long_call(heads, keys=8)
    check_max_logit(*call.qkv(), **call.case().options)


@on_heads(SOME)
def test_deterministic(target, heads):
    call = long_call(heads)
    case = SeenKeysCase(*call.qkv(), call.case(), deterministic=True)
    first = case.check()
    for name, again in case.run().items():
        assert_same_bits(first[name], again)


@pytest.mark.sanitizer
@on_heads(ALL)
def test_packed_sequences_end_within_lists(target, heads):
    q_lens, k_lens = [3, 0, tokens_for(heads), 9, 1, 17], [300, 40, 500, 5, 0, 200]
    tokens = sum(q_lens) + 4
    indices = random_indices(target, -(-500 // heads.block_size), heads.kv_heads, tokens, 9)
    indices[..., ::2, 0] = 0
    offsets = {"cu_seqlens_q": target.offsets(q_lens, 2), "cu_seqlens_k": target.offsets(k_lens, 3)}
    arrays, case = heads.qkv(tokens, 1050, batch=None), selected(indices, heads.block_size)
    assert_shares(heads, attnkit.explain(*arrays, mask=case.mask, **offsets))
    check_seen(*arrays, case, causal=True, **offsets)


@on_heads(SOME)
@pytest.mark.parametrize("page_size", [None, 7, 64])
@pytest.mark.parametrize("fp8", [False, True])
def test_prefill_from_a_cache(target, heads, page_size, fp8):
    q_lens = [1, tokens_for(heads), 0, 13]
    blocks = -(-(q_lens[1] + 100) // heads.block_size)
    indices = random_indices(target, blocks, heads.kv_heads, sum(q_lens), 40)
    options = selected(indices, heads.block_size).options
    if fp8 and heads in SHARING:
        options |= {"fp8": True, "k_scale": 0.03, "v_scale": 0.02}
    cached = [90, 100, 0, 50]
    if heads.values != "own":
        cached = [old + new for old, new in zip(cached, q_lens, strict=True)]
    case = heads.cache(cached, q_lens, append=True, page_size=page_size, **options)
    assert_shares(heads, attnkit.explain_with_cache(**case.arguments))
    case.check()
