"""Checks, then measures, latent attention from latents and up-projections."""

import functools
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

import attnkit
from bench.attention_case import BACKWARD_PER_FORWARD, failure
from bench.case import DTYPES, Settings
from bench.memory import MEBIBYTE, working_mebibytes
from bench.problem import Attend
from bench.reference import TOLERANCE, faults_beyond, worst_block_error
from bench.results import OURS, Measurement, Row
from bench.timing import Call, back_to_back_ms, interleaved_rounds

# Takes the arrays of `mla_attention` by name.
AttendLatents = Callable[..., Tensor]
Results = dict[str, Tensor]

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


def after_expansion(attend: Attend) -> AttendLatents:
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


def _plain_attention(q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    scores = torch.einsum("bihd,bjhd->bhij", q * q.shape[-1] ** -0.5, k)
    later = torch.ones(scores.shape[-2:], dtype=torch.bool, device=q.device).triu(1)
    return torch.einsum("bhij,bjhd->bihd", scores.masked_fill(later, -torch.inf).softmax(-1), v)


def _of_heads(name: str, array: Tensor, heads: Sequence[int]) -> Tensor:
    return array if name in ("kv_latent", "k_rope") else array[..., heads, :]


def _error(name: str, actual: Tensor, expected: Tensor) -> float:
    axis = 0 if name.startswith("w_") else 2
    if actual.ndim == 3:
        actual, expected = actual.unsqueeze(axis), expected.unsqueeze(axis)
    return worst_block_error(actual, expected)


class LatentInputs:
    """Random arrays whose keys and values have unit variance. Gradients go by their names."""

    def __init__(self, shape: LatentShape, dtype: torch.dtype, device: torch.device) -> None:
        normal = functools.partial(torch.randn, dtype=dtype, device=device)
        tokens, weights = (shape.batch, shape.length), (shape.rank, shape.heads, shape.dim)
        self.arrays = {
            "q": normal(*tokens, shape.heads, shape.dim),
            "kv_latent": normal(*tokens, shape.rank),
            "w_up_k": normal(weights) * shape.rank**-0.5,
            "w_up_v": normal(weights) * shape.rank**-0.5,
        }
        if shape.rope_dim:
            self.arrays["q_rope"] = normal(*tokens, shape.heads, shape.rope_dim)
            self.arrays["k_rope"] = normal(*tokens, shape.rope_dim)
        self.d_out = normal(*tokens, shape.heads, shape.dim)
        self._sample = sorted({random.randrange(shape.heads), shape.heads - 1})

    def pass_of(self, attend: AttendLatents, stage: str) -> Callable[..., Results]:
        """A call that runs the forward alone or the backward alone."""
        if stage == "fwd":
            return lambda: {"out": attend(**self.arrays)}
        leaves = {name: x.detach().requires_grad_() for name, x in self.arrays.items()}
        out = attend(**leaves)

        def backward(d_out: Tensor = self.d_out) -> Results:
            gradients = torch.autograd.grad(out, list(leaves.values()), d_out, retain_graph=True)
            return dict(zip(leaves, gradients, strict=True))

        return backward

    def errors(self, call: Callable[..., Results], stage: str) -> dict[str, float]:
        """On a sample of heads, which alone get a gradient, as the latents' sums over all heads."""
        if stage == "fwd":
            results = call()
        else:
            d_out = torch.zeros_like(self.d_out)
            d_out[:, :, self._sample] = self.d_out[:, :, self._sample]
            results = call(d_out)
        return {
            f"{name} against fp64": _error(
                name, _of_heads(name, x, self._sample), self._exact[name]
            )
            for name, x in results.items()
        }

    @functools.cached_property
    def _exact(self) -> Results:
        leaves = {
            name: _of_heads(name, x, self._sample).double().requires_grad_()
            for name, x in self.arrays.items()
        }
        out = after_expansion(_plain_attention)(**leaves)
        d_out = self.d_out[:, :, self._sample].double()
        gradients = torch.autograd.grad(out, list(leaves.values()), d_out)
        return {"out": out.detach()} | dict(zip(leaves, gradients, strict=True))


Peers = Mapping[str, Callable[[], Attend]]


def _checked(
    inputs: LatentInputs, peers: Peers, stage: str, settings: Settings
) -> tuple[dict[str, Measurement], dict[str, Call]]:
    """A verdict on each implementation, and the calls of those that passed."""
    names = [OURS, *(name for name in peers if name in settings.peers)]
    measurements: dict[str, Measurement] = {}
    calls: dict[str, Call] = {}
    witness: tuple[str, Results] | None = None
    # Ours goes last, to be compared on every head with a peer that passed.
    for name in reversed(names):
        try:
            attend = attnkit.mla_attention if name == OURS else after_expansion(peers[name]())
            call = inputs.pass_of(attend, stage)
            errors, results = inputs.errors(call, stage), call()
            if name == OURS and witness is not None:
                peer, theirs = witness
                errors |= {
                    f"{n} against {peer}": _error(n, x, theirs[n]) for n, x in results.items()
                }
        except Exception as error:
            measurements[name] = failure(error, settings.device)
            continue
        tolerance = TOLERANCE[inputs.d_out.dtype]
        faults = faults_beyond(tolerance, errors)
        measurements[name] = Measurement.judged(errors, faults)
        if not faults:
            calls[name], witness = call, (name, results)
    return {name: measurements[name] for name in names}, calls


@dataclass(frozen=True)
class PrefillCase:
    shape: LatentShape
    peers: Peers

    @property
    def name(self) -> str:
        return f"prefill {self.shape}"

    def measure(self, suite: str, settings: Settings) -> Iterator[Row]:
        for dtype in settings.dtypes:
            inputs = LatentInputs(self.shape, DTYPES[dtype], settings.device)
            for stage in (stage for stage in ("fwd", "bwd") if stage in settings.passes):
                measurements, calls = _checked(inputs, self.peers, stage, settings)
                for name, rounds_ms in interleaved_rounds(calls, settings).items():
                    measurements[name].rounds_ms = rounds_ms
                work = self.shape.forward_operations * (
                    1 if stage == "fwd" else BACKWARD_PER_FORWARD
                )
                yield Row(suite, self.name, dtype, stage, settings.flops_unit, work, measurements)


@dataclass(frozen=True)
class EagerCase:
    """A problem so small that its time is the host's, always in fp32."""

    shape: LatentShape
    peers: Peers

    @property
    def name(self) -> str:
        return f"tiny {self.shape}"

    def measure(self, suite: str, settings: Settings) -> Iterator[Row]:
        if "fwd" not in settings.passes:
            return
        inputs = LatentInputs(self.shape, torch.float32, settings.device)
        measurements, calls = _checked(inputs, self.peers, "fwd", settings)
        for _ in range(settings.rounds):
            for name, call in calls.items():
                measurements[name].rounds_ms.append(back_to_back_ms(call, settings.device))
        yield Row(suite, self.name, "fp32", "eager", "us", measurements=measurements)


@dataclass(frozen=True)
class MemoryCase:
    """The peak of GPU memory beyond inputs, the output and their gradients."""

    shape: LatentShape

    @property
    def name(self) -> str:
        return f"memory {self.shape}"

    def measure(self, suite: str, settings: Settings) -> Iterator[Row]:
        for dtype in settings.dtypes:
            inputs = LatentInputs(self.shape, DTYPES[dtype], settings.device)
            quarter = self.shape.expanded_elements * DTYPES[dtype].itemsize / 4 / MEBIBYTE
            for stage in settings.passes:
                make_pass = functools.partial(inputs.pass_of, attnkit.mla_attention, stage)
                try:
                    make_pass()()  # cuBLAS allocates its workspace.
                    ours = Measurement(mebibytes=working_mebibytes(make_pass, inputs.d_out))
                except Exception as error:
                    ours = failure(error, settings.device)
                pair = {OURS: ours, QUARTER: Measurement(mebibytes=quarter)}
                yield Row(suite, f"{self.name} {stage}", dtype, "peak", "MiB", measurements=pair)
