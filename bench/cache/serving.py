"""A server's batches as rows. They may hold more queries than fp64 can check in good time."""

import random
from collections.abc import Sequence
from dataclasses import replace
from functools import partial

import attnkit
from bench.cache.cases import BASELINE
from bench.cache.peers import PEERS
from bench.cache.step import Step, StepInputs
from bench.case import FORWARD, Case, Trial, Work
from bench.contest import Contest
from bench.steps import Decode, decode_contest

# The tokens in a tile of 128 rows that packs a group of 8 heads, so that the sample meets each one.
SAMPLE_EVERY = 16


def sampled_rows(queries: int) -> list[int]:
    """The first row, the last few, and one at random from each run of `SAMPLE_EVERY`."""
    rows = range(queries)
    drawn = (random.choice(rows[start : start + SAMPLE_EVERY]) for start in rows[::SAMPLE_EVERY])
    return sorted({0, *drawn, *rows[-SAMPLE_EVERY:]})


def _name(label: str, step: Step, plain: bool) -> str:
    parts = {
        f"{label} h{step.heads}/{step.kv_heads} d{step.dim}": True,
        f"pages of {step.page_size}": step.page_size,
        "contiguous": plain,
        "fp8": step.fp8,
        "packed": step.packed,
        f"window {step.window}": step.window,
        f"+ first {step.first}": step.first,
    }
    return " ".join(part for part, applies in parts.items() if applies)


def _work(step: Step, trial: Trial) -> Work:
    if max(step.queries) == 1:
        return Work("GB/s", step.cache_bytes(trial.dtype))
    return Work.flops(step.operations(), trial.settings)


def _ours(inputs: StepInputs, plain: bool) -> Decode:
    if plain:
        return partial(attnkit.attention, inputs.q, inputs.k_cache, inputs.v_cache, causal=True)
    return inputs.attend


def serve_case(
    table: str,
    label: str,
    step: Step,
    peers: Sequence[str] = (),
    *,
    baseline: Step | None = None,
    plain: bool = False,
) -> Case:
    """`baseline` adds a column for attnkit on another step. `plain` calls `attnkit.attention`."""

    def contest(trial: Trial) -> Contest:
        inputs = StepInputs(step, trial.dtype, trial.device)
        rows = [sampled_rows(queries) for queries in step.queries]
        sample = [
            start + row for start, own in zip(step.offsets, rows, strict=False) for row in own
        ]
        others = {name: partial(PEERS[name], inputs) for name in peers}
        exact, ours = inputs.exact(rows=rows), _ours(inputs, plain)
        serving = decode_contest(trial, _work(step, trial), exact, ours, others, sample)
        if baseline:
            beside = StepInputs(baseline, trial.dtype, trial.device)
            serving = replace(serving, baselines={BASELINE: lambda: beside.attend})
        return replace(serving, table=table)

    # An fp8 cache needs 16-bit queries.
    return Case(_name(label, step, plain), contest, FORWARD, dtype="bf16" if step.fp8 else None)
