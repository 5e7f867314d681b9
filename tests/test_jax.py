"""The public functions on JAX arrays: results, gradients and errors."""

import numpy as np
import pytest
import torch

import attnkit
import linear_cases
import mla_cases
from attnkit import masks
from cache_cases import CacheCase, check_cache
from checking import Expected, check_attention, random_d_out
from jax_bridge import jax, through_jax, to_jax, to_torch
from mask_cases import Draw
from mla_cases import forced_form, in_forms, small_groups  # noqa: F401
from operation_checks import causal, delta, for_checks, latent, linear, wrap_functions
from targets import EACH_DEVICE, ONE_CPU, ONE_GENERAL, ONE_GPU, Target, on

jnp = jax.numpy
CPU_BF16 = [Target("cpu", "bf16", 32)]


@pytest.fixture
def in_jax(monkeypatch):
    wrap_functions(monkeypatch, through_jax)


@on(EACH_DEVICE)
@for_checks()
def test_every_operation_under_jit_and_vjp(target, check, in_jax):
    check(target, 70)


@on([*CPU_BF16, Target("cpu", "fp16", 8), Target("cpu", "fp64", 8), *ONE_GENERAL])
@for_checks(causal, latent, linear, delta)
def test_dtypes(target, check, in_jax):
    with jax.enable_x64(target.dtype == torch.float64):
        check(target, 70)


@on(CPU_BF16 + ONE_GPU)
def test_an_fp8_cache(target, in_jax):
    check_cache(target, [40, 3], append=True, fp8=True, k_scale=0.5, v_scale=[0.25, 2.0])


@on(EACH_DEVICE)
@in_forms()
def test_latent_attention_in_groups_with_a_mask_for_each_head(target, form, small_groups, in_jax):  # noqa: F811
    arrays = mla_cases.draw(target, 40, 50, heads=6, v_dim=16, rope_dim=8)
    d_lse = target.randn(2, 40, 6, dtype=target.lse_dtype)
    mla_cases.check_mla(arrays, d_lse=d_lse, **Draw(target, 40, 50, heads=6).ranges(3).options)


@on(ONE_CPU)
@in_forms("absorbed", "expanded")
def test_packed_latent_attention(target, form, in_jax):
    arrays = mla_cases.draw(target, 40, batch=None)
    mla_cases.check_mla(arrays, cu_seqlens_q=target.offsets([15, 25]))


@on(ONE_CPU)
@in_forms("expanded")
def test_latent_attention_never_holds_the_whole_keys_and_values(target, form, small_groups):  # noqa: F811
    arrays = to_jax(mla_cases.draw(target, 16, 2048, batch=1, heads=32))

    def loss(arrays):
        return attnkit.mla_attention(**arrays).sum()

    memory = jax.jit(jax.grad(loss)).lower(arrays).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 2048 * 32 * 2 * target.dim * 4 / 2


@on(EACH_DEVICE)
@pytest.mark.parametrize(("q_len", "k_len", "batch"), [(0, 5, 2), (5, 0, 2), (5, 5, 0)])
def test_empty_arrays(target, q_len, k_len, batch, in_jax):
    check_attention(*target.qkv(q_len, k_len, batch=batch))


@on(EACH_DEVICE)
def test_eager_calls_with_host_arrays_and_the_explicit_backward(target):
    q, k, v = target.qkv(40)
    d_out, ends = random_d_out(q, v), list(range(3, 43))
    arrays = to_jax((q, k, v))
    out, lse = attnkit.attention(*arrays, mask=masks.row_ends(ends), return_lse=True)
    assert isinstance(out, jax.Array)
    assert out.devices() == arrays[0].devices()
    visible = np.arange(40) < np.array(ends)[:, None]
    found = attnkit.attention_backward(to_jax(d_out), *arrays, out, lse, mask=visible)
    results = dict(zip(("out", "d_q", "d_k", "d_v"), to_torch((out, *found)), strict=True))
    Expected(q, k, v, d_out, sees=lambda at: at.j < at.i + 3).check(results)


@on(ONE_CPU)
def test_the_other_explicit_backward_passes(target):
    arguments = linear_cases.draw(target, 30)
    upstream = linear_cases.draw_upstream(arguments)
    d_out, d_state = to_jax(upstream)
    found = attnkit.linear_attention_backward(d_out, **to_jax(arguments), d_final_state=d_state)
    names = "d_q", "d_k", "d_v", "d_state"
    linear_cases.Expected(arguments, upstream).check(dict(zip(names, to_torch(found), strict=True)))

    arrays = mla_cases.draw(target, 30)
    d_out = mla_cases.random_d_out(arrays)
    out, lse = attnkit.mla_attention(**to_jax(arrays), return_lse=True)
    found = attnkit.mla_attention_backward(to_jax(d_out), **to_jax(arrays), out=out, lse=lse)
    results = {f"d_{name}": x for name, x in zip(arrays, to_torch(found), strict=True)}
    mla_cases.ExpectedMla(arrays, d_out).check(results)


