"""The ways in which the GPU's backward cuts a call into works."""

import pytest
import torch

from checking import check_attention
from mask_cases import causal, documents, window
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
