"""Checks, then times, one step of decoding from a latent cache."""

import functools
import importlib
from collections.abc import Iterator
from dataclasses import dataclass

import torch
from torch import Tensor

import attnkit
from bench.cache_case import Forms, best_form, checked, timed
from bench.case import DTYPES, Settings
from bench.results import OURS, Row, Unit

RANK, WIDTH = 512, 576
SCALE = 192**-0.5
FLASH_MLA_PAGE = 64
# With more rows for each sequence, an H100's arithmetic takes longer than its memory.
_MOST_MEMORY_BOUND_ROWS = 64
_SEQUENCES_PER_CHUNK = 16


@dataclass(frozen=True)
class LatentStep:
    batch: int
    length: int
    heads: int
    queries: int = 1
    page_size: int = FLASH_MLA_PAGE

    def __str__(self) -> str:
        pages = "" if self.page_size == FLASH_MLA_PAGE else f" pages of {self.page_size}"
        return f"b{self.batch} s{self.length} h{self.heads} q{self.queries}{pages}"


class LatentStepInputs:
    """Pages are shuffled over the whole pool."""

    def __init__(self, step: LatentStep, dtype: torch.dtype, device: torch.device) -> None:
        pages = step.batch * step.length // step.page_size
        normal = functools.partial(torch.randn, dtype=dtype, device=device)
        self.step = step
        self.q = normal(step.batch, step.queries, step.heads, WIDTH)
        self.cache = normal(pages, step.page_size, WIDTH)
        self.table = torch.randperm(pages, device=device).int().view(step.batch, -1)
        self.lengths = self.table.new_full((step.batch,), step.length)

    def attend(self) -> Tensor:
        out: Tensor = attnkit.mla_decode(
            self.q, self.cache, self.lengths, rank=RANK, scale=SCALE, block_table=self.table
        )
        return out

    @functools.cached_property
    def exact(self) -> Tensor:
        """[tokens, heads, rank], from fp64 arithmetic."""
        keys = torch.arange(self.step.length, device=self.q.device)
        hidden = keys > keys[-self.step.queries :, None, None]
        parts = []
        chunks = (x.split(_SEQUENCES_PER_CHUNK) for x in (self.q, self.table))
        for q, table in zip(*chunks, strict=True):
            tokens = self.cache[table].flatten(1, 2).double()
            scores = torch.einsum("bihw,bjw->bihj", q.double() * SCALE, tokens)
            weights = scores.masked_fill(hidden, -torch.inf).softmax(-1)
            parts.append(torch.einsum("bihj,bjr->bihr", weights, tokens[..., :RANK]))
        return torch.cat(parts).flatten(0, 1)


def flash_mla(inputs: LatentStepInputs) -> Forms:
    library = importlib.import_module("flash_mla")
    rows = inputs.step.queries * inputs.step.heads
    schedule = library.get_mla_metadata(inputs.lengths, rows, 1)
    arguments = inputs.q, inputs.cache[:, :, None], inputs.table, inputs.lengths, RANK, *schedule
    attend = functools.partial(library.flash_mla_with_kvcache, softmax_scale=SCALE, causal=True)
    return {"schedule made beforehand": lambda: attend(*arguments)[0]}


@dataclass(frozen=True)
class LatentDecodeCase:
    step: LatentStep

    @property
    def name(self) -> str:
        return f"decode {self.step}"

    def work(self, dtype: torch.dtype, settings: Settings) -> tuple[str, Unit, float]:
        """What limits the step, and the unit and amount of that."""
        tokens, rows = self.step.batch * self.step.length, self.step.queries * self.step.heads
        if settings.on_gpu and rows <= _MOST_MEMORY_BOUND_ROWS:
            return "memory-bound", "GB/s", tokens * WIDTH * dtype.itemsize
        return "compute-bound", settings.flops_unit, 2 * tokens * rows * (WIDTH + RANK)

    def measure(self, suite: str, settings: Settings) -> Iterator[Row]:
        peer_fits = settings.on_gpu and self.step.page_size == FLASH_MLA_PAGE
        for dtype in settings.dtypes if "fwd" in settings.passes else ():
            inputs = LatentStepInputs(self.step, DTYPES[dtype], settings.device)
            entries = {OURS: checked(inputs.attend, inputs, settings)}
            if peer_fits and "flashmla" in settings.peers:
                entries["flashmla"] = best_form(flash_mla, inputs, settings)
            work = self.work(DTYPES[dtype], settings)
            yield Row(suite, self.name, dtype, *work, timed(entries, settings))
