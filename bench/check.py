"""Whether a pass gives the right results."""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

import torch
from torch import Tensor

from bench.passes import Function, Inputs, Pass, Results, Sample
from bench.results import Measurement

# Several times the rounding error of a correct kernel, and far below that of one wrong row.
TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-4}

_ROWS_PER_BLOCK = 64

# A peer that passed its own check, and its results.
Witness = tuple[str, Results]
# The relative error of a result, given its name, its value and the expected value.
Distance = Callable[[str, Tensor, Tensor], float]


def worst_block_error(actual: Tensor, expected: Tensor) -> float:
    """The largest relative error over blocks of rows of one head, of [batch, seq, heads, dim].

    A norm over the whole tensor would hide one wrong tile among thousands.
    """

    def block_norms(x: Tensor) -> Tensor:
        squares = x.square().sum(-1).transpose(1, 2)
        padded = torch.nn.functional.pad(squares, (0, -squares.shape[-1] % _ROWS_PER_BLOCK))
        return torch.unflatten(padded, -1, (-1, _ROWS_PER_BLOCK)).sum(-1).sqrt()

    expected = expected.float()
    sizes = block_norms(expected)
    errors = block_norms(actual.float() - expected) / sizes.clamp_min(1e-2 * sizes.mean())
    return float(errors.nan_to_num(nan=torch.finfo(errors.dtype).max).max())


def by_head(name: str, actual: Tensor, expected: Tensor) -> float:
    """The `Distance` of [batch, seq, heads, dim] arrays, and of gates, which have no dim."""
    return worst_block_error(*(x.reshape(*x.shape[:3], -1) for x in (actual, expected)))


@dataclass(frozen=True)
class Check:
    error: Callable[[str, Tensor], float]  # of a result, given its name and its value
    reference: str = "fp64"
    # For a reference that covers only a sample: attnkit must also match a peer on every head.
    from_peer: Distance | None = None
    fp32_results: Collection[str] = ()  # held to fp32's tolerance, whatever the inputs' dtype
    bitwise_repeatable: bool = False

    def judge(
        self, candidate: Pass, results: Results, dtype: torch.dtype, witness: Witness | None
    ) -> Measurement:
        probed = candidate.probe() if candidate.probe else results
        error_of = candidate.error or self.error
        found = [(name, self.reference, error_of(name, x)) for name, x in probed.items()]
        if self.from_peer and witness:
            peer, theirs = witness
            found += [(n, peer, self.from_peer(n, x, theirs[n])) for n, x in results.items()]

        errors, faults = {}, []
        for name, source, error in found:
            errors[f"{name} against {source}"] = error
            if error > TOLERANCE[torch.float32 if name in self.fp32_results else dtype]:
                faults.append(f"{name} against {source} is off by {error:.2g}")
        faults += [f"{name} is not finite" for name, x in results.items() if not x.isfinite().all()]
        if self.bitwise_repeatable:
            again = candidate.results()
            faults += [
                f"{n} differs between calls" for n, x in results.items() if not x.equal(again[n])
            ]
        return Measurement("mismatch" if faults else "ok", "; ".join(faults), errors)


def sampled_check(
    inputs: Inputs, reference: Function, samples: Collection[Sample], distance: Distance = by_head
) -> Check:
    """Against `reference` in fp64 on each sample, and against a peer everywhere."""
    exact = functools.cache(lambda sample: inputs.exact(reference, sample))

    def error(name: str, actual: Tensor) -> float:
        array = name.removeprefix("d_")
        return max(distance(name, sample(array, actual), exact(sample)[name]) for sample in samples)

    return Check(error, from_peer=distance)