@on(EACH_DEVICE)
def test_a_cache_is_returned_and_updated_in_place_only_when_donated(target):
    arguments = to_jax(CacheCase(target, [20, 3], append=True, page_size=None).arguments)
    caches = arguments.pop("k_cache"), arguments.pop("v_cache")

    def step(k_cache, v_cache):
        return attnkit.attention_with_cache(k_cache=k_cache, v_cache=v_cache, **arguments)

    _, new_keys, _ = step(*caches)
    assert jnp.isnan(caches[0][0, 20]).all()
    assert (new_keys[0, 20] == arguments["k"][0, 0]).all()
    memory = jax.jit(step, donate_argnums=(0, 1)).lower(*caches).compile().memory_analysis()
    assert memory.alias_size_in_bytes == sum(cache.nbytes for cache in caches)
    assert memory.temp_size_in_bytes < caches[0].nbytes


@on(EACH_DEVICE)
def test_seeds_may_be_traced_integers_or_keys(target):
    arrays = to_jax(target.qkv(40))

    def attend(seed):
        return attnkit.attention(*arrays, dropout_p=0.5, seed=seed)

    for number in (7, -7):
        assert (jax.jit(attend)(number) == attend(number)).all()
    by_key = jax.jit(attend)(jax.random.key(1))
    assert (by_key == attend(jax.random.PRNGKey(1))).all()
    assert (by_key != attend(jax.random.key(2))).mean() > 0.9


@on(EACH_DEVICE)
def test_explain_and_to_dense(target):
    q, k, v = to_jax(target.qkv(200))
    assert attnkit.explain(q, k, v, mask=masks.row_ends([1] * 200)).startswith(target.kernel)
    assert attnkit.explain_linear(q, k, v).startswith(target.kernel)
    assert "forward: " in attnkit.explain_mla(**to_jax(mla_cases.draw(target, 9, rank=200)))
    visible = masks.row_ends(jnp.array([1, 2])).to_dense(2, 2)
    assert isinstance(visible, jax.Array)
    assert visible.tolist() == [[True, False], [True, True]]


BAD_CALLS = {
    "v: .*5.*6": (ValueError, lambda x: attnkit.attention(x, x, jnp.ones((1, 6, 2, 8)))),
    "k: expected dtype": (TypeError, lambda x: attnkit.attention(x, x.astype("float16"), x)),
    "k: expected a JAX array": (TypeError, lambda x: attnkit.attention(x, torch.ones(1), x)),
    "scale: expected a static": (TypeError, lambda x: attnkit.attention(x, x, x, scale=x.sum())),
    "seed: expected a key": (ValueError, lambda x: attnkit.attention(x, x, x, dropout_p=0.5)),
    "seed: expected one": (TypeError, lambda x: attnkit.attention(x, x, x, seed=x.sum())),
    "mask end: expected values that fit int32": (
        ValueError,
        lambda x: attnkit.attention(x, x, x, mask=masks.row_ends([2**32] * 5)),
    ),
    "cu_seqlens_q: .*got uint32": (
        TypeError,
        lambda x: attnkit.attention(x[0], x[0], x[0], cu_seqlens_q=jnp.array([0, 5], "uint32")),
    ),
    "w_up_k: ": (ValueError, lambda x: attnkit.mla_attention(x, x[..., 0], x[0], x[0])),
    "q: .*got a JAX array": (
        TypeError,
        lambda x: attnkit.compat.vllm.lightning_attention(x, x, x, [1.0] * 5),
    ),
    "q: requires a gradient": (
        NotImplementedError,
        jax.grad(lambda x: attnkit.attention_with_cache(x, x, x, [5]).sum()),
    ),
    "alibi_slopes gets no gradient": (
        NotImplementedError,
        jax.grad(lambda x: attnkit.attention(x, x, x, alibi_slopes=x[0, 0, :, 0]).sum()),
    ),
}


@pytest.mark.parametrize("message", BAD_CALLS)
@pytest.mark.parametrize("transform", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_bad_calls_raise_before_anything_runs(message, transform):
    error, call = BAD_CALLS[message]
    with pytest.raises(error, match=message):
        transform(call)(jnp.ones((1, 5, 2, 8)))


@on(ONE_CPU)
def test_bad_index_values_raise_when_the_call_runs(target):
    q, k, v = to_jax(target.packed_qkv(9))
    with pytest.raises((ValueError, jax.errors.JaxRuntimeError), match="cu_seqlens_q: "):
        attnkit.attention(q, k, v, cu_seqlens_q=[0, 10]).block_until_ready()
    assert jnp.isfinite(attnkit.attention(q, k, v, cu_seqlens_q=[0, 9])).all()


@on(ONE_CPU)
def test_pytorchs_signature_with_keys_that_broadcast(target):
    q, k, v = target.qkv(9, 20)
    k, v = k[:1], v[:1]
    attend = jax.jit(lambda *x: attnkit.scaled_dot_product_attention(*x, is_causal=True))
    out = to_torch(attend(*to_jax([x.transpose(1, 2) for x in (q, k, v)]))).transpose(1, 2)
    k, v = (x.expand(2, -1, -1, -1) for x in (k, v))
    Expected(q, k, v, q, sees=lambda at: at.j <= at.i).check({"out": out})
