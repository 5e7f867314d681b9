"""The drop-ins and transformers' models in one compiled graph."""

import pytest
import torch

import attnkit
from attnkit.compat import flash_attn
from checking import Expected, random_d_out
from compiling import compiled, fresh_compiler  # noqa: F401
from targets import EACH_DEVICE, on
from transformers_cases import (
    FP32_TOLERANCE,
    TARGETS,
    check_against_eager,
    forced_generation,
    padding_mask,
    random_tokens,
    relative_error,
    small_model,
    transformers,
    with_gradients,
)


@on(EACH_DEVICE)
@pytest.mark.parametrize("kind", ["causal", "boolean", "additive"])
def test_scaled_dot_product_attention(target, kind):
    attend = compiled(attnkit.scaled_dot_product_attention, dynamic=True)
    for q_len in (9, 13):
        q, k, v = (x.requires_grad_() for x in target.qkv(q_len, 20, heads=4, kv_heads=2))
        visible, bias = target.booleans(0.7, q_len, 20), target.randn(q_len, 20)
        arguments, meaning = {
            "causal": ({"is_causal": True}, {"sees": lambda at: at.j <= at.i}),
            "boolean": ({"attn_mask": visible}, {"sees": lambda _, x=visible: x}),
            "additive": ({"attn_mask": bias}, {"bias": bias}),
        }[kind]
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        out, d_out = attend(*heads_first, enable_gqa=True, **arguments), random_d_out(q, v)
        out.transpose(1, 2).backward(d_out)
        results = {"out": out.detach().transpose(1, 2), "d_q": q.grad, "d_k": k.grad}
        Expected(q, k, v, d_out, **meaning).check(results)


@on(EACH_DEVICE)
def test_flash_attn_on_packed_sequences(target):
    qkv, offsets = target.randn(30, 3, 2, target.dim).requires_grad_(), target.offsets([9, 21])
    attend = compiled(flash_attn.flash_attn_varlen_qkvpacked_func, dynamic=True)
    out, d_out = attend(qkv, offsets, 21, window_size=(4, 0)), target.randn(30, 2, target.dim)
    out.backward(d_out)

    def sees(at):
        return (at.j <= at.p) & (at.j >= at.p - 4)

    expected = Expected(*qkv.unbind(1), d_out, cu_seqlens_q=offsets, sees=sees)
    expected.check({"out": out.detach(), "d_v": qkv.grad[:, 2]})


@on(EACH_DEVICE)
def test_flash_attn_with_kvcache(target):
    q, k, v = target.qkv(1)
    angles = target.randn(16, 8)
    options = {"cache_seqlens": target.indices([5, 9]), "cache_leftpad": target.indices([2, 0])}
    options |= {"rotary_cos": angles.cos(), "rotary_sin": angles.sin()}

    def step(caches):
        rows = target.indices([2, 0])
        return flash_attn.flash_attn_with_kvcache(q, *caches, k, v, cache_batch_idx=rows, **options)

    caches = target.randn(2, 3, 16, 2, target.dim)
    eager_caches = caches.clone()
    assert compiled(step)(caches).equal(step(eager_caches))
    assert caches.equal(eager_caches)


def compiled_with_attnkit(model):
    return compiled(model) if model.config._attn_implementation == "attnkit" else model


@on(TARGETS[::2])
@pytest.mark.parametrize("packed", [False, True], ids=["padded", "packed"])
def test_training_a_model(target, packed):
    tokens = random_tokens(3, 14, target.device)
    real = padding_mask("none" if packed else "left", 14, target.device)
    positions = (torch.arange(14, device=target.device) % 9).expand(3, -1)
    arguments = {"position_ids": positions} if packed else {"attention_mask": real}

    def run(model):
        logits = compiled_with_attnkit(model)(tokens, use_cache=False, **arguments).logits
        return with_gradients(model, logits[real.bool()])

    check_against_eager(small_model("gemma2", target), run)


@on(TARGETS[:2])
def test_steps_on_a_static_cache_share_one_graph(target):
    tokens, real = random_tokens(3, 9, target.device), padding_mask("left", 9, target.device)
    real = torch.nn.functional.pad(real, (0, 3), value=1)

    @torch.no_grad()
    def run(model):
        past = transformers.StaticCache(config=model.config, max_cache_len=12)
        model(tokens[:, :6], real[:, :6], None, past)
        step, logits = compiled_with_attnkit(model), []
        for at in range(6, 9):
            with torch.compiler.set_stance("fail_on_recompile" if logits else "default"):
                logits.append(step(tokens[:, at, None].clone(), real, None, past).logits)
        return torch.cat(logits, 1)

    model = small_model("llama", target)
    ours = run(model)
    model.set_attn_implementation("eager")
    assert relative_error(ours, run(model)) < FP32_TOLERANCE


@pytest.mark.parametrize("by_layer", [False, True], ids=["whole", "by layer"])
@torch.no_grad()
def test_one_graph_serves_every_length_padding_and_packing(by_layer):
    model, eager = small_model("llama"), small_model("llama")
    eager.load_state_dict(model.state_dict())
    eager.set_attn_implementation("eager")
    for part in model.model.layers if by_layer else [model]:
        part.compile(fullgraph=True, backend="aot_eager", dynamic=True)
    for length, side in [(14, "holes"), (19, "holes"), (23, "holes" if by_layer else "none")]:
        tokens, real = random_tokens(3, length), padding_mask(side, length)
        # Positions that start again mean packing only where there is no padding.
        inputs = {"position_ids": torch.arange(length).repeat(3, 1) % 9}
        with torch.compiler.set_stance("default" if length == 14 else "fail_on_recompile"):
            ours = model(tokens, attention_mask=real, **inputs).logits
        inputs |= {} if side == "none" else {"attention_mask": real}
        expected = eager(tokens, use_cache=False, **inputs).logits
        assert relative_error(ours[real.bool()], expected[real.bool()]) < FP32_TOLERANCE


@on(TARGETS[1:2])
def test_generate_compiles_its_steps_into_cuda_graphs(target):
    tokens, continuation = random_tokens(3, 9, "cuda"), random_tokens(3, 5, "cuda")
    options = {"attention_mask": padding_mask("left", 9, "cuda"), "cache_implementation": "static"}

    def run(model):
        is_eager = model.config._attn_implementation == "eager"
        return forced_generation(
            model, continuation, input_ids=tokens, disable_compile=is_eager, **options
        )

    model = small_model("llama", target)
    ours = run(model)["logits"]
    assert hasattr(model, "_compiled_call")
    model.set_attn_implementation("eager")
    assert relative_error(ours, run(model)["logits"]) < FP32_TOLERANCE
