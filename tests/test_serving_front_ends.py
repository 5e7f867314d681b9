"""`write_cache`, `out=` and `mla_decode`'s options under torch.compile, in NumPy and in JAX."""

import ml_dtypes
import numpy as np
import pytest
import torch
from torch.utils._pytree import tree_map_only

import attnkit
from attnkit._torch import traced
from cache_cases import FP8, CacheCase, bits
from compiling import compiled, fresh_compiler  # noqa: F401
from jax_bridge import jax, to_jax, to_torch
from latent_serving_cases import LatentServingCase
from mask_cases import Draw, window
from targets import ONE_GPU, Target, on
from test_compile import Recorder
from write_cases import WriteCase

ONE_CPU = [Target("cpu", "bf16", 72)]
EACH_DEVICE = ONE_CPU + ONE_GPU
WRITES = {
    "plain": {"layout": "k_and_v_by_row"},
    "fp8": {"fp8": True, "k_scale": 0.05, "v_scale": [0.5, 0.25]},
    "latent": {"kv_heads": None},
}
for_writes = pytest.mark.parametrize("settings", WRITES.values(), ids=WRITES)
for_calls = pytest.mark.parametrize("kind", ["reading", "appending", "latent"])


def serving_call(kind, target, length=70):
    """The function, its case, and an `out` of NaN."""
    options = {"sinks": target.randn(4), "heads": 4, "unused_tokens": 1}
    options |= (window(20) | Draw(target, length // 3 + 3, 0).first_keys(2)).options
    sizes = target, [length, 9], [length // 3, 1]
    if kind == "latent":
        case = LatentServingCase(*sizes, fp8=True, cache_scale=0.05, **options)
    else:
        case = CacheCase(*sizes, append=kind == "appending" or None, **options)
    q = case.arguments["q"]
    out = q.new_full((*q.shape[:-1], case.dims[1]), torch.nan)
    return attnkit.mla_decode if kind == "latent" else attnkit.attention_with_cache, case, out


def on_own_memory(function, arguments):
    """Calls it on copies of the caches, as old compilers refuse views of one tensor."""
    caches = {
        name: x.clone()
        for name, x in arguments.items()
        if name.endswith("_cache") and x is not None
    }
    results = function(**arguments | caches)
    for name, cache in caches.items():
        bits(arguments[name]).copy_(bits(cache))
    return results


def to_numpy(tensor):
    """Shares its memory."""
    dtype = {torch.bfloat16: ml_dtypes.bfloat16, FP8: ml_dtypes.float8_e4m3fn}.get(tensor.dtype)
    return tensor.numpy() if dtype is None else bits(tensor).numpy().view(dtype)


@on(EACH_DEVICE)
@for_writes
def test_one_compiled_write_serves_every_token_count(target, settings):
    write = compiled(attnkit.write_cache, dynamic=True)
    for tokens, stance in (21, "default"), (33, "fail_on_recompile"):
        case = WriteCase(target, tokens, **settings)
        with torch.compiler.set_stance(stance):
            assert on_own_memory(write, case.arguments) is None
        case.assert_written()


@on(EACH_DEVICE)
@for_calls
def test_compiled_out(target, kind):
    for length in 70, 93:
        function, case, out = serving_call(kind, target, length)
        arguments = case.arguments | {"out": out, "return_lse": True}
        returned, lse = on_own_memory(compiled(function, dynamic=True), arguments)
        assert returned is out
        case.check({"out": out, "lse": lse})


@on(EACH_DEVICE)
def test_inductor_writes_and_attends_in_views_of_its_inputs(target):
    def step(pool, q, k, v, slots, table, buffer):
        caches = pool.transpose(1, 2).chunk(2, -1)
        attnkit.write_cache(*caches, k, v, slots)
        attnkit.attention_with_cache(q, *caches, [5], block_table=table, out=buffer[:, 1:6])

    q, k, v = target.qkv(5, batch=1)
    arguments = q, k[0], v[0], target.indices([8, 9, 10, 11, 0]), target.indices([[2, 0]])
    pools = target.randn(3, 2, 4, 2 * target.dim)
    pools, buffers = (pools, pools.clone()), [q.new_zeros(1, 7, 2, target.dim) for _ in range(2)]
    compiled(step, backend="inductor")(pools[0], *arguments, buffers[0])
    step(pools[1], *arguments, buffers[1])
    assert torch.equal(*pools)
    assert torch.equal(*buffers)
    torch.testing.assert_close(
        buffers[0][:, 1:6], attnkit.attention(q, k, v, causal=True), atol=0.03, rtol=0
    )


@on(ONE_CPU)
def test_an_old_compiler_is_refused_written_views_of_one_tensor(target, monkeypatch):
    monkeypatch.setattr(traced, "_MISPLACES_COPIES_OF_VIEWS", True)
    case = WriteCase(target, 5)
    with pytest.raises(RuntimeError, match="v_cache: shares a tensor with k_cache, which torch"):
        compiled(attnkit.write_cache)(**case.arguments)
    case.assert_untouched()


@on(EACH_DEVICE)
def test_opcheck(target):
    with Recorder() as recorder:
        for kv_heads in 2, None:
            WriteCase(target, 9, kv_heads=kv_heads).check()
        for append in True, None:
            case = CacheCase(target, [70, 3], append=append)
            case.check(case.run(out=torch.zeros_like(case.arguments["q"])))
        case = LatentServingCase(target, [70, 3])
        case.check(case.run(out=target.randn(2, 1, 16, case.dims[1])))
    assert len(dict(recorder.calls)) == 5
    for operator, arguments in recorder.calls:
        finite = tree_map_only(torch.Tensor, lambda x: x.nan_to_num(0, 0, 0), arguments)
        torch.library.opcheck(operator, finite)


@on(EACH_DEVICE)
def test_autocast_gives_tokens_the_dtype_of_the_cache(target):
    case = WriteCase(target, 20)
    with torch.autocast(target.device, torch.float16):
        case.run(k=case.arguments["k"].float(), v=case.arguments["v"].float())
    case.assert_written()


@on(ONE_CPU)
@for_writes
def test_a_write_in_numpy(target, settings):
    case = WriteCase(target, 30, **settings)
    arguments = tree_map_only(torch.Tensor, to_numpy, case.arguments)
    frozen = np.broadcast_to(arguments["k_cache"], arguments["k_cache"].shape)
    with pytest.raises(ValueError, match="k_cache: expected a writable array"):
        attnkit.write_cache(**arguments | {"k_cache": frozen})
    case.assert_untouched()
    backwards = {x: arguments[x][::-1] for x in ("k", "v", "slots") if arguments[x] is not None}
    assert attnkit.write_cache(**arguments | backwards) is None
    case.assert_written()


@on(ONE_CPU)
@for_calls
def test_out_in_numpy(target, kind):
    function, case, out = serving_call(kind, target)
    arguments = tree_map_only(torch.Tensor, to_numpy, case.arguments)
    arguments["mask"] = attnkit.masks.window(20) | attnkit.masks.row_ends([2] * len(out))
    backwards = to_numpy(out)[::-1, :, ::-1]
    returned, lse = function(**arguments, out=backwards, return_lse=True)
    assert returned is backwards
    case.check({"out": out.flip(0, 2), "lse": torch.from_numpy(lse)})


@on(EACH_DEVICE)
@for_writes
@pytest.mark.parametrize("jitted", [False, True])
def test_a_write_in_jax_returns_the_new_caches(target, settings, jitted):
    case = WriteCase(target, 30, index_dtype=torch.int32, **settings)
    arrays = to_jax({name: x for name, x in case.arguments.items() if torch.is_tensor(x)})

    def write(arrays):
        return attnkit.write_cache(**case.arguments | arrays)

    returned = to_torch((jax.jit(write) if jitted else write)(arrays))
    for name, new in zip(case.dims, [returned] if case.latent else returned, strict=True):
        cache = bits(case.arguments[f"{name}_cache"])
        assert bits(to_torch(arrays[f"{name}_cache"])).equal(cache)
        cache.copy_(bits(new))
    case.assert_written()


@on(EACH_DEVICE)
def test_jax_writes_to_donated_caches_in_place_and_checks_lists(target):
    arguments = to_jax(WriteCase(target, 3, index_dtype=torch.int32).arguments)
    write = jax.jit(attnkit.write_cache, donate_argnames=("k_cache", "v_cache"))
    memory = write.lower(**arguments).compile().memory_analysis()
    assert memory.alias_size_in_bytes == 2 * arguments["k_cache"].nbytes
    assert memory.temp_size_in_bytes < arguments["k_cache"].nbytes
    with pytest.raises(ValueError, match="slots: expected each slot at most once"):
        attnkit.write_cache(**arguments | {"slots": [4, 5, 4]})


@on(EACH_DEVICE)
@for_calls
def test_out_in_jax_gives_a_new_array(target, kind):
    function, case, out = serving_call(kind, target)
    arrays = to_jax({name: x for name, x in case.arguments.items() if torch.is_tensor(x)})
    mask = attnkit.masks.window(20) | attnkit.masks.row_ends([2] * len(out))

    @jax.jit
    def attend(arrays, out):
        return function(**case.arguments | arrays | {"mask": mask}, out=out, return_lse=True)

    given = to_jax(out)
    filled, lse, *caches = to_torch(attend(arrays, given))
    assert len(caches) == (2 if kind == "appending" else 0)
    for name, cache in zip(("k_cache", "v_cache"), caches, strict=False):
        case.arguments[name].copy_(cache)
    assert to_torch(given).isnan().all()
    case.check({"out": filled, "lse": lse})
