"""The keys that a sparse layer's indexer has chosen, as booleans."""

import torch
from torch import Tensor


def chosen_by_indexer(
    module: object, indices: object, block_indices: object, query: Tensor, k_len: int
) -> Tensor | None:
    """Both are `[B, Sq, count]` or `[B, groups, Sq, count]`. One out of range chooses nothing."""
    keys = None
    if indices is not None:
        keys = _for_each_head(_marked("indices", indices, query, k_len), query)
    if block_indices is None:
        return keys
    blocks = _chosen_blocks(block_indices, module, query, k_len)
    return blocks if keys is None else keys & blocks


def _chosen_blocks(block_indices: object, module: object, query: Tensor, k_len: int) -> Tensor:
    size = getattr(getattr(module, "indexer", None), "block_size", None)
    if not isinstance(size, int):
        raise NotImplementedError(
            "block_indices: expected the layer to give their size as indexer.block_size"
        )
    blocks = _marked("block_indices", block_indices, query, (k_len + size - 1) // size)
    return _for_each_head(blocks.repeat_interleave(size, dim=3)[..., :k_len], query)


def _marked(name: str, indices: object, query: Tensor, count: int) -> Tensor:
    if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
        got = indices.dtype if isinstance(indices, Tensor) else type(indices).__name__
        raise TypeError(f"{name}: expected an int32 or int64 tensor, got {got}")
    batch, heads, q_len, _ = query.shape
    grouped = indices[:, None] if indices.ndim == 3 else indices
    if grouped.ndim != 4 or grouped.shape[::2] != (batch, q_len) or heads % grouped.shape[1]:
        raise ValueError(
            f"{name}: expected shape [{batch}, {q_len}, count], or with an axis for groups of "
            f"the {heads} heads after the first, got {list(indices.shape)}"
        )
    # One more column takes the indices that are out of range.
    columns = torch.where(grouped < 0, count, grouped.clamp(max=count)).long()
    marked = columns.new_zeros((*columns.shape[:3], count + 1), dtype=torch.bool)
    return marked.scatter(3, columns, True)[..., :count]


def _for_each_head(chosen: Tensor, query: Tensor) -> Tensor:
    groups = chosen.shape[1]
    return chosen if groups == 1 else chosen.repeat_interleave(query.shape[1] // groups, dim=1)
