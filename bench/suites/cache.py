"""Decoding from a KV cache, and what paging, fp8 and its other features cost or save."""

from dataclasses import replace

from bench.cache.cases import step_case, variants_case
from bench.cache.step import Step
from bench.case import Case, Suite, by_device

GPU_STEPS = [
    Step.decoding(batch, length, heads=32, kv_heads=8, dim=128)
    for batch, length in ((1, 8192), (1, 131072), (16, 4096), (64, 8192))
]
CPU_STEPS = [
    Step.decoding(1, 16384, heads=32, kv_heads=8, dim=128),
    Step.decoding(16, 1024, heads=28, kv_heads=4, dim=128),
    Step.decoding(4, 4096, heads=12, kv_heads=12, dim=64),
]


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


def uneven_lengths(batch: int, shortest: int, longest: int) -> tuple[int, ...]:
    """In geometric progression, but for one that makes the total a multiple of the batch."""
    lengths = [round(shortest * (longest / shortest) ** (i / (batch - 1))) for i in range(batch)]
    lengths[-2] -= sum(lengths) % batch
    return tuple(lengths)


def uneven_case(like: Step, shortest: int, longest: int) -> Case:
    """Beside an even batch of the same total."""
    uneven = replace(like, lengths=uneven_lengths(like.batch, shortest, longest))
    even = replace(like, lengths=(sum(uneven.lengths) // like.batch,) * like.batch)
    return variants_case(even, {f"lengths {shortest} to {longest}": uneven})


SHORT, LONG, BATCHED, LARGEST, *_ = GPU_STEPS
CPU_LONG, CPU_BATCHED, *_ = CPU_STEPS

GPU_VARIANTS = [
    variants_case(SHORT, paged(SHORT)),
    variants_case(LONG, paged(LONG)),
    variants_case(BATCHED, paged(BATCHED) | features(BATCHED)),
    variants_case(LARGEST, paged(LARGEST) | fp8(LARGEST) | mixed(LARGEST, chunk=512)),
    uneven_case(BATCHED, shortest=100, longest=100_000),
]
CPU_VARIANTS = [
    variants_case(CPU_LONG, paged(CPU_LONG) | fp8(CPU_LONG)),
    variants_case(CPU_BATCHED, paged(CPU_BATCHED) | features(CPU_BATCHED) | mixed(CPU_BATCHED, 64)),
    uneven_case(CPU_BATCHED, shortest=10, longest=10_000),
]


DECODE = Suite(
    "decode",
    "One query for each sequence over s cached keys. The rate counts each key and value once. "
    "attnkit runs `attention_with_cache` on a contiguous [B,S,H,D] cache, reads the lengths from "
    "an array on the device and appends nothing. Each peer is tried on both cache layouts and in "
    "each of its forms, and the fastest is timed: SDPA with each group's query heads folded into "
    "rows and, on a GPU, with `enable_gqa`; FlashAttention-3 with and without `cache_seqlens`, and "
    "with its schedule made beforehand. On a GPU every call is the replay of a CUDA graph.",
    by_device(
        gpu=[step_case(step, ["cudnn", "flash", "fa3"]) for step in GPU_STEPS],
        cpu=[step_case(step, ["sdpa"]) for step in CPU_STEPS],
    ),
)

CACHE = Suite(
    "cache",
    "Variants of a decode step, each beside attnkit's own `baseline`: the shape before the comma, "
    "with one query for each sequence, even lengths and a contiguous cache in the queries' dtype. "
    "Pages are shuffled over the whole pool. Uneven lengths are in geometric progression and have "
    "the baseline's total. A prefill chunk takes the place of one sequence's decode step. Each "
    "column's rate counts its own keys and values once, so fp8 counts half the bytes; `vs fastest` "
    "is always the baseline's time over the variant's. On a GPU every call is the replay of a "
    "CUDA graph.",
    by_device(GPU_VARIANTS, CPU_VARIANTS),
)
