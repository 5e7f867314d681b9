"""Head dims of 512 and more."""

from bench.attention import patterns
from bench.attention.cases import attention_case
from bench.attention.problem import Shape
from bench.cache.serving import serve_case
from bench.case import Case, Suite, by_device
from bench.suites.serve import batch

PEERS = ("fa4", "ffpa")


def causal(sequences: int, length: int, heads: int, kv_heads: int) -> Shape:
    return Shape(sequences, length, length, heads, kv_heads, 512, causal=True)


def wide_case(shape: Shape, label: str = "") -> Case:
    peers = ["efficient"] if shape.v_dim else PEERS
    return attention_case(patterns.dense(shape), label, peers=peers)


def paged(table: str, label: str, queries: list[int], length: int) -> Case:
    step = batch(queries, [length] * len(queries), pages_of=64, heads=32, kv_heads=4, dim=512)
    return serve_case(table, label, step, ["fa4"])


OTHER_SHAPES = [
    wide_case(causal(1, 8192, 16, 2), "Gemma-4"),
    wide_case(causal(8, 1024, 32, 4)),
    wide_case(causal(32, 256, 32, 4)),
    wide_case(Shape(1, 4096, 4096, 32, 4, 512)),
    wide_case(Shape(1, 4096, 4096, 16, 1, 576, causal=True, v_dim=512)),
]
GPU = [
    wide_case(causal(1, 8192, 32, 4)),
    *(case.in_table("other") for case in OTHER_SHAPES),
    paged("prefill", "prefill 8192", [8192], 8192),
    paged("steps", "step b32 s8192", [1] * 32, 8192),
]
CPU = [attention_case(patterns.dense(causal(1, 1024, 4, 2)))]

WIDE = Suite(
    "wide",
    "Like `dense` and `serve`, at head dim 512, and at 576 with values of 512. `fa4` is the "
    "forward of vLLM's FlashAttention-4, on packed sequences, and `ffpa` is FFPA's CuTe DSL "
    "backend. Neither takes 576/512, so that row has PyTorch's `efficient` backend.",
    by_device(GPU, CPU),
)
