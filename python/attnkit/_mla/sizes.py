"""All that the cost model knows about a call."""

from typing import Literal, NamedTuple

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

    @property
    def qk_dim(self) -> int:
        """Of an expanded query or key."""
        return self.dim + self.rope_dim

    @property
    def latent_width(self) -> int:
        """Of an absorbed query or key."""
        return self.rank + self.rope_dim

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
