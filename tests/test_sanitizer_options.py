"""Small GPU cases with masks, packing, modifiers and the merge, for compute-sanitizer."""

import pytest
import torch

import attnkit
from checking import check_attention, random_d_out, run_attention
from dropout_masks import kept_on_the_cpu
from mask_cases import Draw
from targets import EVERY_GPU, EVERY_SM80, GPU, ONE_GENERAL, ONE_GPU, on

pytestmark = pytest.mark.sanitizer


@on(GPU + EVERY_SM80 + ONE_GENERAL)
@pytest.mark.parametrize("deterministic", [False, True])
def test_every_kind_of_mask(target, deterministic):
    draw = Draw(target, 203, 261, batch=1)
    case = (draw.ranges(3) | draw.blocks(37) | draw.documents()) & (draw.dense() | draw.prefix_lm())
    check_attention(*target.qkv(203, 261, batch=1), deterministic=deterministic, **case.options)


@on(GPU + EVERY_SM80 + ONE_GENERAL)
def test_packed(target):
    offsets = target.offsets([131, 0, 67], first=3)
    check_attention(*target.packed_qkv(201, kv_heads=1), cu_seqlens_q=offsets, causal=True)


@on(EVERY_GPU)
def test_every_modifier(target):
    q, k, v = target.qkv(67, 131, batch=1)
    dropout = {"dropout_p": 0.1, "seed": 1}
    options = {"bias": target.randn(67, 131), "sinks": target.randn(2), "alibi_slopes": [0.1, 0.2]}
    kept = kept_on_the_cpu(q, k, **dropout)
    check_attention(q, k, v, softcap=5.0, kept=kept, **options, **dropout)


@on(GPU)
@pytest.mark.parametrize("q_len", [3, 150])
def test_a_bias_under_a_tile_that_starts_before_the_first_row(target, q_len):
    # Rows so far apart put a read before the first one outside any allocation.
    bias = target.randn(q_len, 2**16)[:, :200]
    check_attention(*target.qkv(q_len, 200, batch=1), bias=bias)


@on(ONE_GPU)
def test_wild_offsets(target, monkeypatch):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    q, k, v = target.packed_qkv(150)
    mask = Draw(target, 150, 150, packed_tokens=(150, 150)).documents().mask
    options = {"cu_seqlens_q": [-9, 2**31 - 1, -(2**31), 400], "bias": target.randn(70, 70)}
    assert run_attention(q, k, v, random_d_out(q, v), mask=mask, **options)["out"].isnan().all()


@on(ONE_GPU)
@pytest.mark.parametrize("dim", [33, 128])
def test_merging_a_part_with_itself(target, dim):
    out = target.randn(7, dim).requires_grad_()
    merged, _ = attnkit.merge([out] * 2, [target.randn(7, dtype=torch.float32)] * 2)
    merged.sum().backward()
    torch.testing.assert_close((merged, out.grad), (out, torch.ones_like(out)))
