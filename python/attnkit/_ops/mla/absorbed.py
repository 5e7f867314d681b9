"""The absorbed form: take the queries into the latent space, attend there, and project back."""

from collections.abc import Sequence

from attnkit._frameworks import Array, MutableFramework, sum_dtype
from attnkit._ops.mla.operands import HeadGroup, Operands, Results, by_token, zeros


def _by_head(rows: Array) -> Array:
    """[..., heads, dim] as a [tokens, dim] matrix for each head."""
    return by_token(rows, 2).swapaxes(0, 1)


class Absorbed:
    """All heads share one KV head, whose values are the first columns of its keys' own memory."""

    def __init__(
        self, framework: MutableFramework, inputs: Operands, groups: Sequence[HeadGroup]
    ) -> None:
        self._framework, self._inputs, self._groups = framework, inputs, groups
        keys = inputs.kv_latent
        if inputs.k_rope is not None:
            keys = framework.side_by_side([keys, inputs.k_rope], may_share=True)
        self._rank = inputs.kv_latent.shape[-1]
        self._keys = keys[..., None, :]
        self._values = self._keys[..., : self._rank]
        # Each is [heads, rank, dim].
        self._w_up_k, self._w_up_v = inputs.w_up_k.swapaxes(0, 1), inputs.w_up_v.swapaxes(0, 1)

    def forward(self, results: Results) -> None:
        for group in self._groups:
            self._write_results(group, results.of(group.heads))

    def backward(self, results: Results | None, upstream: Results, wanted: Operands) -> Operands:
        """`results` are of no use: the gradient of w_up_v needs the mixed latents again."""
        gradients = self._inputs.empty_gradients(self._framework, wanted)
        d_keys = zeros(self._framework, self._keys, self._keys.shape, sum_dtype(self._keys))
        for group in self._groups:
            self._add_gradients(group, upstream.of(group.heads), gradients, d_keys)
        if gradients.kv_latent is not None:
            gradients.kv_latent[...] = d_keys[..., 0, : self._rank]
        if gradients.k_rope is not None:
            gradients.k_rope[...] = d_keys[..., 0, self._rank :]
        return gradients

    def explain(self) -> str:
        group = self._groups[0]
        return group.explain((self._rows(group, self._keys.shape[-1]), self._keys, self._values))

    def _write_results(self, group: HeadGroup, results: Results) -> None:
        mixed = self._rows(group, self._rank)
        group.attend(self._absorb(group), Results(mixed, results.lse))
        self._framework.matmul(_by_head(mixed), self._w_up_v[group.heads], _by_head(results.out))

    def _add_gradients(
        self, group: HeadGroup, upstream: Results, gradients: Operands, d_keys: Array
    ) -> None:
        framework, heads, rank = self._framework, group.heads, self._rank
        matmul, d_out = framework.matmul, _by_head(upstream.out)
        qkv = self._absorb(group)
        results = group.attend_afresh(qkv)
        if gradients.w_up_v is not None:
            matmul(_by_head(results.out).mT, d_out, gradients.w_up_v.swapaxes(0, 1)[heads])
        d_mixed = self._rows(group, rank)
        matmul(d_out, self._w_up_v[heads].mT, _by_head(d_mixed))

        dq, dk = (framework.empty(array, array.shape) for array in qkv[:2])
        # Given the first columns of dk for dv, the kernels write the sum.
        group.differentiate(qkv, results, Results(d_mixed, upstream.lse), (dq, dk, dk[..., :rank]))
        d_keys += dk
        d_absorbed = _by_head(dq[..., :rank])
        matmul(d_absorbed, self._w_up_k[heads], _by_head(gradients.q[..., heads, :]))
        if gradients.w_up_k is not None:
            q = _by_head(self._inputs.q[..., heads, :])
            matmul(d_absorbed.mT, q, gradients.w_up_k.swapaxes(0, 1)[heads])
        if gradients.q_rope is not None:
            gradients.q_rope[..., heads, :] = dq[..., rank:]

    def _absorb(self, group: HeadGroup) -> tuple[Array, Array, Array]:
        inputs, heads = self._inputs, group.heads
        absorbed = self._rows(group, self._keys.shape[-1])
        q, weights = _by_head(inputs.q[..., heads, :]), self._w_up_k[heads].mT
        self._framework.matmul(q, weights, _by_head(absorbed[..., : self._rank]))
        if inputs.q_rope is not None:
            absorbed[..., self._rank :] = inputs.q_rope[..., heads, :]
        return absorbed, self._keys, self._values

    def _rows(self, group: HeadGroup, width: int) -> Array:
        q = self._inputs.q
        return self._framework.empty(q, (*q.shape[:-2], group.size, width))
