"""torch.func's vmap and grad, and batched cotangents, against loops and the plain formula."""

import pytest
import torch
from torch import func
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map

import attnkit
from attnkit import masks
from checking import Expected
from compiling import compiled, fresh_compiler  # noqa: F401
from targets import EACH_DEVICE, on
from transform_cases import CASES, FP64, assert_same, like

MAPPED = 3


def gradient_of(function, count):
    return func.grad(lambda *x: function(*x).sin().sum(), tuple(range(count)))


def in_a_loop(function, dims, *arrays):
    def slices(at):
        return [
            x if dim is None else x.select(dim, at) for x, dim in zip(arrays, dims, strict=True)
        ]

    return tree_map(lambda *x: torch.stack(x), *(function(*slices(at)) for at in range(MAPPED)))


class Calls(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.count += operator.namespace == "attnkit"
        return operator(*args, **(kwargs or {}))


@on([FP64])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("mapped", ["all", "first", "last"])
def test_results_and_gradients_of_each_slice(target, name, mapped):
    case = CASES[name](target)
    count = len(case.arrays)
    places = {"all": range(count), "first": [0], "last": [count - 1]}[mapped]
    dims = tuple(1 if at in places else None for at in range(count))
    arrays = [
        x if dim is None else like([x], MAPPED)[0].movedim(0, dim)
        for x, dim in zip(case.arrays, dims, strict=True)
    ]

    def derived(function):
        mapped = func.vmap(function, dims)
        of_each = func.vmap(gradient_of(function, count), dims)
        return mapped(*arrays), of_each(*arrays), gradient_of(mapped, count)(*arrays)

    assert_same(derived(case.ours), derived(case.plain))


@on(EACH_DEVICE)
def test_per_sample_gradients_take_one_call_each_way(target):
    q, k, v = target.qkv(70, batch=5)
    d_out, visible = torch.randn_like(q), target.booleans(0.8, 5, 70, 70)

    def loss(q, k, v, visible, d_out):
        return (attnkit.attention(q[None], k[None], v[None], mask=visible) * d_out).sum()

    with Calls() as calls:
        gradients = func.vmap(func.grad(loss, (0, 1, 2)))(q, k, v, visible, d_out)
    assert calls.count == 2
    expected = Expected(q, k, v, d_out, sees=lambda _: visible[:, None])
    expected.check(dict(zip(("d_q", "d_k", "d_v"), gradients, strict=True)))


@on([FP64])
@pytest.mark.parametrize("batch", [1, 2])
@pytest.mark.parametrize("kind", ["documents", "row_ends", "prefix_lm", "selected", "bias"])
def test_mapped_masks_and_biases_of_each_rank(target, batch, kind):
    q, k, v = target.qkv(7, batch=batch)
    shapes = {
        "documents": [(7,), (batch, 7)],
        "row_ends": [(7,), (batch, 7), (batch, 2, 7), (1, 2, 7)],
        "prefix_lm": [(), (batch,)],
        "selected": [(1, 1, 7, 3), (batch, 2, 7, 3)],
        "bias": [(7,), (2, 7, 7), (batch, 1, 7, 7)],
    }[kind]

    def attend(q, x):
        own = {"bias": x.double()} if kind == "bias" else {"mask": getattr(masks, kind)(x)}
        return attnkit.attention(q, k, v, **own)

    for shape in shapes:
        queries, values = like([q], MAPPED)[0], target.randint(0, 5, MAPPED, *shape)
        for dims, arrays in [((0, 0), (queries, values)), ((0, None), (queries, values[0]))]:
            assert_same(func.vmap(attend, dims)(*arrays), in_a_loop(attend, dims, *arrays))


def other_operations(target):
    q, k, v = target.qkv(7)
    gate, state = -target.randn(2, 7, 2).abs(), target.randn(2, 2, 6, 6)
    weights = target.randn(5, 2, 6)
    return {
        "linear": (
            lambda q, k, v, slope: attnkit.linear_attention(q, k, v, slope=slope.abs())[0],
            (q, k, v, target.randn(2)),
        ),
        "delta": (
            lambda q, k, v, gate, state: attnkit.delta_attention(
                q, k, v, gate.sigmoid(), log_gate=-gate.abs(), state=state, normalize_qk=True
            )[1],
            (q, k, v, gate, state),
        ),
        "mla": (attnkit.mla_attention, (q, target.randn(2, 7, 5), weights, weights.flip(0))),
        "merge": (lambda a, b, x, y: attnkit.merge([a, b], [x, y])[0], (q, k, gate, gate.cos())),
    }


@on([FP64])
@pytest.mark.parametrize("name", ["linear", "delta", "mla", "merge"])
@pytest.mark.parametrize("count", [1, 9])
def test_the_other_operations(target, name, count):
    function, arrays = other_operations(target)[name]
    dims = tuple(0 if at < count else None for at in range(len(arrays)))
    arrays = [*like(arrays[:count], MAPPED), *arrays[count:]]

    def by_autograd(*arrays):
        leaves = [x.clone().requires_grad_() for x in arrays]
        return torch.autograd.grad(function(*leaves).sin().sum(), leaves)

    assert_same(func.vmap(function, dims)(*arrays), in_a_loop(function, dims, *arrays))
    found = func.vmap(gradient_of(function, len(arrays)), dims)(*arrays)
    assert_same(found, in_a_loop(by_autograd, dims, *arrays))


@on([FP64])
def test_operations_without_gradients(target):
    q, k, v = target.qkv(4)
    queries, lengths = like([q], MAPPED)[0], target.indices([2, 4])
    for function in (
        lambda q: attnkit.attention_with_cache(q, k, v, lengths),
        lambda q: attnkit.attention_with_cache(q, k, v, lengths, block_table=[[1], [0]]),
        lambda q: attnkit.top_keys(q, k[:, :, 0], v[..., 0], 2),
        lambda q: attnkit.attention(q, k, v, return_max_logit=True),
    ):
        assert_same(func.vmap(function)(queries), in_a_loop(function, [0], queries))
    with pytest.raises(NotImplementedError, match="q: requires a gradient"):
        gradient_of(lambda q: attnkit.attention_with_cache(q, k, v, lengths), 1)(q)
    with pytest.raises(NotImplementedError, match=r"no torch\.func transform"):
        func.vmap(lambda q: attnkit.attention_with_cache(q, k, v, [0, 0], k=q, v=q))(queries)


@on([FP64])
def test_nested_and_empty_maps(target):
    case = CASES["modified"](target)
    arrays = like(case.arrays, 2, MAPPED)
    assert_same(*(func.vmap(func.vmap(f))(*arrays) for f in (case.ours, case.plain)))
    shape = case.ours(*case.arrays).shape
    assert func.vmap(case.ours)(*like(case.arrays, 0)).shape == (0, *shape)


@on(EACH_DEVICE)
def test_dropout_follows_the_randomness_of_the_map(target):
    x = target.qkv(9)[0]

    def mapped(randomness):
        attend = func.vmap(
            lambda x: attnkit.attention(x, x, x, dropout_p=0.5), randomness=randomness
        )
        return attend(torch.stack([x, x]))

    assert torch.equal(*mapped("same"))
    assert not torch.equal(*mapped("different"))
    with pytest.raises(RuntimeError, match="randomness"):
        mapped("error")


def with_vmap(out, leaves, cotangents):
    return func.vmap(lambda d: torch.autograd.grad(out, leaves, d, retain_graph=True))(cotangents)


def with_the_flag(out, leaves, cotangents):
    return torch.autograd.grad(out, leaves, cotangents, is_grads_batched=True, retain_graph=True)


@on([FP64])
@pytest.mark.parametrize("pull_back", [with_vmap, with_the_flag])
@pytest.mark.parametrize("name", [*CASES, "fast", "drop_in", "watched", "linear", "mla", "merge"])
def test_batched_cotangents(target, name, pull_back):
    def watched(*x):
        with Calls():
            return attnkit.attention(*x)

    functions = {"fast": attnkit.attention, "drop_in": attnkit.scaled_dot_product_attention}
    if name in CASES:
        case = CASES[name](target)
        function, arrays = case.ours, case.arrays
    else:
        of_attention = functions.get(name, watched), target.qkv(7)
        function, arrays = other_operations(target).get(name, of_attention)
    leaves = [x.requires_grad_() for x in arrays]
    out = function(*leaves)
    (cotangents,) = like([out], MAPPED)
    expected = in_a_loop(lambda d: torch.autograd.grad(out, leaves, d, True), [0], cotangents)
    assert_same(pull_back(out, leaves, cotangents), expected)


@on([FP64])
def test_batched_cotangents_see_a_latent_mask_as_the_forward_did(target):
    function, arrays = other_operations(target)["mla"]
    leaves, ends = [x.requires_grad_() for x in arrays], target.randint(1, 8, 7)
    out = function(*leaves, mask=masks.row_ends(ends))
    (cotangents,) = like([out], MAPPED)
    expected = in_a_loop(lambda d: torch.autograd.grad(out, leaves, d, True), [0], cotangents)
    ends.numpy()[:] = 1
    assert_same(with_vmap(out, leaves, cotangents), expected)


@on([FP64])
@pytest.mark.parametrize("name", ["causal", "masked"])
def test_compiled(target, name):
    case = CASES[name](target)
    arrays = like(case.arrays, MAPPED)
    found = compiled(func.vmap(gradient_of(case.ours, 3)))(*arrays)
    assert_same(found, func.vmap(gradient_of(case.plain, 3))(*arrays))
