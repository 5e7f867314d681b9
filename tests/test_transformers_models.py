"""A share of transformers' model types, and the ones that treat their masks in unusual ways."""

import random
from functools import partial
from unittest import mock

import pytest
import torch

import attnkit
from compiling import compiled, fresh_compiler  # noqa: F401
from conftest import RUN_SEED
from transformers_cases import (
    FP32_TOLERANCE,
    check_against_eager,
    padding_mask,
    random_tokens,
    relative_error,
    small_model,
    transformers,
)
from transformers_report import documented
from transformers_sweep import FAILURES, judge
from transformers_tiny import SHRINKINGS, model_types, tiny_config, tiny_eager_model, with_attnkit

VERSION, KINDS = documented()
SHARE = 30
LENGTH = 14
DOCUMENTS = [6, 1, 12, 9]
GENERATION = {"greedy", "beam", "static"}

# Each with the checks that it must pass.
UNUSUAL = {
    "gemma4_text": GENERATION,  # It cuts the mask's queries.
    "deepseek_v4": {"padded", "offsets_mixed", "greedy"},  # It joins two masks.
    "t5gemma2": GENERATION,  # These compute with the mask.
    "doge": {"packed", "collated"},
    "bigbird_pegasus": {"padded"},
    "deepseek_v32": GENERATION,  # These three pass `indices`.
    "glm_moe_dsa": GENERATION,
    "qwen4_text": {"padded", "greedy"},
    "minimax_m3_vl_text": GENERATION,  # `block_indices`
    "inkling2_text": {"gradients", "greedy"},  # `sinks`
    "olmo3": {"collated"},  # Its layers never get the positions.
    "bert": {"collated"},  # Only its layers get them.
    "llava": {"rows_as_offsets"},  # It hands the text's offsets to its vision tower.
    "bridgetower": {"unpadded"},  # Its bidirectional layers say that they are causal.
    "diffusion_gemma": {"unpadded"},  # Its decoder names a window that it does not use.
    "recurrent_gemma": {"padded", "gradients"},  # It reads its own outputs at padding.
    "informer": {"unpadded"},  # It checks the size of a mask that hides nothing.
    "kosmos-2": {"greedy"},  # It hands the settings of `generate` down.
    "decision_transformer": {"unpadded"},  # All its positions are 0, which is not packing.
    "t5gemma2_encoder": {"collated"},  # Some of its masks are overlays.
    "aya_vision": {"padded"},  # It hands the images' sizes down.
}


def needs(model_type):
    if model_type not in model_types():
        pytest.skip(f"this version of transformers has no {model_type}")


def drawn():
    """Another share in each run, which its seed repeats."""
    known = sorted(name for name, kind in KINDS.items() if kind in ("equal", "refused"))
    return random.Random(RUN_SEED).sample(known, SHARE)


@pytest.mark.parametrize("draw", range(SHARE))
def test_a_share_of_the_model_types(draw):
    name = drawn()[draw]
    needs(name)
    verdict = judge(name)
    assert verdict.kind not in FAILURES, (name, verdict)
    assert transformers.__version__ != VERSION or verdict.kind == KINDS[name], (name, verdict)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("name", UNUSUAL)
def test_unusual_models_equal_eager(name, device):
    needs(name)
    verdict = judge(name, device)
    assert verdict.kind not in FAILURES, verdict
    assert transformers.__version__ != VERSION or UNUSUAL[name] <= set(verdict.passed), verdict


def test_the_sweep_notices_a_dropped_mask():
    def unmasked(attention, q, k, v, mask=None, **options):
        return attention(q, k, v, **options)

    with mock.patch.object(attnkit, "attention", partial(unmasked, attnkit.attention)):
        assert judge("bert").kind == "wrong"


