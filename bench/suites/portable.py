"""The kernels of other GPUs, beside the peers that run on those too."""

import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from unittest import mock

from bench.cache.cases import step_case
from bench.cache.serving import serve_case
from bench.case import FORWARD, Case, Suite, Trial, by_device
from bench.linear.compiling import prepare_peers
from bench.linear.prefill import Prefill
from bench.linear.problem import LinearShape
from bench.mla.decode import latent_step_case
from bench.results import Row
from bench.sparse.cases import sparse_case
from bench.sparse.decode import fp8_step_case
from bench.suites import cache, delta, linear, modifiers, serve, sparse


def on_portable_kernels(case: Case) -> Case:
    def rows(trial: Trial) -> Iterator[Row]:
        with mock.patch.dict(os.environ, ATTNKIT_BACKEND="sm80"):
            yield from case.rows(trial)

    return replace(case, rows=rows)


def beside_fla(row: Prefill) -> Prefill:
    return replace(row, peers=["fla"])


LIGHTNING, *OTHER_LINEAR = map(beside_fla, linear.GPU_PREFILLS[:5])
DELTA = [beside_fla(row) for row in delta.GPU_PREFILLS[:6]]
OTHER_SCANS = [
    *OTHER_LINEAR,
    Prefill(replace(delta.QWEN, normalize_qk=True), ["fla"]),
    Prefill(delta.QWEN, ["fla"], dtype="fp16"),
    Prefill(LinearShape(4, 4096, 16, 256, "gdn"), ["fla"]),
    Prefill(LinearShape(8, 2048, 32, 128, "gdn"), dtype="fp32"),
]
PREFILL = serve.batch([4096], [4096], pages_of=None)
DROPOUT = replace(modifiers.MODELS[2], peers=["flash"])

HEADLINE = [
    step_case(cache.BATCHED, ["flash"]),
    step_case(cache.SHORT, ["flash"]),
    DROPOUT.case,
    replace(modifiers.T5, peers=["efficient"]).case,
    serve_case("fwd", "prefill 4096", PREFILL, ["flash"]),
    LIGHTNING.case,
]
CACHES = [
    serve_case("prefill", "prefill 4096", replace(PREFILL, page_size=16)),
    serve_case("prefill", "prefill 4096", replace(PREFILL, page_size=16, fp8=True)),
    serve_case("prefill", "chunk 2048 and 63 steps", serve.MIXED),
    *(
        serve_case("steps", "step b16 s4096", replace(cache.BATCHED, page_size=16, **changes))
        for changes in ({}, {"fp8": True}, {"dim": 64}, {"dim": 256})
    ),
    latent_step_case(batch=128, length=4096, heads=16),
    latent_step_case(batch=128, length=4096, heads=128),
    fp8_step_case(128, 8192, heads=64, queries=1, top=sparse.TOP, peers=[]),
    sparse_case(sparse.latents(64), "latents", passes=FORWARD),
]
TABLES = {
    "delta": [row.case for row in DELTA],
    "other scans": [row.case for row in OTHER_SCANS],
    "caches": CACHES,
}
GPU = [*HEADLINE, *(case.in_table(table) for table, cases in TABLES.items() for case in cases)]

PORTABLE = Suite(
    "portable",
    "Rows as in the suites of their kinds, with `ATTNKIT_BACKEND=sm80`. attnkit then takes the "
    "kernels that every GPU from compute capability 8.0 on runs, also on Hopper. `flash` and "
    "`efficient` are such kernels too. `fla` is compiled for the GPU at hand, and so uses "
    "Hopper's own instructions there.",
    by_device(map(on_portable_kernels, GPU), []),
    prepare=partial(prepare_peers, [LIGHTNING, *DELTA, *OTHER_SCANS]),
)
