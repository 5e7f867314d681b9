"""`scaled_dot_product_attention` beside PyTorch's own in fp64, and beside the reference."""

import inspect

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.attention.bias import causal_lower_right, causal_upper_left

import targets
from attnkit import scaled_dot_product_attention as sdpa
from attnkit._ops.attention import Attention
from checking import Expected, random_d_out
from graphs import capture


def normal(*shape):
    return torch.randn(shape, dtype=torch.float64, requires_grad=True)


def inputs(q=(2, 4), k=None, v=None, *, q_len=5, k_len=7, dim=8, v_dim=6):
    """Takes the leading axes of each."""
    k = q if k is None else k
    v = k if v is None else v
    return normal(*q, q_len, dim), normal(*k, k_len, dim), normal(*v, k_len, v_dim)


def check_like_pytorch(q, k, v, mask=None, *, their_mask=None, **options):
    leaves = [q, k, v, mask] if mask is not None and mask.requires_grad else [q, k, v]
    with sdpa_kernel(SDPBackend.MATH):
        expected = functional.scaled_dot_product_attention(
            q, k, v, mask if their_mask is None else their_mask, **options
        )
    out = sdpa(q, k, v, mask, **options)
    d_out = torch.randn_like(expected)
    torch.testing.assert_close(out, expected, rtol=1e-10, atol=1e-10)
    torch.testing.assert_close(
        torch.autograd.grad(out, leaves, d_out),
        torch.autograd.grad(expected, leaves, d_out, materialize_grads=True),
        rtol=1e-10,
        atol=1e-10,
    )
    return out


def test_the_signature_is_pytorchs():
    theirs = torch.ops.aten.scaled_dot_product_attention.default._schema.arguments
    assert [(x.name, x.default) for x in inspect.signature(sdpa).parameters.values()] == [
        (x.name, x.default_value if x.has_default_value() else inspect.Parameter.empty)
        for x in theirs
    ]


@targets.on([targets.Target("cpu", "bf16", 64), *targets.EACH_DEVICE])
@pytest.mark.parametrize("form", ["causal", "boolean", "additive", "shared keys"])
def test_against_the_reference(target, form):
    q, k, v = target.qkv(70, 150, heads=4, kv_heads=2)
    visible, bias = target.booleans(0.5, 2, 1, 70, 150), target.randn(4, 70, 150)
    ours, reference = {
        "causal": ({"is_causal": True}, {"sees": lambda at: at.j <= at.i}),
        "boolean": ({"attn_mask": visible}, {"sees": lambda at: visible}),
        "additive": ({"attn_mask": bias.requires_grad_()}, {"bias": bias}),
        "shared keys": ({"scale": 0.07}, {"scale": 0.07}),
    }[form]
    leaves = {"d_q": q, "d_k": k, "d_v": v} | ({"d_bias": bias} if form == "additive" else {})
    arrays = [x.requires_grad_().transpose(1, 2) for x in (q, k, v)]
    if form == "shared keys":
        arrays[1:] = (x[0] for x in arrays[1:])
        k, v = (x[:1].expand_as(x) for x in (k, v))
        del leaves["d_k"], leaves["d_v"]
    d_out = random_d_out(q, v)

    out = sdpa(*arrays, enable_gqa=True, **ours).transpose(1, 2)
    gradients = torch.autograd.grad(out, list(leaves.values()), d_out)
    results = {"out": out.detach()} | dict(zip(leaves, gradients, strict=True))
    Expected(q, k, v, d_out, **reference).check(results)


LEADING_AXES = [
    ((), (), ()),
    ((3,), (3,), (3,)),
    ((2, 3), (2, 3), (2, 3)),
    ((2, 3, 2), (2, 3, 2), (2, 3, 2)),
    ((2, 1, 3, 2), (2, 1, 3, 2), (2, 1, 3, 2)),
    ((2, 3), (1, 3), (1, 3)),
    ((1, 3), (2, 3), (2, 3)),
    ((2, 3), (2, 1), (2, 1)),
    ((2, 1), (2, 3), (2, 3)),
    ((2, 3), (2, 1), (1, 3)),
    ((1, 1), (1, 1), (2, 3)),
    ((2, 3), (), (3,)),
    ((), (2, 3), ()),
    ((2, 1, 4), (3, 1), (2, 3, 4)),
]


