"""The keyword arguments that layers hand to attnkit: each is honoured, passed by or refused."""

from types import SimpleNamespace

import pytest
import torch

import attnkit
from checking import ExpectedForward
from targets import on
from transformers_cases import (
    CPU,
    FP32_TOLERANCE,
    TARGETS,
    attend,
    random_tokens,
    relative_error,
    small_model,
    transformers,
    with_gradients,
)

LENGTH = 13


@pytest.fixture(autouse=True)
def registered():
    attnkit.transformers.register()


def chosen_by(indices, count):
    return (indices[..., None] == torch.arange(count, device=indices.device)).any(-2)


@on(TARGETS)
@pytest.mark.parametrize("groups", [None, 2, 3, 4, 6])
@pytest.mark.parametrize("mask", ["none", "boolean", "additive"])
def test_indices_choose_among_the_keys_that_the_mask_shows(mask, groups, target):
    q, k, v = target.qkv(LENGTH, heads=12, kv_heads=4)
    indices = torch.randint(-1, LENGTH + 1, (2, groups or 1, LENGTH, 5), device=target.device)
    indices[..., 0] = 0
    shown = target.booleans(1.0 if mask == "none" else 0.7, 2, 1, LENGTH, LENGTH)
    shown[..., 0] = True
    given = {"none": None, "boolean": shown, "additive": shown.to(target.dtype).log()}[mask]
    out = attend(q, k, v, given, indices=indices if groups else indices[:, 0])
    sees = shown & chosen_by(indices, LENGTH).repeat_interleave(12 // (groups or 1), dim=1)
    ExpectedForward(q, k, v, sees=lambda _: sees).check({"out": out})


def test_block_indices_choose_blocks_of_the_indexers_size():
    q, k, v = CPU.qkv(LENGTH)
    blocks, shown = torch.randint(-1, 5, (2, 1, LENGTH, 2)), CPU.booleans(0.8, 2, 1, 1, LENGTH)
    layer = SimpleNamespace(indexer=SimpleNamespace(block_size=3))
    sees = shown & chosen_by(blocks, 5)[..., torch.arange(LENGTH) // 3]
    out = attend(q, k, v, shown, layer, block_indices=blocks)
    ExpectedForward(q, k, v, sees=lambda _: sees).check({"out": out})


@on(TARGETS[:2])
def test_each_query_may_have_its_own_sink(target):
    q, k, v = target.qkv(LENGTH, heads=2, kv_heads=2)
    inputs = torch.nn.ParameterList([q, k, v, target.randn(2, 2, LENGTH, 1)])
    q, k, v, sinks = inputs
    scores = torch.einsum("bihd,bjhd->bhij", q, k) * target.dim**-0.5
    weights = torch.cat([scores, sinks], -1).softmax(-1)[..., :-1]
    expected = with_gradients(inputs, torch.einsum("bhij,bjhd->bihd", weights, v))
    for name, actual in with_gradients(inputs, attend(q, k, v, sinks=sinks)).items():
        assert relative_error(actual, expected[name]) < FP32_TOLERANCE


def test_dropout_does_not_act_in_a_layer_that_is_evaluated():
    q, k, v = CPU.qkv(LENGTH)
    out = attend(q, k, v, module=torch.nn.Module().eval(), dropout=0.5)
    ExpectedForward(q, k, v).check({"out": out})


@pytest.mark.parametrize(
    ("name", "value", "error"),
    [
        ("output_attentions", True, NotImplementedError),
        ("head_mask", torch.ones(2), NotImplementedError),
        ("some_new_option", 0, NotImplementedError),
        ("cu_seq_lens_k", torch.tensor([0, 8]), ValueError),
        ("cu_seq_lens_q", torch.tensor([[0, 8]]), ValueError),
        ("cu_seq_lens_q", [0, 8], TypeError),
        ("indices", torch.zeros(2, 4, 1), TypeError),
        ("indices", torch.zeros(2, 5, 1, dtype=torch.long), ValueError),
        ("block_indices", torch.zeros(2, 4, 1, dtype=torch.long), NotImplementedError),
        ("sinks", torch.zeros(7), ValueError),
    ],
)
def test_what_is_not_handled_is_refused(name, value, error):
    with pytest.raises(error, match=name):
        attend(*CPU.qkv(4), **{name: value})


@pytest.mark.parametrize("name", ["special_tokens_mask", "offset_mapping", "image_sizes"])
def test_inputs_for_others_pass_by(name):
    assert transformers.LlavaModel  # It declares `image_sizes`, and hands them down.
    model, tokens = small_model("llama"), random_tokens(2, LENGTH)
    assert model(tokens, **{name: torch.ones_like(tokens)}).logits.equal(model(tokens).logits)


def test_an_input_that_eager_attention_reads_is_refused(monkeypatch):
    def eager_attention_forward(module, query, key, value, attention_mask, **kwargs):
        return kwargs["pixel_values"]

    model = small_model("llama")
    assert transformers.LlavaModel
    file = transformers.models.llama.modeling_llama
    monkeypatch.setattr(file, "eager_attention_forward", eager_attention_forward)
    with pytest.raises(NotImplementedError, match="pixel_values"):
        model(random_tokens(2, LENGTH), pixel_values=torch.ones(1))


def test_an_extra_can_be_declared_harmless():
    model, tokens = small_model("llama"), random_tokens(2, LENGTH)
    with pytest.raises(NotImplementedError, match="sample_weights"):
        model(tokens, sample_weights=tokens)
    attnkit.transformers.register(ignore=["sample_weights"])
    assert model(tokens, sample_weights=tokens, head_mask=None).logits.equal(model(tokens).logits)
    with pytest.raises(TypeError, match="ignore"):
        attnkit.transformers.register(ignore="sample_weights")


@pytest.mark.parametrize("name", ["indices", "block_indices", "sinks", "s_aux", "head_mask"])
def test_a_name_that_changes_the_result_cannot_be_ignored(name):
    with pytest.raises(ValueError, match=f"ignore: {name} changes the result"):
        attnkit.transformers.register(ignore=[name])
