"""A layer's choice of keys reaches attnkit as a selection, and not as a dense mask."""

import pytest
import torch

import attnkit
from compiling import compiled, fresh_compiler  # noqa: F401
from targets import Target, on
from transformers_cases import (
    FP32_TOLERANCE,
    check_against_eager,
    forced_generation,
    padding_mask,
    random_tokens,
    relative_error,
    transformers,
    with_gradients,
)
from transformers_hybrids import each
from transformers_tiny import tiny_config, tiny_eager_model, with_attnkit

MAIN = ["deepseek_v32", "qwen4_text", "minimax_m3_vl_text", "deepseek_v4"]
OTHERS = ["glm_moe_dsa", "glm5_next_text", "hy_v4", "axk2", "dots3_note_text", "qwen4_moe_text"]
OTHERS += ["mistral_large4_text", "hy_v4_vl_text", "qwen4_exp_text"]
OTHERS += ["kolibri1_1"]  # Its attention gets only the mask that it makes from its indices.
# In 16 bits, rounding would change what the indexers choose.
TARGETS = [Target("cpu", "fp32", 16), Target("cuda", "fp32", 16)]
LENGTH = 21


@pytest.fixture(autouse=True)
def without_fp4(monkeypatch):
    """Kolibri rounds its keys to 4 bits, which can turn the last bit of fp32 into a large step."""
    if hasattr(transformers.models, "kolibri1_1"):
        file = transformers.models.kolibri1_1.modeling_kolibri1_1
        monkeypatch.setattr(file, "nvfp4_fake_quantize", lambda x: x)


def model_of(model_type, device="cpu", **changes):
    if not hasattr(transformers.masking_utils, "build_attention_mask_from_topk"):
        pytest.skip("this version of transformers has no shared maker of sparse masks")
    attnkit.transformers.register()
    config = tiny_config(model_type, {"widths", "depths"}, **changes)
    model = with_attnkit(tiny_eager_model(model_type, config), model_type, config)
    return model.to(device)


def check_training(model, side):
    tokens, real = random_tokens(3, LENGTH, model.device), padding_mask(side, LENGTH, model.device)

    def run(model):
        return with_gradients(model, model(tokens, attention_mask=real)[0][real.bool()])

    calls = check_against_eager(model, run)
    assert any("selected(" in repr(call.mask) for call in calls)
    for call in calls:
        assert call.options["bias"] is None
        assert f"{LENGTH}, {call.k.shape[1]}]" not in repr(call.mask)


@on(TARGETS)
@each(MAIN)
@pytest.mark.parametrize("side", ["none", "left", "holes"])
def test_outputs_and_gradients(target, model_type, side):
    check_training(model_of(model_type, target.device), side)


@each(OTHERS)
def test_more_types(model_type):
    check_training(model_of(model_type), "left")


@on(TARGETS)
@pytest.mark.parametrize(
    ("model_type", "sizes"),
    [
        ("deepseek_v4", {"head_dim": 512, "index_head_dim": 64}),
        ("gemma4_text", {"global_head_dim": 512}),
    ],
)
def test_heads_of_512(target, model_type, sizes):
    model = model_of(model_type, target.device, **sizes)
    arguments = {"input_ids": random_tokens(3, LENGTH, model.device)}
    arguments["attention_mask"] = padding_mask("left", LENGTH, model.device)
    continuation = random_tokens(3, 4, model.device)
    calls = check_against_eager(model, lambda x: forced_generation(x, continuation, **arguments))
    assert any(call.q.shape[-1] == 512 for call in calls)
    assert all(call.options["bias"] is None for call in calls)


@each(["deepseek_v32", "minimax_m3_vl_text", "deepseek_v4"])
def test_compiled_code_meets_other_padding(model_type):
    model, tokens = model_of(model_type), random_tokens(3, LENGTH)
    model.set_experts_implementation("batched_mm")
    run = compiled(lambda real: model(tokens, attention_mask=real, use_cache=False).logits)
    run(padding_mask("left", LENGTH))
    real = padding_mask("holes", LENGTH)
    with torch.compiler.set_stance("fail_on_recompile"):
        actual = with_gradients(model, run(real)[real.bool()])
    model.set_attn_implementation("eager")
    logits = model(tokens, attention_mask=real).logits
    for name, expected in with_gradients(model, logits[real.bool()]).items():
        assert relative_error(actual[name], expected) < FP32_TOLERANCE, name


@each(["minimax_m3_vl_text", "deepseek_v4"])
def test_gradient_checkpointing(model_type):
    model = model_of(model_type, attention_dropout=0.0).train()
    model.gradient_checkpointing_enable()
    check_training(model, "left")


def test_a_model_that_computes_with_the_mask_gets_that_of_eager():
    config, queries = model_of("deepseek_v32").config, torch.zeros(2, 4, 6, 8)
    indices = torch.randint(-1, 10, (2, 2, 6, 3))
    make = transformers.masking_utils.build_attention_mask_from_topk
    lazy = make(config, indices, queries, 9)
    config._attn_implementation = "eager"
    dense = make(config, indices, queries, 9)
    assert type(dense) is torch.Tensor
    assert torch.equal(lazy[:, :, -2:].double() + 0, dense[:, :, -2:].double())
    assert torch.equal(lazy + 0, dense)
