"""How devices can share out a pass: along its axes of vmap, its batch and its heads."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from numpy.typing import NDArray

from attnkit._frameworks.base import Array, Shape
from attnkit._jax.passes import Pass
from attnkit._transforms import sharding


class Cuts:
    """Arrays count through the operands, and on through what the pass makes."""

    def __init__(self, call: Pass, arrays: Sequence[Array]) -> None:
        self.call, self.operands, self.made = call, len(arrays), call.outline(arrays)
        self.shapes: list[Shape] = [x.shape for x in (*arrays, *self.made.values())]
        # For each way to share the work, the axis on which it cuts each array that it cuts.
        self.axes: dict[str, dict[int, int]] = {}
        if any(0 in shape for shape in self.shapes):
            return
        for level in range(call.depth):
            if mapped := {at: level for at, x in enumerate(self.shapes) if x[level] > 1}:
                self.axes[f"mapped{level}"] = mapped
        operands = call.operands([x.shape[call.depth :] for x in arrays])
        made = {name: x.shape[call.depth :] for name, x in self.made.items()}
        for along in ("batch", "heads"):
            if (axes := sharding.cuts(call.recipe, operands, along)) is not None:
                axes += sharding.cuts_of_made(call.recipe, operands, made, along).values()
                self.axes[along] = {n: call.depth + x for n, x in enumerate(axes) if x is not None}

    def extent(self, along: str, at: int) -> int:
        """1 for an array that goes whole to every part, or is the sum of theirs."""
        return self.shapes[at][self.axes[along][at]] if at in self.axes[along] else 1

    def most_parts(self, along: str) -> int:
        """Several parts may read one KV head, but not write it."""
        may_share = along == "heads" and not self.call.recipe.kind.written
        return (max if may_share else min)(self.extent(along, at) for at in self.axes[along])

    def allows(self, along: str, count: int) -> bool:
        extents = [self.extent(along, at) for at in self.axes[along]]
        keeps_groups = all(x % count == 0 or count % x == 0 for x in extents)
        return self.most_parts(along) % count == 0 and keeps_groups

    def moves_seed(self, along: str) -> bool:
        return self.call.recipe.has_dropout and along in ("batch", "heads")

    def seed_steps(self, along: str, count: int) -> NDArray[Any]:
        """What each part adds to the seed, as two halves: JAX may have no 64-bit integers."""
        firsts = range(0, self.extent(along, 0), self.extent(along, 0) // count)
        places = [(first, 0) if along == "batch" else (0, first) for first in firsts]
        steps = np.array([sharding.seed_of_part(0, *x) % 2**64 for x in places], "<u8")
        return steps.view("<u4").reshape(count, 2)

    def reseeded(self, arrays: Sequence[Array], steps: Sequence[Array]) -> list[Array]:
        operands = self.call.operands(arrays)
        for step in steps:
            seed = operands.inputs["seed_offset"]
            low = seed[..., 0] + step[0]
            high = seed[..., 1] + step[1] + (low < step[0]).astype(np.uint32)
            operands.inputs["seed_offset"] = jnp.stack([low, high], -1)
        return operands.flat()
