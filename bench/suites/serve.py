"""What a server asks for: prefill from pages, mixed batches, draft tokens and single steps."""

from collections.abc import Sequence
from dataclasses import replace

from bench.cache.serving import serve_case
from bench.cache.step import Step
from bench.case import Case, Suite, by_device

PAGED_PEERS = ("fa3",)
CONTIGUOUS_PEERS = ("cudnn", "flash", "fa3")


def batch(
    queries: Sequence[int],
    lengths: Sequence[int],
    pages_of: int | None = 16,
    heads: int = 32,
    kv_heads: int = 8,
    dim: int = 128,
) -> Step:
    return Step(tuple(lengths), tuple(queries), heads, kv_heads, dim, pages_of)


def paged(label: str, step: Step, table: str = "prefill") -> Case:
    return serve_case(table, label, step, PAGED_PEERS)


def contiguous(queries: int, length: int, peers: Sequence[str] = CONTIGUOUS_PEERS) -> Case:
    step = batch([queries], [length], pages_of=None)
    return serve_case("prefill", f"{queries} queries over {length}", step, peers, plain=True)


def one_step(step: Step, peers: Sequence[str] = CONTIGUOUS_PEERS) -> Case:
    return serve_case("steps", f"step b{step.batch} s{max(step.lengths)}", step, peers)


def from_fp8(label: str, step: Step) -> Case:
    return serve_case("fp8 cache", label, replace(step, fp8=True), baseline=step)


def packed(label: str, step: Step) -> Case:
    return serve_case("packed steps", label, replace(step, packed=True), baseline=step)


def windowed(length: int, window: int, first: int = 0) -> Case:
    label, alone = f"step b1 s{length}", replace(batch([1], [length], pages_of=None), window=window)
    if first:
        return serve_case("windows", label, replace(alone, first=first), baseline=alone)
    return serve_case("windows", label, alone, ["fa3"])


PREFILL = batch([8192], [8192])
NEAR = replace(PREFILL, window=1024)
CHUNK = batch([2048], [32768])
CHUNKS = batch([256] * 8, [4096] * 8)
MIXED = batch([2048] + [1] * 63, [8192] + [500 + 97 * i for i in range(63)])
SHORT_STEPS = batch([1] * 256, [64 + 13 * i % 900 for i in range(256)])

GPU = [
    paged("prefill 8192", PREFILL),
    paged("prefill 8192", replace(PREFILL, page_size=256)),
    paged("chunk 2048 over 32768", CHUNK),
    paged("8 chunks of 256 over 4096", CHUNKS),
    paged("chunk 2048 and 63 steps", MIXED),
    paged("16 drafts b32 s8192", batch([16] * 32, [8192] * 32, heads=64)),
    contiguous(queries=256, length=65536),
    paged("256 short steps", SHORT_STEPS, "steps"),
    one_step(Step.decoding(32, 8192, heads=64, kv_heads=8, dim=64)),
    one_step(Step.decoding(32, 8192, heads=16, kv_heads=2, dim=256)),
    one_step(Step.decoding(16, 4096, heads=32, kv_heads=32, dim=96)),
    one_step(Step.decoding(1, 1024, heads=32, kv_heads=8, dim=128)),
    paged("prefill 8192", replace(PREFILL, page_size=1), "other prefill"),
    paged("prefill 8192", replace(PREFILL, heads=64, dim=64), "other prefill"),
    paged("prefill 8192", replace(PREFILL, heads=16, kv_heads=2, dim=256), "other prefill"),
    paged("prefill 300", batch([300], [300]), "other prefill"),
    packed("256 short steps", SHORT_STEPS),
    packed("step b16 s4096", batch([1] * 16, [4096] * 16)),
    from_fp8("prefill 8192", PREFILL),
    from_fp8("chunk 2048 over 32768", CHUNK),
    from_fp8("8 chunks of 256 over 4096", CHUNKS),
    windowed(1 << 20, window=4096),
    windowed(1 << 20, window=4096, first=4),
    serve_case("windows", "prefill 8192", replace(NEAR, first=4), baseline=NEAR),
]
CPU = [
    serve_case("prefill", "prefill 512", batch([512], [512])),
    serve_case("prefill", "chunk 128 and 7 steps", batch([128] + [1] * 7, [1024] + [500] * 7)),
    contiguous(queries=64, length=2048, peers=["sdpa"]),
    one_step(Step.decoding(1, 1024, heads=32, kv_heads=8, dim=128), ["sdpa"]),
    from_fp8("prefill 512", batch([512], [512])),
    windowed(16384, window=512, first=4),
]

SERVE = Suite(
    "serve",
    "A server's batches, all causal, with nothing appended. Pages are shuffled over the whole "
    "pool, and sequences with different numbers of queries are packed with `cu_seqlens_q`. The "
    "`contiguous` row calls `attention`, and the others `attention_with_cache`; `step` rows are "
    "laid out as in the decode suite. Rows of single steps count each visible key and value once. "
    "The `baseline` of an fp8 cache is attnkit on a bf16 one, that of packed steps is the same "
    "steps unpacked, and that of a window with first tokens is the window alone. Each peer is "
    "timed in its fastest form: FlashAttention-3 chooses its own splits and may make its schedule "
    "beforehand, while attnkit's is inside the timing. "
    "The check covers one query in 16 or more in fp64, and all of them against a peer if one ran. "
    "On a GPU every call is the replay of a CUDA graph.",
    by_device(GPU, CPU),
)
