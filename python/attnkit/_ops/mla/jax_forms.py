"""The absorbed and expanded forms of latent attention on arrays that cannot be written in place."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from attnkit._frameworks import Array, Arrays, sum_dtype
from attnkit._jax.native_call import value_of
from attnkit._ops.mla.call import MlaAttention
from attnkit._ops.mla.cost import ABSORBED, Choice
from attnkit._ops.mla.operands import HeadGroup, Operands, Results

# None for the arrays that all heads share.
_OPERAND_HEAD_AXES = Operands(q=-2, kv_latent=None, w_up_k=-2, w_up_v=-2, q_rope=-2, k_rope=None)
_RESULT_HEAD_AXES = Results(out=-2, lse=-1)

_einsum = partial(jnp.einsum, precision=lax.Precision.HIGHEST)


def _qkv(form: str, of: Operands) -> tuple[Array, Array, Array]:
    if form == ABSORBED:
        q, k = _einsum("...hd,rhd->...hr", of.q, of.w_up_k), of.kv_latent[..., None, :]
        v = None
    else:
        q = of.q
        k, v = (_einsum("...r,rhd->...hd", of.kv_latent, w) for w in (of.w_up_k, of.w_up_v))
    if of.q_rope is None:
        return q, k, v
    k_rope = jnp.broadcast_to(of.k_rope[..., None, :], (*k.shape[:-1], of.k_rope.shape[-1]))
    return jnp.concatenate([q, of.q_rope], -1), jnp.concatenate([k, k_rope], -1), v


def _out(form: str, attended: Array, of: Operands) -> Array:
    return _einsum("...hr,rhd->...hd", attended, of.w_up_v) if form == ABSORBED else attended


def _attend(group: HeadGroup, qkv: Sequence[Array]) -> Results:
    return Results(*map(value_of, group.attend_afresh(qkv)))


def _take(first: Array, count: int, array: Array, axis: int | None) -> Array:
    if array is None or axis is None:
        return array
    return lax.dynamic_slice_in_dim(array, first, count, array.ndim + axis)


def _put(first: Array, whole: Array, part: Array, axis: int | None) -> Array:
    """Shared arrays sum their parts."""
    if whole is None:
        return None
    if axis is None:
        return whole + part
    return lax.dynamic_update_slice_in_dim(whole, part, first, whole.ndim + axis)


class JaxMlaAttention(MlaAttention):
    """XLA's loop keeps one group's arrays alive at a time. It needs groups of one size."""

    def forward_in_groups(self, choice: Choice, inputs: Arrays) -> Arrays:
        def results_of(group: HeadGroup, operands: Operands, _: Any) -> Results:
            attended, lse = _attend(group, _qkv(choice.form, operands))
            return Results(_out(choice.form, attended, operands), lse)

        outlines = Results(**self.empty_results(inputs))
        empty = [x and jnp.zeros_like(inputs["q"], x.dtype, x.shape) for x in outlines]
        return Results(*self._loop(choice, inputs, results_of, empty, _RESULT_HEAD_AXES))._asdict()

    def backward_in_groups(
        self,
        choice: Choice,
        inputs: Arrays,
        results: Results | None,
        upstream: Results,
        wanted: Operands,
    ) -> Operands:
        def gradients_of(group: HeadGroup, operands: Operands, take: Any) -> Any:
            qkv, before_attention = jax.vjp(partial(_qkv, choice.form), operands)
            if results is None or choice.form == ABSORBED:
                own = _attend(group, qkv)
            else:
                own = Results(*map(take, results, _RESULT_HEAD_AXES))
            d_out, d_lse = map(take, upstream, _RESULT_HEAD_AXES)
            _, after_attention = jax.vjp(partial(_out, choice.form), own.out, operands)
            d_attended, direct = after_attention(d_out)
            d_qkv = [None if x is None else self.framework.empty_like(x) for x in qkv]
            group.differentiate(qkv, own, Results(d_attended, d_lse), d_qkv)
            return jax.tree.map(jnp.add, direct, *before_attention(tuple(map(value_of, d_qkv))))

        operands = Operands.among(inputs)
        sums = [
            jnp.zeros_like(array, sum_dtype(array) if axis is None else None) if need else None
            for array, need, axis in zip(operands, wanted, _OPERAND_HEAD_AXES, strict=True)
        ]
        sums = self._loop(choice, inputs, gradients_of, sums, _OPERAND_HEAD_AXES)
        return Operands(*(x if x is None else x.astype(operands.q.dtype) for x in sums))

    def explain_group(self, choice: Choice, inputs: Arrays) -> str:
        group, operands, _ = self._slice(0, choice, inputs)
        return group.explain(_qkv(choice.form, operands))

    def expect_backward(self) -> None:
        """Its loops carry a plain lse, whose terms the backward makes again if it needs them."""
        self.requested = tuple(self.RESULTS)

    def _group_size(self, choice: Choice) -> int:
        heads = self.sizes.heads
        most = -(-heads // choice.groups)
        return max(size for size in range(1, most + 1) if heads % size == 0)

    def _slice(
        self, first: Array, choice: Choice, inputs: Arrays
    ) -> tuple[HeadGroup, Operands, Any]:
        size = self._group_size(choice)
        take = partial(_take, first, size)
        mask = None if self.mask is None else self.mask.map_heads(take)
        operands = Operands(*map(take, Operands.among(inputs), _OPERAND_HEAD_AXES))
        group = self.plain_attention(slice(size), mask, inputs)
        if choice.form == ABSORBED:
            group.call.settings["v_dim"] = self.sizes.rank
        return group, operands, take

    def _loop(
        self,
        choice: Choice,
        inputs: Arrays,
        parts_of: Callable[[HeadGroup, Operands, Any], Sequence[Array]],
        wholes: list[Array],
        axes: Sequence[int | None],
    ) -> list[Array]:
        if self.sizes.heads == 0:
            return wholes
        size = self._group_size(choice)

        def add_group(at: Array, wholes: list[Array]) -> list[Array]:
            parts = parts_of(*self._slice(at * size, choice, inputs))
            return list(map(partial(_put, at * size), wholes, parts, axes))

        filled: list[Array] = lax.fori_loop(0, self.sizes.heads // size, add_group, wholes)
        return filled
