"""With deterministic=True, gradients have the same bits on every run."""

import pytest
import torch

import attnkit
from checking import check_attention, random_d_out
from mask_cases import Draw, window
from targets import EACH_DEVICE, GPU, ONE_CPU, ONE_GENERAL, SM80, on


def dense(target, length):
    return {}


def causal(target, length):
    return {"causal": True}


def windowed(target, length):
    return window(length // 3, 50).options


def sparse(target, length):
    draw = Draw(target, length, length, heads=4)
    return (draw.blocks() & draw.tiled_ranges() | window(3)).options


def trained_modifiers(target, length):
    bias = target.randn(length, length, dtype=torch.float32)
    return {"bias": bias, "sinks": target.randn(4, dtype=torch.float32), "softcap": 9.0}


def assert_repeats(first, d_out, q, k, v, **options):
    options.pop("sees", None)
    names = [name for name in first if name.startswith("d_")]
    same = []
    for _ in range(20):
        gradients = attnkit.attention_backward(
            d_out, q, k, v, first["out"], first["lse"], return_modifier_grads=True, **options
        )
        same += [(x == first[name]).all() for name, x in zip(names, gradients, strict=False)]
    assert torch.stack(same).all()


@on(ONE_CPU + GPU + SM80 + ONE_GENERAL)
@pytest.mark.parametrize("make_options", [dense, causal, windowed, sparse, trained_modifiers])
def test_twenty_runs(target, make_options):
    length = 1500 if target.on_gpu else 260
    q, k, v = target.qkv(length, heads=4, kv_heads=1)
    d_out, options = random_d_out(q, v), make_options(target, length) | {"deterministic": True}
    assert_repeats(check_attention(q, k, v, d_out=d_out, **options), d_out, q, k, v, **options)


@on(ONE_CPU + GPU)
def test_packed_sequences_that_outnumber_the_multiprocessors(target):
    lengths = [700, 0, 130, 515, 1] if target.on_gpu else [200, 0, 70]
    heads = 24 if target.on_gpu else 4
    q, k, v = target.packed_qkv(sum(lengths), heads=heads, kv_heads=heads // 2)
    d_out = random_d_out(q, v)
    options = {"cu_seqlens_q": target.offsets(lengths), "causal": True, "deterministic": True}
    assert_repeats(check_attention(q, k, v, d_out=d_out, **options), d_out, q, k, v, **options)


@on(GPU)
@pytest.mark.parametrize("is_causal", [False, True])
def test_one_head_with_more_key_tiles_than_multiprocessors(target, is_causal):
    q, k, v = target.qkv(300, 20_000, batch=1, heads=1)
    d_out, options = random_d_out(q, v), {"causal": is_causal, "deterministic": True}
    assert_repeats(check_attention(q, k, v, d_out=d_out, **options), d_out, q, k, v, **options)


@on(EACH_DEVICE)
def test_pytorchs_switch_turns_it_on(target):
    q, k, v = target.qkv(1500 if target.on_gpu else 400, batch=1, heads=1)
    d_out = random_d_out(q, v)
    first = check_attention(q, k, v, d_out=d_out, deterministic=True)
    torch.set_deterministic_debug_mode("error")
    try:
        assert_repeats(first, d_out, q, k, v)
    finally:
        torch.set_deterministic_debug_mode("default")
