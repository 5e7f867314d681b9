"""The additive mask that eager attention would get, made only if a model computes with it."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from attnkit._torch import internals
from attnkit._torch.internals import tree_leaves, tree_map_only
from attnkit.transformers._visible import Visible

_PARTS = "start", "end", "booleans", "selected"
# An in-place operation can change the answers to these.
_LAYOUT = frozenset(
    {"__len__", "dim", "grad", "ndim", "ndimension", "nelement", "numel", "requires_grad"}
    | {"is_contiguous", "shape", "size", "stride"}
)
_QUESTIONS = frozenset(
    {"_typed_storage", "dim_order", "element_size", "get_device", "has_names"}
    | {"storage_offset", "untyped_storage"}
)
_PROPERTIES_WITH_VALUES = frozenset({"H", "T", "data", "imag", "mH", "mT", "real"})
_CONVERSIONS = frozenset({"bfloat16", "clone", "cpu", "cuda", "double", "float", "half", "to"})


class LazyMask(Tensor):
    """`[B, 1, Sq, Sk]`, with 0 where a query sees a key and `hidden` elsewhere.

    It stays compact when it is moved, copied, cast or cut to its last queries. Any other operation
    runs on the real values. They are kept if the operation may have written to them or handed them
    out, and from then on they are the mask.
    """

    hidden: Tensor  # A scalar, which also gives the dtype and the device.
    band: Any
    start: Tensor | None
    end: Tensor | None
    booleans: Tensor | None
    may_be_packed: bool
    is_cut: bool
    selected: Tensor | None
    _kept: Tensor | None
    _whole: "LazyMask | None"  # The mask whose last rows this one is a view of.
    _is_graph_input: bool

    @staticmethod
    def __new__(cls: Any, shape: Any, hidden: Tensor, visible: Visible) -> Any:
        mask = internals.wrapper_subclass(cls, shape, hidden)
        mask.hidden = hidden
        for name, part in visible._asdict().items():
            setattr(mask, name, part)
        mask._kept, mask._whole, mask._is_graph_input = None, None, False
        return mask

    def __init__(self, shape: Any, hidden: Tensor, visible: Visible) -> None:
        pass

    @property
    def is_compact(self) -> bool:
        if self._whole is not None:
            return self._whole.is_compact
        return self._kept is None or self._is_graph_input

    @property
    def kept(self) -> Tensor:
        """The real values, which every later use of the mask will read."""
        if self._kept is None:
            whole = self._whole
            self._kept = self._values() if whole is None else whole.kept[:, :, -self._rows :]
        return self._kept

    def _values(self) -> Tensor:
        if self._kept is not None or self._whole is not None:
            return self.kept
        sees = visible_in(self).evaluate(self.shape[2], self.shape[3], self.hidden.device)
        return torch.where(sees.expand(self.shape), 0.0, self.hidden).contiguous()

    @property
    def _rows(self) -> int:
        with internals.DisableTorchFunctionSubclass():
            return self.shape[2]

    def _last_rows(self, count: int) -> "LazyMask":
        batch, heads, q_len, k_len = self.shape
        rows = visible_in(self) if count == q_len else visible_in(self).last_rows(count)
        view = LazyMask((batch, heads, count, k_len), self.hidden, rows)
        view._whole = self
        return view

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if args and isinstance(mask := args[0], LazyMask):
            name = getattr(func, "__name__", "")
            if _needs_no_values(mask, func, name, args):
                with internals.DisableTorchFunctionSubclass():
                    return func(*args, **kwargs)
            if mask.is_compact and not kwargs.get("memory_format"):
                compact = _compact_result(mask, func, name, args[1:], kwargs)
                if compact is not None:
                    return compact
        return _on_values(func, args, kwargs)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, func: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached by what passes `__torch_function__` by, such as TorchScript and C++."""
        if func is torch.ops.aten.detach.default and args[0].is_compact:
            return args[0]._last_rows(args[0]._rows)
        return _on_values(func, args, kwargs or {})

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        """The compiler sees a mask as these tensors. It asks again after it has traced a graph."""
        if not self.is_compact:
            return ["kept"], None
        _refuse_lost_write(self)
        names = [name for name in _PARTS if getattr(self, name) is not None]
        return ["hidden", *names], (self.band, self.may_be_packed, self.is_cut)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], rest: Any, shape: Any, _: Any) -> "LazyMask":
        if rest is None:
            mask = LazyMask(shape, parts["kept"], Visible())
            mask._kept = parts["kept"]
            return mask
        start, end, booleans, selected = map(parts.get, _PARTS)
        band, may_be_packed, is_cut = rest
        visible = Visible(band, start, end, booleans, may_be_packed, is_cut, selected)
        mask = LazyMask(shape, parts["hidden"], visible)
        mask._is_graph_input = type(mask.hidden) is not Tensor
        return mask


