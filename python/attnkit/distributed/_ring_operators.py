"""The ring's passes as PyTorch operators, which autograd and torch.compile take whole."""

from typing import Any, NoReturn

import torch
from torch import Tensor

from attnkit._torch.internals import process_group_named
from attnkit._torch.registration import define_operator
from attnkit.distributed._inputs import sum_dtype
from attnkit.distributed._ring_passes import RingPasses
from attnkit.distributed._ring_schedule import RingSchedule
from attnkit.distributed._sharding import Sharding

_ARRAYS = "Tensor q, Tensor k, Tensor v, Tensor? sinks, Tensor? document_ids"
_SETTINGS = (
    "str group_name, bool zigzag, SymInt? left, SymInt? right, float? scale, float? softcap, "
    "bool deterministic"
)


def _passes(q: Tensor, k: Tensor, v: Tensor, sinks: Tensor | None, *rest: Any) -> RingPasses:
    document_ids, group_name, zigzag, left, right, scale, softcap, deterministic = rest
    group = process_group_named(group_name)
    sharding = Sharding(group_name, group.rank(), group.size(), zigzag)
    schedule = RingSchedule(sharding, q, k, left, right, document_ids)
    options = {"scale": scale, "softcap": softcap, "deterministic": deterministic}
    return RingPasses(q, k, v, sinks, schedule, options)


def _forward(*arguments: Any) -> tuple[Tensor, Tensor]:
    return _passes(*arguments).forward()


def _backward(results_and_upstream: list[Tensor], *arguments: Any) -> list[Tensor]:
    return _passes(*arguments).backward(*results_and_upstream)


def _results_like(q: Tensor, k: Tensor, v: Tensor, *rest: Any) -> tuple[Tensor, Tensor]:
    rows = q.shape[:-1]
    return q.new_empty(*rows, v.shape[-1]), q.new_empty(rows, dtype=sum_dtype(q))


def _gradients_like(results_and_upstream: list[Tensor], *arguments: Any) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arguments[:4] if x is not None]


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    ctx.save_for_backward(*output, *inputs[:5])
    ctx.settings = inputs[5:]


def _differentiate(ctx: Any, d_out: Tensor, d_lse: Tensor) -> tuple[Tensor | None, ...]:
    out, lse, *arrays = ctx.saved_tensors
    gradients = torch.ops.attnkit.ring_attention_backward(
        [out, lse, d_out, d_lse], *arrays, *ctx.settings
    )
    return *gradients, *[None] * (len(arrays) + len(ctx.settings) - len(gradients))


def _refuse_double_backward(ctx: Any, *upstream: Tensor) -> NoReturn:
    raise NotImplementedError("ring_attention has no second derivatives; use ulysses_attention")


ring_forward = define_operator(
    f"ring_attention({_ARRAYS}, {_SETTINGS}) -> (Tensor, Tensor)",
    _forward,
    _results_like,
    _differentiate,
    _save,
)
define_operator(
    f"ring_attention_backward(Tensor[] results_and_upstream, {_ARRAYS}, {_SETTINGS}) -> Tensor[]",
    _backward,
    _gradients_like,
    _refuse_double_backward,
)
