"""A call on a KV cache, with NaN and wild page ids wherever it must not look, and its judge."""

from collections import defaultdict

import torch

import attnkit
from checking import ExpectedForward, assert_zero
from poison import poisoned_scratch
from reference import Grid

FP8 = torch.float8_e4m3fn
INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}

# Orders in memory of the axes [k or v, pages, page_size, heads, dim], and a storage offset.
LAYOUTS = {
    "separate": ((0, 1, 2, 3, 4), 0),
    "heads_first": ((0, 1, 3, 2, 4), 0),
    "k_and_v_by_page": ((1, 0, 2, 3, 4), 0),
    "k_and_v_by_row": ((1, 2, 3, 0, 4), 16),
    "tokens_last": ((0, 1, 3, 4, 2), 0),
    "offset_1": ((0, 1, 2, 3, 4), 1),
    "offset_3": ((1, 0, 3, 2, 4), 3),
}


def bits(tensor):
    return tensor.view(INTEGERS[tensor.itemsize])


def assert_same_bits(first, second):
    assert torch.equal(bits(first), bits(second))


class _SomeSequences(Grid):
    def per_row(self, array):
        return array[(*(self.b, self.h)[: array.ndim - 1], self.q_token)]


class CacheCase:
    """`arguments` are those of `attention_with_cache`; both caches are views of `storage`.

    `lengths` count the tokens already there. A list for `q_len` packs the queries, between
    `unused_tokens` at either end. `append` is a count, or True for one token for each query. With
    no `page_size` the cache is contiguous. All sequences have the same first `shared_pages`.
    """

    def __init__(
        self,
        target,
        lengths,
        q_len=1,
        *,
        append=None,
        heads=4,
        kv_heads=2,
        v_dim=None,
        page_size=16,
        capacity=None,
        spare_pages=2,
        shared_pages=0,
        layout="separate",
        fp8=False,
        unused_tokens=0,
        index_dtype=torch.int32,
        sees=None,
        **options,
    ):
        self.target, self.layout, self.heads, self.options = target, layout, heads, options
        self.lengths, self.batch, self.sees = list(lengths), len(lengths), sees
        self.dims = target.dim, v_dim or target.dim
        self.dtype = FP8 if fp8 else target.dtype
        self.packed = not isinstance(q_len, int)
        self.q_lens = list(q_len) if self.packed else [q_len] * self.batch
        self.added = self.q_lens if append is True else [append or 0] * self.batch
        self.k_lens = [old + new for old, new in zip(lengths, self.added, strict=True)]
        self.first_query = target.offsets(self.q_lens, unused_tokens * self.packed).long()
        self.scales = [self._per_head(options.get(name)) for name in ("k_scale", "v_scale")]

        tokens = sum(self.q_lens) + 2 * unused_tokens
        q_rows = (tokens,) if self.packed else (self.batch, q_len)
        self.arguments = options | {
            "q": target.randn(*q_rows, heads, target.dim),
            "cache_lens": target.indices(self.lengths, index_dtype),
        }
        if self.packed:
            self.arguments["cu_seqlens_q"] = self.first_query.to(index_dtype)
        if append is not None:
            rows = q_rows if self.packed else (self.batch, self.added[0])
            for name, dim in zip("kv", self.dims, strict=True):
                self.arguments[name] = target.randn(*rows, kv_heads, dim)

        capacity = capacity or max(self.k_lens) + 5
        self.page_size = page_size or capacity
        self.table, pages = self._assign_pages(page_size, capacity, spare_pages, shared_pages)
        drawn = (target.randn(pages, self.page_size, kv_heads, dim) for dim in self.dims)
        self.contents = list(map(self._stored, drawn, self.scales))
        self.groups = [self._group(members) for members in self._alike()]
        self._hide_what_is_unused(paged=page_size is not None, index_dtype=index_dtype)

    def run(self, **changes):
        with poisoned_scratch(self.storage.device):
            out, lse = attnkit.attention_with_cache(**self.arguments | changes, return_lse=True)
        return {"out": out, "lse": lse}

    def check(self, results=None, spoilt=()):
        """The `spoilt` sequences must give NaN and append nothing."""
        results = results or self.run()
        assert results["out"].dtype == self.target.dtype
        assert results["lse"].dtype == self.target.lse_dtype
        self.assert_appended([b for b in range(self.batch) if b not in spoilt])
        caches = self._with_new_tokens(self.contents, range(self.batch))
        for members, rows, slots, visible in self.groups:
            sound = [at for at, b in enumerate(members) if b not in spoilt]
            got = {name: array[rows] for name, array in results.items()}
            for at in set(range(len(members))) - set(sound):
                assert got["out"][at].isnan().all(), f"sequence {members[at]}"
            if not sound:
                continue
            sound = self.target.indices(sound, torch.int64)
            k, v = (
                cache[slots][sound].view(self.dtype).double() * scale
                for cache, scale in zip(caches, self.scales, strict=True)
            )
            q, visible = self.arguments["q"][rows][sound], visible[sound]
            modifiers = self._modifiers(self.target.indices(members, torch.int64)[sound])
            expected = ExpectedForward(q, k, v, sees=lambda _, seen=visible: seen, **modifiers)
            expected.check({name: array[sound] for name, array in got.items()})
        if self.packed:
            first, end = self.first_query[[0, -1]].tolist()
            for unused in (slice(first), slice(end, None)):
                assert_zero(results["out"][unused], results["lse"][unused] != -torch.inf)
        return results

    def assert_appended(self, sequences):
        """These sequences' new tokens are in place, and no other bit of the storage has changed."""
        expected, *_ = self._laid_out(self._with_new_tokens(self.before, sequences))
        assert torch.equal(self.storage, expected)

    def _per_head(self, scale):
        scale = 1 if scale is None else scale
        return torch.as_tensor(scale, device=self.target.device).float().reshape(-1, 1)

    def _stored(self, values, scale):
        if self.dtype == FP8:
            values = (values.float() / scale).clamp(-448, 448).to(FP8)
        return bits(values)

    def _assign_pages(self, page_size, capacity, spare_pages, shared_pages):
        if page_size is None:
            return torch.arange(self.batch, device=self.target.device)[:, None], self.batch
        ordinal = torch.arange(-(-capacity // page_size))
        owned = (ordinal * page_size < torch.tensor(self.k_lens)[:, None]) & (
            ordinal >= shared_pages
        )
        ids = torch.randperm(shared_pages + int(owned.sum()) + spare_pages)
        table = torch.zeros(owned.shape, dtype=torch.int64)
        table[:, :shared_pages] = ids[:shared_pages]
        table[owned] = ids[shared_pages : len(ids) - spare_pages]
        return table.to(self.target.device), len(ids)

    def _alike(self):
        """Outputs shrink as keys are added, so short sequences would hide a long one's errors."""
        groups = defaultdict(list)
        for b, (q_len, k_len) in enumerate(zip(self.q_lens, self.k_lens, strict=True)):
            if q_len > 0:
                groups[q_len, k_len.bit_length() // 2].append(b)
        return groups.values()

    def _group(self, members):
        """Keys are padded on the left, which keeps the distances between queries and keys."""

        def along(axis, values):
            values = torch.as_tensor(values, dtype=torch.int64, device=self.target.device)
            return values.view([-1] + [1] * (3 - axis))

        q_len, k_lens = self.q_lens[members[0]], [self.k_lens[b] for b in members]
        width = max(*k_lens, 1)
        b, k_len = along(0, members), along(0, k_lens)
        h, i = along(1, torch.arange(self.heads)), along(2, torch.arange(q_len))
        j, p = along(3, torch.arange(width)) + k_len - width, i + k_len - q_len
        visible, j = j >= 0, j.clamp(min=0)
        token = self.first_query[b] + i if self.packed else i
        if self.options.get("causal", True):
            visible = visible & (j <= p)
        if self.sees is not None:
            visible = visible & self.sees(_SomeSequences(b, h, i, j, p, token, j, visible, True))
        rows = (token[:, 0, :, 0],) if self.packed else (b.flatten(),)
        return members, rows, self._slots(b[:, 0, 0], j[:, 0, 0]), visible

    def _slots(self, b, j):
        return self.table[b, j // self.page_size], j % self.page_size

    def _new_tokens(self, sequences):
        """Each one's sequence and its number among that sequence's new tokens."""
        pairs = [(b, n) for b in sequences for n in range(self.added[b])]
        return self.target.indices(pairs, torch.int64).view(-1, 2).unbind(1)

    def _new_slots(self, b, n):
        return self._slots(b, self.target.indices(self.lengths, torch.int64)[b] + n)

    def _with_new_tokens(self, caches, sequences):
        if "k" not in self.arguments:
            return caches
        b, n = self._new_tokens(sequences)
        slots, rows = self._new_slots(b, n), (self.first_query[b] + n,) if self.packed else (b, n)
        return [
            cache.index_put(slots, self._stored(self.arguments[name][rows], scale))
            for name, cache, scale in zip("kv", caches, self.scales, strict=True)
        ]

    def _hide_what_is_unused(self, paged, index_dtype):
        seen = self.table.new_zeros(self.contents[0].shape[:2], dtype=torch.bool)
        needed = torch.zeros_like(self.table, dtype=torch.bool)
        for members, _, (page, slot), visible in self.groups:
            at, key = visible.flatten(1, 2).any(1).nonzero().unbind(1)
            b = self.target.indices(members, torch.int64)[at]
            j = key + self.target.indices(self.k_lens, torch.int64)[b] - visible.shape[-1]
            seen[page[at, key], slot[at, key]] = True
            needed[b, j // self.page_size] = True
        b, n = self._new_tokens(range(self.batch))
        seen[self._new_slots(b, n)] = False
        needed[b, (self.arguments["cache_lens"][b] + n) // self.page_size] = True

        self.nan = torch.iinfo(self.contents[0].dtype).max
        self.before = [x.masked_fill(~seen[..., None, None], self.nan) for x in self.contents]
        self.storage, k_cache, v_cache = self._laid_out(self.before)
        self.arguments |= {"k_cache": k_cache, "v_cache": v_cache}
        if paged:
            limits = torch.iinfo(index_dtype)
            wild = self.target.indices([-1, len(seen), limits.max, limits.min], torch.int64)
            wild = wild[torch.randint_like(self.table, len(wild))]
            self.arguments["block_table"] = self.table.where(needed, wild).to(index_dtype)

    def _laid_out(self, caches):
        order, offset = LAYOUTS[self.layout]
        shape = torch.Size([2, *caches[0].shape[:3], max(self.dims)])
        storage = caches[0].new_full((offset + shape.numel(),), self.nan)
        both = (
            storage[offset:].view([shape[axis] for axis in order]).movedim((0, 1, 2, 3, 4), order)
        )
        views = [x[..., :dim].copy_(c) for x, dim, c in zip(both, self.dims, caches, strict=True)]
        return storage, *(view.view(self.dtype) for view in views)

    def _modifiers(self, members):
        names = "scale", "softcap", "alibi_slopes", "sinks"
        modifiers = {name: self.options[name] for name in names if name in self.options}
        if "alibi_slopes" in modifiers and modifiers["alibi_slopes"].ndim == 2:
            modifiers["alibi_slopes"] = modifiers["alibi_slopes"][members]
        return modifiers


def check_cache(target, lengths, q_len=1, **settings):
    return CacheCase(target, lengths, q_len, **settings).check()
