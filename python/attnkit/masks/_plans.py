"""Keeps a mask's tile plans, so that a model's layers share the cost of making them."""

from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from typing import NamedTuple

from attnkit._frameworks import Array, framework_of, own
from attnkit.masks._nodes import MaskArray

_MAX_PLANS = 8


class _Entry(NamedTuple):
    plan: Array
    versions: list[Hashable | None]
    # A tensor's version holds its id, which another may take once it is freed.
    cu_seqlens: Sequence[Array]


def _version_of(offsets: Array) -> Hashable | None:
    if offsets is None:
        return "absent"
    array = own("cu_seqlens", offsets)
    return framework_of("cu_seqlens", array).version(array)


class PlanCache:
    def __init__(self, arrays: Sequence[MaskArray]) -> None:
        self._arrays = arrays
        self._entries: OrderedDict[Hashable, _Entry] = OrderedDict()

    def __len__(self) -> int:
        return len(self._entries)

    def get(
        self, purpose: Hashable, cu_seqlens: Sequence[Array], make_plan: Callable[[], Array]
    ) -> Array:
        """`purpose` holds all that the plan depends on but the values in arrays."""
        versions = [array.version() for array in self._arrays]
        versions += map(_version_of, cu_seqlens)
        if None in versions:
            return make_plan()
        entry = self._entries.get(purpose)
        if entry is None or entry.versions != versions:
            # Never planned in place: a backward pass may still need the old plan.
            entry = self._entries[purpose] = _Entry(make_plan(), versions, cu_seqlens)
            if len(self._entries) > _MAX_PLANS:
                self._entries.popitem(last=False)
        return entry.plan
