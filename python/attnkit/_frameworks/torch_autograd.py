"""Gradients in eager PyTorch, where an autograd function costs a fraction of an operator."""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import torch
from torch._C import _are_functorch_transforms_active
from torch.autograd import forward_ad

from attnkit._frameworks.base import NO_DOUBLE_BACKWARD, Array
from attnkit._operation import Operation


def refuse_double_backward(ctx: Any, *upstream: Array) -> NoReturn:
    raise NotImplementedError(NO_DOUBLE_BACKWARD)


def recorder(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """Its `apply`, less the slow Python that some releases put around it for torch.func."""
    apply: Callable[..., Any] = vars(torch._C._FunctionBase)["apply"].__get__(None, function)
    return apply


def gradients_of(
    operation: Operation,
    inputs: Sequence[Array],
    results: Sequence[Array],
    upstream: Sequence[Array],
    wanted: Sequence[bool],
) -> tuple[Array, ...]:
    upstream = [d.resolve_neg() if d is not None and d.is_neg() else d for d in upstream]
    gradients = operation.backward(inputs, results, upstream, wanted)
    if torch.is_grad_enabled():
        gradients = _NoSecondDerivative.apply(gradients, *inputs, *upstream)
    return gradients


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, operation: Operation, with_lse: bool, *inputs: Array
    ) -> tuple[Array, ...]:
        operation.refuse_gradients(ctx.needs_input_grad[2:])
        operation.expect_backward()
        results = operation.forward_and_keep(inputs)
        ctx.operation = operation
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *(results if operation.keeps_results else ()))
        return operation.public(results, with_lse)

    @staticmethod
    def backward(ctx: Any, *upstream: Array) -> tuple[Array, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        inputs, results = saved[: len(wanted)], saved[len(wanted) :]
        return None, None, *gradients_of(ctx.operation, inputs, results, upstream, wanted)


class _NoSecondDerivative(torch.autograd.Function):
    """Ties gradients to all they depend on, so that differentiating them cannot give a silent 0."""

    @staticmethod
    def forward(ctx: Any, gradients: tuple[Array, ...], *sources: Array) -> tuple[Array, ...]:
        return gradients

    backward = staticmethod(refuse_double_backward)


def refuse_other_transforms(inputs: Sequence[Array]) -> None:
    """A native call would drop a tangent silently, and cannot read the wrappers of torch.func."""
    if forward_ad._current_level < 0 and not _are_functorch_transforms_active():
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


_record = recorder(_Differentiable)


def differentiate(
    operation: Operation, inputs: Sequence[Array], with_lse: bool
) -> tuple[Array, ...]:
    record = _Differentiable.apply if _are_functorch_transforms_active() else _record
    results: tuple[Array, ...] = record(operation, with_lse, *inputs)
    return results
