"""A pass on explicit mesh axes, whose shardings are in the arrays' types, as a shard_map."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.sharding import NamedSharding

from attnkit._frameworks import Array
from attnkit._jax.cuts import Cuts

_Run = Callable[..., Sequence[Array]]


def mesh_of(types: Sequence[Any]) -> Any:
    """An array that was made outside of any mesh has an empty one."""
    meshes = [x.sharding.mesh for x in types]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])


def sharded_like(array: Array, like: Any) -> Array:
    """`like` is a type."""
    return jax.reshard(array, like.sharding) if like.sharding.mesh.explicit_axes else array


def with_rows_of(array: Array, queries: Any) -> Array:
    """Cuts a result again along the rows of `queries`, a type, that the call took whole."""
    own = jax.typeof(array)
    spec = _names_of(own)
    for axis, names in enumerate(_names_of(queries)[: min(queries.ndim - 1, own.ndim)]):
        if not spec[axis] and not any(x in taken for x in names for taken in spec):
            spec[axis] = names
    return sharded_like(array, own.update(sharding=own.sharding.update(spec=jax.P(*spec))))


def _names_of(like: Any) -> list[tuple[str, ...]]:
    """For each axis of a type, the mesh's axes that shard it."""
    spec = like.sharding.spec
    specs = [spec[axis] for axis in range(like.ndim)]
    return [x if isinstance(x, tuple) else () if x is None else (x,) for x in specs]


class ExplicitParts:
    """Along each way, it follows the first operand that is sharded so."""

    def __init__(self, cuts: Cuts, types: Sequence[Any]) -> None:
        self._cuts, self._mesh = cuts, mesh_of(types)
        # The mesh's axes that share out each way.
        self._names: dict[str, tuple[str, ...]] = {}
        for along, axes in cuts.axes.items():
            for names in (_names_of(x)[axes[at]] for at, x in enumerate(types) if at in axes):
                is_free = not any(x in taken for x in names for taken in self._names.values())
                if names and is_free and cuts.allows(along, self._size(names)):
                    self._names[along] = names
                    break

    def sharding(self, at: int) -> NamedSharding:
        cuts = self._cuts
        own = {cuts.axes[x][at]: names for x in self._names if (names := self._split(x, at)[0])}
        return NamedSharding(self._mesh, jax.P(*map(own.get, range(len(cuts.shapes[at])))))

    def run(self, run_part: _Run, *arrays: Array) -> Any:
        shardings = [self.sharding(at) for at in range(len(self._cuts.shapes))]
        specs = [x.spec for x in shardings]
        return jax.shard_map(
            partial(self._on_shards, run_part),
            mesh=self._mesh,
            axis_names=set(self._mesh.explicit_axes),
            in_specs=tuple(specs[: len(arrays)]),
            out_specs=specs[len(arrays) :],
            check_vma=False,
        )(*map(jax.reshard, arrays, shardings))

    def _size(self, names: Sequence[str]) -> int:
        return math.prod(self._mesh.shape[name] for name in names)

    def _split(self, along: str, at: int) -> tuple[tuple[str, ...], tuple[str, ...]]:
        """The mesh's axes that cut an array, and those over which its shards are shared."""
        names, extent = self._names[along], self._cuts.extent(along, at)
        if at not in self._cuts.axes[along]:
            return (), names
        cutting = sum(extent % self._size(names[: end + 1]) == 0 for end in range(len(names)))
        return names[:cutting], names[cutting:]

    def _on_shards(self, run_part: _Run, *shards: Array) -> list[Array]:
        steps = [
            jnp.asarray(self._cuts.seed_steps(along, self._size(names)))[lax.axis_index(names)]
            for along, names in self._names.items()
            if self._cuts.moves_seed(along)
        ]
        arrays = self._cuts.reseeded([self._own_head(*x) for x in enumerate(shards)], steps)
        return [self._summed(*x) for x in enumerate(run_part(*arrays), len(shards))]

    def _shared_heads(self, at: int) -> tuple[int, Array, int] | None:
        """If parts share a shard's KV heads: how many it has, which is this part's, and where."""
        if "heads" not in self._names or at not in self._cuts.axes["heads"]:
            return None
        cutting, sharing = self._split("heads", at)
        if not sharing:
            return None
        heads = self._cuts.extent("heads", at) // self._size(cutting)
        own = lax.axis_index(sharing) // (self._size(sharing) // heads)
        return heads, own, self._cuts.axes["heads"][at]

    def _own_head(self, at: int, array: Array) -> Array:
        shared = self._shared_heads(at)
        return array if shared is None else lax.dynamic_index_in_dim(array, *shared[1:])

    def _summed(self, at: int, array: Array) -> Array:
        if (shared := self._shared_heads(at)) is not None:
            heads, own, axis = shared
            zeros = jnp.repeat(jnp.zeros_like(array), heads, axis)
            array = lax.dynamic_update_index_in_dim(zeros, array, own, axis)
        return lax.psum(array, tuple(x for along in self._names for x in self._split(along, at)[1]))
