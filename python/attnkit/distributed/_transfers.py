"""The two ways in which tensors move between ranks."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from attnkit._torch.internals import process_group_named
from attnkit._torch.registration import define_operator
from attnkit.distributed._sharding import Sharding


def all_to_all(sharding: Sharding, *arrays: Tensor) -> list[Tensor]:
    """Sends `array[r]` to rank `r`, and returns arrays whose entry `r` came from rank `r`.

    The arrays share one autograd node, so ranks stay in step whichever results their losses use.
    """
    if sharding.size == 1:
        return list(arrays)
    received: list[Tensor] = torch.ops.attnkit.all_to_all(list(arrays), sharding.group_name)
    return received


def for_every_rank(sharding: Sharding, x: Tensor) -> Tensor:
    """Makes `all_to_all` gather `x`. Its gradient is then the sum of those of the copies."""
    return x.expand(sharding.size, *x.shape)


def _bytes_of(x: Tensor) -> Tensor:
    # Backends differ in the dtypes that they take: gloo has neither int16 nor fp8.
    return x.view(-1).view(torch.uint8)


def _all_to_all(arrays: list[Tensor], group_name: str) -> list[Tensor]:
    group = process_group_named(group_name)
    sent, received = [x.contiguous() for x in arrays], _results_like(arrays, group_name)
    transfers: list[Any] = [
        dist.all_to_all_single(_bytes_of(target), _bytes_of(source), group=group, async_op=True)
        for source, target in zip(sent, received, strict=True)
        if source.numel()
    ]
    for transfer in transfers:
        transfer.wait()
    return received


def _results_like(arrays: list[Tensor], group_name: str) -> list[Tensor]:
    return [x.new_empty(x.shape) for x in arrays]


def _keep_group(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.group_name = inputs[1]


def _send_back(ctx: Any, gradients: list[Tensor]) -> tuple[list[Tensor], None]:
    return torch.ops.attnkit.all_to_all(gradients, ctx.group_name), None


define_operator(
    "all_to_all(Tensor[] arrays, str group_name) -> Tensor[]",
    _all_to_all,
    _results_like,
    _send_back,
    _keep_group,
)


class Shift:
    """Starts to move arrays `hops` ranks up the ring. The caller computes until it calls `wait`.

    NCCL pairs transfers by their order and gloo by their tags, so every rank starts its shifts in
    the same order, and those that are under way together have tags of their own.
    """

    def __init__(
        self, sharding: Sharding, arrays: Sequence[Tensor], hops: int, first_tag: int = 0
    ) -> None:
        self._device = arrays[0].device
        self._received = list(arrays)
        self._transfers: list[dist.Work] = []
        if hops % sharding.size == 0:
            return
        group = process_group_named(sharding.group_name)
        # Unlike its collectives, gloo's sends read only host memory.
        through_host = arrays[0].is_cuda and "cuda:gloo" in dist.get_backend_config(group)
        self._sent = [(x.cpu() if through_host else x).contiguous() for x in arrays]
        self._received = [x.new_empty(x.shape) for x in self._sent]
        above, below = (
            dist.get_global_rank(group, (sharding.rank + offset) % sharding.size)
            for offset in (hops, -hops)
        )
        operations = []
        for tag, (sent, received) in enumerate(
            zip(self._sent, self._received, strict=True), first_tag
        ):
            if sent.numel():
                operations.append(dist.P2POp(dist.isend, sent, above, group, tag))
                operations.append(dist.P2POp(dist.irecv, received, below, group, tag))
        if operations:
            self._transfers = dist.batch_isend_irecv(operations)

    def wait(self) -> list[Tensor]:
        """The arrays from `hops` ranks down. Under NCCL only the stream waits, not the host."""
        for transfer in self._transfers:
            transfer.wait()
        self._transfers, self._sent = [], []
        return [x.to(self._device) for x in self._received]
