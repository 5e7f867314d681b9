"""Jagged tensors, `[batch, j, ...]`, which are packed sequences under another name."""

from collections.abc import Callable

import torch
from torch import Tensor

from attnkit._frameworks import Arrays
from attnkit._operation import Operation
from attnkit._torch import internals

_OF_KEYS = "k", "v", "kv_latent", "k_rope"


def as_packed(
    run: Callable[[Operation, Arrays], Arrays], operation: Operation, inputs: Arrays
) -> Arrays:
    """Results with a row for each query are jagged like `q`."""
    declared = operation.INPUTS
    has_own_keys = "cu_seqlens_k" in declared
    of_queries = "cu_seqlens_q" if has_own_keys else "cu_seqlens"
    if of_queries not in declared:
        raise NotImplementedError(f"{operation.function} takes no nested tensors")
    for name in of_queries, "cu_seqlens_k":
        if name in inputs:
            raise ValueError(f"{name}: expected None with jagged tensors, which have their offsets")

    queries = keys = _Tokens("q", inputs["q"])
    packed = {of_queries: queries.offsets}
    if has_own_keys:
        name = "k" if "k" in inputs else "kv_latent"
        keys = _Tokens(name, inputs[name])
        packed["cu_seqlens_k"] = keys.offsets
    for name, x in inputs.items():
        axes = declared[name].axes
        has_tokens = x.is_nested or name in _OF_KEYS or (axes is not None and axes.per_token)
        packed[name] = (keys if name in _OF_KEYS else queries).pack(name, x) if has_tokens else x
    results = run(operation, {name: packed[name] for name in declared if name in packed})
    return {
        name: queries.unpack(x) if operation.RESULTS[name].axes.per_token else x
        for name, x in results.items()
        if name in operation.requested
    }


class _Tokens:
    """The sequences of one jagged tensor. If there are gaps between them, a copy closes those."""

    def __init__(self, name: str, like: Tensor) -> None:
        _expect_jagged(name, like)
        self._name, self._like = name, like
        self.offsets, self._places = like.offsets(), None  # type: ignore[attr-defined]
        if (lengths := like.lengths()) is not None:  # type: ignore[attr-defined]
            starts, self.offsets = self.offsets, torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
            tokens = torch.arange(len(like.values()), device=like.device)
            sequence = torch.searchsorted(self.offsets, tokens, right=True) - 1
            places = tokens + (starts - self.offsets)[sequence]
            # One more row stands for all the tokens that no sequence has.
            self._places = places.where(tokens < self.offsets[-1], len(tokens))

    def pack(self, name: str, array: Tensor) -> Tensor:
        _expect_jagged(name, array)
        if array.shape[1] != self._like.shape[1]:
            raise ValueError(f"{name}: expected the offsets of {self._name}, got others")
        values = array.values()
        return values if self._places is None else values[self._places.clamp(max=len(values) - 1)]

    def unpack(self, values: Tensor) -> Tensor:
        if self._places is not None:
            spread = values.new_zeros(len(values) + 1, *values.shape[1:])
            values = spread.index_copy(0, self._places, values)[:-1]
        return internals.jagged_like(values, self._like)


def _expect_jagged(name: str, array: Tensor) -> None:
    if array.layout != torch.jagged:
        raise TypeError(
            f"{name}: expected a nested tensor of layout torch.jagged, got {array.layout}"
        )
    if internals.jagged_axis(array) != 1:
        raise ValueError(f"{name}: expected the sequence axis to be the jagged one")
