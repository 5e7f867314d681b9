"""Small Hugging Face models, and their comparison with transformers' eager attention."""

import copy
from typing import NamedTuple

import pytest
import torch

import attnkit
from targets import Target

transformers = pytest.importorskip("transformers")

CPU = Target("cpu", "fp32", 16)
TARGETS = [CPU, Target("cuda", "fp32", 16), Target("cuda", "bf16", 64)]
VOCABULARY = 64
WINDOW = 5
FP32_TOLERANCE = 2e-4

# Every token goes to all experts, since a near tie between two could be broken either way.
_EXPERTS = {"num_local_experts": 2, "num_experts_per_tok": 2}
FAMILIES = {
    "llama": {},
    "mistral": {"sliding_window": WINDOW},
    "gemma2": {"sliding_window": WINDOW, "attn_logit_softcapping": 1.5, "query_pre_attn_scalar": 9},
    "gpt_oss": {"sliding_window": WINDOW, **_EXPERTS},
    "llama4_text": {
        "attention_chunk_size": WINDOW,
        "no_rope_layer_interval": 2,
        "moe_layers": [],
        "intermediate_size_mlp": 32,
    },
    "deepseek_v3": {
        "first_k_dense_replace": 2,
        "num_key_value_heads": 4,
        "q_lora_rank": 24,
        "kv_lora_rank": 16,
        "qk_nope_head_dim": 16,
        "qk_rope_head_dim": 8,
        "head_dim": 8,
        "v_head_dim": 12,
    },
}


class Call(NamedTuple):
    q: torch.Tensor
    k: torch.Tensor
    options: dict

    @property
    def mask(self):
        return self.options.get("mask")


def watch_attention(patch):
    """A list that receives every call of `attnkit.attention`."""
    calls, attention = [], attnkit.attention

    def watched(q, k, v, **options):
        calls.append(Call(q, k, options))
        return attention(q, k, v, **options)

    patch.setattr(attnkit, "attention", watched)
    return calls


def attend(q, k, v, mask=None, module=None, **extras):
    """Calls attnkit as a layer does."""
    function = transformers.AttentionInterface()["attnkit"]
    return function(module, *(x.transpose(1, 2) for x in (q, k, v)), mask, **extras)[0]


def small_config(family, dim=CPU.dim, **changes):
    settings = {
        "vocab_size": VOCABULARY,
        "hidden_size": 48,
        "intermediate_size": 32,
        "num_hidden_layers": 2,
        "num_attention_heads": 4,
        "num_key_value_heads": 2,
        "head_dim": dim,
        "initializer_range": 0.15,  # large enough that attention is far from uniform
        "pad_token_id": None,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    return transformers.AutoConfig.for_model(family, **settings | FAMILIES[family] | changes)


def small_model(family, target=CPU, **changes):
    attnkit.transformers.register()
    model = transformers.AutoModelForCausalLM.from_config(
        small_config(family, target.dim, **changes),
        attn_implementation="attnkit",
        experts_implementation="eager",
    )
    return model.to(target.device, target.dtype).eval()


def random_tokens(batch, length, device="cpu"):
    return torch.randint(VOCABULARY, (batch, length), device=device)


def padding_mask(side, length, device="cpu"):
    """Three rows, of which the first is whole."""
    if side == "none":
        return torch.ones(3, length, dtype=torch.long, device=device)
    real = torch.arange(length) < torch.tensor([[length], [length - 3], [length // 2]])
    if side == "holes":
        real[1, :2] = real[2, 1:3] = False
    return (real.flip(1) if side == "left" else real).long().to(device)


def with_gradients(model, outputs):
    """The outputs, and the gradients of a fixed random weighting of them."""
    weights = torch.randn(outputs.shape, generator=torch.Generator().manual_seed(0))
    parameters = [p for p in model.parameters() if p.requires_grad]
    loss = (outputs.float() * weights.to(outputs.device)).sum()
    gradients = torch.autograd.grad(loss, parameters, materialize_grads=True)
    return {"outputs": outputs.detach(), "gradients": torch.cat([g.flatten() for g in gradients])}


def forced_generation(model, continuation, **arguments):
    """The logits of `generate` when it must continue this way, so that no near tie matters."""
    steps = iter(continuation.T)

    def force(_, scores):
        return torch.full_like(scores, -torch.inf).scatter(1, next(steps)[:, None], 0.0)

    generated = model.generate(
        max_new_tokens=continuation.shape[1],
        do_sample=False,
        logits_processor=[force],
        output_logits=True,
        return_dict_in_generate=True,
        **{"disable_compile": True} | arguments,
    )
    return {"logits": torch.stack(generated.logits, dim=1)}


def relative_error(actual, expected):
    return float((actual.float() - expected).norm() / expected.norm())


def check_against_eager(model, run, expected_run=None):
    """`run(model)` gives tensors by name. Returns the calls that it made to attnkit.

    A 16-bit model may be three times as far from fp32 as it is with eager attention.
    """
    expected_run = expected_run or run
    model.set_attn_implementation("eager")
    exact = model.dtype == torch.float32
    with pytest.MonkeyPatch.context() as patch:
        calls = watch_attention(patch)
        plain = expected_run(model)
        expected = plain if exact else expected_run(copy.deepcopy(model).float())
        assert not calls
        model.set_attn_implementation("attnkit")
        actual = run(model)
    assert calls, "the model never called attnkit"
    for name, tensor in expected.items():
        allowed = FP32_TOLERANCE if exact else 3 * relative_error(plain[name], tensor)
        assert relative_error(actual[name], tensor) < allowed, name
    return calls
