"""Translates the arguments and results that FlashAttention's functions have in common."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from attnkit import masks

Indices = Tensor | Sequence[int]


def score_options(
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int],
    softcap: float,
    alibi_slopes: Tensor | None,
) -> dict[str, Any]:
    """The keywords that `attention` and `attention_with_cache` share."""
    try:
        left, right = window_size
        left, right = operator.index(left), operator.index(right)
    except (TypeError, ValueError):
        raise TypeError(
            f"window_size: expected two integers (left, right), got {window_size!r}"
        ) from None
    window = None
    if left >= 0 or (right >= 0 and not causal):
        window = masks.window(left if left >= 0 else None, right if right >= 0 else None)
    return {
        "causal": causal,
        "mask": window,
        "scale": softmax_scale,
        "softcap": None if not softcap or softcap < 0 else softcap,
        "alibi_slopes": alibi_slopes,
    }


def check_probs(return_attn_probs: bool, dropout_p: float) -> None:
    if return_attn_probs and dropout_p != 0:
        raise NotImplementedError(
            "return_attn_probs: the matrix of dropped probabilities is never formed, so it needs "
            f"dropout_p=0, got {dropout_p}"
        )


def heads_first(lse: Tensor) -> Tensor:
    return lse.mT.contiguous()


def with_probs(out: Tensor, lse: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Without dropout, FlashAttention's matrix of probabilities is empty too."""
    return out, heads_first(lse), out.new_empty(0)


def check_axes(name: str, tensor: object, *axes: str | int) -> None:
    """A number among `axes` is a required extent; a name allows any."""
    if not isinstance(tensor, Tensor):
        raise TypeError(f"{name}: expected a PyTorch tensor, got {type(tensor).__name__}")
    shape = tensor.shape
    if len(shape) == len(axes):
        for axis, extent in zip(axes, shape, strict=True):
            if not isinstance(axis, str) and axis != extent:
                break
        else:
            return
    raise ValueError(
        f"{name}: expected shape [{', '.join(map(str, axes))}], got shape {list(shape)}"
    )


def check_device(name: str, tensor: Tensor, q: Tensor) -> None:
    if tensor.device != q.device:
        raise ValueError(f"{name}: expected device {q.device} like q, got {tensor.device}")


def indices(name: str, values: Any, q: Tensor, *axes: str | int) -> Tensor:
    tensor: Tensor = torch.tensor(values) if isinstance(values, (list, tuple)) else values
    check_axes(name, tensor, *axes)
    if tensor.dtype not in (torch.int32, torch.int64):
        raise TypeError(f"{name}: expected dtype int32 or int64, got {tensor.dtype}")
    check_device(name, tensor, q)
    return tensor


def is_readable(tensor: Tensor) -> bool:
    """Whether Python can see its values without waiting for a device or breaking a trace."""
    return tensor.is_cpu and not torch.compiler.is_compiling()


def unpack(name: str, packed: Tensor, *axes: str | int) -> tuple[Tensor, ...]:
    """`axes` are those before the heads, and end with the number of parts."""
    check_axes(name, packed, *axes, "heads", "dim")
    # Its gradient is one stack. Indexing each part would fill and add a whole array for each.
    return packed.unbind(-3)
