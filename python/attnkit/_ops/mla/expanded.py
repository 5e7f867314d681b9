"""The expanded form: make one group of heads' keys and values, attend to them, and go on.

The host can take longer over a short prefill than a GPU does, and every view and Python call
counts. So what follows from the shapes is worked out once, and each pass is one plain loop.
"""

from collections.abc import Iterable, Iterator, Sequence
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


class _Expansion(NamedTuple):
    """One product fills the keys and values of some groups."""

    whole: _Views
    groups: Sequence[_Views]


class _Plan(NamedTuple):
    memory: Shape
    heads: Sequence[int]  # by group
    # These take turns with the memory.
    expansions: Sequence[_Expansion]
    columns: Sequence[int]


@lru_cache(maxsize=256)
def _plan(sizes: Sizes, latents: Shape, all_at_once: bool, *heads: int) -> _Plan:
    width, tokens = sizes.qk_dim + sizes.v_dim, tuple(latents)[:-1]

    def expansion(counts: Sequence[int]) -> _Expansion:
        row = sum(counts) * width
        strides = (max(tokens[-1], 1) * row, row, width, 1)[-len(tokens) - 2 :]
        ends = (0, sizes.qk_dim), (sizes.qk_dim, width), (sizes.dim, sizes.qk_dim)

        def views(count: int, first: int) -> _Views:
            at = first * width
            parts = (((*tokens, count, end - start), strides, at + start) for start, end in ends)
            return _Views(((sizes.k_tokens, count * width), (row, 1), at), *parts)

        return _Expansion(views(sum(counts), 0), [*map(views, counts, accumulate([0, *counts]))])

    bundles = [heads] if all_at_once else [(count,) for count in heads]
    columns = [sum(counts) * width for counts in bundles]
    # Even with no tokens, the views must start within it.
    return _Plan((max(sizes.k_tokens, 1), max(columns)), heads, [*map(expansion, bundles)], columns)


class Expanded:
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
        groups = zip(
            self._groups, *self._by_group(plan, inputs.q, inputs.q_rope, *results), strict=True
        )
        for expansion, _ in self._expand(plan, memory, self._joined_weights()[1]):
            for views, (group, q, q_rope, out, lse) in zip(expansion.groups, groups, strict=False):
                group.attend(self._qkv(memory, views, q, q_rope), (out, lse))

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

        parts = self._by_group(plan, inputs.q, inputs.q_rope, *(results or (None, None)))
        groups = zip(
            self._groups, *parts, *self._by_group(plan, d_q, d_q_rope, *upstream), strict=True
        )
        for turn, (expansion, weights) in enumerate(self._expand(plan, memory, all_weights)):
            for views, (group, q, q_rope, *rows) in zip(expansion.groups, groups, strict=False):
                qkv = self._qkv(memory, views, q, q_rope)
                d_k, d_v = (
                    qkv[1:] if room.overwrites_keys else self._keys_and_values(d_memory, views)
                )
                self._differentiate(group, qkv, d_k, d_v, *rows)
                del qkv, d_k, d_v
            views = expansion.whole
            d_kv = framework.view(d_memory, *views.flat)
            if wanted.kv_latent:
                framework.matmul(d_kv, weights.T, d_by_token, turn > 0)
            if trains_weights:
                # Their gradient takes their place.
                framework.matmul(latents_by_column, d_kv, weights)
            if wanted.k_rope and turn > 0:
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
        k, v = self._keys_and_values(memory, plan.expansions[0].whole)
        return group.explain((framework.side_by_side(queries, may_share=True), k, v))

    def _allocate(self, all_at_once: bool = False) -> tuple[_Plan, Array]:
        heads = [group.size for group in self._groups]
        plan = _plan(self._sizes, self._inputs.kv_latent.shape, all_at_once, *heads)
        return plan, self._framework.empty(self._latents, plan.memory)

    def _expand(
        self, plan: _Plan, memory: Array, weights: Array
    ) -> Iterator[tuple[_Expansion, Array]]:
        """Fills the memory for each expansion in turn, and gives its columns of the weights."""
        framework, view = self._framework, self._framework.view
        parts = framework.split(weights, plan.columns, -1) if len(plan.columns) > 1 else [weights]
        for expansion, own in zip(plan.expansions, parts, strict=True):
            framework.matmul(self._latents, own, view(memory, *expansion.whole.flat))
            if self._rope_keys is not None:
                framework.copy(self._rope_keys, view(memory, *expansion.whole.k_rope))
            yield expansion, own

    def _qkv(self, memory: Array, views: _Views, q: Array, q_rope: Array) -> Sequence[Array]:
        if q_rope is not None:
            q = self._framework.side_by_side([q, q_rope], may_share=True)
        return q, *self._keys_and_values(memory, views)

    def _keys_and_values(self, memory: Array, views: _Views) -> Sequence[Array]:
        return self._framework.view(memory, *views.k), self._framework.view(memory, *views.v)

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
