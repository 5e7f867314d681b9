"""A call on a latent cache with any of its options, judged as a call on a KV cache is."""

import attnkit
from cache_cases import CacheCase
from poison import poisoned_scratch


class LatentServingCase(CacheCase):
    """The target's dim is the cache's width. `lengths` count the queries' own tokens."""

    def __init__(self, target, lengths, q_len=1, *, heads=16, cache_scale=None, **settings):
        rank = target.dim * 8 // 9
        settings |= {"scale": (target.dim / 3) ** -0.5, "kv_heads": 1, "v_dim": rank}
        scales = dict.fromkeys(("k_scale", "v_scale"), cache_scale)
        super().__init__(target, lengths, q_len, heads=heads, **scales, **settings)
        self.contents[1] = self.contents[0][..., :rank]
        cache = self.arguments["k_cache"][:, :, 0]
        for name in "k_cache", "v_cache", *scales:
            del self.arguments[name]
        self.arguments |= {"cache": cache, "rank": rank, "cache_scale": cache_scale}

    def run(self, **changes):
        with poisoned_scratch(self.storage.device):
            out, lse = attnkit.mla_decode(**self.arguments | changes, return_lse=True)
        return {"out": out, "lse": lse}


def check_latent(target, lengths, q_len=1, **settings):
    return LatentServingCase(target, lengths, q_len, **settings).check()
