"""`top_keys` in place of the indexers that score all pairs of tokens.

Their cached keys leave padding out, so a key is known by its rank among a row's real tokens.
"""

from types import ModuleType
from typing import Any

import torch
from torch import Tensor

import attnkit
from attnkit._torch.internals import assert_async
from attnkit.transformers._counts import by_slot, tokens_seen
from attnkit.transformers._packing import Packing


@torch.no_grad()
def choose_tokens(
    file: ModuleType,
    rotate: Any,
    indexer: Any,
    *,
    hidden_states: Tensor,
    q_resid: Tensor,
    position_embeddings: tuple[Tensor, Tensor],
    attention_mask: Tensor,
    cache: Any = None,
    attnkit_packing: Packing | None = None,
    **_: object,
) -> Tensor:
    """DeepSeek-V3.2's. `rotate` is the RoPE that it gives the first columns."""
    counts, q_len, turned = attention_mask, hidden_states.shape[1], indexer.qk_rope_head_dim
    q, k, weights = _projections(indexer, hidden_states, q_resid)
    q_rope, k_rope = rotate(
        q[..., :turned], k[:, :, None, :turned], *position_embeddings, unsqueeze_dim=2
    )
    q = torch.cat([q_rope, q[..., turned:]], -1)
    k = file.prepare_indexer_keys(torch.cat([k_rope[:, :, 0], k[..., turned:]], -1), counts)
    if cache is not None:
        k = cache.update_compressed_states(k, indexer.layer_idx, counts, q_len)

    end = tokens_seen(counts, q_len)
    start, rows = torch.zeros_like(end), torch.arange(len(end), device=end.device)[:, None]
    if attnkit_packing is not None:
        first = attnkit_packing.first.long()
        start = counts[:, -q_len - 1 :].gather(1, first) * (first > 0)
    ranks = _top_in_ranges(q, k, weights, indexer.index_topk, rows, start, end)
    return _slots_of(ranks, counts)


@torch.no_grad()
def choose_pools(
    file: ModuleType,
    indexer: Any,
    *,
    hidden_states: Tensor,
    q_resid: Tensor,
    attention_mask: Tensor,
    cache: Any = None,
    attnkit_packing: Packing | None = None,
    **_: object,
) -> Tensor:
    """That of `glm5_next`, where one key stands for a pool of consecutive tokens."""
    if attnkit_packing is not None:
        message = "the indexer pools keys across packed sequences: pad the batch instead"
        assert_async((attnkit_packing.first == 0).all(), message)
    counts, q_len, size = attention_mask, hidden_states.shape[1], indexer.index_kpool
    q, k, weights = _projections(indexer, hidden_states, q_resid)
    gated = torch.cat([k, hidden_states @ indexer.index_kpool_compress_gate.T], -1)
    tail = None if cache is None else cache.get_compression_tail(indexer.layer_idx)
    pools, tail = file.prepare_compression_groups(gated, counts, size, tail)
    members, gates = pools.chunk(2, -1)
    shares = (gates.float() + indexer.index_kpool_compress_ape).softmax(2)
    k = (members * shares.to(members.dtype)).sum(2)
    if cache is not None:
        kept = {"group_size": size, "tail": tail, "groups": pools}
        k = cache.update_compressed_states(k, indexer.layer_idx, counts, q_len, **kept)

    # Queries `size` apart see one pool more each, so each such lane is causal on its own keys.
    seen, lanes = tokens_seen(counts, q_len), min(size, q_len)
    lane = (seen - counts[:, -q_len - 1, None] - 1) % size
    rows = torch.arange(len(seen), device=seen.device)[:, None] * lanes + lane
    k, complete = k[:, None].expand(-1, lanes, -1, -1).flatten(0, 1), seen // size
    start, count = torch.zeros_like(seen), indexer.index_topk // size
    chosen = _top_in_ranges(q, k, weights, count, rows, start, complete)

    within = torch.arange(size, device=seen.device)
    ranks = (chosen[..., None] * size + within).flatten(2)
    if indexer.index_kpool_always_select_tail:
        rest = (complete * size)[..., None] + within[:-1]
        ranks = torch.cat([ranks, torch.where(rest < seen[..., None], rest, -1)], -1)
    return _slots_of(ranks, counts)


def _projections(indexer: Any, states: Tensor, q_resid: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The model also scales the scores by positive constants, which change no choice."""
    q = indexer.wq_b(q_resid).unflatten(-1, (indexer.n_heads, -1))
    weights = indexer.weights_proj(states.to(indexer.weights_proj.weight.dtype))
    return q, indexer.k_norm(indexer.wk(states)), weights


def _top_in_ranges(
    q: Tensor, k: Tensor, weights: Tensor, count: int, rows: Tensor, start: Tensor, end: Tensor
) -> Tensor:
    """`[B, Sq, count]`: each query's best of `k[rows, start:end]`, and then negative numbers.

    The queries of one start have consecutive ends, so they make a causal sequence. Only the device
    knows how many there are, so each query gets two entries of offsets. The last one of a sequence
    describes it, the others are empty, and the entries between them skip unused keys.
    """
    shape, all_keys, row_start = end.shape, k.shape[0] * k.shape[1], rows * k.shape[1]
    sees_any = end > start
    ends, order = torch.where(sees_any, row_start + end, all_keys + 1).flatten().sort()
    starts = torch.where(sees_any, row_start + start, all_keys).flatten()[order]
    first, after = (torch.searchsorted(starts, starts, right=right) for right in (False, True))
    is_last = after == torch.arange(1, len(order) + 1, device=order.device)

    def offsets(begin: Tensor, stop: Tensor) -> Tensor:
        return torch.stack([begin, torch.where(is_last, stop, begin)], 1).flatten().int()

    dtype = torch.promote_types(q.dtype, k.dtype)
    chosen = attnkit.top_keys(
        q.flatten(0, 1)[order].to(dtype),
        k.flatten(0, 1).to(dtype),
        weights.flatten(0, 1)[order],
        count,
        cu_seqlens_q=offsets(first, after),
        cu_seqlens_k=offsets(starts, ends.clamp(max=all_keys)),
    )[0]
    chosen = torch.empty_like(chosen).index_copy_(0, order, chosen).view(*shape, count)
    return torch.where(chosen < 0, -1, chosen + start[..., None].int())


def _slots_of(ranks: Tensor, counts: Tensor) -> Tensor:
    """A negative rank gives -1."""
    slots = torch.searchsorted(
        by_slot(counts).int(), ranks.flatten(1).int(), right=True, out_int32=True
    )
    return slots.view(ranks.shape) - 1
