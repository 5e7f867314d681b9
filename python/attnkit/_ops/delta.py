"""The gated delta rule: whole sequences, their gradients, and steps."""

from typing import Any, ClassVar

from attnkit._frameworks import Array
from attnkit._operation import OFFSETS, OPERAND, Result
from attnkit._ops.entry_point import entry_point
from attnkit._ops.recurrent import (
    FINAL_STATE,
    GATE,
    NAMED_STATES,
    POOL,
    SLOTS,
    STATE,
    STATES_AT,
    Scan,
    Step,
)


class DeltaAttention(Scan):
    name = "delta_attention"
    INPUTS: ClassVar = {
        "q": OPERAND,
        "k": OPERAND,
        "v": OPERAND,
        "beta": GATE,
        "log_gate": GATE,
        "state": STATE,
        "cu_seqlens": OFFSETS,
        "states_at": STATES_AT,
    }
    SETTINGS: ClassVar = {"scale": float, "normalize_qk": bool}
    RESULTS: ClassVar = {
        "out": Result(),
        "final_state": FINAL_STATE,
        "named_states": NAMED_STATES,
    }


class DeltaDecode(Step):
    name = "delta_attention_decode"
    INPUTS: ClassVar = {
        "q": OPERAND,
        "k": OPERAND,
        "v": OPERAND,
        "beta": GATE,
        "log_gate": GATE,
        "states": POOL,
        "slots": SLOTS,
        "token_slots": SLOTS,
    }
    SETTINGS: ClassVar = {"scale": float, "normalize_qk": bool}
    instead = "delta_attention"


@entry_point(DeltaAttention)
def delta_attention(  # type: ignore[empty-body]
    q: Array,
    k: Array,
    v: Array,
    beta: Array,
    *,
    log_gate: Array | None = None,
    state: Array | None = None,
    scale: float = 1.0,
    normalize_qk: bool = False,
    cu_seqlens: Array | None = None,
    states_at: Array | None = None,
) -> tuple[Array, ...]:
    """The gated delta rule, or with a gate for each channel Kimi's delta attention (KDA).

    For each token in turn, `S = exp(log_gate) * S`, then `S += outer(k, beta * (v - k @ S))`, then
    `out = scale * q @ S`. It is differentiable in every float array, through `out` and the final
    state.

    Args:
        q: `[batch, seq, heads, dim]` with any strides; `[tokens, heads, dim]` when packed.
        k: Like `q`. The state stays bounded while `beta * sum(k * k)` is from 0 to 2.
        v: `[batch, seq, v_heads, v_dim]`. Value head `n` reads head `n // (v_heads / heads)`.
        beta: `[batch, seq, v_heads]`, how strongly each token writes.
        log_gate: As in `linear_attention`: for each head, or for each row of `S`.
        state: As in `linear_attention`.
        scale: Any finite number.
        normalize_qk: First multiplies `q` and `k` by `rsqrt(sum(x * x) + 1e-6)`.
        cu_seqlens: As in `linear_attention`.
        states_at: As in `linear_attention`.

    Returns:
        `(out, final_state)`, then any states that `states_at` names, as in `linear_attention`.
    """


def delta_attention_backward(
    d_out: Array,
    q: Array,
    k: Array,
    v: Array,
    beta: Array,
    *,
    d_final_state: Array | None = None,
    **options: Any,
) -> tuple[Array, ...]:
    """The gradients of `delta_attention` under the same `options`, for callers without autograd.

    Returns:
        `(dq, dk, dv, d_beta, d_log_gate, d_state)`. The gradient of an absent argument is None.
    """
    wanted = "q", "k", "v", "beta", "log_gate", "state"
    operation, inputs = DeltaAttention.describe(q, k, v, beta, **options)
    return operation.gradients(inputs, {}, {"out": d_out, "final_state": d_final_state}, wanted)


@entry_point(DeltaDecode)
def delta_attention_decode(
    q: Array,
    k: Array,
    v: Array,
    beta: Array,
    states: Array,
    slots: Array,
    *,
    log_gate: Array | None = None,
    scale: float = 1.0,
    normalize_qk: bool = False,
    token_slots: Array | None = None,
) -> Array:
    """A few tokens of `delta_attention` for each batch entry, in place. It has no gradients.

    `states`, `slots` and `token_slots` are as in `linear_attention_decode`, errors included. The
    other arguments are as in `delta_attention`, with at least one token.

    Returns:
        `out`, shaped like `v`. JAX arrays are immutable, so they give `(out, new_states)`.
    """
