"""The fast path of the commonest eager call: q, k, v and perhaps a mask, for `out` alone.

Python's layers would cost it more than its launch does, so it makes no `Operation` until the
backward.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled

from attnkit import _threads
from attnkit._frameworks import Array, Backward, Framework
from attnkit._library import address_of, native
from attnkit._operation import OPERATIONS
from attnkit._torch import internals
from attnkit._torch.autograd import gradients_of, refuse_other_transforms
from attnkit.masks._mask import Mask, as_mask
from attnkit.masks._nodes import Kind

# The framework, `causal`, `scale`, `deterministic`, `heads_first` and the mask.
_Call = tuple[Framework, bool, float | None, bool, bool, Mask | Tensor | None]

_NAMES = "q", "k", "v", "out", "causal", "scale", "deterministic", "heads_first"
_INFERRING = address_of(*_NAMES)
_TRAINING = address_of(*_NAMES, "lse", "with_lse_terms", "keep_plan")


def _forward(call: _Call, q: Tensor, k: Tensor, v: Tensor, keeps: bool) -> tuple[Array, ...]:
    """`out` and, if it `keeps` them, the rest of `Attention.forward_and_keep`."""
    framework, causal, scale, deterministic, heads_first, mask = call
    words: Sequence[object] = ()
    if mask is not None:
        words = mask.words_on(framework, q) if isinstance(mask, Mask) else (Kind.BLOCKS, mask, 1)
    out, lse = framework.empty_out_and_lse(q, v.shape, keeps, None, heads_first, True)
    if keeps:
        words = lse, True, True, *words
    names, threads = _TRAINING if keeps else _INFERRING, _threads.openmp_is_safe
    attend = native("attention")
    plan = attend(threads, names, q, k, v, out, causal, scale, deterministic, heads_first, *words)
    return out, lse, plan


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, q: Tensor, k: Tensor, v: Tensor) -> Array:
        results = _forward(call, q, k, v, True)
        ctx.call = call
        ctx.save_for_backward(q, k, v, *results)
        return results[0]

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Array, ...]:
        framework, causal, scale, deterministic, heads_first, mask = ctx.call
        q, k, v, out, lse, plan = ctx.saved_tensors
        settings = {"causal": causal, "scale": scale, "deterministic": deterministic}
        settings["heads_first"], settings["with_lse_terms"] = heads_first, True
        operation = OPERATIONS["attention"](framework, settings, (), as_mask(mask))
        inputs, results = {"q": q, "k": k, "v": v}, {"out": out, "lse": lse, "plan": plan}
        return None, *gradients_of(operation, Backward(inputs, results, {"out": d_out}, inputs))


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
    for x in (q, k, v):
        if not (isinstance(x, Tensor) and (x.is_cuda or x.is_cpu)) or x.is_neg():
            q, k, v = map(framework.adopt, "qkv", (q, k, v))
            break
    if internals.is_any_autocast_enabled():
        q, k, v = framework.autocast((q, k, v))
    if is_transformed := internals.may_be_transformed():
        refuse_other_transforms((q, k, v))
    deterministic = bool(deterministic) or internals.are_deterministic_algorithms_enabled()
    if mask is not None and type(mask) is not Tensor:
        mask = as_mask(mask)
    call = framework, bool(causal), scale, deterministic, heads_first, mask
    if is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return (_Attention.apply if is_transformed else _record)(call, q, k, v)
    return _forward(call, q, k, v, False)[0]
