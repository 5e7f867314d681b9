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
    fixes_splits,
    heads_first,
    indices,
    is_readable,
    narrow,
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
    if k is not None:
        check_axes("k", k, batch, "new", "kv_heads", dim)
    options = score_options(softmax_scale, causal, window_size, softcap, alibi_slopes)
    if block_table is not None:
        if cache_batch_idx is not None:
            raise ValueError("cache_batch_idx: expected None with block_table, got indices")
        block_table = indices("block_table", block_table, q, batch, "max_pages")
    caches = Caches(q, batch, k_cache, v_cache, block_table, cache_batch_idx)
    lengths = caches.lengths(cache_seqlens, None if k is None else k.shape[1])

    if rotary_cos is not None or rotary_sin is not None:
        cos, sin, k = _rotary.checked_tables(rotary_cos, rotary_sin, q, k)
        advance = bool(causal) or options["mask"] is not None
        q, k, lengths = rotate(q, k, cos, sin, lengths, rotary_interleaved, advance)

    if cache_leftpad is not None:
        padding, lengths = caches.padding(cache_leftpad, lengths)
        real = masks.ranges(
            padding[:, None].expand(-1, q_len), padding.new_full((q_len,), caches.capacity)
        )
        narrow(options, real)

    results = attention_with_cache(
        q,
        caches.k,
        caches.v,
        lengths,
        k=k,
        v=v,
        block_table=caches.table,
        batch_invariant=fixes_splits(num_splits),
        return_lse=return_softmax_lse,
        **options,
    )
    return (results[0], heads_first(results[1])) if return_softmax_lse else results


class Caches:
    """The caches and the table of a batch, as `attention_with_cache` takes them."""

    def __init__(
        self, q: Tensor, batch: int, k: Tensor, v: Tensor, table: Tensor | None, rows: Any
    ) -> None:
        """`rows` are each sequence's row of the caches, and exclude `table`."""
        check_axes("k_cache", k, "rows or pages", "slots", "kv_heads", "dim")
        check_axes("v_cache", v, k.shape[0], "slots", "kv_heads", "v_dim")
        self.capacity = k.shape[1] * (1 if table is None else table.shape[1])
        if rows is not None:
            chosen = indices("cache_batch_idx", rows, q, batch)
            check_range("cache_batch_idx", chosen, k.shape[0] - 1, "the caches' rows")
            # Each row of the caches is one page.
            table = chosen[:, None]
        elif table is None and k.shape[0] > batch:
            k, v = k[:batch], v[:batch]
        self.k, self.v, self.table = k, v, table
        self._q, self._batch = q, batch

    def lengths(self, given: int | Indices | None, new: int | None) -> Tensor:
        """`new` is how many tokens each sequence is known to append, or None without `k`."""
        if given is None and new is not None:
            raise ValueError("cache_seqlens: expected the slots at which to append k, got None")
        last = self.capacity if new is None else self.capacity - new
        reason = "the caches' capacity, less the new tokens"
        if given is None:
            given = self.capacity
        if isinstance(given, (int, torch.SymInt, numbers.Integral)):
            if not 0 <= given <= last:
                raise _out_of_range("cache_seqlens", last, reason, given)
            return self._q.new_full((self._batch,), given, dtype=torch.int32)
        lengths = indices("cache_seqlens", given, self._q, self._batch)
        check_range("cache_seqlens", lengths, last, reason)
        return lengths

    def padding(self, given: Indices, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """Also gives the lengths, which fail the sequences whose padding is bad."""
        padding = indices("cache_leftpad", given, self._q, self._batch)
        reason = "the caches' slots"
        return padding, failing_outside(lengths, "cache_leftpad", padding, self.capacity, reason)


def rotate(
    q: Tensor,
    k: Tensor,
    cos: Tensor,
    sin: Tensor,
    positions: Tensor,
    interleaved: bool,
    advance: bool,
    name: str = "cache_seqlens",
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives q, k, and `positions` with a negative one wherever the step leaves the tables."""
    if is_readable(positions):
        last = cos.shape[0] - max(q.shape[1] if advance else 1, k.shape[1])
        check_range(name, positions, last, "room for the step in rotary_cos")
    q, k, positions = rotary_step(
        q, k, cos, sin, positions, interleaved=interleaved, queries_advance=advance
    )
    return q, k, positions


def check_range(name: str, values: Tensor, last: int, reason: str) -> None:
    if is_readable(values):
        for value in values.tolist():
            if not 0 <= value <= last:
                raise _out_of_range(name, last, reason, value)


def failing_outside(lengths: Tensor, name: str, values: Tensor, last: int, reason: str) -> Tensor:
    """Where values cannot be read, a negative length makes the kernel fail those sequences."""
    check_range(name, values, last, reason)
    return lengths.masked_fill(values != values.clamp(0, last), -1)


def _out_of_range(name: str, last: int, reason: str, value: object) -> ValueError:
    return ValueError(f"{name}: expected values from 0 to {last} ({reason}), got {value}")
