"""What the forms that are made of matrix products and plain attention share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from attnkit._attention_call import AttentionCall
from attnkit._frameworks import Array, MutableFramework
from attnkit._frameworks.base import Shape


class Operands(NamedTuple):
    """The six inputs, their gradients, or whether each gradient is wanted."""

    q: Array
    kv_latent: Array
    w_up_k: Array
    w_up_v: Array
    q_rope: Array
    k_rope: Array

    def empty_gradients(self, framework: MutableFramework, wanted: "Operands") -> "Operands":
        """None for each that is not wanted, but for q's, which the kernels write in any case."""
        needs = zip(self, (True, *wanted[1:]), strict=True)
        return Operands(*(framework.empty(x, x.shape) if need else None for x, need in needs))


class Results(NamedTuple):
    """The two results, or their gradients."""

    out: Array
    lse: Array

    def of(self, heads: slice) -> "Results":
        out, lse = self
        if lse is not None:
            lse = lse[..., heads, :] if self.has_lse_terms else lse[..., heads]
        return Results(out[..., heads, :], lse)

    @property
    def has_lse_terms(self) -> bool:
        return self.lse is not None and bool(self.lse.ndim == self.out.ndim)


class HeadGroup(NamedTuple):
    """Plain attention for a run of heads, under their part of the mask."""

    heads: slice
    call: AttentionCall
    cu_seqlens: Sequence[Array]

    @property
    def size(self) -> int:
        return int(self.heads.stop - self.heads.start)

    def attend(self, qkv: Sequence[Array], results: Sequence[Array]) -> None:
        self.call.invoke("attention", self.inputs(qkv), *results)

    def attend_afresh(self, qkv: Sequence[Array]) -> Results:
        return Results(*self.call.forward(self.inputs(qkv)))

    def differentiate(
        self,
        qkv: Sequence[Array],
        results: Sequence[Array],
        upstream: Sequence[Array],
        d_qkv: Sequence[Array],
    ) -> None:
        arrays = *results, *upstream, *d_qkv, None, None
        self.call.invoke("attention_backward", self.inputs(qkv), *arrays)

    def explain(self, qkv: Sequence[Array]) -> str:
        return self.call.explain(self.inputs(qkv))

    def inputs(self, qkv: Sequence[Array]) -> tuple[Array, ...]:
        return *qkv, None, None, None, *self.cu_seqlens, None


def by_token(array: Array, inner_axes: int) -> Array:
    """Joins the batch and sequence axes. That copies only an array whose strides forbid a view."""
    shape = tuple(array.shape)
    return array.reshape(math.prod(shape[:-inner_axes]), *shape[-inner_axes:])


def zeros(
    framework: MutableFramework, like: Array, shape: Shape, dtype: str | None = None
) -> Array:
    array = framework.empty(like, shape, dtype)
    array[...] = 0
    return array
