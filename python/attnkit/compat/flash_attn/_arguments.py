"""Translates the arguments and results that FlashAttention's functions have in common."""

import itertools
import numbers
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
        "causal": bool(causal),  # on a cache, None would mean true
        "mask": window,
        "scale": softmax_scale,
        "softcap": None if not softcap or softcap < 0 else softcap,
        "alibi_slopes": alibi_slopes,
    }


def narrow(options: dict[str, Any], mask: masks.Mask) -> None:
    options["mask"] = mask if options["mask"] is None else mask & options["mask"]


def drops(dropout_p: float) -> bool:
    """diffusers asks for lse with a chance of 1e-30, which changes no probability."""
    return 1 - dropout_p != 1


def check_probs(wanted: bool, dropout_p: float, name: str = "return_attn_probs") -> None:
    if wanted and drops(dropout_p):
        raise NotImplementedError(
            f"{name}: the matrix of dropped probabilities is never formed, so it needs "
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


def check_like(name: str, tensor: Tensor, like: Tensor) -> None:
    check_device(name, tensor, like)
    if tensor.dtype != like.dtype:
        raise TypeError(f"{name}: expected dtype {like.dtype}, got {tensor.dtype}")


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


def check_longest(name: str, bound: int | Tensor, offsets: Tensor, step: int = 1) -> None:
    """Only every `step`-th sequence counts."""
    if not isinstance(bound, (int, Tensor, torch.SymInt, numbers.Integral)):
        raise TypeError(f"{name}: expected an integer, got {type(bound).__name__}")
    if is_readable(offsets):
        lengths = [end - begin for begin, end in itertools.pairwise(offsets.tolist())]
        longest = max(lengths[::step], default=0)
        if bound < longest:
            raise ValueError(
                f"{name}: expected at least the longest sequence's {longest}, got {int(bound)}"
            )


def fixes_splits(num_splits: int) -> bool:
    if not isinstance(num_splits, (int, numbers.Integral)) or num_splits < 0:
        raise ValueError(f"num_splits: expected an integer of at least 0, got {num_splits!r}")
    return num_splits > 0


def check_buffer(name: str, buffer: Tensor, like: Tensor) -> None:
    """For an array that a result is copied to, as `copy_` would broadcast, round or upload."""
    check_axes(name, buffer, *like.shape)
    check_like(name, buffer, like)


def unpack(name: str, packed: Tensor, *axes: str | int) -> tuple[Tensor, ...]:
    """`axes` are those before the heads, and end with the number of parts."""
    check_axes(name, packed, *axes, "heads", "dim")
    # Its gradient is one stack. Indexing each part would fill and add a whole array for each.
    return packed.unbind(-3)
