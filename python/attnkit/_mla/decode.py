"""Decoding from a cache of latents."""

import operator
from collections.abc import Sequence
from typing import Any, ClassVar

from attnkit._frameworks import Array, framework_of
from attnkit._host_values import check_host_values
from attnkit._operation import Inference


class MlaStep(Inference):
    """The inputs, then the settings, follow `MlaDecodeCall` in src/binding/export_mla.cpp."""

    __slots__ = ()

    name = "mla_decode"
    instead = "mla_attention"
    input_names = "q", "cache", "cache_lens", "block_table"
    setting_types: ClassVar = {"rank": int, "scale": float, "causal": bool}

    def empty_results(self, inputs: Sequence[Array], with_lse: bool = True) -> tuple[Array, ...]:
        q, rank = inputs[0], self.settings[0]
        # The native call refuses a rank out of range, which must not fail the allocation first.
        width = rank if q.ndim and 0 < rank <= q.shape[-1] else 0
        return self.framework.empty_out_and_lse(q, (width,), with_lse)

    def forward(self, inputs: Sequence[Array], with_lse: bool = True) -> tuple[Array, ...]:
        results = self.empty_results(inputs, with_lse)
        self.framework.call("mla_decode", *inputs, *self.settings, *results)
        return results

    def explain(self, inputs: Sequence[Array]) -> str:
        return str(self.framework.call("explain_mla_decode", *inputs, *self.settings))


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
    call, inputs = _describe(q, cache, cache_lens, rank, scale, block_table, causal)
    results = call.framework.run(call, inputs, return_lse)
    return results if return_lse else results[0]


def explain_mla_decode(q: Array, cache: Array, cache_lens: Array, **options: Any) -> str:
    """As `explain`, for `mla_decode` with the same arguments."""
    options.pop("return_lse", None)
    call, inputs = _describe(q, cache, cache_lens, **options)
    return call.framework.explain(call, inputs)


def _describe(
    q: Array,
    cache: Array,
    cache_lens: Array,
    rank: int,
    scale: float,
    block_table: Array | None = None,
    causal: bool = True,
) -> tuple[MlaStep, tuple[Array, ...]]:
    framework = framework_of("q", q)
    try:
        rank = operator.index(rank)
    except TypeError:
        raise TypeError(f"rank: expected an integer, got {type(rank).__name__}") from None
    q, cache = framework.adopt("q", q), framework.adopt("cache", cache)
    inputs = (
        *framework.autocast((q,), cache),
        cache,
        framework.place("cache_lens", cache_lens, q),
        None if block_table is None else framework.place("block_table", block_table, q),
    )
    call = MlaStep(framework, (rank, scale, bool(causal)))
    if framework.uploads_for(q):
        check_host_values(call, inputs, {2: cache_lens, 3: block_table})
    return call, inputs
