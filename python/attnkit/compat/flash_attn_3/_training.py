"""FlashAttention-3's functions that have gradients."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit import attention, masks
from attnkit.compat.flash_attn._arguments import (
    Indices,
    check_axes,
    check_like,
    heads_first,
    narrow,
    score_options,
    unpack,
)
from attnkit.compat.flash_attn._sequences import Sequences
from attnkit.compat.flash_attn_3._options import Descales, chunk_starts, has_chunks, widened


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`attnkit.attention` under FlashAttention-3's names.

    `num_splits`, `pack_gqa` and `sm_margin` only steer FlashAttention's kernels, and are not read.

    Args:
        q: `[batch, Sq, heads, dim]`. Query `i` has position `p = i + Sk - Sq`. Arrays of fp8 e4m3
            are copied to bf16, which the result then has.
        k: `[batch, Sk, kv_heads, dim]`, where `kv_heads` divides `heads`.
        v: `[batch, Sk, kv_heads, v_dim]`.
        softmax_scale: `dim ** -0.5` by default, and `(dim + v_dim) ** -0.5` with `qv`.
        causal: Hides keys `j > p`, whatever the window's right bound.
        qv: `[batch, Sq, heads, v_dim]`; adds `qv . v` to `q . k`.
        q_descale: `[batch, kv_heads]`; multiplies `q` and `qv`.
        k_descale: The same for `k`.
        v_descale: The same for `v`.
        window_size: Shows keys `p - left <= j <= p + right`. A negative bound is no bound.
        attention_chunk: If positive, shows only keys with `j // chunk == p // chunk`.
        softcap: If positive, replaces a score `s` with `softcap * tanh(s / softcap)`.
        deterministic: Gives gradients the same bits on every run.
        return_attn_probs: Also returns lse, `[batch, heads, Sq]`.

    Returns:
        `out`, shaped `[batch, Sq, heads, v_dim]`, or `(out, lse)`.
    """
    options = score_options(softmax_scale, causal, window_size, softcap, None)
    options.update(deterministic=deterministic, return_lse=return_attn_probs)
    descales = q_descale, k_descale, v_descale
    return attend(Sequences(q, k), v, qv, descales, attention_chunk, options)


def flash_attn_qkvpacked_func(
    qkv: Tensor,
    softmax_scale: float | None = None,
    causal: bool = False,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    deterministic: bool = False,
    num_heads_q: int | None = None,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` with `qkv` of `[batch, seq, 3, heads, dim]`, or of
    `[batch, seq, num_heads_q + 2 * kv_heads, dim]`.
    """
    if num_heads_q is None:
        q, k, v = unpack("qkv", qkv, "batch", "seq", 3)
    elif isinstance(qkv, Tensor) and qkv.ndim == 5:
        check_axes("qkv", qkv, "batch", "seq", 3, num_heads_q, "dim")
        q, k, v = qkv.unbind(2)
    else:
        check_axes("qkv", qkv, "batch", "seq", "num_heads_q + 2 * kv_heads", "dim")
        others = qkv.shape[2] - num_heads_q
        if num_heads_q < 1 or others < 2 or others % 2 != 0:
            raise ValueError(
                f"num_heads_q: expected to leave as many of the {qkv.shape[2]} heads of qkv for k "
                f"as for v, got {num_heads_q}"
            )
        q, k, v = qkv.split([num_heads_q, others // 2, others // 2], 2)
    return flash_attn_func(
        q, k, v, softmax_scale, causal, None, q_descale, k_descale, v_descale, window_size,
        attention_chunk, softcap, deterministic=deterministic, return_attn_probs=return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Indices | None,
    cu_seqlens_k: Indices | None,
    max_seqlen_q: int | Tensor | None,
    max_seqlen_k: int | Tensor | None,
    seqused_q: Indices | None = None,
    seqused_k: Indices | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    qv: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    num_splits: int = 1,
    pack_gqa: bool | None = None,
    deterministic: bool = False,
    sm_margin: int = 0,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_func` on `[tokens, heads, dim]`. Its lse is `[heads, query tokens]`.

    Arrays whose offsets are None are `[batch, seq, heads, dim]` instead. Only the first `seqused_q`
    queries and `seqused_k` keys of each sequence count: the others may hold anything, and their
    outputs and gradients are 0. `max_seqlen_q` and `max_seqlen_k` are checked on the CPU.
    """
    sequences = Sequences(q, k, cu_seqlens_q, cu_seqlens_k, seqused_q, seqused_k)
    sequences.check_longest(max_seqlen_q, max_seqlen_k)
    options = score_options(softmax_scale, causal, window_size, softcap, None)
    options.update(deterministic=deterministic, return_lse=return_attn_probs)
    descales = q_descale, k_descale, v_descale
    return attend(sequences, v, qv, descales, attention_chunk, options)


def attend(
    sequences: Sequences,
    v: Tensor,
    qv: Tensor | None,
    descales: tuple[Tensor | None, Tensor | None, Tensor | None],
    attention_chunk: int,
    options: dict[str, Any],
) -> Any:
    """`options` are those of `attention`. The results have FlashAttention's layout."""
    queries, k = sequences.queries, sequences.keys.array
    check_axes("v", v, *k.shape[:-1], "v_dim")
    q, v_dim = widened(queries.array), v.shape[-1]
    k, v = widened(k, q.dtype), widened(v, q.dtype)
    factors = Descales(queries, k.shape[-2], *descales)
    values: Tensor | None = v
    if qv is not None:
        check_axes("k", k, *k.shape[:-1], q.shape[-1])
        check_like("v", v, k)
        k, values, options["v_dim"] = torch.cat([v, k], -1), None, v_dim
    if has_chunks(attention_chunk):
        starts = chunk_starts(sequences.positions(), attention_chunk)
        narrow(options, masks.ranges(starts, starts + attention_chunk))

    q, k, values = sequences.pack_qkv(factors.of_queries(q, qv, v_dim), k, values)
    results = attention(q, k, values, **sequences.offsets, **options)
    out, *lse = results if options["return_lse"] else (results,)
    out = factors.of_out(sequences.unpack(queries, out))
    return (out, heads_first(sequences.unpack(queries, lse[0]))) if lse else out
