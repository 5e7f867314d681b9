"""One attention problem: its sizes, its mask and modifiers, and the work they imply."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from bench.passes import Function, Inputs

# Whether query `i` sees key `j`, on broadcasting index tensors.
Visible = Callable[[Tensor, Tensor], Tensor]

# Bounds the temporaries of anything that walks the score matrix.
ROWS_PER_CHUNK = 2048


@dataclass(frozen=True)
class Shape:
    batch: int
    q_len: int
    k_len: int
    heads: int
    kv_heads: int
    dim: int
    causal: bool = False
    heads_first: bool = False  # in memory
    v_dim: int | None = None  # if not `dim`

    @property
    def value_dim(self) -> int:
        return self.v_dim or self.dim

    def __str__(self) -> str:
        lengths = f"s{self.k_len}" if self.q_len == self.k_len else f"q{self.q_len} k{self.k_len}"
        flags = " [B,H,S,D]" * self.heads_first + " causal" * self.causal
        dims = f"d{self.dim}/{self.v_dim}" if self.v_dim else f"d{self.dim}"
        return f"b{self.batch} {lengths} h{self.heads}/{self.kv_heads} {dims}{flags}"

    def operations(self, pairs: float) -> float:
        """Two products over each head's visible pairs, at two operations a multiply-add."""
        return 2.0 * self.batch * self.heads * pairs * (self.dim + self.value_dim)

    def random_inputs(self, dtype: torch.dtype, device: torch.device) -> Inputs:
        """q, k and v as [batch, seq, heads, dim]."""

        def normal(length: int, heads: int, dim: int = self.dim) -> Tensor:
            x = torch.randn(self.batch, length, heads, dim, dtype=dtype, device=device)
            return x.transpose(1, 2).contiguous().transpose(1, 2) if self.heads_first else x

        queries, keys = (self.q_len, self.heads), (self.k_len, self.kv_heads)
        arrays = {"q": normal(*queries), "k": normal(*keys), "v": normal(*keys, self.value_dim)}
        return Inputs(arrays, d_out=normal(*queries, self.value_dim))


@dataclass(frozen=True)
class Problem:
    name: str
    shape: Shape
    # The truth for the fp64 check and the operation count, and FlexAttention's mask_mod.
    visible: Visible | None
    # The same as keyword arguments of `attnkit.attention`, with a mask that has no plan yet.
    options: Callable[[], dict[str, Any]]
    # The same for FlashAttention-3, if it has such a mask.
    fa3: Callable[[], Function] | None = None
    masked: bool = True  # by more than `shape.causal`
    # Further keyword arguments of `attnkit.attention`, such as softcap or deterministic.
    modifiers: dict[str, Any] = field(default_factory=dict)

    def forward_operations(self, device: torch.device) -> float:
        shape = self.shape
        pairs = shape.q_len * shape.k_len
        if self.visible is not None:
            keys = torch.arange(shape.k_len, device=device)
            chunks = torch.arange(shape.q_len, device=device).split(ROWS_PER_CHUNK)
            pairs = sum(int(self.visible(rows[:, None], keys).count_nonzero()) for rows in chunks)
        return shape.operations(pairs)
