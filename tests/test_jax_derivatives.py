"""Forward mode and second derivatives in JAX, against attention written in jax.numpy in fp64."""

from functools import partial

import numpy as np
import pytest

import attnkit
from attnkit import masks
from jax_bridge import jax, quick_jit

jnp = jax.numpy
B, SQ, SK, H, D = 2, 19, 23, 4, 8


@pytest.fixture(autouse=True)
def in_fp64_on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]), jax.enable_x64():
        yield


def draw(**shapes):
    return {name: jax.device_put(np.random.randn(*shape)) for name, shape in shapes.items()}


def qkv(**others):
    return draw(q=(B, SQ, H, D), k=(B, SK, 2, D), v=(B, SK, 2, 6), **others)


def like(tree):
    return jax.tree.map(lambda x: np.random.randn(*x.shape).astype(x.dtype), tree)


def plain(q, k, v, bias=0.0, sinks=None, softcap=None, visible=True, kept=1.0):
    """(out, lse). A row that sees no key needs a sink."""
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = jnp.einsum("...ihd,...jhd->...hij", q, k) * q.shape[-1] ** -0.5
    scores = softcap * jnp.tanh(scores / softcap) if softcap else scores
    weights = jnp.exp(scores + bias) * visible
    total = weights.sum(-1) + (0 if sinks is None else jnp.exp(sinks)[:, None])
    out = jnp.einsum("...hij,...jhd->...ihd", weights * kept / total[..., None], v)
    return out, jnp.log(total).swapaxes(-1, -2)


def ours(**options):
    return lambda x: attnkit.attention(**x, return_lse=True, **options)


def theirs(**options):
    return lambda x: plain(**x, **options)


def loss_of(function):
    return lambda x: sum(jnp.sin(y).sum() for y in jax.tree.leaves(function(x)))


def jvp(function, x, t):
    return jax.jvp(function, (x,), (t,))


def jvp_of_grad(function, x, t):
    return jvp(jax.grad(loss_of(function)), x, t)


def grad_of_grad(function, x, t):
    return jax.grad(loss_of(jax.grad(loss_of(function))))(x)


def grad_of_jvp(function, x, t):
    return jax.grad(loss_of(lambda both: jvp(function, *both)))((x, t))


def every_order(function, x, t):
    return [order(function, x, t) for order in (jvp, jvp_of_grad, grad_of_grad, grad_of_jvp)]


def assert_same(order, function, reference, x, compiled=quick_jit, tolerance=1e-9):
    t = like(x)
    found = compiled(partial(order, function))(x, t)
    wide = jax.tree.map(lambda x: x.astype(np.float64), (x, t))
    expected = quick_jit(partial(order, reference))(*wide)

    def compare(got, exact):
        np.testing.assert_allclose(got, exact, 0, tolerance * (1 + np.abs(np.array(exact)).max()))

    jax.tree.map(compare, found, expected)


def test_every_modifier_at_once():
    ends, dropout = np.random.randint(0, SK, SQ), {"dropout_p": 0.25, "seed": 5}
    identity = jnp.broadcast_to(jnp.eye(SK)[:, None], (B, SK, 1, SK))
    zeros = jnp.zeros((B, SQ, H, 1)), jnp.zeros((B, SK, 1, 1))
    kept = (attnkit.attention(*zeros, identity, **dropout) != 0).swapaxes(1, 2) / 0.75
    function = ours(mask=masks.row_ends(ends), softcap=2.0, **dropout)
    reference = theirs(visible=np.arange(SK) < ends[:, None], softcap=2.0, kept=kept)
    assert_same(every_order, function, reference, qkv(bias=(H, SQ, SK), sinks=(H,)))


def test_packed_sequences_with_values_in_the_keys():
    function = ours(v=None, v_dim=5, causal=True, cu_seqlens_q=[0, 7, SQ])
    is_second = np.arange(SQ) >= 7
    visible = np.tri(SQ) * (is_second[:, None] == is_second)

    def reference(x):
        return plain(**x, v=x["k"][..., :5], visible=visible)

    assert_same(every_order, function, reference, draw(q=(SQ, H, D), k=(SQ, 1, D)))


