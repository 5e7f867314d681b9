"""Lets continuous batching (`generate_batch`) run on attnkit.

It takes only a fixed list of implementations and has no hook for another. So four of its
internal functions are wrapped, each of which acts as before for every other implementation.
"""

import functools
import inspect
from typing import Any

import torch
from transformers.generation import continuous_batching

from attnkit.transformers._models import NAME
from attnkit.transformers._paged import UNWRITTEN

_WRAPPED = "ensure_block_table_is_available", "is_flash_attention_requested"
# These change their keys or values between the cache and attention, so the engine must store them.
_CHANGE_CACHED = "diffllama", "jetmoe"


@functools.cache
def allow_batching() -> None:
    manager = continuous_batching.ContinuousBatchingManager
    switch: Any = getattr(manager, "switch_to_cb_friendly_attn", None)
    if switch is None:
        return
    is_known = has_known_protocol()

    @functools.wraps(switch)
    def keep_attnkit(self: Any, model: Any, *args: Any, **kwargs: Any) -> None:
        if model.config.get_text_config()._attn_implementation != NAME:
            switch(self, model, *args, **kwargs)
        elif not is_known:
            raise NotImplementedError(
                "attn_implementation: attnkit does not support the continuous batching of this "
                "version of transformers; it is tested with 5.27"
            )

    setattr(manager, switch.__name__, keep_attnkit)
    if is_known:
        _choose_defaults(continuous_batching.initialization)
        _pass_unwritten_on(continuous_batching.PagedAttentionCache)


def has_known_protocol() -> bool:
    """Whether the cache is updated before attention, and says so in attention's arguments."""
    setup = getattr(continuous_batching, "initialization", None)
    update = inspect.signature(continuous_batching.PagedAttentionCache.update)
    is_alike = list(update.parameters)[1:] == ["key_states", "value_states", "layer_idx", "kwargs"]
    return is_alike and all(hasattr(setup, name) for name in _WRAPPED)


def _choose_defaults(setup: Any) -> None:
    """attnkit needs no mask either, so it gets FlashAttention's block table and CUDA graphs."""
    limit_table, is_flash = (getattr(setup, name) for name in _WRAPPED)

    def keep_table(config: Any, batching: Any, *args: Any, **kwargs: Any) -> None:
        if config._attn_implementation != NAME:
            limit_table(config, batching, *args, **kwargs)
        elif config.model_type in _CHANGE_CACHED or not _has_pages_throughout(setup, config):
            batching.max_blocks_per_request = 0

    def needs_no_mask(config: Any = None, *args: Any, **kwargs: Any) -> bool:
        is_attnkit = getattr(config, "_attn_implementation", None) == NAME
        return is_attnkit or bool(is_flash(config, *args, **kwargs))

    for name, wrapper in zip(_WRAPPED, (keep_table, needs_no_mask), strict=True):
        setattr(setup, name, wrapper)


def _has_pages_throughout(setup: Any, config: Any) -> bool:
    kinds = setup.group_layers_by_attn_type(config)
    return all(setup.ATTN_TYPE_TO_ALLOCATOR[kind].supports_block_table for kind in kinds)


def _pass_unwritten_on(kind: Any) -> None:
    """With a block table the cache leaves the write to attention, which must know what to write."""
    update = kind.update

    @functools.wraps(update)
    def noting(cache: Any, key_states: Any, value_states: Any, layer_idx: int, kwargs: Any) -> Any:
        if kwargs.get("block_table") is not None and cache.config._attn_implementation == NAME:
            kwargs[UNWRITTEN] = key_states, value_states
        return update(cache, key_states, value_states, layer_idx, kwargs)

    kind.update = torch.compiler.disable(noting)
