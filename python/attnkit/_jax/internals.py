"""All of JAX's private names that attnkit uses. Only calls on automatic mesh axes need them."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax._src import custom_partitioning
from jax.extend.sharding import GSPMDSharding
from jax.interpreters import mlir
from jaxlib import xla_client
from numpy.typing import NDArray


def tiles_of(sharding: Any, rank: int) -> NDArray[Any]:
    """The devices' numbers: by tile along each axis of the array, and then by replica."""
    tiled = sharding._to_xla_hlo_sharding(rank)
    if not tiled.is_tiled():
        return np.zeros((1,) * (rank + 1), np.int64)
    shape = tiled.tile_assignment_dimensions()[:rank]
    return np.reshape(tiled.tile_assignment_devices(), (*shape, -1))


def sharding_of(tiles: NDArray[Any], like: Any) -> Any:
    """The inverse of `tiles_of`, on the devices of another sharding."""
    replicas = [xla_client.OpSharding.Type.REPLICATED]
    tiled = xla_client.HloSharding.subgroup_with_device_ordering(tiles.copy(), replicas)
    return GSPMDSharding(like._device_assignment, tiled)


def lower_partitioned(
    context: mlir.LoweringRuleContext, run: Callable[..., Any], values: Sequence[Any], digest: str
) -> Any:
    """Lowers a function whose first result comes of its one custom_partitioning."""
    # That wants devices, which this lowering lacks. It only looks whether there are several.
    devices = (jax.devices()[0],) * 2
    module = context.module_context.replace(axis_context=mlir.ShardingContext(2, devices))
    with_devices = context.replace(module_context=module)
    results = mlir.lower_fun(run)(with_devices, *values)
    context.set_tokens_out(with_devices.tokens_out)

    # JAX names it by an address, so the persistent cache would never hit. JAX also has a flag that
    # drops the name from the cache's key, which the digest must survive.
    call = results[0].owner
    while "call_target_name" not in call.attributes:
        call = call.operands[0].owner
    callbacks = custom_partitioning._sharding_callbacks
    own = callbacks[call.attributes["backend_config"].value.encode()]
    module.add_keepalive(callbacks.setdefault(digest.encode(), own))
    name = mlir.ir.StringAttr.get(digest)
    call.attributes["backend_config"] = call.attributes["attnkit.digest"] = name
    return results
