"""Plain attention with few queries and many keys, which is decoding without a cache."""

import pytest
import torch

import attnkit
from checking import check_attention
from mask_cases import COMBINATIONS, KINDS, Draw
from targets import EACH_DEVICE, ONE_GPU, USUAL, on


@pytest.mark.hopper
@on(ONE_GPU)
@pytest.mark.parametrize(
    ("q_len", "k_len", "group", "kernel"),
    [
        (1, 256, 1, "sm90 decode"),
        (64, 256, 1, "sm90 decode"),
        (64, 256, 2, "sm90 prefill"),
        (300, 2_048, 1, "sm90 prefill"),
        (65, 999, 1, "sm90"),
        (1, 255, 1, "sm90"),
    ],
)
def test_which_calls_split_their_keys(target, q_len, k_len, group, kernel):
    arrays = target.qkv(q_len, k_len, kv_heads=2 // group)
    assert attnkit.explain(*arrays).startswith(kernel + ":")


@on(USUAL)
@pytest.mark.parametrize(
    ("q_len", "k_len", "heads"), [(1, 5_001, 4), (5, 256, 7), (64, 700, 2), (131, 2_100, 3)]
)
def test_results_and_gradients(target, q_len, k_len, heads):
    check_attention(*target.qkv(q_len, k_len, heads=heads, kv_heads=1), causal=True)


@on(EACH_DEVICE)
@pytest.mark.parametrize("kind", ["window_top_left", "documents", "tree", "nested"])
@pytest.mark.parametrize("q_len", [17, 50])
def test_masks(target, kind, q_len):
    mask = (KINDS | COMBINATIONS)[kind](Draw(target, q_len, 1_100, heads=4))
    check_attention(*target.qkv(q_len, 1_100, heads=4, kv_heads=2), **mask.options)


@on(EACH_DEVICE)
def test_modifiers_on_arrays_with_heads_first(target):
    arrays = [
        target.randn(2, 3, length, target.dim).transpose(1, 2) for length in (2, 3_000, 3_000)
    ]
    sinks = target.randn(3, dtype=torch.float32) + 8
    check_attention(*arrays, softcap=3.0, alibi_slopes=[0.0, 0.001, 0.01], sinks=sinks)
