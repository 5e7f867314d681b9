"""Head dims of 192 for q and k and 128 for v, which latent attention expands to."""

import pytest
import torch

import attnkit
from attnkit import masks
from checking import check_attention
from targets import Target, on

TARGETS = [Target("cpu", "fp32", 192), Target("cuda", "bf16", 192), Target("cuda", "fp16", 192)]


def qkv(target, q_len, k_len, **sizes):
    q, k, v = target.qkv(q_len, k_len, **sizes)
    return q, k, v[..., :128]


@on(TARGETS)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(("q_len", "k_len"), [(1, 300), (130, 77), (333, 515)])
def test_any_lengths(target, causal, q_len, k_len):
    q, k, v = qkv(target, q_len, k_len, heads=4, kv_heads=2)
    assert attnkit.explain(q, k, v).startswith("sm90" if target.on_gpu else "cpu")
    check_attention(q, k, v, causal=causal)


@on(TARGETS)
def test_planned_mask(target):
    q, k, v = qkv(target, 200, 300)
    ends = target.randint(0, 300, 200)
    visible = torch.arange(300, device=target.device) < ends[:, None]
    check_attention(q, k, v, mask=masks.row_ends(ends), sees=lambda _: visible)


@on(TARGETS)
def test_packed_sequences(target):
    q, k, v = (array[0] for array in qkv(target, 400, 400, batch=1))
    check_attention(q, k, v, causal=True, cu_seqlens_q=target.offsets([150, 0, 3, 247]))


@on(TARGETS)
def test_score_modifiers(target):
    q, k, v = qkv(target, 140, 260)
    check_attention(q, k, v, causal=True, softcap=20.0, bias=target.randn(140, 260))
