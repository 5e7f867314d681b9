"""The DeepSeek-V3 layer in examples/."""

import importlib
from pathlib import Path

import pytest

from targets import Target, on

TARGETS = [Target("cpu", "fp32", 128), Target("cuda", "bf16", 128)]
PROMPT = 60


@pytest.fixture
def example(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[1] / "examples")
    return importlib.import_module("deepseek_layer")


def assert_close_in_each_phase(example, target, expected_from):
    config = example.Config(hidden=256, heads=6, q_rank=96)
    layer = example.random_layer(config, target.dtype, target.device)
    hidden = target.randn(2, PROMPT + 8, config.hidden)
    actual = example.prefill_then_decode(layer, hidden, PROMPT)
    expected = expected_from(layer, hidden)
    for tokens in (slice(PROMPT), slice(PROMPT, None)):
        error = example.relative_error(actual[:, tokens], expected[:, tokens])
        assert error <= example.TOLERANCE[target.dtype]


@on(TARGETS)
def test_decoding_continues_the_prefill(example, target):
    assert_close_in_each_phase(example, target, lambda layer, hidden: layer(hidden).detach())


@on(TARGETS)
def test_it_equals_transformers(example, target):
    pytest.importorskip("transformers")
    assert_close_in_each_phase(example, target, example.with_transformers)


def test_the_command_line(example, capsys):
    assert example.main(["--heads", "2", "--prompt", "9", "--steps", "2"]) == 0
    assert "decode: the largest difference" in capsys.readouterr().out
    with pytest.raises(SystemExit):
        example.main(["--steps", "0"])
