"""Decoding from a cache of latents."""

import operator
from typing import ClassVar

from attnkit._frameworks import Array, Arrays
from attnkit._operation import CHECKED, OPERAND, Inference, Input
from attnkit._ops.entry_point import entry_point


class MlaDecode(Inference):
    name = "mla_decode"
    INPUTS: ClassVar = {
        "q": OPERAND,
        "cache": Input(),
        "cache_lens": CHECKED,
        "block_table": CHECKED,
    }
    SETTINGS: ClassVar = {"rank": int, "scale": float, "causal": bool}
    dtype_from = "cache"
    instead = "mla_attention"

    def complete(self, inputs: Arrays) -> None:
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


@entry_point(MlaDecode)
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
