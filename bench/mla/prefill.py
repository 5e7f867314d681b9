"""Latent attention from latents and up-projections: its rate, its host time and its memory."""

import random
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor

import attnkit
from bench.attention.peers import BACKENDS, fa3, sdpa, sdpa_on
from bench.attention.reference import causal_attention
from bench.case import FORWARD, Case, Trial, Work
from bench.check import sampled_check, worst_block_error
from bench.contest import Contest
from bench.memory import MEBIBYTE, peak_memory
from bench.passes import Function, Inputs
from bench.results import OURS, Measurement, Row
from bench.timing import back_to_back_ms

QUARTER = "quarter of K and V"


@dataclass(frozen=True)
class LatentShape:
    batch: int
    length: int
    heads: int
    dim: int
    rank: int
    rope_dim: int = 0

    def __str__(self) -> str:
        rope = f"+{self.rope_dim}" if self.rope_dim else ""
        return f"b{self.batch} s{self.length} h{self.heads} d{self.dim}{rope} r{self.rank}"

    @property
    def expanded_elements(self) -> int:
        return self.batch * self.length * self.heads * (2 * self.dim + self.rope_dim)

    @property
    def forward_operations(self) -> float:
        """Causal attention on the expanded keys and values, and their expansion."""
        expansion = 4 * self.batch * self.length * self.heads * self.dim * self.rank
        return self.expanded_elements * (self.length + 1) + expansion

    def random_inputs(self, dtype: torch.dtype, device: torch.device) -> Inputs:
        """The expanded keys and values have unit variance."""
        normal = partial(torch.randn, dtype=dtype, device=device)
        tokens, weights = (self.batch, self.length), (self.rank, self.heads, self.dim)
        arrays = {
            "q": normal(*tokens, self.heads, self.dim),
            "kv_latent": normal(*tokens, self.rank),
            "w_up_k": normal(weights) * self.rank**-0.5,
            "w_up_v": normal(weights) * self.rank**-0.5,
        }
        if self.rope_dim:
            arrays["q_rope"] = normal(*tokens, self.heads, self.rope_dim)
            arrays["k_rope"] = normal(*tokens, self.rope_dim)
        return Inputs(arrays, d_out=normal(*tokens, self.heads, self.dim))


def after_expansion(attend: Function) -> Function:
    """Expands all keys and values, then calls causal attention."""

    def expand_and_attend(
        q: Tensor,
        kv_latent: Tensor,
        w_up_k: Tensor,
        w_up_v: Tensor,
        q_rope: Tensor | None = None,
        k_rope: Tensor | None = None,
    ) -> Tensor:
        k, v = (torch.einsum("bsr,rhd->bshd", kv_latent, w) for w in (w_up_k, w_up_v))
        if q_rope is not None and k_rope is not None:
            q = torch.cat([q, q_rope], -1)
            k = torch.cat([k, k_rope[:, :, None].expand_as(q_rope)], -1)
        return attend(q, k, v)

    return expand_and_attend


PEERS: dict[str, Callable[[], Function]] = {
    "sdpa": lambda: after_expansion(sdpa(causal=True)),
    "cudnn": lambda: after_expansion(sdpa_on(BACKENDS["cudnn"], causal=True)),
    "fa3": lambda: after_expansion(fa3(causal=True)),
}


def _of_heads(heads: Sequence[int], name: str, array: Tensor) -> Tensor:
    return array if name in ("kv_latent", "k_rope") else array[..., heads, :]


def _distance(name: str, actual: Tensor, expected: Tensor) -> float:
    axis = 0 if name.startswith("d_w_") else 2
    if actual.ndim == 3:
        actual, expected = actual.unsqueeze(axis), expected.unsqueeze(axis)
    return worst_block_error(actual, expected)


def _contest(shape: LatentShape, peers: Sequence[str], trial: Trial) -> Contest:
    inputs = shape.random_inputs(trial.dtype, trial.device)
    heads = sorted({random.randrange(shape.heads), shape.heads - 1})
    # The latents' gradients sum over all heads, so in the check only the sampled heads get one.
    sampled_d_out = torch.zeros_like(inputs.d_out)
    sampled_d_out[:, :, heads] = inputs.d_out[:, :, heads]
    reference = after_expansion(causal_attention)
    return Contest(
        trial,
        Work.flops(shape.forward_operations, trial.settings),
        sampled_check(inputs, reference, [partial(_of_heads, heads)], _distance),
        partial(inputs.pass_of, probe_d_out=sampled_d_out),
        ours=lambda: attnkit.mla_attention,
        peers={name: PEERS[name] for name in peers},
    )


def prefill_case(shape: LatentShape, peers: Sequence[str] = ()) -> Case:
    return Case(f"prefill {shape}", partial(_contest, shape, peers))


def eager_case(shape: LatentShape, peers: Sequence[str]) -> Case:
    """A problem so small that its time is the host's."""

    def contest(trial: Trial) -> Contest:
        prefill = _contest(shape, peers, trial)
        return replace(prefill, work=Work("us"), timer=back_to_back_ms, table="eager")

    return Case(f"tiny {shape}", contest, FORWARD, dtype="fp32")


def memory_case(shape: LatentShape) -> Case:
    def rows(trial: Trial) -> Iterator[Row]:
        inputs = shape.random_inputs(trial.dtype, trial.device)
        quarter = shape.expanded_elements * trial.dtype.itemsize / 4 / MEBIBYTE
        for stage in trial.passes:
            # cuBLAS allocates its workspace in the first call.
            ours = peak_memory(trial, inputs, attnkit.mla_attention, stage, warm_up=True)
            pair = {OURS: ours, QUARTER: Measurement(mebibytes=quarter)}
            yield replace(trial.row("peak", Work("MiB"), pair), case=f"{trial.case} {stage}")

    return Case(f"memory {shape}", rows)
