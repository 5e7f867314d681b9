"""What operations need from a framework: memory, a stream, products, seeds and gradients."""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

from numpy.typing import NDArray

if TYPE_CHECKING:
    from attnkit._operation import Operation

Array: TypeAlias = Any
Arrays: TypeAlias = dict[str, Array]
Shape: TypeAlias = tuple[int, ...]
Pair: TypeAlias = tuple[Array, Array]
# The dtype of lse, if not the usual; whether the axes of q and out are swapped to put the heads
# first, which leaves lse as it is; whether lse has a last axis of 3; whether out's axes lie in
# memory in the order of q's.
RowForm: TypeAlias = tuple[str | None, bool, bool, bool]


class Backward(NamedTuple):
    """What a backward pass is given, by name."""

    inputs: Arrays
    results: Arrays
    # The gradients of the results, but for those that were left unused.
    upstream: Arrays
    # The inputs whose gradients it must give.
    wanted: Collection[str]


def sum_dtype(like: Array) -> str:
    """The dtype in which arrays like this are summed, which is that of lse and of states."""
    return "float64" if like.itemsize == 8 else "float32"


def memory_order(strides: Sequence[int]) -> list[int]:
    """The axes from the outermost in. The last stays the innermost, and those that repeat lead."""
    outer = range(len(strides) - 1)
    return [*sorted(outer, key=lambda at: (bool(strides[at] != 0), -abs(strides[at]))), len(outer)]


def as_int64(seed: int) -> int:
    if isinstance(seed, int) and -(2**63) <= seed < 2**63:
        return seed + 0
    try:
        return (operator.index(seed) + 2**63) % 2**64 - 2**63
    except TypeError:
        raise TypeError(f"seed: expected an integer, got {type(seed).__name__}") from None


class Framework(ABC):
    """Arrays are made on the device of `like`."""

    is_mutable = False
    # Whether it has `fast_attention` and takes `heads_first`. They only save the host's time.
    has_fast_path = False

    def hands_over(self, array: Array) -> bool:
        """Whether this array of its type needs another adapter, as under a tracer."""
        return False

    @abstractmethod
    def adopt(self, name: str, value: object) -> Array:
        """Refuses anything but this framework's arrays, and copies one that cannot be read."""

    def adopt_writable(self, name: str, value: object) -> Array:
        """As `adopt`, but refuses an array that an operation cannot update."""
        return self.adopt(name, value)

    @abstractmethod
    def place(self, name: str, value: object, like: Array) -> Array:
        """As `adopt`, but also brings lists and host arrays to the device, without waiting."""

    def uploads_for(self, like: Array) -> bool:
        """Whether `place` takes values that the host can read now to where it may not."""
        return False

    def autocast(self, arrays: tuple[Array, ...], like: Array = None) -> tuple[Array, ...]:
        """Under mixed precision, the arrays in its dtype, or in that of `like`."""
        return arrays

    def constant(self, array: Array) -> Array:
        """For an input that gets no gradient, where the framework would look for one."""
        return array

    @abstractmethod
    def seed(self, seed: Any, like: Array) -> tuple[int, Array]:
        """A number, and an array or None, whose sum seeds dropout. None asks for a fresh seed."""

    def wants_determinism(self) -> bool:
        return False

    def run(self, operation: Operation, inputs: Arrays) -> Any:
        """Prepares the inputs, gives `operation.returned`, and registers the derivative.

        Where arrays are immutable, the new values of the written inputs follow the results.
        """
        operation.prepare(inputs)
        return operation.returned(operation.forward(inputs))

    def fast_attention(
        self,
        q: Array,
        k: Array,
        v: Array,
        causal: bool,
        mask: Any,
        scale: float | None,
        deterministic: bool,
        heads_first: bool = False,
    ) -> Array:
        """The `out` of `attention` with no other options."""
        raise NotImplementedError

    def run_forward(self, operation: Operation, inputs: Arrays) -> Arrays:
        return operation.forward(inputs)

    def run_backward(self, operation: Operation, call: Backward) -> Arrays:
        return operation.backward(call)

    def explain(self, operation: Operation, inputs: Arrays) -> str:
        return operation.explain(inputs)

    @abstractmethod
    def call(self, function: str, arguments: Mapping[str, Any], unnamed: Sequence[Any] = ()) -> Any:
        """Calls a native function that takes arrays."""

    @abstractmethod
    def empty(self, like: Array, shape: Shape, dtype: str | None = None) -> Array:
        """A contiguous array for `call` to write, by default with the dtype of `like`."""

    def empty_out_and_lse(self, q: Array, values: Shape, with_lse: bool, form: RowForm) -> Pair:
        """One row for each of q's, as wide as the last of `values`. Ranks are checked later."""
        lse_dtype, _, with_terms, follows_q = form
        rows = tuple(q.shape)[:-1]
        out = (self.empty_in_order_of if follows_q else self.empty)(q, rows + tuple(values)[-1:])
        if not with_lse:
            return out, None
        empty = self.empty_triples if with_terms else self.empty
        return out, empty(q, rows, lse_dtype or sum_dtype(q))

    def empty_in_order_of(self, like: Array, shape: Shape) -> Array:
        """Where arrays have strides, its axes lie in the `memory_order` of those of `like`."""
        return self.empty(like, shape)

    def empty_triples(self, like: Array, shape: Shape, dtype: str) -> Array:
        """Has one more axis, of 3. Where slices share memory, each along it is contiguous."""
        return self.empty(like, (*shape, 3), dtype)

    @abstractmethod
    def empty_like(self, like: Array) -> Array:
        """Keeps the order of the axes in memory, provided that the last is the innermost."""

    @abstractmethod
    def zeros_like(self, like: Array) -> Array: ...

    @abstractmethod
    def product_itemsize(self, like: Array) -> int:
        """Of the dtype in which it multiplies matrices. If that is wider, it copies them."""

    @abstractmethod
    def gpu_index(self, like: Array) -> int | None:
        """None on the CPU."""

    @abstractmethod
    def to_numpy(self, array: Array) -> NDArray[Any]:
        """Waits for the device."""

    @abstractmethod
    def queue(self, like: Array) -> Hashable | None:
        """Names the device and stream, on which earlier results can be used again in order.

        None while a graph is captured or traced, when nothing has run and nothing may be shared.
        """


class MutableFramework(Framework):
    """Its arrays are memory, which views share and which can be written in place."""

    is_mutable = True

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
    def side_by_side(self, arrays: Sequence[Array], may_share: bool) -> Array:
        """Joins arrays along their last axis: contiguously, unless it shares their memory."""

    def copy(self, source: Array, out: Array) -> None:
        """`source` broadcasts to `out` along all axes but the last."""
        out[...] = source

    @abstractmethod
    def split(self, array: Array, sizes: Sequence[int], axis: int) -> Iterable[Array]:
        """Views of consecutive parts, which carry no gradient. `axis` counts from the end."""

    @abstractmethod
    def view(self, array: Array, shape: Shape, strides: Shape, offset: int) -> Array:
        """Of an array from `empty`, and within it. Strides and the offset count elements."""

    @abstractmethod
    def wide_sum(self, array: Array, axis: int) -> Array:
        """In fp32, or in fp64 for fp64."""

    @abstractmethod
    def without_gradients(self) -> AbstractContextManager[object]: ...