@pytest.mark.parametrize(("result", "moving"), [(0, "v"), (1, "k")], ids=["out", "lse"])
def test_one_result_of_one_input_in_fp32(result, moving):
    fixed = jax.tree.map(jnp.float32, qkv())

    def of(function):
        return lambda x: function(fixed | x)[result]

    x = {moving: fixed[moving]}
    assert_same(every_order, of(ours()), of(theirs()), x, tolerance=1e-4)


def test_eager_calls_without_lse():
    def function(x):
        return attnkit.attention(**x)

    def orders(function, x, t):
        return jax.linearize(function, x)[1](t), jvp_of_grad(function, x, t)

    assert_same(orders, function, lambda x: plain(**x)[0], qkv(), compiled=lambda f: f)


@pytest.mark.parametrize("moving", ["q", "bias"])
def test_jacobians_and_hessians(moving):
    fixed = draw(q=(1, 3, 2, 2), k=(1, 4, 1, 2), v=(1, 4, 1, 2), bias=(3, 4))

    def matrices(function, x, t):
        def of(x):
            return function(fixed | {moving: x})

        loss = loss_of(of)
        return jax.jacfwd(of)(x), jax.hessian(loss)(x), jax.jacrev(jax.jacfwd(loss))(x)

    assert_same(matrices, ours(), theirs(), fixed[moving])


def test_through_vmap_scan_and_checkpoint():
    def model(attend):
        def layer(x, _):
            mapped = jax.vmap(lambda q: attend({"q": q, "k": x["k"], "v": -x["k"]})[0])
            return x | {"q": mapped(x["q"])}, None

        return lambda x: jax.lax.scan(jax.checkpoint(layer), x, length=2)[0]["q"]

    x = draw(q=(3, 1, 5, 2, 4), k=(1, 6, 2, 4))
    assert_same(grad_of_grad, model(ours()), model(theirs()), x)


def test_a_product_with_the_hessian_is_linear_in_the_vector():
    def in_the_vector(function, x, t):
        return jax.grad(loss_of(lambda t: jvp_of_grad(function, x, t)))(t)

    assert_same(in_the_vector, ours(), theirs(), qkv())


def test_each_kernel_runs_once_and_memory_is_linear():
    x = draw(**dict.fromkeys("qkv", (1, 2048, 1, D)))
    program = jax.jit(partial(jvp_of_grad, ours())).lower(x, x).compile()
    for kernel in "attention", "attention_jvp", "attention_hvp":
        assert program.as_text().count(f'function = "{kernel}"') == 1
    assert program.memory_analysis().temp_size_in_bytes < 20 * x["q"].nbytes


def attention(x):
    return attnkit.attention(x, x, x)


def linear(x):
    return attnkit.linear_attention(x, x, x)


def latent(x):
    return attnkit.mla_attention(x, x[..., 0, :], *[jnp.ones((8, 2, 8))] * 2)


def merge(x):
    return attnkit.merge([x, x], [x[..., 0], x[..., 1]])


def explicit(x):
    return attnkit.attention_backward(x, x, x, x, x, x[..., 0])


def tangent(function):
    return lambda x: jvp(function, x, x)[1]


def gradient(function):
    return jax.grad(loss_of(function))


REFUSED = {
    "linear_attention has no forward-mode": tangent(linear),
    "linear_attention has no second": gradient(gradient(linear)),
    "mla_attention has no forward-mode": tangent(latent),
    "mla_attention has no second": gradient(tangent(latent)),
    "merge has no second": gradient(gradient(merge)),
    "attention_with_cache has none": tangent(lambda x: attnkit.attention_with_cache(x, x, x, [5])),
    "attention_backward has no derivative": gradient(explicit),
    "no forward-mode derivative of a forward-mode": tangent(tangent(attention)),
    "no third derivatives": gradient(gradient(gradient(attention))),
    "no third": gradient(gradient(tangent(attention))),
    "attention has no transpose": lambda x: jax.linear_transpose(attention, x)(x),
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_is_refused(message):
    with pytest.raises(NotImplementedError, match=message):
        jax.jit(REFUSED[message])(jnp.ones((1, 5, 2, 8)))
