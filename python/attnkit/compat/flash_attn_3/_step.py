"""The stages of FlashAttention-3's decoding step, whose queries and new keys may each be packed."""

from typing import Any

import torch
from torch import Tensor

from attnkit import attention_with_cache, masks
from attnkit._ops.rotary import rotary_step
from attnkit.compat.flash_attn._arguments import Indices, indices, is_readable
from attnkit.compat.flash_attn._kvcache import Caches, check_range, failing_outside, rotate
from attnkit.compat.flash_attn._sequences import Tokens
from attnkit.compat.flash_attn_3._options import chunk_starts


def chosen_pages(table: Indices, rows: Indices | None, queries: Tokens) -> Tensor:
    """Each sequence's row of the table. A row that does not exist has no pages."""
    q, batch = queries.array, queries.batch
    table = indices("page_table", table, q, batch if rows is None else "rows", "max_pages")
    if rows is None:
        return table
    rows, last = indices("cache_batch_idx", rows, q, batch), table.shape[0] - 1
    check_range("cache_batch_idx", rows, last, "the rows of page_table")
    inside = rows.clamp(0, last)
    return table[inside].masked_fill((inside != rows)[:, None], -1)


def turn(
    queries: Tokens,
    new: Tokens,
    tables: tuple[Tensor, Tensor],
    lengths: Tensor,
    rotary_seqlens: Indices | None,
    interleaved: bool,
    advance: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    """Gives q, k and the lengths, which fail the sequences that leave the tables."""
    name, firsts = "cache_seqlens", lengths
    if rotary_seqlens is not None:
        name = "rotary_seqlens"
        firsts = indices(name, rotary_seqlens, queries.array, queries.batch)
    if queries.offsets is None and new.offsets is None:
        q, k, checked = rotate(
            queries.array, new.array, *tables, firsts, interleaved, advance, name
        )
        return q, k, checked if rotary_seqlens is None else lengths.masked_fill(checked < 0, -1)

    ends = (firsts + new.counts()).maximum(firsts + (queries.counts() if advance else 1))
    reason = "the rows of rotary_cos, for the step's first position and its end"
    for bound in (firsts, ends):
        lengths = failing_outside(lengths, name, bound, tables[0].shape[0], reason)
    q = _turned(queries, tables, firsts, interleaved, advance)
    return q, _turned(new, tables, firsts, interleaved, True), lengths


def _turned(
    tokens: Tokens, tables: tuple[Tensor, Tensor], firsts: Tensor, interleaved: bool, advance: bool
) -> Tensor:
    array = tokens.array
    if tokens.offsets is not None:
        # Each token becomes a sequence, with a position of its own.
        firsts = tokens.of_each(firsts) + (tokens.places() if advance else 0)
        array = array[:, None]
    turned: Tensor = rotary_step(
        array, array[:, :0], *tables, firsts, interleaved=interleaved, queries_advance=advance
    )[0]
    return turned.view(tokens.array.shape)


def visible_keys(
    queries: Tokens, ends: Tensor, padding: Tensor | None, attention_chunk: int | None
) -> masks.Mask:
    """Keys from the padding up to `ends`, in a query's chunk. Chunks count from the padding."""
    first = torch.zeros_like(ends) if padding is None else padding
    starts = queries.of_each(first)
    if attention_chunk is None:
        rows = queries.array.shape[:-2]
        return masks.ranges(starts.expand(rows), queries.of_each(ends).expand(rows))
    positions = queries.places() + queries.of_each(ends - first - queries.counts())
    chunks = chunk_starts(positions, attention_chunk)
    return masks.ranges(starts + chunks.clamp(min=0), starts + chunks + attention_chunk)


def append(caches: Caches, lengths: Tensor, new: Tokens, k: Tensor, v: Any) -> Tensor:
    """Appends tokens that do not pair up with the queries, and gives the lengths after that.

    They are their own queries here, and each sees itself alone, so that the time is that of a copy
    and the call makes every check of an append.
    """
    _, lse = attention_with_cache(
        k,
        caches.k,
        caches.v,
        lengths,
        k=k,
        v=v,
        block_table=caches.table,
        cu_seqlens_q=new.offsets,
        mask=masks.window(0),
        return_lse=True,
    )
    failed = lengths < 0
    if not is_readable(lengths) and lse.numel() > 0:
        # Unless it raised, the call gave NaN for the sequences that it did not append to.
        firsts = new.packed_offsets()[:-1].clamp(0, lse[..., 0].numel() - 1)
        failed = failed | (lse[..., 0].flatten()[firsts].isnan() & (new.counts() > 0))
    after: Tensor = lengths + new.counts()
    return after.masked_fill(failed, -1)
