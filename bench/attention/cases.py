"""attnkit's attention beside other libraries', or beside itself without a modifier."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch

import attnkit
from bench.attention import patterns
from bench.attention.peers import on_packed_tokens, peer_for
from bench.attention.problem import Problem, Shape
from bench.attention.reference import reference_error
from bench.case import BOTH, Case, Trial, Work
from bench.check import Check, by_head
from bench.contest import Contest
from bench.passes import Function

# Makes a problem's modifiers.
Modifier = Callable[[Shape, torch.dtype, torch.device], dict[str, Any]]


def ours_for(problem: Problem) -> Function:
    options = problem.options()
    attend = partial(attnkit.attention, **options, **problem.modifiers)
    return on_packed_tokens(attend) if "cu_seqlens_q" in options else attend


def _usual_peers(trial: Trial) -> list[str]:
    if not trial.settings.on_gpu:
        return ["sdpa"]
    return ["efficient"] if trial.dtype == torch.float32 else ["cudnn", "flash", "fa3"]


def attention_case(
    plain: Problem,
    label: str = "",
    *,
    peers: Sequence[str] | None = None,
    modifier: Modifier | None = None,
    baseline: str | None = None,
    passes: Sequence[str] = BOTH,
) -> Case:
    """`baseline` names a column for attnkit without the modifier."""

    def contest(trial: Trial) -> Contest:
        shape, dtype, device = plain.shape, trial.dtype, trial.device
        problem = replace(plain, modifiers=modifier(shape, dtype, device)) if modifier else plain
        inputs = shape.random_inputs(dtype, device)
        check = Check(
            reference_error(problem, inputs, gradients="bwd" in trial.passes),
            from_peer=by_head,
            bitwise_repeatable=problem.modifiers.get("deterministic", False),
        )
        names = _usual_peers(trial) if peers is None else peers
        return Contest(
            trial,
            Work.flops(problem.forward_operations(device), trial.settings),
            check,
            inputs.pass_of,
            ours=partial(ours_for, problem),
            peers={name: partial(peer_for, name, problem, dtype, device) for name in names},
            baselines={baseline: partial(ours_for, plain)} if baseline else {},
        )

    return Case(f"{label} {plain.name}".strip(), contest, passes)


def dense_case(shape: Shape, label: str = "") -> Case:
    return attention_case(patterns.dense(shape), label)
