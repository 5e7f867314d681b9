"""Pretrained GPT-2, BERT and T5 on real text, against eager attention."""

import pytest
import torch

import attnkit
from targets import Target, on
from transformers_cases import check_against_eager, forced_generation, transformers, with_gradients

# Trained weights have outliers that make 16-bit errors too erratic to compare.
TARGETS = [Target("cpu", "fp32", 64), Target("cuda", "fp32", 64)]
TEXTS = ["Alice was beginning to get very tired of sitting by her sister.", "So she considered."]


def load(kind, name, device, **tokenizer_options):
    attnkit.transformers.register()
    try:
        model = kind.from_pretrained(name, attn_implementation="attnkit", dtype=torch.float32)
        tokenizer = transformers.AutoTokenizer.from_pretrained(name, **tokenizer_options)
    except OSError as error:
        pytest.skip(f"{name} cannot be downloaded: {error}")
    # The vectors of every layer show attention's gradients, at a fraction of the matrices' cost.
    for parameter_name, parameter in model.named_parameters():
        parameter.requires_grad_(parameter.ndim == 1 or "relative_attention" in parameter_name)
    tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    return model.to(device).eval(), tokenizer(TEXTS, padding=True, return_tensors="pt").to(device)


def generation_with_each_cache(model, batch, continuation):
    return {
        cache: forced_generation(model, continuation, **batch, cache_implementation=cache)["logits"]
        for cache in ("dynamic", "static")
    }


@on(TARGETS)
def test_gpt2(target):
    kind = transformers.AutoModelForCausalLM
    model, batch = load(kind, "openai-community/gpt2", target.device, padding_side="left")

    def run(model):
        trained = with_gradients(model, model(**batch).logits[batch.attention_mask.bool()])
        return trained | generation_with_each_cache(model, batch, batch.input_ids[:, -2:])

    assert len(check_against_eager(model, run)) == 12 * (1 + 2 * 2)


@on(TARGETS)
def test_bert(target):
    kind = transformers.AutoModelForMaskedLM
    model, batch = load(kind, "google-bert/bert-base-uncased", target.device)
    calls = check_against_eager(model, lambda model: with_gradients(model, model(**batch).logits))
    assert len(calls) == 12
    assert all(repr(call.mask).startswith("ranges") for call in calls)


@on(TARGETS)
def test_t5(target):
    from transformers.models.t5 import modeling_t5

    if not hasattr(modeling_t5, "ALL_ATTENTION_FUNCTIONS"):
        pytest.skip("T5 computes attention by itself in this version of transformers")
    model, batch = load(transformers.AutoModelForSeq2SeqLM, "google-t5/t5-small", target.device)
    answer = batch.input_ids[:, :3]

    def run(model):
        trained = with_gradients(model, model(**batch, labels=answer.contiguous()).logits)
        return trained | generation_with_each_cache(model, batch, answer)

    calls = check_against_eager(model, run)
    source = batch.input_ids.shape[1]
    encoder, decoder = [(source, source)] * 6, [(3, 3), (3, source)] * 6
    assert [(call.q.shape[1], call.k.shape[1]) for call in calls[:18]] == encoder + decoder
    assert len(calls) == 18 + 2 * (6 + 3 * 12)
    assert all(call.options["bias"] is not None for call in calls)
