"""`patch` makes a model's recurrent layers run on attnkit, and they give what the stock ones do."""

from functools import partial

import pytest
import torch

import attnkit
from compiling import compiled, fresh_compiler  # noqa: F401
from targets import on
from transformers_cases import (
    forced_generation,
    padding_mask,
    random_tokens,
    relative_error,
    transformers,
    with_gradients,
)
from transformers_hybrids import (
    MAIN,
    OTHERS,
    RULES,
    TARGETS,
    UNPACKED,
    cache_in,
    check_against_stock,
    count_calls,
    each,
    packing,
    patched,
    stock_model,
)

# Two rows. Some documents are shorter than the convolution, and one crosses a chunk's edge.
ROWS = [[5, 1, 2, 66, 2], [70, 6]]
SIGNS = ["position_ids", "seq_idx", "cu_seq_lens_q"]


def check_training(stock, side):
    tokens, real = random_tokens(3, 70, stock.device), padding_mask(side, 70, stock.device)

    def run(model):
        logits = model.train()(tokens, attention_mask=real, use_cache=False).logits
        return with_gradients(model, logits[real.bool()])

    check_against_stock(stock, run)


def check_generation(stock, side="left", **arguments):
    prompt, continuation = random_tokens(3, 9, stock.device), random_tokens(3, 4, stock.device)
    arguments |= {"input_ids": prompt, "attention_mask": padding_mask(side, 9, stock.device)}
    calls = check_against_stock(stock, lambda x: forced_generation(x, continuation, **arguments))
    assert calls["linear_attention_decode"] + calls["delta_attention_decode"] > 0


def each_alone(model, tokens):
    documents = tokens.flatten().split([length for row in ROWS for length in row])
    logits = torch.cat([model(x[None], use_cache=False).logits[0] for x in documents])
    return with_gradients(model, logits.unflatten(0, tokens.shape))


def check_packing(stock, signs, ours=None, **arguments):
    tokens = random_tokens(len(ROWS), sum(ROWS[0]), stock.device)
    arguments |= packing(ROWS, signs, stock.device)
    check_against_stock(
        stock,
        lambda model: with_gradients(model, model(tokens, **arguments).logits),
        lambda model: each_alone(model, tokens),
        ours,
    )


@on(TARGETS)
@each(MAIN)
def test_outputs_and_gradients(target, model_type):
    check_training(stock_model(model_type, target), "left")


@each(MAIN)
@pytest.mark.parametrize("side", ["none", "right", "holes"])
def test_other_padding(model_type, side):
    check_training(stock_model(model_type), side)


@each(MAIN)
def test_training_under_autocast(model_type):
    stock, tokens = stock_model(model_type), random_tokens(len(ROWS), sum(ROWS[0]))
    # A document's first token may read nearly 0. Its norm would let that one rounding decide.
    for module in stock.modules():
        if type(module).__name__.endswith("RMSNormGated"):
            module.variance_epsilon = 1e-3
    ours, expected = patched(stock), each_alone(stock, tokens)
    with torch.autocast("cpu", torch.bfloat16):
        plain = each_alone(stock, tokens)
        actual = with_gradients(ours, ours(tokens, **packing(ROWS, SIGNS)).logits)
    for name, exact in expected.items():
        assert relative_error(actual[name], exact) < 3 * relative_error(plain[name], exact), name


@each(MAIN)
def test_generation_under_autocast(model_type):
    stock, arguments = stock_model(model_type), {"input_ids": random_tokens(2, 9)}
    continuation = random_tokens(2, 4)
    exact = forced_generation(stock, continuation, **arguments)["logits"]
    with torch.autocast("cpu", torch.bfloat16):
        plain, actual = (
            relative_error(forced_generation(x, continuation, **arguments)["logits"], exact)
            for x in (stock, patched(stock))
        )
    assert actual < 3 * plain


@on(TARGETS)
@each(MAIN)
def test_generation_from_a_left_padded_batch(target, model_type):
    check_generation(stock_model(model_type, target))


@each(["qwen3_next", "kimi_linear", "bamba"])
def test_generation_on_a_static_cache(model_type):
    check_generation(stock_model(model_type), cache_implementation="static")


@each(["qwen3_5_text", "kimi_linear", "mamba2"])
def test_beam_search(model_type):
    stock, prompt = stock_model(model_type), random_tokens(2, 9)
    options = {"num_beams": 2, "max_new_tokens": 4, "output_scores": True}

    def run(model):
        return {"scores": model.generate(prompt, return_dict_in_generate=True, **options)[1]}

    check_against_stock(stock, run)


@each(["qwen3_next", "kimi_linear", "bamba"])
def test_drafts_are_rolled_back(model_type):
    if not hasattr(transformers.Cache, "get_recurrent_states_to_keep"):
        pytest.skip("this version of transformers cannot roll a state back")
    stock, prompt = stock_model(model_type), random_tokens(1, 64)
    prompt = torch.cat([prompt, torch.arange(64)[None], prompt[:, :3]], 1)
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}

    def run(model):
        logits = model.generate(prompt, prompt_lookup_num_tokens=3, **options).logits
        return {"logits": torch.stack(logits)}

    check_against_stock(stock, run)


@on(TARGETS)
@each(MAIN)
@torch.no_grad()
def test_a_cache_continues_with_any_number_of_tokens(target, model_type):
    stock, tokens = stock_model(model_type, target), random_tokens(2, 100, target.device)

    def run(model):
        logits, cache = [], {}
        for piece in tokens.split([2, 20, 1, 3, 73, 1], 1):
            outputs = model(piece, use_cache=True, **cache)
            logits, cache = [*logits, outputs.logits], cache_in(outputs)
        return {"logits": torch.cat(logits, 1)}

    check_against_stock(stock, run)


