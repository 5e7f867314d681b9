"""Linear attention on shards. Only states travel, and no rank waits for another's output."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.functional import pad

import attnkit
from attnkit.distributed._inputs import (
    as_tensor,
    check_call,
    checked_shards,
    refuse_options,
    sum_dtype,
)
from attnkit.distributed._sharding import Layout, Sharding, cut, uncut
from attnkit.distributed._transfers import all_to_all, for_every_rank

_ADVICE = {"cu_seqlens": "a log_gate of -inf on its first token starts a sequence afresh"}


def linear_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    slope: Any = None,
    log_gate: Any = None,
    state: Tensor | None = None,
    scale: float = 1.0,
    group: dist.ProcessGroup | None = None,
    layout: Layout = "zigzag",
    **refused: Any,
) -> tuple[Tensor, Tensor]:
    """`attnkit.linear_attention` on shards, differentiable in the same arrays and results.

    Args:
        q: This rank's tokens, `[batch, seq / ranks, heads, dim]`.
        k: Like `q`.
        v: Like `q`, with any last axis.
        slope: `[heads]`, the same on every rank.
        log_gate: This rank's tokens, `[batch, seq / ranks, heads]`.
        state: `[batch, heads, dim, v_dim]`, before the whole sequence; the same on every rank.
        scale: Any finite number.
        group: The ranks that share the sequence; all of them by default.
        layout: The one given to `shard`.

    Returns:
        `out` for this rank's tokens and, on every rank, the state after the whole sequence.
    """
    refuse_options("linear_attention", refused, _ADVICE)
    sharding = Sharding.of(group, layout)
    q, k, v = checked_shards(sharding, q, k, v)
    options = {"slope": slope, "log_gate": log_gate, "state": state, "scale": scale}
    if sharding.size == 1:
        return attnkit.linear_attention(q, k, v, **options)
    check_call(attnkit.explain_linear, q, k, v, **options)

    # Each of this rank's chunks becomes a batch entry.
    batch, chunks, out_shape = len(q), sharding.chunks_each, v.shape
    q, k, v = (_chunks_as_batch(x, chunks) for x in (q, k, v))
    log_decay = q.new_zeros(q.shape[:-1], dtype=sum_dtype(q))
    if log_gate is not None:
        log_gate = _chunks_as_batch(as_tensor("log_gate", log_gate, q), chunks)
        log_decay = log_decay + log_gate.to(log_decay.dtype)
    if slope is not None:
        slope = as_tensor("slope", slope, q)
        log_decay = log_decay - slope.to(log_decay.dtype)

    # A chunk turns a state S into `kept * S + written`, whatever came before it.
    _, written = attnkit.linear_attention(q.detach(), k, v, slope=slope, log_gate=log_gate)
    kept = log_decay.sum(1).exp()
    kept, written = (x.unflatten(0, (batch, chunks)) for x in (kept, written))
    entering, final_state = _states_between_chunks(sharding, kept, written, state)
    out, _ = attnkit.linear_attention(
        q, k, v, slope=slope, log_gate=log_gate, state=entering.flatten(0, 1), scale=scale
    )
    return out.reshape(out_shape), final_state


def _chunks_as_batch(x: Tensor, chunks: int) -> Tensor:
    return x.reshape(len(x) * chunks, x.shape[1] // chunks, *x.shape[2:])


def _states_between_chunks(
    sharding: Sharding, kept: Tensor, written: Tensor, state: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The state before each of this rank's chunks, and the one after the whole sequence.

    `kept` is `[batch, chunks, heads]` and `written` is `[batch, chunks, heads, dim, v_dim]`. Each
    rank follows a part of every state through all the chunks, so its traffic and memory do not grow
    with the group, as they would if it gathered the states.
    """
    dims = written.shape[-2:]

    def parts_of(states: Tensor) -> Tensor:
        flat = states.flatten(-2)
        return cut(pad(flat, (0, -flat.shape[-1] % sharding.size)), flat.ndim - 1, sharding.size)

    def states_of(parts: Tensor) -> Tensor:
        return torch.unflatten(uncut(parts, parts.ndim - 2)[..., : dims[0] * dims[1]], -1, dims)

    shards = all_to_all(sharding, for_every_rank(sharding, kept[..., None]), parts_of(written))
    kept, written = (sharding.join(x, 1) for x in shards)
    first = torch.zeros_like(written[:, 0]) if state is None else parts_of(state)[sharding.rank]
    states = _scan(kept, written, first)
    entering, final = all_to_all(
        sharding, sharding.split(states[:, :-1], 1), for_every_rank(sharding, states[:, -1])
    )
    return states_of(entering), states_of(final).contiguous()


def _scan(kept: Tensor, written: Tensor, first: Tensor) -> Tensor:
    """`first`, then the state after each chunk along axis 1, in rounds that double their reach.

    Decays are only ever multiplied, so those that are tiny or 0 do no harm.
    """
    states = torch.cat([first[:, None], written], 1)
    reach = 1
    while reach < states.shape[1]:
        # kept[:, i] is what survives from states[:, i] to states[:, i + reach].
        later = torch.addcmul(states[:, reach:], kept, states[:, :-reach])
        states = torch.cat([states[:, :reach], later], 1)
        kept = kept[:, :-reach] * kept[:, reach:]
        reach *= 2
    return states
