"""The tables of a decoding step's rotary position embedding."""

from torch import Tensor

from attnkit.compat.flash_attn._arguments import check_axes, check_device


def checked_tables(cos: Tensor | None, sin: Tensor | None, q: Tensor) -> tuple[Tensor, Tensor]:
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
    return cos, sin
