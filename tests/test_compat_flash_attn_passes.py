"""The forward and backward that ring attention calls, of FlashAttention-2 and -3."""

import inspect

import pytest
import torch

from attnkit.compat.flash_attn import flash_attn_interface as fa2
from attnkit.compat.flash_attn_3 import flash_attn_interface as fa3
from checking import Expected, ExpectedForward, assert_zero, random_d_out
from compiling import compiled, fresh_compiler  # noqa: F401
from dropout_masks import kept_on_the_cpu
from flash_attn_3_cases import FP64, TARGETS, meaning
from signatures import signature_text
from targets import on

SCORES = "dropout_p, softmax_scale, causal, window_size_left, window_size_right, softcap"
OFFSETS = "cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k"
KEPT = "dout, q, k, v, out, softmax_lse"
SIGNATURES = {
    fa2._flash_attn_forward: f"q, k, v, {SCORES}, alibi_slopes, return_softmax",
    fa2._flash_attn_backward: (
        f"{KEPT}, dq, dk, dv, {SCORES}, alibi_slopes, deterministic, rng_state=None"
    ),
    fa2._flash_attn_varlen_forward: (
        f"q, k, v, {OFFSETS}, dropout_p, softmax_scale, causal, window_size_left=-1, "
        "window_size_right=-1, softcap=0.0, alibi_slopes=None, return_softmax=False, "
        "block_table=None, leftpad_k=None, seqused_k=None, zero_tensors=False, num_splits=0"
    ),
    fa2._flash_attn_varlen_backward: (
        f"{KEPT}, dq, dk, dv, {OFFSETS}, {SCORES}, alibi_slopes, deterministic, rng_state=None, "
        "zero_tensors=False"
    ),
    fa3._flash_attn_forward: (
        "q, k, v, k_new=None, v_new=None, qv=None, out_=None, cu_seqlens_q=None, "
        "cu_seqlens_k=None, cu_seqlens_k_new=None, seqused_q=None, seqused_k=None, "
        "max_seqlen_q=None, max_seqlen_k=None, page_table=None, kv_batch_idx=None, "
        "leftpad_k=None, rotary_cos=None, rotary_sin=None, seqlens_rotary=None, q_descale=None, "
        "k_descale=None, v_descale=None, softmax_scale=None, causal=False, window_size_left=-1, "
        "window_size_right=-1, attention_chunk=0, softcap=0.0, rotary_interleaved=True, "
        "scheduler_metadata=None, num_splits=1, pack_gqa=None, sm_margin=0"
    ),
    fa3._flash_attn_backward: (
        f"{KEPT}, cu_seqlens_q=None, cu_seqlens_k=None, sequed_q=None, sequed_k=None, "
        "max_seqlen_q=None, max_seqlen_k=None, dq=None, dk=None, dv=None, softmax_scale=None, "
        "is_causal=False, window_size_left=-1, window_size_right=-1, softcap=0.0, "
        "deterministic=False, sm_margin=0"
    ),
}
PASSES = {
    "2": (fa2._wrapped_flash_attn_forward, fa2._wrapped_flash_attn_backward),
    "2 packed": (fa2._wrapped_flash_attn_varlen_forward, fa2._wrapped_flash_attn_varlen_backward),
    "3": (fa3._flash_attn_forward, fa3._flash_attn_backward),
    "3 packed": (fa3._flash_attn_forward, fa3._flash_attn_backward),
}
PLAIN = {"dropout_p": 0.0, "window_size_left": -1, "window_size_right": -1, "softcap": 0.0}


def test_signatures():
    assert {function: signature_text(function) for function in SIGNATURES} == SIGNATURES


def call(function, wrap=lambda function: function, **values):
    """As ring attention does: by the names in the signature, with None where it has no default."""
    assert inspect.isfunction(function)
    values = PLAIN | values | {"is_causal": values.get("causal", False)}
    parameters = inspect.signature(function).parameters.values()
    defaults = {x.name: None if x.default is x.empty else x.default for x in parameters}
    return wrap(function)(**{name: values.get(name, x) for name, x in defaults.items()})


def buffers(q, k, v, **_):
    """Views with gaps, as a ring passes parts of larger buffers."""
    arrays = {"dq": q, "dk": k, "dv": v}
    return {n: x.new_full((*x.shape, 2), torch.nan)[..., 0] for n, x in arrays.items()}


