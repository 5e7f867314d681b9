"""FlashAttention-3's decoding step."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit import attention_with_cache
from attnkit.compat.flash_attn._arguments import (
    Indices,
    check_axes,
    check_like,
    check_longest,
    fixes_splits,
    heads_first,
    is_readable,
    narrow,
    score_options,
)
from attnkit.compat.flash_attn._kvcache import Caches, check_range
from attnkit.compat.flash_attn._rotary import checked_tables
from attnkit.compat.flash_attn._sequences import Tokens
from attnkit.compat.flash_attn_3 import _step
from attnkit.compat.flash_attn_3._latent import attend_to_joined_caches
from attnkit.compat.flash_attn_3._options import Descales, has_chunks, widened, with_no_splits


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    qv: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Indices | None = None,
    cache_batch_idx: Indices | None = None,
    cache_leftpad: Indices | None = None,
    page_table: Indices | None = None,
    cu_seqlens_q: Indices | None = None,
    cu_seqlens_k_new: Indices | None = None,
    max_seqlen_q: int | None = None,
    rotary_seqlens: Indices | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    scheduler_metadata: Tensor | None = None,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v` to the caches in place, then attends to them. It has no gradients.

    The arguments not listed are those of `flash_attn_func`, or of FlashAttention-2's step. Caches
    of fp8 are read in place.

    Args:
        qv: The caches are read in place only if they are neighbouring columns of one tensor,
            `v_cache` first. Otherwise the call copies them, and warns.
        cache_batch_idx: `[batch]`, each sequence's row of the caches, or of `page_table`.
        page_table: `[batch, max_pages]`, each sequence's page ids.
        cu_seqlens_q: `[batch + 1]` offsets, for `q` of `[tokens, heads, dim]`.
        cu_seqlens_k_new: The same for `k` and `v`. Unless it is the very tensor that
            `cu_seqlens_q` is, the append takes a call of its own.
        max_seqlen_q: An upper bound, which is checked on the CPU.
        rotary_seqlens: `[batch]`, the first rotary positions in place of `cache_seqlens`.
        attention_chunk: Chunks count from the end of `cache_leftpad`. As under a window, each
            query has a rotary position of its own.
        scheduler_metadata: Not read: the kernels make their schedules.

    Returns:
        `out`, shaped like `q` with the `dim` of the values; or with `return_softmax_lse`, `out`,
        lse of `[batch, heads, Sq]` or `[heads, tokens]`, and two empty tensors.
    """
    queries = Tokens("q", widened(q), "cu_seqlens_q", cu_seqlens_q)
    q = queries.array
    if queries.offsets is not None and max_seqlen_q is not None:
        check_longest("max_seqlen_q", max_seqlen_q, queries.offsets)
    table, rows = None, cache_batch_idx
    if page_table is not None:
        table, rows = _step.chosen_pages(page_table, rows, queries), None
    caches = Caches(q, queries.batch, k_cache, v_cache, table, rows)
    factors = Descales(queries, k_cache.shape[2], q_descale, k_descale, v_descale)
    options = score_options(softmax_scale, causal, window_size, softcap, None)
    options.update(cu_seqlens_q=queries.offsets, block_table=caches.table)
    options.update(batch_invariant=fixes_splits(num_splits))
    chunk = attention_chunk if has_chunks(attention_chunk) else None

    new, k, v = None, widened(k, q.dtype), widened(v, q.dtype)
    if k is not None:
        new = Tokens("k", k, "cu_seqlens_k_new", cu_seqlens_k_new, queries.batch)
    elif cu_seqlens_k_new is not None:
        raise ValueError("k: expected new keys to go with cu_seqlens_k_new, got None")
    lengths = _lengths(caches, cache_seqlens, new)

    if rotary_cos is not None or rotary_sin is not None:
        cos, sin, new = checked_tables(widened(rotary_cos), widened(rotary_sin), q, new)
        advance = bool(causal) or options["mask"] is not None or chunk is not None
        q, k, lengths = _step.turn(
            queries, new, (cos, sin), lengths, rotary_seqlens, rotary_interleaved, advance
        )
    q = factors.of_queries(q, qv, v_cache.shape[3])

    padding = None
    if cache_leftpad is not None:
        padding, lengths = caches.padding(cache_leftpad, lengths)
    if padding is not None or chunk is not None:
        ends = lengths if new is None else lengths + new.counts()
        narrow(options, _step.visible_keys(queries, ends, padding, chunk))

    pairs_up = cu_seqlens_k_new is cu_seqlens_q and (
        cu_seqlens_q is None or k is None or k.shape[0] == q.shape[0]
    )
    if qv is not None or not pairs_up:
        _check_apart(queries.array, qv, caches, k, v)
        if new is not None and k is not None:
            lengths, k, v = _step.append(caches, lengths, new, k, v), None, None
    if qv is None:
        options.update(k=k, v=v, return_lse=return_softmax_lse)
        results = attention_with_cache(q, caches.k, caches.v, lengths, **options)
    else:
        results = attend_to_joined_caches(q, caches.k, caches.v, lengths, options)
    out = factors.of_out(results if isinstance(results, Tensor) else results[0])
    return with_no_splits(out, heads_first(results[1])) if return_softmax_lse else out


def _lengths(caches: Caches, given: int | Indices | None, new: Tokens | None) -> Tensor:
    if new is None or new.offsets is None:
        return caches.lengths(given, None if new is None else new.counts())
    lengths = caches.lengths(given, 0)
    if is_readable(lengths):
        reason = "the caches' capacity, once the new tokens are added"
        check_range("cache_seqlens", lengths + new.counts(), caches.capacity, reason)
    return lengths


def _check_apart(q: Tensor, qv: Tensor | None, caches: Caches, k: Any, v: Any) -> None:
    """What `attention_with_cache` would not see, or would see only after the append."""
    check_axes("q", q, *q.shape[:-1], caches.k.shape[3])
    check_axes("v_cache", caches.v, *caches.k.shape[:3], "v_dim")
    check_like("v_cache", caches.v, caches.k)
    if k is not None:
        check_like("k", k, q)
    elif v is not None:
        raise ValueError("k: expected new tokens to go with v, got None")
    for name, array in (("q", q), ("qv", qv), ("k_cache", caches.k), ("v_cache", caches.v)):
        if array is not None and array.requires_grad and torch.is_grad_enabled():
            raise NotImplementedError(
                f"{name}: requires a gradient, but flash_attn_with_kvcache has none; call it "
                "under torch.no_grad()"
            )


def get_scheduler_metadata(
    batch_size: int,
    max_seqlen_q: int,
    max_seqlen_k: int,
    num_heads_q: int,
    num_heads_kv: int,
    headdim: int,
    cache_seqlens: Tensor,
    qkv_dtype: torch.dtype = torch.bfloat16,
    headdim_v: int | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    page_size: int | None = None,
    max_seqlen_k_new: int = 0,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    attention_chunk: int = 0,
    has_softcap: bool = False,
    num_splits: int = 0,
    pack_gqa: bool | None = None,
    sm_margin: int = 0,
) -> Tensor:
    """An empty int32 tensor beside `cache_seqlens`, as each call makes its own schedule."""
    check_axes("cache_seqlens", cache_seqlens, batch_size)
    return cache_seqlens.new_empty(0, dtype=torch.int32)
