"""Softmax attention and its gradients."""

from typing import Any

from attnkit._attention_call import describe_attention
from attnkit._frameworks import Array, framework_of
from attnkit._mla import explain_mla
from attnkit.masks import Mask


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    mask: Mask | Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    bias: Array | None = None,
    sinks: Array | None = None,
    dropout_p: float = 0.0,
    seed: int | Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
) -> Array:
    """Exact attention in memory linear in the lengths.

    Query `i` has position `p = i + Sk - Sq`. Its score for key `j` is `scale * q.k`, then capped,
    then shifted by ALiBi and by the bias. A row that sees no key gives 0, with lse -inf.

    Args:
        q: `[batch, Sq, heads, dim]` with any strides; `[tokens, heads, dim]` when packed.
        k: `[batch, Sk, kv_heads, dim]`, where `kv_heads` divides `heads`.
        v: `[batch, Sk, kv_heads, v_dim]`.
        causal: Hides keys `j > p`.
        mask: One of `attnkit.masks`, or booleans that broadcast to `[batch, heads, Sq, Sk]`.
        scale: Any finite number; `dim ** -0.5` by default.
        softcap: Replaces a score `s` with `softcap * tanh(s / softcap)`.
        alibi_slopes: `[heads]` or `[batch, heads]`; subtracts `slope * |p - j|`.
        bias: Broadcasts to `[batch, heads, Sq, Sk]`, may hold -inf, and gets a gradient.
        sinks: `[heads]`; one more logit in each row's denominator. It gets a gradient.
        dropout_p: The chance, in [0, 1), that a probability is dropped.
        seed: Fixes the dropout. By default it comes from the framework's generator; JAX has none,
            and takes a key too.
        cu_seqlens_q: `[sequences + 1]` offsets of sequences packed along the token axis.
        cu_seqlens_k: The same for keys and values; `cu_seqlens_q` by default.
        deterministic: Gives gradients the same bits on every run.
        return_lse: Also returns each row's log-sum-exp, which is differentiable.

    Returns:
        `out`, shaped `[batch, Sq, heads, v_dim]`, or `(out, lse)`.
    """
    is_plain = (
        softcap is None
        and alibi_slopes is None
        and bias is None
        and sinks is None
        and seed is None
        and cu_seqlens_q is None
        and cu_seqlens_k is None
        and dropout_p == 0
        and not return_lse
    )
    if is_plain and (framework := framework_of("q", q)).has_short_ways:
        return framework.attend_plainly(q, k, v, causal, mask, scale, deterministic, False)
    call, inputs = describe_attention(
        q,
        k,
        v,
        causal,
        mask,
        scale,
        softcap,
        alibi_slopes,
        bias,
        sinks,
        dropout_p,
        seed,
        cu_seqlens_q,
        cu_seqlens_k,
        deterministic,
    )
    results = call.framework.run(call, inputs, return_lse)
    return results if return_lse else results[0]


def attention_backward(
    d_out: Array,
    q: Array,
    k: Array,
    v: Array,
    out: Array,
    lse: Array,
    *,
    d_lse: Array | None = None,
    return_modifier_grads: bool = False,
    **options: Any,
) -> tuple[Array, ...]:
    """The gradients of `attention`, for callers without autograd and for ring attention.

    `options` are those of the forward call; dropout needs the same explicit `seed`. When `out` and
    `lse` cover more keys than `k` holds, the results are these keys' share of the gradients.

    Returns:
        `(dq, dk, dv)`, or with `return_modifier_grads` `(dq, dk, dv, d_bias, d_sinks)`, where the
        gradient of an absent argument is None.
    """
    if options.get("dropout_p") and options.get("seed") is None:
        raise ValueError("seed: expected the forward call's seed, to repeat its dropout, got None")
    framework = framework_of("q", q)
    adopt = framework.adopt
    results = adopt("out", out), adopt("lse", lse)
    upstream = adopt("d_out", d_out), None if d_lse is None else adopt("d_lse", d_lse)
    call, inputs = describe_attention(q, k, v, **options, out=results[0])
    count = 5 if return_modifier_grads else 3
    wanted = [at < count and array is not None for at, array in enumerate(inputs)]
    return framework.run_backward(call, inputs, results, upstream, wanted)[:count]


def explain(q: Array, k: Array, v: Array, w_up_v: Array | None = None, **options: Any) -> str:
    """Says which kernel `attention` would take and, if it is not the fastest, why.

    The answer starts with the kernel's name, such as "sm90" or "cpu avx2", or with "unsupported".
    Given the four arrays of `mla_attention`, it is `explain_mla`.
    """
    if w_up_v is not None:
        return explain_mla(q, k, v, w_up_v, **options)
    options.pop("return_lse", None)
    if options.get("seed") is None:
        options["seed"] = 0  # Explaining leaves the framework's generator alone.
    call, inputs = describe_attention(q, k, v, **options)
    return call.framework.explain(call, inputs)
