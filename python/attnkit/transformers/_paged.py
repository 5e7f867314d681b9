"""A layer's attention under continuous batching, where one row holds all requests and no mask."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

import attnkit
from attnkit import masks
from attnkit.transformers._extras import refuse_layers_extras
from attnkit.transformers._offsets import Offsets

# What the engine passes down beside the offsets. The first two mark such a call.
_MARKS = "read_index", "write_index"
_PAGES = "block_table", "k_cache", "v_cache"
# The keys and values that the layer gave its cache, which has left them for attention to append.
UNWRITTEN = "attnkit_unwritten"
_OF_THE_ENGINE = *_MARKS, *_PAGES, UNWRITTEN, "logits_indices", "logits_processor_args"


def is_batched(extras: Mapping[str, object]) -> bool:
    return all(extras.get(name) is not None for name in _MARKS)


def refuse_under_batching(
    module: object,
    by_row: Mapping[str, object],
    extras: Mapping[str, object],
    ignore: tuple[str, ...],
) -> None:
    for name, value in by_row.items():
        if value is not None:
            raise NotImplementedError(f"{name}: attnkit does not take it under continuous batching")
    others = {name: x for name, x in extras.items() if name not in _OF_THE_ENGINE}
    refuse_layers_extras(module, others, ignore)


def window_of(module: Any, given: int | None) -> int | None:
    """Some layers leave their window to the mask. The engine then goes by the configuration."""
    config = getattr(module, "config", None)
    window: int | None = getattr(config, "sliding_window", None)
    if given is not None or window is None:
        return given
    kinds = getattr(config, "layer_types", None)
    if kinds is None or kinds[module.layer_idx] == "sliding_attention":
        return window
    return None


def batched_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    offsets: Offsets | None,
    window: int | None,
    extras: Mapping[str, Any],
    modifiers: dict[str, Any],
) -> Tensor:
    """Takes and gives `[1, tokens, heads, dim]`.

    With a block table, `k` and `v` are the new tokens. Without, the engine has gathered all keys.
    """
    if offsets is None:
        raise ValueError("cu_seq_lens_q: expected the offsets of continuous batching, got None")
    mask = None if window is None else masks.window(window - 1)
    options: dict[str, Any] = {"causal": True, "mask": mask, "cu_seqlens_q": offsets[0]}
    options |= modifiers
    out: Tensor
    if extras.get("block_table") is None:
        out = attnkit.attention(q.squeeze(0), k[0], v[0], cu_seqlens_k=offsets[1], **options)
    else:
        cached = (offsets[1] - offsets[0]).diff()
        out = _append_and_attend(q.squeeze(0), k, v, cached, extras, options)
    return out[None]


# A compiler cannot write to two views of one buffer without copying them.
@torch.compiler.disable  # type: ignore[untyped-decorator]
def _append_and_attend(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cached: Tensor,
    extras: Mapping[str, Any],
    options: dict[str, Any],
) -> Any:
    if not all(map(_is_transpose_of, (k, v), extras[UNWRITTEN])):
        raise NotImplementedError(
            "block_table: the model changes its keys or values after it caches them; "
            "set max_blocks_per_request=0 in its ContinuousBatchingConfig"
        )
    table, k_cache, v_cache = (extras[name] for name in _PAGES)
    # The values are the keys' view moved on by a page, and the table names only even pages.
    # attnkit appends to no caches that overlap, so it gets those pages alone.
    if v_cache.data_ptr() - k_cache.data_ptr() == k_cache.stride(0) * k_cache.itemsize:
        k_cache, v_cache, table = k_cache[::2], v_cache[::2], table >> 1
    return attnkit.attention_with_cache(
        q, k_cache, v_cache, cached, k=k[0], v=v[0], block_table=table, **options
    )


def _is_transpose_of(ours: Tensor, theirs: Tensor) -> bool:
    return ours.data_ptr() == theirs.data_ptr() and ours.shape == theirs.transpose(1, 2).shape
