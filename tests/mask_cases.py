"""Random masks of each kind, each beside its definition for the reference."""

import random
from collections.abc import Callable
from dataclasses import dataclass, replace

import torch

from attnkit import masks
from targets import Target


@dataclass
class MaskCase:
    mask: masks.Mask
    sees: Callable

    def __and__(self, other):
        return MaskCase(self.mask & other.mask, lambda at: self.sees(at) & other.sees(at))

    def __or__(self, other):
        return MaskCase(self.mask | other.mask, lambda at: self.sees(at) | other.sees(at))

    @property
    def options(self):
        return {"mask": self.mask, "sees": self.sees}


def window(left, right=0, align="bottom_right"):
    before, after = (torch.inf if bound is None else bound for bound in (left, right))

    def sees(at):
        distance = at.j - (at.i if align == "top_left" else at.p)
        return (-distance <= before) & (distance <= after)

    return MaskCase(masks.window(left, right, align=align), sees)


def causal(align="bottom_right"):
    return MaskCase(masks.causal(align), window(None, 0, align).sees)


def ranges(start, end):
    return MaskCase(
        masks.ranges(start, end), lambda at: (at.per_row(start) <= at.j) & (at.j < at.per_row(end))
    )


def row_ends(end):
    return MaskCase(masks.row_ends(end), lambda at: at.j < at.per_row(end))


def documents(ids):
    def sees(at):
        own_token = at.k_token - at.j + at.p
        by_batch = torch.atleast_2d(ids)
        b = at.b.clamp(max=len(by_batch) - 1)
        own_id = by_batch[b, own_token.clamp(0, ids.shape[-1] - 1)]
        return (own_id == by_batch[b, at.k_token]) & (at.p >= 0)

    return MaskCase(masks.documents(ids), sees)


def prefix_lm(lengths):
    return MaskCase(masks.prefix_lm(lengths), lambda at: (at.j < lengths[at.b]) | (at.j <= at.p))


def blocks(visible, size):
    return MaskCase(masks.blocks(visible, size), lambda at: at.read(visible, size))


def dense(visible):
    return MaskCase(masks.dense(visible), lambda at: at.read(visible))


def tree(visible):
    def sees(at):
        draft = at.j - (at.p - at.i)
        return (draft < 0) | replace(at, j=draft, packed=True).read(visible)

    return MaskCase(masks.tree(visible), sees)


