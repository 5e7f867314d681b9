"""Full and causal attention against the other libraries' kernels."""

from collections.abc import Callable
from functools import partial

import torch
from torch.nn.attention import SDPBackend

import attnkit
from bench import peers
from bench.attention_case import AttentionCase, Contest
from bench.case import Settings, Suite
from bench.problem import Attend, Problem, Shape, causal

# 16k tokens and a model width of 2048 throughout, and then one grouped-query shape.
GPU_GRID = [
    (Shape(16384 // length, length, length, 2048 // dim, 2048 // dim, dim), is_causal)
    for dim in (64, 128, 256)
    for length in (1024, 4096, 16384)
    for is_causal in (False, True)
] + [(Shape(2, 8192, 8192, 32, 8, 128), True)]

CPU_GRID = [
    (Shape(8, 256, 256, 8, 8, 64), False),
    (Shape(1, 1024, 1024, 8, 8, 64), False),
    (Shape(1, 2048, 2048, 8, 8, 64), True),
    (Shape(1, 1024, 1024, 8, 2, 128), True),
    (Shape(1, 1024, 1024, 2, 2, 256), False),
    (Shape(1, 4096, 4096, 1, 1, 64), True),
]


def grid(settings: Settings) -> list[tuple[Shape, bool]]:
    return GPU_GRID if settings.on_gpu else CPU_GRID


def case_name(shape: Shape, is_causal: bool) -> str:
    return f"{shape} causal" if is_causal else str(shape)


def dense_case(shape: Shape, is_causal: bool) -> AttentionCase:
    def contest(dtype: torch.dtype, device: torch.device) -> Contest:
        others: dict[str, Callable[[], Attend]] = {"sdpa": lambda: peers.sdpa(is_causal)}
        if device.type == "cuda":
            others = {
                "cudnn": lambda: peers.sdpa_on(SDPBackend.CUDNN_ATTENTION, is_causal),
                "flash": lambda: peers.sdpa_on(SDPBackend.FLASH_ATTENTION, is_causal),
                "fa3": lambda: peers.fa3(is_causal),
            }
            if dtype == torch.float32:
                others = {"efficient": lambda: peers.efficient(shape, is_causal)}
        problem = Problem(shape, causal if is_causal else None)
        return Contest(problem, lambda: partial(attnkit.attention, causal=is_causal), others)

    return AttentionCase(case_name(shape, is_causal), contest)


SUITE = Suite(
    "dense",
    "Full and causal attention. b is the batch, s the length, h the query/KV heads, d the head "
    "dimension. `sdpa` is PyTorch's scaled_dot_product_attention, `cudnn`, `flash` and "
    "`efficient` are its GPU backends, of which only the last takes fp32, and `fa3` is "
    "FlashAttention-3.",
    lambda settings: [dense_case(*point) for point in grid(settings)],
)