@pytest.mark.parametrize("name", ["bloom", "mpt", "dab-detr", "table-transformer", "gpt_neo"])
def test_a_model_that_would_bypass_attnkit_is_refused(name):
    verdict = judge(name)
    assert verdict.kind == "refused"
    assert f"{name} computes attention by itself" in verdict.detail


def test_a_refusal_does_not_depend_on_the_input():
    attnkit.transformers.register()
    config = transformers.MptConfig(vocab_size=64, d_model=16, n_layers=1, n_heads=2)
    model = transformers.AutoModel.from_config(config, attn_implementation="attnkit")
    with pytest.raises(NotImplementedError, match="mpt computes attention by itself"):
        model(random_tokens(1, 2))


@pytest.fixture
def gemma4():
    """With attnkit and with eager. Its last layers share their keys, and drop early queries."""
    needs("gemma4_text")
    attnkit.transformers.register()
    config = tiny_config("gemma4_text", SHRINKINGS[0])
    eager = tiny_eager_model("gemma4_text", config)
    return with_attnkit(eager, "gemma4_text", config), eager


@pytest.mark.parametrize("kept", [1, 3])
@torch.no_grad()
def test_queries_that_are_dropped_in_a_compiled_graph(gemma4, kept):
    ours, eager = gemma4
    real = padding_mask("holes", LENGTH).flip(1)
    real[:, -kept:] = 1
    inputs = {"input_ids": random_tokens(3, LENGTH), "attention_mask": real, "logits_to_keep": kept}
    assert relative_error(compiled(ours)(**inputs).logits, eager(**inputs).logits) < FP32_TOLERANCE


@pytest.mark.parametrize("given", ["positions", "offsets"])
@torch.no_grad()
def test_queries_that_are_dropped_from_a_packed_row(gemma4, given):
    ours, eager = gemma4
    documents = random_tokens(1, sum(DOCUMENTS))[0].split(DOCUMENTS)
    collate = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=given == "offsets")
    batch = collate([{"input_ids": document} for document in documents])
    del batch["labels"]
    alone = torch.cat([eager(document[None]).logits for document in documents], dim=1)
    logits = ours(**batch, logits_to_keep=11).logits
    assert relative_error(logits, alone[:, -11:]) < FP32_TOLERANCE


@pytest.mark.parametrize("with_ones", [False, True])
@pytest.mark.parametrize("family", ["llama", "mistral"])
def test_a_collated_batch_has_the_loss_of_its_documents(family, with_ones):
    documents = random_tokens(1, sum(DOCUMENTS))[0].split(DOCUMENTS)
    batch = transformers.DataCollatorWithFlattening()([{"input_ids": x} for x in documents])
    if with_ones:
        batch["attention_mask"] = torch.ones_like(batch["input_ids"])

    def alone(model):
        losses = [
            model(x[None], labels=x[None]).loss * (len(x) - 1) for x in documents if x[1:].numel()
        ]
        return {"loss": sum(losses).detach() / (sum(DOCUMENTS) - len(DOCUMENTS))}

    check_against_eager(small_model(family), lambda x: {"loss": x(**batch).loss.detach()}, alone)


@pytest.mark.parametrize("name", ["attention_mask", "cu_seq_lens_q", "position_ids"])
@torch.no_grad()
def test_a_buffer_that_is_refilled_is_read_again(name):
    def given(size):
        ids = torch.arange(LENGTH) // size
        return {
            "attention_mask": (ids[:, None] == ids).tril().float().log()[None, None],
            "cu_seq_lens_q": torch.tensor([0, size, LENGTH]),
            "position_ids": torch.arange(LENGTH)[None] % size,
        }[name]

    model, tokens, buffer = small_model("llama"), random_tokens(1, LENGTH), given(7)
    model(tokens, **{name: buffer})
    buffer.numpy()[...] = given(9).numpy()  # PyTorch does not count this write.
    logits = model(tokens, **{name: buffer}).logits
    assert relative_error(logits[:, 9:], model(tokens[:, 9:]).logits) < FP32_TOLERANCE
