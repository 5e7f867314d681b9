"""The demo, run small on the CPU with the real GPT-2."""

import importlib
from pathlib import Path

import pytest
import torch

import attnkit

pytest.importorskip("transformers")


@pytest.fixture(scope="module")
def demo():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1] / "examples")
        yield importlib.import_module("demo")


@pytest.fixture(scope="module")
def gpt2(demo):
    pretrained = importlib.import_module("pretrained")
    try:
        return pretrained.load(pretrained.DEFAULT_MODEL, torch.device("cpu"), torch.float32)
    except OSError as error:
        pytest.skip(f"{pretrained.DEFAULT_MODEL} cannot be downloaded: {error}")


@pytest.fixture
def small_llama(demo):
    """Random weights, with grouped-query attention and rotary positions, which GPT-2 lacks."""
    from transformers import LlamaConfig, LlamaForCausalLM

    torch.manual_seed(0)
    sizes = {"vocab_size": 50, "hidden_size": 96, "intermediate_size": 64, "num_hidden_layers": 2}
    config = LlamaConfig(**sizes, num_attention_heads=6, num_key_value_heads=2)
    attnkit.transformers.register()
    return LlamaForCausalLM(config).eval()


def test_gpt2_with_attnkit_matches_the_stock_model(demo, gpt2, monkeypatch, capsys):
    lengths = set()
    attention = attnkit.attention

    def watched(q, k, v, **options):
        lengths.add((q.shape[1], k.shape[1]))
        return attention(q, k, v, **options)

    monkeypatch.setattr(attnkit, "attention", watched)
    outcome = demo.run(*gpt2, prompt_tokens=70, new_tokens=3)

    assert lengths == {(70, 70), (1, 71), (1, 72)}
    assert outcome.continuation.strip()
    assert outcome.continuation == outcome.stock_continuation
    assert outcome.stock_loss < 5, "a pretrained model predicts English"
    assert outcome.ours.loss == pytest.approx(outcome.stock_loss, rel=1e-5)
    assert outcome.ours.logits < 1e-5
    assert 0 < outcome.ours.gradients < 1e-3

    demo.show(outcome)
    printed = capsys.readouterr().out
    assert repr(outcome.continuation) in printed
    assert f"{outcome.attention_ms['forward and backward']['sdpa']:.3f}" in printed


def test_grouped_query_model_matches_the_stock_model(demo, small_llama):
    tokens = torch.randint(50, (1, 37))
    stock = demo.training_step(small_llama, "eager", tokens)
    ours = demo.training_step(small_llama, attnkit.transformers.NAME, tokens)
    difference = demo.difference(ours, stock)
    assert difference.logits < 1e-5
    assert difference.gradients < 1e-4
