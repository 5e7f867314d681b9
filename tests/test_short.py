"""Many short sequences, which have kernels of their own on Hopper."""

import pytest
import torch

import attnkit
from checking import Expected, check_attention, random_d_out, run_attention
from dropout_masks import kept_on_the_cpu
from mask_cases import KINDS, Draw, dense, window
from memory import peak_bytes
from targets import ONE_CPU, Target, on

HOPPER = [Target("cuda", "bf16", 64), Target("cuda", "fp16", 32), Target("cuda", "bf16", 80)]
HOPPER += [Target("cuda", "fp16", 128)]
TARGETS = [Target("cpu", "fp32", 24), *HOPPER]
BATCH, HEADS = 16, 4


def qkv(target, q_len, k_len=None, kv_heads=2):
    arrays = target.qkv(q_len, k_len, batch=BATCH, heads=HEADS, kv_heads=kv_heads)
    if target.on_hopper and (target.dim < 128 or (k_len or q_len) <= 64):
        assert "short sequence" in attnkit.explain(*arrays)
    return arrays


@on(TARGETS)
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(
    ("q_len", "k_len"), [(1, 2), (16, 16), (49, 49), (5, 64), (60, 17), (128, 128), (700, 61)]
)
def test_any_lengths(target, q_len, k_len, causal):
    check_attention(*qkv(target, q_len, k_len), causal=causal)


@on(HOPPER[:2])
@pytest.mark.parametrize(
    ("q_len", "k_len"), [(129, 129), (197, 197), (241, 241), (256, 256), (9, 200), (700, 77)]
)
def test_lengths_that_only_the_forward_takes(target, q_len, k_len):
    check_attention(*qkv(target, q_len, k_len, kv_heads=HEADS), causal=q_len == 241)


@on(TARGETS)
@pytest.mark.parametrize("name", ["softcap", "alibi_slopes", "bias", "sinks", "scale", "dropout_p"])
def test_each_modifier(target, name):
    q, k, v = qkv(target, 50, 61)
    value = {
        "softcap": 2.5,
        "alibi_slopes": [0.5, 0.1, 0.01, 0.0],
        "bias": target.randn(HEADS, 50, 61),
        "sinks": target.randn(HEADS, dtype=target.lse_dtype) + 2,
        "scale": -0.2,
        "dropout_p": 0.3,
    }[name]
    options = {name: value}
    if name == "dropout_p":
        options |= {"seed": 4, "kept": kept_on_the_cpu(q, k, dropout_p=value, seed=4)}
    d_lse = target.randn(BATCH, 50, HEADS, dtype=target.lse_dtype)
    check_attention(q, k, v, d_lse=d_lse, causal=True, **options)


@on(TARGETS)
@pytest.mark.parametrize("length", [40, 64, 120])
@pytest.mark.parametrize("kind", ["window", "ranges", "padding"])
def test_masks_with_junk_in_the_hidden_keys(target, length, kind):
    q, k, v = qkv(target, length - 30, length)
    visible = torch.arange(length, device=target.device) >= target.randint(
        5, length, BATCH, 1, 1, 1
    )
    ranges = Draw(target, length - 30, length, batch=BATCH, heads=HEADS).ranges()
    case = {"window": window(20), "ranges": ranges & window(20), "padding": dense(visible)}[kind]
    d_out = random_d_out(q, v)
    expected = Expected(q, k, v, d_out, sees=case.sees)
    k[:, :5], v[:, :5] = torch.inf, torch.nan
    expected.check(run_attention(q, k, v, d_out, mask=case.mask))


@on(TARGETS)
def test_a_nan_stays_in_its_own_sequence_and_head(target):
    q, k, v = qkv(target, 8, kv_heads=HEADS)
    d_out = random_d_out(q, v)
    for array in (q, k, v, d_out):
        array[3, :, 1] = torch.nan
    for result in run_attention(q, k, v, d_out).values():
        result[3, :, 1] = 0
        assert result.isfinite().all()


