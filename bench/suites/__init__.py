"""The suites. To add one, define a `Suite` in this package and list it here."""

from bench.suites import (
    cache,
    decode,
    dense,
    deterministic,
    host,
    jax,
    linear,
    long,
    masks,
    mla,
    modifiers,
    offgrid,
    planning,
    threads,
)

_MODULES = (
    dense,
    offgrid,
    long,
    masks,
    deterministic,
    planning,
    modifiers,
    decode,
    cache,
    mla,
    linear,
    host,
    jax,
    threads,
)
SUITES = {module.SUITE.name: module.SUITE for module in _MODULES}
