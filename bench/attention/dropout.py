"""Reads out which probabilities an implementation drops, so that fp64 can drop the same."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from bench.attention.problem import Problem
from bench.passes import Function, Inputs


@contextmanager
def same_draws(device: torch.device) -> Iterator[None]:
    """PyTorch's generators start from one seed, and afterwards go on from where they were."""
    with torch.random.fork_rng([device] if device.type == "cuda" else []):
        torch.manual_seed(1)
        yield


def dropout_factors(
    function: Function, problem: Problem, inputs: Inputs, entries: slice, head: int
) -> Tensor:
    """[entries, queries, keys] under `same_draws`, through equal scores and one-hot values."""
    shape, rate, device = problem.shape, problem.modifiers["dropout_p"], inputs.d_out.device
    zeros = {name: torch.zeros_like(x) for name, x in (inputs.trained | inputs.fixed).items()}
    keys = torch.arange(shape.k_len, device=device)
    columns = []
    for probed in keys.split(shape.value_dim):
        zeros["v"].zero_()[:, probed, :, keys[: len(probed)]] = 1
        with same_draws(device):
            columns.append(function(**zeros)[entries, :, head, : len(probed)] > 0)
    kept = counted = torch.cat(columns, dim=-1).double()
    if problem.visible is not None:
        counted = kept[:, problem.visible(torch.arange(shape.q_len, device=device)[:, None], keys)]
    share = float(counted.mean())
    if abs(share - (1 - rate)) > 5 * (rate / counted.numel()) ** 0.5 + 1 / 256:
        raise ValueError(f"dropout_p={rate} kept a share of {share:.3f}")
    return kept.div(1 - rate)
