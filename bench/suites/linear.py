"""Linear attention against flash-linear-attention, or against chunked PyTorch on a CPU."""

import importlib
import importlib.util
import multiprocessing
import os
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from itertools import product

import torch

from bench import linear_peers
from bench.case import DTYPES, Case, Settings, Suite
from bench.linear_decode import LinearDecodeCase, LinearStep
from bench.linear_prefill import LinearCase, LinearInputs, LinearShape

GPU_SHAPES = [
    LinearShape(batch=4, length=4096, heads=64, dim=128),
    LinearShape(batch=1, length=32768, heads=8, dim=128),
    LinearShape(batch=8, length=2048, heads=32, dim=64),
]
GPU_STEPS = [LinearStep(batch=256, heads=64, dim=128), LinearStep(batch=8, heads=64, dim=128)]
CPU_SHAPES = [
    LinearShape(batch=2, length=2048, heads=8, dim=64),
    LinearShape(batch=1, length=2048, heads=8, dim=128),
    LinearShape(batch=1, length=16384, heads=1, dim=128),
    LinearShape(batch=2, length=2048, heads=8, dim=64, gated=True),
]
_MOST_COMPILERS = 16
_BYTES_PER_COMPILER = 5 << 30


def _cases(settings: Settings) -> list[Case]:
    if not settings.on_gpu:
        step = LinearStep(batch=8, heads=16, dim=128)
        return [*(LinearCase(s, "torch") for s in CPU_SHAPES), LinearDecodeCase(step, "torch")]
    return [
        *(LinearCase(shape, "fla") for shape in GPU_SHAPES),
        *(LinearDecodeCase(step, "fla") for step in GPU_STEPS),
        LinearCase(replace(GPU_SHAPES[0], gated=True)),
        LinearCase(GPU_SHAPES[2], dtype="fp32"),
    ]


def _compile_fla(shape: LinearShape, dtype: str, share: slice, settings: Settings) -> None:
    """Compiles a share of the configurations that FLA's autotuning will try."""
    # Choices made from a share, and on a crowded GPU, must not be kept for the timed run.
    os.environ["FLA_CACHE_RESULTS"] = os.environ["TRITON_CACHE_AUTOTUNING"] = "0"
    tuner = importlib.import_module("triton.runtime.autotuner").Autotuner
    prune = tuner.prune_configs
    tuner.prune_configs = lambda *arguments: (every := prune(*arguments))[share] or every[:1]
    try:
        inputs = LinearInputs(shape, DTYPES[dtype], settings.device)
        for stage in settings.passes:
            inputs.pass_of(linear_peers.fla(inputs.slope), stage)()
    finally:
        tuner.prune_configs = prune


def _fill_compile_cache(names: Sequence[str], settings: Settings) -> None:
    """Compiles FLA's kernels in parallel. This process then finds them on disk, and tunes them."""
    if not settings.on_gpu or "fla" not in settings.peers or not importlib.util.find_spec("fla"):
        return
    problems = list(product((s for s in GPU_SHAPES if str(s) in names), settings.dtypes))
    if not problems:
        return
    free_bytes, _ = torch.cuda.mem_get_info()
    workers = max(1, min(_MOST_COMPILERS, os.cpu_count() or 1, free_bytes // _BYTES_PER_COMPILER))
    shares = max(1, workers // len(problems))
    jobs = [(*problem, slice(at, None, shares)) for problem in problems for at in range(shares)]
    workers = min(workers, len(jobs))
    print(f"Compiling FLA for {len(problems)} problem(s) in {workers} process(es)", flush=True)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(_compile_fla, *job, settings) for job in jobs]
        for (shape, dtype, _share), future in zip(jobs, futures, strict=True):
            if error := future.exception():
                print(" ", shape, dtype, f"failed: {error!r:.200}", flush=True)


SUITE = Suite(
    "linear",
    "Linear attention with fixed slopes `2 ** (-8 * (h + 1) / H)`, or with a trained `log_gate`. "
    "GB/s count the fewest bytes that must move: 4 arrays forward, 7 backward, and in a decode "
    "`step` each fp32 state twice. `fla` is flash-linear-attention's `chunk_simple_gla`, or "
    "`fused_recurrent_simple_gla`. `torch` is chunked PyTorch in fp32, in the fastest of several "
    "chunk sizes and batchings. attnkit alone also writes the final state, and decodes through "
    "shuffled slots. On a GPU a step is the replay of a CUDA graph.",
    _cases,
    prepare=_fill_compile_cache,
)
