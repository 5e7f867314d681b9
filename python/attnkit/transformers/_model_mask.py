"""The mask function, which transformers calls once in a forward pass for each kind of layer."""

from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers import masking_utils

from attnkit.transformers._lazy import lazy_mask
from attnkit.transformers._models import needs_none, refuse_own_attention
from attnkit.transformers._positions import WithPositions, may_attend_across, sequence_ids
from attnkit.transformers._reach import MaskFunction, Reach, reach_inside, reach_of
from attnkit.transformers._tracing import is_recorded
from attnkit.transformers._visible import Visible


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

    def is_whole(self) -> bool:
        """Whether there are several queries, and no keys but theirs."""
        return self.q_len > 1 and self.q_len == self.k_len and self.k_offset == 0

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
    is_certain: bool  # Otherwise the mask was not read, and every key may be real.


def model_mask(
    *,
    mask_function: MaskFunction = masking_utils.causal_mask_function,
    attention_mask: Tensor | None = None,
    **arguments: Any,
) -> Tensor | None:
    """Takes the arguments of `eager_mask`, and gives a lazy form of its result.

    It avoids None, as a layer's own `is_causal` would then count, which some have wrong.
    """
    if not torch.compiler.is_compiling():
        refuse_own_attention(arguments.get("config"))
    told, ids = arguments.get("q_offset"), None
    if isinstance(told, WithPositions):
        arguments["q_offset"] = told.q_offset
    frame = _frame_of(arguments)
    if isinstance(told, WithPositions) and frame.is_whole():
        ids = sequence_ids(told.positions, attention_mask, frame.batch, frame.q_len, may_wait=True)

    visible = _smallest_form(mask_function, attention_mask, ids, frame, arguments)
    if needs_none(arguments.get("config")) and visible.hides_nothing():
        return None
    if isinstance(told, WithPositions):
        visible = visible._replace(may_be_packed=False)
    shape = frame.batch, 1, frame.q_len, frame.k_len
    return lazy_mask(shape, arguments.get("dtype", torch.float32), frame.device, visible)


def _smallest_form(
    function: MaskFunction,
    padding_mask: Tensor | None,
    ids: Tensor | None,
    frame: _Frame,
    arguments: dict[str, Any],
) -> Visible:
    if ids is None:
        reach = reach_of(function, lambda: frame.positions())
    else:
        ids = ids.to(frame.device)
        reach = reach_inside(ids, function, frame.positions())
        function = masking_utils.and_masks(
            function, masking_utils.packed_sequence_mask_function(ids)
        )
    # Where transformers forbids a skip, as in a step on a static cache, `sdpa` does not wait.
    may_wait = arguments.get("allow_is_causal_skip", True) or arguments.get(
        "allow_is_bidirectional_skip", False
    )
    if reach is None or (frame.q_len == 1 and not may_wait):
        may_be_packed = _may_be_packed(Reach(), None, frame, arguments.get("config"))
        return _booleans(function, padding_mask, arguments)._replace(may_be_packed=may_be_packed)

    padding = None if padding_mask is None else _padding_of(padding_mask, frame, may_wait)
    left, right = reach.left, reach.right
    may_be_packed = _may_be_packed(reach, padding, frame, arguments.get("config"))
    if padding is None:
        if left is None and right is None:
            return Visible(may_be_packed=may_be_packed)
        if frame.ends_together() and not isinstance(left, Tensor) and not isinstance(right, Tensor):
            return Visible((left, right), may_be_packed=may_be_packed)
    elif padding.real_keys is not None and frame.q_len == 1:
        return _booleans(function, padding_mask, arguments)
    return _ranges(reach, padding, frame)._replace(may_be_packed=may_be_packed)


def _may_be_packed(reach: Reach, padding: _Padding | None, frame: _Frame, config: Any) -> bool:
    if reach.packed or (padding is not None and padding.is_certain) or not frame.is_whole():
        return False
    return reach.right is not None or not may_attend_across(config)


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


def _padding_of(padding_mask: Tensor, frame: _Frame, may_wait: bool) -> _Padding | None:
    """None if every key is real. To learn that, it waits for the device."""
    real = padding_mask[:, frame.k_offset : frame.k_offset + frame.k_len].bool()
    # A static cache has more slots than the mask has tokens.
    real = torch.nn.functional.pad(real, (0, frame.k_len - real.shape[1]))
    count, so_far = real.sum(1, keepdim=True), real.cumsum(1)
    first, end = (so_far == 0).sum(1, keepdim=True), (so_far < count).sum(1, keepdim=True) + 1
    if not may_wait or is_recorded(real):
        return _Padding(first, end, real, False)
    all_real, has_holes = torch.stack([real.all(), (end - first > count).any()]).tolist()
    return None if all_real else _Padding(first, end, real if has_holes else None, True)


def _ranges(reach: Reach, padding: _Padding | None, frame: _Frame) -> Visible:
    own_key = frame.positions() - frame.k_offset
    start = torch.zeros_like(own_key) if reach.left is None else own_key - reach.left
    end = (
        torch.full_like(own_key, frame.k_len) if reach.right is None else own_key + reach.right + 1
    )
    if padding is not None:
        start, end = torch.maximum(start, padding.first), torch.minimum(end, padding.end)
    start, end = start.expand(frame.batch, -1).int(), end.expand(frame.batch, -1).int()
    if padding is None or padding.real_keys is None:
        return Visible(start=start, end=end)
    return Visible(start=start, end=end, booleans=padding.real_keys[:, None, None])


def _booleans(
    function: MaskFunction, padding_mask: Tensor | None, arguments: dict[str, Any]
) -> Visible:
    never_skip: dict[str, Any] = {
        "allow_is_causal_skip": False,
        "allow_is_bidirectional_skip": False,
    }
    booleans = masking_utils.sdpa_mask(
        mask_function=function, attention_mask=padding_mask, **(arguments | never_skip)
    )
    return Visible(booleans=booleans)
