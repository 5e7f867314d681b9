"""Other libraries' attention, behind one signature."""

import importlib
from itertools import pairwise
from types import ModuleType

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from bench.problem import Attend, Shape, Visible


def sdpa(causal: bool = False, bias: Tensor | None = None) -> Attend:
    """PyTorch's attention, on whichever backend it picks."""

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        grouped = q.shape[2] != k.shape[2]
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        out = scaled_dot_product_attention(q, k, v, bias, is_causal=causal, enable_gqa=grouped)
        return out.transpose(1, 2)

    return attend


def sdpa_on(backend: SDPBackend, causal: bool) -> Attend:
    unrestricted = sdpa(causal)

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        with sdpa_kernel(backend):
            return unrestricted(q, k, v)

    return attend


def efficient(shape: Shape, causal: bool) -> Attend:
    """PyTorch's memory-efficient backend, which needs a KV head for each query head."""
    attend = sdpa_on(SDPBackend.EFFICIENT_ATTENTION, causal)
    group = shape.heads // shape.kv_heads
    if group == 1:
        return attend
    return lambda q, k, v: attend(q, k.repeat_interleave(group, 2), v.repeat_interleave(group, 2))


def masked_sdpa(visible: Visible, shape: Shape, dtype: torch.dtype) -> Attend:
    # SDPA would convert a boolean mask to this form on every call.
    hidden = ~visible(torch.arange(shape.q_len)[:, None], torch.arange(shape.k_len))
    return sdpa(bias=torch.zeros(hidden.shape, dtype=dtype).masked_fill(hidden, -torch.inf))


def flash_attention_3() -> ModuleType:
    return importlib.import_module("flash_attn_interface")


def fa3(causal: bool, window_size: tuple[int, int] = (-1, -1)) -> Attend:
    function = flash_attention_3().flash_attn_func
    return lambda q, k, v: function(q, k, v, causal=causal, window_size=window_size)


def fa3_packed(offsets: list[int], device: torch.device) -> Attend:
    """Causal attention within each of the sequences that a batch of one holds."""
    function = flash_attention_3().flash_attn_varlen_func
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=device)
    longest = max(end - start for start, end in pairwise(offsets))
    return on_packed_tokens(
        lambda q, k, v: function(q, k, v, cu_seqlens, cu_seqlens, longest, longest, causal=True)
    )


def on_packed_tokens(attend: Attend) -> Attend:
    # Unlike indexing, squeeze has a backward that copies nothing.
    return lambda q, k, v: attend(q.squeeze(0), k.squeeze(0), v.squeeze(0)).unsqueeze(0)
