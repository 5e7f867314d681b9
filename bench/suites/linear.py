"""Linear attention against flash-linear-attention, or against chunked PyTorch on a CPU."""

import importlib
import importlib.util
import os
from collections.abc import Sequence
from functools import partial
from itertools import product

from bench.case import DTYPES, Settings, Suite, by_device
from bench.linear.decode import linear_step_case
from bench.linear.peers import fla
from bench.linear.prefill import LinearShape, linear_case
from bench.precompile import precompile, workers_that_fit

FLA_SHAPES = [
    LinearShape(batch=4, length=4096, heads=64, dim=128),
    LinearShape(batch=1, length=32768, heads=8, dim=128),
    LinearShape(batch=8, length=2048, heads=32, dim=64),
]
GPU = [
    *(linear_case(shape, ["fla"]) for shape in FLA_SHAPES),
    linear_step_case(batch=256, heads=64, dim=128, peers=["fla"]),
    linear_step_case(batch=8, heads=64, dim=128, peers=["fla"]),
    linear_case(LinearShape(batch=4, length=4096, heads=64, dim=128, gated=True)),
    linear_case(LinearShape(batch=8, length=2048, heads=32, dim=64), dtype="fp32"),
]
CPU = [
    linear_case(LinearShape(batch=2, length=2048, heads=8, dim=64), ["torch"]),
    linear_case(LinearShape(batch=1, length=2048, heads=8, dim=128), ["torch"]),
    linear_case(LinearShape(batch=1, length=16384, heads=1, dim=128), ["torch"]),
    linear_case(LinearShape(batch=2, length=2048, heads=8, dim=64, gated=True), ["torch"]),
    linear_step_case(batch=8, heads=16, dim=128, peers=["torch"]),
]
_MOST_COMPILERS = 16
_BYTES_PER_COMPILER = 5 << 30


def _compile_fla(settings: Settings, shape: LinearShape, dtype: str, share: int, of: int) -> None:
    """Compiles a share of the configurations that FLA's autotuning will try."""
    # Choices made from a share, and on a crowded GPU, must not be kept for the timed run.
    os.environ["FLA_CACHE_RESULTS"] = os.environ["TRITON_CACHE_AUTOTUNING"] = "0"
    tuner = importlib.import_module("triton.runtime.autotuner").Autotuner
    prune = tuner.prune_configs
    tuner.prune_configs = lambda *arguments: (every := prune(*arguments))[share::of] or every[:1]
    try:
        inputs = shape.random_inputs(DTYPES[dtype], settings.device)
        for stage in settings.passes:
            inputs.pass_of(fla(inputs.fixed["slope"]), stage).run()
    finally:
        tuner.prune_configs = prune


def _fill_compile_cache(names: Sequence[str], settings: Settings) -> None:
    problems = list(product((s for s in FLA_SHAPES if str(s) in names), settings.dtypes))
    if problems and settings.on_gpu and settings.wants("fla") and importlib.util.find_spec("fla"):
        workers = min(_MOST_COMPILERS, workers_that_fit(_BYTES_PER_COMPILER))
        shares = max(1, workers // len(problems))
        jobs = [(*problem, share, shares) for problem in problems for share in range(shares)]
        precompile("FLA", partial(_compile_fla, settings), jobs, workers)


LINEAR = Suite(
    "linear",
    "Linear attention with fixed slopes `2 ** (-8 * (h + 1) / H)`, or with a trained `log_gate`. "
    "GB/s count the fewest bytes that must move: 4 arrays forward, 7 backward, and in a decode "
    "`step` each fp32 state twice. `fla` is flash-linear-attention's `chunk_simple_gla`, or "
    "`fused_recurrent_simple_gla`. `torch` is chunked PyTorch in fp32, in the fastest of several "
    "chunk sizes and batchings. attnkit alone also writes the final state, and decodes through "
    "shuffled slots. On a GPU a step is the replay of a CUDA graph.",
    by_device(GPU, CPU),
    prepare=_fill_compile_cache,
)
