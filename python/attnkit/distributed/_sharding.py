"""Which rank of which group holds which tokens."""

from dataclasses import dataclass
from typing import Literal

import torch
import torch.distributed as dist
from torch import Tensor

Layout = Literal["zigzag", "contiguous"]


@dataclass(frozen=True)
class Sharding:
    """The sequence is cut into equal chunks. Rank `r` holds chunk `r` and, in a zigzag, also the
    `r`th from the end, which gives every rank the same number of causal scores.
    """

    group_name: str  # operators cannot take the group itself
    rank: int  # within the group
    size: int
    zigzag: bool

    @staticmethod
    def of(group: dist.ProcessGroup | None, layout: Layout) -> "Sharding":
        if layout not in ("zigzag", "contiguous"):
            raise ValueError(f"layout: expected 'zigzag' or 'contiguous', got {layout!r}")
        if not dist.is_initialized():
            raise ValueError(
                "group: expected a process group, got none: "
                "call torch.distributed.init_process_group first"
            )
        if group is None:
            group = dist.group.WORLD
        if isinstance(group, int) and group == dist.GroupMember.NON_GROUP_MEMBER:
            raise ValueError(f"group: expected one with rank {dist.get_rank()}, got one without it")
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group: expected a ProcessGroup or None, got {type(group).__name__}")
        size = group.size()
        # The layouts agree on one rank, where there is no reason to ask for an even length.
        return Sharding(group.group_name, group.rank(), size, layout == "zigzag" and size > 1)

    @property
    def chunks_each(self) -> int:
        return 2 if self.zigzag else 1

    @property
    def chunk_count(self) -> int:
        return self.chunks_each * self.size

    def chunks_of(self, rank: int) -> tuple[int, ...]:
        """In rising order, so a shard's tokens are in the order of the sequence."""
        return (rank, self.chunk_count - 1 - rank) if self.zigzag else (rank,)

    def owner_of(self, chunk: int) -> int:
        return chunk if chunk < self.size else self.chunk_count - 1 - chunk

    def check_shard(self, name: str, x: Tensor, dim: int) -> None:
        if x.shape[dim] % self.chunks_each:
            raise ValueError(
                f"{name}: expected an even length, as `shard` gives in the zigzag layout, "
                f"got {x.shape[dim]} in shape {list(x.shape)}"
            )

    def own_shard(self, whole: Tensor, dim: int) -> Tensor:
        length = whole.shape[dim] // self.chunk_count
        chunks = [whole.narrow(dim, at * length, length) for at in self.chunks_of(self.rank)]
        return torch.cat(chunks, dim).contiguous()

    def split(self, whole: Tensor, dim: int) -> Tensor:
        """Every rank's shard, along a new first axis. `dim` is not negative."""
        chunks = cut(whole, dim, self.chunk_count)
        if not self.zigzag:
            return chunks
        early, late = chunks.chunk(2)
        return torch.cat([early, late.flip(0)], dim + 1)

    def join(self, shards: Tensor, dim: int) -> Tensor:
        """Undoes `split`."""
        if not self.zigzag:
            return uncut(shards, dim)
        early, late = shards.movedim(0, dim).tensor_split(2, dim + 1)
        return torch.cat([early, late.flip(dim)], dim).flatten(dim, dim + 1)


def cut(x: Tensor, dim: int, count: int) -> Tensor:
    """Equal runs of axis `dim`, which is not negative, along a new first axis."""
    return torch.unflatten(x, dim, (count, x.shape[dim] // count)).movedim(dim, 0)


def uncut(parts: Tensor, dim: int) -> Tensor:
    return parts.movedim(0, dim).flatten(dim, dim + 1)
