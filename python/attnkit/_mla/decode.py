"""Decoding from a cache of latents."""

import operator
from typing import Any

from attnkit._frameworks import Array, Framework, framework_of, sum_dtype
from attnkit._library import native


def mla_decode(
    q: Array,
    cache: Array,
    cache_lens: Array,
    *,
    rank: int,
    scale: float,
    block_table: Array | None = None,
    causal: bool = True,
    return_lse: bool = False,
) -> Array:
    """Attends to cached latents, each read once as both key and value. It has no gradients.

    Unused slots, bad lengths and bad page ids are as in `attention_with_cache`.

    Args:
        q: `[batch, Sq, heads, rank + rope_dim]`: the queries times `w_up_k`, then their RoPE part.
        cache: `[batch, capacity, rank + rope_dim]`, or `[pages, page_size, rank + rope_dim]` with
            `block_table`: each token's latent, then its RoPE key.
        cache_lens: `[batch]`, counting the queries' own tokens, which the caller has written.
        rank: How many of the cache's columns are the latent.
        scale: The model's, usually `(dim + rope_dim) ** -0.5` for its unabsorbed head dimension.
        block_table: `[batch, max_pages]`, each sequence's page ids in order.
        causal: Hides keys after the query's own position.
        return_lse: Also returns each row's log-sum-exp.

    Returns:
        `out`, shaped `[batch, Sq, heads, rank]` and still to be multiplied by `w_up_v`, or
        `(out, lse)`.
    """
    framework = framework_of("q", q)
    arguments = _arguments(framework, q, cache, cache_lens, rank, scale, block_table, causal)
    if framework.tracks(q, cache):
        raise framework.missing_gradient("mla_decode", "mla_attention", ("q", "cache"), (q, cache))
    shape = tuple(q.shape)
    # The native call refuses a rank out of range, which must not fail the allocation first.
    out = framework.empty(q, (*shape[:-1], rank if shape and 0 < rank <= shape[-1] else 0))
    lse = None
    if return_lse:
        lse = framework.empty(q, shape[:-1], sum_dtype(q))
    framework.call(native("mla_decode"), *arguments, out, lse)
    return (out, lse) if return_lse else out


def explain_mla_decode(q: Array, cache: Array, cache_lens: Array, **options: Any) -> str:
    """As `explain`, for `mla_decode` with the same arguments."""
    options.pop("return_lse", None)
    framework = framework_of("q", q)
    arguments = _arguments(framework, q, cache, cache_lens, **options)
    return str(framework.call(native("explain_mla_decode"), *arguments))


def _arguments(
    framework: Framework,
    q: Array,
    cache: Array,
    cache_lens: Array,
    rank: int,
    scale: float,
    block_table: Array | None = None,
    causal: bool = True,
) -> tuple[Any, ...]:
    """In the order of `MlaDecodeCall` in src/binding/export_mla.cpp."""
    try:
        rank = operator.index(rank)
    except TypeError:
        raise TypeError(f"rank: expected an integer, got {type(rank).__name__}") from None
    q = framework.adopt("q", q)
    return (
        q,
        framework.adopt("cache", cache),
        framework.place("cache_lens", cache_lens, q),
        None if block_table is None else framework.place("block_table", block_table, q),
        rank,
        scale,
        bool(causal),
    )
