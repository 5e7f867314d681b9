"""Sequences packed along the token axis. There may be far too many for a mask over all tokens."""

import random
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

import attnkit
from bench.attention.peers import fa3_packed, on_packed_tokens
from bench.attention.problem import Shape
from bench.attention.reference import masked_attention
from bench.case import BACKWARD, Case, Trial, Work
from bench.check import sampled_check
from bench.contest import Contest
from bench.memory import peak_memory
from bench.passes import Function, Sample
from bench.results import OURS, Row

_DRAWN_SEQUENCES = 8


@dataclass(frozen=True)
class Packed:
    label: str
    lengths: Sequence[int]
    heads: int
    kv_heads: int
    dim: int
    causal: bool = False

    def __str__(self) -> str:
        sizes = f"{len(self.lengths)} packed h{self.heads}/{self.kv_heads} d{self.dim}"
        return f"{self.label} {sizes}" + " causal" * self.causal

    @property
    def shape(self) -> Shape:
        """Of the arrays, as a batch of one."""
        tokens = sum(self.lengths)
        return Shape(1, tokens, tokens, self.heads, self.kv_heads, self.dim)

    @property
    def offsets(self) -> list[int]:
        return [0, *accumulate(self.lengths)]

    @property
    def case(self) -> Case:
        return Case(str(self), self._contest)

    @property
    def memory_case(self) -> Case:
        def rows(trial: Trial) -> Iterator[Row]:
            inputs = self.shape.random_inputs(trial.dtype, trial.device)
            ours = peak_memory(trial, inputs, self._ours(trial.device), "bwd")
            yield trial.row("peak", Work("MiB"), {OURS: ours})

        return Case(f"memory {self}", rows, BACKWARD)

    def _ours(self, device: torch.device) -> Function:
        offsets = torch.tensor(self.offsets, dtype=torch.int32, device=device)
        attend = partial(attnkit.attention, cu_seqlens_q=offsets, causal=self.causal)
        return on_packed_tokens(attend)

    def _one_sequence(self, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        everything = torch.ones(q.shape[1], k.shape[1], dtype=torch.bool, device=q.device)
        return masked_attention(q, k, v, everything.tril() if self.causal else everything)

    def _samples(self) -> list[Sample]:
        """The first sequence, the last and some others, with all their heads."""
        offsets, indices = self.offsets, range(len(self.lengths))

        def sample(index: int) -> Sample:
            return lambda name, array: array[:, offsets[index] : offsets[index + 1]]

        return list(map(sample, {0, indices[-1], *random.choices(indices, k=_DRAWN_SEQUENCES)}))

    def _contest(self, trial: Trial) -> Contest:
        inputs = self.shape.random_inputs(trial.dtype, trial.device)
        pairs = sum(n * (n + 1) // 2 if self.causal else n * n for n in self.lengths)
        fa3 = partial(fa3_packed, self.offsets, trial.device, self.causal)
        return Contest(
            trial,
            Work.flops(self.shape.operations(pairs), trial.settings),
            sampled_check(inputs, self._one_sequence, self._samples()),
            inputs.pass_of,
            ours=partial(self._ours, trial.device),
            peers={"fa3": fa3} if trial.settings.on_gpu else {},
        )
