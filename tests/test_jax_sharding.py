"""jit on sharded arrays: no gathering, and the results of one device. It uses CPU devices."""

import re
from functools import partial

import numpy as np
import pytest

import attnkit
from attnkit import masks
from jax_bridge import jax, quick_jit

jnp, P = jax.numpy, jax.P
AUTO, EXPLICIT = jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit
ROWS, WHOLE, HEADS = P("x", None, "y"), P(), P("y")
B, S, H, D = 4, 18, 4, 8


@pytest.fixture(autouse=True)
def on_the_cpu():
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def mesh_of(*types):
    return jax.make_mesh((2, 2), ("x", "y"), types, devices=jax.devices("cpu"))


@pytest.fixture(params=[AUTO, EXPLICIT], ids=["auto", "explicit"])
def mesh(request):
    return mesh_of(request.param, request.param)


def randn(*shape, spec=ROWS):
    return np.random.randn(*shape).astype(np.float32) / 2, spec


def integers(values, spec):
    return np.asarray(values, np.int32), spec


def qkv(kv_heads=H, spec=ROWS, kv_spec=None):
    kv = {
        name: randn(B, S, kv_heads, D, spec=spec if kv_spec is None else kv_spec) for name in "kv"
    }
    return {"q": randn(B, S, H, D, spec=spec), **kv}


def with_gradients(function):
    def run(arrays):
        floats = {name: x for name, x in arrays.items() if x.dtype == np.float32}
        results, pull_back = jax.vjp(lambda floats: function(**arrays | floats), floats)
        return results, pull_back(jax.tree.map(jnp.cos, results))

    return run


def without_gradients(function):
    return lambda arrays: function(**arrays)


def place(mesh, arrays):
    return {n: jax.device_put(x, jax.NamedSharding(mesh, spec)) for n, (x, spec) in arrays.items()}


def check(mesh, run, arrays, may_gather=False, on_one_device=None):
    """Returns the compiled program and its results."""
    expected = quick_jit(on_one_device or run)({name: x for name, (x, _) in arrays.items()})
    with jax.set_mesh(mesh):
        placed = place(mesh, arrays)
        program = quick_jit(run).lower(placed).compile()
        found = program(placed)
    moves = re.findall(r"all-gather|all-to-all|collective-permute", program.as_text())
    assert may_gather or not moves
    jax.tree.map(partial(np.testing.assert_allclose, rtol=1e-4, atol=2e-5), found, expected)
    return program, found


def attend(q, k, v, ends=None, **options):
    mask = None if ends is None else masks.row_ends(ends)
    # The low half of this seed carries into the high one.
    return attnkit.attention(q, k, v, mask=mask, dropout_p=0.3, seed=2**33 - 1, **options)


def test_attention_with_dropout_and_arrays_that_the_shards_share(mesh):
    arrays = qkv(kv_heads=2) | {
        "bias": randn(1, H, S, S, spec=P(None, "y")),
        "sinks": randn(H, spec=HEADS),
        "ends": integers(np.random.randint(1, S, (B, S)), P("x")),
    }
    program, ((out, _), _) = check(mesh, with_gradients(partial(attend, return_lse=True)), arrays)
    assert out.sharding.is_equivalent_to(jax.NamedSharding(mesh, ROWS), 4)
    assert f"f32[{B},{S},{H},{D}]" not in program.as_text()


def test_fewer_kv_heads_than_devices(mesh):
    arrays = qkv(2, P(None, None, ("y", "x")), P(None, None, "y"))
    check(mesh, with_gradients(attend), arrays)


def test_replicated_kv_heads(mesh):
    arrays = qkv(2, P(None, None, ("y", "x")), WHOLE)
    # Their gradients are gathered, as they are replicated too.
    program, _ = check(mesh, with_gradients(attend), arrays, may_gather=True)
    assert f"f32[{B},{S},{H},{D}]" not in program.as_text()


def test_a_shared_gradient_takes_no_memory_for_devices_that_do_not_share_it(mesh):
    arrays = {name: randn(B, 256, H, 1, spec=P(("x", "y"))) for name in "qkv"}
    arrays = place(mesh, arrays | {"bias": randn(256, 256, spec=WHOLE)})
    program = jax.jit(with_gradients(attnkit.attention)).lower(arrays).compile()
    assert program.memory_analysis().temp_size_in_bytes < 2.5 * arrays["bias"].nbytes


