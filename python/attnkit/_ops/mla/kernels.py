"""Asks the native library which GPU kernel plain attention would take."""

import re
from functools import lru_cache
from typing import Any, NamedTuple

from attnkit._frameworks.numpy_arrays import NUMPY, Outline

# More than any kernel for decoding takes.
MANY_QUERIES = 1024

_PADDED_DIMS = re.compile(r"padded to (\d+) and (\d+)|up to a head dim of (\d+)")
_BACKWARD_PASSES = {"backward in one pass": 1, "backward in two passes": 2}


class Gpu(NamedTuple):
    """All that the choice of a kernel depends on, beside the shapes."""

    device_index: int
    dtype: Any
    forced_backend: str | None


class Kernel(NamedTuple):
    family: str  # the first word of `explain`
    width: int  # of q and v together, as it pads them
    backward_passes: int = 3  # 3 stands for any more, too

    @property
    def is_tuned(self) -> bool:
        return self.family == "sm90"


@lru_cache(maxsize=4096)
def kernel_for(gpu: Gpu, qk_dim: int, v_dim: int, q_len: int = MANY_QUERIES) -> Kernel:
    # Outlines share an address, so with one key the values are its first columns, as latents' are.
    shapes = {"q": (1, q_len, 1, qk_dim), "k": (1, 1, 1, qk_dim), "v": (1, 1, 1, v_dim)}
    outlines = {name: Outline(shape, gpu.dtype) for name, shape in shapes.items()}
    text = str(NUMPY.call("explain_attention", {**outlines, "gpu": gpu.device_index}))
    return read_explanation(text, qk_dim, v_dim)


def read_explanation(text: str, qk_dim: int, v_dim: int) -> Kernel:
    if padded := _PADDED_DIMS.search(text):
        qk_dim, v_dim = int(padded[1] or padded[3]), int(padded[2] or padded[3])
    passes = next((count for words, count in _BACKWARD_PASSES.items() if words in text), 3)
    return Kernel(re.split("[ :]", text)[0], qk_dim + v_dim, passes)
