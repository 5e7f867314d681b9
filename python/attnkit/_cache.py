"""Attention over a KV cache."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from attnkit._frameworks import Array, Framework, framework_of, sum_dtype
from attnkit._frameworks.host_arrays import host_array
from attnkit._library import native
from attnkit.masks import Mask, dense

# What `_arguments` gives first, in the order of `CacheCall` in src/binding/export_cache.cpp.
_ARRAY_NAMES = (
    *("q", "k", "v", "k_cache", "v_cache", "cache_lens", "block_table"),
    *("k_scale", "v_scale", "alibi_slopes", "sinks"),
)


def attention_with_cache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    cache_lens: Array,
    *,
    k: Array | None = None,
    v: Array | None = None,
    block_table: Array | None = None,
    causal: bool = True,
    mask: Mask | Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    cu_seqlens_q: Array | None = None,
    batch_invariant: bool = False,
    return_lse: bool = False,
) -> Array:
    """Appends `k` and `v` to a KV cache in place, then attends to it. It has no gradients.

    Keys count from the start of their sequence, and queries are aligned with its end. Slots and
    table entries that no query of a sequence sees may hold anything. A bad length or page id raises
    on the CPU; on a GPU that sequence's output is NaN and its cache is left alone.

    Args:
        q: `[batch, Sq, heads, dim]`; `[tokens, heads, dim]` with `cu_seqlens_q`.
        k_cache: `[batch, capacity, kv_heads, dim]`, or `[pages, page_size, kv_heads, dim]` with
            `block_table`. It has the dtype of `q`, or is fp8 e4m3 under 16-bit queries.
        v_cache: The same for values, with their own `dim`.
        cache_lens: `[batch]`, the tokens already there. It is not changed.
        k: `[batch, new, kv_heads, dim]` to append; with `cu_seqlens_q`, one for each query.
        v: The values that go with `k`.
        block_table: `[batch, max_pages]`, each sequence's page ids in order.
        causal: Hides keys after the query's own position.
        mask: One of `attnkit.masks`, or booleans as for `masks.dense`.
        scale: As in `attention`.
        softcap: As in `attention`.
        alibi_slopes: As in `attention`.
        sinks: As in `attention`.
        k_scale: An fp8 cache holds keys divided by this number, or `[kv_heads]` numbers.
        v_scale: The same for values.
        cu_seqlens_q: `[batch + 1]` offsets of each sequence's queries along the token axis.
        batch_invariant: Gives a sequence the same bits whatever else is in the batch.
        return_lse: Also returns each row's log-sum-exp.

    Returns:
        `out`, shaped like `q` with the `dim` of the values, or `(out, lse)`.
    """
    framework = framework_of("q", q)
    arguments = _arguments(
        framework, q, k_cache, v_cache, cache_lens, k, v, block_table, causal, scale, softcap,
        alibi_slopes, sinks, k_scale, v_scale, cu_seqlens_q, batch_invariant,
    )  # fmt: skip
    if framework.tracks(*arguments[: len(_ARRAY_NAMES)]):
        raise framework.missing_gradient(
            "attention_with_cache", "attention", _ARRAY_NAMES, arguments
        )
    q = arguments[0]
    rows = tuple(q.shape)[:-1]
    out = framework.empty(q, rows + tuple(v_cache.shape)[-1:])
    lse = None
    if return_lse:
        lse = framework.empty(q, rows, sum_dtype(q))
    words = () if mask is None else _mask_words(framework, mask, q)
    framework.call(native("attention_with_cache"), *arguments, out, lse, *words)
    if k is not None:
        framework.mark_written(k_cache, v_cache)
    return (out, lse) if return_lse else out


def explain_with_cache(
    q: Array, k_cache: Array, v_cache: Array, cache_lens: Array, **options: Any
) -> str:
    """As `explain`, for `attention_with_cache` with the same arguments. Nothing is appended."""
    options.pop("return_lse", None)
    mask = options.pop("mask", None)
    framework = framework_of("q", q)
    arguments = _arguments(framework, q, k_cache, v_cache, cache_lens, **options)
    words = () if mask is None else _mask_words(framework, mask, q)
    return str(framework.call(native("explain_with_cache"), *arguments, *words))


def _arguments(
    framework: Framework,
    q: Array,
    k_cache: Array,
    v_cache: Array,
    cache_lens: Array,
    k: Array | None = None,
    v: Array | None = None,
    block_table: Array | None = None,
    causal: bool = True,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    cu_seqlens_q: Array | None = None,
    batch_invariant: bool = False,
) -> tuple[Any, ...]:
    adopt, place = framework.adopt, framework.place
    adopt_cache = adopt if k is None else framework.adopt_writable
    q = adopt("q", q)
    return (
        q,
        None if k is None else adopt("k", k),
        None if v is None else adopt("v", v),
        adopt_cache("k_cache", k_cache),
        adopt_cache("v_cache", v_cache),
        place("cache_lens", cache_lens, q),
        None if block_table is None else place("block_table", block_table, q),
        None if k_scale is None else _cache_scale(framework, "k_scale", k_scale, q),
        None if v_scale is None else _cache_scale(framework, "v_scale", v_scale, q),
        None if alibi_slopes is None else place("alibi_slopes", alibi_slopes, q),
        None if sinks is None else place("sinks", sinks, q),
        None if cu_seqlens_q is None else place("cu_seqlens_q", cu_seqlens_q, q),
        bool(causal),
        scale,
        softcap,
        bool(batch_invariant),
    )


def _cache_scale(framework: Framework, name: str, value: object, like: Array) -> float | Array:
    if isinstance(value, (float, int, np.floating, np.integer)):
        return float(value)
    if isinstance(value, (list, tuple)):
        value = host_array(name, value).astype(np.float32)
    return framework.place(name, value, like)


def _mask_words(framework: Framework, mask: Mask | Array, like: Array) -> Sequence[object]:
    mask = mask if isinstance(mask, Mask) else dense(mask)
    return mask.words if mask.is_band else mask.words_on(framework, like, framework.queue(like))
