"""Joins attention results over disjoint sets of keys."""

import math
import sys
from collections.abc import Iterable, Sequence

from attnkit._frameworks import Array, framework_of
from attnkit._operation import Operation

_MAX_NATIVE_RANK = 4


class MergeCall(Operation):
    """Its inputs are every out, then every lse."""

    name = "merge"
    per_batch = range(sys.maxsize)

    def empty_results(self, inputs: Sequence[Array], with_lse: bool = True) -> tuple[Array, ...]:
        return self.framework.empty_like(inputs[0]), self.framework.empty_like(inputs[-1])

    def forward(self, inputs: Sequence[Array], with_lse: bool = True) -> tuple[Array, ...]:
        results = self.empty_results(inputs)
        self.framework.call("merge", len(inputs) // 2, *inputs, *results)
        return results

    def backward(
        self,
        inputs: Sequence[Array],
        results: Sequence[Array],
        upstream: Sequence[Array],
        wanted: Sequence[bool],
    ) -> tuple[Array, ...]:
        framework = self.framework
        d_merged = [
            framework.zeros_like(result) if gradient is None else gradient
            for result, gradient in zip(results, upstream, strict=True)
        ]
        gradients = tuple(framework.empty_like(array) for array in inputs)
        framework.call("merge_backward", len(inputs) // 2, *inputs, *d_merged, *gradients)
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
    outs = [framework.adopt("outs", out) for out in outs]
    lses = [framework.adopt("lses", lse) for lse in lses]
    if outs[0].ndim > _MAX_NATIVE_RANK:
        shape = tuple(outs[0].shape)
        rows = shape[:-1]
        out, lse = merge(_flattened("outs", outs, rows, shape[-1]), _flattened("lses", lses, rows))
        return out.reshape(shape), lse.reshape(rows)
    out, lse = framework.run(MergeCall(framework), outs + lses)
    return out, lse
