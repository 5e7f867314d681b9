"""Bad arguments are refused by name, and calls with no kernel say so."""

import re

import numpy as np
import pytest
import torch

import attnkit
from attnkit import masks
from checking import check_attention
from targets import (
    CPU,
    EACH_DEVICE,
    EVERY_GPU,
    GPU,
    ONE_CPU,
    ONE_GENERAL,
    ONE_GPU,
    SM80,
    Target,
    on,
)

SHAPES = {"q": (2, 7, 4, 64), "k": (2, 5, 2, 64), "v": (2, 5, 2, 64)}


def arrays(target, **shapes):
    return {name: target.randn(*shape) for name, shape in (SHAPES | shapes).items()}


@on(EACH_DEVICE)
@pytest.mark.parametrize(
    ("shapes", "message"),
    [
        ({"v": (2, 6, 2, 64)}, "v: expected length 5 like k, got 6"),
        ({"k": (3, 5, 2, 64)}, "k: expected batch size 2 like q, got 3"),
        ({"v": (1, 5, 2, 64)}, "v: expected batch size 2 like q, got 1"),
        ({"k": (2, 5, 2, 32)}, "k: expected head dimension 64 like q, got 32"),
        ({"v": (2, 5, 4, 64)}, "v: expected head count 2 like k, got 4"),
        ({"q": (2, 7, 3, 64)}, "q: expected a multiple of the 2 heads of k, got 3"),
        ({"q": (7, 4, 64)}, "q: expected 4 axes [batch, seq, heads, dim], got shape [7, 4, 64]"),
        ({"k": (1, 2, 5, 2, 64)}, "k: expected at most 4 axes, got shape [1, 2, 5, 2, 64]"),
        ({"v": ()}, "v: expected 4 axes"),
        ({"q": ()}, "q: expected 4 axes"),
        ({"k": (2, 5, 0, 64)}, "k: expected at least one head"),
        ({"q": (2, 7, 4, 0)}, "q: expected a head dimension of at least 1"),
    ],
)
def test_wrong_shapes(target, shapes, message):
    with pytest.raises(ValueError, match=re.escape(message)):
        attnkit.attention(**arrays(target, **shapes))


@on(ONE_CPU)
@pytest.mark.parametrize(
    ("name", "convert", "message"),
    [
        ("k", torch.Tensor.half, "k: expected dtype float32 like q, got float16"),
        (
            "q",
            torch.Tensor.int,
            "q: expected dtype float16, bfloat16, float32 or float64, got int32",
        ),
        ("q", torch.Tensor.char, "q: expected dtype .* got int8"),
        ("v", torch.Tensor.cfloat, "v: expected dtype .* got complex64"),
        (
            "q",
            torch.Tensor.tolist,
            "q: expected a PyTorch tensor, a NumPy array or a JAX array, got list",
        ),
        ("k", torch.Tensor.numpy, "k: expected a PyTorch tensor .* got ndarray"),
        ("q", torch.Tensor.numpy, "k: expected a NumPy array .* got Tensor"),
        ("v", lambda _: None, "v: expected a PyTorch tensor .* got NoneType"),
    ],
)
def test_wrong_kinds_and_dtypes(target, name, convert, message):
    inputs = arrays(target)
    with pytest.raises(TypeError, match=message):
        attnkit.attention(**inputs | {name: convert(inputs[name])})


@on(ONE_CPU)
@pytest.mark.parametrize(
    ("scale", "error"),
    [(np.nan, ValueError), (np.inf, ValueError), ("1", TypeError), (torch.ones(()), TypeError)],
)
def test_wrong_scale(target, scale, error):
    with pytest.raises(error, match="scale: expected a"):
        attnkit.attention(**arrays(target), scale=scale)


@on(ONE_CPU)
def test_scale_may_be_any_kind_of_number(target):
    inputs = arrays(target)
    expected = attnkit.attention(**inputs, scale=2.0)
    for scale in (2, np.float32(2), np.int64(2)):
        assert torch.equal(attnkit.attention(**inputs, scale=scale), expected)


@on(ONE_CPU)
def test_a_device_with_no_backend(target):
    q, k, v = target.qkv(3)
    with pytest.raises(ValueError, match="k: expected the CPU or a CUDA device, got meta"):
        attnkit.attention(q, k.to("meta"), v)


