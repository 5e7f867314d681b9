"""The changes to PyTorch that a route makes."""

import sys
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor
from torch.backends import mha
from torch.nn import functional

from attnkit._torch import internals
from attnkit.compat._sdpa import scaled_dot_product_attention

_SDPA = torch.ops.aten.scaled_dot_product_attention.default
_stock_sdpa = functional.scaled_dot_product_attention
_stock_multi_head = functional.multi_head_attention_forward
_is_diverted = False


def divert() -> ExitStack:
    """Closing the result undoes them."""
    with ExitStack() as changes:

        def replace(owner: Any, name: str, value: object) -> None:
            changes.callback(setattr, owner, name, getattr(owner, name))
            setattr(owner, name, value)

        # torch.compile guards on these two names, so a compiled model follows the route.
        replace(functional, "scaled_dot_product_attention", _routed)
        replace(functional, "multi_head_attention_forward", _multi_head)
        replace(sys.modules[__name__], "_is_diverted", True)
        # The second function makes the same graph either way, which its caches must tell apart.
        config = torch.compiler.config
        replace(config, "cache_key_tag", config.cache_key_tag + " attnkit")
        # This fused form of nn.MultiheadAttention has kernels of its own.
        changes.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
        mha.set_fastpath_enabled(False)
        # For code that imported the function by name, and for C++.
        library = changes.enter_context(internals.scoped_library("aten", "IMPL"))
        for key in "AutogradCPU", "AutogradCUDA", "CPU", "CUDA":
            library.impl(_SDPA, _kernel, key)
        return changes.pop_all()


def _routed(query: Any, *more: Any, **options: Any) -> Any:
    """Code may have imported it by name, and torch.fx calls it on proxies."""
    is_ours = _is_diverted and isinstance(query, Tensor)
    return (scaled_dot_product_attention if is_ours else _stock_sdpa)(query, *more, **options)


def _kernel(*arguments: Any, **options: Any) -> Any:
    """attnkit itself writes PyTorch's operator into an ONNX model."""
    is_ours = not internals.is_exporting_to_onnx()
    return (scaled_dot_product_attention if is_ours else _SDPA.decompose)(*arguments, **options)


def _multi_head(*arguments: Any, **options: Any) -> Any:
    return _stock_multi_head(*arguments, **options)
