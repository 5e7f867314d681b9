"""Small random Hugging Face models with attnkit as their attention, against eager attention."""

from itertools import accumulate

import pytest
import torch

from targets import on
from transformers_cases import (
    CPU,
    FAMILIES,
    TARGETS,
    check_against_eager,
    forced_generation,
    padding_mask,
    random_tokens,
    relative_error,
    small_model,
    transformers,
    watch_attention,
    with_gradients,
)

LENGTH = 14
DOCUMENTS = [6, 1, 12, 9]


@on(TARGETS)
@pytest.mark.parametrize("side", ["none", "left", "right", "holes"])
@pytest.mark.parametrize("family", FAMILIES)
def test_training(family, side, target):
    tokens, real = (
        random_tokens(3, LENGTH, target.device),
        padding_mask(side, LENGTH, target.device),
    )

    def run(model):
        return with_gradients(model, model(tokens, attention_mask=real).logits[real.bool()])

    calls = check_against_eager(small_model(family, target), run)
    assert len(calls) == 2
    # Holes add one row of booleans, and nothing else may add any.
    for call in calls:
        assert repr(call.mask).count("blocks(") == (side == "holes")
        assert side != "holes" or f"blocks(<[3, 1, 1, {LENGTH}]>" in repr(call.mask)


@on(TARGETS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("side", ["none", "left", "right"])
@pytest.mark.parametrize("family", FAMILIES)
def test_generation(family, side, cache, target):
    # The text outgrows the window while it is generated.
    tokens, continuation = random_tokens(3, 4, target.device), random_tokens(3, 4, target.device)
    real = padding_mask(side, 4, target.device)

    def run(model):
        options = {"attention_mask": real, "cache_implementation": cache}
        return forced_generation(model, continuation, input_ids=tokens, **options)

    try:
        calls = check_against_eager(small_model(family, target), run)
    except TypeError as error:
        if not str(error).startswith("create_chunked_causal_mask() got an unexpected keyword"):
            raise
        pytest.skip("this version of transformers cannot run the stock model on a static cache")
    assert [call.q.shape[1] for call in calls] == [4] * 2 + [1] * 6
    # Either of these would keep a step from the GPU's split-key kernel.
    assert all(call.options["bias"] is None and call.q.ndim == 4 for call in calls)


@on(TARGETS)
@pytest.mark.parametrize("cache", ["dynamic", "static"])
@pytest.mark.parametrize("family", ["gemma2", "llama4_text"])
def test_a_long_prompt_in_chunks(family, cache, target):
    length = 300 if target.on_gpu else 20  # The GPU splits the keys from 256 on.
    tokens, real = random_tokens(3, length, target.device), padding_mask("left", length)
    real = real.to(target.device)

    @torch.no_grad()
    def run(model):
        past = transformers.DynamicCache(config=model.config)
        if cache == "static":
            past = transformers.StaticCache(config=model.config, max_cache_len=length + 7)
        ends = [3, length - 8, length - 1, length]
        logits = [
            model(tokens[:, start:end], real[:, :end], None, past).logits
            for start, end in zip([0, *ends], ends, strict=False)
        ]
        return {"logits": torch.cat(logits, dim=1)[real.bool()]}

    check_against_eager(small_model(family, target), run)


def each_document_alone(tokens):
    def run(model):
        logits = [model(part[None]).logits[0] for part in tokens.flatten().split(DOCUMENTS)]
        return with_gradients(model, torch.cat(logits))

    return run


@on(TARGETS)
@pytest.mark.parametrize(
    ("family", "use_cache", "with_offsets"),
    [
        ("llama", False, False),
        ("gemma2", False, False),
        ("llama", True, False),
        ("gemma2", True, False),
        ("llama4_text", True, False),
        ("llama", False, True),
        ("gpt_oss", True, True),
        ("deepseek_v3", True, True),
    ],
)
def test_packed_sequences_equal_separate_ones(family, use_cache, with_offsets, target):
    tokens = random_tokens(1, sum(DOCUMENTS), target.device)
    positions = torch.cat([torch.arange(length) for length in DOCUMENTS])[None]
    arguments = {"position_ids": positions.to(target.device), "use_cache": use_cache}
    if with_offsets:
        offsets = target.offsets(DOCUMENTS)
        arguments |= {"cu_seq_lens_q": offsets, "cu_seq_lens_k": offsets.clone()}
        arguments |= {"max_length_q": max(DOCUMENTS), "max_length_k": max(DOCUMENTS)}

    def run(model):
        return with_gradients(model, model(tokens, **arguments).logits[0])

    calls = check_against_eager(small_model(family, target), run, each_document_alone(tokens))
    assert all("blocks" not in repr(call.mask) for call in calls)


def test_offsets_count_through_a_padded_batch():
    lengths, real = [6, 8, 3, 9, 2], torch.ones(2, LENGTH, dtype=torch.bool)
    real[1, -2:] = False
    tokens = random_tokens(2, LENGTH)
    offsets = torch.tensor([0, *accumulate(lengths)])

    def packed(model):
        logits = model(tokens, attention_mask=real, cu_seq_lens_q=offsets).logits
        return {"logits": logits[real].detach()}

    def alone(model):
        parts = tokens.flatten().split(lengths)[:-1]
        return {"logits": torch.cat([model(part[None]).logits[0].detach() for part in parts])}

    check_against_eager(small_model("llama"), packed, alone)


def test_three_dimensional_positions_are_not_packing():
    from transformers.models.qwen2_vl import Qwen2VLTextConfig, Qwen2VLTextModel

    sizes = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1, "vocab_size": 64}
    config = Qwen2VLTextConfig(
        **sizes,
        num_attention_heads=2,
        num_key_value_heads=1,
        initializer_range=0.15,
        rope_parameters={"rope_type": "default", "rope_theta": 1e4, "mrope_section": [2, 3, 3]},
    )
    tokens, positions = random_tokens(1, LENGTH), torch.randint(4, (3, 1, LENGTH))

    def run(model):
        output = model(tokens, position_ids=positions, use_cache=False)
        return with_gradients(model, output.last_hidden_state)

    (call,) = check_against_eager(Qwen2VLTextModel(config).eval(), run)
    assert call.options["causal"]
    assert call.mask is None


