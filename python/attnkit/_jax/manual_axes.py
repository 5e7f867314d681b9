"""The mesh axes over which an array varies inside shard_map."""

from typing import Any

import jax

from attnkit._frameworks import Array


def _axes_of(array: Array) -> frozenset[Any]:
    return frozenset(jax.typeof(array).manual_axis_type.varying)


def varying_like(tree: Any, others: Any) -> Any:
    """Marks the arrays of `tree` as varying wherever any of `others` does.

    The derivative of this cast sums a replicated array's gradient over the devices.
    """
    axes = frozenset().union(*map(_axes_of, jax.tree.leaves(others)))
    return jax.tree.map(lambda x: jax.lax.pcast(x, tuple(axes - _axes_of(x)), to="varying"), tree)
