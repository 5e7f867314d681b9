"""What models call: short sequences, cross-attention, odd head dims and packed batches."""

from collections.abc import Iterator
from dataclasses import replace

from bench.attention.cases import dense_case
from bench.attention.packed import Packed
from bench.attention.problem import Shape
from bench.case import Case, Suite, Trial, by_device
from bench.results import Row

# Up to this many keys, a forward on an H100 is bound by memory.
SHORT = 256


def also_as_bandwidth(case: Case, shape: Shape) -> Case:
    """Shows the forward a second time, as the rate at which q, k, v and the output move."""
    vectors = shape.batch * (shape.q_len * shape.heads + shape.k_len * shape.kv_heads)

    def rows(trial: Trial) -> Iterator[Row]:
        moved = vectors * (shape.dim + shape.value_dim) * trial.dtype.itemsize
        for row in case.rows(trial):
            yield row
            if row.stage.endswith("fwd"):
                yield replace(row, stage="short fwd", unit="GB/s", operations=moved)

    return replace(case, rows=rows)


def _placed(case: Case, shape: Shape, longest: int, table: str | None) -> Case:
    case = case.in_table(table) if table else case
    return also_as_bandwidth(case, shape) if longest <= SHORT else case


def batched(label: str, shape: Shape, table: str | None = None) -> Case:
    return _placed(dense_case(shape, label), shape, shape.k_len, table)


def packed(batch: Packed, table: str | None = None) -> Case:
    return _placed(batch.case, batch.shape, max(batch.lengths), table)


CHAT_LENGTHS = [40 + 37 * i % 600 for i in range(50)]
UNEVEN = Packed("5 to 64 tokens", [5 + 7 * i % 60 for i in range(2000)], 12, 12, 64)
TINY = Packed("8 tokens", [8] * 20_000, 8, 8, 64)

GPU = [
    batched("ViT-B", Shape(256, 197, 197, 12, 12, 64)),
    batched("SigLIP", Shape(32, 729, 729, 16, 16, 72)),
    batched("SD-1.5", Shape(8, 4096, 4096, 8, 8, 40)),
    batched("SDXL cross", Shape(8, 4096, 77, 10, 10, 64)),
    batched("Wan cross", Shape(1, 32760, 512, 12, 12, 128)),
    batched("Flux", Shape(1, 4608, 4608, 24, 24, 128)),
    batched("Phi-3", Shape(4, 4096, 4096, 32, 32, 96, causal=True)),
    batched("MiniLM", Shape(512, 128, 128, 12, 12, 32)),
    batched("temporal", Shape(4096, 16, 16, 8, 8, 64)),
    batched("Qwen3-Next", Shape(2, 8192, 8192, 16, 2, 256, causal=True)),
    packed(Packed("Qwen-VL windows", [64] * 256, 16, 16, 80)),
    packed(Packed("chat fine-tuning", CHAT_LENGTHS, 32, 8, 128, causal=True)),
    batched("Swin", Shape(4096, 49, 49, 6, 6, 32), "other"),
    batched("ViT-L/14", Shape(128, 257, 257, 16, 16, 64), "other"),
    batched("32 tokens", Shape(1024, 32, 32, 16, 16, 128), "other"),
    batched("prompts", Shape(256, 100, 100, 32, 8, 128, causal=True), "other"),
    batched("narrow", Shape(8, 2048, 2048, 16, 16, 32), "other"),
    batched("d160", Shape(16, 1024, 1024, 8, 8, 160), "other"),
    packed(UNEVEN, "other"),
    TINY.memory_case,
    packed(TINY, "other"),
]
CPU = [
    batched("ViT-B", Shape(4, 197, 197, 12, 12, 64)),
    batched("SDXL cross", Shape(1, 1024, 77, 10, 10, 64)),
    batched("temporal", Shape(256, 16, 16, 8, 8, 64)),
    packed(Packed("chat fine-tuning", CHAT_LENGTHS[:8], 8, 2, 128, causal=True)),
    packed(replace(TINY, lengths=[8] * 500), "other"),
]

SHAPES = Suite(
    "shapes",
    "Like `dense`, at the sizes of named models, and in the `other` tables at sizes near them. "
    "Packed rows use `cu_seqlens_q`, beside FlashAttention-3's `flash_attn_varlen_func`: Qwen-VL's "
    "windows have 64 tokens, and chat `i` has `40 + 37 * i % 600`. `short fwd` shows the forwards "
    f"over at most {SHORT} keys again, counting q, k, v and the output once. `peak` is the GPU "
    "memory of both passes beyond inputs, the output and their gradients.",
    by_device(GPU, CPU),
)
