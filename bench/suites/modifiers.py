"""What each score modifier costs."""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

import attnkit
from bench.attention_case import AttentionCase, Contest
from bench.case import Settings, Suite
from bench.problem import Problem, Shape

Modifier = Callable[[Shape, torch.dtype, torch.device], dict[str, Any]]

# Values are strong enough that the check would notice a modifier being ignored.
MODIFIERS: dict[str, Modifier] = {
    "softcap": lambda shape, dtype, device: {"softcap": 3.0},
    "ALiBi": lambda shape, dtype, device: {
        "alibi_slopes": 2 ** (-8 * torch.arange(1, shape.heads + 1, device=device) / shape.heads)
    },
    "bias": lambda shape, dtype, device: {
        "bias": torch.randn(1, shape.heads, shape.q_len, shape.k_len, dtype=dtype, device=device)
    },
    "dropout": lambda shape, dtype, device: {"dropout_p": 0.1, "seed": 1},
    "sinks": lambda shape, dtype, device: {
        "sinks": math.log(shape.k_len) + torch.rand(shape.heads, device=device)
    },
}


def modifier_case(name: str, shape: Shape) -> AttentionCase:
    def contest(dtype: torch.dtype, device: torch.device) -> Contest:
        modifiers = MODIFIERS[name](shape, dtype, device)
        return Contest(
            Problem(shape, modifiers=modifiers),
            ours=lambda: partial(attnkit.attention, **modifiers),
            baselines={"plain": lambda: attnkit.attention},
        )

    return AttentionCase(f"{name} {shape}", contest)


def _cases(settings: Settings) -> list[AttentionCase]:
    shape = Shape(4, 4096, 4096, 16, 16, 128) if settings.on_gpu else Shape(2, 1024, 1024, 4, 4, 64)
    return [modifier_case(name, shape) for name in MODIFIERS]


SUITE = Suite(
    "modifiers",
    "attnkit with one modifier, beside `plain` attnkit on the same shape. The bias is "
    "[1, heads, Sq, Sk] in the inputs' dtype. Gradients are taken for q, k and v only.",
    _cases,
)
