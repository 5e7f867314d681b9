"""An `attention_fn` for Flax's linen and NNX modules."""

import math
from collections.abc import Callable
from functools import reduce
from operator import and_
from typing import Any

import jax
import jax.numpy as jnp

from attnkit import masks
from attnkit._frameworks import Array, sum_dtype
from attnkit._frameworks.base import Shape
from attnkit._ops.attention import attention
from attnkit.masks import Mask
from attnkit.masks._mask import as_mask

__all__ = ["dot_product_attention"]


def dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    bias: Array | None = None,
    mask: Mask | Array | None = None,
    broadcast_dropout: bool = True,
    dropout_rng: Array | None = None,
    dropout_rate: float = 0.0,
    deterministic: bool = False,
    dtype: Any = None,
    precision: Any = None,
    module: Any = None,
    *,
    is_causal: bool = False,
    promote_dtype: Callable[..., Any] | None = None,
    force_fp32_for_softmax: bool = False,
    einsum_dot_general: None = None,
    qk_attn_weights_einsum: None = None,
    attn_weights_value_einsum: None = None,
) -> Array:
    """Flax's function of this name, with the arguments of linen's and of NNX's.

    As there, a row that sees no key gives the mean of the values. Dropout leaves such a row alone.

    Args:
        query: `[batch..., Sq, heads, dim]`, with any number of batch axes.
        key: `[batch..., Sk, kv_heads, dim]`, where `kv_heads` divides `heads`.
        value: `[batch..., Sk, kv_heads, v_dim]`.
        bias: Broadcasts to `[batch..., heads, Sq, Sk]`.
        mask: Broadcasts likewise, and hides a key where it is 0. It may also be one of
            `attnkit.masks`, whose batch is all the batch axes as one.
        broadcast_dropout: Drops what Flax would, the same for every sequence and head. That takes
            a second call and `Sq * Sk` bytes. Without it, the kernel draws its own for each.
        dropout_rng: The key of the dropout.
        dropout_rate: The chance, in [0, 1), that a weight is dropped.
        deterministic: Turns dropout off.
        dtype: Of the computation; by default, the one that the three arrays promote to.
        precision: Any `jax.lax.Precision`. Products always have the highest.
        module: Must be None, as the weights that it would sow are never formed.
        is_causal: Hides keys `j > i`.
        promote_dtype: NNX's hook that casts the three arrays.
        force_fp32_for_softmax: The softmax is never narrower; as in linen, the result widens too.
        einsum_dot_general: Must be None, as the products are the kernel's own.
        qk_attn_weights_einsum: Must be None.
        attn_weights_value_einsum: Must be None.

    Returns:
        `[batch..., Sq, heads, v_dim]`.
    """
    if module is not None:
        raise NotImplementedError("module: attnkit never forms the weights, so cannot sow_weights")
    _refuse_products(
        precision,
        einsum_dot_general=einsum_dot_general,
        qk_attn_weights_einsum=qk_attn_weights_einsum,
        attn_weights_value_einsum=attn_weights_value_einsum,
    )
    query, key, value = (promote_dtype or _promote)((query, key, value), dtype=dtype)
    batch = query.shape[:-3]
    q, k, v = (
        _with_one_batch(name, x, batch)
        for name, x in {"query": query, "key": key, "value": value}.items()
    )
    if bias is not None:
        bias = _like_scores("bias", _promote((bias,))[0], batch)
    if mask is not None and not isinstance(mask, Mask):
        mask = as_mask(_like_scores("mask", jnp.asarray(mask, bool), batch))
    visible = [x for x in (mask, masks.causal("top_left") if is_causal else None) if x is not None]

    def attend(*more: Mask, **dropout: Any) -> Any:
        seen = reduce(and_, [*visible, *more]) if visible or more else None
        return attention(q, k, v, bias=bias, mask=seen, return_lse=True, **dropout)

    if deterministic or dropout_rate == 0:
        out, lse = attend()
    elif broadcast_dropout:
        shape, rng = (q.shape[1], k.shape[1]), _key(dropout_rng, dropout_rate)
        out, lse = _with_shared_dropout(attend, shape, rng, dropout_rate)
    else:
        out, lse = attend(dropout_p=dropout_rate, seed=_key(dropout_rng, dropout_rate))
    if mask is not None:
        out = jnp.where(lse[..., None] == -jnp.inf, _mean_of_values(v, q.shape[2]), out)
    return out.reshape(*batch, *out.shape[1:]).astype(
        sum_dtype(out) if force_fp32_for_softmax else out.dtype
    )


