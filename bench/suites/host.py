"""How long an eager call keeps the host busy."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import attnkit
from bench.case import DTYPES, Settings, Suite
from bench.reference import TOLERANCE, faults_beyond, worst_block_error
from bench.results import OURS, Measurement, Row
from bench.timing import host_ms

# [batch, seq, heads, dim]. A CPU runs the kernel inside the call, so there it is the smallest.
SHAPES = {"cuda": (1, 128, 8, 64), "cpu": (1, 1, 1, 64)}


def _exact(arrays: list[Tensor]) -> Tensor:
    q, k, v = (x.detach().double() for x in arrays)
    weights = (q @ k.mT * q.shape[-1] ** -0.5).exp().tril()
    return torch.matmul(weights / weights.sum(-1, keepdim=True), v)


@dataclass(frozen=True)
class HostCase:
    drop_in: bool
    trains: bool

    @property
    def name(self) -> str:
        function = "scaled_dot_product_attention" if self.drop_in else "attention"
        return f"{function}, recording gradients" if self.trains else function

    def measure(self, suite: str, settings: Settings) -> Iterator[Row]:
        device = settings.device
        for dtype in settings.dtypes if "fwd" in settings.passes else ():
            drawn = torch.randn(3, *SHAPES[device.type], dtype=DTYPES[dtype], device=device)
            arrays = [x.clone().requires_grad_(self.trains) for x in drawn]
            q, k, v = (x.transpose(1, 2) for x in arrays)
            calls = {OURS: partial(attnkit.attention, *arrays, causal=True)}
            if self.drop_in:
                ours = attnkit.scaled_dot_product_attention
                calls[OURS] = partial(ours, q, k, v, is_causal=True)
            if "sdpa" in settings.peers:
                calls["sdpa"] = partial(scaled_dot_product_attention, q, k, v, is_causal=True)

            out = calls[OURS]().detach()
            out = out.transpose(1, 2) if self.drop_in else out
            errors = {"out": worst_block_error(out, _exact([q, k, v]).transpose(1, 2))}
            measurements = {name: Measurement() for name in calls}
            measurements[OURS] = Measurement.judged(
                errors, faults_beyond(TOLERANCE[out.dtype], errors)
            )
            for _ in range(settings.rounds if measurements[OURS].status == "ok" else 0):
                for name, call in calls.items():
                    measurements[name].rounds_ms.append(host_ms(call, device))
            yield Row(suite, self.name, dtype, "fwd", "us", measurements=measurements)


SUITE = Suite(
    "host",
    "The wall-clock time until a small eager causal call returns, with the device idle: b1 s128 h8 "
    "d64 on a GPU, and one token of one head on a CPU. `sdpa` is PyTorch's "
    "scaled_dot_product_attention.",
    lambda _: [HostCase(drop_in, trains) for drop_in in (False, True) for trains in (False, True)],
)
