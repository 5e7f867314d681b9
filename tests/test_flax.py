"""attnkit as the attention_fn of Flax's modules, against Flax's own."""

import inspect
from functools import partial

import numpy as np
import pytest

import attnkit
from attnkit import masks
from jax_bridge import jax, quick_jit

nn = pytest.importorskip("flax.linen")
# It uses JAX's private names, so may lag behind a new release.
nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
jnp, ours = jax.numpy, attnkit.flax.dot_product_attention
S, H, D = 11, 4, 8
DROPOUT = {"dropout_rate": 0.25, "deterministic": False}


@pytest.fixture(params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)], autouse=True)
def device(request):
    with jax.default_device(jax.devices(request.param)[0]), jax.default_matmul_precision("highest"):
        yield


def randn(*shape):
    return np.random.randn(*shape).astype(np.float32)


def padding_mask():
    """Floats, with rows that see no key."""
    is_token = np.arange(S) < np.array([[S], [6]])
    return (is_token[:, None, :, None] & is_token[:, None, None]).astype(np.float32)


def assert_same(run, stock, *arrays):
    """`run` takes an attention_fn and the arrays. Compares its result and every gradient."""

    def results(function, *arrays):
        out, pull_back = jax.vjp(partial(run, function), *arrays)
        return out, pull_back(jnp.cos(out))

    found, expected = (quick_jit(partial(results, f))(*arrays) for f in (ours, stock))
    jax.tree.map(partial(np.testing.assert_allclose, rtol=2e-4, atol=2e-4), found, expected)


def random_like(tree):
    return jax.tree.map(lambda x: randn(*x.shape) / 4, tree)


def linen_parameters(x):
    return random_like(jax.eval_shape(nn.MultiHeadAttention(H).init, jax.random.key(0), x))


@pytest.mark.parametrize(
    ("options", "mask"), [({}, padding_mask()), (DROPOUT, np.tri(S))], ids=["padding", "dropout"]
)
def test_linen(options, mask):
    def run(function, parameters, x):
        layer = nn.MultiHeadAttention(H, attention_fn=function, **options)
        return layer.apply(parameters, x, mask=mask, rngs={"dropout": jax.random.key(1)})

    x = randn(2, S, H * D)
    assert_same(run, nn.dot_product_attention, linen_parameters(x), x)


def nnx_layer(function, **options):
    """Its parameters are constants, which compile faster than random ones."""

    def init(_, shape, dtype):
        return jnp.asarray(np.random.RandomState(shape).randn(*shape) / 4, dtype)

    options |= {"attention_fn": function, "kernel_init": init, "rngs": nnx.Rngs(0)}
    return nnx.MultiHeadAttention(H, H * D, num_kv_heads=2, **options)


@pytest.mark.parametrize(
    ("options", "mask"), [({}, padding_mask()), (DROPOUT, None)], ids=["padding", "dropout"]
)
def test_nnx_with_grouped_heads_and_more_keys_than_queries(options, mask):
    def run(function, x):
        rows = None if mask is None else mask[:, :, :8]
        return nnx_layer(function, **options)(x[:, :8], x, mask=rows, is_causal=True, decode=False)

    assert_same(run, nnx.dot_product_attention, randn(2, S, H * D))


def test_decoding_in_both():
    x = randn(2, 3, H * D)
    parameters = linen_parameters(x)

    def run(function, x):
        module = nn.MultiHeadAttention(H, attention_fn=function, decode=True)
        cache = jax.eval_shape(module.init, jax.random.key(0), x)["cache"]
        state = {"cache": jax.tree.map(jnp.zeros_like, cache)}
        layer, outs = nnx_layer(function if function is ours else nnx.dot_product_attention), []
        layer.init_cache(x.shape)
        for token in x[:, :1], x[:, 1:2]:
            out, state = module.apply(parameters | state, token, mutable="cache")
            outs += [out, layer(token, decode=True)]
        return jnp.stack(outs)

    assert_same(run, nn.dot_product_attention, x)


