"""The fast path of the commonest eager call: q, k, v and perhaps a mask, for `out` alone.

Python's layers would cost it more than its launch does, so it makes no `Operation`.
"""

from collections.abc import Iterable
from itertools import compress
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from attnkit import _threads
from attnkit._frameworks import Array, Backward, Framework
from attnkit._library import address_of, native
from attnkit._operation import OPERATIONS, Operation
from attnkit._torch import internals
from attnkit._torch.autograd import other_backward
from attnkit._torch.tensors import PLAIN
from attnkit.masks._mask import Mask, as_mask
from attnkit.masks._nodes import Kind

# The framework, the settings among the names below, and the mask.
_Call = tuple[Framework, tuple[bool, float | None, bool, bool], Mask | Tensor | None]

_SETTINGS = "causal", "scale", "deterministic", "heads_first"
_NAMES = "q", "k", "v", "out", *_SETTINGS
_INFERRING = address_of(*_NAMES)
_TRAINING = address_of(*_NAMES, "lse", "with_lse_terms", "keep_plan")
_BACKWARD = address_of(*_NAMES, "lse", "with_lse_terms", "plan", "d_out", "d_q", "d_k", "d_v")
# By `heads_first`, which only the drop-in sets. Its result lies in memory as q does.
_FORMS = (None, False, True, False), (None, True, True, True)


def _invoke(function: str, names: int, call: _Call, arrays: tuple[Array, ...], *more: Any) -> Any:
    """`arrays` are q, k, v and out."""
    framework, settings, mask = call
    if isinstance(mask, Mask):
        more += (*mask.words_on(framework, arrays[0]),)
    elif mask is not None:
        more += Kind.BLOCKS, mask, 1
    return native(function)(_threads.openmp_is_safe, names, *arrays, *settings, *more)


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, q: Tensor, k: Tensor, v: Tensor) -> Array:
        out, lse = call[0].empty_out_and_lse(q, v.shape, True, _FORMS[call[1][-1]])
        plan = _invoke("attention", _TRAINING, call, (q, k, v, out), lse, True, True)
        ctx.call, ctx.keys_are_values = call, k is v
        ctx.save_for_backward(q, k, v, out, lse, plan)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Array, ...]:
        q, k, v, out, lse, plan = saved = ctx.saved_tensors
        call, d_out = ctx.call, d_out.resolve_neg() if d_out.is_neg() else d_out
        if not internals.is_plain_backward(d_out):
            return None, *_other_backward(ctx, saved, d_out)
        d_q, d_k = call[0].empty_like(q), call[0].empty_like(k)
        # Given one array for both, the kernels write the sum.
        d_v = d_k if ctx.keys_are_values else call[0].empty_like(v)
        arrays = lse, True, plan, d_out, d_q, d_k, d_v
        _invoke("attention_backward", _BACKWARD, call, (q, k, v, out), *arrays)
        return None, d_q, d_k, None if ctx.keys_are_values else d_v


def _as_operation(call: _Call) -> Operation:
    framework, values, mask = call
    settings = {name: x for name, x in zip(_SETTINGS, values, strict=True) if x is not False}
    if "heads_first" in settings:
        settings["follows_q"] = True
    return OPERATIONS["attention"](framework, settings, ("out",), as_mask(mask))


def _other_backward(ctx: Any, saved: tuple[Array, ...], d_out: Tensor) -> Iterable[Array]:
    q, k, v, out, lse, plan = saved
    operation = _as_operation(ctx.call)
    operation.expect_backward()
    inputs, results = {"q": q, "k": k, "v": v}, {"out": out, "lse": lse, "plan": plan}
    wanted = list(compress(inputs, ctx.needs_input_grad[1:]))
    call = Backward(inputs, results, {"out": d_out}, wanted)
    return map(other_backward(operation, call).get, inputs)


_record = internals.bare_apply(_Attention)


def fast_attention(
    framework: Framework,
    q: Array,
    k: Array,
    v: Array,
    causal: bool,
    mask: Mask | Array | None,
    scale: float | None,
    deterministic: bool,
    heads_first: bool = False,
) -> Array:
    deterministic = bool(deterministic) or internals.are_deterministic_algorithms_enabled()
    if mask is not None and type(mask) is not Tensor:
        mask = as_mask(mask)
    call = framework, (bool(causal), scale, deterministic, heads_first), mask
    for x in (q, k, v):
        if type(x) not in PLAIN or not (x.is_cuda or x.is_cpu) or x.is_neg():
            return framework.run(_as_operation(call), {"q": q, "k": k, "v": v})
    if internals.is_any_autocast_enabled():
        cast = framework.autocast((q, k) if k is v else (q, k, v))
        q, k, v = cast[0], cast[1], cast[-1]
    if is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return _record(call, q, k, v)
    out, _ = framework.empty_out_and_lse(q, v.shape, False, _FORMS[heads_first])
    _invoke("attention", _INFERRING, call, (q, k, v, out))
    return out
