"""`patch` runs sparse layers from their latents, with no array of all queries by all keys."""

import copy
import pickle
import sys
from unittest import mock

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import attnkit
from compiling import compiled, fresh_compiler  # noqa: F401
from graphs import capture
from targets import Target, on
from transformers_cases import (
    CPU,
    FP32_TOLERANCE,
    forced_generation,
    padding_mask,
    random_tokens,
    relative_error,
    transformers,
    with_gradients,
)
from transformers_hybrids import check_against_stock, each, packing, patched
from transformers_tiny import tiny_config, tiny_eager_model

MAIN = ["deepseek_v32", "glm_moe_dsa"]
EVERY = [*MAIN, "axk2", "glm5_next"]
FP32 = [CPU, Target("cuda", "fp32", 16)]
LENGTH = 23
ROWS = [[9, 1, 13], [2, 21]]


def stock_model(model_type, target=CPU, **changes):
    """Its indexer has so many heads that no two scores are both 0, which would be a tie."""
    if not hasattr(transformers.masking_utils, "create_compression_mask"):
        pytest.skip("this version of transformers caches no latents for sparse layers")
    sizes = {"index_n_heads": 32, "index_topk": 6, "kv_lora_rank": 40, "v_head_dim": 12}
    sizes |= {"attention_dropout": 0.0, "num_experts_per_tok": 4} | changes
    if model_type == "glm_moe_dsa":
        sizes["indexer_types"] = ["full", "shared", "full"]
        sizes |= {"num_hidden_layers": 3, "mlp_layer_types": ["dense"] * 3}
        sizes["layer_types"] = ["indexed_attention"] * 3
    if model_type == "glm5_next":
        sizes = {"text_config": sizes | {"index_kpool": 3}}
    model = tiny_eager_model(model_type, tiny_config(model_type, {"widths", "depths"}, **sizes))
    model.generation_config.eos_token_id = None
    return model.to(target.device, target.dtype)


def check(stock, run, expected_run=None, ours=None, on_latents=True):
    file = sys.modules[type(stock).__module__]
    select = file.select_topk_indices

    def unless_nearly_tied(scores, count):
        if scores.shape[-1] > count:
            last, following = scores.topk(count + 1).values[..., -2:].unbind(-1)
            if (last - following < 2e-6 * scores.nan_to_num(neginf=0).abs().amax(-1)).any():
                pytest.skip("rounding decides one of the indexer's choices")
        return select(scores, count)

    with mock.patch.object(file, "select_topk_indices", unless_nearly_tied):
        calls = check_against_stock(stock, run, expected_run, ours, needed=["top_keys"])
    assert {"attention", "mla_attention"} & set(calls) == {
        "mla_attention" if on_latents else "attention"
    }


def check_training(stock, side, **options):
    tokens, real = random_tokens(3, LENGTH, stock.device), padding_mask(side, LENGTH, stock.device)

    def run(model):
        logits = model.train()(tokens, attention_mask=real, use_cache=False).logits
        return with_gradients(model, logits[real.bool()])

    check(stock, run, **options)


def check_generation(stock, side="left", **arguments):
    real = padding_mask(side, 14, stock.device)
    real[:, -1] = 1
    arguments |= {"input_ids": random_tokens(3, 14, stock.device), "attention_mask": real}
    continuation = random_tokens(3, 5, stock.device)
    check(stock, lambda x: forced_generation(x, continuation, **arguments))


def each_alone(model, tokens):
    documents = tokens.flatten().split([length for row in ROWS for length in row])
    logits = torch.cat([model(x[None], use_cache=False).logits[0] for x in documents])
    return with_gradients(model, logits.unflatten(0, tokens.shape))


@on(FP32)
@each(EVERY)
@pytest.mark.parametrize("side", ["none", "left", "holes"])
def test_outputs_and_gradients(target, model_type, side):
    check_training(stock_model(model_type, target), side)


@on([Target("cpu", "bf16", 16), Target("cuda", "bf16", 16)])
def test_the_real_widths_in_16_bits(target):
    """Every key is chosen, since rounding would change a closer choice."""
    sizes = {"kv_lora_rank": 512, "qk_rope_head_dim": 64, "head_dim": 64, "index_head_dim": 128}
    sizes |= {"index_topk": 32, "num_attention_heads": 16, "num_key_value_heads": 16}
    stock = stock_model("deepseek_v32", target, **sizes)
    check_training(stock, "left")
    check_generation(stock.eval())


