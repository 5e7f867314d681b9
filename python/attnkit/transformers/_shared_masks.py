"""Turns the tensor that a model's layers all receive into one Mask, so that they share its plan."""

from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from attnkit import masks
from attnkit.transformers._carrier import band_in, ranges_in
from attnkit.transformers._tracing import is_recorded

# cu_seq_lens_q and cu_seq_lens_k, which count tokens through the whole batch.
Offsets = tuple[Tensor, Tensor]


class _Kept(NamedTuple):
    state: Hashable
    mask: masks.Mask
    offsets: Offsets | None  # Holding them keeps their ids from being reused.


_kept = WeakIdKeyDictionary()


def shared_mask(
    tensor: Tensor, offsets: Offsets | None, batch: int, q_len: int, k_len: int
) -> masks.Mask:
    """What `tensor` shows, within the sequences of `offsets`. It lives as long as `tensor`."""
    if is_recorded(tensor) or tensor.is_inference():
        return _mask_of(tensor, offsets, batch, q_len, k_len)

    state = (batch, q_len, k_len, *map(_version_of, (tensor, *(offsets or ()))))
    kept: _Kept | None = _kept.get(tensor)
    if kept is None or kept.state != state:
        # A mask keeps no plan for tensors that were made in inference mode.
        with torch.inference_mode(False):
            mask = _mask_of(tensor, offsets, batch, q_len, k_len)
        kept = _kept[tensor] = _Kept(state, mask, offsets)
    return kept.mask


def _version_of(tensor: Tensor) -> Hashable:
    # Writes to an inference tensor are not counted, so it never equals its earlier self.
    return object() if tensor.is_inference() else (id(tensor), tensor._version)


def _mask_of(
    tensor: Tensor, offsets: Offsets | None, batch: int, q_len: int, k_len: int
) -> masks.Mask:
    # A mask that held the tensor itself, or a view of it, would keep both alive for ever.
    tensor = tensor.detach()
    if tensor.dtype == torch.bool:
        mask = masks.dense(tensor)
    elif tensor.is_floating_point():
        mask = masks.dense(~(tensor <= torch.finfo(tensor.dtype).min))
    elif (band := band_in(tensor)) is not None:
        mask = masks.window(*band)
    else:
        mask = ranges_in(tensor, q_len, k_len)
    if offsets is None:
        return mask
    return mask & _own_sequence(offsets, batch, q_len, k_len, tensor.device)


def _own_sequence(
    offsets: Offsets, batch: int, q_len: int, k_len: int, device: torch.device
) -> masks.Mask:
    of_queries, of_keys = (x.to(device, non_blocking=True) for x in offsets)
    tokens = torch.arange(batch * q_len, device=device).view(batch, q_len)
    following = torch.searchsorted(of_queries, tokens, right=True)
    # Repeating the outer offsets gives an empty range to tokens outside every sequence.
    edges = torch.cat([of_keys[:1], of_keys, of_keys[-1:]])
    earlier_rows = torch.arange(batch, device=device)[:, None] * k_len
    return masks.ranges(edges[following] - earlier_rows, edges[following + 1] - earlier_rows)
