"""Compares attention and its gradients with plain fp64 arithmetic, on each device in reach."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np
from numpy.typing import NDArray

import attnkit

HostArray = NDArray[Any]

# Several tiles, the last one partial, at a head dimension that the tuned GPU kernels take.
_SHAPE = 2, 300, 2, 64
# As a share of the largest expected value.
_LIMITS = {"float32": 1e-4, "float16": 1e-2}
# A Hopper GPU has different kernels for the two.
_GPU_DTYPES = "float16", "float32"


@dataclass(frozen=True)
class Verdict:
    label: str
    text: str
    failed: bool = False


@dataclass(frozen=True)
class _Place:
    """One device of one framework."""

    label: str
    on_gpu: bool
    upload: Callable[[HostArray], Any]
    download: Callable[[Any], HostArray] = np.asarray


def _numpy_places() -> Iterator[_Place]:
    yield _Place("cpu", on_gpu=False, upload=np.asarray)


def _torch_places() -> Iterator[_Place]:
    import torch

    for device in ["cpu", *(f"cuda:{index}" for index in range(torch.cuda.device_count()))]:
        upload = partial(torch.as_tensor, device=device)
        yield _Place(device, device != "cpu", upload, lambda tensor: tensor.numpy(force=True))


def _jax_places() -> Iterator[_Place]:
    # By default JAX takes most of each GPU's memory, which other programs may be using.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    gpus = jax.local_devices() if jax.default_backend() == "gpu" else []
    for device in [jax.local_devices(backend="cpu")[0], *gpus]:
        label = str(device) if device in gpus else "cpu"
        yield _Place(label, device in gpus, partial(jax.device_put, device=device))


_FRAMEWORKS = {"numpy": _numpy_places, "torch": _torch_places, "jax": _jax_places}


def _reference(arrays: HostArray) -> list[HostArray]:
    """The output and the gradients of q, k and v, for q, k, v and d_out."""
    q, k, v, d_out = arrays.astype(np.float64).swapaxes(2, 3)
    scale = q.shape[-1] ** -0.5
    weights = np.tril(np.exp(scale * q @ k.mT))
    weights /= weights.sum(-1, keepdims=True)
    out = weights @ v
    d_scores = scale * weights * (d_out @ v.mT - (d_out * out).sum(-1, keepdims=True))
    results = out, d_scores @ k, d_scores.mT @ q, weights.mT @ d_out
    return [result.swapaxes(1, 2) for result in results]


def _check(label: str, place: _Place, dtype: str) -> Verdict:
    arrays = np.random.default_rng().standard_normal((4, *_SHAPE)).astype(dtype)
    q, k, v, d_out = map(place.upload, arrays)
    kernel = attnkit.explain(q, k, v, causal=True)
    if place.on_gpu and kernel.startswith("unsupported"):
        return Verdict(label, f"not checked, {kernel}")
    out, lse = attnkit.attention(q, k, v, causal=True, return_lse=True)
    results = out, *attnkit.attention_backward(d_out, q, k, v, out, lse, causal=True)
    # Unlike the built-in, np.max keeps a NaN.
    error = np.max(
        [
            np.abs(place.download(result) - expected).max() / np.abs(expected).max()
            for result, expected in zip(results, _reference(arrays), strict=True)
        ]
    )
    right = error < _LIMITS[dtype]
    text = f"{'ok' if right else 'FAILED'}, error {error:.1e} of {_LIMITS[dtype]:.0e} allowed"
    return Verdict(label, f"{text} ({kernel})", failed=not right)


def _failure(label: str, error: Exception) -> Verdict:
    return Verdict(label, f"FAILED, {type(error).__name__}: {error}", failed=True)


def verdicts() -> Iterator[Verdict]:
    """One for each installed framework, device and dtype. No failure hides the others."""
    for framework, find_places in _FRAMEWORKS.items():
        try:
            places = list(find_places()) if find_spec(framework) else []
        except Exception as error:
            yield _failure(framework, error)
            continue
        for place in places:
            for dtype in _GPU_DTYPES if place.on_gpu else ("float32",):
                label = f"{framework} {place.label} {dtype}"
                try:
                    yield _check(label, place, dtype)
                except Exception as error:
                    yield _failure(label, error)
