"""What planning adds to a call, beside a call that hides the same keys with no plan."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch

import attnkit
from attnkit import masks
from bench.case import DTYPES, Settings, Suite
from bench.reference import TOLERANCE, faults_beyond, worst_block_error
from bench.results import OURS, Measurement, Row
from bench.timing import host_ms, interleaved_rounds

HEADS, DIM = 4, 64
UNPLANNED = "unplanned"

# Given the tokens and their device, the options of both calls. Without cu_seqlens they are batched.
Options = Callable[[torch.Tensor], tuple[dict[str, Any], dict[str, Any]]]


def _offsets(tokens: torch.Tensor, length: int) -> torch.Tensor:
    return torch.arange(0, len(tokens) + 1, length, dtype=torch.int32, device=tokens.device)


def causal_ranges(tokens: torch.Tensor) -> tuple[dict[str, Any], dict[str, Any]]:
    return {"mask": masks.row_ends(tokens + 1)}, {"causal": True}


def one_document(tokens: torch.Tensor) -> tuple[dict[str, Any], dict[str, Any]]:
    return {"mask": masks.documents(tokens * 0), "causal": True}, {"causal": True}


def documents(tokens: torch.Tensor) -> tuple[dict[str, Any], dict[str, Any]]:
    return {"mask": masks.documents(tokens // 1024)}, {"cu_seqlens_q": _offsets(tokens, 1024)}


def short_prefixes(tokens: torch.Tensor) -> tuple[dict[str, Any], dict[str, Any]]:
    packed = {"cu_seqlens_q": _offsets(tokens, 10)}
    lengths = torch.ones_like(tokens[::10])
    return {"mask": masks.prefix_lm(lengths), **packed}, {"causal": True, **packed}


@dataclass(frozen=True)
class PlanningCase:
    name: str
    tokens: int
    options: Options
    on_host: bool = False

    def measure(self, suite: str, settings: Settings) -> Iterator[Row]:
        dtype, device = settings.dtypes[0], settings.device
        drawn = torch.randn(4, self.tokens, HEADS, DIM, dtype=DTYPES[dtype], device=device)
        chosen = self.options(torch.arange(self.tokens, device=device))
        for stage in settings.passes:
            calls = {
                name: _pass(drawn, options, stage)
                for name, options in zip((OURS, UNPLANNED), chosen, strict=True)
            }
            ours, theirs = (call().reshape(1, -1, HEADS, DIM) for call in calls.values())
            errors = {stage: worst_block_error(ours, theirs)}
            measurements = {
                OURS: Measurement.judged(errors, faults_beyond(TOLERANCE[ours.dtype], errors)),
                UNPLANNED: Measurement(),
            }
            if self.on_host:
                for _ in range(settings.rounds):
                    for name, call in calls.items():
                        measurements[name].rounds_ms.append(host_ms(call, device))
            else:
                for name, rounds_ms in interleaved_rounds(calls, settings).items():
                    measurements[name].rounds_ms = rounds_ms
            yield Row(suite, self.name, dtype, stage, "us", measurements=measurements)


def _pass(drawn: torch.Tensor, options: dict[str, Any], stage: str) -> Callable[[], torch.Tensor]:
    *arrays, d_out = drawn if "cu_seqlens_q" in options else drawn[:, None]
    if stage == "fwd":
        return partial(attnkit.attention, *arrays, **options)
    leaves = [array.detach().requires_grad_() for array in arrays]
    out = attnkit.attention(*leaves, **options)
    return lambda: torch.autograd.grad(out, leaves, d_out, retain_graph=True)[2]


def _cases(settings: Settings) -> list[PlanningCase]:
    small = 128 if settings.on_gpu else 1
    lengths = (1 << 18, 1 << 20, 1 << 22) if settings.on_gpu else (1 << 14, 1 << 16)
    sequences = 100_000 if settings.on_gpu else 10_000
    return [
        PlanningCase("host time, ranges", small, causal_ranges, on_host=True),
        PlanningCase("host time, documents", small, one_document, on_host=True),
        *(PlanningCase(f"documents of 1024 in {n} tokens", n, documents) for n in lengths),
        PlanningCase(f"prefix_lm on {sequences} sequences of 10", 10 * sequences, short_prefixes),
    ]


SUITE = Suite(
    "planning",
    f"A call at h{HEADS} d{DIM} that plans its mask, beside an `unplanned` one that hides the same "
    "keys with `causal` or cu_seqlens, and whose results it must match. Host time is the "
    "wall-clock time until a small call returns, with the device idle.",
    _cases,
)
