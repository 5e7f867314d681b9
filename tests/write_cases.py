"""A call of `write_cache`, and a judge that compares every bit around and in the caches."""

import torch

import attnkit
from cache_cases import FP8, LAYOUTS, bits


class WriteCase:
    """`arguments` are those of `write_cache`; the caches are views of `storage`, of random bits.

    `slots` is a list, or a count of distinct random ones of which some are then skipped. With no
    `kv_heads` the cache is latent.
    """

    def __init__(
        self,
        target,
        slots,
        *,
        pages=9,
        page_size=16,
        kv_heads=2,
        v_dim=None,
        layout="separate",
        fp8=False,
        index_dtype=torch.int64,
        **scales,
    ):
        self.target, self.layout, self.latent = target, layout, not kv_heads
        self.dtype = FP8 if fp8 else target.dtype
        self.dims = {"k": target.dim} | ({} if self.latent else {"v": v_dim or target.dim})
        self.shape = torch.Size([2, pages, page_size, kv_heads or 1, max(self.dims.values())])
        size = (LAYOUTS[layout][1] + self.shape.numel() + 16) * self.dtype.itemsize
        self.storage = target.randint(0, 256, size, dtype=torch.uint8)
        self.before = self.storage.clone()
        if isinstance(slots, int):
            chosen = torch.randperm(pages * page_size)[:slots]
            slots = chosen.where(torch.arange(slots) % 7 != 3, -1 - chosen % 3).tolist()

        self.arguments = scales | {"v_cache": None, "v": None} | self.caches_in(self.storage)
        self.arguments["slots"] = target.indices(slots, index_dtype)
        heads = [] if self.latent else [kv_heads]
        for name, dim in self.dims.items():
            self.arguments[name] = target.randn(len(slots), *heads, dim)

    def caches_in(self, storage):
        order, offset = LAYOUTS[self.layout]
        memory = storage.view(self.dtype)[offset : offset + self.shape.numel()]
        both = memory.view([self.shape[axis] for axis in order]).movedim((0, 1, 2, 3, 4), order)
        both = both[:, :, :, 0] if self.latent else both
        return {f"{x}_cache": both[at][..., :dim] for at, (x, dim) in enumerate(self.dims.items())}

    def run(self, **changes):
        return attnkit.write_cache(**self.arguments | changes)

    def stored(self, name):
        """The bits that the tokens of "k" or "v" leave in their cache."""
        tokens = self.arguments[name]
        if self.dtype != FP8:
            return bits(tokens)
        scale = torch.as_tensor(self.arguments.get(f"{name}_scale", 1), device=tokens.device)
        # The fp32 quotient, which fp64 gives when rounded.
        quotient = (tokens.double() / scale.float().double().reshape(-1, 1)).float()
        return bits(quotient.clamp(-448, 448).to(FP8))

    def expected(self, tokens):
        storage, slots = self.before.clone(), self.arguments["slots"][tokens].long()
        for name, cache in self.caches_in(storage).items():
            places = slots // self.shape[2], slots % self.shape[2]
            bits(cache)[places] = self.stored(name[0])[tokens]
        return storage

    def assert_written(self):
        """The tokens whose slots exist are there, and no other bit has changed."""
        slots = self.arguments["slots"]
        assert self.storage.equal(self.expected((slots >= 0) & (slots < self.shape[1:3].numel())))

    def assert_untouched(self):
        assert self.storage.equal(self.before)

    def check(self):
        assert self.run() is None
        self.assert_written()


def check_write(target, slots, **settings):
    WriteCase(target, slots, **settings).check()
