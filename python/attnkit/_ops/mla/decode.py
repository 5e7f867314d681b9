"""Decoding from a cache of latents."""

import operator
from typing import ClassVar

from attnkit._frameworks import Array, Arrays
from attnkit._frameworks.axes import BATCH, SHARED, TOKENS
from attnkit._operation import OPERAND, PER_HEAD, Input, checked
from attnkit._ops.decoding import Decoding
from attnkit._ops.entry_point import entry_point
from attnkit._ops.into_out import IntoOut
from attnkit.masks import Mask


class MlaDecode(Decoding):
    name = "mla_decode"
    INPUTS: ClassVar = {
        "q": OPERAND,
        "cache": Input(axes=BATCH),
        "cache_lens": checked(BATCH),
        "block_table": checked(BATCH),
        "sinks": PER_HEAD,
        "cu_seqlens_q": checked(SHARED),
        "cache_scale": checked(SHARED),
        "out": Input(axes=TOKENS),
    }
    SETTINGS: ClassVar = {"rank": int, "scale": float, "causal": bool, "cache_scale": float | None}
    dtype_from = "cache"
    instead = "mla_attention"

    def complete(self, inputs: Arrays) -> None:
        Decoding.complete(self, inputs)
        rank = self.settings["rank"]
        try:
            self.settings["rank"] = operator.index(rank)
        except TypeError:
            raise TypeError(f"rank: expected an integer, got {type(rank).__name__}") from None

    def empty_results(self, inputs: Arrays) -> Arrays:
        q, rank = inputs["q"], self.settings["rank"]
        # The native call refuses a rank out of range, which must not fail the allocation first.
        width = rank if q.ndim and 0 < rank <= q.shape[-1] else 0
        return self.empty_out_and_lse(q, (width,))


class MlaDecodeIntoOut(IntoOut, MlaDecode):
    name = "mla_decode_out"
    function = "mla_decode"
    written = ("out",)


@entry_point(MlaDecode, variant=lambda out: MlaDecode if out is None else MlaDecodeIntoOut)
def mla_decode(
    q: Array,
    cache: Array,
    cache_lens: Array,
    *,
    rank: int,
    scale: float,
    block_table: Array | None = None,
    causal: bool | None = None,
    return_lse: bool = False,
    mask: Mask | Array | None = None,
    sinks: Array | None = None,
    cu_seqlens_q: Array | None = None,
    cache_scale: float | Array | None = None,
    out: Array | None = None,
) -> Array:
    """Attends to cached latents, each read once as both key and value. It has no gradients.

    Unused slots, bad lengths and bad page ids are as in `attention_with_cache`.

    Args:
        q: `[batch, Sq, heads, rank + rope_dim]`: the queries times `w_up_k`, then their RoPE part.
            `[tokens, heads, rank + rope_dim]` with `cu_seqlens_q`.
        cache: `[batch, capacity, rank + rope_dim]`, or `[pages, page_size, rank + rope_dim]` with
            `block_table`: each token's latent, then its RoPE key. It has the dtype of `q`, or is
            fp8 e4m3 under 16-bit queries.
        cache_lens: `[batch]`, counting the queries' own tokens, which the caller has written.
        rank: How many of the cache's columns are the latent.
        scale: The model's, usually `(dim + rope_dim) ** -0.5` for its unabsorbed head dimension.
        block_table: `[batch, max_pages]`, each sequence's page ids in order.
        causal: Hides keys after the query's own position. True by default, but it must be given
            with `masks.prefix_lm`.
        return_lse: Also returns each row's log-sum-exp.
        mask: As in `attention_with_cache`.
        sinks: As in `attention`.
        cu_seqlens_q: `[batch + 1]` offsets of each sequence's queries along the token axis.
        cache_scale: An fp8 cache holds whole rows divided by this number, or array of one number.
        out: Is filled in place and returned. It may have any strides, and shares no memory with
            another argument.

    Returns:
        `out`, shaped like `q` with `rank` columns and still to be multiplied by `w_up_v`, or
        `(out, lse)`.
    """
