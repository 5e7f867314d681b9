"""Multi-head latent attention: prefill, its memory, a tiny eager call, and decoding."""

from dataclasses import replace
from functools import partial

from torch.nn.attention import SDPBackend

from bench import peers
from bench.case import Case, Settings, Suite
from bench.mla_decode import LatentDecodeCase, LatentStep
from bench.mla_prefill import EagerCase, LatentShape, MemoryCase, Peers, PrefillCase

LONG = LatentShape(batch=1, length=8192, heads=128, dim=128, rank=512)
SHORT = LatentShape(batch=8, length=1024, heads=16, dim=128, rank=512)
TINY = LatentShape(batch=2, length=32, heads=4, dim=16, rank=24)
GPU_STEPS = [
    LatentStep(batch=128, length=4096, heads=16),
    LatentStep(batch=128, length=4096, heads=128),
    LatentStep(batch=128, length=4096, heads=128, queries=2),
    LatentStep(batch=4, length=32768, heads=16),
]

SDPA: Peers = {"sdpa": partial(peers.sdpa, causal=True)}
GPU_PEERS: Peers = {
    "cudnn": partial(peers.sdpa_on, SDPBackend.CUDNN_ATTENTION, causal=True),
    "fa3": partial(peers.fa3, causal=True),
}


def _cases(settings: Settings) -> list[Case]:
    if not settings.on_gpu:
        return [
            PrefillCase(replace(SHORT, batch=1, heads=8, rope_dim=64), SDPA),
            EagerCase(TINY, SDPA),
            LatentDecodeCase(LatentStep(batch=2, length=4096, heads=16)),
            LatentDecodeCase(LatentStep(batch=2, length=4096, heads=128)),
        ]
    paged = [replace(GPU_STEPS[0], page_size=size) for size in (16, 1)]
    return [
        *(PrefillCase(shape, GPU_PEERS) for shape in (LONG, SHORT, replace(LONG, rope_dim=64))),
        MemoryCase(LONG),
        EagerCase(TINY, SDPA),
        *map(LatentDecodeCase, GPU_STEPS + paged),
    ]


SUITE = Suite(
    "mla",
    "Latent attention, all causal; `r` is the rank and `+64` a RoPE part. In prefill and eager "
    "rows each peer is einsum, which expands all keys and values, then that library's attention; "
    "FLOP/s count the attention and the expansion. `peak` is the memory beyond inputs, the output "
    "and their gradients. `eager` is the wall-clock time of one of many fp32 calls in a row. "
    "Decode rows read 512 + 64 columns from shuffled pages of 64 unless named, and count the "
    "cache's bytes once, or the two products; on a GPU each is the replay of a CUDA graph.",
    _cases,
)
