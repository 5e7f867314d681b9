"""Latent attention on NumPy arrays, and how it refuses bad arguments."""

import numpy as np
import pytest
import torch

import attnkit
import mask_cases
from mla_cases import ExpectedMla, check_mla, draw, forced_form, in_forms, leaves_of, random_d_out  # noqa: F401
from mla_decode_cases import LatentCacheCase
from targets import Target, on

CPU_FP32 = [Target("cpu", "fp32", 16)]
ones = torch.ones


def to_numpy(tensor):
    if tensor.dtype != torch.bfloat16:
        return tensor.numpy()
    return tensor.view(torch.int16).numpy().view(pytest.importorskip("ml_dtypes").bfloat16)


def to_torch(array):
    if array.dtype.name != "bfloat16":
        return torch.from_numpy(array)
    return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)


@on([Target("cpu", dtype, 16) for dtype in ("bf16", "fp16", "fp32", "fp64")])
@in_forms()
def test_numpy_in_both_passes(target, form):
    tensors, visible = draw(target, 40, 70, rope_dim=8), target.booleans(0.7, 3, 40, 70)
    d_out, d_lse = random_d_out(tensors), target.randn(2, 40, 3, dtype=target.lse_dtype)
    arguments = {name: to_numpy(x) for name, x in tensors.items()} | {"mask": visible.numpy()}
    out, lse = attnkit.mla_attention(**arguments, return_lse=True)
    gradients = attnkit.mla_attention_backward(
        to_numpy(d_out), **arguments, out=out, lse=lse, d_lse=d_lse.numpy()
    )
    assert {x.dtype for x in (out, *gradients)} == {arguments["q"].dtype}
    names = "out", "lse", *(f"d_{name}" for name in tensors)
    results = dict(zip(names, map(to_torch, (out, lse, *gradients)), strict=True))
    ExpectedMla(tensors, d_out, d_lse, sees=lambda _: visible).check(results)


@on(CPU_FP32)
def test_the_explicit_backward_takes_tensors_that_need_gradients(target):
    leaves = leaves_of(draw(target, 20))
    d_out = random_d_out(leaves)
    out, lse = attnkit.mla_attention(**leaves, return_lse=True)
    gradients = attnkit.mla_attention_backward(d_out, *leaves.values(), out, lse)
    names = [f"d_{name}" for name in leaves]
    ExpectedMla(leaves, d_out).check(dict(zip(names, gradients, strict=True)))
    with pytest.raises(ValueError, match=r"d_out: expected shape \[2, 20, 3, 16\]"):
        attnkit.mla_attention_backward(d_out[:, 1:], *leaves.values(), out, lse)


@on(CPU_FP32)
def test_there_is_no_second_derivative(target):
    leaves = leaves_of(draw(target, 20))
    (dq,) = torch.autograd.grad(
        attnkit.mla_attention(**leaves).sum(), leaves["q"], create_graph=True
    )
    with pytest.raises(NotImplementedError, match="mla_attention has no second derivatives"):
        dq.sum().backward()


@on(CPU_FP32)
def test_decoding_from_numpy_with_lists(target):
    case = LatentCacheCase(target, [30, 9], 2, page_size=4)
    arguments = case.arguments | {
        **{name: case.arguments[name].numpy() for name in ("q", "cache")},
        **{name: case.arguments[name].tolist() for name in ("cache_lens", "block_table")},
        "rank": np.int64(case.rank),
    }
    out, lse = attnkit.mla_decode(**arguments, return_lse=True)
    case.check({"out": to_torch(out), "lse": to_torch(lse)})


