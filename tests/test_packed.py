"""Sequences packed along the token axis."""

import random
import re

import numpy as np
import pytest
import torch

import attnkit
from attnkit import masks
from checking import Expected, assert_zero, check_attention, random_d_out, run_attention
from graphs import capture, differentiated
from mask_cases import COMBINATIONS, FUNCTIONS, KINDS, Draw
from targets import EACH_DEVICE, GPU, ONE_CPU, ONE_GENERAL, ONE_GPU, SM80, USUAL, on

Q_LENGTHS = [0, 130, 1, 0, 64, 200, 17, 0]
K_LENGTHS = [9, 257, 70, 0, 64, 33, 0, 0]
CASES = {name: make for name, make in (KINDS | COMBINATIONS).items() if name not in FUNCTIONS}

either_mask = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


def packed(target, q_lengths=Q_LENGTHS, k_lengths=K_LENGTHS, **heads):
    q, k, v = target.packed_qkv(sum(q_lengths), sum(k_lengths), **heads)
    offsets = {"cu_seqlens_q": target.offsets(q_lengths), "cu_seqlens_k": target.offsets(k_lengths)}
    return {"q": q, "k": k, "v": v} | offsets


@on(USUAL)
@either_mask
def test_unequal_and_empty_sequences(target, causal):
    check_attention(**packed(target, heads=4, kv_heads=2), causal=causal)


@on(USUAL)
def test_keys_default_to_the_offsets_of_the_queries(target):
    offsets = target.offsets([63, 129, 0, 257, 1])
    check_attention(*target.packed_qkv(450), cu_seqlens_q=offsets, causal=True)


@on(USUAL)
def test_many_short_sequences_and_a_long_one(target):
    lengths = [random.randrange(4) for _ in range(1100 if target.on_gpu else 300)]
    lengths.insert(200, 700 if target.on_gpu else 150)
    check_attention(**packed(target, lengths, lengths), causal=True)


@on(ONE_CPU)
def test_equals_one_call_for_each_sequence(target):
    q, k, v = target.qkv(70, 90, batch=3)
    arrays = (x.flatten(0, 1) for x in (q, k, v))
    offsets = {"cu_seqlens_q": range(0, 211, 70), "cu_seqlens_k": np.arange(0, 271, 90)}
    out = attnkit.attention(*arrays, causal=True, **offsets)
    Expected(q, k, v, torch.ones_like(q), causal=True).check({"out": out.view_as(q)})


@on(EACH_DEVICE)
def test_offsets_of_any_integer_form(target):
    strided = target.indices([0, -1, 100, -1, 300, -1], torch.int64)[::2]
    for offsets in (strided, [0, 100, 300], np.array([0, 100, 300]), strided.cpu()):
        check_attention(*target.packed_qkv(300), cu_seqlens_q=offsets)


@on(USUAL)
def test_keys_whose_sequence_has_no_queries_get_zero_gradients(target):
    results = check_attention(**packed(target, [0, 8], [8, 8]))
    assert_zero(results["d_k"][:8], results["d_v"][:8])


@on(USUAL)
@either_mask
@pytest.mark.parametrize(("first", "lengths", "tokens"), [(0, [8], 10), (70, [100, 150], 600)])
def test_tokens_outside_every_sequence(target, causal, first, lengths, tokens):
    q, k, v = target.packed_qkv(tokens)
    d_out = random_d_out(q, v)
    options = {"cu_seqlens_q": target.offsets(lengths, first), "causal": causal}
    expected = Expected(q, k, v, d_out, **options)
    outside = torch.ones(tokens, dtype=torch.bool, device=target.device)
    outside[first : first + sum(lengths)] = False
    for array in (q, k, v, d_out):
        array[outside] = torch.nan
    results = run_attention(q, k, v, d_out, **options)
    expected.check(results)
    assert_zero(*(results[name][outside] for name in ("out", "d_q", "d_k", "d_v")))


@on(EACH_DEVICE)
def test_no_sequences(target):
    q, k, v = target.packed_qkv(5)
    results = run_attention(q, k, v, random_d_out(q, v), cu_seqlens_q=[0])
    assert (results.pop("lse") == -torch.inf).all()
    assert_zero(*results.values())


def check_sound_tokens(results, expected, sound):
    """Judges the tokens in `sound` alone."""
    patched = {name: expected.exact[name].to(result.dtype) for name, result in results.items()}
    for name, result in patched.items():
        result[sound] = results[name][sound]
    expected.check(patched)


@on(USUAL)
@either_mask
def test_nan_in_one_sequence_reaches_no_other(target, causal):
    q, k, v = target.packed_qkv(400)
    d_out = random_d_out(q, v)
    options = {"cu_seqlens_q": target.offsets([70, 140, 190]), "causal": causal}
    expected = Expected(q, k, v, d_out, **options)
    for array in (q, k, v, d_out):
        array[70:210] = torch.nan
    results = run_attention(q, k, v, d_out, **options)
    assert results["out"][70:210].isnan().all()
    check_sound_tokens(results, expected, [*range(70), *range(210, 400)])


@on([*EACH_DEVICE, GPU[0], GPU[2]])
@pytest.mark.parametrize("name", CASES)
def test_masks_count_from_each_sequences_start(target, name):
    tokens = sum(Q_LENGTHS), sum(K_LENGTHS)
    draw = Draw(target, max(Q_LENGTHS), max(K_LENGTHS), len(Q_LENGTHS), packed_tokens=tokens)
    check_attention(**packed(target), **CASES[name](draw).options)


