"""DTensors: each rank attends to its own sequences or heads, and sends nothing."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.distributed.tensor import DTensor, Partial, Placement, Replicate, Shard

from attnkit._frameworks import Arrays, torch_is_compiling
from attnkit._frameworks.base import as_int64
from attnkit._frameworks.rehearsal import stand_ins
from attnkit._operation import Operation
from attnkit._transforms.recipe import Operands, Recipe, split
from attnkit._transforms.sharding import Along, cuts, cuts_of_made, divides, seed_of_part

_ALONG: tuple[Along, ...] = "heads", "batch"
# The backward of `to_local` was not differentiable, which lost terms of a second derivative.
_CUTS_GRAPH_OF_BACKWARD = torch.__version__ < "2.16"


def on_shards(
    run: Callable[[Operation, Arrays], Arrays], operation: Operation, inputs: Arrays
) -> Arrays:
    """The arrays follow the leader's placements. A plain tensor counts as replicated."""
    recipe, operands = split(operation, inputs)
    names = [*inputs, *["mask"] * len(operands.of_mask)]
    arrays = _on_one_mesh(names, operands.flat())
    # PyTorch's context parallelism reorders the tokens, so gathering them would be wrong.
    if "q" in inputs and any(x.is_shard(arrays[0].ndim - 3) for x in arrays[0].placements):
        raise NotImplementedError(
            "q: a DTensor may be sharded by batch or by head; for tokens, use attnkit.distributed"
        )
    if not torch.compiler.is_compiling():
        # Shapes that disagree could agree once they are cut.
        operation.rehearse(stand_ins(inputs, {}))
    plan = _Plan(recipe, operands.holding([tuple(x.shape) for x in arrays]), arrays[0])

    shards = []
    for at, (name, array) in enumerate(zip(names, arrays, strict=True)):
        placements, of_gradient = plan.placements_of(at)
        if name in operation.written:
            _expect_placed(name, inputs[name], placements)
        else:
            array = array.redistribute(placements=placements)
        shards.append(array.to_local(grad_placements=of_gradient))
        if _CUTS_GRAPH_OF_BACKWARD and shards[-1].requires_grad and not torch_is_compiling():
            shards[-1].register_hook(_refuse_graph)
    own = operands.holding(shards)
    part = recipe.operation(own.of_mask)
    if recipe.has_dropout:
        part.settings["seed"] = as_int64(
            seed_of_part(part.settings["seed"], plan.first("batch"), plan.first("heads"))
        )
    results = run(part, dict(own.inputs))
    return {
        name: inputs[name] if name in inputs else plan.whole(name, results[name])
        for name in operation.requested
    }


class _Plan:
    """What each axis of the mesh shares out: the batch, the heads or nothing."""

    def __init__(self, recipe: Recipe, shapes: Operands, leader: DTensor) -> None:
        self._recipe, self._shapes, self._mesh = recipe, shapes, leader.device_mesh
        self._cuts: dict[Along, Any] = {along: cuts(recipe, shapes, along) for along in _ALONG}
        self._along: list[Along | None] = []
        self._parts, self._place = dict.fromkeys(_ALONG, 1), dict.fromkeys(_ALONG, 0)
        for axis, placement in enumerate(leader.placements):
            size = self._mesh.size(axis)
            self._along.append(along := self._choose(placement, size))
            if along is not None:
                self._parts[along] *= size
                self._place[along] = self._place[along] * size + self._mesh.get_local_rank(axis)

    def first(self, along: Along) -> int:
        """This rank's first sequence or head."""
        place, shape = self._place[along], self._shapes.flat()[0]
        return place and place * (shape[self._cuts[along][0]] // self._parts[along])

    def placements_of(self, at: int) -> tuple[list[Placement], list[Placement]]:
        """For one of the operands, and for its gradient."""
        own = self._placed(lambda along: self._cuts[along][at], Replicate())
        return own, self._placed(lambda along: self._cuts[along][at], Partial())

    def whole(self, name: str, shard: Tensor) -> DTensor:
        # An extent of 1 would be taken for one that broadcasts.
        cut = partial(cuts_of_made, self._recipe, self._shapes, {name: (2,) * shard.ndim})
        placements = self._placed(lambda along: cut(along)[name], Partial())
        return DTensor.from_local(shard, self._mesh, placements)

    def _placed(self, axis_of: Callable[[Along], int | None], uncut: Placement) -> list[Placement]:
        def placement(along: Along) -> Placement:
            return uncut if (axis := axis_of(along)) is None else Shard(axis)

        return [Replicate() if along is None else placement(along) for along in self._along]

    def _choose(self, placement: Placement, size: int) -> Along | None:
        """A placement that the kernels cannot take is traded for one that they can."""
        possible = [
            along
            for along, axes in self._cuts.items()
            if axes is not None and divides(self._parts[along] * size, self._shapes.flat(), axes)
        ]
        if placement.is_replicate() or not possible:
            return None
        own = getattr(placement, "dim", -1)
        return next((x for x in possible if self._cuts[x][0] == own), possible[0])


def _on_one_mesh(names: list[str], arrays: list[Tensor]) -> list[DTensor]:
    mesh = next(x.device_mesh for x in arrays if isinstance(x, DTensor))
    placed = []
    for name, array in zip(names, arrays, strict=True):
        if not isinstance(array, DTensor):
            # Ranks that hold the same rows must drop the same scores, so a drawn seed is broadcast.
            array = DTensor.from_local(array, mesh, run_check=name == "seed_offset")
        elif array.device_mesh != mesh:
            raise ValueError(f"{name}: expected the mesh {mesh}, got {array.device_mesh}")
        placed.append(array)
    return placed


def _refuse_graph(gradient: Tensor) -> None:
    if torch.is_grad_enabled():
        raise NotImplementedError("create_graph: attnkit needs PyTorch 2.16 for that on DTensors")


def _expect_placed(name: str, array: Tensor, placements: Sequence[Placement]) -> None:
    if not isinstance(array, DTensor) or list(array.placements) != list(placements):
        got = array.placements if isinstance(array, DTensor) else "a plain tensor"
        raise ValueError(
            f"{name}: expected a DTensor placed as {placements}, to be written in place, got {got}"
        )