@each(["deepseek_v32", "glm5_next"])
def test_training_under_autocast(model_type):
    stock, tokens = stock_model(model_type, index_topk=24), random_tokens(2, LENGTH)
    exact = with_gradients(stock, stock(tokens).logits)
    with torch.autocast("cpu", torch.bfloat16):
        plain, actual = (with_gradients(x, x(tokens).logits) for x in (stock, patched(stock)))
    for name, tensor in exact.items():
        assert relative_error(actual[name], tensor) < 3 * relative_error(plain[name], tensor)


@on(FP32)
@each(EVERY)
@pytest.mark.parametrize(("side", "cache"), [("left", None), ("holes", "static")])
def test_generation(target, model_type, side, cache):
    check_generation(stock_model(model_type, target), side, cache_implementation=cache)


@each(["glm_moe_dsa", "glm5_next"])
@pytest.mark.parametrize("search", [{"num_beams": 2}, {"prompt_lookup_num_tokens": 3}])
def test_beams_and_drafts(model_type, search):
    prompt = random_tokens(1, 64)
    prompt = torch.cat([prompt, torch.arange(64)[None], prompt[:, :3]], 1)
    options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
    check(
        stock_model(model_type),
        lambda x: {"logits": torch.cat(x.generate(prompt, **options, **search).logits)},
    )


@each(["glm_moe_dsa", "glm5_next"])
@torch.no_grad()
def test_a_cache_continues_with_any_number_of_tokens(model_type):
    tokens, real = random_tokens(3, 40), padding_mask("holes", 40)

    def run(model):
        logits, cache, end = [], None, 0
        for piece in tokens.split([2, 19, 2, 1, 14, 2], 1):
            end += piece.shape[1]
            outputs = model(piece, attention_mask=real[:, :end], cache=cache, use_cache=True)
            logits, cache = [*logits, outputs.logits], outputs.cache
        return {"logits": torch.cat(logits, 1)[real.bool()]}

    check(stock_model(model_type), run)


@on(FP32)
@each(MAIN)
@pytest.mark.parametrize("sign", ["position_ids", "seq_idx", "cu_seq_lens_q"])
def test_any_one_sign_of_packing_suffices(target, model_type, sign):
    stock, tokens = stock_model(model_type, target), random_tokens(2, LENGTH, target.device)
    signs = packing(ROWS, [sign], target.device)
    check(
        stock,
        lambda x: with_gradients(x, x(tokens, **signs).logits),
        lambda x: each_alone(x, tokens),
    )


@torch.no_grad()
def test_offsets_after_cached_tokens_are_refused():
    model, tokens = patched(stock_model("deepseek_v32")), random_tokens(1, 9)
    cache = model(tokens, use_cache=True).cache
    with pytest.raises(NotImplementedError, match=r"cu_seq_lens_q: .* the cache must be new"):
        model(tokens, cache=cache, **packing([[4, 5]], ["cu_seq_lens_q"]))


def test_gradient_checkpointing():
    stock = stock_model("glm_moe_dsa")
    ours = patched(stock)
    ours.gradient_checkpointing_enable()
    check_training(stock, "left", ours=ours)


def test_compiled_code_meets_other_documents():
    stock, tokens = stock_model("glm_moe_dsa"), random_tokens(2, LENGTH)
    ours = patched(stock)
    run = compiled(lambda signs: ours(tokens, use_cache=False, **signs).logits)
    run(packing([[LENGTH], [LENGTH]], ["position_ids"]))
    with torch.compiler.set_stance("fail_on_recompile"):
        actual = with_gradients(ours, run(packing(ROWS, ["position_ids"])))
    for name, expected in each_alone(stock, tokens).items():
        assert relative_error(actual[name], expected) < FP32_TOLERANCE, name


@torch.no_grad()
def test_an_exported_model_attends_to_latents():
    stock, tokens = stock_model("glm_moe_dsa"), random_tokens(2, LENGTH)
    program = torch.export.export(patched(stock), (tokens,), {"use_cache": False})
    assert "attnkit.mla_attention" in program.graph_module.print_readable(False)
    logits = program.module()(tokens, use_cache=False).logits
    assert relative_error(logits, stock(tokens).logits) < FP32_TOLERANCE