@pytest.mark.parametrize("leading", LEADING_AXES, ids=str)
def test_leading_axes_broadcast(leading):
    check_like_pytorch(*inputs(*leading), is_causal=True)


@pytest.mark.parametrize(
    "leading",
    [
        ((2, 6), (2, 2)),
        ((2, 6), (2, 1)),
        ((6,), (3,)),
        ((2, 2, 6), (2, 1, 3)),
        ((2, 12), (2, 2), (2, 3)),
    ],
    ids=str,
)
def test_grouped_heads(leading):
    check_like_pytorch(*inputs(*leading), enable_gqa=True)


@pytest.mark.parametrize(("q_len", "k_len"), [(6, 6), (3, 9), (9, 3), (1, 5)])
def test_causal_alignments(q_len, k_len):
    arrays = inputs(q_len=q_len, k_len=k_len)
    ones = torch.ones(q_len, k_len, dtype=torch.bool)
    check_like_pytorch(*arrays, is_causal=True)
    check_like_pytorch(*arrays, causal_upper_left(q_len, k_len), their_mask=ones.tril())
    if q_len <= k_len:
        bias = causal_lower_right(q_len, k_len)
    else:
        with pytest.warns(UserWarning, match="Lower right"):
            bias = causal_lower_right(q_len, k_len)
    check_like_pytorch(*arrays, bias, their_mask=ones.tril(k_len - q_len))


@pytest.mark.parametrize(
    ("leading", "shape"),
    [
        *(((2, 4), s) for s in [(), (7,), (5, 1), (5, 7), (4, 5, 7), (2, 1, 1, 7), (2, 4, 5, 7)]),
        *(
            ((2, 3, 4), s)
            for s in [(7,), (4, 5, 7), (3, 1, 5, 7), (2, 1, 4, 5, 7), (2, 3, 1, 1, 7)]
        ),
        ((), (5, 7)),
        ((3,), (3, 1, 7)),
    ],
    ids=str,
)
def test_masks_broadcast(leading, shape):
    hidden = torch.rand(shape) < 0.3
    check_like_pytorch(*inputs(leading), ~hidden)
    bias = normal(*shape).detach().masked_fill(hidden, -torch.inf)
    check_like_pytorch(*inputs(leading), bias.requires_grad_())


def test_a_row_that_sees_nothing_is_zero():
    visible = torch.arange(5)[:, None].expand(5, 7) != 2
    for mask in (visible, visible.double().log()):
        assert not check_like_pytorch(*inputs(), mask)[:, :, 2].any()


@pytest.mark.parametrize("scale", [0.0, -0.7, 2])
def test_scale(scale):
    check_like_pytorch(*inputs(), scale=scale)


@pytest.mark.parametrize(
    "sizes",
    [
        {"q": (0, 4)},
        {"q": (2, 0)},
        {"q": (2, 0), "k": (2, 1)},
        {"q": (2, 0, 4), "k": (1, 4)},
        {"q_len": 0},
        {"k_len": 0},
        {"dim": 0},
        {"v_dim": 0},
    ],
    ids=str,
)
def test_empty_sizes(sizes):
    q, k, v = inputs(**sizes)
    check_like_pytorch(q, k, v, is_causal=True)
    check_like_pytorch(q, k, v, normal(*q.shape[:-1], k.shape[-2]))
    check_like_pytorch(q, k, v, torch.rand(k.shape[-2]) < 0.7)


def test_dropping_everything():
    assert not check_like_pytorch(*inputs(), normal(5, 7), dropout_p=1.0).any()


def test_dropout_follows_pytorchs_generator():
    q, k, _ = inputs(q_len=64, k_len=64)
    identity = torch.eye(64, dtype=q.dtype)
    with torch.random.fork_rng(devices=[]):
        weights = sdpa(q, k, identity, None, 0.25)
    kept = weights != 0
    assert 0.72 < kept.double().mean() < 0.78
    torch.testing.assert_close(weights, (q @ k.mT * 8**-0.5).softmax(-1) * kept / 0.75)
    assert torch.equal(sdpa(q, k, identity, None, 0.25), weights)
    assert not torch.equal(sdpa(q, k, identity, None, 0.25), weights)


