"""Forward-mode and second derivatives in PyTorch, against those of the plain formula."""

import contextlib

import pytest
import torch
from torch import func
from torch.autograd import forward_ad, functional
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as stock
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode

import attnkit
from attnkit import masks
from compiling import compiled, fresh_compiler  # noqa: F401
from reference import reference_attention
from targets import CPU, ONE_GPU, on
from transform_cases import CASES, FP64, assert_same, like

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit.script")


def loss_of(function):
    return lambda *arrays: function(*arrays).sin().sum()


def gradient_of(function, arrays):
    return func.grad(loss_of(function), tuple(range(len(arrays))))


def dot(first, second):
    return sum((x * y).sum() for x, y in zip(first, second, strict=True))


def dual(function, arrays, tangents):
    with forward_ad.dual_level():
        return forward_ad.unpack_dual(function(*map(forward_ad.make_dual, arrays, tangents)))[1]


def penalty(function, arrays, tangents):
    leaves = [x.clone().requires_grad_() for x in arrays]
    gradients = torch.autograd.grad(loss_of(function)(*leaves), leaves, create_graph=True)
    return torch.autograd.grad(dot(gradients, gradients), leaves)


def penalty_under_a_mode(function, arrays, tangents):
    with FlopCounterMode(display=False):
        return penalty(function, arrays, tangents)


def penalty_in_a_checkpoint(function, arrays, tangents):
    return penalty(lambda *x: checkpoint(function, *x, use_reentrant=False), arrays, tangents)


def of_a_tangent(function, arrays, tangents):
    def moved(*both):
        return func.jvp(function, both[: len(arrays)], both[len(arrays) :])[1]

    return gradient_of(moved, arrays + tangents)(*arrays, *tangents)


def grad_of_grad(function, arrays, tangents):
    along = lambda *x: dot(gradient_of(function, arrays)(*x), tangents)  # noqa: E731
    return gradient_of(along, arrays)(*arrays)


DERIVATIVES = {
    "jvp": func.jvp,
    "dual": dual,
    "one_tangent": lambda f, x, t: func.jvp(lambda k: f(x[0], k, *x[2:]), x[1:2], t[1:2]),
    "jvp_by_two_backwards": functional.jvp,
    "penalty": penalty,
    "penalty_under_a_mode": penalty_under_a_mode,
    "penalty_in_a_checkpoint": penalty_in_a_checkpoint,
    "grad_of_grad": grad_of_grad,
    "jvp_of_grad": lambda f, x, t: func.jvp(gradient_of(f, x), x, t),
    "grad_of_jvp": of_a_tangent,
    "hvp_by_three_backwards": lambda f, x, t: functional.hvp(loss_of(f), x, t),
}


@on([FP64])
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("derivative", DERIVATIVES)
def test_each_order_of_the_two_modes(target, name, derivative):
    case, derive = CASES[name](target), DERIVATIVES[derivative]
    tangents = like(case.arrays)
    assert_same(*(derive(f, case.arrays, tangents) for f in (case.ours, case.plain)))


@on([FP64])
@pytest.mark.parametrize("name", ["causal", "modified"])
def test_whole_jacobians_and_hessians(target, name):
    case = CASES[name](target)
    q, k, *others = case.arrays

    def matrices(function):
        def small(row):
            return function(q * row, k + row, *others)

        row, loss = q[0, 0, 0], loss_of(small)
        return (
            func.jacfwd(small)(row),
            func.hessian(loss)(row),
            func.jacrev(func.jacrev(loss))(row),
            func.jacrev(func.jacfwd(loss))(row),
            functional.hessian(loss, row, vectorize=True),
            functional.jacobian(small, row, vectorize=True, strategy="forward-mode"),
        )

    assert_same(matrices(case.ours), matrices(case.plain))


@on([FP64])
@pytest.mark.parametrize("derivative", DERIVATIVES)
@pytest.mark.parametrize("given", ["is_causal", "booleans", "floats", "keys_as_values"])
def test_the_drop_in(target, derivative, given):
    arrays = tuple(x.transpose(1, 2) for x in target.qkv(7, 9))
    options = {
        "is_causal": {"is_causal": True},
        "booleans": {"attn_mask": target.booleans(0.7, 7, 9).index_fill(1, torch.tensor(0), True)},
        "floats": {"attn_mask": target.randn(7, 9)},
    }.get(given, {})
    tangents = like(arrays)

    def derived(attend):
        def function(q, k, v):
            return (
                attend(q, k, k, **options) * v.sum() if not options else attend(q, k, v, **options)
            )

        return DERIVATIVES[derivative](function, arrays, tangents)

    with sdpa_kernel(SDPBackend.MATH):
        assert_same(derived(attnkit.scaled_dot_product_attention), derived(stock))


