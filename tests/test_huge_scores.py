"""The backward differentiates the weights that the forward used, at any size of score."""

import pytest
import torch

import attnkit
from checking import random_d_out, run_attention
from targets import EACH_DEVICE, GPU_DIMS, INSTRUCTION_SETS, Target, on

WIDE_RANGE = [Target(isa, dtype, 64) for isa in INSTRUCTION_SETS for dtype in ("bf16", "fp32")]
WIDE_RANGE += [Target(backend, "bf16", dim) for backend in ("cuda", "sm80") for dim in GPU_DIMS]
WIDE_RANGE += [Target("cuda", "bf16", 43), *(Target("cuda", "fp32", x) for x in (37, 64, 256))]


def through_autograd(q, k, v, d_out, **options):
    return run_attention(q, k, v, d_out, **options)


def from_lse_alone(q, k, v, d_out, **options):
    out, lse = attnkit.attention(q, k, v, return_lse=True, **options)
    found = attnkit.attention_backward(
        d_out, q, k, v, out, lse, return_modifier_grads=True, **options
    )
    return dict(zip(("d_q", "d_k", "d_v", "d_bias", "d_sinks"), found, strict=True)) | {"out": out}


either_way = pytest.mark.parametrize("run", [through_autograd, from_lse_alone])


def assert_near(got, exact, dtype):
    error = (got.double() - exact).norm() / exact.norm()
    assert error < (2e-2 if dtype.itemsize == 2 else 1e-4)


def differentiate(q, k, v, d_out, to_logits):
    """`to_logits` may add columns, which have no value."""
    leaves = [x.double().requires_grad_() for x in (q, k, v)]
    scores = torch.einsum("bihd,bjhd->bhij", *leaves[:2]) * q.shape[-1] ** -0.5
    weights = to_logits(scores).softmax(-1)[..., : k.shape[1]]
    out = torch.einsum("bhij,bjhd->bihd", weights, leaves[2])
    gradients = torch.autograd.grad(out, leaves, d_out.double())
    return dict(zip(("d_q", "d_k", "d_v"), gradients, strict=True)) | {"out": out.detach()}


def padding_bias(target, fill):
    """Causal, with 100 of 512 tokens of left padding, whose rows hold nothing but `fill`."""
    at = torch.arange(512, device=target.device)
    hidden = (at > at[:, None]) | (at < 100)
    return torch.zeros(512, 512, dtype=target.dtype, device=target.device).masked_fill(hidden, fill)


def under_padding(bias):
    """In fp32 the fill swallows a score, so a padding row's weights are even."""
    is_padding = (bias != 0).all(-1, keepdim=True)
    return lambda scores: torch.where(is_padding, scores - scores.detach(), scores + bias)


@on(WIDE_RANGE)
@either_way
@pytest.mark.parametrize("fill", [-1e9, "lowest"])
def test_rows_of_an_additive_mask_that_hold_only_its_fill(target, run, fill):
    q, k, v = target.qkv(512, batch=1)
    d_out = random_d_out(q, v)
    bias = padding_bias(target, torch.finfo(target.dtype).min if fill == "lowest" else fill)
    results = run(q, k, v, d_out, bias=bias)
    for name, exact in differentiate(q, k, v, d_out, under_padding(bias)).items():
        assert_near(results[name], exact, target.dtype)


