"""FlashMLA's decoding and sparse prefill, with its argument order, names and defaults."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import attnkit
from attnkit import masks
from attnkit.compat.flash_attn import _arguments
from attnkit.compat.flash_attn._arguments import check_axes, check_device

__all__ = [
    "FlashMLASchedMeta",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "get_mla_metadata",
]

_BYTES = torch.float8_e4m3fn, torch.uint8, torch.int8
_FP8_ROW = 656  # 512 e4m3, four fp32 scales and 64 bf16.


@dataclass
class FlashMLASchedMeta:
    """It stays empty, as each call makes its own schedule on the device."""

    have_initialized: bool = False
    config: None = None
    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    """As in FlashMLA, the arguments of its earlier releases are taken and not read."""
    return FlashMLASchedMeta(), None


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends to a paged cache whose rows are the keys, and in their first columns the values.

    Args:
        q: `[batch, Sq, heads, dim]`.
        k_cache: `[pages, page_size, kv_heads, dim]`, or `[pages, page_size, 1, 656]` bytes.
        block_table: `[batch, max_pages]`. It is not read with `indices`.
        cache_seqlens: `[batch]`, counting the queries' own tokens. It is not read with `indices`.
        head_dim_v: How many columns are the values.
        tile_scheduler_metadata: Not read.
        num_splits: Not read.
        softmax_scale: `dim ** -0.5` by default.
        causal: Hides keys after the query's own position. It excludes `indices`.
        is_fp8_kvcache: Whether the caches have rows of 656 bytes.
        indices: `[batch, Sq, count]`, the slots `page * page_size + offset` that each query sees.
            A repeat counts once, and a slot outside the pool is none.
        attn_sink: `[heads]`, one more logit in each row's denominator. It is left out of lse.
        extra_k_cache: A second pool, which joins the same softmax.
        extra_indices_in_kvcache: The slots of the second pool.
        topk_length: `[batch]`, how many of each query's `indices` count.
        extra_topk_length: The same for the second pool.

    Returns:
        `out`, `[batch, Sq, heads, head_dim_v]`, and the natural log-sum-exp, `[batch, heads, Sq]`.
        A row that sees no key gives 0 and +inf.
    """
    check_axes("q", q, "batch", "Sq", "heads", "dim")
    _check_width("head_dim_v", head_dim_v, q)
    _check_needs("indices", indices, topk_length=topk_length, extra_k_cache=extra_k_cache)
    _check_needs(
        "extra_k_cache",
        extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache,
        extra_topk_length=extra_topk_length,
    )
    pool = _pool("k_cache", k_cache, q, is_fp8_kvcache, "kv_heads" if indices is None else 1)
    scale = q.shape[-1] ** -0.5 if softmax_scale is None else softmax_scale
    options: dict[str, Any] = {"scale": scale, "causal": causal, "return_lse": True}

    if indices is None:
        lengths = _arguments.indices("cache_seqlens", cache_seqlens, q, len(q))
        options["block_table"] = _arguments.indices("block_table", block_table, q, len(q), "pages")
        if pool.shape[2] == 1:
            out, lse = attnkit.mla_decode(q, pool[:, :, 0], lengths, rank=head_dim_v, **options)
        else:
            values = pool[..., :head_dim_v]
            out, lse = attnkit.attention_with_cache(q, pool, values, lengths, **options)
        out, lse = _finished(out, lse, attn_sink)
        return out, lse.mT.contiguous()

    if causal:
        raise ValueError("causal: expected False with indices, as slots have no positions")
    options["rank"] = head_dim_v
    slots = _slots(("indices", "topk_length"), indices, topk_length, q, q.shape[1])
    out, lse = _attend_to_slots(q, pool, slots, options)
    if extra_k_cache is not None:
        pool = _pool("extra_k_cache", extra_k_cache, q, is_fp8_kvcache, 1)
        names = "extra_indices_in_kvcache", "extra_topk_length"
        slots = _slots(names, extra_indices_in_kvcache, extra_topk_length, q, q.shape[1])
        extra_out, extra_lse = _attend_to_slots(q, pool, slots, options)
        out, lse = attnkit.merge([out, extra_out], [lse, extra_lse])
    out, lse = _finished(out, lse, attn_sink)
    return out, lse.contiguous().mT


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor]:
    """Each query attends to its own rows of `kv`, whose first `d_v` columns are the values.

    Args:
        q: `[Sq, heads, dim]`.
        kv: `[Sk, kv_heads, dim]`.
        indices: `[Sq, kv_heads, count]`. A repeat counts once, and one out of range is none.
        sm_scale: The factor on the scores.
        d_v: How many columns are the values.
        attn_sink: `[heads]`, one more logit in each row's denominator. It changes only `out`.
        topk_length: `[Sq]`, how many of each query's `indices` count.

    Returns:
        `out`, `[Sq, heads, d_v]`; each row's largest score; and its natural log-sum-exp. Both are
        `[Sq, heads]`. A row that sees no key gives 0, -inf and +inf.
    """
    check_axes("q", q, "Sq", "heads", "dim")
    check_axes("kv", kv, "Sk", "kv_heads", q.shape[-1])
    _check_width("d_v", d_v, q)
    rows = _slots(("indices", "topk_length"), indices, topk_length, q, kv.shape[1])
    out, lse, max_logit = attnkit.attention(
        q[None],
        kv[None],
        None,
        v_dim=d_v,
        mask=masks.selected(rows.transpose(0, 1)[None]),
        scale=sm_scale,
        return_lse=True,
        return_max_logit=True,
    )
    out, lse = _finished(out[0], lse[0], attn_sink)
    return out, max_logit[0].contiguous(), lse.contiguous()


