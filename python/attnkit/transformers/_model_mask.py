"""The mask function, which transformers calls once in a forward pass for each kind of layer."""

import sys
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from attnkit.transformers._carrier import carry_band, carry_ranges
from attnkit.transformers._reach import MaskFunction, Reach, reach_of
from attnkit.transformers._tracing import is_recorded


class _Frame(NamedTuple):
    """Where a call's queries and keys are in their sequences."""

    batch: int
    q_len: int
    k_len: int
    q_offset: int | Tensor  # A static cache keeps its length on the device.
    k_offset: int
    device: torch.device | str

    def positions(self) -> Tensor:
        return torch.arange(self.q_len, device=self.device)[None] + self.q_offset

    def ends_together(self) -> bool:
        """Whether the last query is known to be the last key, with no unwritten slots after it."""
        if isinstance(self.q_offset, Tensor):
            return False
        return self.q_offset + self.q_len == self.k_offset + self.k_len


class _Padding(NamedTuple):
    """The real keys lie from `first` to `end`, both `[B, 1]`."""

    first: Tensor
    end: Tensor
    real_keys: Tensor | None  # `[B, Sk]`, if there may be padding between them.


def model_mask(
    *,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **arguments: Any,
) -> Tensor | None:
    """Takes the arguments of `sdpa_mask`. Gives a carrier, booleans, or None to hide nothing."""
    compiling = torch.compiler.is_compiling()
    if not compiling:
        _refuse_own_attention(arguments.get("config"))
    mask = _smallest_form(mask_function, attention_mask, arguments)
    if mask is not None and not compiling and mask.is_inference():
        # A mask keeps its plan only for tensors whose writes PyTorch counts.
        with torch.inference_mode(False):
            return mask.clone()
    return mask


def _smallest_form(
    function: MaskFunction, padding_mask: Tensor | None, arguments: dict[str, Any]
) -> Tensor | None:
    frame = _frame_of(arguments)
    reach = reach_of(function, lambda: frame.positions())
    # Models forbid the skip when they compute with the mask, and so does a one-query step on a
    # static cache, whose booleans are a single row. Packing forbids it for SDPA's sake alone.
    may_skip = arguments.get("allow_is_causal_skip", True) or arguments.get(
        "allow_is_bidirectional_skip", False
    )
    if reach is None or not (may_skip or reach.packed):
        return _booleans(function, padding_mask, arguments)

    padding = None if padding_mask is None else _padding_of(padding_mask, frame)
    left, right = reach.left, reach.right
    if padding is None:
        if left is None and right is None:
            return None
        if frame.ends_together() and not isinstance(left, Tensor) and not isinstance(right, Tensor):
            return carry_band(left, right, frame.device)
    elif padding.real_keys is not None and frame.q_len == 1:
        return _booleans(function, padding_mask, arguments)
    return _ranges(reach, padding, frame)


def _frame_of(arguments: dict[str, Any]) -> _Frame:
    batch, k_len = arguments["batch_size"], arguments["kv_length"]
    k_offset = arguments.get("kv_offset", 0)
    if "q_length" in arguments:
        q_len, q_offset = arguments["q_length"], arguments.get("q_offset", 0)
        return _Frame(batch, q_len, k_len, q_offset, k_offset, arguments.get("device", "cpu"))
    # Early releases of transformers 5 give the queries' positions instead.
    positions = arguments["cache_position"]
    q_len = positions.shape[0]
    q_offset = k_offset if q_len == k_len else positions[0]
    return _Frame(batch, q_len, k_len, q_offset, k_offset, positions.device)


def _padding_of(padding_mask: Tensor, frame: _Frame) -> _Padding | None:
    """None if every key is real. This is the one place that waits for the device."""
    real = padding_mask[:, frame.k_offset : frame.k_offset + frame.k_len].bool()
    # A static cache has more slots than the mask has tokens.
    real = torch.nn.functional.pad(real, (0, frame.k_len - real.shape[1]))
    count, so_far = real.sum(1, keepdim=True), real.cumsum(1)
    first, end = (so_far == 0).sum(1, keepdim=True), (so_far < count).sum(1, keepdim=True) + 1
    if is_recorded(real):
        return _Padding(first, end, real)
    all_real, has_holes = torch.stack([real.all(), (end - first > count).any()]).tolist()
    return None if all_real else _Padding(first, end, real if has_holes else None)


def _ranges(reach: Reach, padding: _Padding | None, frame: _Frame) -> Tensor:
    own_key = frame.positions() - frame.k_offset
    start = torch.zeros_like(own_key) if reach.left is None else own_key - reach.left
    end = (
        torch.full_like(own_key, frame.k_len) if reach.right is None else own_key + reach.right + 1
    )
    if padding is not None:
        start, end = torch.maximum(start, padding.first), torch.minimum(end, padding.end)
    start, end = start.expand(frame.batch, -1), end.expand(frame.batch, -1)
    return carry_ranges(start, end, None if padding is None else padding.real_keys)


def _booleans(
    function: MaskFunction, padding_mask: Tensor | None, arguments: dict[str, Any]
) -> Tensor | None:
    never_skip: dict[str, Any] = {
        "allow_is_causal_skip": False,
        "allow_is_bidirectional_skip": False,
    }
    return masking_utils.sdpa_mask(
        mask_function=function, attention_mask=padding_mask, **(arguments | never_skip)
    )


def _refuse_own_attention(config: Any) -> None:
    """transformers lets any model be built with any registered name, even one it never calls."""
    model_file = sys.modules.get(type(config).__module__.replace(".configuration_", ".modeling_"))
    if (
        model_file is not None
        and ".modeling_" in model_file.__name__
        and not hasattr(model_file, "ALL_ATTENTION_FUNCTIONS")
        and not config.sub_configs
    ):
        raise NotImplementedError(
            f"attn_implementation: {config.model_type} computes attention by itself in this "
            "version of transformers, so it cannot use attnkit"
        )
