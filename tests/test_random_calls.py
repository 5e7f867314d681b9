"""Operation, backend, dtype, shapes, strides, mask and modifiers, drawn together.

A call's number is its seed, so `--random-calls=5000` takes in the usual ones and `-k` repeats one.
"""

import random

import pytest
import torch

import poison
from random_calls import WEIGHTS, any_dim
from targets import DTYPES, INSTRUCTION_SETS, Target

# The fastest set stands for AMX, so that processors without it skip none of those draws.
CPU_BACKENDS = ["cpu" if name == "amx" else name for name in INSTRUCTION_SETS]


def pytest_generate_tests(metafunc):
    metafunc.parametrize("number", range(metafunc.config.getoption("--random-calls")))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_random_call(device, number, monkeypatch):
    random.seed(number)
    torch.manual_seed(number)
    if device == "cpu":
        target = Target(random.choice(CPU_BACKENDS), random.choice(list(DTYPES)), any_dim())
    else:
        target = Target("cuda", random.choice(["bf16", "bf16", "fp16", "fp32"]), any_dim())
        monkeypatch.setenv("ATTNKIT_BACKEND", random.choice(["", "", "sm80"]))
    (check,) = random.choices(list(WEIGHTS), list(WEIGHTS.values()))
    print(check.__name__, target)
    target.select(monkeypatch)
    poison.poison_outputs(monkeypatch)
    check(target)
