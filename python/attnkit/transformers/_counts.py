"""Reads the mask of a layer with an indexer, which counts the real tokens before each slot.

It is `[B, slots + 1]`, and ends after the last query. A static cache's unwritten slots come first,
as negative numbers.
"""

import torch
from torch import Tensor


def tokens_seen(counts: Tensor, q_len: int) -> Tensor:
    """`[B, Sq]`: the real tokens up to and with each query, or 0 for padding."""
    own = counts[:, -q_len:]
    return own * (own > counts[:, -q_len - 1 : -1])


def slots_seen(counts: Tensor, q_len: int) -> Tensor:
    """`[1, Sq]`: the slots up to and with each query."""
    end = counts.shape[1]
    return torch.arange(end - q_len, end, device=counts.device) + counts[:1, :1]


def by_slot(counts: Tensor) -> Tensor:
    """The counts from slot 0 on. The last one repeats over unwritten slots."""
    places = torch.arange(counts.shape[1], device=counts.device) - counts[0, 0]
    return counts.index_select(1, places.clamp(max=counts.shape[1] - 1))
