"""An operation under jit, grad, vmap and shard_map."""

from collections import OrderedDict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.custom_batching import custom_vmap
from jax.custom_derivatives import SymbolicZero

from attnkit._frameworks.base import NO_DOUBLE_BACKWARD, Array, Arrays, Backward, Framework
from attnkit._jax.manual_axes import varying_like
from attnkit._jax.native_call import Output, value_of
from attnkit._operation import Operation
from attnkit.masks import Mask

_Kernel = Callable[["Operands", Any], Arrays]


class Operands(NamedTuple):
    # JAX would sort the names in a plain dictionary.
    inputs: OrderedDict[str, Array]
    of_mask: tuple[Array, ...]


@jax.tree_util.register_static
@dataclass(frozen=True)
class Recipe:
    """The static part of a call."""

    kind: type[Operation]
    framework: Framework
    settings: tuple[tuple[str, Any], ...]
    requested: tuple[str, ...]
    mask_codes: tuple[int, ...]
    # The inputs whose gradients a backward gives.
    wanted: tuple[str, ...] = ()

    def operation(self, operands: Operands) -> Operation:
        mask = Mask.from_flat(self.mask_codes, operands.of_mask) if self.mask_codes else None
        return self.kind(self.framework, dict(self.settings), self.requested, mask)


def split(operation: Operation, inputs: Arrays) -> tuple[Recipe, Operands]:
    settings = tuple(operation.settings.items())
    for name, setting in settings:
        if not isinstance(setting, int | float | str | np.generic | None):
            raise TypeError(f"{name}: expected a static number, got {type(setting).__name__}")
    codes, of_mask = operation.flat_mask(inputs)
    kind, framework = type(operation), operation.framework
    recipe = Recipe(kind, framework, settings, operation.requested, tuple(codes))
    return recipe, Operands(OrderedDict(inputs), tuple(of_mask))


def _forward(recipe: Recipe, operands: Operands) -> Arrays:
    def run(operands: Operands, _: tuple[()]) -> Arrays:
        inputs, written = dict(operands.inputs), recipe.kind.written
        for name in written:
            inputs[name] = Output(inputs[name].shape, inputs[name].dtype, inputs[name])
        found = recipe.operation(operands).forward(inputs) | {x: inputs[x] for x in written}
        return {name: value_of(x) for name, x in found.items() if x is not None}

    return _as_kernel(run, recipe)(operands, ())


def _backward(recipe: Recipe, operands: Operands, results: Arrays, upstream: Arrays) -> Arrays:
    def run(operands: Operands, rows: tuple[Arrays, Arrays]) -> Arrays:
        found = recipe.operation(operands).backward(Backward(operands.inputs, *rows, recipe.wanted))
        return {name: value_of(found[name]) for name in recipe.wanted}

    arguments = operands, (results, upstream)
    return _as_kernel(run, recipe)(*varying_like(arguments, arguments))


def _forward_rule(recipe: Recipe, primals: Operands) -> tuple[Arrays, Any]:
    inputs = OrderedDict((name, x.value) for name, x in primals.inputs.items())
    operands = Operands(inputs, tuple(x.value for x in primals.of_mask))
    wanted = tuple(name for name, x in primals.inputs.items() if _is_perturbed(x))
    operation = recipe.operation(operands)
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
    used = recipe.operation(operands).differentiable(used)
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
    """Gives `run` a rule for vmap, and no derivative. Its second argument has batch axes."""
    mappable = custom_vmap(run)

    @mappable.def_vmap
    def mapped(size: int, is_mapped: Any, *arguments: Any) -> tuple[Arrays, Any]:
        if size > 0 and _can_join_batches(recipe, arguments[0], is_mapped[0]):
            results = _as_one_batch(mappable, size, is_mapped, arguments, recipe.kind)
        else:
            results = _in_turn(mappable, is_mapped, arguments)
        return results, jax.tree.map(lambda _: True, results)

    kernel = jax.custom_jvp(lambda *arguments: mappable(*arguments))

    @kernel.defjvp
    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(NO_DOUBLE_BACKWARD)

    return kernel


def _can_join_batches(recipe: Recipe, operands: Operands, is_mapped: Operands) -> bool:
    declared = recipe.kind.inputs_of(len(operands.inputs))
    for name, array in operands.inputs.items():
        batch, is_its_own = declared[name].batch, is_mapped.inputs[name]
        has_batch_axis = batch == "leading" and array.ndim > is_its_own
        if not has_batch_axis and (batch != "shared" or is_its_own or name in recipe.wanted):
            return False
    return not operands.of_mask


def _as_one_batch(
    run: _Kernel, size: int, is_mapped: Any, arguments: Any, kind: type[Operation]
) -> Arrays:
    def joined(array: Array, has_axis: bool) -> Array:
        return jax.lax.collapse(array if has_axis else jax.lax.broadcast(array, [size]), 0, 2)

    (operands, rows), (mapped_operands, mapped_rows) = arguments, is_mapped
    inputs, declared = operands.inputs.copy(), kind.inputs_of(len(operands.inputs))
    for name, array in operands.inputs.items():
        if declared[name].batch == "leading":
            inputs[name] = joined(array, mapped_operands.inputs[name])
    results = run(Operands(inputs, ()), jax.tree.map(joined, rows, mapped_rows))
    return {name: x.reshape(size, len(x) // size, *x.shape[1:]) for name, x in results.items()}


def _in_turn(run: _Kernel, is_mapped: Any, arguments: Any) -> Arrays:
    leaves, tree = jax.tree.flatten(arguments)
    flags = jax.tree.leaves(is_mapped)

    def run_one(slices: Sequence[Array]) -> Arrays:
        own = [whole if part is None else part for whole, part in zip(leaves, slices, strict=True)]
        return run(*jax.tree.unflatten(tree, own))

    mapped = [leaf if flag else None for leaf, flag in zip(leaves, flags, strict=True)]
    results: Arrays = jax.lax.map(run_one, mapped)
    return results
