"""Attention straight from latents and up-projections, and its gradients."""

import os
from typing import Any

from attnkit._frameworks import Array, framework_of
from attnkit._mla.call import OPERANDS, MlaCall
from attnkit.masks import Mask
from attnkit.masks._mask import as_mask


def mla_attention(
    q: Array,
    kv_latent: Array,
    w_up_k: Array,
    w_up_v: Array,
    *,
    q_rope: Array | None = None,
    k_rope: Array | None = None,
    causal: bool = True,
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
        causal: Hides keys after the query's own position.
        mask: As in `attention`.
        scale: Any finite number; `(dim + rope_dim) ** -0.5` by default.
        cu_seqlens_q: As in `attention`.
        cu_seqlens_k: As in `attention`.
        deterministic: Gives gradients the same bits on every run.
        return_lse: Also returns each row's log-sum-exp, which is differentiable.

    Returns:
        `out`, shaped `[batch, Sq, heads, v_dim]`, or `(out, lse)`.
    """
    call, inputs = _describe(
        q, kv_latent, w_up_k, w_up_v, q_rope, k_rope, causal, mask, scale, cu_seqlens_q,
        cu_seqlens_k, deterministic,
    )  # fmt: skip
    results = call.framework.run(call, inputs, return_lse)
    return results if return_lse else results[0]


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
    framework = framework_of("q", q)
    adopt = framework.adopt
    results = adopt("out", out), adopt("lse", lse)
    upstream = adopt("d_out", d_out), None if d_lse is None else adopt("d_lse", d_lse)
    call, inputs = _describe(q, kv_latent, w_up_k, w_up_v, **options, out=results[0])
    wanted = [at < OPERANDS and array is not None for at, array in enumerate(inputs)]
    gradients = framework.run_backward(call, inputs, results, upstream, wanted)
    return tuple(gradient for gradient in gradients if gradient is not None)


def explain_mla(q: Array, kv_latent: Array, w_up_k: Array, w_up_v: Array, **options: Any) -> str:
    """As `explain`, for `mla_attention` with the same arguments.

    The first line is about the forward's attention kernel. The next two give the form of each pass
    and the cost model's estimate for every form that it weighed.
    """
    options.pop("return_lse", None)
    call, inputs = _describe(q, kv_latent, w_up_k, w_up_v, **options)
    return call.framework.explain(call, inputs)


def _describe(
    q: Array,
    kv_latent: Array,
    w_up_k: Array,
    w_up_v: Array,
    q_rope: Array | None = None,
    k_rope: Array | None = None,
    causal: bool = True,
    mask: Mask | Array | None = None,
    scale: float | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    deterministic: bool = False,
    *,
    out: Array = None,
) -> tuple[MlaCall, tuple[Array, ...]]:
    framework = framework_of("q", q)
    adopt, place = framework.adopt, framework.place
    q = adopt("q", q)
    operands = (
        q,
        adopt("kv_latent", kv_latent),
        adopt("w_up_k", w_up_k),
        adopt("w_up_v", w_up_v),
        None if q_rope is None else adopt("q_rope", q_rope),
        None if k_rope is None else adopt("k_rope", k_rope),
    )
    inputs = (
        *framework.autocast(operands, out),
        None if cu_seqlens_q is None else place("cu_seqlens_q", cu_seqlens_q, q),
        None if cu_seqlens_k is None else place("cu_seqlens_k", cu_seqlens_k, q),
    )
    deterministic = bool(deterministic) or framework.wants_determinism()
    settings = bool(causal), scale, deterministic, os.environ.get("ATTNKIT_MLA_FORM", ""), False
    return MlaCall(framework, settings, as_mask(mask)), inputs
