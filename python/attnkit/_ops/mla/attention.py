"""Attention straight from latents and up-projections, and its gradients."""

from typing import Any

from attnkit._frameworks import Array, Framework
from attnkit._ops.entry_point import entry_point
from attnkit._ops.mla.call import MlaAttention
from attnkit._ops.mla.operands import Operands
from attnkit.masks import Mask


def _variant(framework: Framework) -> type[MlaAttention]:
    if framework.is_mutable:
        return MlaAttention
    from attnkit._ops.mla.jax_forms import JaxMlaAttention

    return JaxMlaAttention


@entry_point(MlaAttention, variant=_variant)
def mla_attention(
    q: Array,
    kv_latent: Array,
    w_up_k: Array,
    w_up_v: Array,
    *,
    q_rope: Array | None = None,
    k_rope: Array | None = None,
    causal: bool | None = None,
    mask: Mask | Array | None = None,
    scale: float | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Array:
    """Attention whose keys are `kv_latent @ w_up_k` and whose values are `kv_latent @ w_up_v`.

    It is differentiable in all six arrays, and saves only them, `out` and `lse`. It expands at most
    a group of heads at a time; `explain_mla` says which form its cost model picks.

    Args:
        q: `[batch, Sq, heads, dim]` with any strides; `[tokens, heads, dim]` when packed.
        kv_latent: `[batch, Sk, rank]`; `[tokens, rank]` when packed.
        w_up_k: `[rank, heads, dim]`.
        w_up_v: `[rank, heads, v_dim]`.
        q_rope: `[batch, Sq, heads, rope_dim]`, already rotated. `q_rope . k_rope` joins the score.
        k_rope: `[batch, Sk, rope_dim]`, already rotated and shared by all heads.
        causal: Hides keys after the query's own position. True by default, but it must be given
            with `masks.prefix_lm`.
        mask: As in `attention`.
        scale: Any finite number; `(dim + rope_dim) ** -0.5` by default.
        cu_seqlens_q: As in `attention`.
        cu_seqlens_k: As in `attention`.
        deterministic: Gives gradients the same bits on every run.
        return_lse: Also returns each row's log-sum-exp, which is differentiable.

    Returns:
        `out`, shaped `[batch, Sq, heads, v_dim]`, or `(out, lse)`.
    """


def mla_attention_backward(
    d_out: Array,
    q: Array,
    kv_latent: Array,
    w_up_k: Array,
    w_up_v: Array,
    out: Array,
    lse: Array,
    *,
    d_lse: Array | None = None,
    **options: Any,
) -> tuple[Array, ...]:
    """The gradients of `mla_attention` under the same `options`, for callers without autograd.

    Returns:
        The gradients of `q`, `kv_latent`, `w_up_k` and `w_up_v`, then those of `q_rope` and
        `k_rope` if they are given.
    """
    operation, inputs = MlaAttention.describe(q, kv_latent, w_up_k, w_up_v, **options)
    results, upstream = {"out": out, "lse": lse}, {"out": d_out, "lse": d_lse}
    gradients = operation.gradients(inputs, results, upstream, Operands._fields)
    return tuple(gradient for gradient in gradients if gradient is not None)
