"""What it costs to sort a new mask's tiles into skipped, partial and full."""

from collections.abc import Iterator
from dataclasses import dataclass

import torch

from attnkit._attention_call import describe_attention
from bench import patterns
from bench.attention_case import failure
from bench.case import DTYPES, Settings, Suite
from bench.patterns import Pattern
from bench.results import OURS, Measurement, Row
from bench.suites.masks import DOCUMENT_STARTS, GPU_SHAPE
from bench.timing import Call, captured, host_ms, interleaved_rounds


@dataclass(frozen=True)
class PlanningCase:
    pattern: Pattern

    @property
    def name(self) -> str:
        return self.pattern.name

    def measure(self, suite: str, settings: Settings) -> Iterator[Row]:
        dtype = settings.dtypes[0]
        for clock in ("device", "host") if settings.on_gpu else ("host",):
            try:
                plan = self._planner(DTYPES[dtype], settings.device)
                if clock == "device":
                    rounds_ms = interleaved_rounds({OURS: captured(plan)}, settings)[OURS]
                else:
                    rounds_ms = [host_ms(plan, settings.device) for _ in range(settings.rounds)]
                measurement = Measurement(rounds_ms=rounds_ms)
            except Exception as error:
                measurement = failure(error, settings.device)
            yield Row(suite, self.name, dtype, clock, "us", measurements={OURS: measurement})

    def _planner(self, dtype: torch.dtype, device: torch.device) -> Call:
        shape = self.pattern.shape
        # Planning reads only their shapes.
        q = torch.empty(
            shape.batch, shape.q_len, shape.heads, shape.dim, dtype=dtype, device=device
        )
        kv = q.new_empty(shape.batch, shape.k_len, shape.kv_heads, shape.dim)

        def plan() -> object:
            # All that `attention` does before its kernel. A reused mask would keep its plan.
            call, inputs = describe_attention(q, kv, kv, **self.pattern.options())
            call.apply_mask(inputs)
            return call.plan

        if plan() is None:
            raise NotImplementedError("this backend makes no plan for this mask")
        return plan


def _cases(settings: Settings) -> list[PlanningCase]:
    device = settings.device
    chosen = [
        patterns.image_block(GPU_SHAPE, range(700, 2500), device),
        patterns.documents(GPU_SHAPE, DOCUMENT_STARTS, packed=False, device=device),
        patterns.prefix_lm(GPU_SHAPE, prefix=3000, device=device),
        patterns.window_and_first(GPU_SHAPE, keys=1024, first=4, device=device),
        patterns.random_blocks(GPU_SHAPE, size=128, share=0.25, device=device),
    ]
    return [PlanningCase(pattern) for pattern in chosen]


SUITE = Suite(
    "planning",
    "The time to plan a new mask over 16384 tokens at h32/8 d128, for both passes. `device` is "
    "one replay of a CUDA graph that holds one plan's launches. `host` is the wall-clock time to "
    "make the mask object and queue its plan, or on a CPU to compute it. Plans are checked through "
    "their results, in the masks suite.",
    _cases,
)
