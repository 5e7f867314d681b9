"""The calls that give an operation's tangents, and those of its gradients.

They are the operations named after it with `_jvp` and `_hvp`, and take the tangent of an array
under its name with `t_` before it. As the Hessian is symmetric, these two and the backward serve
every order of forward and reverse mode but forward over forward.
"""

from collections import OrderedDict
from collections.abc import Iterable
from dataclasses import replace

from attnkit._frameworks import Arrays
from attnkit._operation import OPERATIONS, Operation
from attnkit._transforms.recipe import Operands, Recipe

NO_THIRD_DERIVATIVE = "attnkit has no third derivatives"
NO_FORWARD_OVER_FORWARD = (
    "attnkit has no forward-mode derivative of a forward-mode derivative; "
    "take one of the two in reverse mode"
)


def jvp(recipe: Recipe, operands: Operands, tangents: Arrays) -> tuple[Recipe, Operands]:
    """`operands` hold the forward's results. The call makes `t_` of each differentiable one."""
    kind = _derivative(recipe, "_jvp", "forward-mode derivatives", tangents)
    inputs = OrderedDict({**operands.inputs, **operands.results, **prefixed("t_", tangents)})
    derived = replace(recipe, kind=kind, requested=(*kind.RESULTS,), wanted=())
    return derived, Operands(inputs, operands.of_mask)


def hvp(recipe: Recipe, operands: Operands, tangents: Arrays) -> tuple[Recipe, Operands]:
    """Of a backward, whose `upstream` has `out`. `tangents` has those of the results too.

    The call makes `h_` of each wanted input: its gradient's tangent, while `upstream` is fixed.
    """
    kind = _derivative(recipe, "_hvp", "second derivatives", tangents)
    given = prefixed("d_", operands.upstream) | prefixed("t_", tangents)
    inputs = OrderedDict({**operands.inputs, **operands.results, **given})
    requested = tuple(f"h_{name}" for name in recipe.wanted)
    derived = replace(recipe, kind=kind, requested=requested, wanted=())
    return derived, Operands(inputs, operands.of_mask)


def expect_second_derivatives(recipe: Recipe) -> None:
    _derivative(recipe, "_hvp", "second derivatives", ())


def prefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {f"{prefix}{name}": array for name, array in arrays.items()}


def unprefixed(prefix: str, arrays: Arrays) -> Arrays:
    return {n.removeprefix(prefix): x for n, x in arrays.items() if n.startswith(prefix)}


def _derivative(recipe: Recipe, suffix: str, what: str, moved: Iterable[str]) -> type[Operation]:
    if (kind := OPERATIONS.get(recipe.kind.name + suffix)) is None:
        raise NotImplementedError(f"{recipe.kind.function} has no {what}; only attention has")
    for name in moved:
        if f"t_{name}" not in kind.INPUTS:
            raise NotImplementedError(f"{name} takes no tangent: detach it")
    return kind