def _refuse_products(precision: Any, **hooks: Any) -> None:
    for name, hook in hooks.items():
        if hook is not None:
            raise NotImplementedError(f"{name}: attnkit's kernels do their own products")
    for each in precision if isinstance(precision, tuple | list) else [precision]:
        try:
            jax.lax.Precision(each)
        except ValueError:
            raise NotImplementedError(
                f"precision: expected a jax.lax.Precision, as attnkit's kernels have their own "
                f"algorithm, got {precision!r}"
            ) from None


def _promote(arrays: tuple[Array, ...], dtype: Any = None) -> list[Array]:
    if dtype is None:
        dtype = jnp.result_type(*arrays)
        dtype = dtype if jnp.issubdtype(dtype, jnp.inexact) else jnp.float32
    return [jnp.asarray(x, dtype) for x in arrays]


def _with_one_batch(name: str, array: Array, batch: Shape) -> Array:
    if array.ndim < 3 or array.shape[:-3] != batch:
        expected = ", ".join([*map(str, batch), "length, heads, dim"])
        raise ValueError(f"{name}: expected shape [{expected}], got shape {list(array.shape)}")
    return array.reshape(math.prod(batch), *array.shape[-3:])


def _like_scores(name: str, array: Array, batch: Shape) -> Array:
    """It is repeated only if it has some of several batch axes and lacks others."""
    own, scores = array.shape[:-3], array.shape[-3:]
    pairs = zip(reversed(own), reversed(batch), strict=False)
    if len(own) > len(batch) or any(extent not in (1, whole) for extent, whole in pairs):
        raise ValueError(
            f"{name}: expected batch axes that broadcast to {list(batch)}, "
            f"got shape {list(array.shape)}"
        )
    if math.prod(own) == 1:
        return array.reshape(scores)
    return jnp.broadcast_to(array, batch + scores).reshape(math.prod(batch), *scores)


def _key(rng: Array | None, rate: float) -> Array:
    if not 0 <= rate < 1:
        raise ValueError(f"dropout_rate: expected a number in [0, 1), got {rate}")
    if rng is None or not hasattr(rng, "dtype"):
        raise ValueError(f"dropout_rng: expected a key, as dropout is on, got {rng!r}")
    return rng if jnp.issubdtype(rng.dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(rng)


def _with_shared_dropout(
    attend: Callable[..., Any], shape: Shape, rng: Array, rate: float
) -> tuple[Array, Array]:
    """Attention over the kept keys, times their share of the softmax over all."""
    _, lse = attend()
    out, lse_of_kept = attend(masks.dense(jax.random.bernoulli(rng, 1 - rate, shape)))
    share = jnp.exp(lse_of_kept - jnp.where(lse == -jnp.inf, 0, lse)) / (1 - rate)
    return (out.astype(share.dtype) * share[..., None]).astype(out.dtype), lse


def _mean_of_values(v: Array, heads: int) -> Array:
    """`[batch, 1, heads, v_dim]`."""
    batch, keys, kv_heads, dim = v.shape
    mean = (v.sum(1, sum_dtype(v), keepdims=True) / max(keys, 1)).astype(v.dtype)
    grouped = jnp.broadcast_to(mean[:, :, :, None], (batch, 1, kv_heads, heads // kv_heads, dim))
    return grouped.reshape(batch, 1, heads, dim)
