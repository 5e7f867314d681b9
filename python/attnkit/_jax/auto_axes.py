"""A pass on automatic mesh axes, whose shardings only the compiler knows.

A part's program cannot know its device: the program need not have a mesh, and within a partly
manual shard_map XLA numbers the devices anew. So what differs between the parts travels in arrays,
with room for as many parts as there could be. Steps of the seed go in, and terms of sums come out.
"""

import hashlib
import math
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.experimental.custom_partitioning import custom_partitioning
from jax.interpreters import mlir
from numpy.typing import NDArray

from attnkit._frameworks import Array, sum_dtype
from attnkit._jax import internals, passes
from attnkit._jax.cuts import Cuts
from attnkit._jax.explicit_axes import mesh_of
from attnkit._jax.mapping import run_mapped

_NO_MESH = jax.sharding.AbstractMesh((), ())


class _Axis(NamedTuple):
    """Of the finest cutting `along` a way, it has the cuts from `coarse` parts to `fine` parts."""

    extent: int
    along: str = ""
    coarse: int = 1
    fine: int = 1


class AutoParts:
    def __init__(self, context: mlir.LoweringRuleContext, cuts: Cuts) -> None:
        self._context, self._cuts, self._devices = context, cuts, _automatic_devices(context)
        most = {along: math.gcd(cuts.most_parts(along), self._devices) for along in cuts.axes}
        # How many parts there can be along each way.
        self.most = {along: count for along, count in most.items() if count > 1}

    def lower(self, values: Sequence[Any]) -> Any:
        context = self._context
        function = custom_partitioning(lambda *arrays: self._run_part({}, *arrays))
        rule, sizes = _einsum(self._operands(), self._results())
        function.def_partition(self._partition, sharding_rule=rule, decode_shardings=False, **sizes)
        seeded = [self._cuts.seed_steps(*x) for x in self._seeded().items()]

        def run(*arrays: Array) -> list[Array]:
            terms = function(*arrays, *map(jnp.asarray, seeded))
            outlines = zip(terms, self._cuts.made.values(), strict=True)
            return [_summed(x, like) if x.ndim > like.ndim else x for x, like in outlines]

        return internals.lower_partitioned(context, run, values, self._digest())

    def _seeded(self) -> dict[str, int]:
        return {along: count for along, count in self.most.items() if self._cuts.moves_seed(along)}

    def _cut_into(self, along: str, at: int) -> int:
        return math.gcd(self._cuts.extent(along, at), self.most[along])

    def _own_axes(self, at: int) -> list[_Axis]:
        axes = [_Axis(extent) for extent in self._cuts.shapes[at]]
        for along in self.most:
            if (axis := self._cuts.axes[along].get(at)) is not None:
                axes[axis] = _Axis(axes[axis].extent, along, 1, self._cut_into(along, at))
        return axes

    def _axes_of_terms(self, at: int) -> list[_Axis]:
        cuts = [(along, self._cut_into(along, at), most) for along, most in self.most.items()]
        return [_Axis(most // own, along, own, most) for along, own, most in cuts if own < most]

    def _operands(self) -> list[list[_Axis]]:
        steps = [[_Axis(most, along, 1, most), _Axis(2)] for along, most in self._seeded().items()]
        return [*map(self._own_axes, range(self._cuts.operands)), *steps]

    def _results(self) -> list[list[_Axis]]:
        made = range(self._cuts.operands, len(self._cuts.shapes))
        return [self._axes_of_terms(at) + self._own_axes(at) for at in made]

    def _run_part(self, counts: dict[str, int], *shards: Array) -> list[Array]:
        cuts = self._cuts
        arrays = cuts.reseeded(shards[: cuts.operands], [x[0] for x in shards[cuts.operands :]])
        results = []
        for at, term in enumerate(run_mapped(cuts.call, *arrays), cuts.operands):
            room = [x.extent // _parts(x, counts.get(x.along, 1)) for x in self._axes_of_terms(at)]
            results.append(_spread(term, room) if room else term)
        return results

    def _partition(self, _: Any, operands: Any, results: Any) -> Any:
        """Follows the array that is in the most parts."""
        layouts = self._operands() + self._results()
        tiles = [internals.tiles_of(x.sharding, x.ndim) for x in (*operands, *results)]
        counts, grid = max(map(self._grid, layouts, tiles), key=lambda x: math.prod(x[0].values()))
        like = operands[0].sharding
        shardings = [internals.sharding_of(_tiles(x, counts, grid), like) for x in layouts]

        def run(*shards: Array) -> list[Array]:
            # The caller's mesh may still be set, but this program is one device's.
            with jax.sharding.use_abstract_mesh(_NO_MESH):
                return self._run_part(counts, *shards)

        return _NO_MESH, run, shardings[len(operands) :], tuple(shardings[: len(operands)])

    def _grid(self, axes: Sequence[_Axis], tiles: NDArray[Any]) -> tuple[dict[str, int], Any]:
        """The parts along each way; and the devices, by part along each and then by replica."""
        kept = {
            x.along: at
            for at, x in enumerate(axes)
            if x.coarse == 1 and tiles.shape[at] > 1 and x.fine % tiles.shape[at] == 0
            if self._cuts.allows(x.along, tiles.shape[at])
        }
        return {x: tiles.shape[at] for x, at in kept.items()}, _leading(tiles, [*kept.values()])

    def _digest(self) -> str:
        """Of all that the parts' program follows from, the same in every process."""
        call, context = self._cuts.call, self._context
        program = passes.run.trace(call.role, call.recipe, call.slices(context.avals_in)).jaxpr
        facts = str(program), call.recipe.mask_codes, call.names, context.module_context.platforms
        return hashlib.sha256(
            repr((*facts, self._operands(), self._results())).encode()
        ).hexdigest()


def _automatic_devices(context: mlir.LoweringRuleContext) -> int:
    axes = context.module_context.axis_context
    # An exported program cannot hold the Python that partitions it, and the rule is Shardy's.
    has_shardy = getattr(jax.config, "jax_use_shardy_partitioner", True)
    if context.module_context.lowering_parameters.for_export or not has_shardy:
        return 1
    if isinstance(axes, mlir.SPMDAxisContext):
        # In JAX 0.10.0, the context has only the manual axes of the innermost shard_map.
        manual = {*axes.manual_axes, *mesh_of(context.avals_in).manual_axes}
        return math.prod(size for name, size in axes.mesh.shape.items() if name not in manual)
    return int(axes.num_devices)


def _spread(term: Array, room: Sequence[int]) -> Array:
    """In equal shares, whose sum XLA makes a product. It would store a padding with zeros."""
    return jax.lax.broadcast(term.astype(sum_dtype(term)) / math.prod(room), room)


def _summed(terms: Array, like: Any) -> Array:
    return terms.sum(range(terms.ndim - like.ndim)).astype(like.dtype)


def _parts(axis: _Axis, count: int) -> int:
    return math.gcd(count, axis.fine) // math.gcd(count, axis.coarse)


def _tiles(axes: Sequence[_Axis], counts: dict[str, int], grid: NDArray[Any]) -> NDArray[Any]:
    """The devices: by tile along each of an array's axes, and then by replica."""
    shape: list[int] = []
    places: dict[int, int] = {}
    for along, count in counts.items():
        # The axis that makes the coarser cuts is the later one.
        own = {at: _parts(x, count) for at, x in reversed([*enumerate(axes)]) if x.along == along}
        places |= {at: place for place, at in enumerate(own, len(shape))}
        shape += [*own.values(), count // math.prod(own.values())]
    tiles = _leading(grid.reshape(*shape, -1), [places[at] for at in sorted(places)])
    return np.expand_dims(tiles, [at for at in range(len(axes)) if at not in places])


def _leading(array: NDArray[Any], axes: Sequence[int]) -> NDArray[Any]:
    """Has these axes first, and then all others as one."""
    moved = np.moveaxis(array, axes, range(len(axes)))
    return moved.reshape(*moved.shape[: len(axes)], -1)


def _einsum(operands: list[list[_Axis]], results: list[list[_Axis]]) -> tuple[str, dict[str, int]]:
    """Shardy's rule, and the sizes that no axis tells. A factor is a step to a finer cutting."""
    every = [x for axes in operands + results for x in axes]
    sizes: dict[str, int] = {}
    spelled = []
    for at, axis in enumerate(every):
        counts = {n for x in every if x.along == axis.along for n in (x.coarse, x.fine)}
        steps = pairwise(sorted(n for n in counts if axis.coarse <= n <= axis.fine))
        factors = {f"{axis.along}_{fine}": fine // coarse for coarse, fine in steps}
        if (rest := axis.extent // math.prod(factors.values())) > 1 or not factors:
            factors[f"rest{at}"] = rest
        sizes |= factors
        spelled.append(" ".join(factors))
    words = (f"({x})" if " " in x else x for x in spelled)
    sides = [
        ", ".join(" ".join(next(words) for _ in x) for x in side) for side in (operands, results)
    ]
    return " -> ".join(sides), {name: size for name, size in sizes.items() if name not in spelled}