def test_packed_sequences_are_sharded_by_head(mesh):
    arrays = {name: randn(S, H, D, spec=P(None, "y")) for name in "qkv"}
    check(mesh, with_gradients(attend), arrays | {"cu_seqlens_q": integers([0, 5, S], WHOLE)})


def test_a_sharded_sequence_is_gathered(mesh):
    _, (out, _) = check(mesh, with_gradients(attend), qkv(spec=P("x", "y")), may_gather=True)
    assert not mesh.explicit_axes or out.sharding.spec == P("x", "y", None, None)


def test_a_mesh_axis_of_one_device_stays_in_the_types():
    mesh = jax.make_mesh((1, 4), ("x", "y"), (EXPLICIT,) * 2, devices=jax.devices("cpu"))
    arrays = qkv() | {"bias": randn(S, S, spec=WHOLE)}
    _, (out, _) = check(mesh, with_gradients(attend), arrays)
    assert out.sharding.spec == P(*ROWS, None)
    check(mesh, without_gradients(attend), qkv(1, P(None, None, ("x", "y")), WHOLE))


def test_heads_are_gathered_if_their_groups_would_be_torn(mesh):
    arrays = {"q": randn(B, S, 6, D), **{name: randn(B, S, 3, D, spec=P("x")) for name in "kv"}}
    check(mesh, with_gradients(attend), arrays, may_gather=True)


def test_an_explicit_and_an_automatic_axis():
    check(mesh_of(EXPLICIT, AUTO), with_gradients(attend), qkv() | {"sinks": randn(H, spec=HEADS)})


def test_the_explicit_backward(mesh):
    def run(arrays):
        out, lse = attnkit.attention(**arrays, return_lse=True)
        return attnkit.attention_backward(
            out, **arrays, out=out, lse=lse, return_modifier_grads=True
        )

    check(mesh, run, qkv(1, kv_spec=P("x")) | {"sinks": randn(H, spec=HEADS)})


@pytest.mark.parametrize("spec", [P(None, *ROWS), P("x", None, None, "y")], ids=["batch", "mapped"])
def test_vmap_and_checkpoint(mesh, spec):
    def mapped(q, k, sinks):
        block = jax.checkpoint(lambda q, k: jnp.tanh(attnkit.attention(q, k, 2 * k, sinks=sinks)))
        return jax.vmap(block)(q, k)

    arrays = {name: randn(2, B, S, H, D, spec=spec) for name in "qk"}
    check(mesh, with_gradients(mapped), arrays | {"sinks": randn(H, spec=HEADS)})


def test_inside_a_partly_manual_shard_map(mesh):
    def plain(q, k, v, sinks):
        return attnkit.attention(q, k, v, sinks=sinks)

    def by_batch(q, k, v, sinks):
        specs = {"in_specs": (*[P("x")] * 3, WHOLE), "out_specs": P("x")}
        return jax.shard_map(plain, axis_names={"x"}, **specs)(q, k, v, sinks)

    arrays = qkv(1, kv_spec=P("x")) | {"sinks": randn(H, spec=HEADS)}
    # shard_map itself gathers the explicit axes that it leaves alone.
    check(mesh, with_gradients(by_batch), arrays, mesh.explicit_axes, with_gradients(plain))


def test_second_derivatives(mesh):
    def run(arrays):
        return jax.jvp(with_gradients(attend), (arrays,), (jax.tree.map(jnp.sin, arrays),))

    check(mesh, run, qkv(1, kv_spec=P("x")) | {"bias": randn(S, S, spec=WHOLE)})


def test_linear_attention_with_one_key_head(mesh):
    arrays = qkv(1, kv_spec=P("x")) | {"slope": randn(H, spec=HEADS)}
    arrays["q"], arrays["v"] = arrays["v"], arrays["q"]
    arrays["state"] = randn(B, H, D, D, spec=P("x", "y"))
    check(mesh, with_gradients(attnkit.linear_attention), arrays)


def test_the_delta_rule(mesh):
    def run(beta, log_gate, **arrays):
        gates = {"beta": jax.nn.sigmoid(beta), "log_gate": -jnp.abs(log_gate)}
        return attnkit.delta_attention(**arrays, **gates, normalize_qk=True)

    arrays = qkv() | {"beta": randn(B, S, H), "log_gate": randn(B, S, H, D)}
    check(mesh, with_gradients(run), arrays)


