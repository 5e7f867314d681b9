"""Softcap, ALiBi, bias and sinks, and gradients through lse."""

import re

import numpy as np
import pytest
import torch

import attnkit
from checking import Expected, assert_zero, check_attention, random_d_out, run_attention
from mask_cases import Draw, window
from targets import EACH_DEVICE, EVERY, GENERAL, GPU, ONE_CPU, ONE_GPU, USUAL, Target, on

Q_LEN, K_LEN, HEADS = 150, 270, 4


def inputs(target):
    return target.qkv(Q_LEN, K_LEN, heads=HEADS, kv_heads=2)


def modifiers(target):
    return {
        "softcap": 2.5,
        "alibi_slopes": 2 ** -torch.arange(2.0, 2 + HEADS, device=target.device),
        "bias": target.randn(2, HEADS, Q_LEN, K_LEN),
        "sinks": target.randn(HEADS, dtype=target.lse_dtype) + 4,
    }


def random_d_lse(target):
    return target.randn(2, Q_LEN, HEADS, dtype=target.lse_dtype)


@on(USUAL)
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize("name", ["softcap", "alibi_slopes", "bias", "sinks"])
def test_each_modifier_alone(target, name, causal):
    check_attention(*inputs(target), causal=causal, **{name: modifiers(target)[name]})


@on(EVERY)
def test_all_modifiers_under_a_mask(target):
    case = Draw(target, Q_LEN, K_LEN, heads=HEADS).tiled_ranges() | window(9)
    check_attention(
        *inputs(target), d_lse=random_d_lse(target), **modifiers(target), **case.options
    )


@on(GPU)
def test_modifiers_over_many_more_tiles_than_multiprocessors(target):
    arrays = target.qkv(600, batch=4, heads=24, kv_heads=6)
    options = {"bias": target.randn(24, 600, 600), "sinks": target.randn(24), "softcap": 9.0}
    check_attention(*arrays, causal=True, **options)


@on(USUAL)
@pytest.mark.parametrize("scale", [0.0, -0.3])
def test_modifiers_with_a_scale_that_is_not_positive(target, scale):
    check_attention(*inputs(target), causal=True, scale=scale, **modifiers(target))


@on(USUAL)
def test_softcap_far_above_and_far_below_the_scores(target):
    check_attention(*inputs(target), softcap=50.0)
    check_attention(*inputs(target), softcap=1.0, scale=1.0)


@on(USUAL)
@pytest.mark.parametrize("softcap", [3e38, 1e300])
def test_a_softcap_at_the_end_of_the_floats_caps_nothing(target, softcap):
    q, k, v = inputs(target)
    d_out = random_d_out(q, v)
    Expected(q, k, v, d_out).check(run_attention(q, k, v, d_out, softcap=softcap))


@on(EACH_DEVICE)
def test_alibi_slopes_for_each_sequence_and_from_a_list(target):
    q, k, v = target.qkv(200, 130)
    check_attention(q, k, v, alibi_slopes=torch.rand(2, 2, device=target.device) / 4)
    check_attention(q, k, v, alibi_slopes=[0.25, -0.01])


@on([*EACH_DEVICE, GPU[0], GPU[2], *GENERAL])
@pytest.mark.parametrize(
    "shape",
    [(K_LEN,), (Q_LEN, K_LEN), (HEADS, Q_LEN, K_LEN), (2, 1, Q_LEN, K_LEN), (2, 1, 1, K_LEN)],
    ids=str,
)
def test_bias_broadcasts_and_its_gradient_is_summed(target, shape):
    check_attention(*inputs(target), causal=True, bias=target.randn(*shape))


@on([*EACH_DEVICE, *GENERAL])
@pytest.mark.parametrize("shape", [(), (Q_LEN, 1), (HEADS, 1, 1)], ids=str)
def test_bias_that_is_constant_along_a_row_moves_only_lse(target, shape):
    bias = target.randn(*shape, dtype=torch.float32)
    check_attention(*inputs(target), d_lse=random_d_lse(target) + 1, bias=bias)


