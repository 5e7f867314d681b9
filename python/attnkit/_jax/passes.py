"""What one device runs for an operation, or for one of its derivatives."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import Enum, auto
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp

from attnkit._frameworks.base import Array, Arrays, Backward, Shape
from attnkit._jax.native_call import Output, value_of
from attnkit._transforms import derivatives
from attnkit._transforms.recipe import Operands, Recipe


class Role(Enum):
    """A tangent travels under the name of its input, among the `upstream` gradients."""

    FORWARD = auto()
    BACKWARD = auto()
    # A backward on the caller's results, which need not be those of its inputs.
    EXPLICIT_BACKWARD = auto()
    # The tangents of the results. It is the transpose of the backward.
    TANGENT = auto()
    # The tangents of the gradients, while those of the results are fixed. It is its own transpose.
    CURVATURE = auto()
    # How TANGENT changes with the inputs. Its own tangents lie among the `results`. It cannot run,
    # but its transpose is CURVATURE.
    SECOND_TANGENT = auto()


@dataclass(frozen=True)
class Pass:
    role: Role
    recipe: Recipe
    # The structure of its `Operands`.
    names: Any
    # How many axes of vmap every array starts with. One that is not mapped has an extent of 1.
    depth: int = 0

    def __str__(self) -> str:
        return f"{self.recipe.kind.function}.{self.role.name.lower()}"

    def operands(self, flat: Sequence[Any]) -> Operands:
        operands: Operands = self.names.unflatten(flat)
        return operands

    def slices(self, arrays: Sequence[Array]) -> Operands:
        """The outlines of the operands, without the axes of vmap."""
        return self.operands([jax.ShapeDtypeStruct(x.shape[self.depth :], x.dtype) for x in arrays])

    def mapped_shape(self, arrays: Sequence[Array]) -> Shape:
        return jnp.broadcast_shapes(*(x.shape[: self.depth] for x in arrays))

    def outline(self, arrays: Sequence[Array]) -> Arrays:
        """The shapes and dtypes of what it makes, in order. It also checks the arguments."""
        is_tangent = self.role in (Role.TANGENT, Role.SECOND_TANGENT)
        outlined = _moving_results if is_tangent else run
        made, mapped = (
            outlined.eval_shape(self.role, self.recipe, self.slices(arrays)),
            self.mapped_shape(arrays),
        )
        return {n: jax.ShapeDtypeStruct(mapped + x.shape, x.dtype) for n, x in made.items()}


def tangents_apart(arrays: Arrays, operands: Operands) -> tuple[Arrays, OrderedDict[str, Array]]:
    """Those named after inputs, and those named after results."""
    tangents = {name: x for name, x in arrays.items() if name in operands.inputs}
    return tangents, OrderedDict((name, x) for name, x in arrays.items() if name not in tangents)


def _forward(recipe: Recipe, operands: Operands) -> Arrays:
    inputs, written = dict(operands.inputs), recipe.kind.written
    for name in written:
        inputs[name] = Output(inputs[name].shape, inputs[name].dtype, inputs[name])
    found = recipe.operation(operands.of_mask).forward(inputs)
    found |= {name: inputs[name] for name in written}
    return {name: value_of(x) for name, x in found.items() if x is not None}


def _backward(recipe: Recipe, operands: Operands) -> Arrays:
    inputs, of_mask, results, upstream = operands
    found = recipe.operation(of_mask).backward(Backward(inputs, results, upstream, recipe.wanted))
    return {name: value_of(found[name]) for name in recipe.wanted}


def _with_tangents(operands: Operands) -> tuple[Operands, Arrays]:
    """vmap may have given a batch to only one of a bias and its tangent."""
    tangents, upstream = tangents_apart(operands.upstream, operands)
    inputs = operands.inputs.copy()
    for name, tangent in tangents.items():
        inputs[name], tangents[name] = jnp.broadcast_arrays(inputs[name], tangent)
    return operands._replace(inputs=inputs, upstream=upstream), tangents


def _tangents_of_results(recipe: Recipe, operands: Operands, tangents: Arrays) -> Arrays:
    return derivatives.unprefixed("t_", _forward(*derivatives.jvp(recipe, operands, tangents)))


def _tangent(recipe: Recipe, operands: Operands) -> Arrays:
    found = _tangents_of_results(recipe, *_with_tangents(operands))
    return {name: x for name, x in found.items() if name in recipe.requested}


def _curvature(recipe: Recipe, operands: Operands) -> Arrays:
    """XLA runs the tangents' kernel only once, though TANGENT calls it too."""
    derivatives.expect_second_derivatives(recipe)
    operands, tangents = _with_tangents(operands)
    tangents |= _tangents_of_results(recipe, operands, tangents)
    operands.upstream.setdefault("out", jnp.zeros_like(operands.results["out"]))
    found = derivatives.unprefixed("h_", _forward(*derivatives.hvp(recipe, operands, tangents)))
    return {name: found[name] for name in recipe.wanted}


def _second_tangent(recipe: Recipe, _: Operands) -> NoReturn:
    derivatives.expect_second_derivatives(recipe)
    raise NotImplementedError(derivatives.NO_FORWARD_OVER_FORWARD)


_RUNS: dict[Role, Callable[[Recipe, Operands], Arrays]] = {
    Role.FORWARD: _forward,
    Role.BACKWARD: _backward,
    Role.EXPLICIT_BACKWARD: _backward,
    Role.TANGENT: _tangent,
    Role.CURVATURE: _curvature,
    Role.SECOND_TANGENT: _second_tangent,
}

# So that a pass is traced once, for its shapes and for its program.
_traced_once = partial(jax.jit, static_argnums=(0, 1), inline=True)


@_traced_once
def run(role: Role, recipe: Recipe, operands: Operands) -> Arrays:
    return _RUNS[role](recipe, operands)


@_traced_once
def _moving_results(_: Role, recipe: Recipe, operands: Operands) -> Arrays:
    """Reverse mode needs the shapes of tangents even where no kernel makes them."""
    operation = recipe.operation(operands.of_mask)
    results = run(Role.FORWARD, recipe, Operands(operands.inputs, operands.of_mask))
    moving = operation.differentiable(operation.public(results))
    return {name: x for name, x in moving.items() if name in recipe.requested}