def make_arrays(target, kind, q_len, k_len):
    if "packed" not in kind:
        return dict(zip("qkv", target.qkv(q_len, k_len, heads=4, kv_heads=2), strict=True))
    arrays = target.packed_qkv(2 * q_len, 2 * k_len, heads=4, kv_heads=2)
    return dict(zip("qkv", arrays, strict=True)) | {
        "cu_seqlens_q": target.offsets([q_len + 3, q_len - 3]),
        "cu_seqlens_k": target.offsets([k_len + 3, k_len - 3]),
        "max_seqlen_q": q_len + 3,
        "max_seqlen_k": k_len + 3,
    }


def check_both(kind, arrays, reference, wrap=lambda function: function):
    forward, backward = PASSES[kind]
    out, lse, probabilities, rng_state = call(forward, wrap, **arrays)
    assert probabilities.numel() == 0
    dout, filled = random_d_out(arrays["q"], arrays["v"]), buffers(**arrays)
    kept = {"dout": dout, "out": out, "softmax_lse": lse, "rng_state": rng_state}
    row_sums = call(backward, wrap, **arrays, **kept, **filled)
    exact_sums = (dout.double() * out.double()).sum(-1).mT
    torch.testing.assert_close(row_sums, exact_sums.to(lse.dtype))
    reference = reference(rng_state) | {n: x for n, x in arrays.items() if n.startswith("cu_")}
    results = {"out": out, "lse": lse.mT} | {f"d_{n[1]}": x for n, x in filled.items()}
    Expected(*(arrays[name] for name in "qkv"), dout, **reference).check(results)


@on(TARGETS)
@pytest.mark.parametrize("kind", PASSES)
@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_options_and_rows_that_see_no_key(target, kind, wrap):
    options = {"softmax_scale": 0.2, "causal": True, "softcap": 3.0}
    arrays = make_arrays(target, kind, 30, 21) | options | {"window_size_left": 9}
    reference = meaning(options | {"window_size": (9, -1)})
    if "2" in kind:
        arrays["alibi_slopes"] = reference["alibi_slopes"] = torch.rand(2, 4, device=target.device)
    check_both(kind, arrays, lambda _: reference, wrap)


@on(TARGETS)
@pytest.mark.parametrize("kind", ["2", "3"])
def test_a_ring_merges_blocks_and_sums_their_gradients(target, kind):
    """Under `causal`, the first queries see no key of the short block."""
    forward, backward = PASSES[kind]
    q, k, v = target.qkv(20, 30, heads=4, kv_heads=2)
    blocks = [
        {"q": q, "k": k[:, :18], "v": v[:, :18]},
        {"q": q, "k": k[:, 18:], "v": v[:, 18:], "causal": True},
    ]
    outs, lses = zip(*(call(forward, **block)[:2] for block in blocks), strict=True)
    share = torch.sigmoid(lses[1] - lses[0]).mT[..., None]
    out = (outs[0] + share * (outs[1].to(share.dtype) - outs[0])).to(q.dtype)
    kept = {"dout": random_d_out(q, v), "out": out, "softmax_lse": torch.logaddexp(*lses)}
    filled = [buffers(**block) for block in blocks]
    for block, gradients in zip(blocks, filled, strict=True):
        call(backward, **block, **kept, **gradients)
    results = {"out": out, "lse": kept["softmax_lse"].mT, "d_q": filled[0]["dq"] + filled[1]["dq"]}
    results |= {f"d_{name}": torch.cat([x[f"d{name}"] for x in filled], 1) for name in "kv"}
    Expected(q, k, v, kept["dout"], sees=lambda at: (at.j < 18) | (at.j <= at.p)).check(results)


@on(TARGETS)
@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_rng_state_repeats_the_dropout(target, wrap):
    arrays, seeds = make_arrays(target, "2", 20, 30) | {"dropout_p": 0.3}, []

    def reference(rng_state):
        seeds.append(int(rng_state[0]))
        kept = kept_on_the_cpu(arrays["q"], arrays["k"], dropout_p=0.3, seed=seeds[-1])
        return {"dropout_p": 0.3, "kept": kept}

    for _ in range(2):
        check_both("2", arrays, reference, wrap)
    assert seeds[0] != seeds[1]


