"""Checks, then times, jitted attention on JAX arrays."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

from torch.utils.dlpack import from_dlpack

import attnkit
from bench.attention_case import BACKWARD_PER_FORWARD, failure
from bench.case import DTYPES, Settings
from bench.problem import Inputs, Problem, Shape, causal
from bench.reference import TOLERANCE, SampledReference, faults_beyond
from bench.results import OURS, Measurement, Row
from bench.timing import Call, interleaved_rounds

Pass = Callable[[], dict[str, Any]]


def _jitted_pass(attend: Callable[..., Any], inputs: Inputs, stage: str) -> Pass:
    # PyTorch holds the inputs and the reference on the same GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    *qkv, d_out = map(jax.numpy.from_dlpack, (inputs.q, inputs.k, inputs.v, inputs.d_out))
    if stage == "fwd":
        forward = jax.jit(attend)
        return lambda: {"out": forward(*qkv).block_until_ready()}
    _, pull_back = jax.jit(partial(jax.vjp, attend))(*qkv)
    backward = jax.jit(lambda pull, d: dict(zip(("dq", "dk", "dv"), pull(d), strict=True)))
    return lambda: {n: x.block_until_ready() for n, x in backward(pull_back, d_out).items()}


def _peer(implementation: Any, is_causal: bool, *qkv: Any) -> Any:
    import jax

    return jax.nn.dot_product_attention(*qkv, is_causal=is_causal, implementation=implementation)


@dataclass(frozen=True)
class JaxCase:
    name: str
    shape: Shape
    is_causal: bool

    def measure(self, suite: str, settings: Settings) -> Iterator[Row]:
        problem = Problem(self.shape, causal if self.is_causal else None)
        contenders: dict[str, Callable[..., Any]] = {
            OURS: partial(attnkit.attention, causal=self.is_causal)
        }
        if (peer := "cudnn" if settings.on_gpu else "xla") in settings.peers:
            contenders[peer] = partial(_peer, peer, self.is_causal)
        forward = problem.forward_operations(settings.device)
        for dtype in settings.dtypes:
            inputs = Inputs.random(self.shape, DTYPES[dtype], settings.device)
            reference = SampledReference(problem, inputs, "bwd" in settings.passes)
            for stage in settings.passes:
                operations = forward * (BACKWARD_PER_FORWARD if stage == "bwd" else 1)
                found = _measure(contenders, inputs, reference, stage, settings)
                yield Row(suite, self.name, dtype, stage, settings.flops_unit, operations, found)


def _measure(
    contenders: dict[str, Callable[..., Any]],
    inputs: Inputs,
    reference: SampledReference,
    stage: str,
    settings: Settings,
) -> dict[str, Measurement]:
    measurements = {}
    calls: dict[str, Call] = {}
    for name, attend in contenders.items():
        try:
            call = _jitted_pass(attend, inputs, stage)
            errors = {n: reference.error(n, from_dlpack(x)) for n, x in call().items()}
            faults = faults_beyond(TOLERANCE[inputs.q.dtype], errors)
            measurements[name] = Measurement.judged(errors, faults)
        except Exception as error:
            measurements[name] = failure(error, settings.device)
        if measurements[name].status == "ok":
            calls[name] = call
    for name, rounds_ms in interleaved_rounds(calls, settings, by_wall_clock=True).items():
        measurements[name].rounds_ms = rounds_ms
    return measurements
