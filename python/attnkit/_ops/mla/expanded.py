"""The expanded form: make one group of heads' keys and values, attend to them, and go on.

The host can take longer over a short prefill than a GPU does, and every view and Python call
counts. So what follows from the shapes is worked out once, and each pass is one plain loop.
"""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import accumulate
from typing import NamedTuple

from attnkit._frameworks import Array, MutableFramework
from attnkit._frameworks.base import Shape
from attnkit._ops.mla import budget
from attnkit._ops.mla.operands import HeadGroup, Operands, Results, zeros
from attnkit._ops.mla.sizes import Sizes

# What `MutableFramework.view` takes.
_View = tuple[Shape, Shape, int]


class _Views(NamedTuple):
    """Of an array that holds each head's key, RoPE key and value side by side."""

    flat: _View  # [tokens, heads * width]
    k: _View
    v: _View
    k_rope: _View  # the last columns of k


class _Plan(NamedTuple):
    memory: Shape
    # These are by group.
    heads: Sequence[int]
    columns: Sequence[int]
    views: Sequence[_Views]
    # Of all heads, if the groups lie side by side. Otherwise they take turns with the memory.
    whole: _Views | None


@lru_cache(maxsize=256)
def _plan(sizes: Sizes, latents: Shape, side_by_side: bool, *heads: int) -> _Plan:
    width, tokens = sizes.qk_dim + sizes.v_dim, tuple(latents)[:-1]

    def views(count: int, first: int) -> _Views:
        row, at = (sizes.heads * width, first * width) if side_by_side else (count * width, 0)
        strides = (max(tokens[-1], 1) * row, row, width, 1)[-len(tokens) - 2 :]
        ends = (0, sizes.qk_dim), (sizes.qk_dim, width), (sizes.dim, sizes.qk_dim)
        parts = (((*tokens, count, end - start), strides, at + start) for start, end in ends)
        return _Views(((sizes.k_tokens, count * width), (row, 1), at), *parts)

    columns = [count * width for count in heads]
    # Even with no tokens, the views must start within it.
    memory = max(sizes.k_tokens, 1), sum(columns) if side_by_side else max(columns)
    by_group = list(map(views, heads, accumulate(heads, initial=0)))
    return _Plan(memory, heads, columns, by_group, views(sizes.heads, 0) if side_by_side else None)


