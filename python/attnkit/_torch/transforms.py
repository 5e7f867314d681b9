"""Calls under torch.func or forward-mode AD, and backwards that record their graph.

The derivatives of each pass are passes too, so the transforms nest.
"""

from collections import OrderedDict
from dataclasses import dataclass, replace
from typing import Any, NoReturn

import torch
from torch import Tensor

from attnkit._frameworks import Array, Arrays, Backward
from attnkit._operation import Inference, Operation
from attnkit._torch.passes import Pass, present
from attnkit._transforms import derivatives
from attnkit._transforms.derivatives import prefixed, unprefixed
from attnkit._transforms.recipe import Operands, Recipe, split


def forward(recipe: Recipe, operands: Operands) -> Arrays:
    """Whether a backward will follow is hidden, so it also makes the results that one reads."""
    operation = recipe.operation(operands.of_mask)
    operation.expect_backward()
    requested = recipe.requested
    if operation.keeps_results and not isinstance(operation, Inference):
        requested += tuple(
            name
            for name, x in operation.RESULTS.items()
            if x.differentiable and name not in requested
        )
    recipe = replace(recipe, settings=(*operation.settings.items(),), requested=requested)
    return recipe.operation(operands.of_mask).public(_Forward(recipe)(operands))


def backward(operation: Operation, call: Backward) -> Arrays:
    recipe, operands = split(operation, call.inputs)
    results, upstream = _constant(present(call.results)), present(call.upstream)
    operands = operands._replace(results=results, upstream=upstream)
    holds_plans = operands.of_mask and "plan" not in results and operation.framework.has_fast_path
    recipe = replace(recipe, wanted=(*call.wanted,))
    return _Backward(recipe, operation if holds_plans else None)(operands)


class _Forward(Pass):
    def pull_back(
        self, operands: Operands, made: Arrays, cotangents: Arrays, needs: Operands
    ) -> Operands:
        operation, wanted = self.recipe.operation(operands.of_mask), _flagged(needs.inputs)
        operation.refuse_gradients(wanted)
        upstream = OrderedDict(operation.public(operation.differentiable(cotangents)))
        operands = self._with_results(operands, made)._replace(upstream=upstream)
        return Operands(OrderedDict(_gradients(self.recipe, operands, wanted)))

    def push_forward(self, operands: Operands, made: Arrays, tangents: Operands) -> Arrays:
        if {*self.made} <= {*self.recipe.kind.without_gradient}:
            return {}
        found = _tangents(self.recipe, self._with_results(operands, made), tangents.inputs)
        # The terms of an lse never reach the caller, so any tangent will do for them.
        return {**found, "lse": found["lse"][..., None].expand_as(made["lse"])}

    def reads_made(self) -> bool:
        return self.recipe.kind.keeps_results

    def _with_results(self, operands: Operands, made: Arrays) -> Operands:
        return operands._replace(
            results=_constant(self.recipe.operation(operands.of_mask).differentiable(made))
        )


@dataclass(frozen=True)
class _Backward(Pass):
    # The forward's own object, if it holds plans of the mask as the forward saw it.
    original: Operation | None = None

    def run(self, operands: Operands) -> Arrays:
        operation = self.original or self._operation(operands)
        inputs, _, results, upstream = operands
        call = Backward(inputs, results, upstream, self.recipe.wanted)
        return operation.framework.run_backward(operation, call)

    def pull_back(
        self, operands: Operands, made: Arrays, cotangents: Arrays, needs: Operands
    ) -> Operands:
        derivatives.expect_second_derivatives(self.recipe)
        of_results = _tangents(self.recipe, operands, cotangents)
        of_inputs = _curvature(
            self.recipe, operands, cotangents | of_results, _flagged(needs.inputs)
        )
        return Operands(OrderedDict(of_inputs), upstream=OrderedDict(of_results))

    def push_forward(self, operands: Operands, made: Arrays, tangents: Operands) -> Arrays:
        recipe, parts = self.recipe, []
        if tangents.inputs:
            derivatives.expect_second_derivatives(recipe)
            moved = tangents.inputs | _tangents(recipe, operands, tangents.inputs)
            parts.append(_curvature(recipe, operands, moved, recipe.wanted))
        if tangents.upstream:
            parts.append(self(operands._replace(upstream=tangents.upstream)))
        return {name: sum(part[name] for part in parts) for name in recipe.wanted}

    def _may_join(self) -> bool:
        return self.original is None


