"""Says which kernel a call would take."""

from typing import Any

from attnkit._frameworks import Array, Arrays
from attnkit._operation import Operation
from attnkit._ops.attention import Attention
from attnkit._ops.cache import CachedAttention
from attnkit._ops.delta import DeltaAttention
from attnkit._ops.linear import LinearAttention
from attnkit._ops.mla.call import MlaAttention
from attnkit._ops.mla.decode import MlaDecode
from attnkit._ops.top_keys import TopKeys


def _explain(operation: Operation, inputs: Arrays) -> str:
    operation.prepare(inputs)
    return operation.framework.explain(operation, inputs)


def explain(q: Array, k: Array, v: Array, w_up_v: Array | None = None, **options: Any) -> str:
    """Says which kernel `attention` would take and, if it is not the fastest, why.

    The answer starts with the kernel's name, such as "sm90" or "cpu avx2", or with "unsupported".
    Given the four arrays of `mla_attention`, it is `explain_mla`.
    """
    if w_up_v is not None:
        return explain_mla(q, k, v, w_up_v, **options)
    if options.get("seed") is None:
        options["seed"] = 0  # Explaining leaves the framework's generator alone.
    return _explain(*Attention.describe(q, k, v, **options))


def explain_with_cache(
    q: Array, k_cache: Array, v_cache: Array, cache_lens: Array, **options: Any
) -> str:
    """As `explain`, for `attention_with_cache` with the same arguments. Nothing is appended."""
    return _explain(*CachedAttention.describe(q, k_cache, v_cache, cache_lens, **options))


def explain_linear(q: Array, k: Array, v: Array, **options: Any) -> str:
    """As `explain`, for `linear_attention` with the same arguments."""
    return _explain(*LinearAttention.describe(q, k, v, **options))


def explain_delta(q: Array, k: Array, v: Array, beta: Array, **options: Any) -> str:
    """As `explain`, for `delta_attention` with the same arguments."""
    return _explain(*DeltaAttention.describe(q, k, v, beta, **options))


def explain_mla(q: Array, kv_latent: Array, w_up_k: Array, w_up_v: Array, **options: Any) -> str:
    """As `explain`, for `mla_attention` with the same arguments.

    The first line is about the forward's attention kernel. The next two give the form of each pass
    and the cost model's estimate for every form that it weighed.
    """
    return _explain(*MlaAttention.describe(q, kv_latent, w_up_k, w_up_v, **options))


def explain_mla_decode(q: Array, cache: Array, cache_lens: Array, **options: Any) -> str:
    """As `explain`, for `mla_decode` with the same arguments."""
    return _explain(*MlaDecode.describe(q, cache, cache_lens, **options))


def explain_top_keys(q: Array, k: Array, weights: Array, count: int, **options: Any) -> str:
    """As `explain`, for `top_keys` with the same arguments."""
    return _explain(*TopKeys.describe(q, k, weights, count, **options))
