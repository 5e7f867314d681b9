"""Brings every shape that PyTorch's attention takes to `[batch, heads, seq, dim]`."""

import math
from collections.abc import Sequence

from attnkit._frameworks import Array

Shape = Sequence[int]


def shape_of(name: str, array: Array) -> Shape:
    shape: Shape | None = getattr(array, "shape", None)
    if shape is None:
        raise TypeError(f"{name}: expected a tensor or an array, got {type(array).__name__}")
    return shape


def check_mask_shape(shape: Shape, scores: Shape) -> None:
    if len(shape) > len(scores) or not all(
        extent == 1 or extent == scores[axis] for axis, extent in enumerate(shape, -len(shape))
    ):
        raise ValueError(
            f"attn_mask: expected a shape that broadcasts to {list(scores)}, got {list(shape)}"
        )


def is_usual(q: Shape, k: Shape, v: Shape, enable_gqa: bool) -> bool:
    """Whether the kernels take these shapes with no `Layout`."""
    if not len(q) == len(k) == len(v) == 4:
        return False
    (batch, heads, _, dim), (k_batch, kv_heads, k_len, k_dim) = q, k
    v_batch, v_heads, v_len, v_dim = v
    return (
        batch == k_batch == v_batch
        and kv_heads == v_heads > 0
        and (heads == kv_heads or (enable_gqa and heads > kv_heads and heads % kv_heads == 0))
        and k_len == v_len
        and dim == k_dim > 0
        and v_dim > 0
    )


class Layout:
    """The broadcast shape of one call. Folding copies only what strides cannot express."""

    def __init__(self, q: Shape, k: Shape, v: Shape, enable_gqa: bool) -> None:
        _check_matrices(q, k, v)
        rank = max(len(q), len(k), len(v))
        self.rank = max(rank, 4)
        padded = [_padded(shape, self.rank) for shape in (q, k, v)]
        axes = list(zip(*padded, strict=True))
        batch = [_broadcast(extents) for extents in axes[:-3]]
        heads, kv_heads = _grouped(*axes[-3]) if enable_gqa else _ungrouped(*axes[-3])
        if min([*batch, heads]) < 0:
            raise ValueError(
                "query, key and value: expected axes that broadcast before the last two (other "
                f"head counts need enable_gqa), got shapes {list(q)}, {list(k)} and {list(v)}"
            )
        self.batch, self.heads, self.kv_heads = tuple(batch), heads, kv_heads if heads else 0
        self.leading = (*batch, heads)[self.rank - rank :]
        self.v_dim = v[-1]

    def fold_inputs(self, query: Array, key: Array, value: Array) -> tuple[Array, Array, Array]:
        return (
            self._fold(_with_a_column(query), self.batch, self.heads),
            self._fold(_with_a_column(key), self.batch, self.kv_heads),
            self._fold(_with_a_column(value), self.batch, self.kv_heads),
        )

    def fold_mask(self, mask: Array) -> Array:
        """Axes of 1 stay so where they can, as the kernels broadcast a mask themselves."""
        *batch, heads, _, _ = _padded(mask.shape, self.rank)
        return self._fold(
            mask, batch if math.prod(batch) == 1 else self.batch, min(heads, self.heads)
        )

    def unfold(self, out: Array) -> Array:
        if self.v_dim == 0:
            out = out[..., :0]
        return out.reshape((*self.leading, out.shape[-2], self.v_dim))

    def _fold(self, array: Array, batch: Shape, heads: int) -> Array:
        """Repeats each head to make `heads`. With none, it gives an empty batch of one head."""
        *own_batch, own_heads, rows, columns = _padded(array.shape, self.rank)
        array = array.reshape((*own_batch, own_heads, 1, rows, columns))
        repeated = (*batch, own_heads, heads // max(own_heads, 1), rows, columns)
        if hasattr(array, "expand"):
            array = array.expand(repeated)
        else:
            array = array.__array_namespace__().broadcast_to(array, repeated)
        return array.reshape((math.prod(batch) if heads else 0, max(heads, 1), rows, columns))


def _check_matrices(q: Shape, k: Shape, v: Shape) -> None:
    for name, shape in (("query", q), ("key", k), ("value", v)):
        if len(shape) < 2:
            raise ValueError(f"{name}: expected axes [..., seq, dim], got shape {list(shape)}")
    if k[-1] != q[-1]:
        raise ValueError(f"key: expected head dimension {q[-1]} like query, got shape {list(k)}")
    if v[-2] != k[-2]:
        raise ValueError(f"value: expected length {k[-2]} like key, got shape {list(v)}")


def _padded(shape: Shape, rank: int) -> Shape:
    return (1,) * (rank - len(shape)) + tuple(shape)


def _broadcast(extents: Shape) -> int:
    """The extent that they broadcast to, or -1 if there is none."""
    others = [extent for extent in extents if extent != 1] or [1]
    return others[0] if all(extent == others[0] for extent in others) else -1


def _ungrouped(q_heads: int, k_heads: int, v_heads: int) -> tuple[int, int]:
    return _broadcast((q_heads, k_heads, v_heads)), _broadcast((k_heads, v_heads))


def _grouped(q_heads: int, k_heads: int, v_heads: int) -> tuple[int, int]:
    for name, heads in (("key", k_heads), ("value", v_heads)):
        if heads != q_heads and (heads == 0 or q_heads % heads != 0):
            raise ValueError(
                f"{name}: expected a head count that divides the {q_heads} of query, got {heads}"
            )
    return q_heads, k_heads if k_heads == v_heads else math.lcm(k_heads, v_heads)


def _with_a_column(array: Array) -> Array:
    """The kernels need one. The sum of none is a zero, which changes no product."""
    return array if array.shape[-1] > 0 else array.sum(-1, keepdims=True)
