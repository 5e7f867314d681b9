"""The masks of the benchmark, each said twice: as a rule on indices, and in attnkit's terms."""

from itertools import pairwise
from typing import Any

import torch

from attnkit import masks
from bench.attention import peers
from bench.attention.problem import Problem, Shape


def dense(shape: Shape) -> Problem:
    cached = shape.k_len - shape.q_len
    return Problem(
        str(shape),
        shape,
        (lambda i, j: j <= i + cached) if shape.causal else None,
        lambda: {"causal": shape.causal},
        lambda: peers.fa3(shape.causal),
        masked=False,
    )


def image_block(shape: Shape, image: range, device: torch.device) -> Problem:
    """Causal text after a cached prefix, where the rows of one image all see the whole image."""
    cached, first, stop = shape.k_len - shape.q_len, image.start, image.stop
    ends = torch.arange(shape.q_len, dtype=torch.int32, device=device) + cached + 1
    ends[first:stop] = cached + stop
    return Problem(
        f"image-block q{shape.q_len} k{shape.k_len}",
        shape,
        lambda i, j: (j <= i + cached) | ((i >= first) & (i < stop) & (j < cached + stop)),
        lambda: {"mask": masks.row_ends(ends)},
    )


def window(shape: Shape, keys: int) -> Problem:
    return Problem(
        f"window {keys}",
        shape,
        lambda i, j: (j <= i) & (j > i - keys),
        lambda: {"mask": masks.window(keys - 1)},
        lambda: peers.fa3(causal=True, window_size=(keys - 1, 0)),
    )


def documents(shape: Shape, starts: list[int], packed: bool, device: torch.device) -> Problem:
    offsets = [*starts, shape.k_len]
    lengths = torch.tensor([end - start for start, end in pairwise(offsets)])
    ids = torch.repeat_interleave(lengths).to(device, torch.int32)
    cu_seqlens = torch.tensor(offsets, dtype=torch.int32, device=device)

    def options() -> dict[str, Any]:
        if packed:
            return {"cu_seqlens_q": cu_seqlens, "causal": True}
        return {"mask": masks.documents(ids), "causal": True}

    return Problem(
        f"{len(starts)} documents, as {'cu_seqlens' if packed else 'a mask'}",
        shape,
        lambda i, j: (j <= i) & (ids[i] == ids[j]),
        options,
        lambda: peers.fa3_packed(offsets, device),
    )


def prefix_lm(shape: Shape, prefix: int, device: torch.device) -> Problem:
    lengths = torch.full((shape.batch,), prefix, dtype=torch.int32, device=device)
    return Problem(
        f"prefix-LM {prefix}",
        shape,
        lambda i, j: (j <= i) | (j < prefix),
        lambda: {"mask": masks.prefix_lm(lengths)},
    )


def window_and_first(shape: Shape, keys: int, first: int, device: torch.device) -> Problem:
    ends = torch.full((shape.q_len,), first, dtype=torch.int32, device=device)
    return Problem(
        f"window {keys} + first {first}",
        shape,
        lambda i, j: (j <= i) & ((j > i - keys) | (j < first)),
        lambda: {"mask": masks.window(keys - 1) | masks.row_ends(ends), "causal": True},
    )


def random_blocks(shape: Shape, size: int, share: float, device: torch.device) -> Problem:
    grid = (shape.q_len // size, shape.k_len // size)
    draws = torch.rand(grid, generator=torch.Generator().manual_seed(0))
    chosen = (draws < draws.quantile(share)).to(device)
    return Problem(
        f"{share:.0%} random blocks of {size}",
        shape,
        lambda i, j: chosen[i // size, j // size],
        lambda: {"mask": masks.blocks(chosen, size)},
    )
