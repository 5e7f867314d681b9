"""attnkit as the attention of Hugging Face transformers' models."""

from collections.abc import Iterable
from functools import partial

from torch import nn
from transformers import AttentionInterface, AttentionMaskInterface

from attnkit.transformers._batching import allow_batching
from attnkit.transformers._extras import names_to_ignore, refuse_extras
from attnkit.transformers._layer import layer_attention
from attnkit.transformers._model_mask import model_mask
from attnkit.transformers._models import NAME, watch_models
from attnkit.transformers._notes import take_notes
from attnkit.transformers._patch import switch_layers
from attnkit.transformers._positions import pass_positions_on
from attnkit.transformers._selection import keep_selections_compact

__all__ = ["NAME", "patch", "refuse_extras", "register"]


def register(*, ignore: Iterable[str] = ()) -> None:
    """Makes `attn_implementation="attnkit"` available. A later call replaces an earlier one.

    Args:
        ignore: Names of more keyword arguments that reach the attention function but have no
            bearing on it. One that attnkit does not know raises `NotImplementedError` otherwise.
            One that is known to change the result raises `ValueError` here.
    """
    AttentionInterface.register(NAME, partial(layer_attention, ignore=names_to_ignore(ignore)))
    # Without a mask function, transformers would drop padding silently.
    AttentionMaskInterface.register(NAME, model_mask)
    watch_models(take_notes)
    keep_selections_compact()
    pass_positions_on()
    allow_batching()


def patch(model: nn.Module, *, strict: bool = True) -> dict[str, str]:
    """Switches the softmax, sparse latent, delta, lightning and Mamba-2 layers of this one model.

    Args:
        model: A model of transformers, or a module that holds some. It is changed in place.
        strict: A layer that cannot be switched raises `NotImplementedError`, before anything
            changes. If false, a warning names it and the others are switched.

    Returns:
        The kind of each layer that now runs on attnkit, by its name in `model.named_modules()`:
        `"softmax"`, `"sparse_latent"`, `"gated_delta"`, `"kda"`, `"lightning"` or `"mamba2"`; or
        `"sparse"` for a sparse layer that must still expand its latents.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"model: expected a model of transformers, got {type(model).__name__}")
    if NAME not in AttentionInterface():  # Otherwise this would forget the names to ignore.
        register()
    return switch_layers(model, strict)
