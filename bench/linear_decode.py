"""Checks, then times, one decode step of linear attention."""

import functools
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

import attnkit
from bench.attention_case import failure
from bench.cache_case import Entry, timed
from bench.case import DTYPES, Settings
from bench.linear_peers import fla_operations
from bench.linear_prefill import lightning_slopes
from bench.reference import TOLERANCE, faults_beyond, worst_block_error
from bench.results import OURS, Measurement, Row
from bench.timing import captured


@dataclass(frozen=True)
class LinearStep:
    batch: int
    heads: int
    dim: int

    @property
    def bytes_moved(self) -> int:
        """Each fp32 state is read and written once."""
        return 2 * self.batch * self.heads * self.dim**2 * 4


class LinearStepInputs:
    def __init__(self, step: LinearStep, dtype: torch.dtype, device: torch.device) -> None:
        normal = functools.partial(torch.randn, step.batch, device=device)
        self.q, self.k, self.v = (normal(1, step.heads, step.dim, dtype=dtype) for _ in range(3))
        self.slope = lightning_slopes(step.heads, device)
        self.states = normal(step.heads, step.dim, step.dim)  # in the order of the batch

    @functools.cached_property
    def exact(self) -> tuple[Tensor, Tensor]:
        """The output and the next states, from fp64 arithmetic."""
        q, k, v = (x.transpose(1, 2).double() for x in (self.q, self.k, self.v))
        states = (self.states * (-self.slope.double()).exp()[:, None, None]).addcmul_(k.mT, v)
        return (q @ states).transpose(1, 2), states.float()


@dataclass(frozen=True)
class Decoder:
    """Batch entry `b` has its state at `slots[b]`, in `pool` and in the states `step` returns."""

    step: Callable[[], tuple[Tensor, Tensor]]
    pool: Tensor
    slots: Tensor | slice


def ours(inputs: LinearStepInputs) -> Decoder:
    pool = inputs.states.clone()
    slots = torch.randperm(len(pool), device=pool.device).int()
    arrays = inputs.q, inputs.k, inputs.v, pool, slots
    return Decoder(
        lambda: (attnkit.linear_attention_decode(*arrays, slope=inputs.slope), pool), pool, slots
    )


def fla(inputs: LinearStepInputs) -> Decoder:
    pool = inputs.states.clone()
    step = functools.partial(
        fla_operations().fused_recurrent_simple_gla,
        *(inputs.q, inputs.k, inputs.v),
        g_gamma=-inputs.slope,
        scale=1.0,
        initial_state=pool,
        output_final_state=True,
    )
    return Decoder(step, pool, slice(None))


def in_place_torch(inputs: LinearStepInputs) -> Decoder:
    pool, kept = inputs.states.clone(), (-inputs.slope).exp()[:, None, None]

    def step() -> tuple[Tensor, Tensor]:
        q, k, v = (x.transpose(1, 2).float() for x in (inputs.q, inputs.k, inputs.v))
        out = q @ pool.mul_(kept).addcmul_(k.mT, v)
        return out.transpose(1, 2).to(inputs.q.dtype), pool

    return Decoder(step, pool, slice(None))


PEERS = {"fla": fla, "torch": in_place_torch}


def _checked(
    build: Callable[[LinearStepInputs], Decoder], inputs: LinearStepInputs, settings: Settings
) -> Entry:
    """Checks the very call that will be timed, which on a GPU is the replay of a graph."""
    exact_out, exact_states = inputs.exact
    try:
        decoder = build(inputs)
        decoder.step()
        step = captured(decoder.step) if settings.on_gpu else decoder.step
        # The graph's buffer may hold an earlier right answer.
        step()[0].fill_(torch.nan)
        decoder.pool[decoder.slots] = inputs.states
        out, states = step()
        out_error = worst_block_error(out, exact_out)
        state_error = worst_block_error(
            states[decoder.slots].transpose(1, 2), exact_states.transpose(1, 2)
        )
    except Exception as raised:
        return Entry(failure(raised, settings.device))
    of_out, of_states = {"out against fp64": out_error}, {"states against fp64": state_error}
    faults = faults_beyond(TOLERANCE[inputs.q.dtype], of_out)
    faults += faults_beyond(TOLERANCE[torch.float32], of_states)
    measurement = Measurement.judged(of_out | of_states, faults)
    return Entry(measurement, None if faults else lambda: step()[0])


@dataclass(frozen=True)
class LinearDecodeCase:
    step: LinearStep
    peer: str

    @property
    def name(self) -> str:
        return f"decode b{self.step.batch} h{self.step.heads} d{self.step.dim}"

    def measure(self, suite: str, settings: Settings) -> Iterator[Row]:
        for dtype in settings.dtypes if "fwd" in settings.passes else ():
            inputs = LinearStepInputs(self.step, DTYPES[dtype], settings.device)
            entries = {OURS: _checked(ours, inputs, settings)}
            if self.peer in settings.peers:
                entries[self.peer] = _checked(PEERS[self.peer], inputs, settings)
            measurements = timed(entries, settings)
            yield Row(suite, self.name, dtype, "step", "GB/s", self.step.bytes_moved, measurements)
