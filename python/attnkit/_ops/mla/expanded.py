"""The expanded form: make one group of heads' keys and values, attend to them, and go on."""

from collections.abc import Iterable, Sequence
from typing import NamedTuple

from attnkit._frameworks import Array, MutableFramework, sum_dtype
from attnkit._frameworks.base import Pair
from attnkit._ops.mla import budget
from attnkit._ops.mla.operands import HeadGroup, Operands, Results, by_token, zeros


class _KeysAndValues(NamedTuple):
    """Views of one array, which holds each head's key, RoPE key and value side by side."""

    flat: Array  # [tokens, heads * width]
    k: Array
    v: Array
    k_rope: Array  # the last columns of k, or None


class Expanded:
    """Groups take turns with one array of keys and values, which a single product fills.

    Views take most of the host's time, so each array is cut for all groups at once.
    """

    def __init__(
        self,
        framework: MutableFramework,
        inputs: Operands,
        groups: Sequence[HeadGroup],
        overwrites_keys: bool,
    ) -> None:
        self._backward_arrays = 1 if overwrites_keys else 2
        self._framework, self._inputs, self._groups = framework, inputs, groups
        self._sizes = [group.size for group in groups]
        self._latents = by_token(inputs.kv_latent, 1)
        self._rank, self._heads, self._dim = inputs.w_up_k.shape
        self._rope_dim = 0 if inputs.q_rope is None else inputs.q_rope.shape[-1]
        self._rope_keys = inputs.k_rope[..., None, :] if self._rope_dim else None
        self._v_dim = inputs.w_up_v.shape[-1]
        self._width = self._dim + self._rope_dim + self._v_dim
        self._arrays: dict[int, list[_KeysAndValues]] = {}

    def forward(self, results: Results) -> None:
        weights = self._columns(self._joined_weights())
        parts = self._queries_of(self._inputs), self._results_of(results)
        for arguments in zip(self._groups, weights, *parts, strict=True):
            self._write_results(*arguments)

    def backward(self, results: Results | None, upstream: Results, wanted: Operands) -> Operands:
        """Without `results`, it makes them again."""
        trains_weights = wanted.w_up_k or wanted.w_up_v
        joined, sums = self._joined_weights(trains_weights), self._empty_sums(wanted)
        d_latents = None if sums.kv_latent is None else by_token(sums.kv_latent, 1)
        latents_by_column = self._latents.T if trains_weights else None
        parts = (
            self._queries_of(self._inputs),
            self._results_of(results or Results(None, None)),
            self._results_of(upstream),
            self._queries_of(sums),
        )
        matmul = self._framework.matmul
        for group, weights, *rows in zip(self._groups, self._columns(joined), *parts, strict=True):
            d_kv = self._differentiate(group, weights, sums.k_rope, *rows)
            if d_latents is not None:
                matmul(d_kv, weights.T, d_latents, add=group.heads.start > 0)
            if trains_weights:
                # Their gradient takes their place.
                matmul(latents_by_column, d_kv, weights)
            del d_kv
        self._arrays.clear()
        widths = self._dim, self._rope_dim, self._v_dim
        d_w_up_k, _, d_w_up_v = self._framework.split(joined, widths, -1)
        return Operands(
            sums.q,
            self._narrowed(sums.kv_latent),
            d_w_up_k if wanted.w_up_k else None,
            d_w_up_v if wanted.w_up_v else None,
            sums.q_rope,
            self._narrowed(sums.k_rope),
        )

    def explain(self) -> str:
        group, queries = self._groups[0], next(iter(self._queries_of(self._inputs)))
        (kv,) = self._arrays_for(group, 1)
        return group.explain((self._joined_queries(*queries), kv.k, kv.v))

    def _write_results(
        self, group: HeadGroup, weights: Array, queries: Pair, results: Pair
    ) -> None:
        (kv,) = self._arrays_for(group, 1)
        self._expand(weights, kv)
        group.attend((self._joined_queries(*queries), kv.k, kv.v), results)

    def _differentiate(
        self,
        group: HeadGroup,
        weights: Array,
        d_k_rope: Array,
        queries: Pair,
        results: Pair,
        upstream: Pair,
        d_queries: Pair,
    ) -> Array:
        """Writes `d_queries`, adds to `d_k_rope`, and returns the gradient of the expansion."""
        framework = self._framework
        arrays = self._arrays_for(group, self._backward_arrays)
        kv, d_kv = arrays[0], arrays[-1]
        self._expand(weights, kv)
        q = self._joined_queries(*queries)
        dq = framework.empty(q, q.shape) if self._rope_dim else d_queries[0]
        qkv = q, kv.k, kv.v
        if results[0] is None:
            results = group.attend_afresh(qkv)
        group.differentiate(qkv, results, upstream, (dq, d_kv.k, d_kv.v))
        if self._rope_dim:
            parts = framework.split(dq, (self._dim, self._rope_dim), -1)
            for gradient, part in zip(d_queries, parts, strict=True):
                if gradient is not None:
                    framework.copy(part, gradient)
            if d_k_rope is not None:
                d_k_rope += framework.wide_sum(d_kv.k_rope, axis=-2)
        return d_kv.flat

    def _empty_sums(self, wanted: Operands) -> Operands:
        """The gradients but the weights', with a wider array for each that sums many terms."""
        framework, inputs, like = self._framework, self._inputs, self._latents
        d_latent = d_q_rope = d_k_rope = None
        if wanted.kv_latent:
            is_wide = like.itemsize == 2 and len(self._groups) > budget.MOST_NARROW_TERMS
            d_latent = framework.empty(like, inputs.kv_latent.shape, "float32" if is_wide else None)
        if wanted.q_rope:
            d_q_rope = framework.empty(like, inputs.q_rope.shape)
        if wanted.k_rope:
            d_k_rope = zeros(framework, like, inputs.k_rope.shape, sum_dtype(like))
        # The kernels write q's in any case.
        dq = framework.empty(like, inputs.q.shape)
        return Operands(dq, d_latent, None, None, d_q_rope, d_k_rope)

    def _narrowed(self, total: Array) -> Array:
        if total is None or total.dtype == self._latents.dtype:
            return total
        gradient = self._framework.empty(self._latents, total.shape)
        gradient[...] = total
        return gradient

    def _joined_weights(self, writable: bool = False) -> Array:
        """[rank, heads, width], with zeros where the RoPE keys go."""
        framework, w_up_k = self._framework, self._inputs.w_up_k
        parts = [w_up_k, self._inputs.w_up_v]
        if self._rope_dim:
            parts.insert(1, zeros(framework, w_up_k, (self._rank, self._heads, self._rope_dim)))
        return framework.side_by_side(parts, may_share=not writable)

    def _joined_queries(self, q: Array, q_rope: Array) -> Array:
        return q if q_rope is None else self._framework.side_by_side([q, q_rope], may_share=True)

    def _columns(self, weights: Array) -> Iterable[Array]:
        """Each group's matrix."""
        flat = weights.reshape(self._rank, self._heads * self._width)
        return self._framework.split(flat, [size * self._width for size in self._sizes], -1)

    def _queries_of(self, operands: Operands) -> Iterable[Pair]:
        return zip(self._by_group(operands.q, -2), self._by_group(operands.q_rope, -2), strict=True)

    def _results_of(self, results: Results) -> Iterable[Pair]:
        lses = self._by_group(results.lse, -2 if results.has_lse_terms else -1)
        return zip(self._by_group(results.out, -2), lses, strict=True)

    def _by_group(self, array: Array, head_axis: int) -> Iterable[Array]:
        if array is None:
            return [None] * len(self._sizes)
        return self._framework.split(array, self._sizes, head_axis)

    def _expand(self, weights: Array, kv: _KeysAndValues) -> None:
        self._framework.matmul(self._latents, weights, kv.flat)
        if self._rope_dim:
            self._framework.copy(self._rope_keys, kv.k_rope)

    def _arrays_for(self, group: HeadGroup, count: int) -> list[_KeysAndValues]:
        """Those of the previous group, if it had as many heads."""
        heads = group.size
        if heads not in self._arrays:
            self._arrays.clear()
            self._arrays[heads] = [self._allocate(heads) for _ in range(count)]
        return self._arrays[heads]

    def _allocate(self, heads: int) -> _KeysAndValues:
        framework, latents, width = self._framework, self._latents, self._width
        flat = framework.empty(latents, (latents.shape[0], heads * width))
        kv = flat.reshape(*tuple(self._inputs.kv_latent.shape)[:-1], heads, width)
        k, v = framework.split(kv, (width - self._v_dim, self._v_dim), -1)
        return _KeysAndValues(flat, k, v, k[..., self._dim :] if self._rope_dim else None)
