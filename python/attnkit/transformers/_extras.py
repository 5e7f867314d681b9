"""The keyword arguments that models hand down to their attention function."""

import inspect
import sys
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from transformers import GenerationConfig, GenerationMixin

from attnkit.transformers._subclass import stock_class

# These concern other parts of a model, or repeat what its mask already says.
_BYSTANDERS = frozenset(
    {"cache_position", "max_length_k", "max_length_q", "position_ids", "seq_idx", "use_cache"}
    | {"encoder_hidden_states", "mm_token_type_ids", "token_type_ids"}
    | {"labels", "logits_to_keep", "num_items_in_batch", "shift_labels"}
    | {"output_hidden_states", "output_router_logits", "return_dict"}
    # Tokenizers and processors give these for the caller's own use.
    | {"assistant_masks", "length", "offset_mapping", "special_tokens_mask"}
    | {"num_truncated_tokens", "overflow_to_sample_mapping", "overflowing_tokens"}
    | {"original_sizes", "reshaped_input_sizes"}
)
# These change attention's result, whether attnkit handles them or not.
_PARTICIPANTS = frozenset(
    {"attention_mask", "dropout", "is_causal", "scaling", "sliding_window", "softcap"}
    | {"alibi", "head_mask", "layer_head_mask", "position_bias", "s_aux", "sinks"}
    | {"block_indices", "cu_seq_lens_k", "cu_seq_lens_q", "indices"}
    | {"block_table", "cache", "k_cache", "v_cache"}  # Paged attention.
)


def names_to_ignore(names: Iterable[str]) -> tuple[str, ...]:
    if isinstance(names, str):
        raise TypeError(f"ignore: expected a collection of names, got the string {names!r}")
    names = tuple(names)
    for name in names:
        if name in _PARTICIPANTS:
            raise ValueError(f"ignore: {name} changes the result of attention, so it must be used")
    return names


def refuse_extras(extras: Mapping[str, object], ignore: Collection[str] = ()) -> None:
    """Raises `NotImplementedError` if any of `extras` is set and may change attention's result."""
    ignore = names_to_ignore(ignore)
    for name, value in extras.items():
        if value is None or value is False or name in _BYSTANDERS or name in ignore:
            continue
        if name == "output_attentions":
            raise NotImplementedError(
                "output_attentions: attnkit never forms the attention weights; "
                'use attn_implementation="eager"'
            )
        raise NotImplementedError(
            f"{name}: the model passes this to its attention function, which does not handle it"
        )


def refuse_layers_extras(
    layer: object, extras: Mapping[str, object], ignore: Collection[str]
) -> None:
    """Models hand all their inputs down, so a text layer may get the sizes of the images."""
    given = {name: x for name, x in extras.items() if x is not None and x is not False}
    left = {name: x for name, x in given.items() if name not in _BYSTANDERS and name not in ignore}
    if left:
        file = stock_class(type(layer)).__module__
        refuse_extras({name: x for name, x in left.items() if not _is_for_others(name, file)})


_known_for_others: set[tuple[str, str]] = set()


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _is_for_others(name: str, file: str) -> bool:
    """Whether a model declares this input, and the eager attention of `file` never reads it."""
    if (name, file) in _known_for_others:
        return True
    if name in _PARTICIPANTS or name == "output_attentions":
        return False
    eager = [x for key, x in _members(file).items() if "eager" in key and inspect.isfunction(x)]
    if not eager or any(name in _words_of(function) for function in eager):
        return False
    for_generate = *vars(GenerationConfig()), *_arguments_of(GenerationMixin.generate)
    if name not in for_generate and not any(name in _arguments_of(x) for x in _model_methods()):
        return False
    _known_for_others.add((name, file))
    return True


def _members(file: str) -> dict[str, Any]:
    return dict(getattr(sys.modules.get(file), "__dict__", {}))


def _model_methods() -> Iterator[Any]:
    """The ways into the modules of every model that has been imported."""
    for file in [name for name in list(sys.modules) if ".modeling_" in name]:
        for kind in _members(file).values():
            if isinstance(kind, type) and issubclass(kind, torch.nn.Module):
                for name, method in vars(kind).items():
                    if name.startswith(("forward", "generate", "get_")) and inspect.isfunction(
                        method
                    ):
                        yield method


def _arguments_of(function: Any) -> tuple[str, ...]:
    code = inspect.unwrap(function).__code__
    return tuple(code.co_varnames[: code.co_argcount + code.co_kwonlyargcount])


def _words_of(function: Any) -> tuple[object, ...]:
    """Its arguments, and the keys with which it may look into the others."""
    return *_arguments_of(function), *inspect.unwrap(function).__code__.co_consts