def _check_width(name: str, width: object, q: Tensor) -> None:
    if not isinstance(width, int):
        raise TypeError(f"{name}: expected an integer, got {type(width).__name__}")
    if not 0 < width <= q.shape[-1]:
        raise ValueError(f"{name}: expected 1 to {q.shape[-1]} columns of q, got {width}")


def _check_needs(needed: str, value: object, **dependents: object) -> None:
    for name, dependent in dependents.items():
        if value is None and dependent is not None:
            raise ValueError(f"{name}: expected {needed} to go with it, got None")


def _pool(name: str, cache: Tensor, q: Tensor, is_fp8: bool, kv_heads: str | int) -> Tensor:
    check_axes(name, cache, "pages", "page_size", 1 if is_fp8 else kv_heads, "dim")
    check_device(name, cache, q)
    if cache.dtype not in (_BYTES if is_fp8 else (q.dtype,)):
        wanted = "float8_e4m3fn, uint8 or int8" if is_fp8 else f"{q.dtype} like q"
        raise TypeError(
            f"{name}: expected dtype {wanted} with is_fp8_kvcache={is_fp8}, got {cache.dtype}"
        )
    if is_fp8 and (cache.shape[-1], q.shape[-1]) != (_FP8_ROW, 576):
        raise NotImplementedError(
            f"{name}: of the fp8 layouts, attnkit reads rows of {_FP8_ROW} bytes under queries of "
            f"576 columns, got {cache.shape[-1]} under {q.shape[-1]}"
        )
    return cache.view(torch.float8_e4m3fn) if is_fp8 else cache


def _slots(names: tuple[str, str], given: object, lengths: object, q: Tensor, rows: int) -> Tensor:
    """`[len(q), rows, count]`, with -1 beyond the `lengths` of the first axis."""
    slots = _arguments.indices(names[0], given, q, len(q), rows, "count")
    if lengths is None:
        return slots
    ends = _arguments.indices(names[1], lengths, q, len(q))[:, None, None]
    return slots.masked_fill(torch.arange(slots.shape[2], device=q.device) >= ends, -1)


def _attend_to_slots(q: Tensor, pool: Tensor, slots: Tensor, options: dict[str, Any]) -> Any:
    """Every entry of the batch has the whole pool as its sequence."""
    batch, (pages, page_size), cache = len(q), pool.shape[:2], pool[:, :, 0]
    table = None
    if cache.stride(0) == page_size * cache.stride(1):
        cache = cache.flatten(0, 1).expand(batch, -1, -1)
    else:
        table = torch.arange(pages, dtype=torch.int32, device=q.device).expand(batch, -1)
    lengths = torch.full((batch,), pages * page_size, dtype=torch.int32, device=q.device)
    mask = masks.selected(slots[:, None])
    return attnkit.mla_decode(q, cache, lengths, block_table=table, mask=mask, **options)


def _finished(out: Tensor, lse: Tensor, sink: Tensor | None) -> tuple[Tensor, Tensor]:
    """attnkit's own sinks would join lse, which could not be taken back exactly."""
    if sink is not None:
        check_axes("attn_sink", sink, lse.shape[-1])
        check_device("attn_sink", sink, out)
        share = torch.sigmoid(lse.masked_fill(lse == -torch.inf, 0) - sink)[..., None]
        out = (out.clone() if out.requires_grad else out).mul_(share)
    return out, lse.nan_to_num(torch.nan, posinf=torch.inf, neginf=torch.inf)
