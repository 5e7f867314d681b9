"""Random selections, and the heads that they are tested on."""

from dataclasses import dataclass

import pytest
import torch

from head_shapes import Heads
from mask_cases import selected
from targets import Target


def gpu(dtype, dim, backend="cuda"):
    return Target(backend, dtype, dim)


LATENTS = Heads(gpu("bf16", 576), 64, v_dim=512, values="view")
GROUPS_OF_8 = Heads(gpu("bf16", 256), 16, 2, block_size=4)
GROUPS_OF_16 = Heads(gpu("bf16", 128), 32, 2, block_size=128)
UNALIGNED = Heads(gpu("fp32", 37), 6, 2, block_size=3)
ONE_CPU = Heads(Target("cpu", "fp32", 24), 6, 2, block_size=3)
CPU_LATENTS = Heads(Target("cpu", "bf16", 72), 16, v_dim=64, values="view")

# For behaviour that depends little on the kernel's shape.
USUAL = [ONE_CPU, CPU_LATENTS, LATENTS, GROUPS_OF_8, GROUPS_OF_16, UNALIGNED]

EVERY_CPU = [
    ONE_CPU,
    CPU_LATENTS,
    Heads(Target("generic", "fp32", 17), 2, 2),
    Heads(Target("avx2", "fp16", 40), 5, values="keys", block_size=4),
    Heads(Target("avx512", "bf16", 32), 70, v_dim=48),
    Heads(Target("amx", "bf16", 64), 32, 2, block_size=37),
    Heads(Target("cpu", "fp64", 8), 4, 2, block_size=128),
]
EVERY_GPU = [
    *(
        heads.but(target=gpu(dtype, heads.target.dim))
        for dtype in ("bf16", "fp16")
        for heads in (
            LATENTS,
            LATENTS.but(count=16, values="own"),
            Heads(gpu(dtype, 512), 64, values="keys"),
            Heads(gpu(dtype, 512), 32, 2),
            GROUPS_OF_8,
            GROUPS_OF_16,
        )
    ),
    *(LATENTS.but(count=count) for count in (1, 16, 96, 128)),
    GROUPS_OF_16.but(block_size=37),
    Heads(gpu("bf16", 128), 3, 3),
    Heads(gpu("bf16", 128), 96),
    Heads(gpu("fp16", 64), 128, values="keys"),
    Heads(gpu("fp16", 88), 10, 2, block_size=4),
    Heads(gpu("bf16", 192), 8, 2, v_dim=128),
    Heads(gpu("bf16", 320), 16, v_dim=256, values="view"),
    Heads(gpu("fp16", 320), 8, 2),
    UNALIGNED,
    Heads(gpu("fp32", 128), 16, values="keys"),
    Heads(gpu("bf16", 128, "sm80"), 16, 2, block_size=4),
    LATENTS.but(target=gpu("fp16", 576, "sm80"), count=16),
]
EVERY = EVERY_CPU + EVERY_GPU

# Keys for each one that a row selects. Every backend gathers at 64, and the GPU takes tiles at 2.
SPARSE, DENSE = 64, 2
either_way = pytest.mark.parametrize("spread", [SPARSE, DENSE], ids=["sparse", "dense"])


def random_indices(target, blocks, *shape):
    """With repeats. Rows draw from few blocks, so they meet; the last are among those."""
    pool = torch.randperm(blocks, device=target.device)[: 3 * max(shape[-1], 1)]
    last = min(max(shape[-1] // 4, 1), len(pool))
    pool[:last] = blocks - 1 - torch.arange(last, device=target.device)
    return pool[target.randint(0, len(pool), *shape, dtype=torch.int64)].int()


@dataclass
class Selecting:
    """Sizes for a call whose rows select about `keys` keys each. The last block is cut short."""

    heads: Heads
    spread: int = SPARSE
    q_len: int = 37
    keys: int | None = None
    batch: int = 2

    def __post_init__(self):
        size = self.heads.block_size
        self.count = -(-(self.keys or (150 if self.heads.target.on_gpu else 70)) // size)
        self.k_len = self.count * size * self.spread + (5 if self.spread == SPARSE else -1)
        self.blocks = -(-self.k_len // size)

    def qkv(self):
        return self.heads.qkv(self.q_len, self.k_len, self.batch)

    def indices(self, lists=None, count=None):
        shape = self.batch, lists or self.heads.kv_heads, self.q_len, count or self.count
        return random_indices(self.heads.target, self.blocks, *shape)

    def case(self, indices=None):
        return selected(self.indices() if indices is None else indices, self.heads.block_size)
