"""FlashAttention-3's merge of partial results."""

import torch
from torch import Tensor

from attnkit import merge
from attnkit.compat.flash_attn._arguments import check_axes, check_buffer


def flash_attn_combine(
    out_partial: Tensor,
    lse_partial: Tensor,
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`attnkit.merge` along the first axis.

    Args:
        out_partial: `[splits, batch, seq, heads, dim]`.
        lse_partial: `[splits, batch, seq, heads]`.
        out: Is filled in place and returned. It has the dtype of the result.
        out_dtype: That of `out_partial` by default.

    Returns:
        `out`, and lse of `[batch, seq, heads]`.
    """
    check_axes("out_partial", out_partial, "splits", "batch", "seq", "heads", "dim")
    check_axes("lse_partial", lse_partial, *out_partial.shape[:-1])
    if out_dtype is not None and not out_dtype.is_floating_point:
        raise TypeError(f"out_dtype: expected a float dtype, got {out_dtype}")
    merged, lse = merge(out_partial.unbind(), lse_partial.unbind())
    merged = merged.to(out_dtype or merged.dtype)
    if out is None:
        return merged, lse
    check_buffer("out", out, merged)
    return out.copy_(merged), lse
