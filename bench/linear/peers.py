"""Other libraries' forward passes, as functions of the arrays of a `LinearShape`."""

import importlib
import inspect
import os
from collections.abc import Callable
from functools import partial
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from bench.linear.problem import LinearShape, for_each_value_head
from bench.passes import Function, Inputs

_FLA_FAMILIES = {"gla": "gla", "gdn": "gated_delta_rule", "kda": "kda"}


def fla_operations(family: str) -> ModuleType:
    # Otherwise FLA hands calls to whichever other library is installed.
    os.environ.setdefault("FLA_DISABLE_BACKEND_DISPATCH", "1")
    return importlib.import_module(f"fla.ops.{family}")


def _delta_rule(function: Callable[..., Any], shape: LinearShape) -> Function:
    """These libraries share FLA's order of arguments, and its default scale."""
    options = {"use_qk_l2norm_in_kernel": shape.normalize_qk}
    return lambda q, k, v, beta, log_gate: function(q, k, v, log_gate, beta, **options)[0]


def _ungrouped(function: Function) -> Function:
    return lambda q, k, v, **others: function(
        for_each_value_head(q, v), for_each_value_head(k, v), v, **others
    )


def _offsets(shape: LinearShape, inputs: Inputs) -> Tensor:
    return shape.length * torch.arange(shape.batch + 1, device=inputs.d_out.device)


def fla(shape: LinearShape, inputs: Inputs) -> Function:
    family = _FLA_FAMILIES.get(shape.rule, "simple_gla")
    chunk = getattr(fla_operations(family), f"chunk_{family}")
    if shape.is_delta:
        return _delta_rule(chunk, shape)
    if shape.rule == "lightning":
        g_gamma = -inputs.fixed["slope"]
        return lambda q, k, v, slope: chunk(q, k, v, g_gamma=g_gamma, scale=shape.scale)[0]
    return _ungrouped(lambda q, k, v, log_gate: chunk(q, k, v, log_gate, scale=shape.scale)[0])


def flashqla(shape: LinearShape, inputs: Inputs) -> Function:
    return _delta_rule(importlib.import_module("flash_qla").chunk_gated_delta_rule, shape)


def flashinfer(shape: LinearShape, inputs: Inputs) -> Function:
    chunk = partial(
        importlib.import_module("flashinfer.gdn_prefill").chunk_gated_delta_rule,
        use_qk_l2norm_in_kernel=shape.normalize_qk,
    )
    # It takes the gates themselves. Their exponentials are not timed.
    gate, offsets = inputs.trained["log_gate"].exp(), _offsets(shape, inputs)

    def forward(q: Tensor, k: Tensor, v: Tensor, beta: Tensor, log_gate: Tensor) -> Tensor:
        if q.requires_grad:
            raise NotImplementedError("FlashInfer has no backward")
        out: Tensor = chunk(*(x.flatten(0, 1) for x in (q, k, v, gate, beta)), cu_seqlens=offsets)
        return out.view(v.shape)

    return forward


def cudnn(shape: LinearShape, inputs: Inputs) -> Function:
    """The Hopper kernels of cuDNN's frontend. Only the KDA forward takes grouped heads."""
    operations = importlib.import_module("cudnn.linear_attention.ops")
    chunk = operations.kimi_delta_attention if shape.rule == "kda" else operations.gated_delta_net
    offsets = _offsets(shape, inputs).int()

    def packed(*arrays: Tensor, **options: Any) -> tuple[Tensor]:
        out = chunk(*(x.flatten(0, 1) for x in arrays), offsets, **options)[0]
        return (out.view(arrays[2].shape),)

    return _ungrouped(_delta_rule(packed, shape))


def transformers(shape: LinearShape, inputs: Inputs) -> Function:
    model, name = {
        "gdn": ("qwen3_next", "torch_chunk_gated_delta_rule"),
        "kda": ("kimi_linear", "chunk_kimi_delta_attention"),
    }[shape.rule]
    module = importlib.import_module(f"transformers.models.{model}.modeling_{model}")
    # Its decorator would call FLA, if that is installed.
    return _ungrouped(_delta_rule(inspect.unwrap(getattr(module, name)), shape))
