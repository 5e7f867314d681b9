"""The keys that a sparse layer's indexer has chosen, as a selection."""

import functools
import sys
from typing import Any

import torch
from torch import Tensor
from transformers import masking_utils

from attnkit import masks
from attnkit.transformers._lazy import lazy_mask
from attnkit.transformers._models import NAME
from attnkit.transformers._visible import Visible

_MAKER = "build_attention_mask_from_topk"


@functools.cache
def keep_selections_compact() -> None:
    """Sparse layers spread their indices over a dense mask for every name without "flash"."""
    dense: Any = getattr(masking_utils, _MAKER, None)
    if dense is None:
        return

    def mask_from_topk(
        config: Any, topk_indices: Tensor, query_states: Tensor, kv_length: int
    ) -> Any:
        if config._attn_implementation != NAME:
            return dense(config, topk_indices, query_states, kv_length)
        selected = topk_indices[:, None] if topk_indices.ndim == 3 else topk_indices
        shape = *selected.shape[:3], kv_length
        return lazy_mask(shape, query_states.dtype, query_states.device, Visible(selected=selected))

    # Models that are already imported hold the function under its name.
    for name, file in list(sys.modules.items()):
        if name.startswith("transformers.") and getattr(file, "__dict__", {}).get(_MAKER) is dense:
            setattr(file, _MAKER, mask_from_topk)


def selections(
    module: object, indices: object, block_indices: object, q: Tensor, k: Tensor
) -> list[masks.Mask]:
    """Both are `[B, Sq, count]` or `[B, groups, Sq, count]`."""
    parts = []
    if indices is not None:
        parts.append(masks.selected(_by_heads("indices", indices, q, k)))
    if block_indices is not None:
        size = getattr(getattr(module, "indexer", None), "block_size", None)
        if not isinstance(size, int):
            raise NotImplementedError(
                "block_indices: expected the layer to give their size as indexer.block_size"
            )
        parts.append(masks.selected(_by_heads("block_indices", block_indices, q, k), size))
    return parts


def _by_heads(name: str, indices: object, q: Tensor, k: Tensor) -> Tensor:
    """With one slice for all heads, one for each KV head, or one for each head."""
    if not isinstance(indices, Tensor) or indices.dtype not in (torch.int32, torch.int64):
        got = indices.dtype if isinstance(indices, Tensor) else type(indices).__name__
        raise TypeError(f"{name}: expected an int32 or int64 tensor, got {got}")
    batch, q_len, heads, _ = q.shape
    grouped = indices[:, None] if indices.ndim == 3 else indices
    if grouped.ndim != 4 or grouped.shape[::2] != (batch, q_len) or heads % grouped.shape[1]:
        raise ValueError(
            f"{name}: expected shape [{batch}, {q_len}, count], or with an axis for groups of "
            f"the {heads} heads after the first, got {list(indices.shape)}"
        )
    groups, kv_heads = grouped.shape[1], k.shape[2]
    if groups in (1, kv_heads, heads):
        return grouped
    return grouped.repeat_interleave((heads if kv_heads % groups else kv_heads) // groups, dim=1)
