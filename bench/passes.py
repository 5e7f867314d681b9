"""Turns a differentiable function into a forward or a backward that can be timed alone."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import torch
from torch import Tensor

from bench.timing import Call

# The output is "out", and the gradient of an array is "d_" and its name.
Results = dict[str, Tensor]
# Maps arrays, by keyword, to the output.
Function = Callable[..., Tensor]
# Given an array's name and the array, the part of it that a reference covers.
Sample = Callable[[str, Tensor], Tensor]


@dataclass(frozen=True)
class Pass:
    """One implementation, ready to run."""

    run: Call  # what is timed
    results: Callable[[], Results]  # runs it and names what it gave
    probe: Callable[[], Results] | None = None  # for a reference that needs other results
    error: Callable[[str, Tensor], float] | None = None  # in place of the check's own


@dataclass(frozen=True)
class Inputs:
    trained: dict[str, Tensor]
    d_out: Tensor
    fixed: dict[str, Tensor] = field(default_factory=dict)  # arrays that get no gradient

    def pass_of(self, function: Function, stage: str, probe_d_out: Tensor | None = None) -> Pass:
        if stage == "fwd":
            forward = partial(function, **self.trained, **self.fixed)
            return Pass(forward, lambda: {"out": forward().detach()})
        leaves = {name: x.detach().requires_grad_() for name, x in self.trained.items()}
        out = function(**leaves, **self.fixed)
        backward = partial(torch.autograd.grad, out, list(leaves.values()), retain_graph=True)

        def gradients(d_out: Tensor) -> Results:
            return {f"d_{name}": x for name, x in zip(leaves, backward(d_out), strict=True)}

        probe = None if probe_d_out is None else partial(gradients, probe_d_out)
        return Pass(partial(backward, self.d_out), partial(gradients, self.d_out), probe)

    def exact(self, reference: Function, sample: Sample) -> Results:
        """The output and the gradients of `reference` on a sample, in fp64."""
        trained, fixed = (
            {name: sample(name, x).double() for name, x in arrays.items()}
            for arrays in (self.trained, self.fixed)
        )
        wide = Inputs(trained, sample("out", self.d_out).double(), fixed)
        return wide.pass_of(reference, "fwd").results() | wide.pass_of(reference, "bwd").results()