@on([Target("cpu", "bf16", 64), *ONE_GPU])
@pytest.mark.parametrize("dtype", [torch.float16, torch.float32, torch.float64], ids=str)
def test_modifiers_in_another_dtype(target, dtype):
    options = {name: x.to(dtype) for name, x in modifiers(target).items() if name != "softcap"}
    results = check_attention(*inputs(target), **options)
    assert results["d_bias"].dtype == results["d_sinks"].dtype == dtype


@on(EACH_DEVICE)
def test_strided_bias(target):
    transposed = target.randn(K_LEN, Q_LEN + 1).T[1:]
    check_attention(*inputs(target), bias=transposed)
    check_attention(*inputs(target), bias=transposed.expand(2, HEADS, Q_LEN, K_LEN))
    check_attention(*target.qkv(65, 131), bias=target.randn(2, 2, 65, 132)[..., 1:])


@on(USUAL)
@pytest.mark.parametrize("softcap", [None, 5.0])
def test_bias_of_minus_infinity_hides_keys(target, softcap):
    bias = target.randn(Q_LEN, K_LEN).masked_fill(target.booleans(0.3, Q_LEN, K_LEN), -torch.inf)
    bias[7] = bias[20, :200] = bias[21, 60:] = -torch.inf
    results = check_attention(*inputs(target), bias=bias, softcap=softcap)
    assert_zero(results["out"][:, 7], results["d_bias"][bias.isinf()])


@on(EACH_DEVICE)
def test_bias_that_pads_with_the_lowest_finite_value(target):
    bias = target.randn(K_LEN, dtype=torch.float32)
    bias[:140] = bias[260:] = torch.finfo(torch.float32).min
    check_attention(*inputs(target), bias=bias)


@on(USUAL)
def test_a_row_with_only_a_sink(target):
    sinks = target.randn(2, dtype=target.lse_dtype)
    d_lse = target.randn(2, 300, 2, dtype=target.lse_dtype)
    results = check_attention(*target.qkv(300, 40), d_lse=d_lse, causal=True, sinks=sinks)
    assert_zero(results["out"][:, :260])
    torch.testing.assert_close(results["lse"][:, :260], sinks.expand(2, 260, 2))


@on(EACH_DEVICE)
def test_extreme_sinks(target):
    sinks = torch.tensor([-torch.inf, -200, 200, 0], device=target.device)
    check_attention(*target.qkv(200, 130, heads=4), causal=True, sinks=sinks)


@on(USUAL)
def test_loss_made_from_lse_alone(target):
    q, k, v = inputs(target)
    d_lse = random_d_lse(target)
    results = run_attention(q, k, v, None, d_lse, causal=True)
    Expected(q, k, v, None, d_lse, causal=True).check(results)
    assert_zero(results["d_v"])


@on(EACH_DEVICE)
def test_lse_gradient_with_any_strides_and_on_empty_rows(target):
    q, k, v = target.qkv(200, 130)
    transposed = target.randn(2, 2, 200, dtype=target.lse_dtype).mT
    for d_lse in (transposed, transposed[0, 0, 0].expand(2, 200, 2)):
        check_attention(q, k, v, d_lse=d_lse, causal=True)


@on([Target("cpu", "fp64", 3)])
def test_gradients_match_finite_differences(target):
    def call(q, k, v, bias, sinks):
        options = {"softcap": 1.5, "alibi_slopes": [0.5, 0.1], "dropout_p": 0.3, "seed": 5}
        return attnkit.attention(q, k, v, bias=bias, sinks=sinks, return_lse=True, **options)

    arrays = *target.qkv(3, 4, batch=1, kv_heads=1), target.randn(3, 4), target.randn(2)
    assert torch.autograd.gradcheck(call, [x.requires_grad_() for x in arrays])


