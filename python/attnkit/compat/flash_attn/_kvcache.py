"""FlashAttention's decoding step. Every option becomes an index or a mask, so no cache moves."""

import numbers
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit import attention_with_cache, masks
from attnkit._ops.rotary import rotary_step
from attnkit.compat.flash_attn import _rotary
from attnkit.compat.flash_attn._arguments import (
    Indices,
    check_axes,
    heads_first,
    indices,
    is_readable,
    score_options,
)


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Indices | None = None,
    cache_batch_idx: Indices | None = None,
    cache_leftpad: Indices | None = None,
    block_table: Indices | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
) -> Any:
    """Appends `k` and `v` to the caches in place, then attends to them. It has no gradients.

    A bad index value, such as a row or page that two sequences append to, raises on the CPU; on a
    GPU that sequence's output is NaN. Either way its cache is left alone. The arguments not listed
    are those of `flash_attn_func`.

    Args:
        q: `[batch, Sq, heads, dim]`.
        k_cache: `[rows, capacity, kv_heads, dim]`, or `[pages, page_size, kv_heads, dim]` with
            `block_table`.
        v_cache: The same for values.
        k: `[batch, new, kv_heads, dim]`, to be written from slot `cache_seqlens` on.
        v: The values that go with `k`.
        rotary_cos: `[positions, rotary_dim / 2]`; needs `k`. New key `n` is turned for position
            `cache_seqlens + n`. So are the queries under `causal` or a window; otherwise all of
            them take position `cache_seqlens`.
        rotary_sin: The sines that go with `rotary_cos`.
        cache_seqlens: `[batch]` or one number: the slots in use, padding included. None means
            all of them, and excludes `k`.
        cache_batch_idx: `[batch]`, each sequence's row of the caches; the first rows by default.
        cache_leftpad: `[batch]`, how many of each sequence's first slots are hidden.
        block_table: `[batch, max_pages]`, each sequence's page ids. It excludes `cache_batch_idx`.
        rotary_interleaved: Pairs neighbouring columns, and not the halves of `rotary_dim`.
        num_splits: 0 cuts the keys to suit the whole batch. A positive number fixes the cuts, so
            that a sequence's bits do not depend on the batch; the kernel chooses how many.
        return_softmax_lse: Also returns lse, `[batch, heads, Sq]`.

    Returns:
        `out`, shaped like `q` with the `dim` of the values, or `(out, lse)`.
    """
    check_axes("q", q, "batch", "seq", "heads", "dim")
    batch, q_len, _, dim = q.shape
    check_axes("k_cache", k_cache, "rows or pages", "slots", "kv_heads", "dim")
    check_axes("v_cache", v_cache, k_cache.shape[0], "slots", "kv_heads", "v_dim")
    if k is not None:
        check_axes("k", k, batch, "new", "kv_heads", dim)
    if not isinstance(num_splits, (int, numbers.Integral)) or num_splits < 0:
        raise ValueError(f"num_splits: expected an integer of at least 0, got {num_splits!r}")
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)

    rows, capacity = k_cache.shape[:2]
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx: expected None with block_table, got indices")
        block_table = indices("block_table", block_table, q, batch, "max_pages")
        capacity *= block_table.shape[1]
    elif cache_batch_idx is not None:
        chosen = indices("cache_batch_idx", cache_batch_idx, q, batch)
        _check_range("cache_batch_idx", chosen, rows - 1, "the caches' rows")
        # Each row of the caches is one page.
        block_table = chosen[:, None]
    elif rows > batch:
        k_cache, v_cache = k_cache[:batch], v_cache[:batch]
    lengths = _lengths(cache_seqlens, q, k, capacity)

    if rotary_cos is not None or rotary_sin is not None:
        tables = _rotary.checked_tables(rotary_cos, rotary_sin, q)
        if k is None:
            raise ValueError("k: expected new keys to go with rotary_cos and rotary_sin, got None")
        advance = bool(causal) or options["mask"] is not None
        if is_readable(lengths):
            last = tables[0].shape[0] - max(q_len if advance else 1, k.shape[1])
            _check_range("cache_seqlens", lengths, last, "room for the step in rotary_cos")
        q, k, lengths = rotary_step(
            q, k, *tables, lengths, interleaved=rotary_interleaved, queries_advance=advance
        )

    if cache_leftpad is not None:
        padding = indices("cache_leftpad", cache_leftpad, q, batch)
        _check_range("cache_leftpad", padding, capacity, "the caches' slots")
        lengths = _failing(lengths, padding != padding.clamp(0, capacity))
        real = masks.ranges(
            padding[:, None].expand(-1, q_len), padding.new_full((q_len,), capacity)
        )
        options["mask"] = real if options["mask"] is None else real & options["mask"]

    results = attention_with_cache(
        q,
        k_cache,
        v_cache,
        lengths,
        k=k,
        v=v,
        block_table=block_table,
        batch_invariant=num_splits > 0,
        return_lse=return_softmax_lse,
        **options,
    )
    return (results[0], heads_first(results[1])) if return_softmax_lse else results


def _lengths(given: int | Indices | None, q: Tensor, k: Tensor | None, capacity: int) -> Tensor:
    if given is None and k is not None:
        raise ValueError("cache_seqlens: expected the slots at which to append k, got None")
    last = capacity if k is None else capacity - k.shape[1]
    reason = "the caches' capacity, less the new tokens"
    if given is None:
        given = capacity
    if isinstance(given, (int, torch.SymInt, numbers.Integral)):
        if not 0 <= given <= last:
            raise _out_of_range("cache_seqlens", last, reason, given)
        return q.new_full(q.shape[:1], given, dtype=torch.int32)
    lengths = indices("cache_seqlens", given, q, q.shape[0])
    _check_range("cache_seqlens", lengths, last, reason)
    return lengths


def _check_range(name: str, values: Tensor, last: int, reason: str) -> None:
    if is_readable(values):
        for value in values.tolist():
            if not 0 <= value <= last:
                raise _out_of_range(name, last, reason, value)


def _out_of_range(name: str, last: int, reason: str, value: object) -> ValueError:
    return ValueError(f"{name}: expected values from 0 to {last} ({reason}), got {value}")


def _failing(lengths: Tensor, is_bad: Tensor) -> Tensor:
    """Where values cannot be read, a negative length makes the kernel fail those sequences."""
    return lengths.masked_fill(is_bad, -1)
