"""One new token for each sequence, against the other libraries' kernels."""

from functools import partial

from torch.nn.attention import SDPBackend

from bench import decode_peers
from bench.cache_case import DecodeCase
from bench.cache_step import Step
from bench.case import Settings, Suite

GPU_GRID = [
    Step.decoding(batch, length, heads=32, kv_heads=8, dim=128)
    for batch, length in ((1, 8192), (1, 131072), (16, 4096), (64, 8192))
]

CPU_GRID = [
    Step.decoding(1, 16384, heads=32, kv_heads=8, dim=128),
    Step.decoding(16, 1024, heads=28, kv_heads=4, dim=128),
    Step.decoding(4, 4096, heads=12, kv_heads=12, dim=64),
]


def _cases(settings: Settings) -> list[DecodeCase]:
    if not settings.on_gpu:
        return [DecodeCase(step, {"sdpa": decode_peers.sdpa}) for step in CPU_GRID]
    return [
        DecodeCase(
            step,
            {
                "cudnn": partial(decode_peers.sdpa, backend=SDPBackend.CUDNN_ATTENTION),
                "flash": partial(decode_peers.sdpa, backend=SDPBackend.FLASH_ATTENTION),
                "fa3": decode_peers.fa3,
            },
        )
        for step in GPU_GRID
    ]


SUITE = Suite(
    "decode",
    "One query for each sequence over s cached keys. The rate counts each key and value once. "
    "attnkit runs `attention_with_cache` on a contiguous [B,S,H,D] cache, reads the lengths from "
    "an array on the device and appends nothing. Each peer is tried on both cache layouts and in "
    "each of its forms, and the fastest is timed: SDPA with each group's query heads folded into "
    "rows and, on a GPU, with `enable_gqa`; FlashAttention-3 with and without `cache_seqlens`. On "
    "a GPU every call is the replay of a CUDA graph.",
    _cases,
)
