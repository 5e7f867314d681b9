"""The attention function, which each layer of a model calls."""

from typing import Any

import torch
from torch import Tensor

import attnkit
from attnkit import masks
from attnkit.transformers._extras import refuse_extras, refuse_layers_extras
from attnkit.transformers._latent import attend_to_latents, gives_latents
from attnkit.transformers._lazy import LazyMask, confirm_compact, visible_in
from attnkit.transformers._models import READS_MEDIA, goes_by_is_causal, reads_its_padding
from attnkit.transformers._notes import Notes
from attnkit.transformers._offsets import offsets_of, within_offsets
from attnkit.transformers._packing import Packing
from attnkit.transformers._paged import (
    batched_attention,
    is_batched,
    refuse_under_batching,
    window_of,
)
from attnkit.transformers._positions import may_attend_across, sequence_ids
from attnkit.transformers._selection import selections
from attnkit.transformers._tracing import is_in_old_compiler
from attnkit.transformers._visible import Band, Visible


def layer_attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Tensor | None = None,
    *,
    dropout: float = 0.0,
    scaling: float | None = None,
    is_causal: bool | None = None,
    sliding_window: int | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    sinks: Tensor | None = None,
    position_bias: Tensor | None = None,
    indices: Tensor | None = None,
    block_indices: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    attnkit_packing: Packing | None = None,
    attnkit_notes: Notes | None = None,
    ignore: tuple[str, ...] = (),
    **extras: object,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, seq, dim]`. Gives `[batch, seq, heads, dim]` and no weights.

    As in transformers' own functions, a mask overrides `is_causal` and `sliding_window`.
    """
    q, k = query.transpose(1, 2), key.transpose(1, 2)
    v = k if value is key else value.transpose(1, 2)  # DeepSeek-V4's then get one gradient.
    if is_batched(extras):
        # These count the tokens of the whole row, not those of each request.
        by_row = {"attention_mask": attention_mask, "position_bias": position_bias, "sinks": sinks}
        by_row |= {"indices": indices, "block_indices": block_indices}
        refuse_under_batching(module, by_row, extras, ignore)
        per_request = offsets_of(cu_seq_lens_q, cu_seq_lens_k)
        window = window_of(module, sliding_window)
        modifiers = {"scale": scaling, "softcap": softcap, "sinks": s_aux}
        return batched_attention(q, k, v, per_request, window, extras, modifiers), None

    refuse_layers_extras(module, extras, ignore)
    if indices is not None and gives_latents(module):
        refuse_extras({"position_bias": position_bias, "block_indices": block_indices})
        refuse_extras({"softcap": softcap, "s_aux": s_aux, "sinks": sinks})
        settings = {"scale": scaling, "deterministic": bool(deterministic)}
        return attend_to_latents(module, q, k[:, :, 0], v[:, :, 0], indices, **settings), None
    batch, q_len, k_len = q.shape[0], q.shape[1], k.shape[1]
    if attnkit_notes is not None:
        visible, additive = Visible(), None
    elif attention_mask is not None:
        visible, additive = _read(attention_mask, module, q_len, k_len)
    elif block_indices is None:
        visible, additive = _own_band(module, is_causal, sliding_window, q_len, k_len), None
    else:
        raise NotImplementedError(
            "block_indices: the layer gives no mask with them, so its padding is unknown; "
            'choose attnkit with attn_implementation="attnkit" or set_attn_implementation'
        )
    if visible.selected is not None:  # The layer has made its mask from them.
        indices = visible.selected

    if attnkit_packing is not None and cu_seq_lens_q is None:
        visible = visible.starting_at(attnkit_packing.first.to(q.device), k_len)
        visible = visible._replace(may_be_packed=False)

    parts = visible.beyond_band() + selections(module, indices, block_indices, q, k)
    if attnkit_notes is not None:
        parts.append(attnkit_notes.mask(module, q_len, k_len))
    bias = position_bias
    if additive is not None:
        parts.append(masks.dense(_with_weight(additive)))
        bias = additive if bias is None else bias + additive

    options: dict[str, Any] = {
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
        "bias": bias,
        # Some layers pass their rate in evaluation too, and leave this to eager attention.
        "dropout_p": dropout if getattr(module, "training", True) else 0.0,
        "deterministic": bool(deterministic),
    }
    offsets = offsets_of(cu_seq_lens_q, cu_seq_lens_k)
    positions = extras.get("position_ids") if visible.may_be_packed else None
    if getattr(module, READS_MEDIA, False):  # Any packing that reaches this layer is the text's.
        offsets = positions = None
    if offsets is None:
        real = None if positions is None else visible.real_keys()
        ids = sequence_ids(positions, real, batch, k_len, may_wait=False)
        if ids is not None:
            parts.append(masks.documents(ids.to(k.device)))
    # A packed call counts a bias from the start of each sequence, so one with a bias is masked.
    elif parts or bias is not None or sinks is not None or visible.is_cut:
        parts.append(within_offsets(offsets, q, k, visible.is_cut, has_mask=bool(parts)))
    else:
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        options |= {"cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[1]}
        out = attnkit.attention(q, k, v, **_mask_options(visible.band, []), **options)
        return out.unflatten(0, (batch, q_len)), None

    options |= _mask_options(visible.band, parts)
    if sinks is not None:
        return _with_row_sinks(q, k, v, sinks, options), None
    return attnkit.attention(q, k, v, **options), None


def _own_band(
    module: object, is_causal: bool | None, window: int | None, q_len: int, k_len: int
) -> Visible:
    causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
    file = type(module).__module__
    if file.startswith("transformers.models.") and not (causal and goes_by_is_causal(file)):
        causal, window = False, None  # As in eager and sdpa, whatever the layer says.
    left = None if window is None else window - 1
    to_itself = causal or not may_attend_across(getattr(module, "config", None))
    return Visible((left, 0 if causal else left), may_be_packed=to_itself and q_len == k_len > 1)


def _read(mask: object, module: object, q_len: int, k_len: int) -> tuple[Visible, Tensor | None]:
    """What a mask shows, and what it adds to the scores."""
    if not isinstance(mask, Tensor):
        raise TypeError(f"attention_mask: expected a tensor, got {type(mask).__name__}")
    if isinstance(mask, LazyMask):
        if mask.is_compact:
            if is_in_old_compiler():
                confirm_compact(mask)
            visible, shape = visible_in(mask), mask.shape
            # Only the real values give a query that sees no key the average that eager gives it.
            needs_values = visible.start is not None and q_len > 1 and reads_its_padding(module)
            if shape[2] == q_len and shape[3] == k_len and not needs_values:
                return visible, None
            if visible.hides_nothing():  # Eager gets None instead, so a model may size it loosely.
                return Visible(), None
        return Visible(), mask + 0  # A plain tensor of its values.
    if mask.dtype == torch.bool:
        return Visible(booleans=mask), None
    if not mask.is_floating_point():
        raise TypeError(f"attention_mask: expected a boolean or additive mask, got {mask.dtype}")
    return Visible(), mask


def _with_weight(additive: Tensor) -> Tensor:
    """Keys at the lowest value weigh nothing, unless the row has no others."""
    lowest = additive <= torch.finfo(additive.dtype).min
    return ~lowest | (lowest.all(-1, keepdim=True) & (additive != -torch.inf))


def _mask_options(band: Band, parts: list[masks.Mask]) -> dict[str, Any]:
    left, right = band
    is_plain = left is None and (right is None or right == 0)
    mask = None if is_plain else masks.window(left, right)
    for part in parts:
        mask = part if mask is None else mask & part
    return {"causal": is_plain and right is not None, "mask": mask}


def _with_row_sinks(
    q: Tensor, k: Tensor, v: Tensor, sinks: object, options: dict[str, Any]
) -> Tensor:
    """A sink of each query's own takes its share of the weight from what the keys gave."""
    batch, q_len, heads, _ = q.shape
    if not isinstance(sinks, Tensor) or sinks.shape != (batch, heads, q_len, 1):
        got = list(sinks.shape) if isinstance(sinks, Tensor) else type(sinks).__name__
        raise ValueError(f"sinks: expected shape [{batch}, {heads}, {q_len}, 1], got {got}")
    out, lse = attnkit.attention(q, k, v, return_lse=True, **options)
    share = torch.sigmoid(lse[..., None] - sinks.transpose(1, 2))
    weighted: Tensor = (out * share).to(out.dtype)
    return weighted
