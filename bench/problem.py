"""One attention problem: its sizes, its mask and modifiers, and the work they imply."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

# Whether query `i` sees key `j`, on broadcasting index tensors.
Visible = Callable[[Tensor, Tensor], Tensor]
# Maps q, k, v to the output, all [batch, seq, heads, dim].
Attend = Callable[[Tensor, Tensor, Tensor], Tensor]

# Bounds the temporaries of anything that walks the score matrix.
ROWS_PER_CHUNK = 2048


def causal(i: Tensor, j: Tensor) -> Tensor:
    return j <= i


@dataclass(frozen=True)
class Shape:
    batch: int
    q_len: int
    k_len: int
    heads: int
    kv_heads: int
    dim: int
    heads_first: bool = False  # in memory

    def __str__(self) -> str:
        lengths = f"s{self.k_len}" if self.q_len == self.k_len else f"q{self.q_len} k{self.k_len}"
        order = " [B,H,S,D]" if self.heads_first else ""
        return f"b{self.batch} {lengths} h{self.heads}/{self.kv_heads} d{self.dim}{order}"


@dataclass(frozen=True)
class Problem:
    shape: Shape
    visible: Visible | None = None
    # Keyword arguments of `attnkit.attention` that change the scores or the probabilities.
    modifiers: dict[str, Any] = field(default_factory=dict)

    def forward_operations(self, device: torch.device) -> float:
        """Two products over the visible pairs, at two operations a multiply-add."""
        shape = self.shape
        pairs = shape.q_len * shape.k_len
        if self.visible is not None:
            keys = torch.arange(shape.k_len, device=device)
            chunks = torch.arange(shape.q_len, device=device).split(ROWS_PER_CHUNK)
            pairs = sum(int(self.visible(rows[:, None], keys).count_nonzero()) for rows in chunks)
        return 4.0 * shape.batch * shape.heads * pairs * shape.dim


@dataclass(frozen=True)
class Inputs:
    q: Tensor
    k: Tensor
    v: Tensor
    d_out: Tensor

    @classmethod
    def random(cls, shape: Shape, dtype: torch.dtype, device: torch.device) -> "Inputs":
        def normal(length: int, heads: int) -> Tensor:
            x = torch.randn(shape.batch, length, heads, shape.dim, dtype=dtype, device=device)
            return x.transpose(1, 2).contiguous().transpose(1, 2) if shape.heads_first else x

        queries, keys = (shape.q_len, shape.heads), (shape.k_len, shape.kv_heads)
        return cls(normal(*queries), normal(*keys), normal(*keys), normal(*queries))

    def pass_of(self, attend: Attend, stage: str) -> Callable[[], dict[str, Tensor]]:
        """A call that runs the forward alone or the backward alone, and names its results."""
        if stage == "fwd":
            return lambda: {"out": attend(self.q, self.k, self.v)}
        leaves = [x.detach().requires_grad_() for x in (self.q, self.k, self.v)]
        out = attend(*leaves)

        def backward() -> dict[str, Tensor]:
            dq, dk, dv = torch.autograd.grad(out, leaves, self.d_out, retain_graph=True)
            return {"dq": dq, "dk": dk, "dv": dv}

        return backward
