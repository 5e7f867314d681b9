"""`route_sdpa` on real models with random weights, against the same models in fp64."""

import copy
import functools
import threading

import pytest
import torch
from torch import nn
from torch.nn import attention, functional
from torch.nn.functional import scaled_dot_product_attention as imported_by_name

import attnkit
from compiling import compiled, fresh_compiler  # noqa: F401
from targets import EACH_DEVICE, ONE_CPU, on


def kernels_of(function):
    """Its result, and whose attention ran: "attnkit", "pytorch", both or neither."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        calls, native = [], attnkit._library.native
        with pytest.MonkeyPatch.context() as patch:
            for module in attnkit._torch.tensors, attnkit._torch.fast_path:
                patch.setattr(module, "native", lambda name: calls.append(name) or native(name))
            result = function()
    stock = "aten::_scaled_dot_product", "aten::_native_multi_head", "aten::_transformer_encoder"
    ran = {"pytorch" for event in profile.events() if event.name.startswith(stock)}
    return result, ran | {"attnkit" for name in calls if name.startswith("attention")}


def unet():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.UNet2DConditionModel(
        block_out_channels=(32, 32),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D"),
        cross_attention_dim=16,
        attention_head_dim=2,
    )
    arguments = {
        "sample": torch.randn(2, 4, 8, 8),
        "timestep": torch.tensor([3, 500]),
        "encoder_hidden_states": torch.randn(2, 7, 16),
        "encoder_attention_mask": torch.arange(7) < torch.tensor([[7], [4]]),
    }
    return model, arguments


def flux():
    diffusers = pytest.importorskip("diffusers")
    model = diffusers.FluxTransformer2DModel(
        in_channels=4,
        num_layers=1,
        num_single_layers=1,
        attention_head_dim=16,
        num_attention_heads=2,
        joint_attention_dim=8,
        pooled_projection_dim=8,
        axes_dims_rope=(4, 4, 8),
    )
    arguments = {
        "hidden_states": torch.randn(2, 16, 4),
        "encoder_hidden_states": torch.randn(2, 5, 8),
        "pooled_projections": torch.randn(2, 8),
        "timestep": torch.rand(2),
        "img_ids": torch.rand(16, 3),
        "txt_ids": torch.zeros(5, 3),
    }
    return model, arguments


def of_timm(name, **options):
    model = pytest.importorskip("timm").create_model(name, img_size=32, embed_dim=32, **options)
    for layer in model.modules():
        if hasattr(layer, "fused_attn"):
            layer.fused_attn = True
    return model, {"x": torch.randn(2, 3, 32, 32)}


def multi_head():
    x, padding = torch.randn(9, 2, 32), torch.arange(9) >= torch.tensor([[9], [5]])
    arguments = {"query": x, "key": x, "value": x, "key_padding_mask": padding}
    return nn.MultiheadAttention(32, 4), {**arguments, "need_weights": False}


def encoder():
    layer = nn.TransformerEncoderLayer(32, 4, 16, dropout=0, batch_first=True)
    causal = nn.Transformer.generate_square_subsequent_mask(9)
    arguments = {"src": torch.randn(2, 9, 32), "mask": causal, "is_causal": True}
    return nn.TransformerEncoder(layer, 1), arguments


MODELS = {
    "unet": unet,
    "flux": flux,
    "vit": functools.partial(of_timm, "vit_tiny_patch16_224", patch_size=8, depth=1, num_heads=2),
    "swin": functools.partial(
        of_timm, "swin_tiny_patch4_window7_224", window_size=4, depths=[2], num_heads=[2]
    ),
    "multi_head": multi_head,
    "encoder": encoder,
}


def moved(arguments, device, dtype):
    def one(x):
        return x.to(device, dtype if x.is_floating_point() else x.dtype)

    return {name: one(x) if torch.is_tensor(x) else x for name, x in arguments.items()}


def out_and_gradients(model, arguments):
    out = model(**arguments)
    out = out if torch.is_tensor(out) else out[0]
    if not out.requires_grad:
        return [out]
    loss = (out * torch.arange(out.numel(), device=out.device).view(out.shape).sin()).sum()
    gradients = torch.autograd.grad(loss, [*model.parameters()], materialize_grads=True)
    return [out, torch.cat([x.flatten() for x in gradients])]


@on(EACH_DEVICE)
@pytest.mark.parametrize("name", MODELS)
@pytest.mark.parametrize("way", ["training", "inference", "compiled"])
def test_models(target, name, way, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, arguments = MODELS[name]()
    model.to(target.device).eval()
    with torch.inference_mode(way == "inference"):
        wide = copy.deepcopy(model).double(), moved(arguments, target.device, torch.float64)
        expected = out_and_gradients(*wide)
        model = compiled(model) if way == "compiled" else model
        arguments = moved(arguments, target.device, torch.float32)
        with attnkit.route_sdpa():
            out_and_gradients(model, arguments)
            found, ran = kernels_of(lambda: out_and_gradients(model, arguments))
    assert ran == {"attnkit"}
    for got, exact in zip(found, expected, strict=True):
        assert (got - exact).norm() < 1e-4 * exact.norm()


def callers(x):
    layer = nn.MultiheadAttention(8, 2)
    return {
        "by_module": lambda: functional.scaled_dot_product_attention(x, x, x),
        "by_name": lambda: imported_by_name(x, x, x, is_causal=True),
        "by_keyword": lambda: functional.scaled_dot_product_attention(query=x, key=x, value=x),
        "by_operator": lambda: torch.ops.aten.scaled_dot_product_attention(x, x, x, scale=2.0),
        "layer": lambda: layer(x[0], x[0], x[0], need_weights=False)[0],
    }


@on(ONE_CPU)
@pytest.mark.parametrize("name", callers(None))
@pytest.mark.parametrize("inference", [False, True])
def test_every_way_to_call_it_follows_the_route(target, name, inference):
    call = torch.inference_mode(inference)(callers(target.randn(2, 2, 5, 8))[name])
    expected, before = kernels_of(call)
    with attnkit.route_sdpa():
        found, during = kernels_of(call)
    assert [before, during, kernels_of(call)[1]] == [{"pytorch"}, {"attnkit"}, {"pytorch"}]
    torch.testing.assert_close(found, expected)


@on(ONE_CPU)
@pytest.mark.parametrize("name", ["by_module", "layer"])
def test_compiled_code_follows_the_route_and_compiles_once_for_each(target, name):
    call = compiled(callers(target.randn(2, 2, 5, 8))[name])
    for stance in "default", "fail_on_recompile":
        with torch.compiler.set_stance(stance):
            call()
            assert kernels_of(call)[1] == {"pytorch"}
            with attnkit.route_sdpa():
                call()
                assert kernels_of(call)[1] == {"attnkit"}


def state_of_pytorch():
    functions = functional.scaled_dot_product_attention, functional.multi_head_attention_forward
    return functions, torch.backends.mha.get_fastpath_enabled(), torch.compiler.config.cache_key_tag


@on(ONE_CPU)
def test_routes_end_in_any_order_and_leave_nothing(target):
    x, before = target.randn(2, 2, 5, 8), state_of_pytorch()
    call = callers(x)["by_name"]
    first, second = attnkit.route_sdpa(), attnkit.route_sdpa()
    imported_meanwhile = functional.scaled_dot_product_attention
    first.remove()
    first.remove()
    thread = threading.Thread(target=call)
    assert kernels_of(lambda: (thread.start(), thread.join()))[1] == {"attnkit"}
    with pytest.raises(ZeroDivisionError), second:
        raise ZeroDivisionError
    assert state_of_pytorch() == before
    assert kernels_of(call)[1] == kernels_of(lambda: imported_meanwhile(x, x, x))[1] == {"pytorch"}


@on(ONE_CPU)
def test_fx_traces_through_a_route(target):
    x = target.randn(2, 2, 5, 8)
    with attnkit.route_sdpa():
        traced = torch.fx.symbolic_trace(lambda x: functional.scaled_dot_product_attention(x, x, x))
        assert kernels_of(lambda: traced(x))[1] == {"attnkit"}


@on(ONE_CPU)
@pytest.mark.skipif(torch.__version__ < "2.11", reason="nothing ends an activation")
def test_pytorchs_registry_starts_and_ends_a_route(target):
    call = callers(target.randn(2, 2, 5, 8))["by_module"]
    attention.activate_flash_attention_impl("attnkit")
    try:
        assert kernels_of(call)[1] == {"attnkit"}
    finally:
        attention.restore_flash_attention_impl()
    assert kernels_of(call)[1] == {"pytorch"}
