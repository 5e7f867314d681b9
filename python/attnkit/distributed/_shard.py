"""Splits a sequence between ranks, and joins it again."""

import torch.distributed as dist
from torch import Tensor

from attnkit.distributed._inputs import check_tensor
from attnkit.distributed._sharding import Layout, Sharding
from attnkit.distributed._transfers import all_to_all, for_every_rank


def _axis(x: Tensor, dim: int) -> int:
    check_tensor("x", x)
    if not isinstance(dim, int):
        raise TypeError(f"dim: expected an integer, got {type(dim).__name__}")
    if not -x.ndim <= dim < x.ndim:
        raise ValueError(f"dim: expected an axis of shape {list(x.shape)}, got {dim}")
    return dim % x.ndim


def shard(
    x: Tensor, dim: int = 1, *, group: dist.ProcessGroup | None = None, layout: Layout = "zigzag"
) -> Tensor:
    """A copy of this rank's tokens of `x`, which every rank holds whole. Nothing is sent.

    Args:
        x: Of any dtype, so token ids, positions and labels can be split like q, k and v.
        dim: The sequence axis.
        group: The ranks that share the sequence; all of them by default.
        layout: "zigzag" gives rank `r` chunks `r` and `2 * ranks - 1 - r` of `2 * ranks`.
            "contiguous" gives it chunk `r` of `ranks`.
    """
    sharding, dim = Sharding.of(group, layout), _axis(x, dim)
    if x.shape[dim] % sharding.chunk_count:
        raise ValueError(
            f"x: expected a length that is a multiple of {sharding.chunk_count}, for the {layout} "
            f"layout on {sharding.size} ranks, got {x.shape[dim]} in shape {list(x.shape)}"
        )
    return sharding.own_shard(x, dim)


def unshard(
    x: Tensor, dim: int = 1, *, group: dist.ProcessGroup | None = None, layout: Layout = "zigzag"
) -> Tensor:
    """Undoes `shard`: gives every rank the whole sequence, in order.

    The gradient of `x` sums what every rank's loss gives its tokens. So a loss that all ranks
    compute alike counts once for each rank, which DistributedDataParallel's mean undoes.
    """
    sharding, dim = Sharding.of(group, layout), _axis(x, dim)
    sharding.check_shard("x", x, dim)
    (shards,) = all_to_all(sharding, for_every_rank(sharding, x))
    return sharding.join(shards, dim)
