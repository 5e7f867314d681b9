"""The attention function, which each layer of a model calls."""

from typing import Any

import torch
from torch import Tensor

import attnkit
from attnkit.transformers._carrier import Band, band_in, carry_band
from attnkit.transformers._extras import refuse_extras
from attnkit.transformers._shared_masks import Offsets, shared_mask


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
    position_bias: Tensor | None = None,
    cu_seq_lens_q: Tensor | None = None,
    cu_seq_lens_k: Tensor | None = None,
    deterministic: bool | None = None,
    ignore: tuple[str, ...] = (),
    **extras: object,
) -> tuple[Tensor, None]:
    """Takes `[batch, heads, seq, dim]`. Gives `[batch, seq, heads, dim]` and no weights.

    As in transformers' own functions, a mask overrides `is_causal` and `sliding_window`.
    """
    refuse_extras(extras, ignore)
    q, k, v = query.transpose(1, 2), key.transpose(1, 2), value.transpose(1, 2)
    offsets = _offsets_of(cu_seq_lens_q, cu_seq_lens_k)
    options: dict[str, Any] = {
        "scale": scaling,
        "softcap": softcap,
        "sinks": s_aux,
        "bias": position_bias,
        "dropout_p": dropout,
        "deterministic": bool(deterministic),
    }

    if attention_mask is None:
        causal = getattr(module, "is_causal", False) if is_causal is None else is_causal
        left = None if sliding_window is None else sliding_window - 1
        attention_mask = carry_band(left, 0 if causal else left, q.device)
    elif not isinstance(attention_mask, Tensor):
        raise TypeError(f"attention_mask: expected a tensor, got {type(attention_mask).__name__}")
    elif attention_mask.is_floating_point():
        options["bias"] = (
            attention_mask if position_bias is None else position_bias + attention_mask
        )

    band = band_in(attention_mask)
    if band is not None and offsets is None:
        return attnkit.attention(q, k, v, **_band_options(band), **options), None
    # A packed call counts a bias from the start of each sequence, so one with a bias is masked.
    if band is not None and offsets is not None and position_bias is None:
        q, k, v = q.flatten(0, 1), k.flatten(0, 1), v.flatten(0, 1)
        options |= {"cu_seqlens_q": offsets[0], "cu_seqlens_k": offsets[1]}
        out = attnkit.attention(q, k, v, **_band_options(band), **options)
        return out.unflatten(0, (query.shape[0], query.shape[2])), None
    mask = shared_mask(attention_mask, offsets, q.shape[0], q.shape[1], k.shape[1])
    return attnkit.attention(q, k, v, mask=mask, **options), None


def _band_options(band: Band) -> dict[str, Any]:
    left, right = band
    if left is None and (right is None or right == 0):
        return {"causal": right is not None}
    return {"mask": attnkit.masks.window(left, right)}


def _offsets_of(of_queries: Tensor | None, of_keys: Tensor | None) -> Offsets | None:
    if of_queries is None:
        if of_keys is not None:
            raise ValueError("cu_seq_lens_q: expected offsets to go with cu_seq_lens_k, got None")
        return None
    offsets = of_queries, of_queries if of_keys is None else of_keys
    for name, array in zip(("cu_seq_lens_q", "cu_seq_lens_k"), offsets, strict=True):
        if not isinstance(array, Tensor) or array.dtype not in (torch.int32, torch.int64):
            got = array.dtype if isinstance(array, Tensor) else type(array).__name__
            raise TypeError(f"{name}: expected an int32 or int64 tensor, got {got}")
        if array.ndim != 1 or array.shape != of_queries.shape or len(array) == 0:
            raise ValueError(f"{name}: expected shape [sequences + 1], got {list(array.shape)}")
    return offsets
