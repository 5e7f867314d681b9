"""The short way of the commonest eager call: q, k and v alone, for `out` alone.

Python's layers would cost it more than its launch does, so it makes no `Operation` until the
backward.
"""

from typing import Any

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _are_functorch_transforms_active

from attnkit import _threads
from attnkit._attention_call import NO_MODIFIERS, AttentionCall, plain_settings
from attnkit._frameworks.base import Array, Framework
from attnkit._frameworks.torch_autograd import gradients_of, recorder, refuse_other_transforms
from attnkit._library import native

_WANTED = (True, True, True) + (False,) * len(NO_MODIFIERS)

# The framework, `causal`, `scale`, `deterministic` and `heads_first`.
_Call = tuple[Framework, bool, float | None, bool, bool]


def _forward(call: _Call, q: Tensor, k: Tensor, v: Tensor, with_lse: bool) -> tuple[Array, Array]:
    framework, causal, scale, deterministic, heads_first = call
    out, lse = results = framework.empty_out_and_lse(q, v.shape, with_lse, None, heads_first)
    attend = native("plain_attention")
    attend(_threads.openmp_is_safe, heads_first, q, k, v, out, lse, causal, scale, deterministic)
    return results


class _Attention(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: _Call, q: Tensor, k: Tensor, v: Tensor) -> Array:
        out, lse = _forward(call, q, k, v, True)
        ctx.call = call
        ctx.save_for_backward(q, k, v, out, lse)
        return out

    @staticmethod
    def backward(ctx: Any, d_out: Tensor) -> tuple[Array, ...]:
        (framework, *options, heads_first), saved = ctx.call, ctx.saved_tensors
        operation = AttentionCall(framework, plain_settings(*options), heads_first=heads_first)
        inputs, results = saved[:3] + NO_MODIFIERS, saved[3:]
        return None, *gradients_of(operation, inputs, results, (d_out, None), _WANTED)[:3]


_record = recorder(_Attention)


def attend_plainly(
    framework: Framework,
    q: Array,
    k: Array,
    v: Array,
    causal: bool,
    scale: float | None,
    deterministic: bool,
    heads_first: bool,
) -> Array:
    adopt = framework.adopt
    q, k, v = inputs = framework.autocast((adopt("q", q), adopt("k", k), adopt("v", v)))
    refuse_other_transforms(inputs)
    deterministic = bool(deterministic) or framework.wants_determinism()
    call = framework, bool(causal), scale, deterministic, heads_first
    if is_grad_enabled() and (q.requires_grad or k.requires_grad or v.requires_grad):
        return (_Attention.apply if _are_functorch_transforms_active() else _record)(call, q, k, v)
    return _forward(call, q, k, v, False)[0]
