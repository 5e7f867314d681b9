"""Requests in a cache as vLLM keeps them, and their judge. It does not import vLLM."""

from collections import defaultdict

import torch

from checking import ExpectedForward, assert_zero

FP8 = torch.float8_e4m3fn
HEADS, KV_HEADS, PAGE_SIZE, PAGES = 4, 2, 16, 48
MOST_TOKENS, MOST_REQUESTS, MOST_PAGES = 160, 6, 20
SLOPES = 0.5, 0.25, 0.06, 0.01

# vLLM's names for the orders in memory of the axes layer, block, head, token and content.
LAYOUTS = "LBHNC", "LBNHC", "LHBNC", "BLHNC", "BLNHC", "BHLNC"

# Each step gives some requests their next tokens: prompts, chunks beside single tokens, drafts.
STEPS = [
    {"a": 150, "b": 3},
    {"b": 1, "a": 70, "c": 16, "d": 1},
    {"a": 1, "b": 1, "c": 1, "d": 1},
    {"c": 4, "a": 4, "e": 33},
    {"a": 1},
]


def layer_cache(target, layout="LBNHC", *, fp8=False, v_dim=None):
    """The middle layer of three, `[pages, kv_heads, page_size, dim + v_dim]`."""
    sizes = {"L": 3, "B": PAGES, "H": KV_HEADS, "N": PAGE_SIZE}
    sizes["C"] = target.dim + (v_dim or target.dim)
    dtype = torch.uint8 if fp8 else target.dtype
    stored = torch.empty([sizes[axis] for axis in layout], dtype=dtype, device=target.device)
    return stored.permute([layout.index(axis) for axis in "LBHNC"])[1]


def window_of(keys):
    return None if keys is None else lambda grid: (grid.p - grid.j).abs() < keys


class Requests:
    """Owns the buffers that vLLM rewrites at each step. What must not be read is NaN.

    `scales` are those of an fp8 cache: powers of two, so that the stored bits are certain.
    """

    def __init__(self, target, cache, *, window=None, scales=None, **modifiers):
        self.target, self.cache, self.window, self.modifiers = target, cache, window, modifiers
        self.scales = scales
        cache.view(torch.uint8).fill_(0xFF)
        widths = HEADS * target.dim, KV_HEADS * target.dim
        widths += (KV_HEADS * (cache.shape[-1] - target.dim),)
        self.projected = target.randn(MOST_TOKENS, sum(widths))
        parts = zip(self.projected.split(widths, 1), (HEADS, KV_HEADS, KV_HEADS), strict=True)
        self.q, self.k, self.v = (x.unflatten(1, (heads, -1)) for x, heads in parts)
        self.out = target.randn(MOST_TOKENS, HEADS, self.v.shape[-1])

        self.slots = target.indices([-1] * MOST_TOKENS, torch.int64)
        self.query_starts = target.indices([0] * (MOST_REQUESTS + 1))
        self.seq_lens = target.indices([0] * MOST_REQUESTS)
        self.table = target.indices([[0] * MOST_PAGES] * MOST_REQUESTS)
        # Page 0 is vLLM's null block, which fills the tables and belongs to no request.
        self.free = (1 + torch.randperm(PAGES - 1)).tolist()
        self.pages, self.history = defaultdict(list), defaultdict(list)

    def schedule(self, step):
        """Returns the numbers of real tokens and requests. The rest of each buffer is padding."""
        self.step, tokens = step, sum(step.values())
        self.projected.normal_()[tokens:] = torch.nan
        self.out.fill_(torch.nan)
        self.table.zero_()
        self.seq_lens.zero_()
        slots = []
        for row, (name, count) in enumerate(step.items()):
            first, old = len(slots), sum(len(k) for k, _ in self.history[name])
            pages = self._pages_of(name, old, old + count)
            slots += [
                pages[at // PAGE_SIZE] * PAGE_SIZE + at % PAGE_SIZE
                for at in range(old, old + count)
            ]
            self.table[row, : len(pages)] = self.target.indices(pages)
            self.seq_lens[row] = old + count
            self.history[name].append(self._as_stored(slice(first, first + count)))
        self.slots.fill_(-1)[:tokens] = self.target.indices(slots)
        padding = [0] * (MOST_REQUESTS - len(step))
        self.query_starts.copy_(self.target.offsets([*step.values(), *padding]))
        return tokens, len(step)

    def check(self, out, causal=True):
        first = 0
        for name, count in self.step.items():
            k, v = (torch.cat(parts)[None] for parts in zip(*self.history[name], strict=True))
            rows = slice(first, first + count)
            options = {"causal": causal, "sees": window_of(self.window)} | self.modifiers
            ExpectedForward(self.q[None, rows], k, v, **options).check({"out": out[None, rows]})
            first += count
        assert_zero(self.cache[0].view(torch.uint8) != 0xFF)

    def _pages_of(self, name, old, new):
        pages = self.pages[name]
        pages += [self.free.pop() for _ in range(len(pages), -(-new // PAGE_SIZE))]
        if self.window is not None:
            behind = max(old - self.window + 1, 0) // PAGE_SIZE
            pages[:behind] = [0] * behind
        return pages

    def _as_stored(self, rows):
        new = self.k[rows], self.v[rows]
        if self.scales is None:
            return tuple(x.clone() for x in new)
        scales = (scale.reshape(-1, 1) for scale in self.scales)
        return tuple((x / s).to(FP8).float() * s for x, s in zip(new, scales, strict=True))
