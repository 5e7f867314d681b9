"""The suites. To add one, define a `Suite` in this package and list it here."""

from bench.suites import (
    cache,
    decode,
    dense,
    deterministic,
    host,
    jax,
    linear,
    masks,
    mla,
    modifiers,
    planning,
)

_MODULES = (dense, masks, deterministic, planning, modifiers, decode, cache, mla, linear, host, jax)
SUITES = {module.SUITE.name: module.SUITE for module in _MODULES}