def lazy_mask(shape: Any, dtype: torch.dtype, device: Any, visible: Visible) -> Tensor:
    hidden = torch.full((), torch.finfo(dtype).min, dtype=dtype, device=device)
    mask: Tensor = _in_graph(list(shape), hidden, *visible)
    return mask


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def _in_graph(shape: list[int], hidden: Tensor, *visible: Any) -> Tensor:
    return LazyMask(shape, hidden, Visible(*visible))


def visible_in(mask: LazyMask) -> Visible:
    """It holds while the mask is compact."""
    return Visible(*[getattr(mask, name) for name in Visible._fields])


@torch.compiler.allow_in_graph  # type: ignore[untyped-decorator]
def confirm_compact(mask: LazyMask) -> Tensor:
    """Runs with the graph's own operations, and so sees the writes that tracing overlooked."""
    if not mask.is_compact:
        raise NotImplementedError(
            "attention_mask: compiled code assigns a number to items of the mask, which needs "
            "PyTorch 2.16; use masked_fill"
        )
    return mask.hidden.clone()


def _needs_no_values(mask: LazyMask, func: Any, name: str, args: Any) -> bool:
    if name == "__set__":  # Checkpointing sets `requires_grad` on its inputs.
        return args[1] is False and mask.is_compact
    is_property = name == "__get__"
    if is_property:
        name = getattr(func.__self__, "__name__", "real")
    if name in _LAYOUT:
        return mask.is_compact
    if is_property:
        return name not in _PROPERTIES_WITH_VALUES
    return name in _QUESTIONS or (name.startswith(("is_", "_is_")) and name != "is_nonzero")


def _compact_result(mask: LazyMask, func: Any, name: str, args: Any, kwargs: Any) -> Tensor | None:
    if name == "contiguous":
        return mask
    if name == "detach":
        return mask._last_rows(mask._rows)
    if name == "__getitem__":
        count = _rows_left_by(args[0], mask)
        return None if count is None else mask._last_rows(count)
    if name in _CONVERSIONS:
        hidden = func(mask.hidden, *args, **kwargs)
        if hidden is mask.hidden:
            return mask
        if hidden.is_floating_point():
            return LazyMask(mask.shape, hidden, visible_in(mask).to(hidden.device))
    return None


def _rows_left_by(index: Any, mask: LazyMask) -> int | None:
    """How many of the last queries an index leaves, if it changes nothing else."""
    cuts = index if isinstance(index, tuple) else (index,)
    if not all(isinstance(cut, slice) and cut.step is None for cut in cuts):
        return None
    shape = mask.hidden.expand(mask.shape)[index].shape
    if shape[2] == 0 or any(shape[axis] != mask.shape[axis] for axis in (0, 1, 3)):
        return None
    return shape[2] if len(cuts) < 3 or cuts[2].stop is None or shape == mask.shape else None


def _on_values(func: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    lazy = {id(x): x for x in tree_leaves((args, kwargs)) if isinstance(x, LazyMask)}
    values = {key: mask._values() for key, mask in lazy.items()}
    args, kwargs = tree_map_only(LazyMask, lambda mask: values[id(mask)], (args, kwargs))
    with internals.DisableTorchFunctionSubclass():
        result = func(*args, **kwargs)
    for key, mask in lazy.items():
        if not _is_apart(result, values[key]):
            mask._kept = values[key]
            _refuse_lost_write(mask)
    return result


def _is_apart(result: Any, values: Tensor) -> bool:
    """An operation that writes to a tensor returns it, or nothing."""
    if isinstance(result, Tensor):
        return not internals.is_alias_of(result, values)
    if isinstance(result, tuple | list):
        return all(_is_apart(part, values) for part in result)
    return isinstance(result, bool | float | str)


def _refuse_lost_write(mask: LazyMask) -> None:
    """A compiled graph cannot turn its caller's compact mask into a real one."""
    if mask._whole is not None:
        _refuse_lost_write(mask._whole)
    elif mask._is_graph_input and mask._kept is not None and internals.version_of(mask._kept):
        raise NotImplementedError(
            "attention_mask: compiled code writes to a mask that was made outside it; "
            "write to a clone"
        )