def one_hot_inputs(target, q_len, k_len, copies=1):
    """Each query is 1e4 times one key, of which there are `copies`. All keys are equally long."""
    _, k, v = target.qkv(q_len, k_len, batch=1)
    k = torch.nn.functional.normalize(k[:, : k_len // copies].float(), dim=-1) * target.dim**0.5
    chosen = torch.randint(k_len // copies, (q_len,), device=target.device)
    k = (1e4 * k).to(target.dtype)
    return k[:, chosen], k.repeat(1, copies, 1, 1), v


@on(WIDE_RANGE)
@either_way
@pytest.mark.parametrize(("q_len", "k_len", "copies"), [(200, 300, 1), (200, 300, 3), (3, 3000, 3)])
@pytest.mark.parametrize("deterministic", [False, True])
def test_one_hot_rows_scatter_d_out(target, run, q_len, k_len, copies, deterministic):
    q, k, v = one_hot_inputs(target, q_len, k_len, copies)
    d_out = random_d_out(q, v)
    results = run(q, k, v, d_out, deterministic=deterministic)
    exact = differentiate(q, k, v, d_out, lambda scores: scores.float().double())
    for name in ("out", "d_v"):
        assert_near(results[name], exact[name], target.dtype)
    assert results["d_q"].isfinite().all()
    assert results["d_k"].isfinite().all()


@on(WIDE_RANGE)
@either_way
@pytest.mark.parametrize("size", [3e2, 3e3, 3e4])
def test_each_rows_weights_add_up_to_one(target, run, size):
    q, k, v = target.qkv(200, 300, batch=1)
    q[..., 0], k[..., 0] = size / 16 * target.dim**0.5, 16
    d_out = torch.ones_like(random_d_out(q, v))
    mask = attnkit.masks.row_ends(target.randint(1, 300, 200))
    totals = run(q, k, v, d_out, mask=mask)["d_v"].double().sum(1)
    assert_near(totals, torch.full_like(totals, 200), target.dtype)


@on(WIDE_RANGE)
@either_way
@pytest.mark.parametrize("lead", [-2, 0, 4])
def test_a_sink_among_huge_logits(target, run, lead):
    q, k, v = target.qkv(70, 90, batch=1)
    # With a mean, so that the terms of d_sinks cannot cancel.
    q, v, d_out = q * 0, v + 1, random_d_out(q, v) + 1
    bias = torch.full((90,), 2.0**24, device=target.device)
    sinks = torch.full((2,), 2.0**24 + lead, device=target.device)
    results = run(q, k, v, d_out, bias=bias, sinks=sinks)
    leads = torch.full((2,), lead, dtype=torch.float64, device=target.device, requires_grad=True)
    weights = 1 / (90 + leads.exp())
    out = v.double().sum(1, keepdim=True) * weights[:, None]
    assert_near(results["d_sinks"], torch.autograd.grad((out * d_out).sum(), leads)[0], q.dtype)
    d_v = d_out.double().sum(1, keepdim=True) * weights.detach()[:, None]
    assert_near(results["d_v"], d_v.expand_as(v), q.dtype)


@on(WIDE_RANGE)
def test_a_share_of_the_keys_under_the_lse_of_all(target):
    q, k, v = one_hot_inputs(target, 200, 400)
    d_out = random_d_out(q, v)
    out, lse = attnkit.attention(q, k, v, return_lse=True)
    shares = [
        attnkit.attention_backward(d_out, q, k[:, keys], v[:, keys], out, lse)[2]
        for keys in (slice(150), slice(150, None))
    ]
    exact = differentiate(q, k, v, d_out, lambda scores: scores)["d_v"]
    assert_near(torch.cat(shares, 1), exact, target.dtype)


@on(EACH_DEVICE)
def test_packed_sequences(target):
    q, k, v = one_hot_inputs(target, 200, 200)
    d_out, at = random_d_out(q, v), torch.arange(200, device=target.device) < 70
    results = run_attention(k[0], k[0], v[0], d_out[0], cu_seqlens_q=target.offsets([70, 130]))
    exact = differentiate(k, k, v, d_out, lambda x: x.masked_fill(at != at[:, None], -torch.inf))
    assert_near(results["d_v"], exact["d_v"][0], target.dtype)


@on(EACH_DEVICE)
def test_compiled(target):
    q, k, v = target.qkv(512, batch=1)
    d_out, bias = random_d_out(q, v), padding_bias(target, -1e9)
    attend = torch.compile(attnkit.attention, backend="aot_eager", fullgraph=True)
    out, lse = attend(q, k, v.requires_grad_(), bias=bias, return_lse=True)
    assert lse.is_contiguous()
    exact = differentiate(q, k, v.detach(), d_out, under_padding(bias))
    assert_near(torch.autograd.grad(out, v, d_out)[0], exact["d_v"], target.dtype)


@on([Target("cpu", "fp32", 64)])
def test_jax(target):
    jax = pytest.importorskip("jax")
    q, k, v = target.qkv(512, batch=1)
    d_out, bias = random_d_out(q, v), padding_bias(target, -1e9)
    with jax.default_device(jax.devices("cpu")[0]):
        *arrays, upstream, given = (jax.numpy.asarray(x.numpy()) for x in (q, k, v, d_out, bias))
        _, pull_back = jax.vjp(lambda *qkv: attnkit.attention(*qkv, bias=given), *arrays)
        d_v = torch.from_dlpack(pull_back(upstream)[2])
    assert_near(d_v, differentiate(q, k, v, d_out, under_padding(bias))["d_v"], target.dtype)
