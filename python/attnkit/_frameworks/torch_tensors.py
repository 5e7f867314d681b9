"""PyTorch tensors. tvm-ffi hands their stream and allocator to the native library."""

from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, NoReturn

import numpy as np
import torch
from numpy.typing import NDArray

from attnkit import _threads
from attnkit._frameworks import torch_products
from attnkit._frameworks.base import Array, Framework, Operation, Shape
from attnkit._frameworks.host_arrays import ML_DTYPES, copy_without_repeats, host_array
from attnkit._library import NativeFunction, native

if torch.__version__ < "2.10":
    raise ImportError(f"attnkit needs PyTorch 2.10 or later, got {torch.__version__}")

# A captured upload reads its host buffer again on every replay, and a graph's end is not announced.
_buffers_of_graphs: list[torch.Tensor] = []


class _Differentiable(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, operation: Operation, keep_results: bool, *inputs: Array
    ) -> tuple[Array, ...]:
        results = operation.forward(inputs)
        ctx.operation = operation
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(*inputs, *(results if keep_results else ()))
        return results

    @staticmethod
    def backward(ctx: Any, *upstream: Array) -> tuple[Array, ...]:
        saved, wanted = ctx.saved_tensors, ctx.needs_input_grad[2:]
        inputs, results = saved[: len(wanted)], saved[len(wanted) :]
        upstream = tuple(d if d is None else d.resolve_neg() for d in upstream)
        gradients = ctx.operation.backward(inputs, results, upstream, wanted)
        if torch.is_grad_enabled():
            gradients = _NoSecondDerivative.apply(gradients, *inputs, *upstream)
        return None, None, *gradients


class _NoSecondDerivative(torch.autograd.Function):
    """Ties gradients to all they depend on, so that differentiating them cannot give a silent 0."""

    @staticmethod
    def forward(ctx: Any, gradients: tuple[Array, ...], *sources: Array) -> tuple[Array, ...]:
        return gradients

    @staticmethod
    def backward(ctx: Any, *upstream: Array) -> NoReturn:
        raise NotImplementedError("attnkit has no double backward: its gradients are first-order")


def _upload(tensor: torch.Tensor, device: torch.device) -> torch.Tensor:
    # A fresh pinned buffer lets the copy run later without seeing the caller's later writes.
    staging = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    staging.copy_(tensor)
    if torch.cuda.is_current_stream_capturing():
        _buffers_of_graphs.append(staging)
    return staging.to(device, non_blocking=True)


def _from_host(array: NDArray[Any], device: torch.device) -> torch.Tensor:
    distinct = copy_without_repeats(array)
    if (name := distinct.dtype.name) in ML_DTYPES:
        tensor = torch.from_numpy(distinct.view(f"i{distinct.itemsize}")).view(getattr(torch, name))
    else:
        tensor = torch.from_numpy(distinct)
    return (_upload(tensor, device) if device.type == "cuda" else tensor).expand(array.shape)


def _continues(first: torch.Tensor, second: torch.Tensor) -> bool:
    """Whether they are neighbouring columns of one tensor."""
    return bool(
        second.storage_offset() == first.storage_offset() + first.shape[-1] * first.stride(-1)
        and second.stride() == first.stride()
        and second.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
    )


@cache
def _compute_capability(device_index: int) -> tuple[int, int]:
    return torch.cuda.get_device_capability(device_index)


class TorchFramework(Framework):
    def adopt(self, name: str, value: object) -> Array:
        if not isinstance(value, torch.Tensor):
            raise TypeError(
                f"{name}: expected a PyTorch tensor like the others, got {type(value).__name__}"
            )
        if not (value.is_cuda or value.is_cpu):
            raise ValueError(f"{name}: expected the CPU or a CUDA device, got {value.device}")
        # DLPack drops the flag that marks a lazily negated view.
        return value.resolve_neg() if value.is_neg() else value

    def adopt_writable(self, name: str, value: object) -> Array:
        if self.adopt(name, value) is not value:
            raise ValueError(
                f"{name}: expected a tensor that can be written in place, got a negated view"
            )
        return value

    def mark_written(self, *arrays: Array) -> None:
        torch.autograd.graph.increment_version(arrays)

    def place(self, name: str, value: object, like: Array) -> Array:
        if not isinstance(value, torch.Tensor):
            return _from_host(host_array(name, value), like.device)
        if value.is_cpu and like.is_cuda and value.dtype in (torch.int32, torch.int64):
            return _upload(value, like.device)
        return self.adopt(name, value)

    def call(self, function: NativeFunction, *arguments: object) -> Any:
        return function(_threads.openmp_is_safe, *arguments)

    def empty(self, like: Array, shape: Shape, dtype: str | None = None) -> Array:
        # PyTorch parses separate extents a microsecond faster than a tuple of them.
        extents: Sequence[object] = shape or [()]
        if dtype is None:
            return like.new_empty(*extents)
        return like.new_empty(*extents, dtype=getattr(torch, dtype))

    def empty_like(self, like: Array) -> Array:
        strides = like.stride()
        if strides[-1:] == (1,) and 0 not in strides:
            return torch.empty_like(like)
        return like.new_empty(like.shape)

    def zeros_like(self, like: Array) -> Array:
        return torch.zeros_like(like)

    def empty_bytes(self, like: Array, count: int) -> Array:
        return like.new_empty(count, dtype=torch.bool)

    def matmul(self, a: Array, b: Array, out: Array, add: bool = False) -> None:
        torch_products.matmul(a, b, out, add)

    def product_itemsize(self, like: Array) -> int:
        return torch_products.working_dtype(like).itemsize

    def side_by_side(self, arrays: Sequence[Array], may_share: bool) -> Array:
        first = arrays[0]
        shape = (*first.shape[:-1], sum(array.shape[-1] for array in arrays))
        if may_share and all(map(_continues, arrays, arrays[1:])):
            return first.as_strided(shape, first.stride())
        # Autocast leaves alone a call that is given its output.
        return torch.cat(tuple(arrays), -1, out=self.empty(first, shape))

    def wide_sum(self, array: Array, axis: int) -> Array:
        return array.sum(axis, dtype=torch.promote_types(array.dtype, torch.float32))

    def compute_capability(self, like: Array) -> tuple[int, int] | None:
        return _compute_capability(like.get_device()) if like.is_cuda else None

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.detach().cpu().numpy())

    def draw_seed(self, like: Array) -> Array:
        return torch.randint(2**63 - 1, (1,), device=like.device)

    def version(self, array: Array) -> Hashable | None:
        return None if array.is_inference() else (id(array), array.data_ptr(), array._version)

    def queue(self, like: Array) -> Hashable | None:
        if not like.is_cuda:
            return "cpu"
        if torch.cuda.is_current_stream_capturing():
            return None
        return like.get_device(), native("current_stream")(like)

    def wants_determinism(self) -> bool:
        return torch.are_deterministic_algorithms_enabled()

    def tracks(self, *arrays: Array) -> bool:
        if torch.is_grad_enabled():
            for array in arrays:
                if array is not None and getattr(array, "requires_grad", False):
                    return True
        return False

    def without_gradients(self) -> AbstractContextManager[object]:
        return torch.no_grad()

    def differentiate(
        self, operation: Operation, inputs: Sequence[Array], keep_results: bool = True
    ) -> tuple[Array, ...]:
        results: tuple[Array, ...] = _Differentiable.apply(operation, keep_results, *inputs)
        return results


TORCH = TorchFramework()
