"""What a trial is made of."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from attnkit._frameworks import Array

HostArray = NDArray[Any]

# Several tiles, the last one partial, at a head dimension that the tuned GPU kernels take.
BATCH, TOKENS, HEADS, DIM = SHAPE = 2, 300, 2, 64
# DeepSeek's, for which the latent kernels are tuned.
RANK, ROPE_DIM = 512, 64


class Trial(NamedTuple):
    """`run`, `reference` and `explain` take the arrays that `draw` gives.

    Those in fp64 are first rounded to the dtype that is checked. Others keep theirs.
    """

    title: str
    draw: Callable[[np.random.Generator], Sequence[HostArray]]
    run: Callable[..., Sequence[Array]]
    reference: Callable[..., Sequence[HostArray]]
    explain: Callable[..., str] | None = None


def with_pools(result: Any, *pools: Array) -> Sequence[Array]:
    """A call's output, if any, then the pools that it wrote. JAX returns those anew."""
    if isinstance(result, tuple):
        return result
    return pools if result is None else (result, *pools)
