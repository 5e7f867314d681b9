"""One step of attention over a KV cache: its sizes, its arrays and its exact result."""

import functools
from dataclasses import dataclass
from itertools import accumulate
from typing import Any

import torch
from torch import Tensor

import attnkit

# Keeps normal data inside e4m3's range up to nine standard deviations.
FP8_SCALE = 0.02


@dataclass(frozen=True)
class Step:
    lengths: tuple[int, ...]  # each sequence's keys, with any that the step appends
    queries: tuple[int, ...]
    heads: int
    kv_heads: int
    dim: int
    page_size: int | None = None
    fp8: bool = False
    append: bool = False
    batch_invariant: bool = False

    @classmethod
    def decoding(cls, batch: int, length: int, heads: int, kv_heads: int, dim: int) -> "Step":
        return cls((length,) * batch, (1,) * batch, heads, kv_heads, dim)

    def __str__(self) -> str:
        return f"b{self.batch} s{max(self.lengths)} h{self.heads}/{self.kv_heads} d{self.dim}"

    @property
    def batch(self) -> int:
        return len(self.lengths)

    def cache_bytes(self, dtype: torch.dtype) -> int:
        """Every key and value in use, once."""
        element = 1 if self.fp8 else dtype.itemsize
        return 2 * sum(self.lengths) * self.kv_heads * self.dim * element


class StepInputs:
    """Random normal arrays for a step. Pages are shuffled over the whole pool."""

    def __init__(self, step: Step, dtype: torch.dtype, device: torch.device) -> None:
        def normal(*sizes: int) -> Tensor:
            return torch.randn(*sizes, step.dim, dtype=dtype, device=device)

        def indices(values: list[int]) -> Tensor:
            return torch.tensor(values, dtype=torch.int32, device=device)

        self.step = step
        self._options: dict[str, Any] = {"batch_invariant": step.batch_invariant}

        rows: tuple[int, ...] = (step.batch, step.queries[0])
        if len(set(step.queries)) > 1:
            rows = (sum(step.queries),)
            self._options["cu_seqlens_q"] = indices([0, *accumulate(step.queries)])
        self.q = normal(*rows, step.heads)

        slots = (step.batch, max(step.lengths))
        if step.page_size:
            pages_each = -(-max(step.lengths) // step.page_size)
            slots = (step.batch * pages_each, step.page_size)
            shuffled = torch.randperm(slots[0], device=device)
            self._options["block_table"] = shuffled.int().view(step.batch, pages_each)
        self.k_cache, self.v_cache = normal(*slots, step.kv_heads), normal(*slots, step.kv_heads)
        if step.fp8:
            self.k_cache = (self.k_cache / FP8_SCALE).to(torch.float8_e4m3fn)
            self.v_cache = (self.v_cache / FP8_SCALE).to(torch.float8_e4m3fn)
            self._options |= {"k_scale": FP8_SCALE, "v_scale": FP8_SCALE}

        self.cache_lens = indices(list(step.lengths))
        if step.append:
            self.cache_lens -= indices(list(step.queries))
            self._options |= {name: normal(*rows, step.kv_heads) for name in ("k", "v")}

    def attend(self) -> Tensor:
        out: Tensor = attnkit.attention_with_cache(
            self.q, self.k_cache, self.v_cache, self.cache_lens, **self._options
        )
        return out

    @functools.cached_property
    def exact(self) -> Tensor:
        """The whole output in fp64, as [tokens, heads, dim]."""
        return torch.cat([self._exact_sequence(index) for index in range(self.step.batch)])

    def _exact_sequence(self, index: int) -> Tensor:
        step = self.step
        q = self._own_rows(self.q, index).view(-1, step.kv_heads, self._group, step.dim)
        k, v = self._history(self.k_cache, "k", index), self._history(self.v_cache, "v", index)
        scores = torch.einsum("ihgd,jhd->hgij", q * step.dim**-0.5, k)
        keys = torch.arange(len(k), device=k.device)
        scores.masked_fill_(keys > keys[-len(q) :, None], -torch.inf)
        return torch.einsum("hgij,jhd->ihgd", scores.softmax(-1), v).flatten(1, 2)

    @property
    def _group(self) -> int:
        return self.step.heads // self.step.kv_heads

    def _own_rows(self, array: Tensor, index: int) -> Tensor:
        first = sum(self.step.queries[:index])
        return array.flatten(0, -3)[first : first + self.step.queries[index]].double()

    def _history(self, cache: Tensor, name: str, index: int) -> Tensor:
        """One sequence's keys or values in fp64, as [length, kv_heads, dim]."""
        table = self._options.get("block_table")
        slots = cache[index] if table is None else cache[table[index].long()].flatten(0, 1)
        history = slots[: self.step.lengths[index]].to(torch.float64, copy=True)
        if self.step.fp8:
            history *= FP8_SCALE
        if self.step.append:
            history[-self.step.queries[index] :] = self._own_rows(self._options[name], index)
        return history
