"""The backends, dtypes and head dimensions that tests run on."""

import functools
import itertools
from dataclasses import dataclass

import pytest
import torch

import attnkit

DTYPES = {
    "bf16": torch.bfloat16,
    "fp16": torch.float16,
    "fp32": torch.float32,
    "fp64": torch.float64,
}


@functools.cache
def has_hopper_kernels():
    """Whether this GPU and this build have them."""
    q = torch.zeros(1, 1, 1, 64, dtype=torch.float16, device="cuda")
    with pytest.MonkeyPatch.context() as patch:
        patch.delenv("ATTNKIT_BACKEND", raising=False)
        return attnkit.explain(q, q, q).startswith("sm90")


@dataclass(frozen=True)
class Target:
    # "cuda" or "cpu" for the fastest kernels; "sm80" for those of other GPUs; an instruction set.
    backend: str
    dtype_name: str
    dim: int

    def __str__(self):
        return f"{self.backend}-{self.dtype_name}-d{self.dim}"

    @property
    def on_gpu(self):
        return self.backend in ("cuda", "sm80")

    @property
    def on_hopper(self):
        return self.backend == "cuda" and self.dtype.itemsize == 2 and has_hopper_kernels()

    @property
    def family(self):
        """How `explain` starts for a call that every family of tuned kernels takes."""
        return "cpu" if not self.on_gpu else "sm90" if self.on_hopper else "sm80"

    @property
    def kernel(self):
        """How `explain` starts for a call in this dtype and head dimension."""
        if not self.on_gpu:
            return "cpu"
        if self.dim * self.dtype.itemsize % 16 != 0:
            return "general"
        if not self.on_hopper:
            return "sm80" if self.dim <= 256 else "general"
        return "sm90" if self.dim <= 512 else "general"

    @property
    def device(self):
        return "cuda" if self.on_gpu else "cpu"

    @property
    def dtype(self):
        return DTYPES[self.dtype_name]

    @property
    def lse_dtype(self):
        return torch.promote_types(self.dtype, torch.float32)

    def select(self, monkeypatch):
        if self.backend == "sm80":
            monkeypatch.setenv("ATTNKIT_BACKEND", "sm80")
        if self.on_gpu or self.backend == "cpu":
            return
        monkeypatch.setenv("ATTNKIT_CPU_ISA", self.backend)
        try:
            kernel = attnkit.explain(*self.qkv(1))
        except ValueError as error:
            if "ATTNKIT_CPU_ISA" not in str(error):
                raise
            pytest.skip(f"this processor has no {self.backend}")
        assert kernel.startswith(f"cpu {self.backend}")

    def randn(self, *shape, dtype=None):
        return torch.randn(shape, dtype=dtype or self.dtype, device=self.device)

    def randint(self, low, high, *shape, dtype=torch.int32):
        return torch.randint(low, high, shape, dtype=dtype, device=self.device)

    def booleans(self, share, *shape):
        return torch.rand(shape, device=self.device) < share

    def indices(self, values, dtype=torch.int32):
        return torch.tensor(values, dtype=dtype, device=self.device)

    def offsets(self, lengths, first=0):
        return self.indices(list(itertools.accumulate(lengths, initial=first)))

    def qkv(self, q_len, k_len=None, *, batch=2, heads=2, kv_heads=None):
        kv_shape = batch, q_len if k_len is None else k_len, kv_heads or heads, self.dim
        q = self.randn(batch, q_len, heads, self.dim)
        return q, self.randn(*kv_shape), self.randn(*kv_shape)

    def packed_qkv(self, q_tokens, k_tokens=None, *, heads=2, kv_heads=None):
        arrays = self.qkv(q_tokens, k_tokens, batch=1, heads=heads, kv_heads=kv_heads)
        return tuple(array[0] for array in arrays)


INSTRUCTION_SETS = ["generic", "avx2", "avx512", "amx"]
GPU_DIMS = [64, 128, 256]

# The general GPU kernels.
ONE_GENERAL = [Target("cuda", "fp32", 37)]
GENERAL = [*ONE_GENERAL, Target("sm80", "bf16", 92)]

# Each tile shape of the sm80 kernels, and rows narrower than their tiles.
SM80 = [
    Target("sm80", "bf16", 64),
    Target("sm80", "fp16", 88),
    Target("sm80", "bf16", 256),
    Target("sm80", "fp32", 128),
]
EVERY_SM80 = [
    *SM80,
    *(Target("sm80", "fp16", dim) for dim in (24, 200)),
    *(Target("sm80", "fp32", dim) for dim in (44, 256)),
]

EVERY_CPU = [Target(isa, dtype, 40) for isa, dtype in itertools.product(INSTRUCTION_SETS, DTYPES)]
EVERY_GPU = [Target("cuda", dtype, dim) for dtype in ("bf16", "fp16") for dim in GPU_DIMS]
EVERY_GPU += [*GENERAL, Target("cuda", "fp16", 43)]
EVERY_GPU += EVERY_SM80
EVERY = EVERY_CPU + EVERY_GPU

# Each instruction set, each dtype and each of the tuned GPU tile shapes at least once.
CPU = [
    Target("generic", "fp32", 24),
    Target("avx2", "fp16", 40),
    Target("avx512", "fp32", 64),
    Target("cpu", "bf16", 64),
    Target("cpu", "fp64", 17),
]
GPU = [Target("cuda", "bf16", 64), Target("cuda", "bf16", 128), Target("cuda", "fp16", 256)]
USUAL = CPU + GPU + SM80 + ONE_GENERAL

# For behaviour that does not depend on the kernel's shape.
ONE_CPU = [Target("cpu", "fp32", 64)]
ONE_GPU = [Target("cuda", "bf16", 128)]
EACH_DEVICE = ONE_CPU + ONE_GPU


def on(targets):
    """Runs a test once for each target, which it receives through the `target` fixture."""
    cases = [
        pytest.param(target, id=str(target), marks=[pytest.mark.gpu] if target.on_gpu else [])
        for target in targets
    ]
    return pytest.mark.parametrize("target", cases, indirect=True)
