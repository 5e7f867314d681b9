"""One autograd function that runs any pass of an operation, under any of PyTorch's transforms."""

from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from attnkit._frameworks import Array, Arrays, framework_of
from attnkit._operation import Operation
from attnkit._torch import internals
from attnkit._transforms.batching import as_one_batch
from attnkit._transforms.derivatives import NO_FORWARD_OVER_FORWARD
from attnkit._transforms.recipe import Operands, Recipe


@dataclass(frozen=True)
class Pass:
    recipe: Recipe

    def __call__(self, operands: Operands) -> Arrays:
        arrays = operands.flat()
        if any(map(internals.is_legacy_batched, arrays)):
            arrays, dims, level = internals.without_legacy_batch(arrays)
            size = next(len(x) for x, dim in zip(arrays, dims, strict=True) if dim is not None)
            made = self.mapped(operands.holding(arrays), dims, size)
            return {name: internals.with_legacy_batch(x, 0, level) for name, x in made.items()}
        layout = _Layout(self, operands.holding([None] * len(arrays)))
        return dict(zip(self.made, _Run.apply(layout, *arrays), strict=True))

    @property
    def made(self) -> tuple[str, ...]:
        return self.recipe.wanted or self.recipe.requested

    def run(self, operands: Operands) -> Arrays:
        """No transform is left by now."""
        operation = self._operation(operands)
        return operation.framework.run_forward(operation, operands.inputs)

    def mapped(self, operands: Operands, dims: list[int | None], size: int) -> Arrays:
        arrays = [
            x if at is None else x.movedim(at, 0)
            for x, at in zip(operands.flat(), dims, strict=True)
        ]
        is_mapped = [at is not None for at in dims]
        if self._may_join():
            made = as_one_batch(self, self.recipe, operands.holding(arrays), is_mapped, size, torch)
            if made is not None:
                return made
        # A slice of zeros gives an empty map its shapes.
        slices = [
            (x.unbind() or [x.sum(0, dtype=x.dtype)]) if mapped else [x] * max(size, 1)
            for x, mapped in zip(arrays, is_mapped, strict=True)
        ]
        each = [self(operands.holding(own)) for own in zip(*slices, strict=True)]
        return {name: torch.stack([x[name] for x in each])[:size] for name in self.made}

    def pull_back(
        self, operands: Operands, made: Arrays, cotangents: Arrays, needs: Operands
    ) -> Operands:
        """The operands' gradients, of which only those that `needs` flags must be there."""
        raise NotImplementedError

    def push_forward(self, operands: Operands, made: Arrays, tangents: Operands) -> Arrays:
        raise NotImplementedError

    def reads_made(self) -> bool:
        """Whether the two derivatives do. If not, the caller may overwrite what it makes."""
        return False

    def _may_join(self) -> bool:
        return True

    def _operation(self, operands: Operands) -> Operation:
        operation = self.recipe.operation(operands.of_mask)
        operation.framework = framework_of(operation.leader, operands.flat()[0])
        return operation


@dataclass(frozen=True)
class _Layout:
    of: Pass
    names: Operands


class _Run(torch.autograd.Function):
    @staticmethod
    def forward(layout: _Layout, *arrays: Tensor) -> tuple[Tensor, ...]:
        made = layout.of.run(layout.names.holding(x.resolve_neg() for x in arrays))
        return tuple(made[name] for name in layout.of.made)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: tuple[Tensor, ...]) -> None:
        layout, *arrays = inputs
        kind, made = layout.of.recipe.kind, dict(zip(layout.of.made, output, strict=True))
        ctx.mark_non_differentiable(*[made.pop(n) for n in kind.without_gradient if n in made])
        kept = made if layout.of.reads_made() else {}
        ctx.layout, ctx.kept = layout, (*kept,)
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*arrays, *kept.values())
        ctx.save_for_forward(*arrays, *kept.values())

    @staticmethod
    def backward(ctx: Any, *cotangents: Tensor | None) -> tuple[Array, ...]:
        layout = ctx.layout
        given = {n: x for n, x in zip(layout.of.made, cotangents, strict=True) if x is not None}
        needs = layout.names.holding(ctx.needs_input_grad[1:])
        found = Operands(OrderedDict())
        if given:
            found = layout.of.pull_back(*_saved(ctx), given, needs)
        inputs = [found.inputs.get(name) for name in needs.inputs]
        upstream = [found.upstream.get(name) for name in needs.upstream]
        return None, *inputs, *[None] * (len(needs.of_mask) + len(needs.results)), *upstream

    @staticmethod
    def jvp(ctx: Any, _: None, *tangents: Tensor | None) -> tuple[Array, ...]:
        # PyTorch runs this with forward mode off, so an outer level could lose its tangents.
        if internals.count_func_jvps() > 1:
            raise NotImplementedError(NO_FORWARD_OVER_FORWARD)
        inputs, _, _, upstream = ctx.layout.names.holding(tangents)
        given = Operands(present(inputs), upstream=present(upstream))
        found = ctx.layout.of.push_forward(*_saved(ctx), given)
        return tuple(map(found.get, ctx.layout.of.made))

    @staticmethod
    def vmap(info: Any, dims: Any, layout: _Layout, *arrays: Tensor) -> tuple[Any, int]:
        made = layout.of.mapped(layout.names.holding(arrays), dims[1:], info.batch_size)
        return tuple(made[name] for name in layout.of.made), 0


def _saved(ctx: Any) -> tuple[Operands, Arrays]:
    saved = iter(ctx.saved_tensors)
    return ctx.layout.names.holding(saved), dict(zip(ctx.kept, saved, strict=True))


def present(arrays: Arrays) -> OrderedDict[str, Array]:
    return OrderedDict((name, x) for name, x in arrays.items() if x is not None)