@on(FP32[1:])
@torch.no_grad()
def test_a_forward_pass_never_waits(target):
    stock, tokens = stock_model("glm_moe_dsa", target), random_tokens(3, LENGTH, "cuda")
    ours, real = patched(stock), padding_mask("none", LENGTH, "cuda")
    graph, logits = capture(lambda: ours(tokens, attention_mask=real, use_cache=False).logits)
    real.copy_(padding_mask("left", LENGTH))
    graph.replay()
    expected = stock(tokens, attention_mask=real).logits
    assert relative_error(logits[real.bool()], expected[real.bool()]) < FP32_TOLERANCE


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        results = function(*args, **kwargs or {})
        sizes = [x.numel() for x in tree_leaves(results) if isinstance(x, torch.Tensor)]
        self.elements = max([self.elements, *sizes])
        return results


@pytest.mark.parametrize(
    ("model_type", "given"),
    [("deepseek_v32", "padding"), ("glm_moe_dsa", "offsets"), ("glm5_next", "padding")],
)
def test_no_array_has_a_number_for_each_pair_of_tokens(model_type, given):
    length, stock = 2048, stock_model(model_type, index_n_heads=2)
    inputs = {"attention_mask": padding_mask("left", length)[2:]}
    if given == "offsets":
        inputs = packing([[48, 2000]], ["position_ids", "cu_seq_lens_q"])
    tokens, ours = random_tokens(1, length), patched(stock)
    with Largest() as largest:
        ours(tokens, labels=tokens, **inputs).loss.backward()
    assert largest.elements < length * length / 3
    with Largest() as largest, torch.no_grad():
        stock(tokens, **inputs)
    assert largest.elements >= length * length


class Adapted(torch.nn.Module):
    """As a LoRA layer, it shows the weight that it adds to."""

    def __init__(self, base):
        super().__init__()
        self.weight, self.extra = base.weight, torch.nn.Parameter(base.weight.detach().flip(0))

    def forward(self, x):
        return x @ (self.weight + self.extra).T


@pytest.mark.parametrize("change", ["adapter", "hook"])
def test_a_projection_that_is_more_than_its_weight_is_run(change):
    stock = stock_model("deepseek_v32")
    ours = patched(stock)
    for layer in (x.self_attn for model in (stock, ours) for x in model.model.layers):
        if change == "adapter":
            layer.kv_b_proj = Adapted(layer.kv_b_proj)
        else:
            layer.kv_b_proj.register_forward_hook(lambda _, __, out: out.tanh())
    check_training(stock, "left", ours=ours, on_latents=False)
    assert set(attnkit.transformers.patch(ours).values()) == {"sparse"}


@torch.no_grad()
def test_dropout_acts_in_training():
    model = patched(stock_model("deepseek_v32", attention_dropout=0.5))
    tokens = random_tokens(2, LENGTH)
    assert relative_error(model.train()(tokens).logits, model.eval()(tokens).logits) > 0.05


def test_a_model_that_accelerate_has_offloaded():
    accelerate = pytest.importorskip("accelerate")
    stock = stock_model("glm_moe_dsa")
    ours = accelerate.cpu_offload(copy.deepcopy(stock), torch.device("cpu"))
    attnkit.transformers.patch(ours)
    tokens = random_tokens(2, LENGTH)
    check(stock, lambda x: {"logits": x(tokens).logits.detach()}, ours=ours, on_latents=False)


def test_the_report_a_pickle_and_the_way_back_to_eager():
    stock = stock_model("glm_moe_dsa")
    ours = copy.deepcopy(stock)
    report = attnkit.transformers.patch(ours)
    assert report == {f"model.layers.{n}.self_attn": "sparse_latent" for n in range(3)}
    assert list(ours.state_dict()) == list(stock.state_dict())
    check_training(stock, "left", ours=pickle.loads(pickle.dumps(ours)))
    ours.set_attn_implementation("eager")
    tokens = random_tokens(2, LENGTH)
    with torch.no_grad():
        assert relative_error(ours(tokens).logits, stock(tokens).logits) < FP32_TOLERANCE
