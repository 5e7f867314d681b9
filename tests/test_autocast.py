"""Under autocast, every operation casts its operands as PyTorch's attention does."""

import dataclasses
import functools

import pytest
import torch

import attnkit
import mla_cases
from cache_cases import CacheCase
from checking import Expected, check_attention, random_d_out
from mla_cases import forced_form, in_forms  # noqa: F401
from operation_checks import causal, for_checks, wrap_functions
from targets import ONE_GPU, Target, on

BF16 = [Target("cpu", "bf16", 32), *ONE_GPU]
FP32 = [Target("cpu", "fp32", 32), Target("cuda", "fp32", 32)]


def widening(function):
    """Passes q in fp32, as a rotary embedding leaves it, and lets autocast narrow it again."""
    if function is attnkit.merge:
        return function

    @functools.wraps(function)
    def call(q, *arrays, **options):
        with torch.autocast(q.device.type, torch.bfloat16, enabled=q.dtype == torch.bfloat16):
            return function(q.float(), *arrays, **options)

    return call


@on(BF16)
@for_checks()
def test_mixed_dtypes(target, check, monkeypatch):
    wrap_functions(monkeypatch, widening)
    check(target, 70)


@on(BF16)
def test_inside_a_compiled_graph(target, monkeypatch):
    attend = torch.compile(widening(attnkit.attention), fullgraph=True, backend="aot_eager")
    monkeypatch.setattr(attnkit, "attention", attend)
    with torch._functorch.config.patch(donated_buffer=False):
        causal(target, 70)


@on(FP32)
def test_fp32_arrays_give_narrow_results_and_fp32_gradients(target):
    narrow = dataclasses.replace(target, dtype_name="bf16").qkv(40)
    q, k, v = (x.float().requires_grad_() for x in narrow)
    d_out = random_d_out(*narrow[1:])
    with torch.autocast(target.device, torch.bfloat16):
        out, lse = attnkit.attention(q, k, v, return_lse=True)
        explicit, *_ = attnkit.attention_backward(d_out, q, k, v, out, lse)
    out.backward(d_out)
    assert (out.dtype, lse.dtype, q.grad.dtype) == (torch.bfloat16, torch.float32, torch.float32)
    expected = Expected(*narrow, d_out)
    expected.check({"out": out.detach(), "d_q": explicit, "d_k": k.grad.bfloat16()})


@on([Target("cpu", "fp64", 8)])
def test_fp64_is_left_alone(target):
    with torch.autocast("cpu", torch.bfloat16):
        check_attention(*target.qkv(20))


@on(FP32)
def test_tokens_take_the_dtype_of_their_cache(target):
    case = CacheCase(target, [20, 3], append=True)
    with torch.autocast(target.device, torch.bfloat16):
        results = case.run()
    case.check(results)


@on(FP32)
@in_forms()
def test_the_backward_of_an_fp32_call_stays_fp32(target, form):
    arrays = mla_cases.draw(target, 70, rank=64, rope_dim=8)
    leaves, d_out = mla_cases.leaves_of(arrays), mla_cases.random_d_out(arrays)
    out = attnkit.mla_attention(**leaves)
    with torch.autocast(target.device, torch.bfloat16):
        out.backward(d_out)
    mla_cases.ExpectedMla(arrays, d_out).check({f"d_{n}": x.grad for n, x in leaves.items()})


@on(FP32)
def test_without_autocast_mixed_dtypes_are_refused(target):
    q, k, v = target.qkv(5)
    with pytest.raises(TypeError, match="v: expected dtype float32"):
        attnkit.attention(q, k, v.bfloat16())
