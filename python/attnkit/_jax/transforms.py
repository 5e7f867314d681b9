"""An operation under jit, grad, vmap and shard_map."""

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

from attnkit._frameworks.base import NO_DOUBLE_BACKWARD, Array, Framework
from attnkit._jax.manual_axes import varying_like
from attnkit._jax.mla import JaxMlaCall
from attnkit._jax.native_call import Output, value_of
from attnkit._mla.call import MlaCall
from attnkit._operation import Operation
from attnkit.masks import Mask

Results = tuple[Array, ...]


class Arrays(NamedTuple):
    inputs: Results
    of_mask: Results


@dataclass(frozen=True)
class Recipe:
    """The static part of a call."""

    kind: type[Operation]
    framework: Framework
    settings: tuple[Any, ...]
    mask_codes: tuple[int, ...]

    def operation(self, arrays: Arrays) -> Operation:
        mask = Mask.from_flat(self.mask_codes, arrays.of_mask) if self.mask_codes else None
        return self.kind(self.framework, self.settings, mask)

    def for_backward(self) -> "Recipe":
        operation = self.kind(self.framework, self.settings)
        operation.expect_backward()
        return replace(self, settings=tuple(operation.settings))


@jax.tree_util.register_static
@dataclass(frozen=True)
class _Wanted:
    flags: tuple[bool, ...]


def split(operation: Operation, inputs: Sequence[Array]) -> tuple[Recipe, Arrays]:
    for name, setting in zip(operation.setting_types, operation.settings, strict=True):
        if not isinstance(setting, int | float | str | np.generic | None):
            raise TypeError(f"{name}: expected a static number, got {type(setting).__name__}")
    codes, of_mask = operation.flat_mask(inputs[0])
    kind = JaxMlaCall if isinstance(operation, MlaCall) else type(operation)
    recipe = Recipe(kind, operation.framework, tuple(operation.settings), tuple(codes))
    return recipe, Arrays(tuple(inputs), tuple(of_mask))


def _forward(recipe: Recipe, arrays: Arrays) -> Results:
    def run(arrays: Arrays, _: tuple[()]) -> Results:
        inputs, written = list(arrays.inputs), recipe.kind.written
        for at in written:
            inputs[at] = Output(inputs[at].shape, inputs[at].dtype, inputs[at])
        results = recipe.operation(arrays).forward(inputs)
        return tuple(map(value_of, (*results, *(inputs[at] for at in written))))

    return _as_kernel(run, recipe, (False,) * len(arrays.inputs))(arrays, ())


def _backward(
    recipe: Recipe, wanted: tuple[bool, ...], arrays: Arrays, results: Results, upstream: Results
) -> Results:
    def run(arrays: Arrays, rows: tuple[Results, Results]) -> Results:
        found = recipe.operation(arrays).backward(arrays.inputs, *rows, wanted)
        return tuple(value_of(x) if need else None for x, need in zip(found, wanted, strict=True))

    arguments = arrays, (results, upstream)
    return _as_kernel(run, recipe, wanted)(*varying_like(arguments, arguments))


def _forward_rule(recipe: Recipe, primals: Arrays) -> tuple[Results, Any]:
    arrays = Arrays(*(tuple(x and x.value for x in group) for group in primals))
    wanted = tuple(x is not None and _is_perturbed(x) for x in primals.inputs)
    recipe = recipe.for_backward()
    operation = recipe.operation(arrays)
    operation.refuse_gradients(wanted)
    results = checkpoint_name(_forward(recipe, arrays), "attnkit")
    kept = results if operation.keeps_results else ()
    return operation.public(results), (_Wanted(wanted), arrays, kept)


def _is_perturbed(primal: Any) -> bool:
    return bool(primal.perturbed and jnp.issubdtype(primal.value.dtype, np.inexact))


def _backward_rule(recipe: Recipe, saved: Any, upstream: Results) -> tuple[Arrays]:
    wanted, arrays, results = saved
    upstream = tuple(None if isinstance(d, SymbolicZero) else d for d in upstream)
    gradients = _backward(recipe.for_backward(), wanted.flags, arrays, results, upstream)
    return (Arrays(gradients, (None,) * len(arrays.of_mask)),)


_differentiable = jax.custom_vjp(_forward, nondiff_argnums=(0,))
_differentiable.defvjp(_forward_rule, _backward_rule, symbolic_zeros=True)


@partial(jax.jit, static_argnums=0)
def forward(recipe: Recipe, arrays: Arrays) -> Results:
    return _differentiable(recipe, varying_like(arrays, arrays))


backward: Callable[..., Results] = jax.jit(_backward, static_argnums=(0, 1))


def _as_kernel(
    run: Callable[[Arrays, Any], Results], recipe: Recipe, wanted: Sequence[bool]
) -> Callable[[Arrays, Any], Results]:
    """Gives `run` a rule for vmap, and no derivative. Its second argument has batch axes."""
    mappable = custom_vmap(run)

    @mappable.def_vmap
    def mapped(size: int, is_mapped: Any, *arguments: Any) -> tuple[Results, Any]:
        if size > 0 and _can_join_batches(recipe.kind, arguments[0], is_mapped[0], wanted):
            results = _as_one_batch(mappable, size, is_mapped, arguments, recipe.kind)
        else:
            results = _in_turn(mappable, is_mapped, arguments)
        return results, jax.tree.map(lambda _: True, results)

    kernel = jax.custom_jvp(lambda *arguments: mappable(*arguments))

    @kernel.defjvp
    def refuse(*_: Any) -> NoReturn:
        raise NotImplementedError(NO_DOUBLE_BACKWARD)

    return kernel


def _can_join_batches(
    kind: type[Operation], arrays: Arrays, is_mapped: Arrays, wanted: Sequence[bool]
) -> bool:
    for at, (array, is_its_own) in enumerate(zip(arrays.inputs, is_mapped.inputs, strict=True)):
        if array is None:
            continue
        has_batch_axis = at in kind.per_batch and array.ndim > is_its_own
        if not has_batch_axis and (at not in kind.shared or is_its_own or wanted[at]):
            return False
    return not arrays.of_mask


def _as_one_batch(
    run: Callable[..., Results], size: int, is_mapped: Any, arguments: Any, kind: type[Operation]
) -> Results:
    def joined(array: Array, has_axis: bool) -> Array:
        return jax.lax.collapse(array if has_axis else jax.lax.broadcast(array, [size]), 0, 2)

    (arrays, rows), (mapped_arrays, mapped_rows) = arguments, is_mapped
    inputs = tuple(
        array if array is None or at in kind.shared else joined(array, mapped_arrays.inputs[at])
        for at, array in enumerate(arrays.inputs)
    )
    results = run(Arrays(inputs, ()), jax.tree.map(joined, rows, mapped_rows))
    parted: Results = jax.tree.map(lambda x: x.reshape(size, len(x) // size, *x.shape[1:]), results)
    return parted


def _in_turn(run: Callable[..., Results], is_mapped: Any, arguments: Any) -> Results:
    leaves, tree = jax.tree.flatten(arguments)
    flags = jax.tree.leaves(is_mapped)

    def run_one(slices: Sequence[Array]) -> Results:
        own = [whole if part is None else part for whole, part in zip(leaves, slices, strict=True)]
        return run(*jax.tree.unflatten(tree, own))

    mapped = [leaf if flag else None for leaf, flag in zip(leaves, flags, strict=True)]
    results: Results = jax.lax.map(run_one, mapped)
    return results
