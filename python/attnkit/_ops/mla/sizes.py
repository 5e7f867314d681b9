"""All that the cost model knows about a call."""

import os
from typing import NamedTuple

from attnkit._frameworks import Arrays, Framework
from attnkit._ops.mla import kernels
from attnkit.masks import Mask


class Selection(NamedTuple):
    """Of a mask that has one."""

    keys: float  # about the most that a query sees
    shared_by_heads: bool = True
    packed: bool = False
    can_cut_rows: bool = True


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
    mutable: bool = True  # whether the framework's arrays can be overwritten
    selection: Selection | None = None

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

        A tuned kernel can, unless it is wide, may gather, or makes them in a pass each.
        """
        kernel = self.expanded_kernel
        if not self.mutable or self.selection or kernel is None:
            return False
        return kernel.is_tuned and not kernel.is_wide and kernel.backward_passes < 3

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
        return self.heads * self.pairs(self.k_len)

    def pairs(self, most_keys: float) -> float:
        """Of a query token and a key that it sees, if it sees no more than so many."""

        def up_to(keys: float) -> float:
            """Summed over the causal rows that have up to so many keys before them."""
            whole = min(max(keys, 0), most_keys)
            return whole * (whole + 1) / 2 + (max(keys, 0) - whole) * whole

        if self.causal:
            return self.sequences * (up_to(self.k_len) - up_to(self.k_len - self.q_len))
        return self.q_tokens * min(self.k_len, most_keys)


def measure(framework: Framework, inputs: Arrays, causal: bool, mask: Mask | None) -> Sizes:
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
    selection = None
    if mask is not None and mask.selects:
        packed = offsets is not None
        can_cut_rows = framework.is_mutable and mask.can_cut_rows(causal, packed)
        selection = Selection(mask.keys_per_row, not mask.has_heads, packed, can_cut_rows)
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
        framework.is_mutable,
        selection,
    )
