"""Checks, then times, the forward and backward passes of linear attention."""

import functools
import math
import random
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import attnkit
from bench import linear_peers
from bench.attention_case import Results, failure
from bench.case import DTYPES, Settings
from bench.linear_peers import Scan
from bench.reference import TOLERANCE, faults_beyond, worst_block_error
from bench.results import OURS, Measurement, Row
from bench.timing import Call, fastest, interleaved_rounds, synchronize

ARRAYS_MOVED = {"fwd": 4, "bwd": 7}
_REFERENCE_CHUNK = 256


def lightning_slopes(heads: int, device: torch.device) -> Tensor:
    return torch.exp2(-8 * torch.arange(1, heads + 1, device=device) / heads)


@dataclass(frozen=True)
class LinearShape:
    batch: int
    length: int
    heads: int
    dim: int
    gated: bool = False  # a trained log_gate takes the place of the slopes

    def __str__(self) -> str:
        gate = " trained log_gate" if self.gated else ""
        return f"b{self.batch} s{self.length} h{self.heads} d{self.dim}{gate}"

    def bytes_moved(self, stage: str, dtype: torch.dtype) -> int:
        elements = self.batch * self.length * self.heads * self.dim
        return ARRAYS_MOVED[stage] * elements * dtype.itemsize


class LinearInputs:
    def __init__(self, shape: LinearShape, dtype: torch.dtype, device: torch.device) -> None:
        rows = shape.batch, shape.length, shape.heads
        q, k, v, self.d_out = (
            torch.randn(*rows, shape.dim, dtype=dtype, device=device) for _ in range(4)
        )
        self.shape = shape
        self.slope = lightning_slopes(shape.heads, device)
        self.trained = {"q": q, "k": k, "v": v}
        self.fixed = {} if shape.gated else {"slope": self.slope}
        if shape.gated:
            self.trained["log_gate"] = -2 * self.slope * torch.rand(rows, device=device)

    def pass_of(self, scan: Scan, stage: str) -> Callable[[], Results]:
        """A call that runs the forward alone or the backward alone, and names its results."""
        if stage == "fwd":
            return lambda: {"out": scan(**self.trained, **self.fixed)}
        leaves = {name: x.detach().requires_grad_() for name, x in self.trained.items()}
        out, names = scan(**leaves, **self.fixed), [f"d_{name}" for name in leaves]

        def backward() -> Results:
            found = torch.autograd.grad(out, list(leaves.values()), self.d_out, retain_graph=True)
            return dict(zip(names, found, strict=True))

        return backward

    @functools.cached_property
    def exact(self) -> dict[tuple[int, int], Results]:
        """fp64 results for the first head, the last and a random one, by batch entry and head."""
        batch, heads = self.shape.batch, self.shape.heads
        samples = {(0, 0), (batch - 1, heads - 1)}
        samples.add((random.randrange(batch), random.randrange(heads)))
        return {sample: self._exact_head(*sample) for sample in samples}

    def _exact_head(self, batch: int, head: int) -> Results:
        leaves = {
            name: _one_head(x, batch, head).double().requires_grad_()
            for name, x in self.trained.items()
        }
        fixed = {name: x[head, None].double() for name, x in self.fixed.items()}
        out = linear_peers.chunked(math.gcd(self.shape.length, _REFERENCE_CHUNK))(**leaves, **fixed)
        d_out = _one_head(self.d_out, batch, head).double()
        found = torch.autograd.grad(out, list(leaves.values()), d_out)
        return {"out": out.detach()} | {f"d_{n}": x for n, x in zip(leaves, found, strict=True)}


def _one_head(array: Tensor, batch: int, head: int) -> Tensor:
    return array[batch : batch + 1, :, head : head + 1]


def _error(actual: Tensor, expected: Tensor) -> float:
    return worst_block_error(*(x.reshape(*x.shape[:3], -1) for x in (actual, expected)))


def ours(**arrays: Any) -> Tensor:
    out: Tensor = attnkit.linear_attention(**arrays)[0]
    return out


# Each peer gives the ways to call it, by name.
PEERS: Mapping[str, Callable[[LinearInputs], Mapping[str, Scan]]] = {
    "fla": lambda inputs: {"": linear_peers.fla(inputs.slope)},
    "torch": lambda _: linear_peers.CHUNKED_FORMS,
}


@dataclass(frozen=True)
class LinearCase:
    shape: LinearShape
    peer: str | None = None
    dtype: str | None = None  # whatever the run's dtypes are

    @property
    def name(self) -> str:
        return f"{self.shape} in {self.dtype}" if self.dtype else str(self.shape)

    def measure(self, suite: str, settings: Settings) -> Iterator[Row]:
        for dtype in [self.dtype] if self.dtype else settings.dtypes:
            inputs = LinearInputs(self.shape, DTYPES[dtype], settings.device)
            for stage in (stage for stage in ARRAYS_MOVED if stage in settings.passes):
                moved = self.shape.bytes_moved(stage, DTYPES[dtype])
                measurements = self._measure(inputs, stage, settings)
                yield Row(suite, self.name, dtype, stage, "GB/s", moved, measurements)

    def _measure(
        self, inputs: LinearInputs, stage: str, settings: Settings
    ) -> dict[str, Measurement]:
        names = [OURS, self.peer] if self.peer and self.peer in settings.peers else [OURS]
        measurements: dict[str, Measurement] = {}
        calls: dict[str, Call] = {}
        witness: Results = {}
        # Ours goes last, to be compared on every head with a peer that passed.
        for name in reversed(names):
            try:
                forms = {"": ours} if name == OURS else PEERS[name](inputs)
                passes = {form: inputs.pass_of(scan, stage) for form, scan in forms.items()}
                form = fastest(passes, settings) if len(passes) > 1 else ""
                results = passes[form]()
                synchronize(settings.device)
                measurements[name] = self._check(inputs, results, witness)
                measurements[name].form = form
            except Exception as error:
                measurements[name] = failure(error, settings.device)
            if measurements[name].status == "ok":
                calls[name], witness = passes[form], results
        for name, rounds_ms in interleaved_rounds(calls, settings).items():
            measurements[name].rounds_ms = rounds_ms
        return {name: measurements[name] for name in names}

    def _check(self, inputs: LinearInputs, results: Results, witness: Results) -> Measurement:
        errors = {
            f"{name} against fp64": max(
                _error(_one_head(x, *sample), exact[name]) for sample, exact in inputs.exact.items()
            )
            for name, x in results.items()
        }
        errors |= {f"{n} against {self.peer}": _error(results[n], x) for n, x in witness.items()}
        tolerance = TOLERANCE[inputs.d_out.dtype]
        faults = faults_beyond(tolerance, errors)
        faults += [f"{n} is not finite" for n, x in results.items() if not x.isfinite().all()]
        return Measurement.judged(errors, faults)