BAD_ATTENTION = [
    ({"w_up_k": ones(25, 3, 16)}, "w_up_k: expected rank 24 like kv_latent, got 25"),
    ({"w_up_v": ones(23, 3, 16)}, "w_up_v: expected rank 24 like kv_latent, got 23"),
    ({"w_up_k": ones(24, 1, 16)}, "w_up_k: expected head count 3 like q, got 1"),
    ({"w_up_v": ones(24, 6, 16)}, "w_up_v: expected head count 3 like q, got 6"),
    ({"w_up_k": ones(24, 3, 8)}, "w_up_k: expected head dimension 16 like q, got 8"),
    ({"w_up_v": ones(24, 48)}, r"w_up_v: expected 3 axes \[rank, heads, v_dim\]"),
    ({"w_up_v": ones(24, 3, 0)}, "w_up_v: expected a last axis of at least 1"),
    ({"kv_latent": ones(3, 7, 24)}, "kv_latent: expected batch size 2 like q, got 3"),
    ({"kv_latent": ones(2, 7, 1, 24)}, r"kv_latent: expected 3 axes \[batch, seq, rank\]"),
    ({"q": ones(5, 3, 16)}, "q: expected 4 axes"),
    ({"q_rope": None}, "q_rope: expected an array to go with k_rope"),
    ({"k_rope": None}, "k_rope: expected an array to go with q_rope"),
    ({"k_rope": ones(2, 7, 4)}, "k_rope: expected RoPE dimension 8 like q_rope, got 4"),
    ({"k_rope": ones(2, 6, 8)}, "k_rope: expected length 7 like kv_latent, got 6"),
    ({"k_rope": ones(2, 7, 3, 8)}, "k_rope: expected 3 axes"),
    ({"q_rope": ones(2, 5, 1, 8)}, "q_rope: expected head count 3 like q, got 1"),
    ({"q_rope": ones(1, 5, 3, 8)}, "q_rope: expected batch size 2 like q, got 1"),
    ({"mask": ones(2, 5, 7).bool()}, r"mask: expected a shape that broadcasts to .* \[2, 3, 5, 7"),
    ({"scale": float("nan")}, "scale: expected a finite number"),
    ({"cu_seqlens_k": [0, 7]}, "cu_seqlens_q: expected offsets to go with cu_seqlens_k"),
    ({"cu_seqlens_q": [0, 5]}, "q: expected 3 axes"),
]
WRONG_KINDS = [
    ({"w_up_k": ones(24, 3, 16).half()}, "w_up_k: expected dtype float32 like q, got float16"),
    ({"k_rope": ones(2, 7, 8).double()}, "k_rope: expected dtype float32 like q"),
    ({"kv_latent": np.ones((2, 7, 24))}, "kv_latent: expected a PyTorch tensor"),
    ({"scale": "1"}, "scale: expected a number"),
]


def with_errors(values, kinds):
    cases = [(ValueError, *case) for case in values] + [(TypeError, *case) for case in kinds]
    return pytest.mark.parametrize(("error", "changes", "message"), cases)


@on(CPU_FP32)
@with_errors(BAD_ATTENTION, WRONG_KINDS)
def test_bad_arguments_to_attention(target, error, changes, message):
    for function in (attnkit.mla_attention, attnkit.explain_mla):
        with pytest.raises(error, match=message):
            function(**draw(target, 5, 7, rope_dim=8) | changes)


@on(CPU_FP32)
@in_forms()
def test_offsets_beyond_the_tokens(target, form):
    with pytest.raises(ValueError, match="cu_seqlens_q: expected offsets from 0 to"):
        attnkit.mla_attention(**draw(target, 9, batch=None), cu_seqlens_q=[0, 10])


@on(CPU_FP32)
@in_forms("folded")
def test_an_unknown_form(target, form):
    with pytest.raises(ValueError, match=r"ATTNKIT_MLA_FORM: expected fused, .* got folded"):
        attnkit.mla_attention(**draw(target, 5))


BAD_DECODING = [
    ({"cache": ones(9, 4, 12)}, "cache: expected width 16 like q, got 12"),
    ({"cache": ones(9, 4, 1, 16)}, r"cache: expected 3 axes \[pages, page_size, rank \+ rope_dim"),
    ({"cache": ones(9, 0, 16)}, "cache: expected a page size of at least 1"),
    ({"block_table": None}, r"cache: expected batch size 2 like q \(a paged cache needs block_"),
    ({"block_table": [[0]]}, "block_table: expected batch size 2"),
    ({"cache_lens": [1, 2, 3]}, r"cache_lens: expected shape \[batch\] = \[2\]"),
    ({"q": ones(2, 16, 16)}, "q: expected 4 axes"),
    ({"rank": 17}, "rank: expected a number from 1 to 16, the width of cache, got 17"),
    ({"rank": -1}, "rank: expected a number from 1 to 16"),
    ({"scale": float("inf")}, "scale: expected a finite number"),
]
WRONG_KINDS_IN_DECODING = [
    ({"cache": ones(9, 4, 16).half()}, "cache: expected dtype float32 like q"),
    ({"rank": 8.0}, "rank: expected an integer, got float"),
    ({"scale": None}, "scale: expected a number, got None"),
]


@on(CPU_FP32)
@with_errors(BAD_DECODING, WRONG_KINDS_IN_DECODING)
def test_bad_arguments_to_decoding(target, error, changes, message):
    arguments = LatentCacheCase(target, [20, 9], page_size=4).arguments | changes
    for function in (attnkit.mla_decode, attnkit.explain_mla_decode):
        with pytest.raises(error, match=message):
            function(**arguments)


@on(CPU_FP32)
def test_decoding_has_no_gradient(target):
    case = LatentCacheCase(target, [20])
    case.arguments["cache"].requires_grad_()
    with pytest.raises(NotImplementedError, match="cache: requires a gradient"):
        case.run()
    with torch.no_grad():
        case.check()


@on(CPU_FP32)
def test_a_prefix_needs_an_explicit_causal(target):
    arrays, case = draw(target, 20), mask_cases.prefix_lm(target.indices([5, 12]))
    with pytest.raises(ValueError, match="causal: expected an explicit causal="):
        attnkit.mla_attention(**arrays, mask=case.mask)
    check_mla(arrays, causal=False, **case.options)
