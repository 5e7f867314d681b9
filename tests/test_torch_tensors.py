"""PyTorch's other kinds of tensor, jagged and meta, and the layout of the drop-in's result."""

import itertools

import numpy as np
import pytest
import torch
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.nn.functional import scaled_dot_product_attention as stock

import attnkit
from attnkit import masks
from attnkit import scaled_dot_product_attention as sdpa
from checking import Expected
from compiling import compiled, fresh_compiler  # noqa: F401
from targets import EACH_DEVICE, ONE_CPU, USUAL, on
from transform_cases import FP64, assert_same

Q_LENS, K_LENS = [5, 0, 70, 1], [9, 3, 66, 4]


def jagged(values, offsets, lengths=None):
    return torch.nested.nested_tensor_from_jagged(values, offsets, lengths)


@on(EACH_DEVICE)
@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
@pytest.mark.parametrize("k_lens", [None, K_LENS], ids=["self", "cross"])
def test_the_drop_in_takes_jagged_tensors(target, wrap, k_lens):
    of_q = target.offsets(Q_LENS).long()
    of_k = of_q if k_lens is None else target.offsets(k_lens).long()
    arrays = target.packed_qkv(int(of_q[-1]), int(of_k[-1]), heads=4, kv_heads=2)
    leaves = [x.requires_grad_() for x in arrays]
    q, k, v = (jagged(*x) for x in zip(leaves, (of_q, of_k, of_k), strict=True))

    def attend(q, k, v):
        heads_first = (x.transpose(1, 2) for x in (q, k, v))
        # The sum needs both to have the same jagged axis.
        return sdpa(*heads_first, is_causal=True, enable_gqa=True).transpose(1, 2) + q * 0

    out, d_out = wrap(attend)(q, k, v).values(), torch.randn_like(leaves[0])
    found = dict(zip(("d_q", "d_k", "d_v"), torch.autograd.grad(out, leaves, d_out), strict=True))
    options = {"cu_seqlens_q": of_q, "cu_seqlens_k": of_k, "sees": lambda at: at.j <= at.i}
    Expected(*arrays, d_out, **options).check({"out": out.detach(), **found})


@on([FP64])
def test_jagged_tensors_without_heads(target):
    rows = [target.randn(length, 6) for length in (3, 8)]
    x = torch.nested.nested_tensor(rows, layout=torch.jagged)
    assert_same(sdpa(x, x, x).unbind(), [stock(each, each, each) for each in rows])


@on([FP64])
@pytest.mark.parametrize("name", ["attention", "linear_attention", "mla_attention"])
def test_gaps_between_sequences_may_hold_anything(target, name):
    starts, lengths = [1, 6, 6, 12, 20], [4, 0, 6, 3]
    rows = [slice(start, start + length) for start, length in zip(starts, lengths, strict=False)]
    values, weights = torch.full((20, 2, 6), torch.nan, dtype=torch.float64), target.randn(6, 2, 6)
    for own in rows:
        values[own] = torch.randn_like(values[own])
    values.requires_grad_()

    def attend(as_batch):
        x = as_batch(values)
        if name == "mla_attention":
            return attnkit.mla_attention(x, as_batch(values[:, 0]), weights, weights)
        causal = {"causal": True, "return_lse": True} if name == "attention" else {}
        return getattr(attnkit, name)(x, x, x, **causal)[0]

    structure = torch.tensor(starts), torch.tensor(lengths)
    out = attend(lambda x: jagged(x, *structure))
    found = torch.cat([out.values()[own] for own in rows])
    expected = torch.cat([attend(lambda x, own=own: x[None, own])[0] for own in rows])
    assert_same(found, expected)
    assert_same(*(torch.autograd.grad(x.sin().sum(), values) for x in (found, expected)))


@pytest.mark.filterwarnings("ignore:.*nested tensors is in prototype")
def test_jagged_tensors_that_do_not_fit_are_refused():
    values, offsets = torch.randn(5, 2, 8), torch.tensor([0, 2, 5])
    x, other = jagged(values, offsets), jagged(values, torch.tensor([0, 3, 5]))
    heads_first = x.transpose(1, 2)

    strided = torch.nested.nested_tensor([values, values])
    for error, complaint, call in [
        (ValueError, "v: expected the offsets of k", lambda: attnkit.attention(x, x, other)),
        (TypeError, "k: expected a nested", lambda: attnkit.attention(x, values, values)),
        (ValueError, "q: expected the sequence", lambda: attnkit.attention(heads_first, x, x)),
        (ValueError, "cu_seqlens_q", lambda: attnkit.attention(x, x, x, cu_seqlens_q=offsets)),
        (NotImplementedError, "no nested", lambda: attnkit.attention_with_cache(x, x, x, [0, 0])),
        (NotImplementedError, "attn_mask", lambda: sdpa(*[heads_first] * 3, torch.ones(1) > 0)),
        (NotImplementedError, "query: .*jagged", lambda: sdpa(strided, strided, strided)),
        (NotImplementedError, "query: .*jagged", lambda: sdpa(values, heads_first, heads_first)),
    ]:
        with pytest.raises(error, match=complaint):
            call()