@on(TARGETS)
@pytest.mark.parametrize("kind", ["boolean", "lowest", "infinite"])
def test_a_users_own_mask(kind, target):
    tokens = random_tokens(2, LENGTH, target.device)
    diagonal = torch.eye(LENGTH, dtype=torch.bool, device=target.device)
    visible = target.booleans(0.5, 2, 1, LENGTH, LENGTH) | diagonal
    shifts = target.randn(*visible.shape) * (kind != "boolean")
    hidden = -torch.inf if kind == "infinite" else torch.finfo(target.dtype).min
    additive = shifts.masked_fill(~visible, hidden)

    def with_mask(mask):
        return lambda model: with_gradients(model, model(tokens, attention_mask=mask).logits)

    ours = with_mask(visible if kind == "boolean" else additive)
    check_against_eager(small_model("llama", target), ours, with_mask(additive))


def test_a_decoder_made_bidirectional():
    tokens, real = random_tokens(3, LENGTH), padding_mask("right", LENGTH)

    def run(model):
        padded = model(tokens, attention_mask=real).logits[real.bool()]
        return with_gradients(model, torch.cat([padded, model(tokens).logits[0]]))

    check_against_eager(small_model("gemma2", is_causal=False), run)


@pytest.mark.parametrize("reentrant", [False, True])
def test_gradient_checkpointing(reentrant):
    tokens, real = random_tokens(3, LENGTH), padding_mask("holes", LENGTH)
    model = small_model("gemma2").train()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})

    def run(model):
        model.zero_grad()
        model(tokens, attention_mask=real, use_cache=False).logits[real.bool()].sum().backward()
        return {"gradients": torch.cat([p.grad.flatten() for p in model.parameters()])}

    assert len(check_against_eager(model, run)) == 4


@on([CPU, TARGETS[-1]])
def test_dropout_acts_in_training_only_and_follows_the_seed(target, seed, monkeypatch):
    model = small_model("llama", target, attention_dropout=0.4)
    tokens, calls = random_tokens(2, LENGTH, target.device), watch_attention(monkeypatch)

    @torch.no_grad()
    def logits(seed):
        torch.manual_seed(seed)
        return model(tokens).logits.float()

    assert torch.equal(logits(seed), logits(seed + 1))
    model.train()
    assert torch.equal(logits(seed), logits(seed))
    assert relative_error(logits(seed), logits(seed + 1)) > 0.05
    assert [call.options["dropout_p"] for call in calls] == [0] * 4 + [0.4] * 8
