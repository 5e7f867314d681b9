"""Chooses the kind of array, and the device, in which a mask function gets its indices."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from functools import partial
from importlib import import_module
from importlib.util import find_spec

import numpy as np

from attnkit.masks._caller import Caller, MaskFunction


def caller_of(fn: MaskFunction, device: object, q_len: int, k_len: int) -> Caller:
    """With no device, the kind of the function's result decides."""
    if device is not None:
        return _first_that_works(_callers_on(fn, device), q_len, k_len)[0]
    caller, result = _first_that_works(_every_caller(fn), q_len, k_len)
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    if torch is not None and isinstance(result, torch.Tensor):
        return caller_of(fn, result.device, q_len, k_len)
    if jax is not None and isinstance(result, jax.Array):
        return Caller(fn, jax.device_put)
    return caller


def _callers_on(fn: MaskFunction, device: object) -> Iterator[tuple[str, Caller]]:
    """Only PyTorch names its devices by strings and numbers."""
    jax, torch = sys.modules.get("jax"), sys.modules.get("torch")
    if isinstance(device, str | int) and (torch is not None or find_spec("torch") is not None):
        torch = import_module("torch")
        try:
            device = torch.device(device)
        except RuntimeError as error:
            raise ValueError(f"device: expected a PyTorch device, got {device!r}") from error
    if torch is not None and isinstance(device, torch.device):
        from attnkit.masks._torch_caller import VmapCaller

        put = partial(torch.as_tensor, device=device)
        yield f"PyTorch's on {device}, under vmap", VmapCaller(fn, put)
        yield f"PyTorch's on {device}", Caller(fn, put)
    elif jax is not None and isinstance(device, jax.Device):
        yield f"JAX's on {device}", Caller(fn, partial(jax.device_put, device=device))
    elif isinstance(device, str) and device == "cpu":
        yield "NumPy's", Caller(fn, np.asarray)
    else:
        raise TypeError(f"device: expected a device of PyTorch or of JAX, or None, got {device!r}")


def _every_caller(fn: MaskFunction) -> Iterator[tuple[str, Caller]]:
    """NumPy comes first, so that plain arithmetic means the same whatever has been imported."""
    yield "NumPy's", Caller(fn, np.asarray)
    if (torch := sys.modules.get("torch")) is not None:
        yield from _callers_on(fn, "cpu")
        if torch.cuda.is_initialized():
            yield from _callers_on(fn, "cuda")
    if (jax := sys.modules.get("jax")) is not None:
        yield "JAX's", Caller(fn, jax.device_put)


def _first_that_works(
    callers: Iterable[tuple[str, Caller]], q_len: int, k_len: int
) -> tuple[Caller, object]:
    errors: dict[str, Exception] = {}
    for name, caller in callers:
        try:
            with warnings.catch_warnings():
                warnings.simplefilter("ignore")
                return caller, caller.attempt(q_len, k_len)
        except Exception as error:
            errors[name] = error
    # Each attempt may have failed for its own reason, unless all did alike.
    first, *others = errors.values()
    if all(type(other) is type(first) for other in others) and not isinstance(first, TypeError):
        raise first
    failures = "".join(f"\n  {name}: {error!r}" for name, error in errors.items())
    raise TypeError(
        f"fn: expected a function of index arrays (b, h, i, j), but each kind failed:{failures}"
    ) from first
