"""Calls a mask function on arrays of indices that broadcast together."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from attnkit._frameworks import Array

MaskFunction: TypeAlias = Callable[[Any, Any, Any, Any], Any]
# Makes one framework's array, on one device.
Put: TypeAlias = Callable[[NDArray[Any]], Array]


@dataclass
class Caller:
    """Gives the function a column of rows and a row of keys.

    `b` and `h` are one number each, so that `ids[b][i]` works.
    """

    fn: MaskFunction
    put: Put

    def __call__(self, b: int | range, h: int | range, rows: range, keys: range) -> Array:
        """The result has an axis for the rows and one for the keys, after one for a `b` or an `h`
        that is a range. An axis that the function ignores has extent 1, or is missing.
        """
        b, h, i, j = map(self.indices, (b, h, rows, keys))
        b, h = (x[:, None, None] if np.ndim(x) else x for x in (b, h))
        return self.fn(b, h, i[:, None], j[None])

    def attempt(self, q_len: int, k_len: int) -> object:
        """A small call, which raises if the function cannot take these indices."""
        return self(0, 0, range(min(q_len, 2)), range(k_len))

    def ignores(self, b: int | range, h: int | range) -> bool:
        """Whether it surely gives the same along the one of these that is a range."""
        # The function may take that axis for another, so it gets no row or key to index it with.
        try:
            return np.ndim(self(b, h, range(0), range(0))) <= 2
        except Exception:
            return False

    def indices(self, at: int | range) -> Array:
        """Made anew for each call, as a function may change them in place."""
        return self.put(
            np.arange(at.start, at.stop, at.step) if isinstance(at, range) else np.array(at)
        )