@pytest.mark.parametrize(
    ("leading", "mask_shape"),
    [
        (((2, 4), (2, 2)), (2, 1, 5, 7)),
        (((2, 4), (1, 1)), (5, 7)),
        (((4,), (4,)), (5, 7)),
        (((2, 3, 4), (2, 3, 2)), (4, 5, 7)),
    ],
    ids=str,
)
def test_nothing_is_copied(monkeypatch, leading, mask_shape):
    given, seen = [*inputs(*leading), normal(*mask_shape)], []

    def watched(call, name, inputs, others, invoke=Attention.invoke):
        seen.extend([*(inputs[x] for x in ("q", "k", "v", "bias")), others["out"]])
        invoke(call, name, inputs, others)

    monkeypatch.setattr(Attention, "invoke", watched)
    out = sdpa(*given, enable_gqa=True)
    assert [x.data_ptr() for x in seen] == [x.data_ptr() for x in (*given, out)]


@pytest.mark.parametrize("leading", [((2, 3), (2, 3)), ((2, 1, 3), (2, 1))], ids=str)
def test_numpy_arrays(leading):
    arrays = [*(x.detach() for x in inputs(*leading)), torch.rand(5, 7) < 0.7]
    out = sdpa(*(x.numpy() for x in arrays))
    assert isinstance(out, np.ndarray)
    np.testing.assert_allclose(out, functional.scaled_dot_product_attention(*arrays), atol=1e-10)


@targets.on(targets.ONE_GPU)
def test_in_a_cuda_graph(target):
    q, k, v = (x.transpose(1, 2) for x in target.qkv(100, 200))
    visible = target.booleans(0.5, 100, 200)
    graph, out = capture(lambda: sdpa(q, k, v, visible))
    visible.logical_not_()
    graph.replay()
    assert torch.equal(out, sdpa(q, k, v, visible))


BAD_CALLS = [
    (TypeError, "query: expected a tensor", {"query": [[1.0]]}),
    (ValueError, "query: expected axes", {"query": normal(8)}),
    (ValueError, "key: expected head dimension 8", {"key": normal(2, 4, 7, 9)}),
    (ValueError, "value: expected length 7", {"value": normal(2, 4, 8, 6)}),
    (ValueError, "axes that broadcast", {"query": normal(3, 4, 5, 8)}),
    (ValueError, "enable_gqa", {"query": normal(2, 8, 5, 8)}),
    (ValueError, "key: expected a head count", {"query": normal(2, 6, 5, 8), "enable_gqa": True}),
    (TypeError, "expected dtype float64", {"key": normal(2, 4, 7, 8).float()}),
    (TypeError, "attn_mask: expected a tensor", {"attn_mask": True}),
    (TypeError, "attn_mask: expected a boolean or float", {"attn_mask": torch.ones(5, 7).int()}),
    (ValueError, "attn_mask: expected a shape", {"attn_mask": normal(7, 5)}),
    (ValueError, "attn_mask: expected a shape", {"attn_mask": normal(1, 2, 4, 5, 7)}),
    (ValueError, "attn_mask: expected None", {"attn_mask": normal(5, 7), "is_causal": True}),
    (ValueError, "attn_mask: expected a causal bias", {"attn_mask": causal_upper_left(5, 6)}),
    (ValueError, "dropout_p", {"dropout_p": 1.5}),
    (ValueError, "dropout_p", {"dropout_p": -0.1}),
    (ValueError, "dropout_p", {"dropout_p": torch.nan}),
    (ValueError, "scale", {"scale": torch.inf}),
]


@pytest.mark.parametrize(("error", "message", "changes"), BAD_CALLS)
def test_bad_calls(error, message, changes):
    with pytest.raises(error, match=message):
        sdpa(**dict(zip(("query", "key", "value"), inputs(), strict=True)) | changes)
