"""The models that treat an attention implementation which they do not know differently."""

import functools
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NoReturn

import torch
from torch import nn
from transformers import PreTrainedModel

NAME = "attnkit"
# An attribute of the layers that read images or sound, in a model that also reads text.
READS_MEDIA = "_attnkit_reads_media"


def refuse_own_attention(config: Any) -> None:
    """transformers lets any model be built with any registered name, even one it never calls."""
    name = type(config).__module__.replace(".configuration_", ".modeling_")
    if ".modeling_" in name and name in sys.modules and _has_own_attention(sys.modules[name]):
        _refuse(config)


@functools.cache
def _has_own_attention(file: ModuleType) -> bool:
    """A file with no attention layers, such as PaliGemma's, makes masks for its sub-models."""
    return not hasattr(file, "ALL_ATTENTION_FUNCTIONS") and any(
        "Attention" in name
        and isinstance(value, type)
        and issubclass(value, nn.Module)
        and value.__module__ == file.__name__
        for name, value in vars(file).items()
    )


def _refuse(config: Any, *_: object, **__: object) -> NoReturn:
    raise NotImplementedError(
        f"attn_implementation: {config.model_type} computes attention by itself in this "
        "version of transformers, so it cannot use attnkit"
    )


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def goes_by_is_causal(file: str) -> bool:
    """In a model that only eager attention runs, nothing reads the flag, so it may be wrong."""
    return any(
        isinstance(kind, type)
        and issubclass(kind, PreTrainedModel)
        and (kind._supports_sdpa or kind._supports_flash_attn)
        for kind in list(vars(sys.modules[file]).values())
    )


def reads_its_padding(layer: object) -> bool:
    """RecurrentGemma's convolutions carry the outputs at padding on to the real tokens."""
    return getattr(getattr(layer, "config", None), "model_type", None) == "recurrent_gemma"


def needs_none(config: object) -> bool:
    """Informer shortens its sequence between layers, and rejects any mask of the first length."""
    return getattr(config, "model_type", None) == "informer"


@functools.cache
def watch_models(prepare: Callable[[nn.Module], None]) -> None:
    """transformers has no hook for a model that is built with, or switched to, an implementation.

    These two methods bracket both. They are unchanged for every other implementation.
    `prepare` gets each module of a model that uses attnkit, maybe more than once.
    """
    choose: Callable[..., str] = PreTrainedModel.get_correct_attn_implementation
    finish: Callable[..., None] = PreTrainedModel.post_init

    @functools.wraps(choose)
    def get_correct_attn_implementation(model: Any, *args: Any, **kwargs: Any) -> str:
        chosen = choose(model, *args, **kwargs)
        if chosen == NAME:
            _fill_class_tables(model)
            _prepare_layers(model, prepare)
        return chosen

    @functools.wraps(finish)
    def post_init(model: Any, *args: Any, **kwargs: Any) -> None:
        finish(model, *args, **kwargs)
        if model.config._attn_implementation == NAME:
            _prepare_layers(model, prepare)

    for method in (get_correct_attn_implementation, post_init):
        setattr(PreTrainedModel, method.__name__, method)


def _fill_class_tables(model: nn.Module) -> None:
    """Some models look their attention layer up by name, and would end in a bare `KeyError`."""
    for kind in type(model).__mro__:
        for name, table in getattr(sys.modules.get(kind.__module__), "__dict__", {}).items():
            if name.endswith("_ATTENTION_CLASSES") and isinstance(table, dict):
                table.setdefault(NAME, _refuse)


def _prepare_layers(model: Any, prepare: Callable[[nn.Module], None]) -> None:
    media = _media_configs(model.config)
    for module in model.modules():
        if type(getattr(module, "config", None)) in media:
            setattr(module, READS_MEDIA, True)
        prepare(module)
        # In transformers 5.17 this cross-attention says that it is causal, which eager ignores.
        if type(module).__name__ == "Kosmos2ImageToTextProjection":
            module.x_attn.is_causal = False


def _media_configs(config: Any) -> set[type]:
    """The types that configure the parts beside a model's text."""
    text = getattr(config, "text_config", config)
    if not hasattr(text, "vocab_size"):
        return set()
    words = "audio", "image", "perceiver", "speech", "video", "vision", "visual"
    names = [name for name in config.sub_configs if any(word in name for word in words)]
    return {type(getattr(config, name, None)) for name in names} - {type(None), type(text)}
