"""Other libraries' attention, as functions of q, k and v in [batch, seq, heads, dim]."""

import importlib
from functools import partial
from itertools import pairwise
from types import ModuleType
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from bench.attention.problem import Problem, Shape, Visible
from bench.passes import Function

BACKENDS = {"cudnn": SDPBackend.CUDNN_ATTENTION, "flash": SDPBackend.FLASH_ATTENTION}
_MODIFIERS_TAKEN = {
    "fa3": {"softcap"},
    "flex": {"alibi_slopes"},
    **{name: {"dropout_p"} for name in ("sdpa", "efficient", *BACKENDS)},
}


def peer_for(name: str, problem: Problem, dtype: torch.dtype, device: torch.device) -> Function:
    """Refuses what it does not pass on, as the check could miss a softcap of 50 that is ignored."""
    if refused := sorted(problem.modifiers.keys() - _MODIFIERS_TAKEN.get(name, set())):
        raise NotImplementedError(f"{name} is not given {', '.join(refused)}")
    return partial(_under_the_mask(name, problem, dtype, device), **problem.modifiers)


def _under_the_mask(
    name: str, problem: Problem, dtype: torch.dtype, device: torch.device
) -> Function:
    shape, visible = problem.shape, problem.visible
    if name == "fa3" and problem.fa3:
        return problem.fa3()
    if name == "flex" and visible:
        from bench.attention.flex import flex  # Importing the compiler takes seconds.

        return flex(visible, shape, device)
    if name == "sdpa" and problem.masked and visible:
        return masked_sdpa(visible, shape, dtype, device)
    if not problem.masked:
        if name == "sdpa":
            return sdpa(shape.causal)
        if name == "efficient":
            return efficient(shape)
        if name == "fa4":
            return fa4(shape, device)
        if name == "ffpa":
            return ffpa(shape.causal)
        if name in BACKENDS:
            return sdpa_on(BACKENDS[name], shape.causal)
    raise NotImplementedError(f"{name} is not given {problem.name}")


def sdpa(causal: bool = False, function: Function = scaled_dot_product_attention) -> Function:
    """PyTorch's attention on whichever backend it picks, or a stand-in for it."""

    def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        grouped = q.shape[2] != k.shape[2]
        q, k, v = q.transpose(1, 2), k.transpose(1, 2), v.transpose(1, 2)
        return function(q, k, v, is_causal=causal, enable_gqa=grouped, **options).transpose(1, 2)

    return attend


def sdpa_on(backend: SDPBackend, causal: bool) -> Function:
    unrestricted = sdpa(causal)

    def attend(q: Tensor, k: Tensor, v: Tensor, **options: Any) -> Tensor:
        with sdpa_kernel(backend):
            return unrestricted(q, k, v, **options)

    return attend


def efficient(shape: Shape) -> Function:
    """PyTorch's memory-efficient backend, which needs a KV head for each query head."""
    attend = sdpa_on(SDPBackend.EFFICIENT_ATTENTION, shape.causal)
    group = shape.heads // shape.kv_heads
    if group == 1:
        return attend
    return lambda q, k, v, **options: attend(
        q, k.repeat_interleave(group, 2), v.repeat_interleave(group, 2), **options
    )


def masked_sdpa(
    visible: Visible, shape: Shape, dtype: torch.dtype, device: torch.device
) -> Function:
    # SDPA would convert a boolean mask to this form on every call.
    rows, keys = (torch.arange(length, device=device) for length in (shape.q_len, shape.k_len))
    hidden = ~visible(rows[:, None], keys)
    bias = torch.zeros_like(hidden, dtype=dtype).masked_fill(hidden, -torch.inf)
    return partial(sdpa(), attn_mask=bias)


def flash_attention_3() -> ModuleType:
    return importlib.import_module("flash_attn_interface")


def fa3(causal: bool, window_size: tuple[int, int] = (-1, -1)) -> Function:
    function = flash_attention_3().flash_attn_func
    return lambda q, k, v, softcap=0.0: function(
        q, k, v, causal=causal, window_size=window_size, softcap=softcap
    )


def fa3_packed(offsets: list[int], device: torch.device, causal: bool = True) -> Function:
    """Attention within each of the sequences that a batch of one holds."""
    function = flash_attention_3().flash_attn_varlen_func
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=device)
    longest = max(end - start for start, end in pairwise(offsets))
    return on_packed_tokens(
        lambda q, k, v: function(q, k, v, cu_seqlens, cu_seqlens, longest, longest, causal=causal)
    )


def flash_attention_4() -> ModuleType:
    """vLLM's build, which adds head dim 512 on Hopper."""
    return importlib.import_module("vllm.vllm_flash_attn.cute")


def fa4(shape: Shape, device: torch.device) -> Function:
    """On packed sequences: only there do its blocks share their loads of K and V."""
    function = flash_attention_4().flash_attn_varlen_func
    starts = torch.arange(shape.batch + 1, dtype=torch.int32, device=device)
    options = {
        "cu_seqlens_q": starts * shape.q_len,
        "cu_seqlens_k": starts * shape.k_len,
        "max_seqlen_q": shape.q_len,
        "max_seqlen_k": shape.k_len,
        "causal": shape.causal,
    }

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        if q.requires_grad:
            raise NotImplementedError("FlashAttention-4 is given only the forward")
        out: Tensor = function(*(x.flatten(0, 1) for x in (q, k, v)), **options)[0]
        return out.view(q.shape)

    return attend


def ffpa(causal: bool) -> Function:
    function = importlib.import_module("ffpa_attn").ffpa_attn_func

    def attend(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        arrays = (x.transpose(1, 2) for x in (q, k, v))
        out: Tensor = function(*arrays, is_causal=causal, enable_gqa=True, backend="cutedsl")
        return out.transpose(1, 2)

    return attend


def on_packed_tokens(attend: Function) -> Function:
    # Unlike indexing, squeeze has a backward that copies nothing.
    return lambda q, k, v: attend(q.squeeze(0), k.squeeze(0), v.squeeze(0)).unsqueeze(0)
