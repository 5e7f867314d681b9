"""All that the cost model knows about a call."""

import os
from collections.abc import Sequence
from typing import Literal, NamedTuple

from attnkit._frameworks import Array, Framework, MutableFramework

Device = Literal["cpu", "hopper", "other gpu"]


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
    device: Device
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
        """Whether the backward can leave dk and dv in the place of the expanded K and V."""
        tuned = self.device == "hopper" and self.itemsize == 2
        fits = self.qk_dim <= 192 and self.v_dim <= 128 and self.qk_dim % 8 == self.v_dim % 8 == 0
        return self.mutable and tuned and fits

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


def measure(framework: Framework, inputs: Sequence[Array], causal: bool, is_band: bool) -> Sizes:
    q, kv_latent, w_up_k, w_up_v, q_rope, _, offsets, _ = inputs
    rank, heads, dim = w_up_k.shape
    q_tokens, k_tokens = q.shape[-3], kv_latent.shape[-2]
    if offsets is None:
        sequences = q.shape[0]
        q_tokens, k_tokens = sequences * q_tokens, sequences * k_tokens
    else:
        sequences = offsets.shape[0] - 1
    capability = framework.compute_capability(q)
    device: Device = "cpu"
    if capability is not None:
        tuned = capability == (9, 0) and os.environ.get("ATTNKIT_BACKEND") != "sm80"
        device = "hopper" if tuned else "other gpu"
    return Sizes(
        sequences,
        q_tokens,
        k_tokens,
        heads,
        dim,
        w_up_v.shape[2],
        rank,
        0 if q_rope is None else q_rope.shape[-1],
        q.itemsize,
        framework.product_itemsize(q),
        device,
        causal,
        regular=offsets is None and is_band,
        mutable=isinstance(framework, MutableFramework),
    )
