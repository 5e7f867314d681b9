"""What paging, uneven lengths, fp8 and the other features of a cache cost or save."""

from dataclasses import replace

from bench.cache_case import VariantsCase
from bench.cache_step import Step
from bench.case import Settings, Suite
from bench.suites.decode import CPU_GRID, GPU_GRID


def paged(step: Step) -> dict[str, Step]:
    return {f"pages of {size}": replace(step, page_size=size) for size in (16, 1)}


def fp8(step: Step) -> dict[str, Step]:
    return {"fp8": replace(step, fp8=True)}


def features(step: Step) -> dict[str, Step]:
    return {
        "append": replace(step, append=True),
        "batch_invariant": replace(step, batch_invariant=True),
        **{f"{n} speculative tokens": replace(step, queries=(n,) * step.batch) for n in (4, 8)},
    }


def mixed(step: Step, chunk: int) -> dict[str, Step]:
    return {f"one prefill chunk of {chunk}": replace(step, queries=(chunk, *step.queries[1:]))}


def uneven_case(like: Step, shortest: int, longest: int) -> VariantsCase:
    """Lengths in geometric progression, beside an even batch of the same total."""
    batch = like.batch
    lengths = [round(shortest * (longest / shortest) ** (i / (batch - 1))) for i in range(batch)]
    lengths[-2] -= sum(lengths) % batch
    even = replace(like, lengths=(sum(lengths) // batch,) * batch)
    return VariantsCase(
        even, {f"lengths {shortest} to {longest}": replace(like, lengths=tuple(lengths))}
    )


def _cases(settings: Settings) -> list[VariantsCase]:
    if not settings.on_gpu:
        single, batched, _ = CPU_GRID
        return [
            VariantsCase(single, paged(single) | fp8(single)),
            VariantsCase(batched, paged(batched) | features(batched) | mixed(batched, chunk=64)),
            uneven_case(batched, shortest=10, longest=10_000),
        ]
    short, long, batched, largest = GPU_GRID
    return [
        VariantsCase(short, paged(short)),
        VariantsCase(long, paged(long)),
        VariantsCase(batched, paged(batched) | features(batched)),
        VariantsCase(largest, paged(largest) | fp8(largest) | mixed(largest, chunk=512)),
        uneven_case(batched, shortest=100, longest=100_000),
    ]


SUITE = Suite(
    "cache",
    "Variants of a decode step, each beside attnkit's own `baseline`: the shape before the comma, "
    "with one query for each sequence, even lengths and a contiguous cache in the queries' dtype. "
    "Pages are shuffled over the whole pool. Uneven lengths are in geometric progression and have "
    "the baseline's total. A prefill chunk takes the place of one sequence's decode step. Each "
    "column's rate counts its own keys and values once, so fp8 counts half the bytes; `vs fastest` "
    "is always the baseline's time over the variant's. On a GPU every call is the replay of a "
    "CUDA graph.",
    _cases,
)
