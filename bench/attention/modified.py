"""Attention with modifiers, beside peers that are given the same ones."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch

import attnkit
from bench.attention.attn_masks import AttnMask
from bench.attention.cases import ours_for
from bench.attention.dropout import dropout_factors, same_draws
from bench.attention.peers import peer_for, sdpa
from bench.attention.problem import Problem
from bench.attention.reference import reference_error
from bench.case import BACKWARD, BOTH, Case, Trial, Work
from bench.check import Check, by_head
from bench.contest import Contest
from bench.memory import peak_memory
from bench.passes import Function, Inputs, Pass
from bench.results import OURS, Row

# A softcap of 50 hardly changes the scores of normal queries, so the fp64 check takes larger ones.
_SHARPER = 4

# An implementation, and the problem that it was given.
_Entrant = tuple[Function, Problem]


@dataclass(frozen=True)
class Modified:
    label: str
    plain: Problem
    peers: Sequence[str] = ()
    softcap: float = 0.0
    alibi: bool = False
    dropout_p: float = 0.0
    sinks: bool = False  # for attnkit alone: no peer has them
    attn_mask: AttnMask | None = None
    deterministic: bool = False

    def __str__(self) -> str:
        mask = f" {self.plain.name}" if self.plain.masked else ""
        return f"{self.label}{mask} {self.plain.shape}"

    @property
    def case(self) -> Case:
        return Case(str(self), self._contest, BACKWARD if self.deterministic else BOTH)

    @property
    def memory_case(self) -> Case:
        def rows(trial: Trial) -> Iterator[Row]:
            function, _ = self._ours(self._problem(trial.device))
            ours = peak_memory(trial, self._inputs(trial), function, "bwd")
            yield trial.row("peak", Work("MiB"), {OURS: ours})

        return Case(f"memory {self}", rows, BACKWARD)

    def _problem(self, device: torch.device) -> Problem:
        shape = self.plain.shape
        options = ("softcap", "dropout_p", "deterministic")
        modifiers: dict[str, Any] = {n: getattr(self, n) for n in options if getattr(self, n)}
        if self.alibi:
            heads = torch.arange(1, shape.heads + 1, device=device)
            modifiers["alibi_slopes"] = 2 ** (-8 * heads / shape.heads)
        if self.sinks:
            # About as heavy as all of a row's keys, so that the check notices their absence.
            keys = self.plain.forward_operations(device) / shape.operations(shape.q_len)
            modifiers["sinks"] = math.log(keys) + torch.rand(shape.heads, device=device)
        return replace(self.plain, modifiers=modifiers)

    def _inputs(self, trial: Trial) -> Inputs:
        inputs = self.plain.shape.random_inputs(trial.dtype, trial.device)
        if self.attn_mask:
            array = self.attn_mask(self.plain.shape, trial.dtype, trial.device)
            (inputs.trained if array.requires_grad else inputs.fixed)["attn_mask"] = array
        return inputs

    def _ours(self, problem: Problem) -> _Entrant:
        if not self.attn_mask:
            return ours_for(problem), problem
        if self.deterministic:  # which the drop-in has no argument for
            attend = ours_for(problem)
            return lambda attn_mask, **arrays: attend(**arrays, bias=attn_mask), problem
        drop_in = sdpa(problem.shape.causal, attnkit.scaled_dot_product_attention)
        return partial(drop_in, **problem.modifiers), problem

    def _contest(self, trial: Trial) -> Contest:
        problem, inputs = self._problem(trial.device), self._inputs(trial)
        theirs, default = _without(problem, "sinks"), _without(problem, "deterministic")
        probed = inputs
        if self.softcap:
            probed = replace(inputs, trained=inputs.trained | {"q": _SHARPER * inputs.trained["q"]})
        seeded = same_draws(trial.device)
        # Under dropout or sinks the libraries' results differ, so each gets its own reference.
        alike = not (self.dropout_p or self.sinks)

        def peer(name: str) -> _Entrant:
            return peer_for(name, theirs, trial.dtype, trial.device), theirs

        def pass_of(entrant: _Entrant, stage: str) -> Pass:
            function, given = entrant
            timed = seeded(inputs.pass_of)(function, stage)
            candidate = replace(timed, results=seeded(timed.results))
            if probed is not inputs:
                probe = seeded(probed.pass_of)(function, stage).results
                candidate = replace(candidate, probe=seeded(probe))
            if alike:
                return candidate
            factors = partial(dropout_factors, function, given, inputs) if self.dropout_p else None
            return replace(candidate, error=reference_error(given, probed, stage == "bwd", factors))

        check = Check(
            reference_error(problem, probed, gradients="bwd" in trial.passes),
            from_peer=by_head if alike else None,
            bitwise_repeatable=self.deterministic,
        )
        return Contest(
            trial,
            Work.flops(problem.forward_operations(trial.device), trial.settings),
            check,
            pass_of,
            ours=partial(self._ours, problem),
            peers={name: partial(peer, name) for name in self.peers},
            baselines={"default": partial(self._ours, default)} if self.deterministic else {},
        )


def _without(problem: Problem, modifier: str) -> Problem:
    return replace(problem, modifiers={n: x for n, x in problem.modifiers.items() if n != modifier})
