"""The indexer of sparse attention."""

from collections.abc import Collection
from typing import ClassVar

from attnkit._frameworks import Array, Arrays
from attnkit._frameworks.axes import BATCH, SHARED
from attnkit._operation import Inference, Input, Result, checked, is_integer
from attnkit._ops.entry_point import entry_point

_MOST_KEYS = 2**29


class TopKeys(Inference):
    name = "top_keys"
    INPUTS: ClassVar = {
        "q": Input(autocast=True, axes=BATCH),
        "k": Input(autocast=True, axes=BATCH),
        "weights": Input(axes=BATCH),
        "cu_seqlens_q": checked(SHARED),
        "cu_seqlens_k": checked(SHARED),
    }
    SETTINGS: ClassVar = {"count": int, "causal": bool}
    RESULTS: ClassVar = {"out": Result(differentiable=False, axes=BATCH)}

    def complete(self, inputs: Arrays) -> None:
        # The result is allocated before the native checks run.
        count = self.settings["count"]
        if not is_integer(count):
            raise TypeError(f"count: expected an integer, got {type(count).__name__}")
        if not 0 <= count <= _MOST_KEYS:
            raise ValueError(f"count: expected 0 to {_MOST_KEYS}, got {count}")
        for name in "q", "k", "weights":
            inputs[name] = self.framework.constant(inputs[name])

    def refuse_gradients(self, wanted: Collection[str]) -> None:
        """Indices are constants to autograd, whatever they were computed from."""

    def empty_results(self, inputs: Arrays) -> Arrays:
        tokens = tuple(inputs["q"].shape)[:-2]
        shape = (*tokens[:-1], 1, *tokens[-1:], self.settings["count"])
        return {"out": self.framework.empty(inputs["q"], shape, "int32")}


@entry_point(TopKeys)
def top_keys(
    q: Array,
    k: Array,
    weights: Array,
    count: int,
    *,
    causal: bool = True,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
) -> Array:
    """Finds each query's `count` keys of highest `sum_h weights[h] * relu(q[h] . key)`.

    Among equal scores the lower key wins, and NaN is the highest score, as in `torch.topk`. The
    inputs may require gradients, but get none from it.

    Args:
        q: `[batch, Sq, heads, dim]`; `[tokens, heads, dim]` with `cu_seqlens_q`.
        k: `[batch, Sk, dim]`; `[tokens, dim]` with `cu_seqlens_q`.
        weights: One for each head of each query, of any sign and float dtype.
        count: How many keys each query keeps. It may exceed the keys.
        causal: Leaves out the keys after the query's own position, aligned bottom-right.
        cu_seqlens_q: As in `attention`.
        cu_seqlens_k: As in `attention`.

    Returns:
        int32 indices for `masks.selected`: `[batch, 1, Sq, count]`, or `[1, tokens, count]` with
        `cu_seqlens_q`. A row has its keys in ascending order, counted from the start of their
        sequence, and then -1.
    """
