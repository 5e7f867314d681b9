"""FlashAttention-3's training functions and its merge. Its decoding step has a file of its own."""

import pytest
import torch

import attnkit
from attnkit.compat import flash_attn_3
from attnkit.compat.flash_attn_3 import (
    flash_attn_combine,
    flash_attn_func,
    flash_attn_qkvpacked_func,
    flash_attn_varlen_func,
)
from checking import Expected, ExpectedForward, assert_zero, random_d_out
from compiling import compiled, fresh_compiler  # noqa: F401
from flash_attn_3_cases import FP64, NARROW, TARGETS, descaled, descales, meaning, part, to_fp8
from signatures import signature_text
from targets import EACH_DEVICE, on

DESCALES = "q_descale=None, k_descale=None, v_descale=None"
SCORES = "window_size=(-1, -1), attention_chunk=0, softcap=0.0"
SHARED = (
    f"softmax_scale=None, causal=False, qv=None, {DESCALES}, {SCORES}, num_splits=1, "
    "pack_gqa=None, deterministic=False, sm_margin=0, return_attn_probs=False"
)
SIGNATURES = {
    "flash_attn_combine": "out_partial, lse_partial, out=None, out_dtype=None",
    "flash_attn_func": f"q, k, v, {SHARED}",
    "flash_attn_qkvpacked_func": (
        f"qkv, softmax_scale=None, causal=False, {DESCALES}, {SCORES}, deterministic=False, "
        "num_heads_q=None, sm_margin=0, return_attn_probs=False"
    ),
    "flash_attn_varlen_func": (
        "q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, seqused_q=None, "
        f"seqused_k=None, {SHARED}"
    ),
    "flash_attn_with_kvcache": (
        "q, k_cache, v_cache, k=None, v=None, qv=None, rotary_cos=None, rotary_sin=None, "
        "cache_seqlens=None, cache_batch_idx=None, cache_leftpad=None, page_table=None, "
        "cu_seqlens_q=None, cu_seqlens_k_new=None, max_seqlen_q=None, rotary_seqlens=None, "
        f"{DESCALES}, softmax_scale=None, causal=False, {SCORES}, rotary_interleaved=True, "
        "scheduler_metadata=None, num_splits=0, pack_gqa=None, sm_margin=0, "
        "return_softmax_lse=False"
    ),
    "get_scheduler_metadata": (
        "batch_size, max_seqlen_q, max_seqlen_k, num_heads_q, num_heads_kv, headdim, "
        "cache_seqlens, qkv_dtype=torch.bfloat16, headdim_v=None, cu_seqlens_q=None, "
        "cu_seqlens_k_new=None, cache_leftpad=None, page_size=None, max_seqlen_k_new=0, "
        "causal=False, window_size=(-1, -1), attention_chunk=0, has_softcap=False, num_splits=0, "
        "pack_gqa=None, sm_margin=0"
    ),
}
LAYOUTS = ["batched", "packed", "packed used", "batched used", "packed q", "packed k used"]
OPTIONS = [
    {},
    {"causal": True, "attention_chunk": 7, "softmax_scale": 0.2},
    {"window_size": (9, 3), "attention_chunk": 16, "softcap": 3.0},
]


def test_signatures(monkeypatch):
    for module in (flash_attn_3, flash_attn_3.flash_attn_interface):
        assert {x: signature_text(getattr(module, x)) for x in module.__all__} == SIGNATURES
    monkeypatch.delattr(attnkit.compat, "flash_attn_3")
    assert attnkit.compat.flash_attn_3 is flash_attn_3


def make_call(target, layout, with_qv=False, **options):
    """Three sequences. The second has more queries than keys, and spare tokens hold NaN."""
    call = {}
    for side, names, heads, counts, used in [
        ("q", ["q", "qv"][: 1 + with_qv], 4, [20, 30, 9], [17, 30, 0]),
        ("k", ["k", "v"], 2, [40, 11, 25], [33, 4, 25]),
    ]:
        is_packed = layout in ("packed", "packed used") or f"packed {side}" in layout
        offsets = target.offsets(counts) if is_packed else None
        rows = (sum(counts),) if is_packed else (3, max(counts))
        for name in names:
            call[name] = target.randn(*rows, heads, target.dim * (2 if "v" in name else 1))
            for b in range(3 if "used" in layout else 0):
                part(call[name], offsets, b)[used[b] :] = torch.nan
        if layout != "batched":
            call |= {f"cu_seqlens_{side}": offsets, f"max_seqlen_{side}": max(counts)}
        if "used" in layout:
            call |= {f"seqused_{side}": target.indices(used), f"max_seqlen_{side}": max(used)}
    return call | options


