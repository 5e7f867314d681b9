"""vLLM's signatures, layouts, side effects and result shapes."""

import inspect

import pytest
import torch

from attnkit.compat.vllm import lightning_attention, linear_decode_forward_triton
from linear_cases import EACH_KERNEL, Expected, check_step, draw, draw_step
from targets import ONE_CPU, Target, on

FP32 = [Target("cpu", "fp32", 64), Target("cuda", "fp32", 64)]


def by_head(*arrays):
    return [x.transpose(1, 2).contiguous() for x in arrays]


def check_prefill(arguments, ed):
    q, k, v, history = *by_head(*(arguments[name] for name in "qkv")), arguments.get("state")
    before = None if history is None else history.clone()
    out, states = lightning_attention(q, k, v, ed, 256, history)
    batch, heads, length, dim = q.shape
    starts = range(0, length, 256)
    assert (out.shape, out.dtype) == (v.shape, v.dtype)
    assert states.shape == (batch, heads, len(starts) + 1, dim, v.shape[-1])
    assert states.dtype == torch.float32
    assert history is None or history.equal(before)

    results = {"out": out.transpose(1, 2), "final_state": states[:, :, -1]}
    Expected(arguments, trained=()).check(results)
    for block, start in enumerate(starts):
        earlier = arguments | {name: arguments[name][:, :start] for name in "qkv"}
        Expected(earlier, trained=()).check({"final_state": states[:, :, block]})


def test_signatures():
    def parameters(function):
        return [(p.name, p.default) for p in inspect.signature(function).parameters.values()]

    def required(names):
        return [(name, inspect.Parameter.empty) for name in names.split()]

    assert parameters(lightning_attention) == [
        *required("q k v ed"),
        ("block_size", 256),
        ("kv_history", None),
    ]
    assert parameters(linear_decode_forward_triton) == [
        *required("q k v kv_caches slope_rate slot_idx"),
        ("BLOCK_SIZE", 32),
    ]


@on(FP32)
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("heads", [4, 8])
def test_a_short_prefill(target, batch, heads):
    arguments = draw(target, 16, batch=batch, heads=heads, only=("state",))
    arguments["slope"] = 0.1 * torch.arange(1, heads + 1, device=target.device)
    with torch.inference_mode():
        check_prefill(arguments, arguments["slope"])


@on(EACH_KERNEL)
@pytest.mark.parametrize(
    ("length", "only", "ed_shape"),
    [
        (0, ("slope", "state"), (-1,)),
        (256, ("slope",), (-1, 1, 1)),
        (600, ("slope", "state"), (1, -1, 1, 1)),
    ],
)
def test_the_state_entering_each_block(target, length, only, ed_shape):
    arguments = draw(target, length, heads=3, v_dim=64, only=only)
    check_prefill(arguments, arguments["slope"].view(ed_shape))


@on(ONE_CPU)
def test_the_blocks_of_a_sequence_that_threads_share(target):
    arguments = draw(target, 2100, batch=1, heads=1, only=("slope", "state"))
    check_prefill(arguments, arguments["slope"])


@on([Target("cpu", "bf16", 64)])
def test_a_16_bit_history(target):
    arguments = draw(target, 16, only=("slope", "state"))
    check_prefill(arguments | {"state": arguments["state"].bfloat16()}, arguments["slope"])


@on(ONE_CPU)
def test_only_the_output_has_gradients(target):
    arguments = draw(target, 40, only=("slope",))
    q, k, v = (x.requires_grad_() for x in by_head(*(arguments[name] for name in "qkv")))
    out, states = lightning_attention(q, k, v, arguments["slope"])
    out.sum().backward(retain_graph=True)
    expected = Expected(arguments, (torch.ones_like(arguments["v"]), None), trained=("k",))
    expected.check({"d_k": k.grad.transpose(1, 2)})
    with pytest.raises(NotImplementedError, match="the states between blocks have no gradient"):
        states.sum().backward()


@on([*FP32, Target("cuda", "bf16", 128)])
@pytest.mark.parametrize("heads", [4, 8])
@pytest.mark.parametrize("slots", [[0], [0, 1], [0, 1, -1, 2]])
@torch.inference_mode()
def test_decode(target, heads, slots):
    def decode(q, k, v, states, slots, slope):
        out = linear_decode_forward_triton(*by_head(q, k, v), states, slope, slots.long())
        assert out.shape == (len(slots), heads * target.dim)
        assert out.is_contiguous()
        return out.view(v.shape)

    step = draw_step(target, slots, heads=heads, only=())
    check_step(step | {"slope": 0.1 * torch.arange(1, heads + 1, device=target.device)}, decode)


@on(ONE_CPU)
def test_errors_use_vllms_names(target):
    step = draw_step(target, [0, 1])
    q, k, v = by_head(*(step[name] for name in "qkv"))
    slope, states, slots = step["slope"], step["states"], step["slots"]
    with pytest.raises(ValueError, match=r"k: expected 4 axes \[batch, heads, seq, dim\]"):
        lightning_attention(q, k[0], v, slope)
    with pytest.raises(ValueError, match=r"ed: expected shape \[2\]"):
        lightning_attention(q, k, v, slope[:1])
    with pytest.raises(ValueError, match="kv_history: expected shape"):
        lightning_attention(q, k, v, slope, kv_history=states)
    with pytest.raises(TypeError, match="kv_caches: expected dtype float32"):
        linear_decode_forward_triton(q, k, v, states.half(), slope, slots)
