"""What a bitwise repeatable backward costs."""

from functools import partial

import torch

import attnkit
from bench.attention_case import AttentionCase, Contest
from bench.case import Suite
from bench.problem import Problem, Shape, causal
from bench.suites.dense import case_name, grid


def deterministic_case(shape: Shape, is_causal: bool) -> AttentionCase:
    def contest(dtype: torch.dtype, device: torch.device) -> Contest:
        default = partial(attnkit.attention, causal=is_causal)
        return Contest(
            Problem(shape, causal if is_causal else None),
            ours=lambda: partial(default, deterministic=True),
            baselines={"default": lambda: default},
            bitwise_repeatable=True,
        )

    return AttentionCase(case_name(shape, is_causal), contest, passes=("bwd",))


SUITE = Suite(
    "deterministic",
    "attnkit's backward with `deterministic=True`, beside its `default` backward.",
    lambda settings: [deterministic_case(*point) for point in grid(settings)],
)
