"""The arrays that models pass as SDPA's `attn_mask`. Those that are trained require a gradient."""

from collections.abc import Callable

import torch
from torch import Tensor

from bench.attention.problem import Shape

# A fixed one is [batch, 1, queries or 1, keys], and a trained one [1, heads, queries or 1, keys].
AttnMask = Callable[[Shape, torch.dtype, torch.device], Tensor]

_SHORTER_EACH = 7


def trained_bias(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    size = (1, shape.heads, shape.q_len, shape.k_len)
    return torch.randn(size, dtype=dtype, device=device, requires_grad=True)


def trained_key_bias(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    size = (1, shape.heads, 1, shape.k_len)
    return torch.randn(size, dtype=dtype, device=device, requires_grad=True)


def fixed_bias(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    return torch.randn(shape.batch, 1, shape.q_len, shape.k_len, dtype=dtype, device=device)


def boolean_padding(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    lengths = shape.k_len - _SHORTER_EACH * torch.arange(shape.batch, device=device)
    return torch.arange(shape.k_len, device=device) < lengths.view(-1, 1, 1, 1)


def additive_padding(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    """With the dtype's least value, as transformers builds it."""
    hidden = ~boolean_padding(shape, dtype, device)
    return torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, torch.finfo(dtype).min)


def causal_matrix(shape: Shape, dtype: torch.dtype, device: torch.device) -> Tensor:
    size = (shape.batch, 1, shape.q_len, shape.k_len)
    return torch.ones(size, dtype=torch.bool, device=device).tril()
