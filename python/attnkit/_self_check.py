"""Compares a trial's results with plain fp64 arithmetic, on each device in reach."""

import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

import numpy as np

import attnkit
from attnkit._trials.trial import HostArray, Trial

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


def _error(result: HostArray, expected: HostArray) -> float:
    if result.shape != expected.shape:
        raise ValueError(f"a result has shape {result.shape}, not {expected.shape}")
    if expected.dtype.kind == "i":
        return float((result != expected).any())
    return float(np.abs(result - expected).max() / np.abs(expected).max())


def _check(trial: Trial, label: str, place: _Place, dtype: str) -> Verdict:
    if place.on_gpu:
        probe = place.upload(np.zeros((1, 1, 1, 8), dtype))
        if (answer := attnkit.explain(probe, probe, probe)).startswith("unsupported"):
            return Verdict(label, f"not checked, {answer}")
    drawn = trial.draw(np.random.default_rng())
    arrays = [x.astype(dtype) if x.dtype == np.float64 else x for x in drawn]
    exact = trial.reference(*(x.astype(np.float64) if x.dtype.kind == "f" else x for x in arrays))
    uploaded = [place.upload(x) for x in arrays]
    kernel = f" ({trial.explain(*uploaded).splitlines()[0]})" if trial.explain else ""
    results = zip(map(place.download, trial.run(*uploaded)), exact, strict=True)
    # Unlike the built-in, np.max keeps a NaN.
    error = np.max([_error(result, expected) for result, expected in results])
    right = error < _LIMITS[dtype]
    text = f"{'ok' if right else 'FAILED'}, error {error:.1e} of {_LIMITS[dtype]:.0e} allowed"
    return Verdict(label, text + kernel, failed=not right)


def _failure(label: str, error: Exception) -> Verdict:
    return Verdict(label, f"FAILED, {type(error).__name__}: {error}", failed=True)


def verdicts(trial: Trial) -> Iterator[Verdict]:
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
                    yield _check(trial, label, place, dtype)
                except Exception as error:
                    yield _failure(label, error)
