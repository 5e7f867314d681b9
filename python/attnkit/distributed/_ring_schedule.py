"""Which scores a rank computes as each rank's keys come by."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

import torch
from torch import Tensor

from attnkit import masks
from attnkit.distributed._sharding import Sharding


@dataclass(frozen=True)
class Block:
    """Some of this rank's rows against some of the keys of rank `source`."""

    source: int
    rows: slice
    keys: slice
    causal: bool = False
    needs_ranges: bool = False


@dataclass(frozen=True)
class Step:
    distance: int  # the keys come from this many ranks down the ring
    block: Block | None  # None if this rank only passes them on


@dataclass
class RingSchedule:
    """A row at position `p` sees the keys of its document from `p - left` to `p + right`."""

    sharding: Sharding
    q: Tensor
    k: Tensor
    left: int | None
    right: int | None
    document_ids: Tensor | None

    def __post_init__(self) -> None:
        self._q_len, self._k_len = self.q.shape[1], self.k.shape[1]
        self._q_chunk = self._q_len // self.sharding.chunks_each
        self._k_chunk = self._k_len // self.sharding.chunks_each
        unbounded = (self._q_len + self._k_len) * self.sharding.size
        self._left, self._right = (
            unbounded if bound is None else min(bound, unbounded)
            for bound in (self.left, self.right)
        )

    def own_block(self) -> Block:
        rank, rows, keys = self.sharding.rank, slice(0, self._q_len), slice(0, self._k_len)
        only_causal = self.left is None and self.right == 0 and self.document_ids is None
        # A shard's tokens are in order, so the causal mask among them is the usual one.
        if only_causal and self._q_len == self._k_len:
            return Block(rank, rows, keys, causal=True)
        chunks = self.sharding.chunks_of(rank)
        return Block(rank, rows, keys, needs_ranges=not self._sees_all(chunks, chunks))

    def own_halves(self) -> tuple[Block, Block]:
        """`own_block`, as its early rows and its late rows."""
        block, middle = self.own_block(), self._q_len // 2
        early = slice(0, middle)
        return (
            replace(block, rows=early, keys=early if block.causal else block.keys),
            replace(block, rows=slice(middle, self._q_len)),
        )

    def remote_steps(self) -> list[Step]:
        """Their distances are the same on every rank, and leave out those that no rank needs."""
        sharding, distances = self.sharding, {0}
        for chunk in reversed(range(sharding.chunk_count)):
            owner, sources = sharding.owner_of(chunk), map(sharding.owner_of, self._reach(chunk))
            distances.update((owner - source) % sharding.size for source in sources)
            if len(distances) == sharding.size:
                break
        return [
            Step(distance, self._remote_block((sharding.rank - distance) % sharding.size))
            for distance in sorted(distances - {0})
        ]

    def mask_options(self, block: Block) -> dict[str, Any]:
        if not block.needs_ranges:
            return {"causal": block.causal}
        # A range of the sequence's keys is also a range of those in any one shard.
        bounds = self._key_ranges[..., block.rows]
        keys_before = sum(
            (bounds - chunk * self._k_chunk).clamp(0, self._k_chunk)
            for chunk in self.sharding.chunks_of(block.source)
        )
        return {"mask": masks.ranges(*(keys_before - block.keys.start))}

    def _remote_block(self, source: int) -> Block | None:
        q_chunks = self.sharding.chunks_of(self.sharding.rank)
        k_chunks = self.sharding.chunks_of(source)
        pairs = [
            (row, key)
            for row, q_chunk in enumerate(q_chunks)
            for key, k_chunk in enumerate(k_chunks)
            if k_chunk in self._reach(q_chunk)
        ]
        if not pairs:
            return None
        rows, keys = (slice(min(at), max(at) + 1) for at in zip(*pairs, strict=True))
        return Block(
            source,
            slice(rows.start * self._q_chunk, rows.stop * self._q_chunk),
            slice(keys.start * self._k_chunk, keys.stop * self._k_chunk),
            needs_ranges=not self._sees_all(q_chunks[rows], k_chunks[keys]),
        )

    def _positions(self, q_chunk: int) -> tuple[int, int]:
        """Those of its first and last rows. The last row of all is level with the last key."""
        first = q_chunk * self._q_chunk + (self._k_len - self._q_len) * self.sharding.size
        return first, first + self._q_chunk - 1

    def _reach(self, q_chunk: int) -> range:
        """The chunks of keys that the band of these rows touches."""
        if not self._q_len or not self._k_len:
            return range(0)
        first, last = self._positions(q_chunk)
        return range(
            max((first - self._left) // self._k_chunk, 0),
            min((last + self._right) // self._k_chunk + 1, self.sharding.chunk_count),
        )

    def _sees_all(self, q_chunks: tuple[int, ...], k_chunks: tuple[int, ...]) -> bool:
        first_row, last_row = self._positions(q_chunks[0])[0], self._positions(q_chunks[-1])[1]
        first_key, last_key = k_chunks[0] * self._k_chunk, (k_chunks[-1] + 1) * self._k_chunk - 1
        in_band = last_row - self._left <= first_key and last_key <= first_row + self._right
        return in_band and self.document_ids is None

    @cached_property
    def _key_ranges(self) -> Tensor:
        """`[2, rows]` or `[2, batch, rows]`: each row's range of the whole sequence's keys."""
        in_chunk = torch.arange(self._q_chunk, device=self.q.device)
        chunks = self.sharding.chunks_of(self.sharding.rank)
        positions = torch.cat([in_chunk + self._positions(chunk)[0] for chunk in chunks])
        start, end = positions - self._left, positions + self._right + 1
        if (ids := self.document_ids) is not None:
            runs = (ids != ids.roll(1, -1)).cumsum(-1).contiguous()
            own_runs = self.sharding.own_shard(runs, -1)
            start = start.maximum(torch.searchsorted(runs, own_runs))
            end = end.minimum(torch.searchsorted(runs, own_runs, right=True))
        return torch.stack([start, end])
