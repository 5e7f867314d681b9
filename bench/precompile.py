"""Compiles a peer's kernels in parallel. The timed run then finds them in the cache on disk."""

import multiprocessing
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from typing import Any

import torch


def workers_that_fit(bytes_each: int) -> int:
    """Each worker holds a CUDA context and one problem's tensors."""
    free_bytes, _ = torch.cuda.mem_get_info()
    return max(1, min(os.cpu_count() or 1, free_bytes // bytes_each))


def precompile(
    peer: str, compile_job: Callable[..., None], jobs: Sequence[tuple[Any, ...]], workers: int
) -> None:
    workers = min(workers, len(jobs))
    print(f"Compiling {peer}: {len(jobs)} job(s) in {workers} process(es)", flush=True)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        futures = [pool.submit(compile_job, *job) for job in jobs]
        for job, future in zip(jobs, futures, strict=True):
            error = future.exception()
            print(" ", *job, f"failed: {error!r:.200}" if error else "compiled", flush=True)
