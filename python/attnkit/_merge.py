"""Joins attention results over disjoint sets of keys."""

import math
from collections.abc import Iterable, Sequence

from attnkit._frameworks import Array, Framework, framework_of
from attnkit._library import native

_MAX_NATIVE_RANK = 4


class _Merge:
    """Its inputs are every out, then every lse."""

    def __init__(self, framework: Framework) -> None:
        self._framework = framework

    def forward(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        out, lse = self._framework.empty_like(inputs[0]), self._framework.empty_like(inputs[-1])
        self._framework.call(native("merge"), len(inputs) // 2, *inputs, out, lse)
        return out, lse

    def backward(
        self,
        inputs: Sequence[Array],
        results: Sequence[Array],
        upstream: Sequence[Array],
        wanted: Sequence[bool],
    ) -> tuple[Array, ...]:
        framework = self._framework
        d_merged = [
            framework.zeros_like(result) if gradient is None else gradient
            for result, gradient in zip(results, upstream, strict=True)
        ]
        gradients = tuple(framework.empty_like(array) for array in inputs)
        framework.call(native("merge_backward"), len(inputs) // 2, *inputs, *d_merged, *gradients)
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
    operation, inputs = _Merge(framework), outs + lses
    if framework.tracks(*inputs):
        out, lse = framework.differentiate(operation, inputs)
    else:
        out, lse = operation.forward(inputs)
    return out, lse
