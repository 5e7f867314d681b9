"""A selection of keys for each query: its sizes, its random indices and what they make visible."""

from dataclasses import dataclass, replace
from typing import Literal

import torch
from torch import Tensor

from attnkit import masks
from bench.attention.problem import ROWS_PER_CHUNK, Shape
from bench.passes import Inputs

# Where attnkit finds the values. All but "own" are the first columns of the keys.
Values = Literal["own", "v_dim", "v a view of k", "k is v"]


def distinct_indices(reach: Tensor, count: int) -> Tensor:
    """For each entry of `reach`, `count` different indices below it, in random order.

    Rows that reach fewer end in -1. The time follows `count`, as a row may reach very many.
    """
    reach, size = reach[..., None], (*reach.shape, count)
    spare = (reach - count).clamp_min(0)
    gaps = (torch.rand(size, device=reach.device) * (spare + 1)).int().sort().values
    rising = gaps + torch.arange(count, device=reach.device)
    unused = rising >= reach
    order = torch.rand(size, device=reach.device).masked_fill(unused, 1).argsort()
    return rising.masked_fill(unused, -1).gather(-1, order).int()


def alike_indices(reach: Tensor, count: int) -> Tensor:
    """The same, where each 64 neighbours draw from a quarter more indices than one needs."""
    neighbours, rows = 64, reach.shape[-1]
    pools = distinct_indices(reach[..., ::neighbours], count + count // 4)
    pools = pools.repeat_interleave(neighbours, -2)[..., :rows, :]
    places = distinct_indices((pools >= 0).sum(-1), count).long()
    return pools.gather(-1, places.clamp_min(0)).masked_fill(places < 0, -1)


@dataclass(frozen=True)
class Selection:
    """One sequence, whose last query is at its last key."""

    shape: Shape
    top: int  # keys for each query
    block: int = 1
    values: Values = "own"
    each_kv_head: bool = False  # selects its own keys
    # A query also sees this many keys up to its own. It then selects among the keys before the
    # first query's, which stand for the compressed sequence, as far as its own share of them.
    window: int = 0
    # Neighbouring queries have most of their keys in common.
    alike: bool = False

    def __str__(self) -> str:
        parts = {
            str(self.shape): True,
            f"window {self.window} or": self.window,
            f"top {self.top}": True,
            f"in blocks of {self.block}": self.block > 1,
            "(neighbours alike)": self.alike,
            f"({self.values})": self.values not in ("own", "v_dim"),
        }
        return " ".join(part for part, applies in parts.items() if applies)

    def random_inputs(self, dtype: torch.dtype, device: torch.device) -> Inputs:
        inputs = self.shape.random_inputs(dtype, device)
        if self.values == "own":
            return inputs
        return replace(inputs, trained={name: inputs.trained[name] for name in ("q", "k")})


class Selected:
    """A selection with its indices drawn."""

    def __init__(self, selection: Selection, device: torch.device) -> None:
        shape, self.selection = selection.shape, selection
        self.rows = torch.arange(shape.q_len, device=device)
        self._earlier_keys = shape.k_len - shape.q_len
        reach = torch.full_like(self.rows, shape.k_len)
        if selection.window:
            reach = (self.rows + 1) * self._earlier_keys // shape.q_len
        elif shape.causal:
            reach = self.rows + self._earlier_keys + 1
        blocks = -(-reach // selection.block)
        heads = shape.kv_heads if selection.each_kv_head else 1
        count = selection.top // selection.block
        draw = alike_indices if selection.alike else distinct_indices
        self.indices = draw(blocks.expand(1, heads, -1), count)

    def mask(self) -> masks.Mask:
        selection = self.selection
        mask = masks.selected(self.indices, selection.block)
        return masks.window(selection.window - 1) | mask if selection.window else mask

    def keys(self, rows: Tensor) -> Tensor:
        """Each key that a row sees, once, and otherwise -1: [1 or KV heads, rows, n]."""
        selection, shape = self.selection, self.selection.shape
        position = rows[:, None] + self._earlier_keys
        in_block = torch.arange(selection.block, device=rows.device)
        keys = (self.indices[0, :, rows, :, None] * selection.block + in_block).flatten(-2)
        last = position - selection.window if shape.causal else shape.k_len - 1
        recent = position - torch.arange(selection.window, device=rows.device)
        both = [keys.masked_fill(keys > last, -1), recent.expand(len(keys), -1, -1)]
        return torch.cat(both, -1).clamp_min(-1)

    def visible(self, rows: Tensor) -> Tensor:
        """[1 or KV heads, rows, keys]."""
        keys = self.keys(rows)
        padded = keys.new_zeros(*keys.shape[:2], 1 + self.selection.shape.k_len, dtype=torch.bool)
        return padded.scatter_(-1, keys + 1, True)[..., 1:]

    def dense_mask(self) -> masks.Mask:
        shape = self.selection.shape
        visible = torch.cat([self.visible(rows) for rows in self.rows.split(ROWS_PER_CHUNK)], 1)
        if self.selection.each_kv_head:
            visible = visible.repeat_interleave(shape.heads // shape.kv_heads, 0)
        return masks.dense(visible[None])

    def pairs(self) -> float:
        """The visible pairs of a head."""
        chunks = self.rows.split(ROWS_PER_CHUNK)
        seen = sum((self.keys(rows) >= 0).count_nonzero() for rows in chunks)
        return int(seen) / self.indices.shape[1]
