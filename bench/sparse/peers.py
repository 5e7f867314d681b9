"""Other libraries' attention over selected latents, as functions of q and k.

They take a list of keys for each query, which is made here, outside the timing.
"""

import importlib
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from bench.mla.decode import flash_mla
from bench.passes import Function
from bench.sparse.problem import Selected


def _key_lists(selected: Selected) -> Tensor:
    return selected.keys(selected.rows)[0].int()


def cudnn(selected: Selected, deterministic: bool) -> Function:
    """The kernels of cuDNN's frontend. Its own autograd function refuses Hopper."""
    library = importlib.import_module("cudnn.deepseek_sparse_attention")
    keys = _key_lists(selected)
    no_sinks = torch.full((selected.selection.shape.heads,), -torch.inf, device=keys.device)

    class Attend(torch.autograd.Function):
        @staticmethod
        def forward(context: Any, q: Tensor, k: Tensor) -> Any:
            results = library.sparse_attention_forward_wrapper(q, k, keys)
            context.save_for_backward(q, k, results["out"], results["lse"])
            return results["out"]

        @staticmethod
        def backward(context: Any, *d_outs: Tensor) -> tuple[Tensor, Tensor]:
            q, k, out, lse = context.saved_tensors
            results = library.sparse_attention_backward_wrapper(
                q, k, out, *d_outs, lse, no_sinks, keys, deterministic=deterministic
            )
            return results["dq"], results["dkv"]

    # Unlike indexing, squeeze has a backward that copies nothing.
    return lambda q, k: Attend.apply(q.squeeze(0), k.squeeze(0, 2)).unsqueeze(0)


def flashmla(selected: Selected, deterministic: bool) -> Function:
    function, keys = flash_mla().flash_mla_sparse_fwd, _key_lists(selected)[:, None]

    def attend(q: Tensor, k: Tensor) -> Tensor:
        if q.requires_grad:
            raise NotImplementedError("FlashMLA has no sparse backward")
        out: Tensor = function(q[0], k[0], keys, q.shape[-1] ** -0.5)[0]
        return out[None]

    return attend


PEERS: dict[str, Callable[[Selected, bool], Function]] = {"cudnn": cudnn, "flashmla": flashmla}
