"""Linear attention with a decaying state: whole sequences, their gradients, and single steps."""

from typing import Any

from attnkit._frameworks import Array, framework_of
from attnkit._host_values import check_host_values
from attnkit._linear_call import LinearStep, describe_linear


def linear_attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    slope: Array | None = None,
    log_gate: Array | None = None,
    state: Array | None = None,
    scale: float = 1.0,
    cu_seqlens: Array | None = None,
) -> tuple[Array, Array]:
    """Causal attention without a softmax, in time linear in the length.

    For each token in turn, `S = exp(log_gate - slope) * S + outer(k, v)`, then
    `out = scale * q @ S`. It is differentiable in every float array and through both results.

    Args:
        q: `[batch, seq, heads, dim]` with any strides; `[tokens, heads, dim]` when packed.
        k: Like `q`.
        v: `[batch, seq, heads, v_dim]`.
        slope: `[heads]`, each head's rate of decay; 0 by default.
        log_gate: `[batch, seq, heads]`, each token's log-decay; 0 by default. -inf clears `S`.
        state: `[sequences, heads, dim, v_dim]`, in fp32, or fp64 for fp64 arrays: `S` before the
            first token. It is not changed.
        scale: Any finite number.
        cu_seqlens: `[sequences + 1]` offsets of sequences packed along the token axis.

    Returns:
        `(out, final_state)`, shaped like `v` and `state`.
    """
    call, inputs = describe_linear(q, k, v, slope, log_gate, state, scale, cu_seqlens)
    out, final_state, _ = call.framework.run(call, inputs)
    return out, final_state


def linear_attention_backward(
    d_out: Array,
    q: Array,
    k: Array,
    v: Array,
    *,
    d_final_state: Array | None = None,
    return_gate_grads: bool = False,
    **options: Any,
) -> tuple[Array, ...]:
    """The gradients of `linear_attention` under the same `options`, for callers without autograd.

    Returns:
        `(dq, dk, dv, d_state)`, or with `return_gate_grads`, which takes extra time,
        `(dq, dk, dv, d_state, d_slope, d_log_gate)`. The gradient of an absent argument is None.
    """
    framework = framework_of("q", q)
    adopt = framework.adopt
    upstream = (
        adopt("d_out", d_out),
        None if d_final_state is None else adopt("d_final_state", d_final_state),
        None,
    )
    call, inputs = describe_linear(q, k, v, **options, out=upstream[0])
    asked = True, True, True, return_gate_grads, return_gate_grads, True, False
    wanted = [is_asked and x is not None for is_asked, x in zip(asked, inputs, strict=True)]
    gradients = framework.run_backward(call, inputs, (), upstream, wanted)
    dq, dk, dv, d_slope, d_log_gate, d_state, _ = gradients
    return (dq, dk, dv, d_state, *((d_slope, d_log_gate) if return_gate_grads else ()))


def explain_linear(q: Array, k: Array, v: Array, **options: Any) -> str:
    """As `explain`, for `linear_attention` with the same arguments."""
    call, inputs = describe_linear(q, k, v, **options)
    return call.framework.explain(call, inputs)


def linear_attention_decode(
    q: Array,
    k: Array,
    v: Array,
    states: Array,
    slots: Array,
    *,
    slope: Array | None = None,
    log_gate: Array | None = None,
    scale: float = 1.0,
) -> Array:
    """One token of `linear_attention` for each batch entry, in place. It has no gradients.

    A slot out of range or named twice raises where `slots` is on the host, before any state
    changes. On a GPU, each entry with such a slot touches nothing and gives a row of NaN.

    Args:
        q: `[batch, 1, heads, dim]`.
        k: Like `q`.
        v: `[batch, 1, heads, v_dim]`.
        states: `[slots, heads, dim, v_dim]`, in fp32, or fp64 for fp64 arrays.
        slots: `[batch]`: entry `b` updates `states[slots[b]]`. -1 is padding, which touches nothing
            and gives a zero row.
        slope: `[heads]`.
        log_gate: `[batch, 1, heads]`.
        scale: Any finite number.

    Returns:
        `out`, shaped like `v`. JAX arrays are immutable, so they give `(out, new_states)`.
    """
    framework = framework_of("q", q)
    adopt, place = framework.adopt, framework.place
    q, k, v = framework.autocast((adopt("q", q), adopt("k", k), adopt("v", v)))
    inputs = (
        q,
        k,
        v,
        None if slope is None else place("slope", slope, q),
        None if log_gate is None else place("log_gate", log_gate, q),
        framework.adopt_writable("states", states),
        place("slots", slots, q),
    )
    call = LinearStep(framework, (scale,))
    if framework.uploads_for(q):
        check_host_values(call, inputs, {6: slots})
    results = framework.run(call, inputs)
    return results if len(results) > 1 else results[0]
