"""attnkit.compat.tiled, at element-wise tolerances that fp32 arithmetic would miss."""

import tracemalloc

import numpy as np
import pytest

from attnkit.compat.tiled import flash_attention_bwd, flash_attention_fwd


@pytest.fixture
def randn():
    # Element-wise relative error has no bound where an element happens to be near 0.
    generator = np.random.default_rng(42)
    return lambda shape, dtype: [generator.standard_normal(shape).astype(dtype) for _ in range(4)]


def whole_matrix(q, k, v, d_out, causal):
    """out, lse, dq, dk and dv in fp64, with the backward reading the output as it was stored."""
    dtype, scale = q.dtype, q.shape[-1] ** -0.5
    q, k, v, d_out = (array.astype(np.float64) for array in (q, k, v, d_out))
    scores = scale * q @ k.mT
    if causal:
        scores = np.where(np.tri(q.shape[2], dtype=bool), scores, -np.inf)
    lse = np.logaddexp.reduce(scores, axis=-1)
    weights = np.exp(scores - lse[..., None])
    out = (weights @ v).astype(dtype)
    d_scores = weights * (d_out @ v.mT - (d_out * out).sum(-1, keepdims=True))
    return out, lse, scale * d_scores @ k, scale * d_scores.mT @ q, weights.mT @ d_out


def worst_relative_error(got, expected, floor):
    return np.max(np.abs(got - expected) / (np.abs(expected) + floor))


def test_gradients_match_finite_differences(randn):
    *inputs, d_out = randn((1, 1, 64, 32), np.float64)
    gradients = flash_attention_bwd(d_out, flash_attention_fwd(*inputs, 16)[1], 16)

    def slope(array, at, step=1e-5):
        outs, original = [], array.flat[at]
        for value in (original + step, original - step):
            array.flat[at] = value
            outs.append(flash_attention_fwd(*inputs, 16)[0])
        array.flat[at] = original
        return ((outs[0] - outs[1]) * d_out).sum() / (2 * step)

    some = np.arange(100, d_out.size, 197)
    for array, gradient, places in zip(
        inputs, gradients, (some, some, np.arange(d_out.size)), strict=True
    ):
        slopes = np.array([slope(array, at) for at in places])
        assert worst_relative_error(gradient.flat[places], slopes, 1e-8) < 1e-5


@pytest.mark.parametrize("causal", [True, False])
def test_every_fp32_element_is_within_1e_4(randn, causal):
    q, k, v, d_out = randn((2, 4, 256, 64), np.float32)
    out, cache = flash_attention_fwd(q, k, v, 64, causal)
    results = out, cache["L"], *flash_attention_bwd(d_out, cache, 64, causal)
    for got, expected in zip(results, whole_matrix(q, k, v, d_out, causal), strict=True):
        assert got.shape == expected.shape
        assert got.dtype == (np.float64 if got is cache["L"] else np.float32)
        assert worst_relative_error(got, expected, 1e-6) < 1e-4


def test_peak_memory_is_under_a_fifth_of_the_score_matrix(randn):
    q, k, v, _ = randn((1, 1, 4096, 64), np.float32)
    tracemalloc.start()
    try:
        out, cache = flash_attention_fwd(q, k, v, 128)
        flash_attention_bwd(np.ones_like(out), cache, 128)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < 0.2 * 4096 * 4096 * 4


def test_the_cache_holds_the_callers_arrays(randn):
    q, k, v, _ = randn((1, 2, 5, 3), np.float32)
    out, cache = flash_attention_fwd(q, k, v, 4)
    assert sorted(cache) == ["K", "L", "O", "Q", "V"]
    assert all(cache[name] is array for name, array in zip("QKVO", (q, k, v, out), strict=True))


def test_wrong_arguments(randn):
    q, k, v, _ = randn((1, 2, 5, 3), np.float32)
    with pytest.raises(ValueError, match="tile_size: expected a positive size, got 0"):
        flash_attention_fwd(q, k, v, 0)
    with pytest.raises(ValueError, match="K: expected 4 axes"):
        flash_attention_fwd(q, k[0], v, 4)
