"""Trials of the operations on KV caches and latent caches."""

from collections.abc import Sequence

import numpy as np

import attnkit
from attnkit._frameworks import Array
from attnkit._trials import softmax
from attnkit._trials.trial import (
    BATCH,
    DIM,
    HEADS,
    RANK,
    ROPE_DIM,
    TOKENS,
    HostArray,
    Trial,
    with_pools,
)

_PAGE, _PAGES = 16, 20  # of each sequence
_POOL = BATCH * _PAGES, _PAGE, HEADS, DIM
_LATENTS = {"rank": RANK, "scale": (RANK + ROPE_DIM) ** -0.5}


def _draw_lengths(random: np.random.Generator) -> HostArray:
    return random.integers(1, TOKENS, BATCH, np.int32)


def _up_to(lengths: HostArray, capacity: int) -> HostArray:
    return np.arange(capacity) < lengths[:, None, None, None]


def _draw_write(random: np.random.Generator) -> Sequence[HostArray]:
    slots = random.permutation(_POOL[0] * _PAGE)[:TOKENS].astype(np.int32)
    tokens = random.standard_normal((2, TOKENS, HEADS, DIM))
    return *random.standard_normal((2, *_POOL)), *tokens, slots


def _exact_write(*arrays: HostArray) -> Sequence[HostArray]:
    k_cache, v_cache, k, v, slots = arrays
    places = divmod(slots, _PAGE)
    k_cache[places], v_cache[places] = k, v
    return k_cache, v_cache


def _draw_step(random: np.random.Generator) -> Sequence[HostArray]:
    q = random.standard_normal((BATCH, 1, 4 * HEADS, DIM))
    table = random.permutation(_POOL[0]).reshape(BATCH, _PAGES).astype(np.int32)
    tokens = random.standard_normal((2, BATCH, 1, HEADS, DIM))
    return q, *random.standard_normal((2, *_POOL)), _draw_lengths(random), *tokens, table


def _run_step(*arrays: Array) -> Sequence[Array]:
    *inputs, k, v, table = arrays
    result = attnkit.attention_with_cache(*inputs, k=k, v=v, block_table=table)
    return with_pools(result, *inputs[1:3])


def _exact_step(*arrays: HostArray) -> Sequence[HostArray]:
    q, k_cache, v_cache, lengths, k, v, table = arrays
    slots = table[range(BATCH), lengths // _PAGE] * _PAGE + lengths % _PAGE
    pools = _exact_write(k_cache, v_cache, k[:, 0], v[:, 0], slots)
    k, v = (pool[table].reshape(BATCH, -1, HEADS, DIM) for pool in pools)
    return softmax.output(q, k, v, _up_to(lengths + 1, k.shape[1])), *pools


def _draw_latent_step(random: np.random.Generator) -> Sequence[HostArray]:
    q = random.standard_normal((BATCH, 1, 16, RANK + ROPE_DIM))
    return q, random.standard_normal((BATCH, TOKENS, RANK + ROPE_DIM)), _draw_lengths(random)


def _exact_latent_step(q: HostArray, cache: HostArray, lengths: HostArray) -> Sequence[HostArray]:
    k = cache[:, :, None]
    return [softmax.output(q, k, k[..., :RANK], _up_to(lengths, TOKENS))]


TRIALS = (
    Trial(
        "Writing to a KV cache",
        _draw_write,
        lambda *arrays: with_pools(attnkit.write_cache(*arrays), *arrays[:2]),
        _exact_write,
    ),
    Trial(
        "Decoding from a paged KV cache",
        _draw_step,
        _run_step,
        _exact_step,
        lambda *arrays: attnkit.explain_with_cache(
            *arrays[:4], k=arrays[4], v=arrays[5], block_table=arrays[6]
        ),
    ),
    Trial(
        "Latent decoding",
        _draw_latent_step,
        lambda *arrays: [attnkit.mla_decode(*arrays, **_LATENTS)],
        _exact_latent_step,
        lambda *arrays: attnkit.explain_mla_decode(*arrays, **_LATENTS),
    ),
)
