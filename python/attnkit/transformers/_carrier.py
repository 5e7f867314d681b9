"""Compact masks in the form of 4-D tensors, which is all that transformers hands on untouched.

A carrier is int32, unlike the boolean and additive masks of users, and says everything with its
shape and values. It therefore survives a move to another device and enters a compiled graph as an
ordinary input.

| shape                         | meaning                                                     |
|-------------------------------|-------------------------------------------------------------|
| `[left + 1, right + 1, 0, 0]` | a band aligned bottom-right; an extent of 0 is no limit     |
| `[B, 1, Sq, 2]`               | the first key and the end of the keys for each query        |
| `[B, 1, Sq + Sk, 2]`          | the same, then for each key whether it is real, not padding |
"""

import torch
from torch import Tensor

from attnkit import masks

Band = tuple[int | None, int | None]


def carry_band(left: int | None, right: int | None, device: torch.device | str) -> Tensor:
    extents = [0 if limit is None else limit + 1 for limit in (left, right)]
    return torch.empty(*extents, 0, 0, dtype=torch.int32, device=device)


def carry_ranges(start: Tensor, end: Tensor, real_keys: Tensor | None) -> Tensor:
    """`start` and `end` are `[B, Sq]`, and `real_keys` is `[B, Sk]`."""
    rows = torch.stack([start, end], dim=-1).int()
    if real_keys is not None:
        rows = torch.cat([rows, real_keys.int()[..., None].expand(-1, -1, 2)], dim=1)
    return rows[:, None]


def band_in(mask: Tensor) -> Band | None:
    if mask.dtype != torch.int32 or mask.shape[2:] != (0, 0):
        return None
    left, right = mask.shape[:2]
    return (left - 1 if left else None), (right - 1 if right else None)


def ranges_in(mask: Tensor, q_len: int, k_len: int) -> masks.Mask:
    if mask.dtype == torch.int32 and mask.ndim == 4 and mask.shape[1] == 1 and mask.shape[3] == 2:
        first, second = mask[:, 0, :, 0], mask[:, 0, :, 1]
        rows = mask.shape[2]
        if rows == 1 or rows == q_len:
            return masks.ranges(first.expand(-1, q_len), second.expand(-1, q_len))
        if rows == q_len + k_len:
            real_keys = masks.dense(first[:, None, None, q_len:] != 0)
            return masks.ranges(first[:, :q_len], second[:, :q_len]) & real_keys
    raise TypeError(
        "attention_mask: expected a boolean or additive mask, or one that attnkit made for "
        f"{q_len} queries and {k_len} keys, got {mask.dtype} in shape {list(mask.shape)}"
    )
