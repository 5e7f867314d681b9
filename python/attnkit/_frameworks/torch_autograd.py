"""Gradients in eager PyTorch, where an autograd function costs a fraction of an operator."""

from collections.abc import Sequence
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from attnkit._frameworks.base import NO_DOUBLE_BACKWARD, Array
from attnkit._operation import Operation


def refuse_double_backward(ctx: Any, *upstream: Array) -> NoReturn:
    raise NotImplementedError(NO_DOUBLE_BACKWARD)


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, operation: Operation, *inputs: Array) -> tuple[Array, ...]:
        operation.refuse_gradients(ctx.needs_input_grad[1:])
        results = operation.forward(inputs)
        operation.expect_backward(inputs)
        ctx.operation = operation
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *(results if operation.keeps_results else ()))
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Array) -> tuple[Array, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[1:]
        inputs, results = saved[: len(wanted)], saved[len(wanted) :]
        upstream = tuple(d if d is None else d.resolve_neg() for d in upstream)
        gradients = ctx.operation.backward(inputs, results, upstream, wanted)
        if torch.is_grad_enabled():
            gradients = _NoSecondDerivative.apply(gradients, *inputs, *upstream)
        return None, *gradients


class _NoSecondDerivative(torch.autograd.Function):
    """Ties gradients to all they depend on, so that differentiating them cannot give a silent 0."""

    @staticmethod
    def forward(ctx: Any, gradients: tuple[Array, ...], *sources: Array) -> tuple[Array, ...]:
        return gradients

    backward = staticmethod(refuse_double_backward)


def refuse_other_transforms(inputs: Sequence[Array]) -> None:
    """A native call would drop a tangent silently, and cannot read the wrappers of torch.func."""
    if forward_ad._current_level < 0 and not torch._C._are_functorch_transforms_active():
        return
    for x in inputs:
        if x is not None and (
            torch._C._functorch.is_functorch_wrapped_tensor(x)
            or forward_ad.unpack_dual(x).tangent is not None
        ):
            raise NotImplementedError(
                "attnkit has no forward-mode derivatives and takes no torch.func transform; "
                "use backward or torch.autograd.grad"
            )


def differentiate(operation: Operation, inputs: Sequence[Array]) -> tuple[Array, ...]:
    results: tuple[Array, ...] = _Differentiable.apply(operation, *inputs)
    return results
