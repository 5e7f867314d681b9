"""Attention over a KV cache."""

from typing import ClassVar

from attnkit._frameworks import Array, Arrays
from attnkit._frameworks.axes import BATCH, HEADS, SHARED, TOKENS, Axes
from attnkit._operation import OPERAND, PER_HEAD, Input, checked
from attnkit._ops.decoding import Decoding
from attnkit._ops.entry_point import entry_point
from attnkit._ops.into_out import IntoOut
from attnkit._ops.softmax import ALIBI_SLOPES
from attnkit.masks import Mask


class CachedAttention(Decoding):
    name = "attention_with_cache"
    INPUTS: ClassVar = {
        "q": OPERAND,
        "k": OPERAND,
        "v": OPERAND,
        "k_cache": Input(axes=Axes(0, 2)),
        "v_cache": Input(axes=Axes(0, 2)),
        "cache_lens": checked(BATCH),
        "block_table": checked(BATCH),
        "k_scale": checked(HEADS),
        "v_scale": checked(HEADS),
        "alibi_slopes": ALIBI_SLOPES,
        "sinks": PER_HEAD,
        "cu_seqlens_q": checked(SHARED),
        "out": Input(axes=TOKENS),
    }
    SETTINGS: ClassVar = {
        "k_scale": float | None,
        "v_scale": float | None,
        "causal": bool,
        "scale": float | None,
        "softcap": float | None,
        "batch_invariant": bool,
    }
    dtype_from = "k_cache"
    instead = "attention"

    def empty_results(self, inputs: Arrays) -> Arrays:
        return self.empty_out_and_lse(inputs["q"], inputs["v_cache"].shape)


class AppendingAttention(CachedAttention):
    name = "append_and_attend"
    function = "attention_with_cache"
    written = "k_cache", "v_cache"


class CachedAttentionIntoOut(IntoOut, CachedAttention):
    name = "attention_with_cache_out"
    function = "attention_with_cache"
    written = ("out",)


class AppendingAttentionIntoOut(IntoOut, CachedAttention):
    name = "append_and_attend_out"
    function = "attention_with_cache"
    written = "k_cache", "v_cache", "out"


def _variant(k: Array | None, out: Array | None) -> type[CachedAttention]:
    if out is None:
        return CachedAttention if k is None else AppendingAttention
    return CachedAttentionIntoOut if k is None else AppendingAttentionIntoOut


@entry_point(CachedAttention, variant=_variant)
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
    out: Array | None = None,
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
        out: Is filled in place and returned. It may have any strides, and shares no memory with
            another argument.

    Returns:
        `out`, shaped like `q` with the `dim` of the values, or `(out, lse)`. JAX arrays
        are immutable, so when it appends to them the new `k_cache` and `v_cache` follow.
    """