@dataclass(frozen=True)
class _Derivative(Pass):
    """Linear in the tangents. Its inputs are those of `origin`, then others."""

    origin: Recipe

    def _parts(self, operands: Operands) -> tuple[Operands, Arrays]:
        """The operands of `origin`, and the tangents."""
        given, kind = operands.inputs, self.origin.kind
        inputs = OrderedDict((name, x) for name, x in given.items() if name in kind.INPUTS)
        results = OrderedDict((n, x) for n, x in given.items() if n in (*kind.RESULTS, "plan"))
        upstream = OrderedDict(unprefixed("d_", given))
        return Operands(inputs, operands.of_mask, results, upstream), unprefixed("t_", given)


class _Jvp(_Derivative):
    def pull_back(
        self, operands: Operands, made: Arrays, cotangents: Arrays, needs: Operands
    ) -> Operands:
        (operands, tangents), (of_inputs, of_tangents) = self._parts(operands), self._parts(needs)
        operands = operands._replace(upstream=OrderedDict(unprefixed("t_", cotangents)))
        tangents |= unprefixed("t_", made)
        found = _curvature(self.origin, operands, tangents, _flagged(of_inputs.inputs))
        linear = _gradients(self.origin, operands, _flagged(of_tangents))
        return Operands(OrderedDict(found | prefixed("t_", linear)))

    def push_forward(self, operands: Operands, made: Arrays, tangents: Operands) -> NoReturn:
        raise NotImplementedError(derivatives.NO_FORWARD_OVER_FORWARD)

    def reads_made(self) -> bool:
        return True


class _Hvp(_Derivative):
    def pull_back(
        self, operands: Operands, made: Arrays, cotangents: Arrays, needs: Operands
    ) -> Operands:
        """For the tangents alone, as `torch.autograd.functional.hvp` asks. See `_Final`."""
        operands, moved = self._parts(operands)[0], unprefixed("h_", cotangents)
        moved |= _tangents(self.origin, operands, moved)
        # The results' tangents follow from the others, whose gradients account for them.
        wanted = tuple(x for x in _flagged(self._parts(needs)[1]) if x in operands.inputs)
        found = _curvature(self.origin, operands, moved, wanted)
        return Operands(OrderedDict(prefixed("t_", found)))

    def push_forward(self, operands: Operands, made: Arrays, tangents: Operands) -> NoReturn:
        raise NotImplementedError(derivatives.NO_THIRD_DERIVATIVE)


def _gradients(recipe: Recipe, operands: Operands, wanted: tuple[str, ...]) -> Arrays:
    return _Backward(replace(recipe, wanted=wanted))(operands) if wanted else {}


def _tangents(recipe: Recipe, operands: Operands, of_inputs: Arrays) -> Arrays:
    derived, operands = derivatives.jvp(recipe, operands, of_inputs)
    return unprefixed("t_", _Jvp(derived, recipe)(operands))


def _curvature(
    recipe: Recipe, operands: Operands, tangents: Arrays, wanted: tuple[str, ...]
) -> Arrays:
    if not wanted:
        return {}
    recipe.operation(operands.of_mask).refuse_gradients(wanted)
    upstream = dict(operands.upstream)
    if "out" not in upstream:
        upstream["out"] = torch.zeros_like(operands.results["out"])
    operands = operands._replace(inputs=_final(operands.inputs), upstream=_final(upstream))
    derived, operands = derivatives.hvp(replace(recipe, wanted=wanted), operands, tangents)
    return unprefixed("h_", _Hvp(derived, recipe)(operands))


def _flagged(flags: Arrays) -> tuple[str, ...]:
    return tuple(name for name, flag in flags.items() if flag)


def _constant(arrays: Arrays) -> OrderedDict[str, Array]:
    """For results, as a derivative with respect to the inputs accounts for them."""
    return OrderedDict((name, x.detach()) for name, x in arrays.items())


def _final(arrays: Arrays) -> OrderedDict[str, Array]:
    return OrderedDict(
        (n, _Final.apply(x) if x.is_floating_point() else x) for n, x in arrays.items()
    )


class _Final(torch.autograd.Function):
    """The identity. Autograd runs its backward only if a third derivative is really wanted."""

    generate_vmap_rule = True

    @staticmethod
    def forward(array: Tensor) -> Tensor:
        return array.view_as(array)

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *_: Any) -> NoReturn:
        raise NotImplementedError(derivatives.NO_THIRD_DERIVATIVE)

    jvp = backward
