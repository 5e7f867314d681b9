"""PyTorch's `scaled_dot_product_attention`. It uses only the arrays' own methods, not PyTorch."""

from typing import Any

from attnkit import masks
from attnkit._frameworks import Array, framework_of
from attnkit._ops.attention import Attention
from attnkit.compat._sdpa_layout import Layout, Shape, check_mask_shape, is_usual, shape_of


def scaled_dot_product_attention(
    query: Array,
    key: Array,
    value: Array,
    attn_mask: Array | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Array:
    """Stands in for `torch.nn.functional.scaled_dot_product_attention`.

    The axes before the last two broadcast. A row that sees no key gives 0.

    Args:
        query: `[..., heads, Sq, dim]`.
        key: `[..., kv_heads, Sk, dim]`.
        value: `[..., kv_heads, Sk, v_dim]`.
        attn_mask: Broadcasts to `[..., heads, Sq, Sk]`. Booleans are true where a key is seen;
            floats are added to the scores and get a gradient. It may also be the result of
            PyTorch's `causal_lower_right` or `causal_upper_left`.
        dropout_p: The chance, in [0, 1], that a probability is dropped.
        is_causal: Hides keys `j > i`, aligned top-left. It excludes `attn_mask`.
        scale: Any finite number; `dim ** -0.5` by default.
        enable_gqa: Lets `kv_heads` be any divisor of `heads`.

    Returns:
        `[..., heads, Sq, v_dim]`, whose axes lie in memory in the order of the query's.
    """
    if not 0 <= dropout_p <= 1:
        raise ValueError(f"dropout_p: expected a probability in [0, 1], got {dropout_p}")
    if getattr(query, "is_nested", False) or getattr(key, "is_nested", False):
        if attn_mask is not None:
            raise NotImplementedError("attn_mask: nested tensors take none; see attnkit.masks")
        return _on_jagged(
            [query, key, value], is_causal, enable_gqa, dropout_p=dropout_p, scale=scale
        )
    q, k, v = shape_of("query", query), shape_of("key", key), shape_of("value", value)
    layout = None if is_usual(q, k, v, enable_gqa) else Layout(q, k, v, enable_gqa)
    if layout is not None:
        query, key, value = layout.fold_inputs(query, key, value)

    causal, mask, bias = False, None, None
    if attn_mask is None:
        if is_causal:
            causal, mask = _top_left(q, k)
    elif is_causal:
        raise ValueError("attn_mask: expected None with is_causal=True, got a mask")
    elif hasattr(attn_mask, "variant"):
        causal, mask = _causal_bias(attn_mask, q, k)
    else:
        leading = (q[0], q[1]) if layout is None else layout.leading
        check_mask_shape(shape_of("attn_mask", attn_mask), (*leading, q[-2], k[-2]))
        mask, bias = _mask_or_bias(attn_mask if layout is None else layout.fold_mask(attn_mask))

    framework = framework_of("query", query)
    if framework.has_fast_path and bias is None and dropout_p == 0:
        out = framework.fast_attention(query, key, value, causal, mask, scale, False, True)
    else:
        out = _heads_first(
            query, key, value, dropout_p, causal=causal, mask=mask, scale=scale, bias=bias
        )
    return out if layout is None else layout.unfold(out)


def _heads_first(q: Array, k: Array, v: Array, dropout_p: float, **options: Any) -> Array:
    """The `out` of `attention` on arrays that are `[batch, heads, seq, dim]`."""
    chance = 0.0 if dropout_p == 1 else dropout_p
    call, inputs = Attention.describe(q, k, v, dropout_p=chance, follows_q=True, **options)
    framework = call.framework
    if framework.has_fast_path:
        call.settings["heads_first"] = True
        out = framework.run(call, inputs)
    else:
        swapped = {name: _swapped(inputs[name]) for name in ("q", "k", "v")}
        out = _swapped(framework.run(call, {**inputs, **swapped}))
    # A product, so that every input still gets its gradient of zero.
    return out * 0 if dropout_p == 1 else out


def _swapped(array: Array) -> Array:
    return array.transpose(1, 2) if getattr(array, "is_nested", False) else array.swapaxes(1, 2)


def _on_jagged(arrays: list[Array], is_causal: bool, enable_gqa: bool, **options: Any) -> Array:
    for name, x in zip(("query", "key", "value"), arrays, strict=True):
        if "jagged" not in str(getattr(x, "layout", "")) or x.ndim not in (3, 4):
            raise NotImplementedError(
                f"{name}: expected a nested tensor of layout torch.jagged, "
                "as [batch, heads, j, dim] or [batch, j, dim]"
            )
    q, k, v = (x if x.ndim == 4 else _swapped(x.unsqueeze(-2)) for x in arrays)
    if not (enable_gqa or k.shape[1] in (1, q.shape[1])):
        raise ValueError(f"key: expected {q.shape[1]} heads without enable_gqa, got {k.shape[1]}")
    causal, mask = _top_left(q.shape, k.shape) if is_causal else (False, None)
    out = _heads_first(q, k, v, causal=causal, mask=mask, **options)
    return out if arrays[0].ndim == 4 else _swapped(out).flatten(-2)


def _top_left(q: Shape, k: Shape) -> tuple[bool, masks.Mask | None]:
    """`causal` and `mask`. The alignments agree on a square, which saves making a mask."""
    return (True, None) if q[-2] == k[-2] else (False, masks.causal("top_left"))


def _causal_bias(bias: Any, q: Shape, k: Shape) -> tuple[bool, masks.Mask | None]:
    """PyTorch's `CausalBias` is a tensor whose shape and values mean nothing."""
    if bias.seq_len_q != q[-2] or bias.seq_len_kv != k[-2]:
        raise ValueError(
            f"attn_mask: expected a causal bias for {q[-2]} queries and {k[-2]} keys, "
            f"got one for {bias.seq_len_q} and {bias.seq_len_kv}"
        )
    return (True, None) if bias.variant.name == "LOWER_RIGHT" else _top_left(q, k)


def _mask_or_bias(attn_mask: Array) -> tuple[Array, Array]:
    dtype = str(attn_mask.dtype)
    if "bool" in dtype:
        return attn_mask, None
    if "float" in dtype:
        return None, attn_mask
    raise TypeError(f"attn_mask: expected a boolean or float dtype, got {dtype}")
