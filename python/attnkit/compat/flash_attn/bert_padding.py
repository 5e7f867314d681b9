"""Moves tokens between a padded batch and the packed layout.

The two `unpad_` functions wait for the device, as the shapes of their results depend on the mask.
"""

import torch
from torch import Tensor

from attnkit.compat.flash_attn._arguments import check_axes

__all__ = [
    "IndexFirstAxis",
    "IndexFirstAxisResidual",
    "IndexPutFirstAxis",
    "index_first_axis",
    "index_first_axis_residual",
    "index_put_first_axis",
    "pad_input",
    "unpad_input",
    "unpad_input_for_concatenated_sequences",
]


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """`input[indices]`."""
    return input.index_select(0, indices)


def index_first_axis_residual(input: Tensor, indices: Tensor) -> tuple[Tensor, Tensor]:
    """`input[indices]`, and `input` itself."""
    return index_first_axis(input, indices), input


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """`first_axis_dim` rows, which are `values` at `indices` and 0 elsewhere."""
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_put_((indices,), values)


# FlashAttention's are autograd functions, which programs also call by `apply`.
class IndexFirstAxis:
    apply = staticmethod(index_first_axis)


class IndexFirstAxisResidual:
    apply = staticmethod(index_first_axis_residual)


class IndexPutFirstAxis:
    apply = staticmethod(index_put_first_axis)


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Undoes `unpad_input`: gives `[batch, seqlen, ...]`, with 0 for padding."""
    padded = index_put_first_axis(hidden_states, indices, batch * seqlen)
    return padded.view(batch, seqlen, *hidden_states.shape[1:])


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Packs the tokens of `[batch, seq, ...]` at which either `[batch, seq]` mask is not 0.

    Returns:
        The tokens; their indices along `batch * seq`; `cu_seqlens`; the longest sequence's length;
        and `seqused`, how many tokens of each sequence `attention_mask` alone keeps.
    """
    check_axes("attention_mask", attention_mask, *hidden_states.shape[:2])
    used = kept = attention_mask != 0
    if unused_mask is not None:
        check_axes("unused_mask", unused_mask, *used.shape)
        kept = used | (unused_mask != 0)
    return *_pack(hidden_states, kept, kept.sum(1)), used.sum(1, dtype=torch.int32)


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """The first four results of `unpad_input`, for rows that each hold several sequences.

    Each row of `attention_mask_in_length`, `[batch, seq]`, lists their lengths and then zeros.
    """
    lengths = attention_mask_in_length
    check_axes("attention_mask_in_length", lengths, *hidden_states.shape[:2])
    kept = torch.arange(lengths.shape[1], device=lengths.device) < lengths.sum(1, keepdim=True)
    return _pack(hidden_states, kept, lengths[lengths != 0])


def _pack(padded: Tensor, kept: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    indices = kept.flatten().nonzero()[:, 0]
    after_zero = torch.nn.functional.pad(lengths, (1, 0))
    offsets = after_zero.cumsum(0, dtype=torch.int32)
    return index_first_axis(padded.flatten(0, 1), indices), indices, offsets, int(after_zero.max())
