"""The heads of real models, whose values may be their keys, and a judge for calls on many keys."""

from dataclasses import dataclass, replace

import pytest
import torch

import attnkit
from cache_cases import CacheCase
from checking import Expected, assert_zero, random_d_out, run_attention
from poison import poisoned_scratch
from reference import Grid
from targets import Target


@dataclass(frozen=True)
class Heads:
    target: Target
    count: int
    kv_heads: int = 1
    v_dim: int | None = None
    values: str = "own"  # or a "view" of the keys' first columns, or the "keys" themselves
    block_size: int = 1  # of selections

    def __str__(self):
        v_dim = f"-v{self.v_dim}" if self.v_dim else ""
        blocks = f"-by{self.block_size}" if self.block_size > 1 else ""
        return f"{self.target}{v_dim}-{self.values}-h{self.count}:{self.kv_heads}{blocks}"

    def but(self, **changes):
        return replace(self, **changes)

    def qkv(self, q_len, k_len, batch=2):
        """No `batch` packs them."""
        target, leading = self.target, () if batch is None else (batch,)
        q = target.randn(*leading, q_len, self.count, target.dim)
        k = target.randn(*leading, k_len, self.kv_heads, target.dim)
        if self.values == "own":
            return q, k, target.randn(*k.shape[:-1], self.v_dim or target.dim)
        return q, k, k if self.values == "keys" else k[..., : self.v_dim]

    def cache(self, lengths, q_len=1, **settings):
        kind = CacheCase if self.values == "own" else SharedCacheCase
        sizes = {"heads": self.count, "kv_heads": self.kv_heads, "v_dim": self.v_dim}
        return kind(self.target, lengths, q_len, **sizes, **settings)


def on_heads(shapes):
    """As `targets.on`. The test also receives each shape, as `heads`."""
    cases = [
        pytest.param(x.target, x, id=str(x), marks=[pytest.mark.gpu] if x.target.on_gpu else [])
        for x in shapes
    ]
    return pytest.mark.parametrize(("target", "heads"), cases, indirect=["target"])


class SharedCacheCase(CacheCase):
    """The values are a view of the keys' cache. It appends nothing, so `append` is ignored."""

    def __init__(self, *sizes, append=None, **settings):
        if "k_scale" in settings:
            settings["v_scale"] = settings["k_scale"]
        super().__init__(*sizes, **settings)
        self.contents[1] = self.contents[0][..., : self.dims[1]]
        self.arguments["v_cache"] = self.arguments["k_cache"][..., : self.dims[1]]


def run_on_shared_keys(q, kv, d_out, d_lse=None, **options):
    """As `run_attention`, where one array is both the keys and the values."""
    leaves = {"q": q, "k": kv} | {name: options[name] for name in options.keys() & {"sinks"}}
    leaves = {name: x.detach().requires_grad_() for name, x in leaves.items()}
    with poisoned_scratch(q.device):
        v = None if "v_dim" in options else leaves["k"]
        out, lse = attnkit.attention(**options | leaves, v=v, return_lse=True)
    upstream = [d_out] if d_lse is None else [d_out, d_lse]
    with poisoned_scratch(q.device):
        found = torch.autograd.grad([out, lse][: len(upstream)], list(leaves.values()), upstream)
    results = {f"d_{name}": x for name, x in zip(leaves, found, strict=True)}
    return results | {"out": out.detach(), "lse": lse.detach()}


def add_dv_to_dk(expected):
    def added(results):
        d_k, d_v = results["d_k"], results["d_v"]
        padding = 0, d_k.shape[-1] - d_v.shape[-1]
        return results | {"d_k": d_k + torch.nn.functional.pad(d_v, padding)}

    for name in "exact", "plain", "drift":
        setattr(expected, name, added(getattr(expected, name)))


class SeenKeysCase:
    """Writes NaN over the keys that no query sees, and shows the reference only the others."""

    def __init__(self, q, k, v, case=None, *, with_d_lse=False, **options):
        self.q, self.k, self.v, self.options = q, k, v, options
        grid = Grid.of(q, k, options.get("cu_seqlens_q"), options.get("cu_seqlens_k"))
        visible = grid.together & (grid.j <= grid.p) if options.get("causal") else grid.together
        if case is not None:
            options["mask"], visible = case.mask, visible & case.sees(grid)
        q, k, v = map(self._batched, (q, k, v))
        visible = visible.view((1,) * (4 - visible.ndim) + visible.shape)
        by_head = visible.any(2).expand(len(q), q.shape[2], -1)
        self.hidden = ~by_head.unflatten(1, (k.shape[2], -1)).any(2).mT
        self.seen = ~self.hidden.all(2).all(0)
        self.seen[0] = True

        self.d_out = random_d_out(self.q, self.v)
        self.d_lse = torch.randn(self.q.shape[:-1], device=q.device) if with_d_lse else None
        self.visible = visible[..., self.seen]
        self.expected = Expected(
            q,
            k[:, self.seen],
            v[:, self.seen],
            self._batched(self.d_out),
            self._batched(self.d_lse) if with_d_lse else None,
            sees=lambda _: self.visible,
            **{name: options[name] for name in options.keys() & {"scale", "softcap", "sinks"}},
        )
        self.has_one_gradient = self.v is self.k or "v_dim" in options
        if self.has_one_gradient:
            add_dv_to_dk(self.expected)
        k[self.hidden], v[self.hidden] = torch.inf, torch.nan

    def run(self):
        if self.has_one_gradient:
            return run_on_shared_keys(self.q, self.k, self.d_out, self.d_lse, **self.options)
        return run_attention(self.q, self.k, self.v, self.d_out, self.d_lse, **self.options)

    def check(self, results=None):
        results = results or self.run()
        shown = {n: x if n == "d_sinks" else self._batched(x) for n, x in results.items()}
        for name in shown.keys() & {"d_k", "d_v"}:
            assert_zero(shown[name][self.hidden])
            shown[name] = shown[name][:, self.seen]
        self.expected.check(shown)
        return results

    def _batched(self, array):
        return array[None] if self.q.ndim == 3 else array


def check_seen(q, k, v, case=None, **options):
    return SeenKeysCase(q, k, v, case, **options).check()