@on(EACH_DEVICE)
def test_explicit_backward(target):
    q, k, v = inputs(target)
    d_out, d_lse, options = random_d_out(q, v), random_d_lse(target), modifiers(target)
    out, lse = attnkit.attention(q, k, v, return_lse=True, **options)
    arguments = d_out, q, k, v, out, lse
    expected = Expected(q, k, v, d_out, d_lse, **options)
    gradients = attnkit.attention_backward(*arguments, d_lse=d_lse, **options)
    expected.check(dict(zip(["d_q", "d_k", "d_v"], gradients, strict=True)))
    gradients = attnkit.attention_backward(
        *arguments, d_lse=d_lse, return_modifier_grads=True, **options
    )
    expected.check(dict(zip(["d_q", "d_k", "d_v", "d_bias", "d_sinks"], gradients, strict=True)))


@on(ONE_CPU)
def test_modifier_gradients_on_numpy_arrays(target):
    tensors = inputs(target)
    d_out, bias = random_d_out(tensors[0], tensors[2]), target.randn(K_LEN)
    q, k, v = (x.numpy() for x in tensors)
    out, lse = attnkit.attention(q, k, v, bias=bias.numpy(), return_lse=True)
    *_, d_bias, d_sinks = attnkit.attention_backward(
        d_out.numpy(), q, k, v, out, lse, bias=bias.numpy(), return_modifier_grads=True
    )
    assert d_sinks is None
    Expected(*tensors, d_out, bias=bias).check({"d_bias": torch.from_numpy(d_bias)})


@on(ONE_CPU)
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"softcap": 0.0}, ValueError, "softcap: expected a positive, finite number, got 0"),
        ({"softcap": np.inf}, ValueError, "softcap: expected a positive, finite number"),
        ({"alibi_slopes": [1.0] * 3}, ValueError, "[batch, heads] = [2, 2], got shape [3]"),
        ({"alibi_slopes": torch.ones(2, requires_grad=True)}, NotImplementedError, "no gradient"),
        ({"bias": torch.ones(9, 7)}, ValueError, "bias: expected a shape that broadcasts to"),
        ({"bias": torch.ones(7, 9).bool()}, TypeError, "bias: expected dtype float16"),
        ({"sinks": torch.ones(2, 1)}, ValueError, "sinks: expected shape [heads] = [2], got"),
        ({"dropout_p": 1.0}, ValueError, "dropout_p: expected a probability in [0, 1), got 1"),
        ({"dropout_p": -0.1}, ValueError, "dropout_p: expected a probability"),
        ({"dropout_p": np.nan}, ValueError, "dropout_p: expected a probability"),
        ({"seed": 1.5}, TypeError, "seed: expected an integer, got float"),
    ],
)
def test_malformed_modifiers(target, options, error, message):
    with pytest.raises(error, match=re.escape(message)):
        attnkit.attention(*target.qkv(7, 9), **options)


@on(ONE_CPU)
@pytest.mark.parametrize(
    ("name", "spoil", "error", "message"),
    [
        ("d_out", lambda x: x[:, 1:], ValueError, "d_out: expected shape [2, 7, 2, 64], got"),
        ("out", torch.Tensor.half, TypeError, "out: expected dtype float32 like q, got float16"),
        ("lse", lambda x: x.mT, ValueError, "lse: expected shape [2, 7, 2], got shape [2, 2, 7]"),
        ("d_lse", torch.Tensor.double, TypeError, "d_lse: expected dtype float32, got float64"),
    ],
)
def test_malformed_backward_arguments(target, name, spoil, error, message):
    q, k, v = target.qkv(7, 9)
    out, lse = attnkit.attention(q, k, v, return_lse=True)
    arrays = {"d_out": out, "out": out, "lse": lse, "d_lse": lse}
    with pytest.raises(error, match=re.escape(message)):
        attnkit.attention_backward(q=q, k=k, v=v, **arrays | {name: spoil(arrays[name])})


@on(ONE_GPU)
def test_bias_on_the_wrong_device(target):
    with pytest.raises(ValueError, match="bias: expected device cuda:0 like q, got cpu"):
        attnkit.attention(*target.qkv(7), bias=torch.zeros(7, 7))
