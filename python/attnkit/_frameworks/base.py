"""What operations need from a framework: memory, a stream, products, seeds and gradients."""

from abc import ABC, abstractmethod
from collections.abc import Hashable, Sequence
from contextlib import AbstractContextManager
from typing import Any, Protocol, TypeAlias

from numpy.typing import NDArray

from attnkit._library import NativeFunction

Array: TypeAlias = Any
Shape: TypeAlias = Sequence[int]


def sum_dtype(like: Array) -> str:
    """The dtype in which arrays like this are summed, which is that of lse and of states."""
    return "float64" if like.itemsize == 8 else "float32"


class Operation(Protocol):
    """A computation and its derivative, written once for every framework. Inputs may be None."""

    def forward(self, inputs: Sequence[Array]) -> tuple[Array, ...]: ...

    def backward(
        self,
        inputs: Sequence[Array],
        results: Sequence[Array],
        upstream: Sequence[Array],
        wanted: Sequence[bool],
    ) -> tuple[Array, ...]:
        """One gradient, or None, for each input. An unused result has None in `upstream`."""


class Framework(ABC):
    """Arrays are made on the device of `like`."""

    @abstractmethod
    def adopt(self, name: str, value: object) -> Array:
        """Refuses anything but this framework's arrays, and copies one that cannot be read."""

    @abstractmethod
    def adopt_writable(self, name: str, value: object) -> Array:
        """As `adopt`, but refuses an array that cannot be written in place."""

    @abstractmethod
    def mark_written(self, *arrays: Array) -> None:
        """Tells the framework that a native function has changed these in place."""

    @abstractmethod
    def place(self, name: str, value: object, like: Array) -> Array:
        """As `adopt`, but also brings lists and host arrays to the device, without waiting."""

    @abstractmethod
    def call(self, function: NativeFunction, *arguments: object) -> Any:
        """Calls a native function that takes arrays."""

    @abstractmethod
    def empty(self, like: Array, shape: Shape, dtype: str | None = None) -> Array:
        """A contiguous array, by default with the dtype of `like`."""

    @abstractmethod
    def empty_like(self, like: Array) -> Array:
        """Keeps the order of the axes in memory, provided that the last is the innermost."""

    @abstractmethod
    def zeros_like(self, like: Array) -> Array: ...

    @abstractmethod
    def empty_bytes(self, like: Array, count: int) -> Array:
        """At least `count` bytes, aligned to 64."""

    @abstractmethod
    def matmul(self, a: Array, b: Array, out: Array, add: bool = False) -> None:
        """Writes `a @ b` to `out`, which may be any view, whatever the precision settings say.

        All are matrices or all are stacks of them. A matrix `out` may be added to, and may be fp32
        beside 16-bit operands.
        """

    @abstractmethod
    def product_itemsize(self, like: Array) -> int:
        """Of the dtype that `matmul` works in. If that is wider, it copies its operands."""

    @abstractmethod
    def side_by_side(self, arrays: Sequence[Array], may_share: bool) -> Array:
        """Joins arrays along their last axis: contiguously, unless it shares their memory."""

    @abstractmethod
    def wide_sum(self, array: Array, axis: int) -> Array:
        """In fp32, or in fp64 for fp64."""

    @abstractmethod
    def compute_capability(self, like: Array) -> tuple[int, int] | None:
        """None on the CPU."""

    @abstractmethod
    def to_numpy(self, array: Array) -> NDArray[Any]:
        """Waits for the device."""

    @abstractmethod
    def draw_seed(self, like: Array) -> Array:
        """One int64 from the framework's own generator."""

    @abstractmethod
    def version(self, array: Array) -> Hashable | None:
        """A value that differs once the array has changed; None if changes leave no trace."""

    @abstractmethod
    def queue(self, like: Array) -> Hashable | None:
        """Names the device and stream, on which earlier results can be used again in order.

        None while a CUDA graph is captured, when nothing has run yet and nothing may be shared.
        """

    @abstractmethod
    def wants_determinism(self) -> bool: ...

    @abstractmethod
    def tracks(self, *arrays: Array) -> bool:
        """Whether any of the arrays, which may be None or numbers, needs a gradient."""

    @abstractmethod
    def without_gradients(self) -> AbstractContextManager[object]: ...

    @abstractmethod
    def differentiate(
        self, operation: Operation, inputs: Sequence[Array], keep_results: bool = True
    ) -> tuple[Array, ...]:
        """Runs the operation and registers its derivative.

        Without `keep_results` its backward gets none, and the caller may overwrite them.
        """

    def missing_gradient(
        self, function: str, instead: str, names: Sequence[str], arrays: Sequence[Array]
    ) -> NotImplementedError:
        """The error of a `function` with no derivative, for the first array that is tracked."""
        name = next(name for name, array in zip(names, arrays, strict=False) if self.tracks(array))
        return NotImplementedError(
            f"{name}: requires a gradient, but {function} has none; "
            f"call it under torch.no_grad(), or use {instead}"
        )
