"""The forward and backward passes of linear attention."""

import math
import random
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import attnkit
from bench.case import Case, Trial, Work
from bench.check import sampled_check
from bench.contest import Contest, Forms
from bench.linear.peers import CHUNKED_FORMS, chunked, fla
from bench.passes import Function, Inputs, Sample

_REFERENCE_CHUNK = 256

PEERS: dict[str, Callable[[Inputs], Function | Forms]] = {
    "fla": lambda inputs: fla(inputs.fixed["slope"]),
    "torch": lambda _: CHUNKED_FORMS,
}


def lightning_slopes(heads: int, device: torch.device) -> Tensor:
    return torch.exp2(-8 * torch.arange(1, heads + 1, device=device) / heads)


@dataclass(frozen=True)
class LinearShape:
    batch: int
    length: int
    heads: int
    dim: int
    gated: bool = False  # a trained log_gate takes the place of the slopes

    def __str__(self) -> str:
        gate = " trained log_gate" if self.gated else ""
        return f"b{self.batch} s{self.length} h{self.heads} d{self.dim}{gate}"

    def random_inputs(self, dtype: torch.dtype, device: torch.device) -> Inputs:
        rows = self.batch, self.length, self.heads
        normal = partial(torch.randn, *rows, self.dim, dtype=dtype, device=device)
        arrays, d_out = {name: normal() for name in ("q", "k", "v")}, normal()
        slope = lightning_slopes(self.heads, device)
        if self.gated:
            log_gate = -2 * slope * torch.rand(rows, device=device)
            return Inputs(arrays | {"log_gate": log_gate}, d_out)
        return Inputs(arrays, d_out, fixed={"slope": slope})


def _one_head(batch: int, head: int, name: str, array: Tensor) -> Tensor:
    return array[head, None] if name == "slope" else array[batch, None, :, head, None]


def head_samples(batch: int, heads: int) -> list[Sample]:
    """The first head of the batch, the last and a random one."""
    chosen = {(0, 0), (batch - 1, heads - 1), (random.randrange(batch), random.randrange(heads))}
    return [partial(_one_head, *place) for place in chosen]


def _ours(**arrays: Any) -> Tensor:
    out: Tensor = attnkit.linear_attention(**arrays)[0]
    return out


def linear_case(shape: LinearShape, peers: Sequence[str] = (), dtype: str | None = None) -> Case:
    def contest(trial: Trial) -> Contest:
        inputs = shape.random_inputs(trial.dtype, trial.device)
        reference = chunked(math.gcd(shape.length, _REFERENCE_CHUNK))
        array_bytes = inputs.d_out.nbytes
        return Contest(
            trial,
            Work("GB/s", forward=4 * array_bytes, backward=7 * array_bytes),
            sampled_check(inputs, reference, head_samples(shape.batch, shape.heads)),
            inputs.pass_of,
            ours=lambda: _ours,
            peers={name: partial(PEERS[name], inputs) for name in peers},
        )

    return Case(f"{shape} in {dtype}" if dtype else str(shape), contest, dtype=dtype)
