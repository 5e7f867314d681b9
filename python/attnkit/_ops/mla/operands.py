"""What the forms that are made of matrix products and plain attention share."""

import math
from collections.abc import Sequence
from typing import NamedTuple

from attnkit._frameworks import Array, Arrays, MutableFramework
from attnkit._frameworks.base import Shape
from attnkit._ops.attention import Attention


class Operands(NamedTuple):
    """The six inputs, their gradients, or whether each gradient is wanted."""

    q: Array
    kv_latent: Array
    w_up_k: Array
    w_up_v: Array
    q_rope: Array
    k_rope: Array

    @staticmethod
    def among(arrays: Arrays) -> "Operands":
        return Operands(*map(arrays.get, Operands._fields))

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
    call: Attention
    # The offsets of packed sequences and the mask's plan, where there are any.
    layout: Arrays

    @property
    def size(self) -> int:
        return int(self.heads.stop - self.heads.start)

    def attend(self, qkv: Sequence[Array], results: Sequence[Array]) -> None:
        (q, k, v), (out, lse) = qkv, results
        self.call.invoke("attention", {"q": q, "k": k, "v": v, "out": out, "lse": lse}, self.layout)

    def attend_afresh(self, qkv: Sequence[Array]) -> Results:
        return Results(**self.call.forward(self.inputs(qkv)))

    def differentiate(
        self,
        qkv: Sequence[Array],
        results: Sequence[Array],
        upstream: Sequence[Array],
        d_qkv: Sequence[Array],
    ) -> None:
        (out, lse), (d_out, d_lse), (d_q, d_k, d_v) = results, upstream, d_qkv
        rows = {"out": out, "lse": lse, "d_out": d_out, "d_lse": d_lse}
        gradients = {"d_q": d_q, "d_k": d_k, "d_v": d_v}
        self.call.invoke("attention_backward", self.inputs(qkv), rows | gradients)

    def explain(self, qkv: Sequence[Array]) -> str:
        return self.call.explain(self.inputs(qkv))

    def inputs(self, qkv: Sequence[Array]) -> Arrays:
        """No v goes with the call's setting `v_dim`."""
        q, k, v = qkv
        return {"q": q, "k": k, **({} if v is None else {"v": v}), **self.layout}

    def plan_mask(self, framework: MutableFramework, q: Array, k: Array) -> None:
        """Makes all later calls see the mask as it is now. The head dimension does not matter."""
        inputs = self.inputs((q, k, k))
        if size := self.call.invoke("plan_mask", inputs, {}):
            self.layout["plan"] = plan = framework.empty_bytes(q, size)
            self.call.invoke("plan_mask", inputs, {"memory": plan})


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
