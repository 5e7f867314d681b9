"""Rotary position embedding of a decoding step, for the drop-ins. It is not public."""

from typing import ClassVar

from attnkit._frameworks import Array, Arrays
from attnkit._operation import Inference, Input, Result
from attnkit._ops.entry_point import entry_point


class RotaryStep(Inference):
    name = "rotary_step"
    INPUTS: ClassVar = dict.fromkeys(
        ("q", "k", "rotary_cos", "rotary_sin", "cache_seqlens"), Input()
    )
    SETTINGS: ClassVar = {"interleaved": bool, "queries_advance": bool}
    RESULTS: ClassVar = dict.fromkeys(("turned_q", "turned_k", "checked_lengths"), Result())
    instead = "flash_attn_func on arrays that are already turned"

    def empty_results(self, inputs: Arrays) -> Arrays:
        q, k, empty = inputs["q"], inputs["k"], self.framework.empty
        return {
            "turned_q": empty(q, q.shape),
            "turned_k": empty(k, k.shape),
            "checked_lengths": empty(q, q.shape[:1], "int64"),
        }


@entry_point(RotaryStep)
def rotary_step(
    q: Array,
    k: Array,
    rotary_cos: Array,
    rotary_sin: Array,
    cache_seqlens: Array,
    *,
    interleaved: bool,
    queries_advance: bool,
) -> Array:
    """Turns the leading pairs of columns of `q` and `k` in fp32, or fp64, and rounds once.

    Args:
        q: `[batch, Sq, heads, dim]`.
        k: `[batch, new, kv_heads, dim]`. Key `n` takes position `cache_seqlens + n`.
        rotary_cos: `[positions, pairs]`.
        rotary_sin: The sines that go with it.
        cache_seqlens: `[batch]`. Positions outside the tables take their nearest row.
        interleaved: Pairs neighbouring columns, and not the halves of the turned ones.
        queries_advance: Queries take positions as keys do. If not, all take `cache_seqlens`.

    Returns:
        `(q, k, cache_seqlens)`. A length is -1 where the step runs off the end of the tables, so
        that a call on a cache fails that sequence.
    """
