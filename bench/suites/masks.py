"""Masked attention against compiled FlexAttention and FlashAttention-3, or SDPA on a CPU."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from itertools import product

import torch

from bench import patterns, peers
from bench.attention_case import AttentionCase, Contest
from bench.case import DTYPES, Settings, Suite
from bench.patterns import Pattern
from bench.problem import Attend, Inputs, Problem, Shape

GPU_SHAPE = Shape(1, 16384, 16384, 32, 8, 128)
DOCUMENT_STARTS = [0, 300, 4100, 4877, 5000, 9211, 11000, 11523, 15001]


def gpu_patterns(device: torch.device) -> list[Pattern]:
    shape = GPU_SHAPE
    return [
        patterns.image_block(Shape(1, 4096, 8192, 32, 8, 128), range(700, 2500), device),
        patterns.window(shape, keys=1024),
        patterns.documents(shape, DOCUMENT_STARTS, packed=False, device=device),
        patterns.documents(shape, DOCUMENT_STARTS, packed=True, device=device),
        patterns.prefix_lm(shape, prefix=3000, device=device),
        patterns.window_and_first(shape, keys=1024, first=4, device=device),
        patterns.random_blocks(shape, size=128, share=0.25, device=device),
    ]


def _flex(pattern: Pattern, device: torch.device) -> Attend:
    from bench.flex import flex  # Importing the compiler takes seconds.

    return flex(pattern.visible, pattern.shape, device)


def mask_case(pattern: Pattern) -> AttentionCase:
    def contest(dtype: torch.dtype, device: torch.device) -> Contest:
        others: dict[str, Callable[[], Attend]] = {}
        if device.type == "cpu":  # where FlexAttention has no backward
            others["sdpa"] = lambda: peers.masked_sdpa(pattern.visible, pattern.shape, dtype)
        else:
            others["flex"] = lambda: _flex(pattern, device)
            if pattern.fa3:
                others["fa3"] = pattern.fa3
        return Contest(Problem(pattern.shape, pattern.visible), pattern.ours, others)

    return AttentionCase(pattern.name, contest)


def _cases(settings: Settings) -> list[AttentionCase]:
    if settings.on_gpu:
        return [mask_case(pattern) for pattern in gpu_patterns(settings.device)]
    return [mask_case(patterns.window(Shape(1, 4096, 4096, 4, 4, 64), keys=256))]


def _compile_flex(name: str, dtype: str, stage: str, device: torch.device) -> None:
    pattern = next(pattern for pattern in gpu_patterns(device) if pattern.name == name)
    Inputs.random(pattern.shape, DTYPES[dtype], device).pass_of(_flex(pattern, device), stage)()


def _fill_compile_cache(names: Sequence[str], settings: Settings) -> None:
    """Compiles each mask's own kernels in parallel. This process then finds them on disk."""
    if not settings.on_gpu or "flex" not in settings.peers:
        return
    distinct_masks = {name.partition(",")[0]: name for name in names}.values()
    jobs = list(product(distinct_masks, settings.dtypes, settings.passes))
    # Each worker holds a CUDA context and one problem's tensors.
    free_bytes, _ = torch.cuda.mem_get_info()
    workers = max(1, min(len(jobs), os.cpu_count() or 1, free_bytes // (4 << 30)))
    print(f"Compiling FlexAttention {len(jobs)} time(s) in {workers} process(es)", flush=True)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(_compile_flex, *job, settings.device) for job in jobs]
        for job, future in zip(jobs, futures, strict=True):
            error = future.exception()
            print(" ", *job, f"failed: {error!r:.200}" if error else "compiled", flush=True)


SUITE = Suite(
    "masks",
    "One sequence: on a GPU h32/8 d128 and 16384 tokens unless named, on a CPU h4/4 d64 and 4096 "
    "tokens. Mask objects are built once, but attnkit plans inside the timing. `flex` is "
    "FlexAttention, compiled for each mask. `fa3` is FlashAttention-3, which always gets documents "
    "as packed sequences. `sdpa` is PyTorch's scaled_dot_product_attention with an additive mask.",
    _cases,
    prepare=_fill_compile_cache,
)