@each(MAIN)
def test_a_step_outside_no_grad(model_type):
    stock, tokens = stock_model(model_type), random_tokens(2, 12)

    def run(model):
        cache = cache_in(model(tokens[:, :10], use_cache=True))
        steps = [model(x, use_cache=True, **cache).logits for x in tokens[:, 10:].split(1, 1)]
        return {"logits": torch.cat(steps, 1).detach()}

    check_against_stock(stock, run)


@on(TARGETS)
@each(MAIN)
def test_packed_sequences(target, model_type):
    check_packing(stock_model(model_type, target), [*SIGNS, "cu_seq_lens_k"], use_cache=False)


@each(MAIN)
@pytest.mark.parametrize("sign", SIGNS)
@pytest.mark.parametrize("use_cache", [False, True])
def test_any_one_sign_of_packing_suffices(model_type, sign, use_cache):
    check_packing(stock_model(model_type), [sign], use_cache=use_cache)


@each(MAIN)
def test_packing_under_gradient_checkpointing(model_type):
    stock = stock_model(model_type)
    ours = patched(stock).train()
    ours.gradient_checkpointing_enable()
    check_packing(stock, ["position_ids"], ours, use_cache=False)


@each(MAIN)
@torch.no_grad()
def test_a_nan_stays_in_its_document(model_type):
    model = patched(stock_model(model_type))
    inputs = model.get_input_embeddings()(random_tokens(1, 20))
    arguments = packing([[8, 12]], ["position_ids", "cu_seq_lens_q"])
    clean = model(inputs_embeds=inputs, **arguments).logits
    inputs[:, 7] = torch.nan
    logits = model(inputs_embeds=inputs, **arguments).logits
    assert relative_error(logits[:, 8:], clean[:, 8:]) < 1e-5


@each(["qwen3_next", "mamba2"])
@torch.no_grad()
def test_packed_rows_shorter_than_the_convolution(model_type):
    stock, tokens = stock_model(model_type), random_tokens(1, 3)
    check_against_stock(
        stock,
        lambda x: {"logits": x(tokens, use_cache=True, **packing([[1, 2]], SIGNS)).logits[:, 1:]},
        lambda x: {"logits": x(tokens[:, 1:]).logits},
    )


@each(["qwen3_5_text", "kimi_linear", "minimax", "mamba2"])
def test_compiled_code_meets_other_documents(model_type):
    stock, tokens = stock_model(model_type), random_tokens(len(ROWS), sum(ROWS[0]))
    ours = patched(stock)
    ours.set_experts_implementation("batched_mm")
    run = compiled(lambda signs: ours(tokens, use_cache=False, **signs).logits)
    run(packing([[76], [76]], ["position_ids"]))
    with torch.compiler.set_stance("fail_on_recompile"):
        actual = with_gradients(ours, run(packing(ROWS, ["position_ids"])))
    for name, expected in each_alone(stock, tokens).items():
        assert relative_error(actual[name], expected) < 2e-4, name


@each(OTHERS | UNPACKED)
def test_more_types(model_type):
    stock = stock_model(model_type)
    # In transformers 5.17, its eager attention gives NaN after left padding.
    side = "none" if model_type == "qwen4_exp_text" else "left"
    check_training(stock, side)
    check_generation(stock.eval(), side)


@each(OTHERS)
@pytest.mark.parametrize("sign", SIGNS)
def test_packing_in_more_types(model_type, sign):
    check_packing(stock_model(model_type), [sign], use_cache=False)


@each(UNPACKED)
def test_packing_is_refused_where_an_indexer_reads_the_whole_row(model_type):
    model = patched(stock_model(model_type))
    with pytest.raises(NotImplementedError, match="reads across packed sequences"):
        model(random_tokens(1, 9), **packing([[4, 5]], ["position_ids"]))


@each(MAIN)
@torch.no_grad()
def test_bad_packing_is_refused(model_type):
    model, tokens = patched(stock_model(model_type)), random_tokens(1, 9)
    with pytest.raises(ValueError, match=r"seq_idx: expected shape \[1, 9\]"):
        model(tokens, **packing([[4, 4]], ["seq_idx"]))
    cache = cache_in(model(tokens, use_cache=True))
    for sign in ("seq_idx", "cu_seq_lens_q"):
        with pytest.raises(NotImplementedError, match=f"{sign}: the cache"):
            model(tokens, **cache, **packing([[4, 5]], [sign]))


@each(RULES)
def test_the_report_names_each_layer_that_calls_attnkit(model_type, monkeypatch):
    model = stock_model(model_type)
    report, calls, callers = attnkit.transformers.patch(model), count_calls(monkeypatch), {}
    assert RULES[model_type] in report.values()

    def note(name, *_):
        callers[name] = set(calls)
        calls.clear()

    for name in report:
        model.get_submodule(name).register_forward_hook(partial(note, name))
    model(random_tokens(1, 20))
    functions = {"softmax": "attention", "gated_delta": "delta_attention", "kda": "delta_attention"}
    expected = {kind: {functions.get(kind, "linear_attention")} for kind in report.values()}
    expected["sparse_latent"] = {"top_keys", "mla_attention"}
    of_text = {name: kind for name, kind in report.items() if "visual" not in name}
    assert callers == {x: expected[kind] for x, kind in of_text.items()}
    assert not calls
