"""The dense shapes on JAX arrays, against JAX's own attention."""

from bench.case import Suite
from bench.jax_case import JaxCase
from bench.suites.dense import case_name, grid

SUITE = Suite(
    "jax",
    "The dense shapes under `jax.jit`. `cudnn` and `xla` are implementations of "
    "jax.nn.dot_product_attention. XLA has its own stream, so on a GPU too the times are by the "
    "wall clock and include the dispatch, with no flush of L2.",
    lambda settings: [JaxCase(case_name(*point), *point) for point in grid(settings)],
)
