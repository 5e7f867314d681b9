"""Multi-head latent attention: prefill, its memory, a tiny eager call, and decoding."""

from dataclasses import replace

from bench.case import Suite, by_device
from bench.mla.decode import latent_step_case
from bench.mla.prefill import LatentShape, eager_case, memory_case, prefill_case

LONG = LatentShape(batch=1, length=8192, heads=128, dim=128, rank=512)
SHORT = LatentShape(batch=8, length=1024, heads=16, dim=128, rank=512)
TINY = LatentShape(batch=2, length=32, heads=4, dim=16, rank=24)

GPU = [
    prefill_case(LONG, ["cudnn", "fa3"]),
    prefill_case(SHORT, ["cudnn", "fa3"]),
    prefill_case(replace(LONG, rope_dim=64), ["cudnn", "fa3"]),
    memory_case(LONG),
    eager_case(TINY, ["sdpa"]),
    latent_step_case(batch=128, length=4096, heads=16, peers=["flashmla"]),
    latent_step_case(batch=128, length=4096, heads=128, peers=["flashmla"]),
    latent_step_case(batch=128, length=4096, heads=128, queries=2, peers=["flashmla"]),
    latent_step_case(batch=4, length=32768, heads=16, peers=["flashmla"]),
    latent_step_case(batch=128, length=4096, heads=16, page_size=16),
    latent_step_case(batch=128, length=4096, heads=16, page_size=1),
    latent_step_case(batch=128, length=4096, heads=16, fp8=True),
    latent_step_case(batch=128, length=4096, heads=128, fp8=True),
]
CPU = [
    prefill_case(replace(SHORT, batch=1, heads=8, rope_dim=64), ["sdpa"]),
    eager_case(TINY, ["sdpa"]),
    latent_step_case(batch=2, length=4096, heads=16),
    latent_step_case(batch=2, length=4096, heads=128),
]


MLA = Suite(
    "mla",
    "Latent attention, all causal; `r` is the rank and `+64` a RoPE part. In prefill and eager "
    "rows each peer is einsum, which expands all keys and values, then that library's attention; "
    "FLOP/s count the attention and the expansion. `peak` is the memory beyond inputs, the output "
    "and their gradients. `eager` is the wall-clock time of one of many fp32 calls in a row. "
    "Decode rows read 512 + 64 columns from shuffled pages of 64 unless named, and count the "
    "cache's bytes once, or the two products; on a GPU each is the replay of a CUDA graph.",
    by_device(GPU, CPU),
)
