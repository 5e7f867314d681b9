"""Joins attention results over disjoint sets of keys."""

import math
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, ClassVar

from attnkit._frameworks import Array, Arrays, Backward, framework_of
from attnkit._frameworks.axes import Axes
from attnkit._operation import Input, Operation, Result

_MAX_NATIVE_RANK = 4


class Merge(Operation):
    """Its inputs are every out, then every lse, and are named by their places."""

    name = "merge"
    INPUTS: ClassVar = {}
    RESULTS: ClassVar = {"out": Result(), "lse": Result()}

    @classmethod
    def inputs_of(cls, count: int) -> Mapping[Any, Input]:
        return dict.fromkeys(range(count), Input())

    @classmethod
    def axes_of(cls, name: Any, ranks: Mapping[Any, int]) -> Axes:
        rows = ranks[0] - 1
        return Axes(0 if rows > 0 else None, rows - 1 if rows > 1 else None)

    def prepare(self, inputs: dict[Any, Array], out: Array = None) -> None:
        for at, array in list(inputs.items()):
            inputs[at] = self.framework.adopt("outs" if 2 * at < len(inputs) else "lses", array)

    def empty_results(self, inputs: Arrays) -> Arrays:
        out, *_, lse = inputs.values()
        return {"out": self.framework.empty_like(out), "lse": self.framework.empty_like(lse)}

    def forward(self, inputs: Arrays) -> Arrays:
        results = self.empty_results(inputs)
        self.framework.call("merge", {"count": len(inputs) // 2, **results}, [*inputs.values()])
        return results

    def backward(self, call: Backward) -> Arrays:
        inputs, results, upstream, _ = call
        framework, arguments = self.framework, {"count": len(inputs) // 2}
        for name, result in results.items():
            is_used = name in upstream
            arguments["d_" + name] = upstream[name] if is_used else framework.zeros_like(result)
        gradients = {name: framework.empty_like(array) for name, array in inputs.items()}
        framework.call("merge_backward", arguments, [*inputs.values(), *gradients.values()])
        return gradients


def _flattened(name: str, arrays: Sequence[Array], rows: tuple[int, ...], *dim: int) -> list[Array]:
    """Reshaping would hide a wrong shape from the native checks."""
    for index, array in enumerate(arrays):
        if tuple(array.shape) != rows + dim:
            raise ValueError(
                f"{name}[{index}]: expected shape {[*rows, *dim]}, got shape {list(array.shape)}"
            )
    return [array.reshape(math.prod(rows), *dim) for array in arrays]


def merge(outs: Iterable[Array], lses: Iterable[Array]) -> tuple[Array, Array]:
    """Gives the `(out, lse)` of attention over the union of the parts' keys.

    Each out is `[..., dim]` and each lse is `[...]`. The merge is associative, commutative and
    differentiable, and `(0, -inf)` is its identity.
    """
    outs, lses = list(outs), list(lses)
    if not outs:
        raise ValueError("outs: expected at least one partial result, got none")
    if len(lses) != len(outs):
        raise ValueError(f"lses: expected {len(outs)} arrays like outs, got {len(lses)}")
    framework = framework_of("outs", outs[0])
    if outs[0].ndim > _MAX_NATIVE_RANK:
        outs = [framework.adopt("outs", out) for out in outs]
        lses = [framework.adopt("lses", lse) for lse in lses]
        shape = tuple(outs[0].shape)
        rows = shape[:-1]
        out, lse = merge(_flattened("outs", outs, rows, shape[-1]), _flattened("lses", lses, rows))
        return out.reshape(shape), lse.reshape(rows)
    inputs: Any = dict(enumerate(outs + lses))
    out, lse = framework.run(Merge(framework, {}, ("out", "lse")), inputs)
    return out, lse
