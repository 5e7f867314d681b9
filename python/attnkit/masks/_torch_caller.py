"""Calls a mask function as FlexAttention does. It is imported once PyTorch has been."""

from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from attnkit.masks._caller import Caller


class VmapCaller(Caller):
    """The function sees single numbers, so `bounds[j][0]` is each key's first bound."""

    def __call__(self, b: int | range, h: int | range, rows: range, keys: range) -> Tensor:
        indices = [self.indices(at) for at in (b, h, rows, keys)]
        mapped = [place for place, index in enumerate(indices) if index.ndim]
        fn = self.fn
        for place in reversed(mapped):
            fn = torch.vmap(fn, tuple(0 if other == place else None for other in range(4)))
        with _GatherByScalars():
            result: Tensor = fn(*indices)
        if (own_shape := result.shape[len(mapped) :]).numel() != 1:
            raise ValueError(f"fn: expected one boolean for each score, got {list(own_shape)}")
        # vmap expands the axes that made no difference.
        distinct = tuple(slice(None if stride else 1) for stride in result.stride())
        return result[distinct].flatten(len(mapped) - 1)

    def attempt(self, q_len: int, k_len: int) -> object:
        return super().attempt(q_len, min(k_len, 2))

    def ignores(self, b: int | range, h: int | range) -> bool:
        try:
            return len(self(b, h, range(1), range(1))) == 1
        except Exception:
            return False  # It takes one of them for a Python number, as in `if h == 0`.


class _GatherByScalars(TorchFunctionMode):
    """PyTorch 2.10 indexes by a tensor of no axes with `.item()`, which vmap refuses."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is Tensor.__getitem__:
            array, index = args
            parts = index if isinstance(index, tuple) else (index,)
            if any(map(_is_scalar, parts)) and all(type(x) is int or _is_scalar(x) for x in parts):
                tensors = [torch.tensor(x) if type(x) is int else x for x in parts]
                return torch.ops.aten.index(array, tensors)
        return func(*args, **(kwargs or {}))


def _is_scalar(index: object) -> bool:
    integers = torch.int32, torch.int64
    return isinstance(index, Tensor) and index.ndim == 0 and index.dtype in integers
