"""Finds the sequences that share a row once in a forward pass, for all layers of a patched model.

Models give their recurrent layers no positions, but hand any unknown keyword down to every layer.
As an argument, the result also reaches a layer that gradient checkpointing runs again.
"""

import inspect
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from attnkit._torch.internals import assert_async
from attnkit.transformers._offsets import offsets_of
from attnkit.transformers._positions import sequence_ids
from attnkit.transformers._tracing import is_recorded

KEYWORD = "attnkit_packing"
_CACHES = "cache", "past_key_values", "cache_params"
_SIGNS = "position_ids", "seq_idx", "cu_seq_lens_q"

Arguments = tuple[tuple[Any, ...], dict[str, Any]]


class Packing(NamedTuple):
    first: Tensor  # `[B, S]`: where in its row each token's sequence starts.
    number: Tensor  # `[B, S]`: which sequence that is, counted through the batch.
    offsets: Tensor | None  # Through the batch too. A recorded call cannot know how many there are.

    def to(self, device: torch.device) -> "Packing":
        offsets = None if self.offsets is None else self.offsets.to(device)
        return Packing(self.first.to(device), self.number.to(device), offsets)

    def positions(self) -> Tensor:
        return torch.arange(self.first.shape[1], device=self.first.device) - self.first


def packing_of(inputs: dict[str, Any], tokens: Tensor) -> Packing | None:
    """None if each row is known to hold one sequence. To learn that, it waits for the device."""
    batch, length = tokens.shape[:2]
    if length < 2:
        return None
    has_past = _has_past(cache_of(inputs))
    starts = _starts(inputs, None if has_past else _ids_by_position(inputs, batch, length), tokens)
    if starts is None:
        return None

    offsets = None
    if not is_recorded(starts):
        offsets = torch.cat([starts.flatten(), starts.new_ones(1)]).nonzero()[:, 0].int()
        if len(offsets) == batch + 1:
            return None
    if has_past:
        name = "seq_idx" if inputs.get("cu_seq_lens_q") is None else "cu_seq_lens_q"
        raise NotImplementedError(
            f"{name}: the cache holds one state for each row, so packed sequences cannot follow it"
        )
    return _packing_from(starts, offsets)


def packing_in_layer(inputs: dict[str, Any], real: Tensor) -> Packing | None:
    """For a layer that needs no offsets, so it never waits. `real` is `[B, S]`."""
    batch, length = real.shape
    if length < 2:
        return None
    ids = sequence_ids(inputs.get("position_ids"), real, batch, length, may_wait=False)
    starts = _starts(inputs, ids, real)
    return None if starts is None else _packing_from(starts, None)


def _starts(
    inputs: dict[str, Any], ids_by_position: Tensor | None, tokens: Tensor
) -> Tensor | None:
    declared = _declared_starts(inputs, tokens.shape[0], tokens.shape[1], tokens.device)
    if ids_by_position is None:
        return declared
    by_position = _changes(ids_by_position.to(tokens.device))
    return by_position if declared is None else declared | by_position


def _packing_from(starts: Tensor, offsets: Tensor | None) -> Packing:
    batch, length = starts.shape
    first = (torch.arange(length, device=starts.device) * starts).cummax(1).values
    return Packing(first.int(), starts.flatten().cumsum(0).view(batch, length) - 1, offsets)


def cache_of(inputs: dict[str, Any]) -> Any:
    for name in _CACHES:
        if inputs.get(name) is not None:
            return inputs[name]
    return None


def _has_past(cache: Any) -> bool:
    if cache is None:
        return False
    if hasattr(cache, "linear_cache"):  # MiniMax's.
        return len(cache.linear_cache) > 0
    return bool(cache.has_previous_state())


def _changes(ids: Tensor) -> Tensor:
    return nn.functional.pad(ids[:, 1:] != ids[:, :-1], (1, 0), value=True)


def _declared_starts(
    inputs: dict[str, Any], batch: int, length: int, device: torch.device
) -> Tensor | None:
    offsets, ids = offsets_of(inputs.get("cu_seq_lens_q"), None), inputs.get("seq_idx")
    if offsets is not None:
        tokens = torch.arange(batch * length, device=device).view(batch, length)
        return _changes(torch.searchsorted(offsets[0].to(device), tokens, right=True))
    if ids is None:
        return None
    if not isinstance(ids, Tensor) or ids.shape != (batch, length):
        got = list(ids.shape) if isinstance(ids, Tensor) else type(ids).__name__
        raise ValueError(f"seq_idx: expected shape [{batch}, {length}], got {got}")
    return _changes(ids.to(device))


def _ids_by_position(inputs: dict[str, Any], batch: int, length: int) -> Tensor | None:
    positions, real = inputs.get("position_ids"), inputs.get("attention_mask")
    if isinstance(positions, Tensor) and positions.ndim == 3 and len(positions) == 4:
        positions = positions[0]  # Qwen3.5's for text, before the three for images.
    if isinstance(real, dict):  # `generate` has made the masks already.
        real = real.get("linear_attention")
    if not isinstance(real, Tensor) or real.ndim != 2 or not isinstance(positions, Tensor):
        real = None
    else:
        real = real.to(positions.device).bool()
    return sequence_ids(positions, real, batch, length, may_wait=False)


def announce_packing(model: nn.Module, mixers_across: list[str]) -> None:
    """`model` holds the layers. Those named in `mixers_across` cannot keep sequences apart."""
    _hook(model, partial(_before_layers, _argument_names(model), tuple(mixers_across)))


def carry_packing(head: nn.Module) -> None:
    """For a head that hands its model the padding mask, but not its other keywords."""
    _hook(head, partial(_before_head, _argument_names(head)))


class _WithSigns(NamedTuple):
    attention_mask: Tensor | None
    signs: dict[str, Any]


def _argument_names(model: nn.Module) -> tuple[str, ...]:
    return tuple(inspect.signature(type(model).forward).parameters)[1:]


def _hook(model: nn.Module, hook: partial[Arguments]) -> None:
    if not any(getattr(x, "func", None) is hook.func for x in model._forward_pre_hooks.values()):
        model.register_forward_pre_hook(hook, with_kwargs=True)


def _before_head(
    names: tuple[str, ...], _: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Arguments:
    signs = {name: kwargs[name] for name in _SIGNS if kwargs.get(name) is not None}
    if not signs:
        return args, kwargs
    inputs = dict(zip(names, args, strict=False)) | kwargs
    return (), inputs | {"attention_mask": _WithSigns(inputs.get("attention_mask"), signs)}


def _before_layers(
    names: tuple[str, ...],
    mixers_across: tuple[str, ...],
    _: nn.Module,
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Arguments:
    carried = kwargs.get("attention_mask")
    if isinstance(carried, _WithSigns):
        kwargs = kwargs | carried.signs | {"attention_mask": carried.attention_mask}
    inputs = dict(zip(names, args, strict=False)) | kwargs
    tokens = inputs.get("inputs_embeds") if inputs.get("input_ids") is None else inputs["input_ids"]
    packing = packing_of(inputs, tokens) if isinstance(tokens, Tensor) else None
    if mixers_across and packing is not None:
        message = f"{mixers_across[0]} reads across packed sequences: pad the batch instead"
        if packing.offsets is not None:
            raise NotImplementedError(message)
        assert_async((packing.first == 0).all(), message)
    return args, kwargs | {KEYWORD: packing}
