"""How long an eager call keeps the host busy."""

from functools import partial
from itertools import product

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

import attnkit
from bench.attention.reference import causal_attention
from bench.case import FORWARD, Case, Suite, Trial, Work
from bench.check import Check, worst_block_error
from bench.contest import Contest
from bench.passes import Function, Pass
from bench.timing import host_ms

# [batch, seq, heads, dim]. A CPU runs the kernel inside the call, so there it is the smallest.
SHAPES = {"cuda": (1, 128, 8, 64), "cpu": (1, 1, 1, 64)}


def _native_pass(arrays: list[Tensor]) -> Pass:
    run = partial(attnkit.attention, *arrays, causal=True)
    return Pass(run, lambda: {"out": run().detach()})


def _sdpa_pass(function: Function, arrays: list[Tensor]) -> Pass:
    run = partial(function, *(x.transpose(1, 2) for x in arrays), is_causal=True)
    return Pass(run, lambda: {"out": run().detach().transpose(1, 2)})


def host_case(drop_in: bool, trains: bool) -> Case:
    def contest(trial: Trial) -> Contest:
        drawn = torch.randn(3, *SHAPES[trial.device.type], dtype=trial.dtype, device=trial.device)
        arrays = [x.clone().requires_grad_(trains) for x in drawn]
        exact = causal_attention(*drawn.double())
        our_sdpa = partial(_sdpa_pass, attnkit.scaled_dot_product_attention)
        return Contest(
            trial,
            Work("us"),
            Check(lambda _, out: worst_block_error(out, exact)),
            pass_of=lambda built, _: built,
            ours=partial(our_sdpa if drop_in else _native_pass, arrays),
            peers={"sdpa": partial(_sdpa_pass, scaled_dot_product_attention, arrays)},
            timer=host_ms,
        )

    function = "scaled_dot_product_attention" if drop_in else "attention"
    return Case(f"{function}, recording gradients" if trains else function, contest, FORWARD)


HOST = Suite(
    "host",
    "The wall-clock time until a small eager causal call returns, with the device idle: b1 s128 h8 "
    "d64 on a GPU, and one token of one head on a CPU. `sdpa` is PyTorch's "
    "scaled_dot_product_attention.",
    lambda _: [host_case(*flags) for flags in product((False, True), repeat=2)],
)