PACKINGS = {
    "tiny": [3, 0, 16, 1, 9, 17, 32, 2] * 4,
    "tiny and long": [300, *[3, 0, 16, 1, 2, 4] * 9, 33, 33, 34, 1],
    "windows": [64, 48, 63, 16] * 4,
    "mixed": [65, 7, 64, 200, 0, 129, 30, 1] * 2,
    "sentences": [128, 100, 129, 11, 90, 70] * 3,
}


@on(TARGETS)
@pytest.mark.parametrize("name", PACKINGS)
@pytest.mark.parametrize("own_keys", [False, True], ids=["self", "cross"])
def test_packed(target, name, own_keys):
    lengths = PACKINGS[name]
    arrays = target.packed_qkv(sum(lengths) + 5, heads=HEADS, kv_heads=2)
    options = {"cu_seqlens_q": target.offsets(lengths, first=2)}
    if own_keys:
        options["cu_seqlens_k"] = target.offsets(lengths[::-1])
    if target.on_hopper and name != "sentences":
        assert "short sequence" in attnkit.explain(*arrays, **options)
    check_attention(*arrays, causal=not own_keys, deterministic=own_keys, **options)


@on(HOPPER[::2])
@pytest.mark.parametrize("name", ["tiny", "tiny and long", "mixed"])
@pytest.mark.parametrize("kind", ["ranges", "tiled_ranges", "documents", "prefix_lm"])
def test_packed_under_a_planned_mask(target, name, kind):
    lengths = PACKINGS[name]
    arrays = target.packed_qkv(sum(lengths), heads=HEADS, kv_heads=2)
    draw = Draw(target, max(lengths), max(lengths), len(lengths), HEADS, (sum(lengths),) * 2)
    case, offsets = KINDS[kind](draw), target.offsets(lengths)
    explanation = attnkit.explain(*arrays, cu_seqlens_q=offsets, mask=case.mask)
    assert ("short sequence" in explanation) == target.on_hopper
    check_attention(*arrays, cu_seqlens_q=offsets, **case.options)


@on([*ONE_CPU, HOPPER[0]])
def test_packed_with_trained_modifiers(target):
    lengths = PACKINGS["mixed"]
    check_attention(
        *target.packed_qkv(sum(lengths), heads=HEADS, kv_heads=1),
        cu_seqlens_q=target.offsets(lengths),
        bias=target.randn(HEADS, 200, 200),
        sinks=target.randn(HEADS),
    )


@on([HOPPER[0]])
@pytest.mark.parametrize("length", [40, 200])
def test_huge_scores_have_the_same_bits_in_both_passes(target, length):
    """At 200 tokens the forward is a short kernel's and the backward is not."""
    _, k, v = qkv(target, length, kv_heads=HEADS)
    k = (8e4 * torch.nn.functional.normalize(k.float(), dim=-1)).to(target.dtype)
    d_out = random_d_out(k, v)
    results = run_attention(k, k, v, d_out)
    torch.testing.assert_close(results["out"], v)
    torch.testing.assert_close(results["d_v"], d_out)


@pytest.mark.hopper
@on([HOPPER[0]])
def test_scratch_memory_follows_the_tokens_and_not_the_sequences(target):
    q, k, v = target.packed_qkv(160_000, heads=8)
    offsets = target.offsets([8] * 20_000)
    out, lse = attnkit.attention(q, k, v, cu_seqlens_q=offsets, return_lse=True)
    peak = peak_bytes(
        lambda: attnkit.attention_backward(out, q, k, v, out, lse, cu_seqlens_q=offsets)
    )
    assert peak < 7 * q.nbytes  # the gradients are three of them


@on(HOPPER[::2])
@pytest.mark.sanitizer
def test_under_the_sanitizer(target):
    check_attention(*qkv(target, 37, 50), causal=True, bias=target.randn(HEADS, 37, 50))
    lengths = PACKINGS["tiny and long"]
    arrays = target.packed_qkv(sum(lengths), kv_heads=1)
    check_attention(*arrays, cu_seqlens_q=target.offsets(lengths))
