"""Asks the native library which GPU kernel plain attention would take."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from attnkit._frameworks.numpy_arrays import NUMPY, Outline

# More than any kernel for decoding takes.
MANY_QUERIES = 1024

_PADDED_DIMS = re.compile(r"padded to (\d+) and (\d+)")
_BACKWARD_PASSES = {"backward in one pass": 1, "backward in two passes": 2}


class Gpu(NamedTuple):
    """All that the choice of a kernel depends on, beside the shapes."""

    device_index: int
    dtype: Any
    forced_backend: str | None


class Kernel(NamedTuple):
    name: str
    width: int  # of q and v together, as it pads them
    backward_passes: int = 3  # 3 stands for any more, too

    @property
    def is_tuned(self) -> bool:
        return self.name.startswith("sm90")

    @property
    def is_wide(self) -> bool:
        return self.width > 512


@lru_cache(maxsize=4096)
def kernel_for(
    gpu: Gpu, qk_dim: int, v_dim: int, q_len: int = MANY_QUERIES, k_len: int = 1
) -> Kernel:
    # Outlines share an address, so with one key the values are its first columns, as latents' are.
    shapes = {"q": (q_len, 1, qk_dim), "k": (k_len, 1, qk_dim), "v": (k_len, 1, v_dim)}
    outlines = {name: Outline((1, *shape), gpu.dtype) for name, shape in shapes.items()}
    text = str(NUMPY.call("explain_attention", {**outlines, "gpu": gpu.device_index}))
    if padded := _PADDED_DIMS.search(text):
        qk_dim, v_dim = int(padded[1]), int(padded[2])
    passes = next((count for words, count in _BACKWARD_PASSES.items() if words in text), 3)
    return Kernel(text.partition(":")[0], qk_dim + v_dim, passes)
