"""What each score modifier costs."""

import math

import torch

from bench.attention import patterns
from bench.attention.cases import Modifier, attention_case
from bench.attention.problem import Shape
from bench.case import Case, Suite, by_device

# Values are strong enough that the check would notice a modifier being ignored.
OPTIONS: dict[str, Modifier] = {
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


def modifier_case(name: str, shape: Shape) -> Case:
    problem = patterns.dense(shape)
    return attention_case(problem, name, peers=[], modifier=OPTIONS[name], baseline="plain")


GPU = [modifier_case(name, Shape(4, 4096, 4096, 16, 16, 128)) for name in OPTIONS]
CPU = [modifier_case(name, Shape(2, 1024, 1024, 4, 4, 64)) for name in OPTIONS]


MODIFIERS = Suite(
    "modifiers",
    "attnkit with one modifier, beside `plain` attnkit on the same shape. The bias is "
    "[1, heads, Sq, Sk] in the inputs' dtype. Gradients are taken for q, k and v only.",
    by_device(GPU, CPU),
)