@on(ONE_GPU)
def test_mixed_devices(target):
    q, k, v = target.qkv(3)
    with pytest.raises(ValueError, match="v: expected device cuda:0 like q, got cpu"):
        attnkit.attention(q, k, v.cpu())
    with pytest.raises(ValueError, match="k: expected device cpu like q, got cuda:0"):
        attnkit.attention(q.cpu(), k, v)


@on(CPU + EVERY_GPU)
def test_explain_names_the_kernel(target):
    kernel = attnkit.explain(*target.qkv(3), causal=True, return_lse=True)
    assert kernel.startswith(target.kernel)


@on(ONE_CPU)
def test_unknown_instruction_set(target, monkeypatch):
    monkeypatch.setenv("ATTNKIT_CPU_ISA", "mmx")
    with pytest.raises(ValueError, match=r"ATTNKIT_CPU_ISA.*mmx"):
        attnkit.attention(*target.qkv(3))


@on(ONE_GPU)
@pytest.mark.parametrize(
    ("dtype", "dim", "reason"), [(torch.float64, 64, "float32 only"), (torch.float16, 577, "576")]
)
def test_gpu_calls_with_no_kernel_say_so(target, dtype, dim, reason):
    q = target.randn(1, 9, 2, dim, dtype=dtype)
    assert attnkit.explain(q, q, q).startswith("unsupported")
    with pytest.raises(NotImplementedError, match=reason):
        attnkit.attention(q, q, q)
    check_attention(*target.qkv(9))


@pytest.mark.hopper
@on([*ONE_GENERAL, Target("cuda", "fp32", 64), Target("cuda", "bf16", 43)])
def test_the_portable_kernels_say_why_and_may_be_forbidden(target, monkeypatch):
    q, k, v = target.qkv(9)
    reason = "bfloat16 or float16 only" if target.dtype.itemsize == 4 else f"q has {target.dim}"
    assert reason in attnkit.explain(q, k, v)
    monkeypatch.setenv("ATTNKIT_BACKEND", "sm90")
    assert attnkit.explain(q, k, v).startswith("unsupported")
    with pytest.raises(NotImplementedError, match=reason):
        attnkit.attention(q, k, v)


@on(GPU)
def test_the_portable_kernels_may_be_forced(target, monkeypatch):
    monkeypatch.setenv("ATTNKIT_BACKEND", "sm80")
    q, k, v = target.qkv(150)
    assert re.match("sm80.*ATTNKIT_BACKEND is sm80", attnkit.explain(q, k, v))
    check_attention(q, k, v, causal=True)


@on([target for target in SM80 if target.dtype.itemsize == 2])
def test_sm80_says_what_it_leaves_to_the_general_kernels(target):
    q, k, v = target.qkv(150, 300)
    unaligned = target.randn(*k.shape[:-1], target.dim + 1)[..., 1:]
    for pattern, arrays, options in [
        ("sm80.*backward in one pass", (q, k, v), {"mask": masks.row_ends([7] * 150)}),
        ("sm80.*backward in one pass that adds in order", (q, k, v), {"deterministic": True}),
        ("sm80:.*variant for any modifiers", (q, k, v), {"softcap": 9.0}),
        ("general:.*pass for each.*lacks unaligned rows", (q, unaligned, v), {}),
        ("general:.*multiples of", (q, k, v[..., :-1]), {}),
        ("sm80 decode.*backward in one pass", (q[:, :3], k, v), {}),
    ]:
        assert re.match(pattern, attnkit.explain(*arrays, **options))


@on([Target("cuda", "fp32", 128)])
@pytest.mark.parametrize(
    ("q_len", "options"), [(3, {}), (150, {"deterministic": True}), (150, {"softcap": 9.0})]
)
def test_fp32_leaves_both_passes_to_the_general_kernels_or_neither(target, q_len, options):
    kernel = attnkit.explain(*target.qkv(q_len, 300), **options)
    assert re.match("general.*a pass for each gradient", kernel)


@on(ONE_GPU)
def test_unknown_gpu_backend(target, monkeypatch):
    monkeypatch.setenv("ATTNKIT_BACKEND", "sm70")
    with pytest.raises(ValueError, match=r"ATTNKIT_BACKEND.*sm70"):
        attnkit.attention(*target.qkv(3))
