"""Gradients in eager PyTorch, where an autograd function costs a fraction of an operator."""

from collections.abc import Callable
from typing import Any

import torch

from attnkit._frameworks.base import Array, Arrays, Backward
from attnkit._operation import Operation
from attnkit._torch import internals, transforms
from attnkit._torch.internals import is_plain_backward


def tokens_first(operation: Operation) -> tuple[Operation, Callable[[Arrays], Arrays]]:
    """The call without `heads_first`, which only kernels take, and what converts its arrays."""
    if "heads_first" not in operation.settings:
        return operation, dict
    settings = {name: x for name, x in operation.settings.items() if name != "heads_first"}
    kind = type(operation)
    return kind(operation.framework, settings, operation.requested, operation.mask), _swapped


def other_backward(operation: Operation, call: Backward) -> Arrays:
    """One that is not plain."""
    operation, swapped = tokens_first(operation)
    inputs, results, upstream = map(swapped, call[:3])
    return swapped(transforms.backward(operation, Backward(inputs, results, upstream, call.wanted)))


def _swapped(arrays: Arrays) -> Arrays:
    return {n: x.transpose(1, 2) if n in ("q", "k", "v", "out") else x for n, x in arrays.items()}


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
        saved, upstream, is_plain = iter(ctx.saved_tensors), {}, True
        # `strict` would cost half a microsecond.
        inputs, results = dict(zip(names, saved)), dict(zip(kept, saved))  # noqa: B905
        for name, gradient in zip(operation.requested, gradients):  # noqa: B905
            if gradient is not None:
                upstream[name] = gradient.resolve_neg() if gradient.is_neg() else gradient
                is_plain &= is_plain_backward(gradient)
        call = Backward(inputs, results, upstream, wanted)
        found = operation.backward(call) if is_plain else other_backward(operation, call)
        return None, *map(found.get, names)


_record = internals.bare_apply(_Differentiable)


def differentiate(operation: Operation, inputs: Arrays, wanted: list[str]) -> Any:
    operation.refuse_gradients(wanted)
    operation.expect_backward()
    return _record((operation, inputs, wanted), *inputs.values())
