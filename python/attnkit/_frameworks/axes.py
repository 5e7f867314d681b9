"""Where an array has its batch and its heads, along which a call can be joined or split."""

from typing import NamedTuple


class Axes(NamedTuple):
    """None is an axis that the array lacks, so that it serves every sequence or every head.

    A negative one counts from the end and may broadcast: it may have an extent of 1, or be missing.
    """

    batch: int | None = None
    heads: int | None = None
    # Whether packed sequences replace its first two axes with one.
    per_token: bool = False

    def packed(self) -> "Axes":
        return Axes(None, self.heads and self.heads - self.per_token)


TOKENS = Axes(0, 2, per_token=True)
BATCH = Axes(batch=0)
HEADS = Axes(heads=-1)
SCORES = Axes(-4, -3)
SHARED = Axes()
