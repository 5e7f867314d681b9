"""FlashAttention's functions on `[batch, seq, heads, dim]`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attnkit import attention
from attnkit.compat.flash_attn._arguments import check_probs, score_options, unpack, with_probs


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`attnkit.attention` under FlashAttention's names.

    Args:
        q: `[batch, Sq, heads, dim]`. Query `i` has position `p = i + Sk - Sq`.
        k: `[batch, Sk, kv_heads, dim]`, where `kv_heads` divides `heads`.
        v: `[batch, Sk, kv_heads, v_dim]`.
        dropout_p: The chance, in [0, 1), that a probability is dropped.
        softmax_scale: `dim ** -0.5` by default.
        causal: Hides keys `j > p`, whatever the window's right bound.
        window_size: Shows keys `p - left <= j <= p + right`. A negative bound is no bound.
        softcap: If positive, replaces a score `s` with `softcap * tanh(s / softcap)`.
        alibi_slopes: `[heads]` or `[batch, heads]`; subtracts `slope * |p - j|`.
        deterministic: Gives gradients the same bits on every run.
        return_attn_probs: Also returns lse, `[batch, heads, Sq]`, and an empty tensor in place of
            the probabilities. It is refused with dropout.

    Returns:
        `out`, shaped `[batch, Sq, heads, v_dim]`, or `(out, lse, empty)`.
    """
    check_probs(return_attn_probs, dropout_p)
    results = attention(
        q,
        k,
        v,
        dropout_p=dropout_p,
        deterministic=deterministic,
        return_lse=return_attn_probs,
        **score_options(softmax_scale, causal, window_size, softcap, alibi_slopes),
    )
    return with_probs(*results) if return_attn_probs else results


def flash_attn_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `kv` of `[batch, Sk, 2, kv_heads, dim]`."""
    k, v = unpack("kv", kv, "batch", "seq", 2)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `qkv` of `[batch, seq, 3, heads, dim]`."""
    q, k, v = unpack("qkv", qkv, "batch", "seq", 3)
    return flash_attn_func(
        q, k, v, dropout_p, softmax_scale, causal, window_size, softcap, alibi_slopes,
        deterministic, return_attn_probs,
    )  # fmt: skip
