"""The primitive that stands for every pass: its types, its rule for vmap, and its lowering.

It keeps the axes of vmap until it is lowered, as joining one to a sharded batch would gather that.
"""

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive
from jax.interpreters import batching, mlir

from attnkit._frameworks import Array, Arrays
from attnkit._jax.auto_axes import AutoParts
from attnkit._jax.cuts import Cuts
from attnkit._jax.explicit_axes import ExplicitParts, mesh_of
from attnkit._jax.manual_axes import varying_like
from attnkit._jax.mapping import run_mapped
from attnkit._jax.passes import Pass, Role
from attnkit._transforms.recipe import Operands, Recipe

PRIMITIVE = Primitive("attnkit")
PRIMITIVE.multiple_results = True


def bind(role: Role, recipe: Recipe, operands: Operands, depth: int = 0) -> Arrays:
    arrays, names = jax.tree.flatten(operands)
    call = Pass(role, recipe, names, depth)
    return dict(zip(call.outline(arrays), _bind(call, *arrays), strict=True))


def _bind(call: Pass, *arrays: Array) -> list[Array]:
    return list(PRIMITIVE.bind(*varying_like(arrays, arrays), call=call))


_compiled = jax.jit(_bind, static_argnums=0)


def _evaluate(*arrays: Array, call: Pass) -> Any:
    with jax.disable_jit(False):
        return _compiled(call, *arrays)


def _types(*types: Any, call: Pass) -> list[Any]:
    cuts = Cuts(call, types)
    parts = ExplicitParts(cuts, types)
    return [
        types[0].update(shape=x.shape, dtype=x.dtype, weak_type=False, sharding=parts.sharding(at))
        for at, x in enumerate(cuts.made.values(), len(types))
    ]


def _mapped(arrays: Sequence[Array], axes: Sequence[int | None], *, call: Pass) -> Any:
    pairs = zip(arrays, axes, strict=True)
    in_front = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    results = _bind(replace(call, depth=call.depth + 1), *in_front)
    return results, [0] * len(results)


def _lower(context: mlir.LoweringRuleContext, *values: Any, call: Pass) -> Any:
    types, run = context.avals_in, partial(run_mapped, call)
    cuts = Cuts(call, types)
    if mesh_of(types).explicit_axes:
        # Inside, the mesh's automatic axes are still to be dealt with.
        run = partial(ExplicitParts(cuts, types).run, partial(_bind, call))
    elif (parts := AutoParts(context, cuts)).most:
        return parts.lower(values)
    return mlir.lower_fun(run)(context, *values)


PRIMITIVE.def_impl(_evaluate)
PRIMITIVE.def_abstract_eval(_types)
batching.primitive_batchers[PRIMITIVE] = _mapped
mlir.register_lowering(PRIMITIVE, _lower)