@on(EACH_DEVICE)
def test_each_sequence_may_use_the_same_document_ids(target):
    ids = target.indices([0] * 50 + [1] * 20 + [1] * 30 + [0] * 100)
    check_attention(
        *target.packed_qkv(200),
        cu_seqlens_q=[0, 70, 200],
        mask=masks.documents(ids),
        sees=lambda at: ids[at.q_token] == ids[at.k_token],
    )


@on(USUAL)
@pytest.mark.parametrize("bias_shape", [(8, 2, 200, 257), (2, 210, 300), (257,)], ids=str)
def test_modifiers(target, bias_shape):
    check_attention(
        **packed(target),
        d_lse=target.randn(sum(Q_LENGTHS), 2, dtype=target.lse_dtype),
        softcap=8.0,
        alibi_slopes=torch.rand(8, 2, device=target.device) / 8,
        bias=target.randn(*bias_shape),
        sinks=target.randn(2, dtype=target.lse_dtype),
    )


@on(GPU + SM80[:1] + ONE_GENERAL)
def test_a_graph_follows_new_lengths(target):
    q, k, v = target.packed_qkv(512)
    d_out, offsets = random_d_out(q, v), target.offsets([256, 256])
    options = {"cu_seqlens_q": offsets, "causal": True}
    graph, results = capture(lambda: differentiated(q, k, v, d_out, **options))
    for lengths in ([500, 12], [0, 300]):
        offsets.copy_(target.offsets(lengths))
        graph.replay()
        Expected(q, k, v, d_out, **options).check(results)


GOOD = [0, 100, 200, 300]
BAD_OFFSETS = {
    # offsets, the message, the tokens of good sequences, and the rows of bad ones
    "past_the_end": ([0, 100, 200, 350], "got 350 at index 3", slice(0, 200), slice(200, 300)),
    "huge": ([0, 100, 200, 2**40], "at index 3", slice(0, 200), slice(200, 300)),
    "negative": ([-5, 100, 200, 300], "got -5 at index 0", slice(100, 300), slice(0, 100)),
    "decreasing": ([0, 100, 200, 150], "got 150 after 200", slice(0, 200), slice(0, 0)),
}


@on(EACH_DEVICE)
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("flaw", BAD_OFFSETS)
def test_bad_offsets_raise_on_the_cpu_or_when_checking(target, monkeypatch, name, flaw):
    if target.on_gpu:
        monkeypatch.setenv("ATTNKIT_CHECK", "1")
    offsets, message, *_ = BAD_OFFSETS[flaw]
    options = {"cu_seqlens_q": GOOD, "cu_seqlens_k": GOOD, name: offsets}
    with pytest.raises(ValueError, match=f"{name}: expected .*{message}"):
        attnkit.attention(*target.packed_qkv(300), **options)


@on(GPU)
@pytest.mark.parametrize("name", ["cu_seqlens_q", "cu_seqlens_k"])
@pytest.mark.parametrize("flaw", BAD_OFFSETS)
def test_bad_offsets_spoil_only_their_sequence_on_the_gpu(target, monkeypatch, name, flaw):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    offsets, _, sound, spoilt = BAD_OFFSETS[flaw]
    q, k, v = target.packed_qkv(300)
    d_out, options = random_d_out(q, v), {"cu_seqlens_q": GOOD, "cu_seqlens_k": GOOD}
    results = run_attention(q, k, v, d_out, **options | {name: offsets})
    assert results["out"][spoilt].isnan().all()
    check_sound_tokens(results, Expected(q, k, v, d_out, **options), sound)


@on(ONE_GPU)
def test_a_sequence_longer_than_the_bias_gives_nan_on_the_gpu(target, monkeypatch):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    bias = target.randn(100, 100)
    out = attnkit.attention(*target.packed_qkv(300), cu_seqlens_q=[0, 90, 300], bias=bias)
    assert out[:90].isfinite().all()
    assert out[90:].isnan().all()


@on(ONE_CPU)
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"cu_seqlens_q": []}, ValueError, "cu_seqlens_q: expected shape [sequences + 1]"),
        ({"cu_seqlens_q": [[0, 9]]}, ValueError, "cu_seqlens_q: expected shape [sequences + 1]"),
        ({"cu_seqlens_q": [0.0, 9.0]}, TypeError, "cu_seqlens_q: expected dtype int32 or int64"),
        ({"cu_seqlens_k": [0, 9]}, ValueError, "cu_seqlens_k: expected length 3 like cu_seqlens_q"),
        ({"cu_seqlens_q": None, "cu_seqlens_k": [0, 9]}, ValueError, "to go with cu_seqlens_k"),
        ({"bias": torch.zeros(4, 5)}, ValueError, "within the 4 tokens that mask and bias cover"),
        ({"mask": np.ones((5, 4), bool)}, ValueError, "got 5 tokens in sequence 1"),
        ({"mask": masks.row_ends([1] * 5)}, ValueError, "expected shape [query tokens] = [9]"),
        ({"q": torch.zeros(1, 9, 2, 64)}, ValueError, "q: expected 3 axes [tokens, heads, dim]"),
    ],
)
def test_malformed_arguments(target, options, error, message):
    arguments = dict(zip("qkv", target.packed_qkv(9), strict=True), cu_seqlens_q=[0, 4, 9])
    with pytest.raises(error, match=re.escape(message)):
        attnkit.attention(**arguments | options)
