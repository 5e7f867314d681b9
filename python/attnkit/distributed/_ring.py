"""Ring attention's arguments."""

from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

import attnkit
from attnkit.distributed._inputs import (
    as_tensor,
    check_call,
    checked_shards,
    refuse_options,
    sum_dtype,
)
from attnkit.distributed._ring_operators import ring_forward
from attnkit.distributed._sharding import Layout, Sharding

Window = tuple[int | None, int | None]

_ADVICE = {
    "mask": "use causal, window and document_ids, or ulysses_attention",
    **dict.fromkeys(("cu_seqlens_q", "cu_seqlens_k"), "use document_ids, or ulysses_attention"),
    **dict.fromkeys(("alibi_slopes", "bias", "dropout_p", "seed"), "use ulysses_attention"),
}


def ring_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    *,
    causal: bool = False,
    scale: float | None = None,
    softcap: float | None = None,
    sinks: Any = None,
    window: Window | None = None,
    document_ids: Any = None,
    deterministic: bool = False,
    return_lse: bool = False,
    group: dist.ProcessGroup | None = None,
    layout: Layout = "zigzag",
    **refused: Any,
) -> Any:
    """`attnkit.attention` on shards. Queries stay, while keys and values go round the ranks.

    Positions are those in the whole sequence. `causal`, `window` and `document_ids` intersect.

    Args:
        q: This rank's tokens, `[batch, Sq / ranks, heads, dim]`.
        k: `[batch, Sk / ranks, kv_heads, dim]`, where `kv_heads` divides `heads`.
        v: `[batch, Sk / ranks, kv_heads, v_dim]`.
        causal: Hides keys `j > p`.
        scale: Any finite number; `dim ** -0.5` by default.
        softcap: Replaces a score `s` with `softcap * tanh(s / softcap)`.
        sinks: `[heads]`, the same on every rank; one more logit in each row's denominator.
        window: `(left, right)` shows keys from `p - left` to `p + right`. None is no bound.
        document_ids: `[Sk]` or `[batch, Sk]`, whole on every rank. Rows see only their own run of
            equal ids.
        deterministic: Gives gradients the same bits on every run.
        return_lse: Also returns each row's log-sum-exp, which is differentiable.
        group: The ranks that share the sequence; all of them by default.
        layout: The one given to `shard`.

    Returns:
        `out`, or `(out, lse)`, for this rank's tokens.
    """
    refuse_options("ring_attention", refused, _ADVICE)
    sharding = Sharding.of(group, layout)
    q, k, v = checked_shards(sharding, q, k, v)
    check_call(attnkit.explain, q, k, v, scale=scale, softcap=softcap, sinks=sinks)
    left, right = _checked_window(window)
    out, lse = ring_forward(
        q,
        k,
        v,
        None if sinks is None else as_tensor("sinks", sinks, q).to(sum_dtype(q)),
        None if document_ids is None else _checked_ids(document_ids, q, k, sharding),
        sharding.group_name,
        sharding.zigzag,
        left,
        0 if causal else right,
        scale,
        softcap,
        bool(deterministic),
    )
    return (out, lse) if return_lse else out


def _checked_window(window: Window | None) -> Window:
    if window is None:
        return None, None
    is_pair = isinstance(window, (tuple, list)) and len(window) == 2
    if not is_pair or not all(bound is None or isinstance(bound, int) for bound in window):
        raise TypeError(f"window: expected (left, right), each an integer or None, got {window!r}")
    if any(bound is not None and bound < 0 for bound in window):
        raise ValueError(f"window: expected bounds from 0, or None for no bound, got {window!r}")
    return window


def _checked_ids(document_ids: Any, q: Tensor, k: Tensor, sharding: Sharding) -> Tensor:
    ids, length = as_tensor("document_ids", document_ids, q), k.shape[1] * sharding.size
    if ids.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"document_ids: expected dtype int32 or int64, got {ids.dtype}")
    if ids.shape != (length,) and ids.shape != (len(q), length):
        raise ValueError(
            f"document_ids: expected shape [{length}] or [{len(q)}, {length}], "
            f"for the whole sequence, got shape {list(ids.shape)}"
        )
    if q.shape[1] != k.shape[1]:
        raise ValueError(
            f"q: expected length {k.shape[1]} like k, to go with document_ids, got {q.shape[1]}"
        )
    return ids.to(q.device, non_blocking=q.is_cuda)
