"""Packed queries on a paged cache. As in FlashAttention, only a backward refuses gradients."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from attnkit import attention_with_cache
from attnkit._torch.registration import define_operator


def _refuse(upstream: Tensor, inputs: list[Tensor]) -> NoReturn:
    raise NotImplementedError(
        "block_table: flash_attn_varlen_func has no backward on pages; to train, pass packed k "
        "and v without block_table"
    )


# A compiler traces the backward with the forward, so the refusal must wait inside an operator.
_refused_gradients = define_operator(
    "refuse_paged_backward(Tensor upstream, Tensor[] inputs) -> Tensor[]",
    _refuse,
    lambda upstream, inputs: [torch.empty_like(x) for x in inputs],
)


class _WithoutBackward(torch.autograd.Function):
    """Ties a result to the inputs that require a gradient."""

    @staticmethod
    def forward(ctx: Any, result: Tensor, *trained: Tensor) -> Tensor:
        # The caches are written again before any backward, so it keeps stand-ins of one element.
        ctx.save_for_backward(*[x.new_empty(()).expand(x.shape) for x in trained])
        return result.detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_refused_gradients(upstream, list(ctx.saved_tensors))


def attend_to_pages(
    q: Tensor, k: Tensor, v: Tensor, lengths: Tensor, dropout_p: float, **options: Any
) -> Any:
    if dropout_p != 0:
        raise NotImplementedError(f"dropout_p: expected 0 with block_table, got {dropout_p}")
    arrays = q, k, v, options["alibi_slopes"]
    trained = [x for x in arrays if isinstance(x, Tensor) and x.requires_grad]
    if not trained or not torch.is_grad_enabled():
        return attention_with_cache(q, k, v, lengths, **options)
    with torch.no_grad():
        results = attention_with_cache(q, k, v, lengths, **options)
    if isinstance(results, Tensor):
        return _WithoutBackward.apply(results, *trained)
    return tuple([_WithoutBackward.apply(x, *trained) for x in results])
