"""What planning adds to a call, beside a call that hides the same keys with no plan."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import attnkit
from attnkit import masks
from bench.case import Case, Settings, Suite, Trial, Work
from bench.check import Check, worst_block_error
from bench.contest import Contest
from bench.passes import Pass
from bench.timing import Timer, burst_ms, host_ms

HEADS, DIM = 4, 64

# The options of the planned call and of the unplanned one. Without cu_seqlens a call is batched.
Pair = tuple[dict[str, Any], dict[str, Any]]


def _offsets(tokens: Tensor, length: int) -> Tensor:
    return torch.arange(0, len(tokens) + 1, length, dtype=torch.int32, device=tokens.device)


def causal_ranges(tokens: Tensor) -> Pair:
    return {"mask": masks.row_ends(tokens + 1)}, {"causal": True}


def one_document(tokens: Tensor) -> Pair:
    return {"mask": masks.documents(tokens * 0), "causal": True}, {"causal": True}


def documents(tokens: Tensor) -> Pair:
    return {"mask": masks.documents(tokens // 1024)}, {"cu_seqlens_q": _offsets(tokens, 1024)}


def short_prefixes(tokens: Tensor) -> Pair:
    packed = {"cu_seqlens_q": _offsets(tokens, 10)}
    lengths = torch.ones_like(tokens[::10])
    return {"mask": masks.prefix_lm(lengths), **packed}, {"causal": True, **packed}


def _pass(drawn: Tensor, options: dict[str, Any], stage: str) -> Pass:
    *arrays, d_out = drawn if "cu_seqlens_q" in options else drawn[:, None]
    if stage == "fwd":
        forward = partial(attnkit.attention, *arrays, **options)
        return Pass(forward, lambda: {"out": forward()})
    leaves = [array.detach().requires_grad_() for array in arrays]
    out = attnkit.attention(*leaves, **options)
    backward = partial(torch.autograd.grad, out, leaves, d_out, retain_graph=True)
    return Pass(backward, lambda: {"d_v": backward()[2]})


def planning_case(
    name: str, tokens: int, options: Callable[[Tensor], Pair], timer: Timer = burst_ms
) -> Case:
    def contest(trial: Trial) -> Contest:
        drawn = torch.randn(4, tokens, HEADS, DIM, dtype=trial.dtype, device=trial.device)
        planned, unplanned = options(torch.arange(tokens, device=trial.device))

        def error(result: str, actual: Tensor) -> float:
            expected = _pass(drawn, unplanned, "fwd" if result == "out" else "bwd").results()
            pair = (x.reshape(1, -1, HEADS, DIM) for x in (actual, expected[result]))
            return worst_block_error(*pair)

        return Contest(
            trial,
            Work("us"),
            Check(error, reference="unplanned"),
            partial(_pass, drawn),
            ours=lambda: planned,
            baselines={"unplanned": lambda: unplanned},
            timer=timer,
        )

    return Case(name, contest)


def _cases(settings: Settings) -> list[Case]:
    small = 128 if settings.on_gpu else 1
    lengths = (1 << 18, 1 << 20, 1 << 22) if settings.on_gpu else (1 << 14, 1 << 16)
    sequences = 100_000 if settings.on_gpu else 10_000
    cases = [
        planning_case("host time, ranges", small, causal_ranges, host_ms),
        planning_case("host time, documents", small, one_document, host_ms),
        *(planning_case(f"documents of 1024 in {n} tokens", n, documents) for n in lengths),
        planning_case(f"prefix_lm on {sequences} sequences of 10", 10 * sequences, short_prefixes),
    ]
    return [replace(case, dtype=settings.dtypes[0]) for case in cases]


PLANNING = Suite(
    "planning",
    f"A call at h{HEADS} d{DIM} that plans its mask, beside an `unplanned` one that hides the same "
    "keys with `causal` or cu_seqlens, and whose results it must match. Host time is the "
    "wall-clock time until a small call returns, with the device idle.",
    _cases,
)