@on(EACH_DEVICE)
@pytest.mark.parametrize("options", [{}, {"dropout_p": 1e-9}])
@pytest.mark.parametrize("attend", [attnkit.attention, sdpa])
def test_a_wrapper_among_plain_tensors(target, attend, options):
    q, k, v = target.randn(3, 2, 5, 5, 64)
    found = attend(q, AsyncCollectiveTensor(k), AsyncCollectiveTensor(v), **options)
    assert torch.equal(found, attend(q, k, v, **options))
    visible = AsyncCollectiveTensor(target.booleans(0.5, 2, 5, 5)[1])
    with pytest.raises(TypeError, match="mask: expected a plain tensor"):
        attend(q, k, v, **{"attn_mask" if attend is sdpa else "mask": visible})


META_CALLS = {
    "attention": lambda x: attnkit.attention(x, x, x[..., :4], causal=True),
    "options": lambda x: attnkit.attention(
        x, x, x, mask=masks.row_ends([1] * 5), sinks=[0.0, 1.0], dropout_p=0.5, return_lse=True
    )[1],
    "drop_in": lambda x: sdpa(x, x, x),
    "linear": lambda x: attnkit.linear_attention(x, x, x)[1],
    "delta": lambda x: attnkit.delta_attention(x, x, x, x[..., 0], normalize_qk=True)[0],
    "mla": lambda x: attnkit.mla_attention(x, x[:, :, 0, :5], x[0], x[1]),
    "merge": lambda x: attnkit.merge([x, x], [x[..., 0], x[..., 1]])[0],
    "cache": lambda x: attnkit.attention_with_cache(*[x.detach()] * 3, [5, 5, 5]),
    "top_keys": lambda x: attnkit.top_keys(x, x[:, :, 0], x[..., 0], 2),
}


@pytest.mark.parametrize("name", META_CALLS)
def test_meta_tensors_give_the_shapes_of_real_ones(name):
    def outlines(device):
        x = torch.rand(3, 5, 2, 8, device=device, requires_grad=True)
        out = META_CALLS[name](x)
        results = [out, *(torch.autograd.grad(out.sum(), x) if out.requires_grad else ())]
        assert all(each.device.type == device for each in results)
        return [(each.shape, each.stride(), each.dtype) for each in results]

    assert outlines("meta") == outlines("cpu")


def test_meta_tensors_are_checked():
    x = torch.empty(3, 5, 2, 8, device="meta")
    with pytest.raises(ValueError, match="k: expected"):
        attnkit.attention(x, x[..., :4], x)
    with pytest.raises(ValueError, match="w_up_k: expected"):
        attnkit.mla_attention(x, x[:, :, 0], x[0], x[0])


def stored_as(order, *shape, **kind):
    stored = torch.randn([shape[at] for at in order], **kind)
    return stored.permute(*np.argsort(order))


@on(EACH_DEVICE)
@pytest.mark.parametrize("way", ["inference", "training", "bias", "compiled"])
def test_the_result_has_the_layout_of_the_query(target, way):
    attend = compiled(sdpa) if way == "compiled" else sdpa
    kind = {"dtype": target.dtype, "device": target.device}
    for order in itertools.permutations(range(3)):
        q = stored_as((*order, 3), 2, 3, 5, target.dim, **kind).requires_grad_(way == "training")
        k, v = target.randn(2, 3, 7, target.dim), target.randn(2, 3, 7, 32)
        bias = target.randn(5, 7) if way == "bias" else None
        out = attend(q, k, v, bias)
        assert out.stride() == stored_as((*order, 3), 2, 3, 5, 32).stride()
        assert torch.equal(out, sdpa(q.contiguous(), k, v, bias))


@on(USUAL)
@pytest.mark.parametrize(("q_len", "k_len"), [(1, 300), (20, 20), (100, 700), (300, 300)])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (2, 0, 1, 3)], ids=["heads_first", "tokens_first"])
def test_each_kernel_writes_and_reads_such_a_result(target, q_len, k_len, order):
    q, k, v = target.qkv(q_len, k_len, heads=4, kv_heads=2)
    stored = stored_as(order, 2, 4, q_len, target.dim, dtype=q.dtype, device=q.device)
    leaves = [x.requires_grad_() for x in (stored.copy_(q.transpose(1, 2)), k, v)]
    out = sdpa(stored, k.transpose(1, 2), v.transpose(1, 2), enable_gqa=True).transpose(1, 2)
    d_out = torch.randn_like(q)
    d_q, d_k, d_v = torch.autograd.grad(out, leaves, d_out)
    found = {"out": out.detach(), "d_q": d_q.transpose(1, 2), "d_k": d_k, "d_v": d_v}
    Expected(q, k, v, d_out).check(found)


@on(ONE_CPU)
def test_layouts_of_views_and_of_numpy_arrays(target):
    fused = target.randn(2, 5, 3, 4, 8).permute(2, 0, 3, 1, 4)
    assert sdpa(*fused).stride() == stock(*fused).stride()
    assert sdpa(*fused.numpy()).transpose(0, 2, 1, 3).flags.c_contiguous
    assert sdpa(*fused.contiguous().numpy()).flags.c_contiguous
    assert sdpa(*fused.contiguous()[:, 0]).is_contiguous()
    learned = target.randn(4, 3, 8).expand(2, 4, 3, 8)
    assert sdpa(learned, *fused[1:]).is_contiguous()