@on(TARGETS)
def test_the_vanishing_dropout_of_diffusers(target):
    arrays = make_arrays(target, "2", 20, 30) | {"dropout_p": 1e-30, "return_softmax": True}
    check_both("2", arrays, lambda _: {})


@on(TARGETS)
def test_packed_keys_from_leftpad_to_seqused(target):
    arrays, slopes = make_arrays(target, "packed", 8, 20), torch.rand(2, 4, device=target.device)
    q, k, v = (arrays[name] for name in "qkv")
    counts = {"leftpad_k": target.indices([5, 0]), "seqused_k": target.indices([19, 12])}
    for array in (k, v):
        array[:5] = array[19:23] = array[35:] = torch.nan
    options = {"causal": True, "alibi_slopes": slopes}
    out, lse, *_ = call(fa2._flash_attn_varlen_forward, **arrays, **counts, **options)
    k, v = (torch.cat([x[5:19], x[23:35]]) for x in (k, v))
    offsets = {"cu_seqlens_q": arrays["cu_seqlens_q"], "cu_seqlens_k": [0, 14, 26]}
    ExpectedForward(q, k, v, **offsets, **options).check({"out": out, "lse": lse.mT})


@on(TARGETS)
@pytest.mark.parametrize("used", [None, [20, 9]])
def test_packed_queries_on_pages(target, used):
    arrays, table = make_arrays(target, "packed", 8, 20), target.indices([[4, 0, 2], [1, 5, 3]])
    pages = dict(zip("kv", target.randn(2, 6, 8, 2, target.dim), strict=True))
    pages |= {"block_table": table, "seqused_k": used and target.indices(used)}
    out, lse, *_ = call(fa2._flash_attn_varlen_forward, **arrays | pages)
    lengths = used or [23, 17]
    k, v = (
        torch.cat(
            [pages[name][row].flatten(0, 1)[:n] for row, n in zip(table, lengths, strict=True)]
        )
        for name in "kv"
    )
    offsets = {"cu_seqlens_q": arrays["cu_seqlens_q"], "cu_seqlens_k": target.offsets(lengths)}
    ExpectedForward(arrays["q"], k, v, **offsets).check({"out": out, "lse": lse.mT})
    with pytest.raises(NotImplementedError, match=r"^leftpad_k: "):
        call(fa2._flash_attn_varlen_forward, **arrays | pages, leftpad_k=target.indices([1, 1]))


@on(TARGETS)
def test_partly_used_rows_of_a_batch_and_a_given_out(target):
    q, k, v = target.qkv(10, 14, batch=1)
    used_q, used_k, out_ = target.indices([7]), target.indices([9]), torch.full_like(q, torch.nan)
    options = {"seqused_q": used_q, "seqused_k": used_k, "out_": out_, "causal": True}
    out, lse, *_ = fa3._flash_attn_forward(q, k, v, **options)
    assert out is out_
    dout, filled = random_d_out(q, v), buffers(q, k, v)
    fa3._flash_attn_backward(
        dout, q, k, v, out, lse, None, None, used_q, used_k, is_causal=True, **filled
    )
    assert_zero(out[:, 7:], filled["dq"][:, 7:], filled["dk"][:, 9:], filled["dv"][:, 9:])
    results = {"out": out[:, :7], "d_q": filled["dq"][:, :7], "d_k": filled["dk"][:, :9]}
    Expected(q[:, :7], k[:, :9], v[:, :9], dout[:, :7], causal=True).check(results)


@on(FP64)
def test_bad_calls(target):
    arrays = make_arrays(target, "2", 5, 7)
    out, lse, *_ = call(fa2._flash_attn_forward, **arrays)
    with pytest.raises(NotImplementedError, match=r"^return_softmax: "):
        call(fa2._flash_attn_forward, **arrays, dropout_p=0.1, return_softmax=True)
    arrays |= {"dout": out, "out": out, "softmax_lse": lse} | buffers(**arrays)
    for error, name, changes in [
        (ValueError, "rng_state", {"dropout_p": 0.1}),
        (ValueError, "softmax_lse", {"softmax_lse": lse.mT}),
        (ValueError, "dout", {"dout": out[:1]}),
        (ValueError, "dk", {"dk": out}),
        (TypeError, "dv", {"dv": arrays["dv"].float()}),
    ]:
        with pytest.raises(error, match=f"^{name}: "):
            call(fa2._flash_attn_backward, **arrays | changes)
    assert arrays["dq"].isnan().all()
