"""What `FlopCounterMode` counts: the products of the plain formula, as for PyTorch's attention.

So no mask lowers a count, and operations without matrix products count 0.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnkit._frameworks import Arrays
from attnkit._operation import Operation
from attnkit._torch import internals

# How many products over the keys' dimension and over the values' each pair takes.
_PRODUCTS = {"attention_jvp": (3, 2), "attention_hvp": (7, 3)}
_FORWARD, _BACKWARD = (1, 1), (3, 2)
# How many products with the state each token takes.
_STATE_PRODUCTS = {"linear": 2, "delta": 3}


def count_with(operator: Any, formula: Callable[..., int]) -> None:
    """`formula` takes the operator's arguments."""
    internals.register_flops(operator, lambda *arguments, out_val=None: formula(*arguments))


def of_pass(operation: Operation, inputs: Arrays, is_backward: bool = False) -> Any:
    """An integer, which is symbolic if the sizes are."""
    function, q = operation.function, inputs.get("q")
    # A plain product's backward is two of its size.
    passes = 2 if is_backward else 1
    if (per_token := _STATE_PRODUCTS.get(function.partition("_")[0])) is not None:
        return 2 * passes * per_token * inputs["v"].numel() * inputs["q"].shape[-1]
    if q is None or function == "rotary_step":
        return 0
    dim, v_dim, expansion = q.shape[-1], _value_dim(operation, inputs), 0
    if function == "mla_attention":
        latents = inputs["kv_latent"].numel()
        expansion = 2 * passes * latents * q.shape[-2] * (dim + v_dim)
        dim += inputs["q_rope"].shape[-1] if "q_rope" in inputs else 0
    of_keys, of_values = _PRODUCTS.get(function, _BACKWARD if is_backward else _FORWARD)
    per_pair = 2 * q.shape[-2] * (of_keys * dim + of_values * v_dim)
    return expansion + per_pair * _pairs(inputs)


def _value_dim(operation: Operation, inputs: Arrays) -> Any:
    for name in "v_cache", "v", "w_up_v":
        if name in inputs:
            return inputs[name].shape[-1]
    return operation.settings.get("v_dim") or operation.settings.get("rank") or 0


def _pairs(inputs: Arrays) -> Any:
    """Of a query and a key in one sequence."""
    q, offsets = inputs["q"], inputs.get("cu_seqlens_q")
    sequences = q.shape[0] if offsets is None else offsets.shape[0] - 1
    keys = next(inputs[name] for name in ("k_cache", "cache", "kv_latent", "k") if name in inputs)
    if "cache_lens" in inputs:
        lengths = inputs["cache_lens"]
        capacity = keys.shape[1] * (
            inputs["block_table"].shape[1] if "block_table" in inputs else 1
        )
        if not _is_readable(lengths):
            return math.prod(q.shape[:-2]) * capacity
        q_lens = q.shape[1] if offsets is None else offsets.diff().long()
        if "k" in inputs:
            lengths = lengths + (inputs["k"].shape[1] if offsets is None else q_lens)
        return int((q_lens * lengths.long()).sum())
    if offsets is None:
        return sequences * q.shape[1] * keys.shape[1]
    if not _is_readable(offsets):
        return q.shape[0] * keys.shape[0] // torch.sym_max(sequences, 1)
    of_keys = inputs["cu_seqlens_k" if "cu_seqlens_k" in inputs else "cu_seqlens_q"]
    return int((offsets.diff().long() * of_keys.diff()).sum())


def _is_readable(array: Tensor) -> bool:
    """If not, caches count as full and packed sequences as equally long."""
    return type(array) is Tensor and not array.is_meta
