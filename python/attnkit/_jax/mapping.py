"""Runs a pass over its axes of vmap: in one call if it can, and else slice by slice."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_batching import custom_vmap

from attnkit._frameworks import Array, Arrays
from attnkit._jax import passes
from attnkit._jax.passes import Pass
from attnkit._transforms.batching import as_one_batch
from attnkit._transforms.recipe import Operands

_Kernel = Callable[[Operands], Arrays]


def run_mapped(call: Pass, *arrays: Array) -> list[Array]:
    run: _Kernel = partial(passes.run, call.role, call.recipe)
    run = _mappable(run, call) if call.depth else run
    for _ in range(call.depth):
        run = partial(_over_first_axis, run)
    return list(jax.tree.leaves(run(call.operands(arrays))))


def _over_first_axis(run: _Kernel, operands: Operands) -> Arrays:
    axes = operands.holding(None if len(x) == 1 else 0 for x in operands.flat())
    arrays = operands.holding(x[0] if len(x) == 1 else x for x in operands.flat())
    if not jax.tree.leaves(axes):
        return {name: x[None] for name, x in run(arrays).items()}
    return jax.vmap(run, (axes,))(arrays)


def _mappable(run: _Kernel, call: Pass) -> _Kernel:
    mappable = custom_vmap(lambda operands: run(operands))

    @mappable.def_vmap
    def mapped(size: int, is_mapped: Any, operands: Operands) -> tuple[Arrays, Any]:
        flags = is_mapped[0].flat()
        results = as_one_batch(mappable, call.recipe, operands, flags, size, jnp)
        if results is None:
            results = _in_turn(mappable, operands, flags)
        return results, dict.fromkeys(results, True)

    return mappable


def _in_turn(run: _Kernel, operands: Operands, is_mapped: Sequence[bool]) -> Arrays:
    arrays = operands.flat()

    def run_one(slices: Sequence[Array]) -> Arrays:
        pairs = zip(arrays, slices, strict=True)
        return run(operands.holding(whole if part is None else part for whole, part in pairs))

    mapped = [x if flag else None for x, flag in zip(arrays, is_mapped, strict=True)]
    results: Arrays = jax.lax.map(run_one, mapped)
    return results
