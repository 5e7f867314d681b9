"""Checks and converts arguments. This comes before any transfer, so no rank is left waiting."""

from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch import Tensor

from attnkit._frameworks import framework_of
from attnkit._torch.eager import TORCH
from attnkit._torch.registration import refuse_transforms
from attnkit.distributed._sharding import Sharding


def check_tensor(name: str, value: object) -> None:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name}: expected a PyTorch tensor, got {type(value).__name__}")


def checked_shards(
    sharding: Sharding, q: Tensor, k: Tensor, v: Tensor, packed: bool = False
) -> tuple[Tensor, ...]:
    """q, k and v in the dtype of the arithmetic, so that they also travel in it."""
    axes = ["tokens", "heads", "dim"] if packed else ["batch", "seq", "heads", "dim"]
    for name, x in (("q", q), ("k", k), ("v", v)):
        check_tensor(name, x)
        if x.ndim != len(axes):
            raise ValueError(f"{name}: expected [{', '.join(axes)}], got shape {list(x.shape)}")
        sharding.check_shard(name, x, -3)
    if not torch.compiler.is_compiling():
        refuse_transforms("attnkit.distributed", (q, k, v))
    return TORCH.autocast((q, k, v))


def check_call(explain: Callable[..., str], *arrays: Tensor, **options: Any) -> None:
    """Raises what the one-process function that `explain` describes would, without running it."""
    if torch.compiler.is_compiling():
        return
    kernel = explain(*arrays, **options)
    if kernel.startswith("unsupported"):
        raise NotImplementedError(kernel)


def refuse_options(function: str, options: Mapping[str, Any], advice: Mapping[str, str]) -> None:
    """`advice` says what to do instead of each option that only the one-process function has."""
    for name, value in options.items():
        if name not in advice:
            raise TypeError(f"{function}() got an unexpected keyword argument {name!r}")
        if value is not None and not (name == "dropout_p" and value == 0):
            raise NotImplementedError(f"{name}: {function} does not take it; {advice[name]}")


def as_tensor(name: str, value: Any, like: Tensor) -> Tensor:
    """Brings a list or NumPy array to the device of `like`."""
    if isinstance(value, Tensor):
        return value
    placed: Tensor = framework_of("q", like).place(name, value, like)
    return placed


def sum_dtype(like: Tensor) -> torch.dtype:
    return torch.promote_types(like.dtype, torch.float32)
