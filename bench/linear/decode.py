"""One decode step of linear attention."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

import attnkit
from bench.case import FORWARD, Case, Trial
from bench.contest import Contest
from bench.linear.peers import fla_operations
from bench.linear.prefill import lightning_slopes
from bench.passes import Results
from bench.steps import Recurrence, recurrent_contest


class StepInputs:
    def __init__(self, batch: int, heads: int, dim: int, trial: Trial) -> None:
        normal = partial(torch.randn, batch, device=trial.device)
        self.q, self.k, self.v = (normal(1, heads, dim, dtype=trial.dtype) for _ in range(3))
        self.slope = lightning_slopes(heads, trial.device)
        self.states = normal(heads, dim, dim)  # in the order of the batch

    def exact(self) -> Results:
        q, k, v = (x.transpose(1, 2).double() for x in (self.q, self.k, self.v))
        states = (self.states * (-self.slope.double()).exp()[:, None, None]).addcmul_(k.mT, v)
        return {"out": (q @ states).transpose(1, 2), "states": states.float()}


def _ours(inputs: StepInputs) -> Recurrence:
    pool = inputs.states.clone()
    slots = torch.randperm(len(pool), device=pool.device).int()
    arrays = inputs.q, inputs.k, inputs.v, pool, slots
    return Recurrence(
        lambda: (attnkit.linear_attention_decode(*arrays, slope=inputs.slope), pool), pool, slots
    )


def _fla(inputs: StepInputs) -> Recurrence:
    pool = inputs.states.clone()
    step = partial(
        fla_operations().fused_recurrent_simple_gla,
        *(inputs.q, inputs.k, inputs.v),
        g_gamma=-inputs.slope,
        scale=1.0,
        initial_state=pool,
        output_final_state=True,
    )
    return Recurrence(step, pool, slice(None))


def _in_place_torch(inputs: StepInputs) -> Recurrence:
    pool, kept = inputs.states.clone(), (-inputs.slope).exp()[:, None, None]

    def step() -> tuple[Tensor, Tensor]:
        q, k, v = (x.transpose(1, 2).float() for x in (inputs.q, inputs.k, inputs.v))
        out = q @ pool.mul_(kept).addcmul_(k.mT, v)
        return out.transpose(1, 2).to(inputs.q.dtype), pool

    return Recurrence(step, pool, slice(None))


PEERS: dict[str, Callable[[StepInputs], Recurrence]] = {"fla": _fla, "torch": _in_place_torch}


def linear_step_case(batch: int, heads: int, dim: int, peers: Sequence[str]) -> Case:
    def contest(trial: Trial) -> Contest:
        inputs = StepInputs(batch, heads, dim, trial)
        ours, others = partial(_ours, inputs), {n: partial(PEERS[n], inputs) for n in peers}
        return recurrent_contest(trial, inputs.states, inputs.exact(), ours, others)

    return Case(f"decode b{batch} h{heads} d{dim}", contest, FORWARD)
