"""Gradients in eager PyTorch, where an autograd function costs a fraction of an operator."""

from collections.abc import Iterable
from typing import Any, NoReturn

import torch
from torch.autograd import forward_ad

from attnkit._frameworks.base import NO_DOUBLE_BACKWARD, Array, Arrays, Backward
from attnkit._operation import Operation
from attnkit._torch import internals


def refuse_double_backward(ctx: Any, *upstream: Array) -> NoReturn:
    raise NotImplementedError(NO_DOUBLE_BACKWARD)


def first_order(gradients: tuple[Array, ...], *sources: Array) -> tuple[Array, ...]:
    """Ties them to their sources if a backward records a graph."""
    return _NoSecondDerivative.apply(gradients, *sources) if torch.is_grad_enabled() else gradients


class _Differentiable(torch.autograd.Function):
    """Autograd finds only the tensors that are arguments, so `arrays` repeats the inputs."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Operation, Arrays, list[str]], *arrays: Array) -> Any:
        operation, inputs, wanted = call
        results = operation.forward_and_keep(inputs)
        kept = results if operation.keeps_results else {}
        for name in operation.without_gradient:
            if name in operation.requested:
                ctx.mark_non_differentiable(results[name])
                kept = operation.differentiable(kept)
        ctx.call = operation, (*inputs,), (*kept,), wanted
        ctx.save_for_backward(*arrays, *kept.values())
        if len(operation.requested) == 1:
            return results["out"]
        ctx.set_materialize_grads(False)
        return operation.returned(operation.public(results))

    @staticmethod
    def backward(ctx: Any, *gradients: Array) -> tuple[Array, ...]:
        operation, names, kept, wanted = ctx.call
        saved, upstream = iter(ctx.saved_tensors), {}
        # `strict` would cost half a microsecond.
        inputs, results = dict(zip(names, saved)), dict(zip(kept, saved))  # noqa: B905
        for name, gradient in zip(operation.requested, gradients):  # noqa: B905
            if gradient is not None:
                upstream[name] = gradient.resolve_neg() if gradient.is_neg() else gradient
        found = operation.backward(Backward(inputs, results, upstream, wanted))
        ordered = map(found.get, names)
        if not torch.is_grad_enabled():
            return None, *ordered
        return None, *first_order(tuple(ordered), *inputs.values(), *upstream.values())


class _NoSecondDerivative(torch.autograd.Function):
    """Ties gradients to all they depend on, so that differentiating them cannot give a silent 0."""

    @staticmethod
    def forward(ctx: Any, gradients: tuple[Array, ...], *sources: Array) -> tuple[Array, ...]:
        return gradients

    backward = staticmethod(refuse_double_backward)


def refuse_other_transforms(inputs: Iterable[Array]) -> None:
    """A native call would drop a tangent silently, and cannot read the wrappers of torch.func."""
    if not internals.may_be_transformed():
        return
    for x in inputs:
        if internals.is_func_wrapper(x) or forward_ad.unpack_dual(x).tangent is not None:
            raise NotImplementedError(
                "attnkit has no forward-mode derivatives and takes no torch.func transform; "
                "use backward or torch.autograd.grad"
            )


_record = internals.bare_apply(_Differentiable)


def differentiate(operation: Operation, inputs: Arrays, wanted: list[str]) -> Any:
    operation.refuse_gradients(wanted)
    operation.expect_backward()
    record = _Differentiable.apply if internals.are_func_transforms_active() else _record
    return record((operation, inputs, wanted), *inputs.values())
