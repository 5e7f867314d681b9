"""Attention over a KV cache."""

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np

from attnkit._frameworks import Array, framework_of
from attnkit._host_values import check_host_values
from attnkit._operation import Inference
from attnkit.masks import Mask
from attnkit.masks._mask import as_mask, causal_by_default

_NUMBERS = float, int, np.floating, np.integer


class CacheCall(Inference):
    """The inputs, then the settings, follow `CacheCall` in src/binding/export_cache.cpp."""

    __slots__ = ()

    name = "attention_with_cache"
    instead = "attention"
    input_names = (
        *("q", "k", "v", "k_cache", "v_cache", "cache_lens", "block_table"),
        *("k_scale", "v_scale", "alibi_slopes", "sinks", "cu_seqlens_q"),
    )
    setting_types: ClassVar = {
        "k_scale": float | None,
        "v_scale": float | None,
        "causal": bool,
        "scale": float | None,
        "softcap": float | None,
        "batch_invariant": bool,
    }

    def empty_results(self, inputs: Sequence[Array], with_lse: bool = True) -> tuple[Array, ...]:
        q, v_cache = inputs[0], inputs[4]
        return self.framework.empty_out_and_lse(q, v_cache.shape, with_lse)

    def forward(self, inputs: Sequence[Array], with_lse: bool = True) -> tuple[Array, ...]:
        results = self.empty_results(inputs, with_lse)
        self._invoke("attention_with_cache", inputs, *results)
        return results

    def explain(self, inputs: Sequence[Array]) -> str:
        return str(self._invoke("explain_with_cache", inputs))

    def _invoke(self, name: str, inputs: Sequence[Array], *results: Array) -> Any:
        framework, mask, settings = self.framework, self.mask, self.settings
        k_scale = settings[0] if inputs[7] is None else inputs[7]
        v_scale = settings[1] if inputs[8] is None else inputs[8]
        words = () if mask is None else mask.words_on(framework, inputs[0])
        return framework.call(
            name, *inputs[:7], k_scale, v_scale, *inputs[9:], *settings[2:], *results, *words
        )


class AppendingCall(CacheCall):
    __slots__ = ()

    written = 3, 4


def attention_with_cache(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    cache_lens: Array,
    *,
    k: Array | None = None,
    v: Array | None = None,
    block_table: Array | None = None,
    causal: bool | None = None,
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
    table entries that no query of a sequence sees may hold anything.

    A sequence is bad if its length or a page id is, or if it would append to a slot that the call
    uses for another key. That raises where the values are on the host; otherwise its output is NaN
    and it writes nothing.

    Args:
        q: `[batch, Sq, heads, dim]`; `[tokens, heads, dim]` with `cu_seqlens_q`.
        k_cache: `[batch, capacity, kv_heads, dim]`, or `[pages, page_size, kv_heads, dim]` with
            `block_table`. It has the dtype of `q`, or is fp8 e4m3 under 16-bit queries.
        v_cache: The same for values, with their own `dim`.
        cache_lens: `[batch]`, the tokens already there. It is not changed.
        k: `[batch, new, kv_heads, dim]` to append; with `cu_seqlens_q`, one for each query.
        v: The values that go with `k`.
        block_table: `[batch, max_pages]`, each sequence's page ids in order.
        causal: Hides keys after the query's own position. True by default, but it must be given
            with `masks.prefix_lm`.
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
        `out`, shaped like `q` with the `dim` of the values, or `(out, lse)`. JAX arrays
        are immutable, so when it appends to them the new `k_cache` and `v_cache` follow.
    """
    call, inputs = _describe(
        q, k_cache, v_cache, cache_lens, k, v, block_table, causal, mask, scale, softcap,
        alibi_slopes, sinks, k_scale, v_scale, cu_seqlens_q, batch_invariant,
    )  # fmt: skip
    results = call.framework.run(call, inputs, return_lse)
    if return_lse:
        return results
    return (results[0], *results[2:]) if len(results) > 2 else results[0]


def explain_with_cache(
    q: Array, k_cache: Array, v_cache: Array, cache_lens: Array, **options: Any
) -> str:
    """As `explain`, for `attention_with_cache` with the same arguments. Nothing is appended."""
    options.pop("return_lse", None)
    call, inputs = _describe(q, k_cache, v_cache, cache_lens, **options)
    return call.framework.explain(call, inputs)


def _describe(
    q: Array,
    k_cache: Array,
    v_cache: Array,
    cache_lens: Array,
    k: Array | None = None,
    v: Array | None = None,
    block_table: Array | None = None,
    causal: bool | None = None,
    mask: Mask | Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    sinks: Array | None = None,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
    cu_seqlens_q: Array | None = None,
    batch_invariant: bool = False,
) -> tuple[CacheCall, tuple[Array, ...]]:
    framework = framework_of("q", q)
    adopt, place = framework.adopt, framework.place
    adopt_cache = adopt if k is None else framework.adopt_writable
    q = adopt("q", q)
    tokens = q, None if k is None else adopt("k", k), None if v is None else adopt("v", v)
    k_cache, v_cache = adopt_cache("k_cache", k_cache), adopt_cache("v_cache", v_cache)
    k_scale, k_scales = _number_or_array(k_scale)
    v_scale, v_scales = _number_or_array(v_scale)
    inputs = (
        *framework.autocast(tokens, k_cache),
        k_cache,
        v_cache,
        place("cache_lens", cache_lens, q),
        None if block_table is None else place("block_table", block_table, q),
        None if k_scales is None else place("k_scale", k_scales, q),
        None if v_scales is None else place("v_scale", v_scales, q),
        None if alibi_slopes is None else place("alibi_slopes", alibi_slopes, q),
        None if sinks is None else place("sinks", sinks, q),
        None if cu_seqlens_q is None else place("cu_seqlens_q", cu_seqlens_q, q),
    )
    mask = as_mask(mask)
    causal = causal_by_default(causal, mask)
    settings = k_scale, v_scale, causal, scale, softcap, bool(batch_invariant)
    call = (CacheCall if k is None else AppendingCall)(framework, settings, mask)
    if framework.uploads_for(q):
        given = {5: cache_lens, 6: block_table, 7: k_scales, 8: v_scales, 11: cu_seqlens_q}
        check_host_values(call, inputs, given)
    return call, inputs


def _number_or_array(value: Any) -> tuple[float | None, Array | None]:
    if value is None:
        return None, None
    if isinstance(value, _NUMBERS):
        return float(value), None
    if isinstance(value, (list, tuple)) and all(isinstance(x, _NUMBERS) for x in value):
        value = np.array(value, np.float32)
    return None, value
