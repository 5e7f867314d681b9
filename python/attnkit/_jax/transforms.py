"""An operation under jit, grad, vmap and shard_map."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from attnkit._frameworks.base import NO_DOUBLE_BACKWARD, Array, Arrays, Backward
from attnkit._jax.manual_axes import varying_like
from attnkit._jax.native_call import Output, value_of
from attnkit._operation import Operation
from attnkit._transforms import recipe as recipes
from attnkit._transforms.batching import as_one_batch
from attnkit._transforms.recipe import Operands, Recipe

_Kernel = Callable[[Operands], Arrays]

jax.tree_util.register_static(Recipe)


def split(operation: Operation, inputs: Arrays) -> tuple[Recipe, Operands]:
    for name, setting in operation.settings.items():
        if not isinstance(setting, int | float | str | np.generic | None):
            raise TypeError(f"{name}: expected a static number, got {type(setting).__name__}")
    return recipes.split(operation, inputs)


def _forward(recipe: Recipe, operands: Operands) -> Arrays:
    def run(operands: Operands) -> Arrays:
        inputs, written = dict(operands.inputs), recipe.kind.written
        for name in written:
            inputs[name] = Output(inputs[name].shape, inputs[name].dtype, inputs[name])
        found = recipe.operation(operands.of_mask).forward(inputs)
        found |= {name: inputs[name] for name in written}
        return {name: value_of(x) for name, x in found.items() if x is not None}

    return _as_kernel(run, recipe)(operands)


def _backward(recipe: Recipe, operands: Operands, results: Arrays, upstream: Arrays) -> Arrays:
    def run(operands: Operands) -> Arrays:
        inputs, of_mask, results, upstream = operands
        found = recipe.operation(of_mask).backward(
            Backward(inputs, results, upstream, recipe.wanted)
        )
        return {name: value_of(found[name]) for name in recipe.wanted}

    operands = operands._replace(results=OrderedDict(results), upstream=OrderedDict(upstream))
    return _as_kernel(run, recipe)(varying_like(operands, operands))


def _forward_rule(recipe: Recipe, primals: Operands) -> tuple[Arrays, Any]:
    inputs = OrderedDict((name, x.value) for name, x in primals.inputs.items())
    operands = Operands(inputs, tuple(x.value for x in primals.of_mask))
    wanted = tuple(name for name, x in primals.inputs.items() if _is_perturbed(x))
    operation = recipe.operation(operands.of_mask)
    operation.refuse_gradients(wanted)
    operation.expect_backward()
    keeping = replace(
        recipe, settings=(*operation.settings.items(),), requested=operation.requested
    )
    results = checkpoint_name(_forward(keeping, operands), "attnkit")
    kept = operation.differentiable(results) if operation.keeps_results else {}
    public = operation.public(results)
    returned = {name: public[name] for name in recipe.requested + recipe.kind.written}
    return returned, (replace(keeping, wanted=wanted), operands, kept)


def _is_perturbed(primal: Any) -> bool:
    return bool(primal.perturbed and jnp.issubdtype(primal.value.dtype, np.inexact))


def _backward_rule(_: Recipe, saved: Any, upstream: Arrays) -> tuple[Operands]:
    recipe, operands, results = saved
    used = {name: d for name, d in upstream.items() if not isinstance(d, SymbolicZero)}
    used = recipe.operation(operands.of_mask).differentiable(used)
    found = _backward(recipe, operands, results, used) if recipe.wanted else {}
    gradients = OrderedDict((name, found.get(name)) for name in operands.inputs)
    return (Operands(gradients, (None,) * len(operands.of_mask)),)


_differentiable = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_differentiable.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


@partial(jax.jit, static_argnums=0)
def forward(recipe: Recipe, operands: Operands) -> Arrays:
    return _differentiable(recipe, varying_like(operands, operands))


backward: Callable[..., Arrays] = jax.jit(_backward, static_argnums=0)


def _as_kernel(run: _Kernel, recipe: Recipe) -> _Kernel:
    """Gives `run` a rule for vmap, and no derivative."""
    mappable = custom_vmap(run)

    @mappable.def_vmap
    def mapped(size: int, is_mapped: Any, *arguments: Any) -> tuple[Arrays, Any]:
        results = as_one_batch(mappable, recipe, arguments[0], is_mapped[0].flat(), size, jnp)
        if results is None:
            results = _in_turn(mappable, is_mapped, arguments)
        return results, jax.tree.map(lambda _: True, results)

    kernel = jax.custom_jvp(lambda *arguments: mappable(*arguments))

    @kernel.defjvp
    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(NO_DOUBLE_BACKWARD)

    return kernel


def _in_turn(run: _Kernel, is_mapped: Any, arguments: Any) -> Arrays:
    leaves, tree = jax.tree.flatten(arguments)
    flags = jax.tree.leaves(is_mapped)

    def run_one(slices: Sequence[Array]) -> Arrays:
        own = [whole if part is None else part for whole, part in zip(leaves, slices, strict=True)]
        return run(*jax.tree.unflatten(tree, own))

    mapped = [leaf if flag else None for leaf, flag in zip(leaves, flags, strict=True)]
    results: Arrays = jax.lax.map(run_one, mapped)
    return results
