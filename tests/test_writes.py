"""Arrays that overlap what a call writes, bad fp8 scales, and a prefix that causal would cancel."""

import random

import numpy as np
import pytest
import torch
from numpy.lib.stride_tricks import as_strided

import attnkit
from cache_cases import CacheCase
from linear_cases import check_step, draw_step
from mask_cases import prefix_lm
from targets import EACH_DEVICE, GENERAL, ONE_GPU, Target, on

# Each takes an array of [2, 2, 8, 2, 2 * dim], and gives caches of [2, 8, 2, dim] or fewer slots.
OVERLAPPING = {
    "the same": lambda x, dim: (x[0, ..., :dim], x[0, ..., :dim]),
    "shifted by a token": lambda x, dim: (x[0, :, 1:, :, :dim], x[0, :, :-1, :, :dim]),
    "one column": lambda x, dim: (x[0, ..., :dim], x[0, ..., dim - 1 : -1]),
    "transposed": lambda x, dim: (x[0, ..., :dim], x[0, ..., :dim].transpose(0, 2)),
}
INTERLEAVED = {
    "by page": lambda x, dim: x[..., :dim].unbind(1),
    "by token": lambda x, dim: (x[0, :, ::2, :, :dim], x[0, :, 1::2, :, :dim]),
    "halves of a row": lambda x, dim: x[0].chunk(2, -1),
    "by element": lambda x, dim: (x[0, ..., ::2], x[0, ..., 1::2]),
    "columns of one buffer": lambda x, dim: [
        part.unflatten(-1, (2, dim)) for part in x[0].flatten(-2).chunk(2, -1)
    ],
}


def step_on(target, views):
    memory = target.randn(2, 2, 8, 2, 2 * target.dim)
    k_cache, v_cache = views(memory, target.dim)
    arguments = {name: target.randn(2, 1, 2, target.dim) for name in "qkv"}
    lengths = target.indices([3, 3])
    return memory, arguments | {"k_cache": k_cache, "v_cache": v_cache, "cache_lens": lengths}


def assert_refused(function, arguments, memory, name, written):
    before = memory.clone()
    with pytest.raises(ValueError, match=f"^{name}: expected memory of its own, .* {written}$"):
        function(**arguments)
    assert memory.equal(before)


def assert_attends(arguments, k, v):
    out = attnkit.attention_with_cache(**arguments)
    scores = torch.einsum("bihd,bjhd->bhij", arguments["q"].double(), k.double())
    exact = torch.einsum("bhij,bjhd->bihd", (scores * k.shape[-1] ** -0.5).softmax(-1), v.double())
    error = 3e-2 if out.itemsize == 2 else 1e-4
    torch.testing.assert_close(out.double(), exact, atol=error, rtol=0)


@on(EACH_DEVICE)
@pytest.mark.parametrize("layout", OVERLAPPING)
def test_caches_that_overlap_can_only_be_read(target, layout):
    memory, arguments = step_on(target, OVERLAPPING[layout])
    assert_refused(attnkit.attention_with_cache, arguments, memory, "v_cache", "k_cache")
    k, v = (arguments[name][:, :3] for name in ("k_cache", "v_cache"))
    assert_attends(arguments | {"k": None, "v": None}, k, v)


@on(EACH_DEVICE)
@pytest.mark.parametrize("layout", INTERLEAVED)
def test_interleaved_caches_are_appended_to(target, layout):
    _, arguments = step_on(target, INTERLEAVED[layout])
    k, v = (torch.cat([arguments[f"{x}_cache"][:, :3], arguments[x]], 1) for x in "kv")
    assert_attends(arguments, k, v)
    assert arguments["k_cache"][:, :4].equal(k)
    assert arguments["v_cache"][:, :4].equal(v)


