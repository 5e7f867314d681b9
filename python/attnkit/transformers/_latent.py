"""Attention straight from a sparse layer's latents."""

from typing import Any

import torch
from torch import Tensor, nn

import attnkit
from attnkit import masks
from attnkit.transformers._models import NAME
from attnkit.transformers._subclass import has_foreign_forward


def gives_latents(layer: object) -> bool:
    """Whether its attention gets the latents as keys, and their RoPE part as values."""
    return hasattr(layer, "attnkit_absorbs") and layer.attnkit_absorbs()


def can_absorb(layer: Any) -> bool:
    """An adapted, quantised, sharded or offloaded projection is more than its weight."""
    up = layer.kv_b_proj
    if layer.config._attn_implementation != NAME or type(up) is not nn.Linear:
        return False
    if up._forward_hooks or up._forward_pre_hooks or has_foreign_forward(up):
        return False
    if layer.training and layer.attention_dropout > 0:  # `mla_attention` has none.
        return False
    is_wrapper = hasattr(up.weight, "__tensor_flatten__")  # As DTensor and torchao's tensors are.
    return not is_wrapper and not up.weight.is_meta and up.weight.itemsize > 1 and up.bias is None


def attend_to_latents(
    layer: Any, q: Tensor, latents: Tensor, rope: Tensor, indices: Tensor, **options: Any
) -> Tensor:
    """`latents` and `rope` are `[B, Sk, dim]`. The indices alone say what a query sees."""
    dim = layer.qk_nope_head_dim
    up = layer.kv_b_proj.weight.T.unflatten(1, (q.shape[2], -1))
    if q.shape[1] * indices.shape[2] < latents.shape[1] and not latents.requires_grad:
        latents, rope, indices = _chosen_rows(latents, rope, indices)
    if rope.shape[-1]:
        options |= {"q_rope": q[..., dim:], "k_rope": rope}
    options |= {"causal": False, "mask": masks.selected(indices[:, None])}
    out: Tensor = attnkit.mla_attention(
        q[..., :dim], latents, up[..., :dim], up[..., dim:], **options
    )
    return out


def _chosen_rows(latents: Tensor, rope: Tensor, indices: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The cache keeps the two parts apart, and a step should not copy all of it to join them."""
    batch, q_len, count = indices.shape
    rows = torch.arange(batch, device=indices.device)[:, None], indices.flatten(1).clamp(min=0)
    places = torch.arange(q_len * count, dtype=indices.dtype, device=indices.device)
    return latents[rows], rope[rows], torch.where(indices < 0, -1, places.view(q_len, count))