@on([x for x in CPU if x.dtype_name != "fp64"])
@pytest.mark.parametrize("derivative", ["jvp", "penalty"])
def test_narrower_dtypes(target, derivative):
    arrays = target.qkv(150, 200, heads=4, kv_heads=2)
    tangents = like(arrays)

    def derived(function, dtype):
        cast = [tuple(x.to(dtype) for x in each) for each in (arrays, tangents)]
        return DERIVATIVES[derivative](function, *cast)

    def plain(*x):
        return reference_attention(*x, causal=True)[0]

    found = derived(lambda *x: attnkit.attention(*x, causal=True), target.dtype)
    results = zip(found, derived(plain, target.dtype), derived(plain, torch.float64), strict=True)
    for ours, rounded, exact in results:
        assert ours.dtype == target.dtype
        assert (ours - exact).norm() <= (2 if ours.itemsize == 2 else 4) * (rounded - exact).norm()


@on([FP64])
@pytest.mark.parametrize("derivative", ["jvp", "jvp_of_grad", "grad_of_grad"])
def test_compiled(target, derivative):
    case, derive = CASES["masked"](target), DERIVATIVES[derivative]
    tangents = like(case.arrays)
    found = compiled(lambda x, t: derive(case.ours, x, t))(case.arrays, tangents)
    assert_same(found, derive(case.plain, case.arrays, tangents))


@on([FP64])
def test_a_second_derivative_sees_the_mask_as_the_forward_did(target):
    arrays, ends = target.qkv(7), target.randint(1, 8, 7)

    def then_changed(*x):
        own = ends.clone()
        out = attnkit.attention(*x, mask=masks.row_ends(own))
        own.numpy()[:] = 1
        return out

    def plain(*x):
        return reference_attention(*x, sees=lambda at: at.j < ends[:, None])[0]

    assert_same(penalty(then_changed, arrays, None), penalty(plain, arrays, None))


def along_ones(function):
    return lambda x: func.jvp(function, (x,), (torch.ones_like(x),))[1]


def twice_along_a_cotangent(function, x):
    pull_back = func.vjp(function, x)[1]
    return along_ones(lambda y: func.jvp(pull_back, (x[0],), (y,))[1])(x[0])


def backwards(count):
    def derive(function, x):
        x = x.clone().requires_grad_()
        value = function(x)
        for _ in range(count):
            # The second term must not hide a derivative that is missing.
            (value,) = torch.autograd.grad(value.square().sum() + x.sum(), x, create_graph=True)

    return derive


@on([FP64])
@pytest.mark.parametrize(
    ("name", "derive", "complaint"),
    [
        ("attention", backwards(3), "no third"),
        (
            "attention",
            lambda f, x: along_ones(func.grad(loss_of(func.grad(loss_of(f)))))(x),
            "attnkit has no",
        ),
        ("attention", lambda f, x: along_ones(along_ones(f))(x), "of a forward-mode"),
        ("attention", lambda f, x: func.jacfwd(func.jacfwd(f))(x), "of a forward-mode"),
        ("attention", twice_along_a_cotangent, "of a forward-mode"),
        ("linear_attention", backwards(2), "linear_attention has no second"),
        ("linear_attention", lambda f, x: along_ones(f)(x), "linear_attention has no forward"),
        ("linear_attention", lambda f, x: dual(f, [x], [x]), "linear_attention has no forward"),
    ],
)
@pytest.mark.parametrize("watched", [False, True])
def test_what_is_missing_raises(target, name, derive, complaint, watched):
    q, k, v = target.qkv(5)
    mode = FlopCounterMode(display=False) if watched else contextlib.nullcontext()
    with pytest.raises(NotImplementedError, match=complaint), mode:
        derive(lambda x: getattr(attnkit, name)(q, x, v)[0], k)


@on([FP64])
def test_no_tangent_is_dropped(target):
    q, k, v = target.qkv(3)
    lengths, slopes = target.indices([1, 2]), target.randn(2)
    with pytest.raises(NotImplementedError, match="alibi_slopes takes no tangent"):
        along_ones(lambda x: attnkit.attention(q, k, v, alibi_slopes=x))(slopes)
    with pytest.raises(NotImplementedError, match="attention_with_cache has no forward"):
        along_ones(lambda x: attnkit.attention_with_cache(x, k, v, lengths))(q)
    with pytest.raises(NotImplementedError, match="write_cache takes no tangents"):
        along_ones(lambda x: attnkit.write_cache(k, v, x, x, [0, 1, 2]))(q[0])


@on([FP64])
@pytest.mark.parametrize("derivative", ["jvp", "dual"])
def test_an_exported_program_refuses_a_tangent(target, derivative):
    class Model(torch.nn.Module):
        def forward(self, x):
            return attnkit.attention(x, x, x)

    x = target.qkv(3)[:1]
    program = torch.export.export(Model(), x).module()
    with pytest.raises(NotImplementedError, match="attnkit::attention takes no tangents"):
        DERIVATIVES[derivative](program, x, x)
    assert_same(along_ones(lambda y: program(*x) * y)(*x), Model()(*x))


@on(ONE_GPU)
@pytest.mark.parametrize("derive", [backwards(2), lambda f, x: along_ones(f)(x)])
def test_a_gpu_refuses_them(target, derive):
    q, k, v = target.qkv(5)
    with pytest.raises(NotImplementedError, match="derivatives"):
        derive(lambda x: attnkit.attention(q, x, v), k)