def selected(indices, block_size=1):
    def sees(at):
        lists = torch.nn.functional.pad(indices.long(), (1, 0), value=-1).sort().values
        lists = lists if lists.ndim == 4 else lists[None]
        h = at.h * lists.shape[1] // len(at.h) if lists.shape[1] > 1 else at.h[:1]
        own = lists[at.b.clamp(max=len(lists) - 1), h, at.q_token][..., 0, :]
        rows = torch.broadcast_shapes(own.shape[:-1], at.j.shape[:-1])
        own, ids = (x.expand(*rows, -1).contiguous() for x in (own, at.j // block_size))
        place = torch.searchsorted(own, ids).clamp(max=own.shape[-1] - 1)
        return own.gather(-1, place) == ids

    return MaskCase(masks.selected(indices, block_size), sees)


@dataclass
class Draw:
    """Draws masks for one call. When packed, the lengths are those of the longest sequence."""

    target: Target
    q_len: int
    k_len: int
    batch: int = 2
    heads: int = 2
    packed_tokens: tuple | None = None

    def _rows(self, rank):
        if self.packed_tokens:
            return self.packed_tokens[:1]
        return *(self.batch, self.heads)[: rank - 1], self.q_len

    def window(self, align="bottom_right"):
        return window(random.randrange(self.k_len), random.randrange(self.q_len // 4 + 1), align)

    def ranges(self, rank=1):
        """In no order; some are empty or reversed, and some pass either end of the keys."""
        start = self.target.randint(-20, self.k_len, *self._rows(rank))
        return ranges(start, start + self.target.randint(-10, self.k_len, *self._rows(rank)))

    def tiled_ranges(self):
        """Long runs of rows share a range, which leaves whole tiles skipped and others full."""
        (rows,) = self._rows(1)
        bounds = self.target.randint(0, self.k_len + 1, 2, rows // 200 + 1, dtype=torch.int64)
        return ranges(*bounds.sort(0).values.repeat_interleave(200, 1)[:, :rows])

    def row_ends(self, rank=1):
        return row_ends(self.target.randint(0, self.k_len + 5, *self._rows(rank)))

    def first_keys(self, count):
        return row_ends(self.target.indices(count).expand(self._rows(1)))

    def documents(self, rank=1):
        shape = self.packed_tokens[1:] if self.packed_tokens else (self.batch, self.k_len)[-rank:]
        order = self.target.booleans(3 / self.k_len, *shape).cumsum(-1)
        return documents(order * 7919 % 10007 - 5000)

    def prefix_lm(self):
        return prefix_lm(self.target.randint(0, self.k_len + 1, self.batch))

    def blocks(self, size=128, rank=4):
        rows, keys = size if isinstance(size, tuple) else (size, size)
        shape = self.batch, self.heads, -(-self.q_len // rows), -(-self.k_len // keys)
        return blocks(self.target.booleans(0.5, *shape[-rank:]), size)

    def dense(self, rank=4):
        shape = self.batch, self.heads, self.q_len, self.k_len
        return dense(self.target.booleans(0.5, *shape[-rank:]))

    def selected(self, block_size=1):
        rows = self.packed_tokens[:1] if self.packed_tokens else (self.q_len,)
        leading = (self.heads,) if self.packed_tokens else (self.batch, self.heads)
        blocks = -(-self.k_len // block_size)
        indices = self.target.randint(-1, blocks + 1, *leading, *rows, blocks // 3 + 1)
        return selected(indices, block_size)

    def function(self, fn):
        sizes = {"batch": self.batch, "heads": self.heads}
        mask = masks.from_function(fn, self.q_len, self.k_len, **sizes)
        return MaskCase(mask, lambda at: fn(at.b, at.h, at.i, at.j))

    def function_of_ranges(self):
        first = self.target.randint(0, self.k_len // 2 + 1, self.batch)
        return self.function(lambda b, h, i, j: (j < first[b]) | ((i - j).abs() <= 9 * h))

    def function_of_blocks(self):
        rows, keys = random.choice([1, 6]), random.choice([1, 3])
        return self.function(lambda b, h, i, j: (i // rows + j // keys + h) % 3 == 0)

    def tree(self, rank=4, spare=0):
        shape = self.batch, self.heads, self.q_len + spare, self.q_len + spare
        return tree(self.target.booleans(0.5, *shape[-rank:]))


KINDS = {
    "causal_top_left": lambda draw: causal("top_left"),
    "window": Draw.window,
    "window_top_left": lambda draw: draw.window("top_left"),
    "ranges": Draw.ranges,
    "ranges_by_head": lambda draw: draw.ranges(3),
    "tiled_ranges": Draw.tiled_ranges,
    "row_ends_by_batch": lambda draw: draw.row_ends(2),
    "documents": Draw.documents,
    "documents_by_batch": lambda draw: draw.documents(2),
    "prefix_lm": Draw.prefix_lm,
    "blocks": Draw.blocks,
    "odd_blocks": lambda draw: draw.blocks(37, rank=2),
    "wide_blocks": lambda draw: draw.blocks((random.choice([1, 3, 16]), random.choice([40, 64]))),
    "tall_blocks": lambda draw: draw.blocks((random.choice([50, 128]), random.choice([1, 7, 32]))),
    "dense": Draw.dense,
    "tree": Draw.tree,
    "selected": Draw.selected,
    "function_of_ranges": Draw.function_of_ranges,
    "key_padding": lambda draw: dense(draw.target.booleans(0.8, draw.batch, 1, 1, draw.k_len)),
}

COMBINATIONS = {
    "causal_documents": lambda draw: causal() & draw.documents(2),
    "window_or_first_tokens": lambda draw: causal() & (window(40) | draw.first_keys(4)),
    "blocks_or_window": lambda draw: draw.blocks(64, rank=3) | window(5, 5),
    "selected_blocks_or_window": lambda draw: draw.selected(7) | window(5),
    "two_windows": lambda draw: window(None, -150) | window(3),
    "nested": lambda draw: (draw.ranges(2) | draw.prefix_lm()) & (draw.dense(2) | draw.window()),
    # Short rows make it up to 8 ranges, too many for a leaf of a random expression.
    "function_of_blocks": Draw.function_of_blocks,
}

# Packed calls refuse these.
FUNCTIONS = {"function_of_ranges", "function_of_blocks"}
