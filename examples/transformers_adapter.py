"""attnkit as the attention of a Hugging Face model, for causal models on unpadded text."""

from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface
from transformers.masking_utils import sdpa_mask

import attnkit

NAME = "attnkit_example"

# Models pass these to every attention function, and they do not change its result.
_BYSTANDERS = {"cache_position", "output_hidden_states", "position_ids", "use_cache"}


def refuse_unhandled(
    attention_mask: Tensor | None, dropout: float, extras: dict[str, object]
) -> None:
    """Raises if a layer asks for more than plain causal attention."""
    unhandled = [
        name
        for name, extra in extras.items()
        if name not in _BYSTANDERS and extra is not None and extra is not False
    ]
    if attention_mask is not None:
        unhandled.append("an attention mask (padding, a window or packed sequences)")
    if dropout:
        unhandled.append("dropout")
    if unhandled:
        raise NotImplementedError(f"this example does not handle {', '.join(unhandled)}")


def attention(
    module: nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None,
    scaling: float | None = None,
    dropout: float = 0.0,
    is_causal: bool | None = None,
    **extras: object,
) -> tuple[Tensor, None]:
    """Takes [batch, heads, seq, dim] and returns [batch, seq, heads, dim], copying nothing."""
    refuse_unhandled(attention_mask, dropout, extras)
    if query.shape[2] not in (1, key.shape[2]):
        raise NotImplementedError("this example does not handle a cache longer than the prompt")

    causal = getattr(module, "is_causal", True) if is_causal is None else is_causal
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    return attnkit.attention(q, k, v, causal=causal, scale=scaling), None


def register() -> None:
    """Makes `attn_implementation=NAME` available."""
    AttentionInterface.register(NAME, attention)
    # This builds a mask only when the causal flag is not enough. With no mask function at all,
    # transformers would drop padding silently.
    AttentionMaskInterface.register(NAME, sdpa_mask)
