"""Finds the sequences that share a row by their positions, which start again.

transformers does this only without a cache and a padding mask, and otherwise leaves it to its
FlashAttention backends. Their rule holds here: a sequence starts at each of a row's lowest
positions, unless the batch is padded.
"""

import functools
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from attnkit.transformers._models import NAME
from attnkit.transformers._tracing import is_recorded


class WithPositions(NamedTuple):
    """Reaches the mask function in place of `q_offset`, as no argument holds the positions."""

    q_offset: int | Tensor
    positions: Tensor | None  # None if transformers has searched them itself.


@functools.cache
def pass_positions_on() -> None:
    """Many models give their positions to transformers' makers of masks, and to no layer."""
    prepare: Any = getattr(masking_utils, "_preprocess_mask_arguments", None)
    if prepare is None or list(inspect.signature(prepare).parameters)[4:5] != ["position_ids"]:
        return

    def with_positions(*args: Any, **kwargs: Any) -> Any:
        prepared = prepare(*args, **kwargs)
        if len(args) < 5 or len(prepared) != 7:
            return prepared
        config, _, padding_mask, cache, positions = args[:5]
        if config._attn_implementation != NAME or positions is None:
            return prepared
        unread = None if padding_mask is None and cache is None else positions
        return *prepared[:5], WithPositions(prepared[5], unread), prepared[6]

    masking_utils._preprocess_mask_arguments = with_positions


def sequence_ids(
    positions: object, real: Tensor | None, batch: int, length: int, may_wait: bool
) -> Tensor | None:
    """`[batch, length]`, rising along a row. None if every row is known to hold one sequence."""
    if not isinstance(positions, Tensor) or positions.ndim != 2:
        return None
    if positions.shape[1] != length or (positions.shape[0] != 1 and positions.shape[0] != batch):
        return None
    starts = positions == positions.amin(1, keepdim=True)
    starts = starts & ~starts.all(1, keepdim=True)  # Decision Transformer gives every token 0.
    if real is not None:
        starts = starts & real.all()
    if (may_wait or starts.is_cpu) and not is_recorded(starts) and not starts[:, 1:].any():
        return None
    return starts.cumsum(1, dtype=torch.int32).expand(batch, -1)


def may_attend_across(config: object) -> bool:
    """Whether a layer that is not causal may be cross-attention, whose keys have no positions."""
    flags = "is_encoder_decoder", "is_decoder", "add_cross_attention"
    return config is None or any(getattr(config, flag, False) for flag in flags)