def run(call, wrap=lambda function: function, **options):
    function = flash_attn_varlen_func if "cu_seqlens_q" in call else flash_attn_func
    return wrap(function)(**call, **options)


def used_part(call, side, array, b):
    """Also gives the spare tokens."""
    whole = part(array, call.get(f"cu_seqlens_{side}"), b)
    count = call[f"seqused_{side}"][b] if f"seqused_{side}" in call else len(whole)
    return whole[:count], whole[count:]


def check_call(call, wrap=lambda function: function):
    names = [name for name in ("qv", "q", "k", "v") if name in call]
    leaves = [call[name].requires_grad_() for name in names]
    out, lse = run(call, wrap, return_attn_probs=True)
    assert lse.is_contiguous()
    d_out = random_d_out(call["q"], call["v"])
    found = dict(zip(names, torch.autograd.grad(out, leaves, d_out), strict=True))
    found |= {"out": out.detach(), "lse": lse.detach().mT}
    for b in range(3):

        def cut(name, array, b=b):
            return used_part(call, "k" if name in "kv" else "q", array.detach(), b)

        assert_zero(*(cut(name, x)[1] for name, x in found.items() if name != "lse"))
        given = {name: cut(name, call[name])[0][None] for name in names}
        got = {name: cut(name, x)[0][None] for name, x in found.items()}
        q, k, v = given["q"], given["k"], given["v"]
        results = {"out": got["out"], "lse": got["lse"]}
        if "qv" in call:
            q, k = torch.cat([q, given["qv"]], -1), torch.cat([k, v], -1)
            results["d_q"] = torch.cat([got["q"], got["qv"]], -1)
        else:
            results |= {f"d_{name}": got[name] for name in "qkv"}
        expected = Expected(q, k, v, cut("out", d_out)[0][None], **meaning(call))
        expected.check(results)
        if "qv" in call and q.dtype == torch.float64:
            d_k, through_scores = expected.exact["d_k"].split(
                [x.shape[-1] for x in (got["k"], v)], -1
            )
            torch.testing.assert_close(got["k"], d_k)
            torch.testing.assert_close(got["v"], expected.exact["d_v"] + through_scores)


@on(TARGETS)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("with_qv", [False, True])
def test_layouts_and_options(target, layout, with_qv):
    for options in OPTIONS:
        check_call(make_call(target, layout, with_qv, **options))


@on(TARGETS)
def test_what_only_steers_its_kernels_changes_nothing(target):
    call = make_call(target, "packed", causal=True)
    assert run(call).equal(run(call, num_splits=3, pack_gqa=True, sm_margin=8))


@on(FP64)
@pytest.mark.parametrize("layout", ["batched", "packed"])
def test_deterministic_is_passed_on(target, layout, monkeypatch):
    seen = []

    def spy(*arrays, **options):
        seen.append(options["deterministic"])
        return attnkit.attention(*arrays, **options)

    monkeypatch.setattr(flash_attn_3._training, "attention", spy)
    for wanted in (True, False):
        run(make_call(target, layout), deterministic=wanted)
    assert seen == [True, False]


@on(NARROW)
@pytest.mark.parametrize("layout", ["batched", "packed used"])
@pytest.mark.parametrize("with_qv", [False, True])
def test_fp8_with_descales(target, layout, with_qv):
    call = make_call(target, layout, with_qv, **OPTIONS[2], **descales(target, 3, 2))
    call = to_fp8(call, *(name for name in ("q", "k", "v", "qv") if name in call))
    out, lse = run(call, return_attn_probs=True)
    assert out.dtype == torch.bfloat16
    for b in range(2):

        def real(name, factor, side, b=b):
            array = used_part(call, side, call[name], b)[0]
            return descaled(call, factor, b, array).bfloat16()[None]

        q, k, v = real("q", "q", "q"), real("k", "k", "k"), real("v", "v", "k")
        if with_qv:
            q, k = torch.cat([q, real("qv", "q", "q")], -1), torch.cat([k, v], -1)
        results = {"out": out, "lse": lse.mT}
        results = {name: used_part(call, "q", x, b)[0][None] for name, x in results.items()}
        ExpectedForward(q, k, v, **meaning(call)).check(results)


