"""The short way of the commonest eager call: q, k, v and perhaps a mask, for `out` alone.

Python's layers would cost it more than its launch does, so it makes no `Operation` until the
backward.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active

from attnkit import _threads
from attnkit._attention_call import NO_MODIFIERS, AttentionCall, plain_settings
from attnkit._frameworks.base import Array, Framework
from attnkit._frameworks.torch_autograd import gradients_of, recorder, refuse_other_transforms
from attnkit._library import native
from attnkit.masks._mask import Mask, as_mask
from attnkit.masks._nodes import Kind

_WANTED = (True, True, True) + (False,) * len(NO_MODIFIERS)

# The framework, `causal`, `scale`, `deterministic`, `heads_first` and the mask.
_Call = tuple[Framework, bool, float | None, bool, bool, Mask | Tensor | None]


def _forward(call: _Call, q: Tensor, k: Tensor, v: Tensor, keeps: bool) -> tuple[Array, ...]:
    """`out` and, if it `keeps` them, the rest of `AttentionCall.forward_and_keep`."""
    framework, causal, scale, deterministic, heads_first, mask = call
    words: Sequence[object] = ()
    if isinstance(mask, Mask):
        words = mask.words_on(framework, q)
    elif mask is not None:
        words = Kind.BLOCKS, mask, 1
    out, lse = framework.empty_out_and_lse(q, v.shape, keeps, None, heads_first, True)
    plan = native("plain_attention")(
        _threads.openmp_is_safe,
        heads_first,
        q,
        k,
        v,
        out,
        lse,
        causal,
        scale,
        deterministic,
        *words,
    )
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
        settings, saved = plain_settings(causal, scale, deterministic, True), ctx.saved_tensors
        operation = AttentionCall(framework, settings, as_mask(mask), heads_first)
        inputs, results = saved[:3] + NO_MODIFIERS, saved[3:]
        return None, *gradients_of(operation, inputs, results, (d_out, None), _WANTED)[:3]


_record = recorder(_Attention)


def attend_plainly(
    framework: Framework,
    q: Array,
    k: Array,
    v: Array,
    causal: bool,
    mask: Mask | Array | None,
    scale: float | None,
    deterministic: bool,
    heads_first: bool,
) -> Array:
    adopt = framework.adopt
    q, k, v = inputs = framework.autocast((adopt("q", q), adopt("k", k), adopt("v", v)))
    refuse_other_transforms(inputs)
    deterministic = bool(deterministic) or framework.wants_determinism()
    if mask is not None and type(mask) is not Tensor:
        mask = as_mask(mask)
    call = framework, bool(causal), scale, deterministic, heads_first, mask
    if is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return (_Attention.apply if _are_functorch_transforms_active() else _record)(call, q, k, v)
    return _forward(call, q, k, v, False)[0]
