"""All that the cost model knows about a call."""

import os
from typing import NamedTuple

from attnkit._frameworks import Arrays, Framework
from attnkit._ops.mla import kernels


class Sizes(NamedTuple):
    sequences: int
    q_tokens: int  # over all sequences
    k_tokens: int
    heads: int
    dim: int
    v_dim: int
    rank: int
    rope_dim: int
    itemsize: int
    product_itemsize: int  # of the dtype in which the framework multiplies matrices
    gpu: kernels.Gpu | None
    causal: bool
    regular: bool  # not packed, and no mask but a band
    mutable: bool = True  # whether the framework's arrays can be overwritten

    @property
    def qk_dim(self) -> int:
        """Of an expanded query or key."""
        return self.dim + self.rope_dim

    @property
    def latent_width(self) -> int:
        """Of an absorbed query or key."""
        return self.rank + self.rope_dim

    @property
    def overwrites_keys(self) -> bool:
        """Whether the backward can leave dk and dv in the place of the expanded K and V.

        A tuned kernel can, unless it makes them in a pass each.
        """
        kernel = self.expanded_kernel
        return (
            self.mutable and kernel is not None and kernel.is_tuned and kernel.backward_passes < 3
        )

    @property
    def expanded_kernel(self) -> kernels.Kernel | None:
        return self.gpu and kernels.kernel_for(self.gpu, self.qk_dim, self.v_dim)

    @property
    def q_len(self) -> float:
        return self.q_tokens / max(self.sequences, 1)

    @property
    def k_len(self) -> float:
        return self.k_tokens / max(self.sequences, 1)

    @property
    def scores(self) -> float:
        """Packed sequences count as equally long, and no mask counts but `causal`."""
        pairs = self.q_len * self.k_len
        if self.causal:
            rows = min(self.q_len, self.k_len)
            pairs = rows * self.k_len - rows * (rows - 1) / 2
        return self.sequences * self.heads * pairs


def measure(framework: Framework, inputs: Arrays, causal: bool, is_band: bool) -> Sizes:
    q, q_rope, offsets = inputs["q"], inputs.get("q_rope"), inputs.get("cu_seqlens_q")
    rank, heads, dim = inputs["w_up_k"].shape
    q_tokens, k_tokens = q.shape[-3], inputs["kv_latent"].shape[-2]
    if offsets is None:
        sequences = q.shape[0]
        q_tokens, k_tokens = sequences * q_tokens, sequences * k_tokens
    else:
        sequences = offsets.shape[0] - 1
    gpu = None
    if (index := framework.gpu_index(q)) is not None:
        gpu = kernels.Gpu(index, q.dtype, os.environ.get("ATTNKIT_BACKEND"))
    return Sizes(
        sequences,
        q_tokens,
        k_tokens,
        heads,
        dim,
        inputs["w_up_v"].shape[2],
        rank,
        0 if q_rope is None else q_rope.shape[-1],
        q.itemsize,
        framework.product_itemsize(q),
        gpu,
        causal,
        regular=offsets is None and is_band,
        mutable=framework.is_mutable,
    )
