"""Calls a mask function, for one sequence and head and a strip of rows at a time."""

import sys
from collections.abc import Iterator

import numpy as np

from attnkit._frameworks import framework_of
from attnkit.masks._caller import Caller
from attnkit.masks._dense import Booleans

# A function's temporaries take up to 8 bytes for each.
_SCORES_PER_STRIP = 1 << 21


class Sampler:
    """`slices` is the batch and the heads, with 1 for either that the function ignores."""

    def __init__(self, caller: Caller, batch: int, heads: int, q_len: int, k_len: int) -> None:
        self._caller, self.q_len, self.k_len = caller, q_len, k_len
        if q_len == 0 or k_len == 0:
            batch = heads = 1
        if heads > 1 and all(caller.ignores(b, range(heads)) for b in range(batch)):
            heads = 1
        if batch > 1 and all(caller.ignores(range(batch), h) for h in range(heads)):
            batch = 1
        self.slices = batch, heads

    def strips(
        self, b: int, h: int, row_step: int = 1, key_step: int = 1
    ) -> Iterator[tuple[slice, Booleans]]:
        """Which of the sampled rows each strip holds, and its booleans. One row may serve all."""
        rows, keys = range(0, self.q_len, row_step), range(0, self.k_len, key_step)
        if not keys:
            return
        height = max(_SCORES_PER_STRIP // len(keys), 1)
        for first in range(0, len(rows), height):
            own = rows[first : first + height]
            visible = _checked(self._caller(b, h, own, keys), len(own), len(keys))
            if len(visible) < len(own):
                yield slice(first, len(rows)), visible
                return
            yield slice(first, first + len(own)), visible


def _checked(result: object, rows: int, keys: int) -> Booleans:
    """As `[rows or 1, keys]`."""
    if _is_traced(result):
        raise TypeError(
            "fn: expected a result whose values can be read now, got a traced one; make the mask "
            "outside the traced function and pass it in"
        )
    if isinstance(result, bool | np.generic):
        result = np.array(result)
    framework = framework_of("fn's result", result)
    if (dtype := str(getattr(result, "dtype", None)).removeprefix("torch.")) != "bool":
        raise TypeError(f"fn: expected a result of dtype bool, got {dtype}")
    visible = framework.to_numpy(result)
    *leading, own_rows, own_keys = 1, 1, *visible.shape
    if any(size != 1 for size in leading) or own_rows not in (1, rows) or own_keys not in (1, keys):
        raise ValueError(
            f"fn: expected a result that broadcasts to its indices' shape [{rows}, {keys}], "
            f"got shape {list(visible.shape)}"
        )
    return np.broadcast_to(visible.reshape(own_rows, own_keys), (own_rows, keys))


def _is_traced(result: object) -> bool:
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    if torch is not None and isinstance(result, torch.Tensor):
        return bool(result.untyped_storage().device.type == "meta")
    return jax is not None and isinstance(result, jax.core.Tracer)
