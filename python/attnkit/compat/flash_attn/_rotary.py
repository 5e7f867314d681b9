"""The tables of a decoding step's rotary position embedding."""

from typing import TypeVar

from torch import Tensor

from attnkit.compat.flash_attn._arguments import check_axes, check_device

_Keys = TypeVar("_Keys")


def checked_tables(
    cos: Tensor | None, sin: Tensor | None, q: Tensor, k: _Keys | None
) -> tuple[Tensor, Tensor, _Keys]:
    """Gives both tables and `k`, none of which may be missing."""
    if cos is None or sin is None:
        raise ValueError("rotary_cos and rotary_sin: expected both or neither, got one")
    check_axes("rotary_cos", cos, "positions", "rotary_dim / 2")
    check_axes("rotary_sin", sin, *cos.shape)
    for name, table in (("rotary_cos", cos), ("rotary_sin", sin)):
        if not table.is_floating_point():
            raise TypeError(f"{name}: expected a float dtype, got {table.dtype}")
        check_device(name, table, q)
    if cos.shape[0] == 0 or 2 * cos.shape[1] > q.shape[-1]:
        raise ValueError(
            f"rotary_cos: expected at least 1 row and at most dim / 2 = {q.shape[-1] // 2} "
            f"columns, got shape {list(cos.shape)}"
        )
    if k is None:
        raise ValueError("k: expected new keys to go with rotary_cos and rotary_sin, got None")
    return cos, sin, k
