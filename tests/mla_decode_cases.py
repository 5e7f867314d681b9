"""A call on a latent cache, with NaN and wild page ids wherever it must not look, and its judge."""

import torch

import attnkit
from checking import ExpectedForward, assert_zero
from poison import poisoned_scratch


class LatentCacheCase:
    """`arguments` are those of `mla_decode`. The target's dim is the cache's width.

    With no `page_size` the cache is contiguous.
    """

    def __init__(
        self,
        target,
        lengths,
        q_len=1,
        *,
        heads=16,
        rank=None,
        page_size=64,
        capacity=None,
        index_dtype=torch.int32,
        causal=True,
    ):
        self.target, self.lengths, self.causal = target, list(lengths), causal
        self.rank = rank or target.dim * 8 // 9
        self.scale = (target.dim / 3) ** -0.5
        batch, capacity = len(lengths), capacity or max(lengths) + 5
        self.tokens = target.randn(batch, capacity, target.dim)
        cache_lens = target.indices(self.lengths, index_dtype)
        unused = torch.arange(capacity, device=target.device) >= cache_lens[:, None]
        cache = self.tokens.masked_fill(unused[..., None], torch.nan)
        self.arguments = {
            "q": target.randn(batch, q_len, heads, target.dim),
            "cache": cache,
            "cache_lens": cache_lens,
            "rank": self.rank,
            "scale": self.scale,
            "causal": causal,
        }
        if page_size is not None:
            self._scatter_into_pages(page_size, index_dtype)

    def run(self, **changes):
        with poisoned_scratch(self.tokens.device):
            out, lse = attnkit.mla_decode(**self.arguments | changes, return_lse=True)
        return {"out": out, "lse": lse}

    def check(self, results=None, spoilt=()):
        """The `spoilt` sequences must give NaN."""
        results = results or self.run()
        out, lse, q = results["out"], results["lse"], self.arguments["q"]
        assert (out.dtype, lse.dtype) == (self.target.dtype, self.target.lse_dtype)
        assert (out.shape, lse.shape) == ((*q.shape[:-1], self.rank), q.shape[:-1])
        for b, length in enumerate(self.lengths):
            if b in spoilt:
                assert out[b].isnan().all(), f"sequence {b}"
            elif length == 0:
                assert_zero(out[b], lse[b] != -torch.inf)
            else:
                self._check_sequence(q[b], self.tokens[b, :length], out[b], lse[b])
        return results

    def _check_sequence(self, q, tokens, out, lse):
        """Heads become rows of one head, so that the reference does not repeat the cache."""
        q_len, heads, width = q.shape
        hidden_from_first = q_len - 1 if self.causal else 0

        def sees(at):
            return at.j < len(tokens) - hidden_from_first + at.i // heads

        k = tokens[None, :, None]
        expected = ExpectedForward(
            q.reshape(1, -1, 1, width), k, k[..., : self.rank], sees=sees, scale=self.scale
        )
        expected.check({"out": out.reshape(1, -1, 1, self.rank), "lse": lse.reshape(1, -1, 1)})

    def _scatter_into_pages(self, page_size, index_dtype):
        cache, device = self.arguments["cache"], self.target.device
        padding = -cache.shape[1] % page_size
        padded = torch.nn.functional.pad(cache, (0, 0, 0, padding), value=torch.nan)
        pages = padded.unflatten(1, (-1, page_size))
        starts = torch.arange(pages.shape[1], device=device) * page_size
        used = starts < self.arguments["cache_lens"][:, None]
        count = int(used.sum())
        pool = cache.new_full((count + 2, *pages.shape[2:]), torch.nan)
        ids = torch.randperm(len(pool), device=device)[:count]
        pool[ids] = pages[used]

        limits = torch.iinfo(index_dtype)
        wild = self.target.indices([-1, len(pool), limits.max, limits.min], torch.int64)
        table = wild[torch.randint(len(wild), used.shape, device=device)]
        table[used] = ids
        self.arguments |= {"cache": pool, "block_table": table.to(index_dtype)}


def check_decode(target, lengths, q_len=1, **settings):
    return LatentCacheCase(target, lengths, q_len, **settings).check()
