"""The serving example, on small random models that need no download."""

import importlib
from collections import Counter
from pathlib import Path

import pytest
import torch

import attnkit

transformers = pytest.importorskip("transformers")

VOCABULARY = 256
# Large enough weights that the next token depends on the whole context.
WEIGHT_SPREAD = 0.15
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@pytest.fixture(scope="module")
def serve():
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(Path(__file__).parents[1] / "examples")
        yield importlib.import_module("serve")


def random_model(family, device="cpu", dtype=torch.float32):
    """Fixed weights: with fresh ones, two logits would now and then tie even in fp32."""
    torch.manual_seed(0)
    extras = {} if family == "gpt2" else {"num_key_value_heads": 1, "intermediate_size": 64}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=VOCABULARY,
        hidden_size=128,
        num_hidden_layers=2,
        num_attention_heads=2,
        initializer_range=WEIGHT_SPREAD,
        bos_token_id=None,
        eos_token_id=None,
        **extras,
    )
    return transformers.AutoModelForCausalLM.from_config(config, dtype=dtype).to(device).eval()


def random_tokens(length):
    return torch.randint(VOCABULARY, (length,)).tolist()


def random_arrivals(serve):
    workload = [(0, 1, 9), (0, 23, 4), (2, 8, 7), (3, 17, 1), (4, 5, 6), (25, 3, 2)]
    return {serve.Request(random_tokens(length), new): step for step, length, new in workload}


def generate_alone(serve, model, prefix, prompt, new_tokens):
    request = serve.Request(prompt, new_tokens)
    serve.serve(serve.Engine(model, prefix, pages=8, page_size=4, chunk=8), {request: 0})
    return request.generated


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    """A saved model whose tokens are bytes."""
    from tokenizers.pre_tokenizers import ByteLevel

    folder = tmp_path_factory.mktemp("model")
    random_model("gpt2").save_pretrained(folder)
    vocabulary = {symbol: i for i, symbol in enumerate(sorted(ByteLevel.alphabet()))}
    transformers.GPT2Tokenizer(vocab=vocabulary, merges=[]).save_pretrained(folder)
    return folder


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("family", "page_size"), [("gpt2", 4), ("llama", 1)])
def test_tokens_equal_the_stock_models(serve, family, page_size, device):
    model = random_model(family, device, torch.float16 if device == "cuda" else torch.float32)
    prefix, arrivals = random_tokens(19), random_arrivals(serve)
    # Too few for all requests at once, so some wait and then get pages that others have used.
    pages = 44 // page_size
    engine = serve.Engine(model, prefix, pages, page_size, chunk=8)
    for layer in engine.layers.values():
        layer.k_pages.fill_(torch.nan)
        layer.v_pages.fill_(torch.nan)

    serve.serve(engine, arrivals)

    assert sorted(engine.free_pages) == list(range(pages))
    for request in arrivals:
        prompt, wanted = prefix + request.prompt, request.max_new_tokens
        verdict = serve.compare_with_stock(model, prompt, request.generated, wanted)
        assert len(request.generated) == wanted
        assert verdict.acceptable if device == "cuda" else verdict.identical, verdict.explanation


def test_a_mixed_step_makes_one_call_of_each_kind_in_each_layer(serve, monkeypatch):
    engine = serve.Engine(random_model("gpt2"), random_tokens(19), pages=9, page_size=4, chunk=8)
    engine.submit(serve.Request(random_tokens(3), 5))
    engine.step()
    engine.submit(serve.Request(random_tokens(20), 5))

    def watch(name):
        def watched(first, *arguments, **options):
            calls[name, first[0].shape[0] if name != "attention_with_cache" else len(first)] += 1
            return function(first, *arguments, **options)

        function = getattr(attnkit, name)
        monkeypatch.setattr(attnkit, name, watched)

    calls = Counter()
    names = ["attention_with_cache", "attention", "merge"]
    for name in names:
        watch(name)
    assert [len(chunk) for chunk in engine.step().values()] == [1, 8]
    assert calls == {(name, 1 + 8): len(engine.layers) for name in names}


def test_attention_that_the_engine_lacks_is_refused(serve):
    model = random_model("gemma2")
    with pytest.raises(NotImplementedError, match=r"softcap|sliding_window"):
        serve.Engine(model, random_tokens(5), pages=4, page_size=4, chunk=8)


def test_a_request_ends_at_the_stop_token(serve):
    model = random_model("gpt2")
    prefix, prompt = random_tokens(5), random_tokens(6)
    unstopped = generate_alone(serve, model, prefix, prompt, 8)
    model.generation_config.eos_token_id = unstopped[3]
    stopped = generate_alone(serve, model, prefix, prompt, 8)
    assert stopped == unstopped[: unstopped.index(unstopped[3]) + 1]
    assert serve.compare_with_stock(model, prefix + prompt, stopped, 8).identical


@pytest.mark.parametrize("dtype", [torch.float16, torch.float32], ids=str)
def test_only_a_tie_in_16_bits_excuses_a_different_token(serve, dtype):
    model = random_model("llama", dtype=dtype)
    half = VOCABULARY // 2
    # Every token gets a twin with the same embedding and logit.
    for weight in (model.lm_head.weight, model.get_input_embeddings().weight):
        weight.data[half:] = weight.data[:half]
    prompt = random_tokens(9)
    first, second = model.generate(torch.tensor([prompt]), max_new_tokens=2)[0, -2:].tolist()
    twin = (first + half) % VOCABULARY

    tied = serve.compare_with_stock(model, prompt, [twin, second], 2)
    assert (tied.identical, tied.acceptable) == (False, dtype == torch.float16)
    assert "below its top logit" in tied.explanation
    assert not serve.compare_with_stock(model, prompt, [twin, (second + 1) % half], 2).acceptable
    assert not serve.compare_with_stock(model, prompt, [first], 2).acceptable


@pytest.mark.parametrize("device", DEVICES)
def test_the_command_serves_a_model_from_a_folder(serve, model_folder, device, capsys):
    arguments = ["--model", str(model_folder), "--device", device, "--page-size", "32"]
    assert serve.main([*arguments, "--chunk", "64"]) == 0
    assert "and 0 are wrong" in capsys.readouterr().out


def test_the_command_fails_if_the_prefix_is_left_out(serve, model_folder, monkeypatch, capsys):
    monkeypatch.setattr(serve, "WORKLOAD", serve.WORKLOAD[:1])
    monkeypatch.setattr(attnkit, "merge", lambda outs, lses: (outs[0], lses[0]))
    assert serve.main(["--model", str(model_folder), "--device", "cpu"]) == 1
    assert "WRONG" in capsys.readouterr().out


@pytest.mark.parametrize(("pages", "message"), [("0", "at least 1"), ("1", "a request needs")])
def test_too_small_a_pool_is_explained(serve, model_folder, pages, message, capsys):
    with pytest.raises(SystemExit):
        serve.main(["--model", str(model_folder), "--device", "cpu", "--pages", pages])
    assert message in capsys.readouterr().err
