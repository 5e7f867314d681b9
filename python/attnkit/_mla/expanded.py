"""The expanded form: make one group of heads' keys and values, attend to them, and go on."""

from collections.abc import Sequence
from typing import NamedTuple

from attnkit._frameworks import Array, MutableFramework, sum_dtype
from attnkit._mla import budget
from attnkit._mla.operands import HeadGroup, Operands, Results, by_token, zeros


class _KeysAndValues(NamedTuple):
    """Views of one array, which holds each head's key, RoPE key and value side by side."""

    flat: Array  # [tokens, heads * width]
    k: Array
    v: Array


class Expanded:
    """Groups take turns with one array of keys and values, which a single product fills."""

    def __init__(self, framework: MutableFramework, inputs: Operands) -> None:
        self._framework, self._inputs = framework, inputs
        self._latents = by_token(inputs.kv_latent, 1)
        self._rank, self._heads, self._dim = inputs.w_up_k.shape
        self._qk_dim = self._dim + (0 if inputs.q_rope is None else inputs.q_rope.shape[-1])
        self._width = self._qk_dim + inputs.w_up_v.shape[-1]
        self._arrays: dict[int, list[_KeysAndValues]] = {}

    def forward(self, groups: Sequence[HeadGroup], results: Results) -> None:
        weights = self._joined_weights().reshape(self._rank, -1)
        for group in groups:
            self._write_results(group, self._columns(weights, group), results.of(group.heads))

    def backward(
        self,
        groups: Sequence[HeadGroup],
        results: Results | None,
        upstream: Results,
        wanted: Operands,
    ) -> Operands:
        """Without `results`, it makes them again."""
        framework, inputs = self._framework, self._inputs
        trains_weights = wanted.w_up_k or wanted.w_up_v
        joined = self._joined_weights(writable=trains_weights)
        weights = joined.reshape(self._rank, -1)
        gradients = inputs.empty_gradients(framework, wanted._replace(w_up_k=False, w_up_v=False))
        sums = self._accumulators(gradients, len(groups))
        for group in groups:
            columns = self._columns(weights, group)
            self._add_gradients(group, columns, results, upstream, sums, trains_weights)
        for gradient, total in zip(gradients, sums, strict=True):
            if total is not gradient:
                gradient[...] = total
        return gradients._replace(
            w_up_k=joined[..., : self._dim] if wanted.w_up_k else None,
            w_up_v=joined[..., self._qk_dim :] if wanted.w_up_v else None,
        )

    def explain(self, group: HeadGroup) -> str:
        (kv,) = self._arrays_for(group, 1)
        return group.explain((self._queries(group), kv.k, kv.v))

    def _write_results(self, group: HeadGroup, weights: Array, results: Results) -> None:
        (kv,) = self._arrays_for(group, 1)
        self._expand(weights, kv)
        group.attend((self._queries(group), kv.k, kv.v), results)

    def _add_gradients(
        self,
        group: HeadGroup,
        weights: Array,
        results: Results | None,
        upstream: Results,
        sums: Operands,
        trains_weights: bool,
    ) -> None:
        """If it `trains_weights`, their gradient takes their place."""
        framework = self._framework
        kv, d_kv = self._arrays_for(group, 2)
        self._expand(weights, kv)
        self._differentiate(group, kv, results, upstream, d_kv, sums)
        if sums.k_rope is not None:
            sums.k_rope[...] += framework.wide_sum(d_kv.k[..., self._dim :], axis=-2)
        if sums.kv_latent is not None:
            d_latents = by_token(sums.kv_latent, 1)
            framework.matmul(d_kv.flat, weights.T, d_latents, add=group.heads.start > 0)
        if trains_weights:
            framework.matmul(self._latents.T, d_kv.flat, weights)

    def _differentiate(
        self,
        group: HeadGroup,
        kv: _KeysAndValues,
        results: Results | None,
        upstream: Results,
        d_kv: _KeysAndValues,
        gradients: Operands,
    ) -> None:
        heads, has_rope = group.heads, self._qk_dim > self._dim
        q = self._queries(group)
        dq = self._framework.empty(q, q.shape) if has_rope else gradients.q[..., heads, :]
        qkv = q, kv.k, kv.v
        own_results = group.attend_afresh(qkv) if results is None else results.of(heads)
        group.differentiate(qkv, own_results, upstream.of(heads), (dq, d_kv.k, d_kv.v))
        if has_rope:
            gradients.q[..., heads, :] = dq[..., : self._dim]
        if gradients.q_rope is not None:
            gradients.q_rope[..., heads, :] = dq[..., self._dim :]

    def _accumulators(self, gradients: Operands, groups: int) -> Operands:
        """The gradients, with a wider array in place of each that sums many terms."""
        framework, like = self._framework, self._latents
        d_latent, d_k_rope = gradients.kv_latent, gradients.k_rope
        if d_latent is not None and like.itemsize == 2 and groups > budget.MOST_NARROW_TERMS:
            d_latent = framework.empty(like, d_latent.shape, "float32")
        if d_k_rope is not None:
            d_k_rope = zeros(framework, like, d_k_rope.shape, sum_dtype(like))
        return gradients._replace(kv_latent=d_latent, k_rope=d_k_rope)

    def _joined_weights(self, writable: bool = False) -> Array:
        """[rank, heads, width], with zeros where the RoPE keys go."""
        framework, w_up_k = self._framework, self._inputs.w_up_k
        parts = [w_up_k, self._inputs.w_up_v]
        if rope_dim := self._qk_dim - self._dim:
            parts.insert(1, zeros(framework, w_up_k, (self._rank, self._heads, rope_dim)))
        return framework.side_by_side(parts, may_share=not writable)

    def _columns(self, weights: Array, group: HeadGroup) -> Array:
        return weights[:, group.heads.start * self._width : group.heads.stop * self._width]

    def _expand(self, weights: Array, kv: _KeysAndValues) -> None:
        self._framework.matmul(self._latents, weights, kv.flat)
        if self._inputs.k_rope is not None:
            kv.k[..., self._dim :] = self._inputs.k_rope[..., None, :]

    def _queries(self, group: HeadGroup) -> Array:
        q, q_rope = self._inputs.q[..., group.heads, :], self._inputs.q_rope
        if q_rope is None:
            return q
        return self._framework.side_by_side([q, q_rope[..., group.heads, :]], may_share=True)

    def _arrays_for(self, group: HeadGroup, count: int) -> list[_KeysAndValues]:
        """Those of the previous group, if it had as many heads."""
        if group.size not in self._arrays:
            self._arrays.clear()
            self._arrays[group.size] = [self._allocate(group.size) for _ in range(count)]
        return self._arrays[group.size]

    def _allocate(self, heads: int) -> _KeysAndValues:
        flat = self._framework.empty(self._latents, (self._latents.shape[0], heads * self._width))
        kv = flat.reshape(*self._inputs.kv_latent.shape[:-1], heads, self._width)
        return _KeysAndValues(flat, kv[..., : self._qk_dim], kv[..., self._qk_dim :])
