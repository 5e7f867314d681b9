"""The expanded form: make a group of heads' keys and values, attend to them, and let them go."""

from collections.abc import Sequence

from attnkit._frameworks import Array, Framework
from attnkit._mla import budget
from attnkit._mla.operands import HeadGroup, Operands, Results, by_token, sum_dtype, zeros


class Expanded:
    """Each head's key, RoPE key and value lie side by side, so one product makes a whole group."""

    def __init__(self, framework: Framework, inputs: Operands) -> None:
        self._framework, self._inputs = framework, inputs
        self._latents = by_token(inputs.kv_latent, 1)
        self._rank, _, self._dim = inputs.w_up_k.shape
        self._qk_dim = self._dim + (0 if inputs.q_rope is None else inputs.q_rope.shape[-1])
        self._width = self._qk_dim + inputs.w_up_v.shape[-1]

    def forward(self, groups: Sequence[HeadGroup], results: Results) -> None:
        for group in groups:
            group.attend(self._expand(group, self._weights(group)), results.of(group.heads))

    def backward(
        self,
        groups: Sequence[HeadGroup],
        results: Results | None,
        upstream: Results,
        gradients: Operands,
    ) -> None:
        """Without `results`, it makes them again."""
        framework, sums = self._framework, gradients
        narrow = self._latents.itemsize == 2
        if narrow and len(groups) > budget.MOST_NARROW_TERMS and sums.kv_latent is not None:
            wide = framework.empty(self._latents, sums.kv_latent.shape, "float32")
            sums = sums._replace(kv_latent=wide)
        if sums.k_rope is not None:
            wide = zeros(framework, self._latents, sums.k_rope.shape, sum_dtype(self._latents))
            sums = sums._replace(k_rope=wide)
        for group in groups:
            self._add_gradients(group, results, upstream, sums)
        for gradient, total in zip(gradients, sums, strict=True):
            if total is not gradient:
                gradient[...] = total

    def explain(self, group: HeadGroup) -> str:
        return group.explain((self._queries(group), *self._split(self._empty_kv(group))))

    def _add_gradients(
        self, group: HeadGroup, results: Results | None, upstream: Results, sums: Operands
    ) -> None:
        framework, heads, dim = self._framework, group.heads, self._dim
        weights = self._weights(group)
        d_kv = self._through_attention(group, weights, results, upstream, sums)
        if sums.k_rope is not None:
            sums.k_rope[...] += framework.wide_sum(d_kv[..., dim : self._qk_dim], axis=-2)
        d_kv = d_kv.reshape(len(self._latents), weights.shape[1])
        if sums.kv_latent is not None:
            framework.matmul(d_kv, weights.T, by_token(sums.kv_latent, 1), add=heads.start > 0)
        if sums.w_up_k is None and sums.w_up_v is None:
            return
        d_weights = framework.empty(weights, weights.shape)
        framework.matmul(self._latents.T, d_kv, d_weights)
        d_weights = d_weights.reshape(self._rank, group.count, self._width)
        if sums.w_up_k is not None:
            sums.w_up_k[:, heads] = d_weights[..., :dim]
        if sums.w_up_v is not None:
            sums.w_up_v[:, heads] = d_weights[..., self._qk_dim :]

    def _through_attention(
        self,
        group: HeadGroup,
        weights: Array,
        results: Results | None,
        upstream: Results,
        gradients: Operands,
    ) -> Array:
        """Writes the queries' gradients and returns those of the keys and values."""
        heads, has_rope = group.heads, self._qk_dim > self._dim
        qkv = self._expand(group, weights)
        dq = self._framework.empty(qkv[0], qkv[0].shape) if has_rope else gradients.q[..., heads, :]
        d_kv = self._empty_kv(group)
        own_results = group.attend_afresh(qkv) if results is None else results.of(heads)
        group.differentiate(qkv, own_results, upstream.of(heads), (dq, *self._split(d_kv)))
        if has_rope:
            gradients.q[..., heads, :] = dq[..., : self._dim]
        if gradients.q_rope is not None:
            gradients.q_rope[..., heads, :] = dq[..., self._dim :]
        return d_kv

    def _weights(self, group: HeadGroup) -> Array:
        """[rank, heads * width], with zeros where the RoPE keys go."""
        parts = [self._inputs.w_up_k[:, group.heads], self._inputs.w_up_v[:, group.heads]]
        if rope_dim := self._qk_dim - self._dim:
            parts.insert(1, zeros(self._framework, parts[0], (self._rank, group.count, rope_dim)))
        return self._framework.side_by_side(parts).reshape(self._rank, group.count * self._width)

    def _expand(self, group: HeadGroup, weights: Array) -> tuple[Array, Array, Array]:
        kv = self._empty_kv(group)
        flat = kv.reshape(len(self._latents), weights.shape[1])
        self._framework.matmul(self._latents, weights, flat)
        if self._inputs.k_rope is not None:
            kv[..., self._dim : self._qk_dim] = self._inputs.k_rope[..., None, :]
        return self._queries(group), *self._split(kv)

    def _queries(self, group: HeadGroup) -> Array:
        q, q_rope = self._inputs.q[..., group.heads, :], self._inputs.q_rope
        if q_rope is None:
            return q
        return self._framework.side_by_side([q, q_rope[..., group.heads, :]])

    def _empty_kv(self, group: HeadGroup) -> Array:
        latent = self._inputs.kv_latent
        return self._framework.empty(latent, (*latent.shape[:-1], group.count, self._width))

    def _split(self, kv: Array) -> tuple[Array, Array]:
        return kv[..., : self._qk_dim], kv[..., self._qk_dim :]
