"""The ways in which the GPU's backward cuts a call into works."""

import pytest
import torch

from checking import check_attention
from mask_cases import causal, documents, row_ends, window
from targets import Target, on

TARGETS = [Target("cuda", "bf16", dim) for dim in (64, 96, 128, 256)]


@on(TARGETS)
@pytest.mark.parametrize("deterministic", [False, True], ids=["any_order", "deterministic"])
@pytest.mark.parametrize(("q_len", "k_len"), [(5000, 77), (3333, 520)])
def test_many_queries_over_few_keys(target, q_len, k_len, deterministic):
    arrays = target.qkv(q_len, k_len, batch=1, heads=4, kv_heads=2)
    check_attention(*arrays, deterministic=deterministic)


@on(TARGETS[::2])
@pytest.mark.parametrize("deterministic", [False, True], ids=["any_order", "deterministic"])
@pytest.mark.parametrize("kind", ["window", "documents"])
def test_a_group_of_heads_under_a_mask(target, kind, deterministic):
    ids = torch.arange(600, device=target.device) // 170
    case = window(150) if kind == "window" else documents(ids) & causal()
    arrays = target.qkv(600, batch=14, heads=16, kv_heads=8)
    check_attention(*arrays, deterministic=deterministic, **case.options)


@on([Target("cuda", "bf16", 32), Target("cuda", "fp16", 64), *TARGETS[1:3]])
@pytest.mark.parametrize("deterministic", [False, True], ids=["any_order", "deterministic"])
@pytest.mark.parametrize(
    ("q_len", "k_len", "kv_heads", "case"),
    [
        pytest.param(300, 300, 16, window(None, None), id="even"),
        pytest.param(700, 530, 16, causal(), id="rows_without_keys"),
        pytest.param(390, 620, 16, causal("top_left"), id="keys_without_rows"),
        pytest.param(690, 690, 8, window(170), id="group"),
    ],
)
def test_later_works_round_the_first_heads(target, q_len, k_len, kv_heads, case, deterministic):
    arrays = target.qkv(q_len, k_len, batch=20, heads=16, kv_heads=kv_heads)
    check_attention(*arrays, deterministic=deterministic, **case.options)


@on(TARGETS[::2])
def test_later_works_round_packed_heads_under_a_mask(target):
    q_lengths, k_lengths = [300, 0, 5, 700, 130, 400, 1], [300, 400, 5, 270, 600, 0, 390]
    ends = torch.randint(0, 600, (sum(q_lengths),), device=target.device)
    ends[500:800] = 0
    check_attention(
        *target.packed_qkv(sum(q_lengths), sum(k_lengths), heads=48),
        cu_seqlens_q=target.offsets(q_lengths),
        cu_seqlens_k=target.offsets(k_lengths),
        **row_ends(ends).options,
    )
