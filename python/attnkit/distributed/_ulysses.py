"""Trades a share of the tokens for a share of the heads, attends, and trades back."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import attnkit
from attnkit.distributed._inputs import as_tensor, check_call, checked_shards
from attnkit.distributed._sharding import Layout, Sharding, cut, uncut
from attnkit.distributed._transfers import all_to_all
from attnkit.masks import Mask

_HEAD_AXES = {"alibi_slopes": -1, "sinks": -1, "bias": -3, "mask": -3}

# Large, so that the ranks' seeds do not meet those of a caller who counts seeds up.
_SEED_STRIDE = 0x1E3779B97F4A7C15


def ulysses_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    return_lse: bool = False,
    group: dist.ProcessGroup | None = None,
    layout: Layout = "zigzag",
    **options: Any,
) -> Any:
    """`attnkit.attention` on shards, where each rank computes some heads of the whole sequence.

    Args:
        q: This rank's tokens, `[batch, seq / ranks, heads, dim]`, or `[tokens / ranks, heads, dim]`
            with `cu_seqlens_q`. The number of ranks divides `heads`.
        k: Likewise, with any number of KV heads that divides `heads`.
        v: Like `k`, with any last axis.
        return_lse: Also returns each row's log-sum-exp, which is differentiable.
        group: The ranks that share the sequence; all of them by default.
        layout: The one given to `shard`.
        **options: Any of `attnkit.attention`. They describe the whole sequence and all the heads,
            and are the same on every rank.

    Returns:
        The results of `attnkit.attention`, for this rank's tokens.
    """
    sharding = Sharding.of(group, layout)
    q, k, v = checked_shards(sharding, q, k, v, packed=options.get("cu_seqlens_q") is not None)
    token_axis, head_axis = q.ndim - 3, q.ndim - 2
    check_call(attnkit.explain, *(_shaped_as_whole(x, sharding) for x in (q, k, v)), **options)
    if q.shape[head_axis] % sharding.size:
        raise ValueError(
            f"q: expected a number of heads that is a multiple of the {sharding.size} ranks, "
            f"got {q.shape[head_axis]} in shape {list(q.shape)}; ring_attention takes any number"
        )
    options = _options_of_rank(options, q, sharding)

    arrays = q, _with_heads_for_all(k, -2, sharding), _with_heads_for_all(v, -2, sharding)
    shards = all_to_all(sharding, *(cut(x, head_axis, sharding.size) for x in arrays))
    q, k, v = (sharding.join(x, token_axis) for x in shards)
    attended = attnkit.attention(q, k, v, return_lse=return_lse, **options)
    results = attended if isinstance(attended, tuple) else [attended]
    by_head = all_to_all(sharding, *(sharding.split(x, token_axis) for x in results))
    results = [uncut(x, head_axis) for x in by_head]
    if options.get("return_max_logit"):
        results[-1] = results[-1].detach()
    return tuple(results) if len(results) > 1 else results[0]


def _shaped_as_whole(x: Tensor, sharding: Sharding) -> Tensor:
    *batch, length, heads, dim = x.shape
    return x.new_empty(dim).expand(*batch, length * sharding.size, heads, dim)


def _with_heads_for_all(x: Tensor, axis: int, sharding: Sharding) -> Tensor:
    """Repeats KV heads the fewest times that lets the ranks share them evenly."""
    copies = sharding.size // math.gcd(int(x.shape[axis]), sharding.size)
    return x if copies == 1 else x.repeat_interleave(copies, axis)


def _options_of_rank(options: dict[str, Any], q: Tensor, sharding: Sharding) -> dict[str, Any]:
    if sharding.size == 1:
        return options

    def own_heads(array: Any, axis: int) -> Tensor:
        """Of an array with a slice for each head or, like a selection's, for each KV head."""
        whole = _with_heads_for_all(as_tensor("mask", array, q), axis, sharding)
        return whole.chunk(sharding.size, axis)[sharding.rank]

    own = dict(options)
    for name, axis in _HEAD_AXES.items():
        value = options.get(name)
        if isinstance(value, Mask):
            own[name] = value.map_heads(own_heads)
        elif value is not None:
            array = as_tensor(name, value, q)
            has_heads = array.ndim >= -axis and array.shape[axis] > 1
            own[name] = own_heads(array, axis) if has_heads else array
    if options.get("dropout_p"):
        # Every rank numbers its heads from 0, so one seed would drop the same scores in each.
        seed = _draw_seed(q) if options.get("seed") is None else int(options["seed"])
        own["seed"] = (seed + sharding.rank * _SEED_STRIDE) % 2**63
    return own


def _draw_seed(q: Tensor) -> int:
    """From the CPU's generator: reading a GPU's would wait for its stream."""
    if q.is_cuda and torch.cuda.is_current_stream_capturing():
        raise NotImplementedError(
            "dropout_p: ulysses_attention draws its seed on the host, "
            "so every replay of a CUDA graph would drop the same scores"
        )
    return int(torch.randint(2**62, (), device="cpu"))
