"""Writing tokens to chosen slots of a cache."""

from typing import Any, ClassVar

from attnkit._frameworks import Array, Arrays
from attnkit._frameworks.axes import HEADS, SHARED, Axes
from attnkit._operation import Inference, Input, checked
from attnkit._ops.entry_point import entry_point


class WriteCache(Inference):
    name = "write_cache"
    INPUTS: ClassVar = {
        "k_cache": Input(axes=Axes(heads=2)),
        "v_cache": Input(axes=Axes(heads=2), optional=True),
        "k": Input(autocast=True, axes=Axes(heads=1)),
        "v": Input(autocast=True, axes=Axes(heads=1), optional=True),
        "slots": checked(SHARED),
        "k_scale": checked(HEADS),
        "v_scale": checked(HEADS),
    }
    SETTINGS: ClassVar = {"k_scale": float | None, "v_scale": float | None}
    RESULTS: ClassVar = {}
    written: ClassVar[tuple[str, ...]] = "k_cache", "v_cache"
    leader = dtype_from = "k_cache"
    instead = "an indexed assignment"

    def empty_results(self, inputs: Arrays) -> Arrays:
        return {}

    def returned(self, results: Arrays) -> Any:
        return super().returned(results) if self.requested else None


class WriteLatentCache(WriteCache):
    name = "write_latent_cache"
    function = "write_cache"
    written = ("k_cache",)
    # It has no heads.
    INPUTS: ClassVar = {name: x._replace(axes=None) for name, x in WriteCache.INPUTS.items()}


@entry_point(
    WriteCache, variant=lambda v_cache: WriteLatentCache if v_cache is None else WriteCache
)
def write_cache(
    k_cache: Array,
    v_cache: Array | None,
    k: Array,
    v: Array | None,
    slots: Array,
    *,
    k_scale: float | Array | None = None,
    v_scale: float | Array | None = None,
) -> Array:
    """Puts token `t` of `k` and `v` at `slots[t]` of the caches, in place. It has no gradients.

    A slot past the cache or named twice raises where `slots` is on the host, before anything is
    written. On a GPU the former is skipped, and each element of the latter comes from one of the
    tokens that name it.

    Args:
        k_cache: `[pages, page_size, kv_heads, dim]`, or `[pages, page_size, dim]` for a latent
            cache. It has the dtype of `k`, or is fp8 e4m3 under 16-bit tokens.
        v_cache: The same for values, with their own `dim`. None for a latent cache.
        k: `[tokens, kv_heads, dim]`, or `[tokens, dim]` for a latent cache.
        v: The values that go with `k`. None for a latent cache.
        slots: `[tokens]`, each `page * page_size + offset`. A negative one skips its token.
        k_scale: An fp8 cache holds keys divided by this number, or `[kv_heads]` numbers.
        v_scale: The same for values.

    Returns:
        None. JAX arrays are immutable, so they give the new `(k_cache, v_cache)`, or the new
        latent cache alone.
    """
