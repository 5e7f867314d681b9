"""Full and causal attention: over a grid, off it, at length, under JAX and on more threads."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial

import torch

import attnkit
from bench.attention import patterns
from bench.attention.cases import attention_case, dense_case
from bench.attention.jax import jax_case
from bench.attention.problem import Shape
from bench.case import BACKWARD, Case, Cases, Settings, Suite, Trial, Work, by_device
from bench.memory import peak_memory
from bench.results import OURS, Row

# 16k tokens and a model width of 2048 throughout, and then one grouped-query shape.
GPU_SHAPES = [
    Shape(16384 // length, length, length, 2048 // dim, 2048 // dim, dim, causal)
    for dim in (64, 128, 256)
    for length in (1024, 4096, 16384)
    for causal in (False, True)
] + [Shape(2, 8192, 8192, 32, 8, 128, causal=True)]

CPU_SHAPES = [
    Shape(8, 256, 256, 8, 8, 64),
    Shape(1, 1024, 1024, 8, 8, 64),
    Shape(1, 2048, 2048, 8, 8, 64, causal=True),
    Shape(1, 1024, 1024, 8, 2, 128, causal=True),
    Shape(1, 1024, 1024, 2, 2, 256),
    Shape(1, 4096, 4096, 1, 1, 64, causal=True),
]

LONG_SHAPES = [Shape(1, n, n, 4, 4, 128, causal=True) for n in (16384, 49152, 163840)]


def _on_the_grid(case_of: Callable[[Shape], Case]) -> Cases:
    return by_device(map(case_of, GPU_SHAPES), map(case_of, CPU_SHAPES))


def deterministic_case(shape: Shape) -> Case:
    return attention_case(
        patterns.dense(shape),
        peers=[],
        modifier=lambda *_: {"deterministic": True},
        baseline="default",
        passes=BACKWARD,
    )


def memory_case(shape: Shape) -> Case:
    def rows(trial: Trial) -> Iterator[Row]:
        inputs = shape.random_inputs(trial.dtype, trial.device)
        ours = peak_memory(trial, inputs, partial(attnkit.attention, causal=shape.causal), "bwd")
        yield trial.row("peak", Work("MiB"), {OURS: ours})

    return Case(f"memory {replace(shape, causal=False)}", rows, BACKWARD)


def on_threads(case: Case, threads: int) -> Case:
    def rows(trial: Trial) -> Iterator[Row]:
        before = torch.get_num_threads()
        torch.set_num_threads(threads)
        try:
            yield from case.rows(trial)
        finally:
            torch.set_num_threads(before)

    return Case(f"{case.name}, threads: {threads}", rows)


def _thread_cases(settings: Settings) -> list[Case]:
    if settings.on_gpu:
        return []
    most = torch.get_num_threads()
    counts = [2**power for power in range((most - 1).bit_length())] + [most]
    case = dense_case(Shape(1, 2048, 2048, 8, 8, 64, causal=True))
    return [on_threads(case, count) for count in counts]


DENSE = Suite(
    "dense",
    "Full and causal attention. b is the batch, s the length, h the query/KV heads, d the head "
    "dimension. `sdpa` is PyTorch's scaled_dot_product_attention, `cudnn`, `flash` and "
    "`efficient` are its GPU backends, of which only the last takes fp32, and `fa3` is "
    "FlashAttention-3.",
    _on_the_grid(dense_case),
)

OFFGRID = Suite(
    "offgrid",
    "Like `dense`, at odd sizes. `[B,H,S,D]` is the order in memory.",
    by_device(
        gpu=[
            dense_case(Shape(20, 777, 777, 16, 16, 128)),
            dense_case(Shape(20, 777, 777, 32, 32, 64, causal=True)),
            dense_case(Shape(5, 3000, 3000, 32, 32, 64)),
            dense_case(Shape(5, 3000, 3000, 8, 8, 256, causal=True)),
            dense_case(Shape(1, 11111, 11111, 16, 16, 128, causal=True)),
            dense_case(Shape(2, 3000, 3000, 28, 4, 128, causal=True)),
            dense_case(Shape(2, 3000, 3000, 28, 4, 128, causal=True, heads_first=True)),
            dense_case(Shape(4, 4096, 4096, 16, 16, 128, heads_first=True)),
        ],
        cpu=[dense_case(Shape(1, 777, 777, 7, 1, 72, causal=True, heads_first=True))],
    ),
)

LONG = Suite(
    "long",
    "One long causal sequence. `peak` is the GPU memory of both passes beyond inputs, the output "
    "and their gradients.",
    by_device(
        gpu=[*map(dense_case, LONG_SHAPES), *map(memory_case, LONG_SHAPES)],
        cpu=[dense_case(Shape(1, n, n, 1, 1, 64, causal=True)) for n in (4096, 16384)],
    ),
)

DETERMINISTIC = Suite(
    "deterministic",
    "attnkit's backward with `deterministic=True`, beside its `default` backward.",
    _on_the_grid(deterministic_case),
)

JAX = Suite(
    "jax",
    "The dense shapes under `jax.jit`. `cudnn` and `xla` are implementations of "
    "jax.nn.dot_product_attention. XLA has its own stream, so on a GPU too the times are by the "
    "wall clock and include the dispatch, with no flush of L2.",
    _on_the_grid(jax_case),
)

THREADS = Suite(
    "threads",
    "One dense shape on 1, 2, 4 and so on up to all of PyTorch's threads, which attnkit also uses.",
    _thread_cases,
)
