"""vmap, shard_map and checkpointing in JAX, against the definitions written in jax.numpy."""

import functools

import numpy as np
import pytest

import attnkit
from attnkit import masks
from jax_bridge import jax

jnp, P = jax.numpy, jax.P
DEVICES = ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)]


@pytest.fixture(params=DEVICES, autouse=True)
def device(request):
    with jax.default_device(jax.devices(request.param)[0]):
        yield request.param


def randn(*shapes):
    return [np.random.randn(*shape).astype(np.float32) for shape in shapes]


def plain_attention(q, k, v, sinks=None, ends=None):
    scores = jnp.einsum("bihd,bjhd->bhij", q, k) * q.shape[-1] ** -0.5
    rows, keys = jnp.arange(q.shape[1]), jnp.arange(k.shape[1])
    visible = keys < (rows + 1 if ends is None else ends)[:, None]
    weights = jnp.where(visible, jnp.exp(scores), 0)
    total = weights.sum(-1, keepdims=True) + (0 if sinks is None else jnp.exp(sinks)[:, None, None])
    return jnp.einsum("bhij,bjhd->bihd", weights / total, v)


def our_attention(q, k, v, sinks=None, ends=None):
    mask = masks.causal() if ends is None else masks.row_ends(ends)
    return attnkit.attention(q, k, v, sinks=sinks, mask=mask)


def plain_linear(q, k, v, slope):
    distance = jnp.arange(q.shape[1])[:, None] - jnp.arange(q.shape[1])
    decay = jnp.exp(-jnp.abs(slope)[:, None, None] * jnp.abs(distance)) * (distance >= 0)
    return jnp.einsum("bihd,bjhd,hij,bjhe->bihe", q, k, decay, v)


def our_linear(q, k, v, slope):
    return attnkit.linear_attention(q, k, v, slope=jnp.abs(slope))[0]


def plain_mla(q, latent, w_k, w_v):
    return plain_attention(q, *(jnp.einsum("bjr,rhd->bjhd", latent, w) for w in (w_k, w_v)))


def assert_same(ours, plain, arrays):
    """Compares the result and every gradient with those of `plain` in fp64."""
    (d_out,) = randn(jax.eval_shape(plain, *arrays).shape)

    def results_of(function, d_out, *arrays):
        out, pull_back = jax.vjp(function, *arrays)
        return out, *pull_back(d_out)

    found = jax.jit(functools.partial(results_of, ours))(d_out, *arrays)
    with jax.enable_x64():
        wide = [x.astype(np.float64) for x in (d_out, *arrays)]
        expected = jax.jit(functools.partial(results_of, plain))(*wide)
    for got, exact in zip(map(np.asarray, found), map(np.asarray, expected), strict=True):
        assert np.abs(got - exact).max() < 1e-4 * (1 + np.abs(exact).max())


def count_in_program(text, function, *arrays):
    return str(jax.make_jaxpr(function)(*arrays)).count(text)


ROWS = 2, 20, 4, 8
MAPPED = 3, *ROWS


@pytest.mark.parametrize(
    ("axes", "shapes"),
    [
        (0, [MAPPED] * 3),
        ((2, None, None), [(2, 20, 3, 4, 8), ROWS, ROWS]),
        ((0, 0, 0, None), [*[MAPPED] * 3, (4,)]),
        ((None, None, None, 0), [*[ROWS] * 3, (3, 4)]),
    ],
    ids=["all", "shared_keys", "shared_sinks", "only_sinks"],
)
def test_vmap(axes, shapes):
    assert_same(jax.vmap(our_attention, axes), jax.vmap(plain_attention, axes), randn(*shapes))


def test_vmap_of_grad_and_nested_vmap():
    def per_example(attend):
        gradient = jax.grad(lambda *arrays: jnp.tanh(attend(*arrays)).sum(), (0, 3))
        return jax.vmap(jax.vmap(gradient, (0, 0, 0, None)), (0, 0, 0, None))

    arrays = randn(*[(2, *MAPPED)] * 3, (4,))
    for got, exact in zip(*(per_example(f)(*arrays) for f in (our_jax, precise)), strict=True):
        np.testing.assert_allclose(got, exact, atol=2e-4)


def our_jax(*arrays):
    return our_attention(*map(jnp.asarray, arrays))


def precise(*arrays):
    with jax.default_matmul_precision("highest"):
        return plain_attention(*arrays)


def test_vmap_joins_the_batch_instead_of_looping():
    loss = jax.grad(lambda *x: jax.vmap(our_attention)(*x).sum(), (0, 1, 2))
    assert count_in_program("scan", loss, *randn(*[MAPPED] * 3)) == 0


def test_jit_does_not_truncate_the_ids_of_a_mask():
    q = jnp.ones((1, 4, 1, 8))
    attend = jax.jit(lambda mask: attnkit.attention(q, q, q, mask=mask, return_lse=True)[1])
    lse = attend(masks.documents([1, 1, 1, 2]))
    assert lse[0, 0, 0] - lse[0, 3, 0] == pytest.approx(np.log(3), rel=1e-4)
    with pytest.raises(ValueError, match="mask ids: expected values that fit int32"):
        attend(masks.documents([1, 1, 1, 1 + 2**32]))


