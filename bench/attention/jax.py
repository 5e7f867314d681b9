"""Jitted attention on JAX arrays."""

import os
from collections.abc import Callable
from functools import partial
from typing import Any

from torch.utils.dlpack import from_dlpack

import attnkit
from bench.attention import patterns
from bench.attention.problem import Shape
from bench.attention.reference import reference_error
from bench.case import Case, Trial, Work
from bench.check import Check
from bench.contest import Contest
from bench.passes import Inputs, Pass
from bench.timing import wall_clock_burst_ms


def _jitted_pass(inputs: Inputs, attend: Callable[..., Any], stage: str) -> Pass:
    # PyTorch holds the inputs and the reference on the same GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    *qkv, d_out = map(jax.numpy.from_dlpack, (*inputs.trained.values(), inputs.d_out))
    if stage == "fwd":
        forward = jax.jit(attend)

        def run() -> dict[str, Any]:
            return {"out": forward(*qkv).block_until_ready()}
    else:
        _, pull_back = jax.jit(partial(jax.vjp, attend))(*qkv)
        backward = jax.jit(lambda pull, d: dict(zip(("d_q", "d_k", "d_v"), pull(d), strict=True)))

        def run() -> dict[str, Any]:
            return {name: x.block_until_ready() for name, x in backward(pull_back, d_out).items()}

    return Pass(run, lambda: {name: from_dlpack(x) for name, x in run().items()})


def _peer(implementation: Any, causal: bool, *qkv: Any) -> Any:
    import jax

    return jax.nn.dot_product_attention(*qkv, is_causal=causal, implementation=implementation)


def jax_case(shape: Shape) -> Case:
    problem = patterns.dense(shape)

    def contest(trial: Trial) -> Contest:
        inputs = shape.random_inputs(trial.dtype, trial.device)
        peer = "cudnn" if trial.settings.on_gpu else "xla"
        return Contest(
            trial,
            Work.flops(problem.forward_operations(trial.device), trial.settings),
            Check(reference_error(problem, inputs, gradients="bwd" in trial.passes)),
            partial(_jitted_pass, inputs),
            ours=lambda: partial(attnkit.attention, causal=shape.causal),
            peers={peer: lambda: partial(_peer, peer, shape.causal)},
            timer=wall_clock_burst_ms,
        )

    return Case(problem.name, contest)
