"""The suites, in the order in which they run. To add one, define a `Suite` and list it here."""

from bench.suites import (
    cache,
    contention,
    delta,
    dense,
    host,
    linear,
    masks,
    mla,
    modifiers,
    planning,
    serve,
    shapes,
    sparse,
    top_keys,
    wide,
)

_IN_ORDER = (
    dense.DENSE,
    dense.OFFGRID,
    dense.LONG,
    shapes.SHAPES,
    masks.MASKS,
    dense.DETERMINISTIC,
    planning.PLANNING,
    modifiers.MODIFIERS,
    cache.DECODE,
    cache.CACHE,
    serve.SERVE,
    mla.MLA,
    sparse.SPARSE,
    top_keys.TOP_KEYS,
    wide.WIDE,
    linear.LINEAR,
    delta.DELTA,
    contention.CONTENTION,
    host.HOST,
    dense.JAX,
    dense.THREADS,
)
SUITES = {suite.name: suite for suite in _IN_ORDER}
