"""Keeps apart the sequences that share a row, going by their offsets or their positions."""

import torch
from torch import Tensor

from attnkit import masks
from attnkit.transformers._tracing import is_recorded
from attnkit.transformers._visible import Visible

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
    offsets: Offsets, batch: int, q_len: int, k_len: int, device: torch.device
) -> masks.Mask:
    of_queries, of_keys = (x.to(device, non_blocking=True) for x in offsets)
    tokens = torch.arange(batch * q_len, device=device).view(batch, q_len)
    following = torch.searchsorted(of_queries, tokens, right=True)
    # Repeating the outer offsets gives an empty range to tokens outside every sequence.
    edges = torch.cat([of_keys[:1], of_keys, of_keys[-1:]])
    earlier_rows = torch.arange(batch, device=device)[:, None] * k_len
    return masks.ranges(edges[following] - earlier_rows, edges[following + 1] - earlier_rows)


def may_attend_across(config: object) -> bool:
    """Whether a layer that is not causal may be cross-attention, whose keys have no positions."""
    flags = "is_encoder_decoder", "is_decoder", "add_cross_attention"
    return config is None or any(getattr(config, flag, False) for flag in flags)


def within_positions(
    positions: object, visible: Visible, use_cache: object, k: Tensor
) -> masks.Mask | None:
    """Finds the packing that transformers leaves to its FlashAttention backends.

    As there, a sequence starts at each of a row's lowest positions, unless the batch is padded.
    """
    if visible.packing == "never" or (visible.packing == "with_cache" and use_cache is False):
        return None
    if not isinstance(positions, Tensor) or positions.ndim != 2:
        return None
    if positions.shape[1] != k.shape[1] or positions.shape[0] not in (1, k.shape[0]):
        return None
    starts = positions == positions.amin(1, keepdim=True)
    if visible.booleans is not None:
        starts = starts & visible.booleans.all()
    # Only on the host does it cost nothing to learn that there is one sequence.
    if starts.is_cpu and not is_recorded(starts) and not starts[:, 1:].any():
        return None
    ids = starts.to(k.device).cumsum(1, dtype=torch.int32)
    return masks.documents(ids.expand(k.shape[0], -1))