@on(EACH_DEVICE)
@pytest.mark.parametrize("cache", ["k_cache", "v_cache"])
@pytest.mark.parametrize("name", ["q", "k", "v", "sinks", "alibi_slopes", "cache_lens", "mask"])
def test_inputs_inside_a_cache(target, name, cache):
    memory, arguments = step_on(target, INTERLEAVED["halves of a row"])
    row = arguments[cache][1, 3, 0].zero_()
    inside = {
        "cache_lens": row.view(torch.int32)[:2],
        "mask": row.view(torch.bool)[:8],
        **dict.fromkeys(["sinks", "alibi_slopes"], row[:2]),
        **dict.fromkeys("qkv", arguments[cache][:, 2:3]),
    }
    arguments[name] = inside[name]
    assert_refused(attnkit.attention_with_cache, arguments, memory, name, cache)


def test_overlap_is_exact_for_any_strides():
    memory = np.zeros(6_000, np.float32)
    q = np.zeros((2, 1, 2, 3), np.float32)

    def cache():
        """Its axes have any order, gaps and direction, and do not overlap one another."""
        shape, strides, span = (2, 4, 2, 3), [0] * 4, 1
        for axis in random.sample(range(4), 4):
            step = span + random.randrange(span + 3)
            strides[axis] = random.choice([step, step, -step]) * memory.itemsize
            span += step * (shape[axis] - 1)
        return as_strided(memory[3_000 + random.randrange(40) :], shape, strides)

    for _ in range(500):
        caches = cache(), cache()
        if np.shares_memory(*caches):
            with pytest.raises(ValueError, match="v_cache: expected memory of its own"):
                attnkit.explain_with_cache(q, *caches, 0, k=q, v=q)
        else:
            assert attnkit.explain_with_cache(q, *caches, 0, k=q, v=q).startswith("cpu")


@on([Target(backend, "fp32", 8) for backend in ("cpu", "cuda")])
@pytest.mark.parametrize("name", ["q", "k", "v", "slope", "log_gate"])
def test_inputs_inside_a_pool_of_states(target, name):
    step = draw_step(target, [1, 3])
    memory = target.randn(5, 2, 8, 16)
    step["states"], beside = memory.chunk(2, -1)

    def within(states):
        rows = states[:2, None, :, 0].copy_(-target.randn(2, 1, 2, 8).abs())
        return step | {name: {"slope": rows[0, 0, :, 0], "log_gate": rows[..., 0]}.get(name, rows)}

    assert_refused(attnkit.linear_attention_decode, within(step["states"]), memory, name, "states")
    beside_the_pool = within(beside)
    beside_the_pool["slope"].abs_()
    check_step(beside_the_pool)


@on([Target("cpu", "bf16", 64), *ONE_GPU, GENERAL[1]])
@pytest.mark.parametrize("name", ["k_scale", "v_scale"])
@pytest.mark.parametrize("bad", [0.0, -0.1, float("inf"), float("nan")])
def test_bad_values_in_an_array_of_scales(target, monkeypatch, name, bad):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    case = CacheCase(target, [70, 300], append=1, fp8=True, **{name: [0.1, 0.1]})
    scales = target.indices([0.1, bad], torch.float32)
    with pytest.raises(ValueError, match=f"{name}: expected positive numbers .* at index 1"):
        case.run(**{name: scales.tolist() if target.on_gpu else scales})
    if target.on_gpu:
        assert case.run(**{name: scales})["out"].isnan().all()
        assert case.run(**{name: scales}, k=None, v=None)["out"][:, :, 2:].isnan().all()
    case.assert_appended([])


@on(EACH_DEVICE)
@pytest.mark.parametrize("causal", [False, True])
def test_a_prefix_needs_an_explicit_causal(target, causal):
    mask = prefix_lm(target.indices([9, 4]))
    case = CacheCase(target, [0, 2], 12, append=12, causal=causal, **mask.options)
    by_default = {name: x for name, x in case.arguments.items() if name != "causal"}
    for function in (attnkit.attention_with_cache, attnkit.explain_with_cache):
        for given in (by_default["mask"], attnkit.masks.window(3) | by_default["mask"]):
            with pytest.raises(ValueError, match="causal: expected an explicit causal="):
                function(**by_default | {"mask": given})
    case.assert_appended([])
    case.check()
