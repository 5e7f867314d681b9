"""PyTorch tensors. tvm-ffi hands their stream and allocator to the native library."""

from collections.abc import Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from attnkit import _threads
from attnkit._frameworks.base import Array, MutableFramework, Shape, as_int64, memory_order
from attnkit._frameworks.host_arrays import ML_DTYPES, copy_without_repeats, host_array
from attnkit._library import address_of, native
from attnkit._torch import copies, internals, products

# The types that surely hold their own memory.
PLAIN = Tensor, torch.nn.Parameter
_AUTOCAST_DTYPES = torch.float32, torch.bfloat16, torch.float16

# A captured upload reads its host buffer again on every replay, and a graph's end is not announced.
_buffers_of_graphs: list[Tensor] = []


def is_wrapper(value: object) -> bool:
    """Whether it is a tensor that only PyTorch's dispatcher can read."""
    return isinstance(value, Tensor) and type(value).__torch_dispatch__ != Tensor.__torch_dispatch__


def _upload(tensor: Tensor, device: torch.device) -> Tensor:
    # A fresh pinned buffer lets the copy run later without seeing the caller's later writes.
    staging = torch.empty(tensor.shape, dtype=tensor.dtype, device="cpu", pin_memory=True)
    staging.copy_(tensor)
    if torch.cuda.is_current_stream_capturing():
        _buffers_of_graphs.append(staging)
    return staging.to(device, non_blocking=True)


def _refuse_during_capture(name: str, given: str, like: Tensor) -> None:
    if like.is_cuda and torch.cuda.is_current_stream_capturing():
        raise ValueError(
            f"{name}: expected a tensor on {like.device} while a CUDA graph is captured, "
            f"got {given}, whose later values no replay would see; a constant may be a list"
        )


def _from_host(array: NDArray[Any], device: torch.device) -> Tensor:
    distinct = copy_without_repeats(array)
    if (name := distinct.dtype.name) in ML_DTYPES:
        tensor = torch.from_numpy(distinct.view(f"i{distinct.itemsize}")).view(getattr(torch, name))
    else:
        tensor = torch.from_numpy(distinct)
    return (_upload(tensor, device) if device.type == "cuda" else tensor).expand(array.shape)


def _continues(first: Tensor, second: Tensor) -> bool:
    """Whether they are neighbouring columns of one tensor."""
    return bool(
        second.storage_offset() == first.storage_offset() + first.shape[-1] * first.stride(-1)
        and second.stride() == first.stride()
        and second.untyped_storage().data_ptr() == first.untyped_storage().data_ptr()
    )


class TorchFramework(MutableFramework):
    """What eager calls and operators share. Sizes may be symbolic."""

    matmul = staticmethod(products.matmul)
    copy = staticmethod(copies.copy)
    # "Unsafe" views are only those that autograd does not track.
    split: Any = staticmethod(Tensor.unsafe_split_with_sizes)
    view: Any = staticmethod(internals.reinterpret or Tensor.as_strided)

    def adopt(self, name: str, value: object) -> Array:
        if not isinstance(value, Tensor):
            raise TypeError(
                f"{name}: expected a PyTorch tensor like the others, got {type(value).__name__}"
            )
        if is_wrapper(value):
            raise TypeError(f"{name}: expected a plain tensor like q, got {type(value).__name__}")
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

    def place(self, name: str, value: object, like: Array) -> Array:
        if not isinstance(value, Tensor):
            if isinstance(value, np.ndarray) and value.flags.writeable and value.dtype.kind == "i":
                _refuse_during_capture(name, "a NumPy array", like)
            return _from_host(host_array(name, value), like.device)
        if value.is_cpu and like.is_cuda and value.dtype in (torch.int32, torch.int64):
            _refuse_during_capture(name, "a CPU tensor", like)
            return _upload(value, like.device)
        return self.adopt(name, value)

    def autocast(self, arrays: tuple[Array, ...], like: Array = None) -> tuple[Array, ...]:
        device = "cuda" if arrays[0].is_cuda else "cpu"
        if not torch.is_autocast_enabled(device):
            return arrays
        follows_like = isinstance(like, Tensor) and like.dtype in _AUTOCAST_DTYPES
        dtype = like.dtype if follows_like else torch.get_autocast_dtype(device)
        return tuple(x.to(dtype) if x.dtype in _AUTOCAST_DTYPES else x for x in arrays)

    def call(self, function: str, arguments: Mapping[str, Any], unnamed: Sequence[Any] = ()) -> Any:
        names = address_of(*arguments)
        return native(function)(_threads.openmp_is_safe, names, *arguments.values(), *unnamed)

    def empty(self, like: Array, shape: Shape, dtype: str | None = None) -> Array:
        return like.new_empty(shape, dtype=getattr(torch, dtype) if dtype else None)

    def empty_in_order_of(self, like: Array, shape: Shape) -> Array:
        order = memory_order(like.stride())
        return torch.empty_permuted(shape, order, dtype=like.dtype, device=like.device)

    def empty_triples(self, like: Array, shape: Shape, dtype: str) -> Array:
        return self.empty(like, (3, *shape), dtype).movedim(0, -1)

    def empty_like(self, like: Array) -> Array:
        strides = like.stride()
        if strides[-1:] == (1,) and 0 not in strides:
            return torch.empty_like(like)
        return like.new_empty(like.shape)

    def zeros_like(self, like: Array) -> Array:
        return torch.zeros_like(like)

    def empty_bytes(self, like: Array, count: int) -> Array:
        return like.new_empty(count, dtype=torch.bool)

    def product_itemsize(self, like: Array) -> int:
        return products.working_dtype(like).itemsize

    def side_by_side(self, arrays: Sequence[Array], may_share: bool) -> Array:
        first = arrays[0]
        shape = (*first.shape[:-1], sum([array.shape[-1] for array in arrays]))
        if may_share and all(map(_continues, arrays, arrays[1:])):
            return first.as_strided(shape, first.stride())
        joined = self.empty(first, shape)
        copies.join_columns([*arrays], joined)
        return joined

    def wide_sum(self, array: Array, axis: int) -> Array:
        return array.sum(axis, dtype=torch.promote_types(array.dtype, torch.float32))

    def gpu_index(self, like: Array) -> int | None:
        return like.get_device() if like.is_cuda else None

    def to_numpy(self, array: Array) -> NDArray[Any]:
        return np.asarray(array.detach().cpu().numpy())

    def seed(self, seed: Any, like: Array) -> tuple[int, Array]:
        if seed is None:
            return 0, torch.randint(2**63 - 1, (1,), device=like.device)
        return as_int64(seed), None

    def queue(self, like: Array) -> Hashable | None:
        if not like.is_cuda:
            return "cpu"
        if torch.cuda.is_current_stream_capturing():
            return None
        return like.get_device(), native("current_stream")(False, address_of("array"), like)

    def wants_determinism(self) -> bool:
        return torch.are_deterministic_algorithms_enabled()

    def without_gradients(self) -> AbstractContextManager[object]:
        return torch.no_grad() if torch.is_grad_enabled() else nullcontext()