def test_latent_attention(mesh):
    arrays = {name: randn(6, H, D, spec=P(None, "y")) for name in ("w_up_k", "w_up_v")}
    arrays |= {"q": randn(B, S, H, D), "kv_latent": randn(B, S, 6, spec=P("x"))}
    arrays |= {"q_rope": randn(B, S, H, 4), "k_rope": randn(B, S, 4, spec=P("x"))}
    check(mesh, with_gradients(attnkit.mla_attention), arrays)


def test_merge(mesh):
    arrays = {"a": randn(B, S, H, D), "b": randn(B, S, H, D), "lse": randn(B, S, H)}
    check(mesh, with_gradients(lambda a, b, lse: attnkit.merge([a, b], [lse, -lse])), arrays)


def test_a_step_on_donated_caches(mesh):
    arrays = {name: randn(B, 1, H, D) for name in "qkv"}
    arrays |= {"k_cache": randn(B, S, H, D), "v_cache": randn(B, S, H, D)}
    arrays["cache_lens"] = integers([0, 3, 9, 17], P("x"))
    check(mesh, without_gradients(attnkit.attention_with_cache), arrays)
    step = jax.jit(attnkit.attention_with_cache, donate_argnames=("k_cache", "v_cache"))
    memory = step.lower(**place(mesh, arrays)).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 2 * arrays["k_cache"][0].nbytes / mesh.size


def test_the_other_calls_of_serving(mesh):
    def serve(q, pool, table, lengths, states, latents):
        slots = jnp.arange(B)
        return (
            attnkit.attention_with_cache(q, pool, 2 * pool, lengths, block_table=table),
            attnkit.write_cache(pool, -pool, pool[0], pool[1], jnp.arange(S)),
            attnkit.linear_attention_decode(pool, pool, pool, states, slots),
            attnkit.mla_decode(q, latents, lengths, rank=4, scale=0.5),
            attnkit.top_keys(latents[:, :, None], latents, latents[..., :1], 3),
        )

    arrays = {
        "q": randn(B, 1, H, D),
        "pool": randn(B, S, H, D, spec=P(None, None, "y")),
        "table": integers([[3], [1], [0], [2]], P("x")),
        "lengths": integers([1, 3, 9, 17], P("x")),
        "states": randn(5, H, D, D, spec=P(None, "y")),
        "latents": randn(B, S, D, spec=P("x")),
    }
    check(mesh, without_gradients(serve), arrays)


def test_shardings_that_only_jit_knows_on_devices_out_of_order():
    mesh = jax.sharding.Mesh(np.array(jax.devices("cpu"))[[[2, 0], [3, 1]]], ("y", "x"))
    given = qkv(1, kv_spec=P("x"))
    arrays = {name: x for name, (x, _) in given.items()}
    shardings = {name: jax.NamedSharding(mesh, spec) for name, (_, spec) in given.items()}
    run = with_gradients(attend)
    program = jax.jit(run, in_shardings=(shardings,)).lower(arrays).compile()
    assert "all-gather" not in program.as_text()
    close = partial(np.testing.assert_allclose, atol=2e-5)
    jax.tree.map(close, program(arrays), jax.jit(run)(arrays))


def test_equal_calls_lower_to_equal_programs_which_the_persistent_cache_needs(mesh):
    arrays = place(mesh, qkv())

    def lowered(causal):
        return jax.jit(lambda x: attnkit.attention(**x, causal=causal)).lower(arrays)

    first, second, other = lowered(True), lowered(True), lowered(False)
    assert first.as_text() == second.as_text()
    # JAX has a flag that leaves a partitioner's name out of the cache's key.
    unnamed = [re.sub(r'backend_config = "\w+"', "", x.as_text()) for x in (first, other)]
    assert unnamed[0] != unnamed[1]


def test_export(mesh):
    arrays = place(mesh, qkv())
    allowed = [jax.export.DisabledSafetyCheck.custom_call("attnkit")]
    run = jax.jit(without_gradients(attend))
    with jax.set_mesh(mesh):
        exported = jax.export.export(run, disabled_checks=allowed)(arrays)
        np.testing.assert_allclose(exported.call(arrays), run(arrays), atol=2e-5)