@pytest.mark.parametrize(("batch", "of_bias"), [((), ()), ((2, 3), (1, 1)), ((2, 3), (2, 1))])
def test_batch_axes_and_a_bias(batch, of_bias):
    mask = np.random.randint(0, 3, (*batch[1:], 1, 1, S))
    arrays = randn(*batch, 5, H, D), randn(*batch, S, H, D), randn(*batch, S, H, 6)
    arrays += (randn(*of_bias, H, 5, S),)
    assert_same(lambda function, *x: function(*x, mask), nn.dot_product_attention, *arrays)


def test_dropout_for_each_head():
    zeros, identity = np.zeros((2, 64, H, 1)), np.tile(np.eye(64)[:, None], (2, 1, H, 1))

    def weights(rng, **options):
        options |= {"broadcast_dropout": False, "dropout_rng": rng, "dropout_rate": 0.25}
        return np.asarray(ours(zeros, zeros, identity, **options)) * 64

    first = weights(jax.random.key(1))
    np.testing.assert_allclose(first[first != 0], 1 / 0.75, rtol=1e-3)
    assert (first == 0).mean() == pytest.approx(0.25, abs=0.02)
    assert (first[0] != first[1]).any()
    assert (first[:, :, 0] != first[:, :, 1]).any()
    assert (first == weights(jax.random.PRNGKey(1))).all()
    assert (first != weights(jax.random.key(2))).any()
    np.testing.assert_allclose(weights(None, deterministic=True), 1, rtol=1e-5)


def test_one_of_attnkits_masks():
    def run(function, x):
        window = masks.window(2) if function is ours else np.tri(S) - np.tri(S, k=-3)
        return function(x, x, -x, mask=window, precision="highest")

    assert_same(run, nn.dot_product_attention, randn(2, S, H, D))


@pytest.mark.parametrize(
    "options", [{}, {"dtype": "float16"}, {"dtype": "bfloat16", "force_fp32_for_softmax": True}]
)
def test_dtypes(options):
    x = jax.ShapeDtypeStruct((S, H, D), "bfloat16")
    arrays = x, x, x.update(dtype="float32"), jax.ShapeDtypeStruct((S, S), "int32")
    found, expected = (
        jax.eval_shape(partial(f, **options), *arrays) for f in (ours, nn.dot_product_attention)
    )
    assert found == expected


def test_it_names_every_argument_of_flaxs():
    """linen leaves out those that it does not."""
    for stock in nn.dot_product_attention, nnx.dot_product_attention:
        assert set(inspect.signature(stock).parameters) <= set(inspect.signature(ours).parameters)


REFUSED = {
    "module": (NotImplementedError, {"module": object()}),
    "qk_attn_weights_einsum": (NotImplementedError, {"qk_attn_weights_einsum": jnp.einsum}),
    "precision": (NotImplementedError, {"precision": jax.lax.DotAlgorithmPreset.BF16_BF16_F32}),
    "dropout_rng": (ValueError, {"dropout_rate": 0.5}),
    "dropout_rate": (ValueError, {"dropout_rate": 1.0}),
    "mask": (ValueError, {"mask": np.ones((3, 1, S, S))}),
    "key": (ValueError, {"key": np.ones((S, H, D))}),
}


@pytest.mark.parametrize("name", REFUSED)
def test_what_is_refused(name):
    error, options = REFUSED[name]
    with pytest.raises(error, match=f"^{name}: "):
        ours(**dict.fromkeys(("query", "key", "value"), randn(2, S, H, D)) | options)


def test_attention_itself_serves_linen_unless_it_would_lose_the_dropout():
    x = randn(2, S, H * D)
    parameters = linen_parameters(x)

    def run(function, deterministic):
        layer = nn.MultiHeadAttention(H, attention_fn=function, dropout_rate=0.5)
        rngs = {"dropout": jax.random.key(1)}
        return quick_jit(partial(layer.apply, deterministic=deterministic, rngs=rngs))(
            parameters, x
        )

    expected = run(nn.dot_product_attention, True)
    np.testing.assert_allclose(run(attnkit.attention, True), expected, atol=2e-4)
    with pytest.raises(TypeError, match=r"attention_fn: expected attnkit\.flax"):
        run(partial(attnkit.attention, causal=True), False)
