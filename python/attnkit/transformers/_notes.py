"""What MiniMax-M3's and DeepSeek-V4's layers know of their keys, but do not tell attention.

The first gives no mask with its blocks, and the second joins its window and its selection into a
dense one. Hooks note the parts in a keyword argument, which both layers hand down.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from attnkit import masks
from attnkit.transformers._counts import by_slot, slots_seen, tokens_seen
from attnkit.transformers._lazy import LazyMask, visible_in
from attnkit.transformers._models import NAME
from attnkit.transformers._packing import Arguments

_KEYWORD = "attnkit_notes"


@dataclass
class Notes:
    counts: Tensor
    window: LazyMask | None = None  # Over the tokens, which the summaries follow.
    indices: Tensor | None = None  # Of summaries. Without them, all complete ones are seen.

    def mask(self, layer: Any, q_len: int, k_len: int) -> masks.Mask:
        if self.window is None:
            real = by_slot(self.counts).diff()[:, None, None]
            return masks.row_ends(slots_seen(self.counts, q_len)) & masks.dense(real > 0)
        tokens, visible = self.window.shape[3], visible_in(self.window)
        window = masks.ranges(*visible.bounds(q_len, tokens, self.counts.device))
        if visible.booleans is not None:
            window = window & masks.dense(nn.functional.pad(visible.booleans, (0, k_len - tokens)))
        if self.indices is not None:
            after_tokens = torch.where(self.indices < 0, -1, self.indices + tokens)
            return window | masks.selected(after_tokens[:, None])
        complete = tokens_seen(self.counts, q_len) // layer.compressor.compress_rate
        return window | masks.ranges(torch.full_like(complete, tokens), tokens + complete)


def take_notes(layer: Any) -> None:
    """Other layers, and other implementations of these, are left as they are."""
    kind, hooks = type(layer).__name__, layer._forward_pre_hooks.values()
    if kind == "MiniMaxM3VLAttention" and _note_counts not in hooks:
        layer.register_forward_pre_hook(_note_counts, with_kwargs=True)
    if kind == "DeepseekV4Attention" and _note_window not in hooks:
        layer.register_forward_pre_hook(_note_window, with_kwargs=True)
        if (indexer := getattr(layer.compressor, "indexer", None)) is not None:
            indexer.register_forward_hook(_note_indices, with_kwargs=True)


def _note_counts(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    counts = kwargs.get("attention_mask")
    if layer.config._attn_implementation != NAME or layer.indexer is None:
        return None
    is_counts = isinstance(counts, Tensor) and counts.ndim == 2
    return (args, kwargs | {_KEYWORD: Notes(counts)}) if is_counts else None  # type: ignore[arg-type]


def _note_window(layer: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Arguments | None:
    both = kwargs.get("attention_mask")
    if layer.config._attn_implementation != NAME or layer.compressor is None:
        return None
    if not isinstance(both, dict):
        return None
    window = both["sliding_attention"]
    if not isinstance(window, LazyMask) or not window.is_compact:
        return None
    no_keys = window.hidden.new_empty((*window.shape[:3], 0))
    notes = Notes(both["compression"], window)
    return args, kwargs | {"attention_mask": both | {"sliding_attention": no_keys}, _KEYWORD: notes}


def _note_indices(_: object, __: object, kwargs: dict[str, Any], indices: Tensor) -> None:
    if _KEYWORD in kwargs:
        kwargs[_KEYWORD].indices = indices
