"""Keeps apart the sequences that share a row, going by their offsets."""

import torch
from torch import Tensor

from attnkit import masks

# cu_seq_lens_q and cu_seq_lens_k, which count tokens through the whole batch.
Offsets = tuple[Tensor, Tensor]


def offsets_of(of_queries: Tensor | None, of_keys: Tensor | None) -> Offsets | None:
    if of_queries is None:
        if of_keys is not None:
            raise ValueError("cu_seq_lens_q: expected offsets to go with cu_seq_lens_k, got None")
        return None
    offsets = of_queries, of_queries if of_keys is None else of_keys
    for name, array in zip(("cu_seq_lens_q", "cu_seq_lens_k"), offsets, strict=True):
        if not isinstance(array, Tensor) or array.dtype not in (torch.int32, torch.int64):
            got = array.dtype if isinstance(array, Tensor) else type(array).__name__
            raise TypeError(f"{name}: expected an int32 or int64 tensor, got {got}")
        if array.ndim != 1 or array.shape != of_queries.shape or len(array) == 0:
            raise ValueError(f"{name}: expected shape [sequences + 1], got {list(array.shape)}")
    return offsets


def within_offsets(
    offsets: Offsets, q: Tensor, k: Tensor, is_cut: bool, has_mask: bool
) -> masks.Mask:
    batch, q_len, k_len = q.shape[0], q.shape[1], k.shape[1]
    of_queries, of_keys = (x.to(q.device, non_blocking=True) for x in offsets)
    rows = torch.arange(batch, device=q.device)[:, None]
    queries = torch.arange(q_len, device=q.device)
    if (
        is_cut
    ):  # The offsets still count the dropped queries. Those that are left are the last keys.
        tokens = (rows + 1) * k_len - q_len + queries
        return _ranges(torch.searchsorted(of_keys, tokens, right=True), of_keys, rows * k_len)
    following = torch.searchsorted(of_queries, rows * q_len + queries, right=True)
    if k_len <= q_len or not has_mask:
        return _ranges(following, of_keys, rows * k_len)
    # If the offsets count no keys but the queries' own, the others are the mask's concern. They are
    # a cache's empty slots, or summaries of the text as in DeepSeek-V4.
    counted = torch.where((of_queries == of_keys).all(), q_len, k_len)
    uncounted = masks.ranges(counted.expand(q_len), torch.full_like(queries, k_len))
    return _ranges(following, of_keys, rows * counted) | uncounted


def _ranges(following: Tensor, of_keys: Tensor, earlier_rows: Tensor) -> masks.Mask:
    """`following` is the number of the sequence after each query's own."""
    # Repeating the outer offsets gives an empty range to tokens outside every sequence.
    edges = torch.cat([of_keys[:1], of_keys, of_keys[-1:]])
    return masks.ranges(edges[following] - earlier_rows, edges[following + 1] - earlier_rows)