@on(TARGETS)
@pytest.mark.parametrize("kv_heads", [4, 1])
def test_qkvpacked(target, kv_heads):
    q, k, v = (x.requires_grad_() for x in target.qkv(30, heads=4, kv_heads=kv_heads))
    options = OPTIONS[1] | OPTIONS[2] | {"return_attn_probs": True}
    if kv_heads == 4:
        out, lse = flash_attn_qkvpacked_func(torch.stack([q, k, v], 2), **options)
    else:
        out, lse = flash_attn_qkvpacked_func(torch.cat([q, k, v], 2), num_heads_q=4, **options)
    out.backward(d_out := random_d_out(q, v))
    results = {"out": out.detach(), "lse": lse.detach().mT, "d_q": q.grad, "d_v": v.grad}
    Expected(q, k, v, d_out, **meaning(options)).check(results)


@on(TARGETS)
@pytest.mark.parametrize("layout", ["batched", "packed used"])
def test_one_graph_serves_every_option(target, layout):
    check_call(make_call(target, layout, True, **OPTIONS[1]), lambda f: compiled(f, dynamic=True))


@on(EACH_DEVICE)
def test_combine(target):
    q, k, v = target.qkv(9, 40)
    parts = [
        flash_attn_func(q, k[:, keys], v[:, keys], return_attn_probs=True)
        for keys in (slice(0, 0), slice(0, 25), slice(25, 40))
    ]
    outs, lses = (torch.stack(x).float() for x in zip(*parts, strict=True))
    out, lse = flash_attn_combine(outs, lses.mT, out_dtype=q.dtype)
    ExpectedForward(q, k, v).check({"out": out, "lse": lse})
    buffer = torch.full_like(outs[0], torch.nan)
    assert compiled(flash_attn_combine)(outs, lses.mT, buffer)[0] is buffer
    assert buffer.to(q.dtype).equal(out)
    with pytest.raises(TypeError, match=r"^out: expected dtype torch.float16"):
        flash_attn_combine(outs, lses.mT, buffer, torch.float16)
    with pytest.raises(ValueError, match=r"^lse_partial: "):
        flash_attn_combine(outs, lses)


@on(FP64)
def test_bad_calls(target):
    call = make_call(target, "packed used", True)
    for error, name, changes in [
        (ValueError, "q", {"cu_seqlens_q": None}),
        (ValueError, "cu_seqlens_k", {"cu_seqlens_k": target.offsets([76])}),
        (ValueError, "seqused_q", {"seqused_q": [21, 0, 0]}),
        (ValueError, "seqused_k", {"seqused_k": [1, -1, 1]}),
        (ValueError, "seqused_k", {"seqused_k": [1, 1]}),
        (ValueError, "max_seqlen_k", {"max_seqlen_k": 32}),
        (TypeError, "max_seqlen_q", {"max_seqlen_q": None}),
        (ValueError, "qv", {"qv": call["q"]}),
        (TypeError, "qv", {"qv": call["qv"].float()}),
        (TypeError, "v", {"v": call["v"].float()}),
        (ValueError, "v", {"v": call["v"][1:]}),
        (ValueError, "k", {"k": call["k"][..., 1:]}),
        (ValueError, "k_descale", {"k_descale": torch.ones(3, 4)}),
        (TypeError, "v_descale", {"v_descale": torch.ones(3, 2).int()}),
        (TypeError, "attention_chunk", {"attention_chunk": 2.0}),
    ]:
        with pytest.raises(error, match=f"^{name}: "):
            run(call | changes)
    for name, shape, heads in [("num_heads_q", (7,), 4), ("qkv", (6,), None), ("qkv", (3, 2), 4)]:
        with pytest.raises(ValueError, match=f"^{name}: "):
            flash_attn_qkvpacked_func(target.randn(1, 5, *shape, 8), num_heads_q=heads)
