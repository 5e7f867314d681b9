"""One step of decoding from a latent cache."""

import importlib
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from types import ModuleType

import attnkit
from bench.cache.step import FP8_SCALE, Step, StepInputs
from bench.case import FORWARD, Case, Trial, Work
from bench.contest import Contest, Forms
from bench.steps import Decode, decode_contest

RANK, WIDTH = 512, 576
SCALE = 192**-0.5
FLASH_MLA_PAGE = 64
# With more rows for each sequence, an H100's arithmetic takes longer than its memory.
_MOST_MEMORY_BOUND_ROWS = 64


def _ours(inputs: StepInputs) -> Decode:
    return partial(
        attnkit.mla_decode,
        *(inputs.q, inputs.k_cache.squeeze(2), inputs.cache_lens),
        rank=RANK,
        scale=SCALE,
        block_table=inputs.block_table,
        cache_scale=FP8_SCALE if inputs.step.fp8 else None,
    )


def flash_mla() -> ModuleType:
    """Its own package, or else vLLM's build of it."""
    try:
        return importlib.import_module("flash_mla")
    except ModuleNotFoundError:
        return importlib.import_module("vllm.third_party.flashmla.flash_mla_interface")


def _flash_mla(inputs: StepInputs) -> Forms:
    library = flash_mla()
    rows = inputs.step.queries[0] * inputs.step.heads
    schedule = library.get_mla_metadata(inputs.cache_lens, rows, 1)
    arguments = inputs.q, inputs.k_cache, inputs.block_table, inputs.cache_lens, RANK, *schedule
    attend = partial(library.flash_mla_with_kvcache, softmax_scale=SCALE, causal=True)
    return Forms({"schedule made beforehand": lambda: attend(*arguments)[0]})


PEERS = {"flashmla": _flash_mla}


def _limit(step: Step, trial: Trial) -> tuple[str, Work]:
    """What limits the step, and how much there is of it."""
    tokens, rows = sum(step.lengths), step.queries[0] * step.heads
    if trial.settings.on_gpu and rows <= _MOST_MEMORY_BOUND_ROWS:
        return "memory-bound", Work("GB/s", step.cache_bytes(trial.dtype))
    return "compute-bound", Work.flops(2 * tokens * rows * (WIDTH + RANK), trial.settings)


def latent_step_case(
    batch: int,
    length: int,
    heads: int,
    queries: int = 1,
    page_size: int = FLASH_MLA_PAGE,
    fp8: bool = False,
    peers: Sequence[str] = (),
) -> Case:
    step = Step((length,) * batch, (queries,) * batch, heads, 1, WIDTH, page_size, fp8, rank=RANK)

    def contest(trial: Trial) -> Contest:
        inputs = StepInputs(step, trial.dtype, trial.device)
        limit, work = _limit(step, trial)
        others = {name: partial(PEERS[name], inputs) for name in peers}
        decoding = decode_contest(trial, work, inputs.exact(SCALE), _ours(inputs), others)
        return replace(decoding, table=limit)

    pages = "" if page_size == FLASH_MLA_PAGE else f" pages of {page_size}"
    name = f"decode b{batch} s{length} h{heads} q{queries}{pages}" + " fp8" * fp8
    return Case(name, contest, FORWARD, dtype="bf16" if fp8 else None)