def test_vmap_over_a_mask():
    ends = np.random.randint(1, 21, (3, 20), np.int32)

    def ours(q, k, v):
        attend = jax.vmap(lambda mask: attnkit.attention(q, k, v, mask=mask))
        return attend(masks.row_ends(jnp.asarray(ends)))

    def plain(q, k, v):
        return jax.vmap(lambda own: plain_attention(q, k, v, ends=own))(ends)

    assert_same(ours, plain, randn(*[ROWS] * 3))


def test_vmap_repeats_dropout_for_one_seed_and_not_for_several():
    (x,) = map(jnp.asarray, randn(ROWS))

    def attend(x, seed):
        return attnkit.attention(x, x, x, dropout_p=0.5, seed=seed)

    first, second = jax.vmap(attend, (0, None))(jnp.stack([x, x]), 3)
    assert (first == second).all()
    by_seed = jax.vmap(attend, (None, 0))(x, jnp.array([3, 4]))
    assert (by_seed[0] == first).all()
    assert (by_seed[1] != first).any()


def test_vmap_of_the_other_operations():
    axes = 0, 0, 0, None
    assert_same(jax.vmap(our_linear, axes), jax.vmap(plain_linear, axes), randn(*[MAPPED] * 3, [4]))
    axes, weights = (0, 0, None, None), [x / 3 for x in randn((6, 4, 8), (6, 4, 8))]
    arrays = [*randn(MAPPED, (3, 2, 20, 6)), *weights]
    assert_same(jax.vmap(attnkit.mla_attention, axes), jax.vmap(plain_mla, axes), arrays)


@pytest.mark.parametrize("rows", [(), (5, 2)])
def test_vmap_of_merge(rows):
    def plain(outs, lses):
        return (outs * jax.nn.softmax(lses, 1)[..., None]).sum(1)

    ours = jax.vmap(lambda outs, lses: attnkit.merge(outs, lses)[0])
    assert_same(ours, plain, randn((3, 2, *rows, 8), (3, 2, *rows)))


def test_vmap_of_a_step_that_writes():
    q, states = map(jnp.asarray, randn((3, 1, 1, 2, 4), (3, 2, 2, 4, 4)))
    slots = jnp.array([[0], [1], [-1]])
    _, updated = jax.vmap(attnkit.linear_attention_decode)(q, q, q, states, slots)
    written = q[..., :, None] * q[..., None, :]
    expected = states.at[0, 0].add(written[0, 0, 0]).at[1, 1].add(written[1, 0, 0])
    np.testing.assert_allclose(updated, expected, atol=1e-5)


def sharded(function, device, in_specs, out_spec):
    mesh = jax.sharding.Mesh(jax.devices(device)[:2], "x")
    return jax.shard_map(function, mesh=mesh, in_specs=in_specs, out_specs=out_spec)


BY_BATCH, BY_HEAD = P("x"), P(None, None, "x")


@pytest.mark.parametrize(("rows", "sinks"), [(BY_BATCH, P()), (BY_HEAD, P("x"))])
def test_shard_map(device, rows, sinks):
    ours = sharded(our_attention, device, (rows, rows, rows, sinks), rows)
    assert_same(ours, plain_attention, randn(*[ROWS] * 3, (4,)))


@pytest.mark.parametrize("form", ["fused", "absorbed", "expanded"])
def test_shard_map_sums_the_gradients_of_replicated_weights(device, form, monkeypatch):
    monkeypatch.setenv("ATTNKIT_MLA_FORM", form)
    ours = sharded(attnkit.mla_attention, device, (BY_BATCH, BY_BATCH, P(), P()), BY_BATCH)
    weights = [x / 3 for x in randn((6, 4, 8), (6, 4, 8))]
    assert_same(ours, plain_mla, [*randn(ROWS, (2, 20, 6)), *weights])


def test_checkpointing_can_keep_the_results():
    def calls_under(policy):
        block = jax.checkpoint(lambda x: jnp.tanh(our_attention(x, x, x)), policy=policy)
        assert_same(block, lambda x: jnp.tanh(plain_attention(x, x, x)), randn(ROWS))
        gradient = jax.jit(jax.value_and_grad(lambda x: block(x).sum()))
        return gradient.lower(*randn(ROWS)).as_text().count('function = "attention"')

    assert calls_under(None) == 2
    assert calls_under(jax.checkpoint_policies.save_only_these_names("attnkit")) == 1


def test_max_logit_under_vmap_and_grad():
    def loss(q, k, v):
        out, top = attnkit.attention(q, k, v, causal=True, return_max_logit=True)
        return out.sum() + top.sum(), top

    q, k, v = randn(*[(3, 2, 9, 2, 8)] * 3)
    dq, top = jax.vmap(jax.grad(loss, has_aux=True))(q, k, v)
    scores = np.einsum("nbihd,nbjhd->nbhij", q, k) * 8**-0.5
    expected = np.where(np.tri(9), scores, -np.inf).max(-1).swapaxes(-1, -2)
    np.testing.assert_allclose(top, expected, atol=1e-5)
    with jax.default_matmul_precision("highest"):
        of_out = jax.vmap(jax.grad(lambda *qkv: plain_attention(*qkv).sum()))(q, k, v)
    np.testing.assert_allclose(dq, of_out, atol=1e-4)