class Expanded:
    """A single product fills a group's keys and values."""

    def __init__(
        self,
        framework: MutableFramework,
        inputs: Operands,
        groups: Sequence[HeadGroup],
        sizes: Sizes,
    ) -> None:
        self._framework, self._inputs, self._groups, self._sizes = framework, inputs, groups, sizes
        self._latents = inputs.kv_latent.reshape(sizes.k_tokens, sizes.rank)
        self._rope_keys = inputs.k_rope[..., None, :] if sizes.rope_dim else None

    def forward(self, results: Results) -> None:
        inputs, (plan, memory) = self._inputs, self._allocate()
        columns = self._framework.split(self._joined_weights()[1], plan.columns, -1)
        parts = self._by_group(plan, inputs.q, inputs.q_rope, *results)
        for group, views, weights, q, q_rope, out, lse in zip(
            self._groups, plan.views, columns, *parts, strict=True
        ):
            group.attend(self._expand(memory, views, weights, q, q_rope), (out, lse))

    def backward(self, results: Results | None, upstream: Results, wanted: Operands) -> Operands:
        """Without `results`, it makes them again."""
        framework, inputs, sizes, like = self._framework, self._inputs, self._sizes, self._latents
        room = budget.room_in_backward(sizes, len(self._groups), results is None)
        plan, memory = self._allocate(room.keeps_key_gradients)
        d_memory = memory if room.overwrites_keys else framework.empty_like(memory)
        trains_weights = wanted.w_up_k or wanted.w_up_v
        joined, all_weights = self._joined_weights(writable=trains_weights)
        # The kernels write q's gradient in any case, side by side with that of its RoPE part.
        shares_dq = wanted.q_rope and room.shares_query_gradients
        d_q = framework.empty(like, (*inputs.q.shape[:-1], sizes.dim + shares_dq * sizes.rope_dim))
        latents_by_column, d_latent, d_q_rope, d_k_rope = like.T, None, None, None
        if wanted.q_rope and not shares_dq:
            d_q_rope = framework.empty(like, inputs.q_rope.shape)
        if wanted.kv_latent:
            d_latent = framework.empty(like, inputs.kv_latent.shape, room.sum_dtype)
            d_by_token = framework.view(d_latent, (sizes.k_tokens, sizes.rank), (sizes.rank, 1), 0)

        columns = framework.split(all_weights, plan.columns, -1)
        parts = self._by_group(plan, inputs.q, inputs.q_rope, *(results or (None, None)))
        parts += self._by_group(plan, d_q, d_q_rope, *upstream)
        for group, views, weights, q, q_rope, *rows in zip(
            self._groups, plan.views, columns, *parts, strict=True
        ):
            d_k, d_v = framework.view(d_memory, *views.k), framework.view(d_memory, *views.v)
            qkv = self._expand(memory, views, weights, q, q_rope)
            self._differentiate(group, qkv, d_k, d_v, *rows)
            del qkv, d_k, d_v
            adds = group.heads.start > 0
            if plan.whole:
                if group.heads.stop < sizes.heads:
                    continue
                views, weights, adds = plan.whole, all_weights, False
            d_kv = framework.view(d_memory, *views.flat)
            if wanted.kv_latent:
                framework.matmul(d_kv, weights.T, d_by_token, adds)
            if trains_weights:
                # Their gradient takes their place.
                framework.matmul(latents_by_column, d_kv, weights)
            if wanted.k_rope and adds:
                d_k_rope += framework.wide_sum(framework.view(d_memory, *views.k_rope), axis=-2)
            elif wanted.k_rope:
                d_k_rope = framework.wide_sum(framework.view(d_memory, *views.k_rope), axis=-2)
        del memory, d_memory, d_kv  # to make room for the narrowed sums

        if shares_dq:
            d_q, d_q_rope = framework.split(d_q, (sizes.dim, sizes.rope_dim), -1)
        widths = sizes.dim, sizes.rope_dim, sizes.v_dim
        d_w_up_k, _, d_w_up_v = framework.split(joined, widths, -1)
        return Operands(
            d_q,
            self._narrowed(d_latent),
            d_w_up_k if wanted.w_up_k else None,
            d_w_up_v if wanted.w_up_v else None,
            d_q_rope,
            self._narrowed(d_k_rope),
        )

    def explain(self) -> str:
        framework, inputs, group = self._framework, self._inputs, self._groups[0]
        plan, memory = self._allocate()
        queries = [x[..., group.heads, :] for x in (inputs.q, inputs.q_rope) if x is not None]
        k, v = (framework.view(memory, *x) for x in (plan.views[0].k, plan.views[0].v))
        return group.explain((framework.side_by_side(queries, may_share=True), k, v))

    def _allocate(self, side_by_side: bool = False) -> tuple[_Plan, Array]:
        heads = [group.size for group in self._groups]
        plan = _plan(self._sizes, self._inputs.kv_latent.shape, side_by_side, *heads)
        return plan, self._framework.empty(self._latents, plan.memory)

    def _expand(
        self, memory: Array, views: _Views, weights: Array, q: Array, q_rope: Array
    ) -> Sequence[Array]:
        """A group's q, k and v."""
        framework, view = self._framework, self._framework.view
        framework.matmul(self._latents, weights, view(memory, *views.flat))
        if q_rope is not None:
            framework.copy(self._rope_keys, view(memory, *views.k_rope))
            q = framework.side_by_side([q, q_rope], may_share=True)
        return q, view(memory, *views.k), view(memory, *views.v)

    def _differentiate(self, group: HeadGroup, qkv: Sequence[Array], *arrays: Array) -> None:
        framework, sizes = self._framework, self._sizes
        d_k, d_v, out, lse, d_q, d_q_rope, d_out, d_lse = arrays
        is_apart = sizes.rope_dim and d_q.shape[-1] == sizes.dim
        dq = framework.empty(d_q, qkv[0].shape) if is_apart else d_q
        results = group.attend_afresh(qkv) if out is None else (out, lse)
        group.differentiate(qkv, results, (d_out, d_lse), (dq, d_k, d_v))
        if is_apart:
            plain, rope = framework.split(dq, (sizes.dim, sizes.rope_dim), -1)
            framework.copy(plain, d_q)
            if d_q_rope is not None:
                framework.copy(rope, d_q_rope)

    def _joined_weights(self, writable: bool = False) -> tuple[Array, Array]:
        """[rank, heads, width], with zeros where the RoPE keys go, and the same as a matrix."""
        framework, sizes = self._framework, self._sizes
        parts = [self._inputs.w_up_k, self._inputs.w_up_v]
        if sizes.rope_dim:
            parts.insert(1, zeros(framework, parts[0], (sizes.rank, sizes.heads, sizes.rope_dim)))
        joined = framework.side_by_side(parts, may_share=not writable)
        return joined, joined.reshape(sizes.rank, -1)

    def _by_group(
        self, plan: _Plan, q: Array, q_rope: Array, out: Array, lse: Array
    ) -> list[Iterable[Array]]:
        """The parts of these arrays, or of their gradients. All but `q` may be None."""
        split, heads, absent = self._framework.split, plan.heads, [None] * len(plan.heads)
        return [
            split(q, heads, -2),
            absent if q_rope is None else split(q_rope, heads, -2),
            absent if out is None else split(out, heads, -2),
            # It may have a last axis of terms.
            absent if lse is None else split(lse, heads, -2 if lse.ndim == q.ndim else -1),
        ]

    def _narrowed(self, total: Array) -> Array:
        if total is None or total.dtype == self._latents.dtype:
            return total
        gradient = self._framework.empty(self._latents, total.shape)
        gradient[...] = total
        return gradient
