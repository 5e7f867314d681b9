"""The primitive's tangents and transposes.

The results that a derivative is given are a function of its inputs, whose tangents account for
theirs. So those are ignored.
"""

from collections import OrderedDict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.ad_checkpoint import checkpoint_name
from jax.interpreters import ad

from attnkit._frameworks import Array, Arrays
from attnkit._jax.explicit_axes import sharded_like
from attnkit._jax.passes import Pass, Role, tangents_apart
from attnkit._jax.primitive import bind
from attnkit._transforms.derivatives import NO_THIRD_DERIVATIVE, expect_second_derivatives
from attnkit._transforms.recipe import Operands

# From a pass, its operands, and the tangents of its inputs and of its upstream: what it makes, and
# the terms of their tangents.
_Jvp = Callable[[Pass, Operands, Arrays, Arrays], tuple[Arrays, list[Arrays]]]


def jvp(primals: Sequence[Array], tangents: Sequence[Any], *, call: Pass) -> Any:
    moved = call.operands(tangents)
    made, terms = _JVPS[call.role](
        call, call.operands(primals), _nonzero(moved.inputs), _nonzero(moved.upstream)
    )

    def tangent_of(name: str) -> Any:
        like = jax.typeof(made[name]).to_tangent_aval()
        own = [sharded_like(term[name], like) for term in terms if name in term]
        return sum(own[1:], own[0]) if own else ad.Zero(like)

    names = call.outline(primals)
    return [made[name] for name in names], [tangent_of(name) for name in names]


def transpose(cotangents: Sequence[Any], *arrays: Any, call: Pass) -> list[Array | None]:
    types = [x.aval if ad.is_undefined_primal(x) else jax.typeof(x) for x in arrays]
    given = _nonzero(dict(zip(call.outline(types), cotangents, strict=True)))
    operands = call.operands(arrays)
    unknown = {n: x.aval for n, x in operands.upstream.items() if ad.is_undefined_primal(x)}
    if len(unknown) < sum(map(ad.is_undefined_primal, arrays)) or call.role not in _TRANSPOSES:
        raise NotImplementedError(f"{call.recipe.kind.function} has no transpose; use jax.vjp")
    found = _TRANSPOSES[call.role](call, operands, given, unknown) if given else {}
    own = {name: _summed_to(found[name], unknown[name]) for name in unknown if name in found}
    return [None] * (len(arrays) - len(operands.upstream)) + [*map(own.get, operands.upstream)]


def _nonzero(tangents: Arrays) -> Arrays:
    return {
        name: x
        for name, x in tangents.items()
        if not isinstance(x, ad.Zero) and jnp.issubdtype(x.dtype, np.inexact)
    }


def _summed_to(array: Array, like: Any) -> Array:
    """Over the axes of vmap that the operand lacks."""
    axes = [at for at, extent in enumerate(like.shape) if extent != array.shape[at]]
    return sharded_like(array.sum(axes, keepdims=True) if axes else array, like)


def _derived(
    role: Role, call: Pass, operands: Operands, upstream: Arrays, wanted: Collection[str] = ()
) -> Arrays:
    operands = operands._replace(upstream=OrderedDict(upstream))
    return bind(role, replace(call.recipe, wanted=tuple(wanted)), operands, call.depth)


def _again(call: Pass, operands: Operands, upstream: Arrays) -> Arrays:
    return _derived(call.role, call, operands, upstream, call.recipe.wanted)


def _jvp_of_forward(call: Pass, operands: Operands, moved: Arrays, _: Arrays) -> Any:
    if not moved:
        return _again(call, operands, {}), []
    operation = call.recipe.operation(operands.of_mask)
    operation.refuse_gradients(tuple(moved))
    operation.expect_backward()
    settings, requested = (*operation.settings.items(),), operation.requested
    keeping = replace(call, recipe=replace(call.recipe, settings=settings, requested=requested))
    results = checkpoint_name(_again(keeping, operands, {}), "attnkit")
    kept = operation.differentiable(results) if operation.keeps_results else {}
    tangents = _derived(Role.TANGENT, keeping, operands._replace(results=OrderedDict(kept)), moved)
    if keeping != call:
        return operation.public(results), [tangents]
    # An inner derivative has asked for the terms of lse, and shows only the first.
    if "lse" in tangents and tangents["lse"].ndim < results["lse"].ndim:
        tangents["lse"] = jnp.stack([tangents["lse"]] * results["lse"].shape[-1], -1)
    return results, [tangents]


def _jvp_of_backward(call: Pass, operands: Operands, moved: Arrays, linear: Arrays) -> Any:
    terms = [_again(call, operands, linear)] if linear else []
    if moved:
        both = {**operands.upstream, **moved}
        terms.append(_derived(Role.CURVATURE, call, operands, both, call.recipe.wanted))
    return _again(call, operands, operands.upstream), terms


def _jvp_of_tangent(call: Pass, operands: Operands, moved: Arrays, linear: Arrays) -> Any:
    terms = [_again(call, operands, linear)] if linear else []
    if moved:
        expect_second_derivatives(call.recipe)
        fixed = operands._replace(results=operands.results | operands.upstream)
        terms.append(_derived(Role.SECOND_TANGENT, call, fixed, moved))
    return _again(call, operands, operands.upstream), terms


def _jvp_of_curvature(call: Pass, operands: Operands, moved: Arrays, linear: Arrays) -> Any:
    tangents, of_upstream = tangents_apart(linear, operands)
    if moved or of_upstream:
        _refuse_third()
    _, upstream = tangents_apart(operands.upstream, operands)
    terms = [_again(call, operands, {**upstream, **tangents})] if tangents else []
    return _again(call, operands, operands.upstream), terms


def _refuse_third(*_: Any) -> NoReturn:
    raise NotImplementedError(NO_THIRD_DERIVATIVE)


def _refuse_explicit(call: Pass, *_: Any) -> NoReturn:
    function = call.recipe.kind.function
    raise NotImplementedError(
        f"{function}_backward has no derivative; differentiate {function} instead"
    )


_JVPS: dict[Role, _Jvp] = {
    Role.FORWARD: _jvp_of_forward,
    Role.BACKWARD: _jvp_of_backward,
    Role.EXPLICIT_BACKWARD: _refuse_explicit,
    Role.TANGENT: _jvp_of_tangent,
    Role.CURVATURE: _jvp_of_curvature,
    Role.SECOND_TANGENT: _refuse_third,
}


def _transposed_tangent(call: Pass, operands: Operands, given: Arrays, unknown: Arrays) -> Arrays:
    return _derived(Role.BACKWARD, call, operands, given, unknown)


def _transposed_backward(call: Pass, operands: Operands, given: Arrays, _: Arrays) -> Arrays:
    return _derived(Role.TANGENT, call, operands, given)


def _transposed_curvature(call: Pass, operands: Operands, given: Arrays, unknown: Arrays) -> Arrays:
    _, upstream = tangents_apart(operands.upstream, operands)
    return _derived(Role.CURVATURE, call, operands, {**upstream, **given}, unknown)


def _transposed_second(call: Pass, operands: Operands, given: Arrays, unknown: Arrays) -> Arrays:
    tangents, results = tangents_apart(operands.results, operands)
    operands = operands._replace(results=results)
    return _derived(Role.CURVATURE, call, operands, {**given, **tangents}, unknown)


_TRANSPOSES = {
    Role.TANGENT: _transposed_tangent,
    Role.BACKWARD: _transposed_backward,
    Role.CURVATURE: _transposed_curvature,
    Role.SECOND_TANGENT: _transposed_second,
}
