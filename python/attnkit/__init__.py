"""Exact attention with any mask, for PyTorch, JAX and NumPy, on GPUs and CPUs."""

import importlib
import sys
from types import ModuleType

from attnkit import compat, masks
from attnkit._ops import derivatives as _derivatives  # noqa: F401  (so that they get operators)
from attnkit._ops import rotary as _rotary  # noqa: F401
from attnkit._ops.attention import attention, attention_backward
from attnkit._ops.cache import attention_with_cache
from attnkit._ops.delta import delta_attention, delta_attention_backward, delta_attention_decode
from attnkit._ops.explain import (
    explain,
    explain_delta,
    explain_linear,
    explain_mla,
    explain_mla_decode,
    explain_top_keys,
    explain_with_cache,
)
from attnkit._ops.linear import linear_attention, linear_attention_backward, linear_attention_decode
from attnkit._ops.merge import merge
from attnkit._ops.mla.attention import mla_attention, mla_attention_backward
from attnkit._ops.mla.decode import mla_decode
from attnkit._ops.top_keys import top_keys
from attnkit._ops.write_cache import write_cache
from attnkit._threads import get_num_threads, set_num_threads
from attnkit.compat._route import offer_to_pytorch as _offer_to_pytorch
from attnkit.compat._route import route_sdpa
from attnkit.compat._sdpa import scaled_dot_product_attention

__version__ = "0.1.0"

__all__ = [
    "attention",
    "attention_backward",
    "attention_with_cache",
    "compat",
    "delta_attention",
    "delta_attention_backward",
    "delta_attention_decode",
    "explain",
    "explain_delta",
    "explain_linear",
    "explain_mla",
    "explain_mla_decode",
    "explain_top_keys",
    "explain_with_cache",
    "get_num_threads",
    "linear_attention",
    "linear_attention_backward",
    "linear_attention_decode",
    "masks",
    "merge",
    "mla_attention",
    "mla_attention_backward",
    "mla_decode",
    "route_sdpa",
    "scaled_dot_product_attention",
    "set_num_threads",
    "top_keys",
    "write_cache",
]

if hasattr(sys.modules.get("torch.nn.attention"), "register_flash_attention_impl"):
    _offer_to_pytorch()


def __getattr__(name: str) -> ModuleType:
    """The modules that import PyTorch or JAX load on first use."""
    if name in ("distributed", "flax", "transformers"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
