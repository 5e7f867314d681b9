"""FlashAttention's functions on sequences packed into `[tokens, heads, dim]`."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor

from attnkit import attention
from attnkit.compat.flash_attn._arguments import (
    Indices,
    check_axes,
    check_longest,
    check_probs,
    indices,
    score_options,
    unpack,
    with_probs,
)
from attnkit.compat.flash_attn._paged import attend_to_pages


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Indices,
    cu_seqlens_k: Indices,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Indices | None = None,
) -> Any:
    """`flash_attn_func` on packed sequences. Its lse is `[heads, query tokens]`.

    `max_seqlen_q` and `max_seqlen_k` promise that no sequence is longer, which is checked on the
    CPU. With `block_table`, `[sequences, max_pages]`, `k` and `v` are `[pages, page_size, kv_heads,
    dim]` and `cu_seqlens_k` gives only the lengths; such a call has no dropout, and its backward
    raises.
    """
    check_probs(return_attn_probs, dropout_p)
    check_axes("q", q, "tokens", "heads", "dim")
    of_q = indices("cu_seqlens_q", cu_seqlens_q, q, "sequences + 1")
    of_k = indices("cu_seqlens_k", cu_seqlens_k, q, of_q.shape[0])
    check_longest("max_seqlen_q", max_seqlen_q, of_q)
    check_longest("max_seqlen_k", max_seqlen_k, of_k)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    options.update(cu_seqlens_q=of_q, return_lse=return_attn_probs)
    if block_table is None:
        results = attention(
            q, k, v, cu_seqlens_k=of_k, dropout_p=dropout_p, deterministic=deterministic, **options
        )
    else:
        lengths = of_k.diff()
        results = attend_to_pages(q, k, v, lengths, dropout_p, block_table=block_table, **options)
    return with_probs(*results) if return_attn_probs else results


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_q: Indices,
    cu_seqlens_k: Indices,
    max_seqlen_q: int | Tensor,
    max_seqlen_k: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `kv` of `[key tokens, 2, kv_heads, dim]`."""
    k, v = unpack("kv", kv, "tokens", 2)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens_q, cu_seqlens_k, max_seqlen_q, max_seqlen_k, dropout_p, softmax_scale,
        causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor,
    cu_seqlens: Indices,
    max_seqlen: int | Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
) -> Any:
    """`flash_attn_varlen_func` with `qkv` of `[tokens, 3, heads, dim]`."""
    q, k, v = unpack("qkv", qkv, "tokens", 3)
    return flash_attn_varlen_func(
        q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, dropout_p, softmax_scale,
        causal, window_size, softcap, alibi_slopes, deterministic, return_attn_probs,
    )  # fmt: skip
