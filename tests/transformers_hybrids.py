"""Tiny models with recurrent layers, and the comparison of a patched one with the stock one."""

import copy
import itertools
from collections import Counter

import pytest
import torch

import attnkit
from targets import Target
from transformers_cases import CPU, FP32_TOLERANCE, relative_error, transformers
from transformers_tiny import tiny_config, tiny_eager_model

TARGETS = [CPU, Target("cpu", "bf16", 16), Target("cuda", "fp32", 16), Target("cuda", "bf16", 64)]
MAIN = {
    "qwen3_next": "gated_delta",
    "qwen3_5_text": "gated_delta",
    "olmo_hybrid": "gated_delta",
    "kimi_linear": "kda",
    "minimax": "lightning",
    "mamba2": "mamba2",
}
# Their indexers choose among the keys of a whole row.
UNPACKED = {
    "glm5_next": "kda",
    "qwen4_text": "gated_delta",
    "qwen4_exp_text": "gated_delta",
    "qwen4_moe_text": "gated_delta",
}
OTHERS = {
    "qwen3_5": "gated_delta",
    "qwen3_5_moe_text": "gated_delta",
    "lara_mini": "gated_delta",
    "bailing_hybrid": "kda",
    **dict.fromkeys(["bamba", "falcon_h1", "granitemoehybrid", "nemotron_h", "zamba2"], "mamba2"),
}
RULES = MAIN | OTHERS | UNPACKED
RECURRENT = "linear_attention", "delta_attention"


def each(types):
    return pytest.mark.parametrize("model_type", list(types))


def _changes(model_type, dim):
    """Grouped heads and states that are not square. Every token goes to all experts."""
    if model_type == "mamba2":
        sizes = {"num_heads": 128 // dim, "head_dim": dim, "state_size": 2 * dim, "n_groups": 2}
        return sizes | {"time_step_limit": (0.02, 0.5)}
    if model_type == "zamba2":
        layers = {"layers_block_type": ["linear_attention", "hybrid"], "num_hidden_layers": 2}
        return layers | {"hybrid_layer_ids": [1], "attention_dropout": 0.0}
    wanted = {"linear_num_key_heads": 2, "linear_key_head_dim": dim, "linear_head_dim": dim}
    wanted |= {"linear_value_head_dim": 2 * dim, "num_experts_per_tok": 4}
    wanted |= {"num_experts_per_token": 4, "attention_dropout": 0.0, "block_size": 16}
    wanted["index_n_heads"] = 32  # With few, many keys tie at a score of 0.
    defaults = transformers.CONFIG_MAPPING[model_type]()
    if "text_config" in defaults.sub_configs:
        own = vars(defaults.text_config)
        return {"text_config": {name: x for name, x in wanted.items() if name in own}}
    return {name: x for name, x in wanted.items() if name in vars(defaults)}


@torch.no_grad()
def stock_model(model_type, target=CPU):
    from attnkit.transformers._patch import has_hooks

    if model_type not in transformers.CONFIG_MAPPING or not has_hooks():
        pytest.skip(f"this version of transformers has no {model_type} with hooks")
    config = tiny_config(model_type, {"widths", "depths"}, **_changes(model_type, target.dim))
    model = tiny_eager_model(model_type, config)
    # As initialised, a state is forgotten within a few tokens. Some gates are a bounded sigmoid.
    is_sigmoid = model_type in ("bailing_hybrid", "glm5_next")
    for name, parameter in model.named_parameters():
        if name.endswith("A_log"):
            parameter.uniform_(*((-0.3, 0.3) if is_sigmoid else (-4, -1)))
        elif name.endswith("dt_bias") and is_sigmoid:
            parameter.uniform_(-6, -3)
    model.generation_config.eos_token_id = None
    return model.to(target.device, target.dtype)


def patched(model):
    model = copy.deepcopy(model)
    attnkit.transformers.patch(model)
    return model


def packing(rows, signs, device="cpu"):
    lengths = [length for row in rows for length in row]
    offsets = torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32)
    every = {
        "position_ids": torch.cat([torch.arange(n) for n in lengths]).view(len(rows), -1),
        "seq_idx": torch.stack([torch.repeat_interleave(torch.tensor(row)) for row in rows]).int(),
        "cu_seq_lens_q": offsets,
        "cu_seq_lens_k": offsets,
    }
    return {name: every[name].to(device) for name in signs}


def count_calls(patch):
    """A counter of the calls of attnkit's functions, by name."""
    calls = Counter()

    def watch(name, function):
        def counted(*args, **kwargs):
            calls[name] += 1
            return function(*args, **kwargs)

        patch.setattr(attnkit, name, counted)

    for name in (
        "attention",
        "mla_attention",
        "top_keys",
        *RECURRENT,
        *(f"{rule}_decode" for rule in RECURRENT),
    ):
        watch(name, getattr(attnkit, name))
    return calls


def check_against_stock(stock, run, expected_run=None, ours=None, needed=RECURRENT):
    """`run(model)` gives tensors by name. Returns how often it called each function of attnkit.

    A 16-bit model may be three times as far from fp32 as the stock one is.
    """
    expected_run, ours = expected_run or run, ours or patched(stock)
    exact = stock.dtype == torch.float32
    with pytest.MonkeyPatch.context() as patch:
        calls = count_calls(patch)
        plain = expected_run(stock)
        expected = plain if exact else expected_run(copy.deepcopy(stock).float())
        assert not calls
        actual = run(ours)
    assert any(calls[name] for name in needed), f"no layer called {needed}"
    for name, tensor in expected.items():
        allowed = FP32_TOLERANCE if exact else 3 * relative_error(plain[name], tensor)
        assert relative_error(actual[name], tensor) < allowed, name
    return calls


def cache_in(outputs):
    """As a keyword argument. Its name depends on the model and the version."""
    name = next(x for x in outputs if x in ("cache", "past_key_values", "cache_params"))
    return {name: outputs[name]}
