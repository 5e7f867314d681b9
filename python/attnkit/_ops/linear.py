"""Linear attention with a decaying state: whole sequences, their gradients, and steps."""

from typing import Any, ClassVar

from attnkit._frameworks import Array, Arrays, Backward, sum_dtype
from attnkit._operation import OFFSETS, OPERAND, PER_HEAD, Result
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

TOKENS_PER_BLOCK = 256


class LinearAttention(Scan):
    name = "linear_attention"
    INPUTS: ClassVar = {
        "q": OPERAND,
        "k": OPERAND,
        "v": OPERAND,
        "slope": PER_HEAD,
        "log_gate": GATE,
        "state": STATE,
        "cu_seqlens": OFFSETS,
        "states_at": STATES_AT,
    }
    SETTINGS: ClassVar = {"scale": float, "keeps_blocks": bool}
    RESULTS: ClassVar = {
        "out": Result(),
        "final_state": FINAL_STATE,
        # The state before each block of tokens.
        "block_states": FINAL_STATE._replace(requested_by="keeps_blocks"),
        "named_states": NAMED_STATES._replace(added_later=True),
    }

    def empty_results(self, inputs: Arrays) -> Arrays:
        results = Scan.empty_results(self, inputs)
        if self.settings.get("keeps_blocks"):
            q, (sequences, *each_state) = inputs["q"], results["final_state"].shape
            blocks = sequences * -(-q.shape[-3] // TOKENS_PER_BLOCK)
            results["block_states"] = self.framework.empty(q, (blocks, *each_state), sum_dtype(q))
        return results

    def backward(self, call: Backward) -> Arrays:
        upstream = dict(call.upstream)
        if upstream.pop("block_states", None) is not None and self.settings.get("keeps_blocks"):
            raise NotImplementedError(
                "the states between blocks have no gradient: detach them, or use "
                "attnkit.linear_attention, whose final state has one"
            )
        return super().backward(call._replace(upstream=upstream))


class LinearDecode(Step):
    name = "linear_attention_decode"
    INPUTS: ClassVar = {
        "q": OPERAND,
        "k": OPERAND,
        "v": OPERAND,
        "slope": PER_HEAD,
        "log_gate": GATE,
        "states": POOL,
        "slots": SLOTS,
        "token_slots": SLOTS,
    }
    SETTINGS: ClassVar = {"scale": float}
    instead = "linear_attention"


@entry_point(LinearAttention)
def linear_attention(  # type: ignore[empty-body]
    q: Array,
    k: Array,
    v: Array,
    *,
    slope: Array | None = None,
    log_gate: Array | None = None,
    state: Array | None = None,
    scale: float = 1.0,
    cu_seqlens: Array | None = None,
    states_at: Array | None = None,
) -> tuple[Array, ...]:
    """Causal attention without a softmax, in time linear in the length.

    For each token in turn, `S = exp(log_gate - slope) * S + outer(k, v)`, then
    `out = scale * q @ S`. It is differentiable in every float array, through `out` and the final
    state.

    Args:
        q: `[batch, seq, heads, dim]` with any strides; `[tokens, heads, dim]` when packed.
        k: Like `q`.
        v: `[batch, seq, v_heads, v_dim]`. Value head `n` reads head `n // (v_heads / heads)`.
        slope: `[v_heads]`, each head's rate of decay; 0 by default.
        log_gate: `[batch, seq, v_heads]`, or `[batch, seq, v_heads, dim]` for each row of `S`; 0 by
            default. -inf clears the state.
        state: `[sequences, v_heads, dim, v_dim]`, in fp32, or fp64 for fp64 arrays: `S` before the
            first token. It is not changed.
        scale: Any finite number.
        cu_seqlens: `[sequences + 1]` offsets of sequences packed along the token axis.
        states_at: `[sequences, n]`: after how many tokens a sequence's state is wanted too. Each is
            a multiple of 64 up to its length, or -1 for zeros.

    Returns:
        `(out, final_state)`, shaped like `v` and `state`. With `states_at`, the states that it
        names follow as `[sequences, n, v_heads, dim, v_dim]`. They have no gradient.
    """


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
    wanted = ("q", "k", "v", "state", *(("slope", "log_gate") if return_gate_grads else ()))
    operation, inputs = LinearAttention.describe(q, k, v, **options)
    return operation.gradients(inputs, {}, {"out": d_out, "final_state": d_final_state}, wanted)


@entry_point(LinearDecode)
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
    token_slots: Array | None = None,
) -> Array:
    """A few tokens of `linear_attention` for each batch entry, in place. It has no gradients.

    A slot out of range or named by two entries raises where `slots` is on the host, before any
    state changes. On a GPU, each entry with such a slot touches nothing and gives rows of NaN.

    Args:
        q: `[batch, seq, heads, dim]`, with at least one token.
        k: Like `q`.
        v: `[batch, seq, v_heads, v_dim]`.
        states: `[slots, v_heads, dim, v_dim]` with any strides, in the dtype of other states or in
            16 bits.
        slots: `[batch]`: entry `b` updates `states[slots[b]]`. -1 is padding, which touches nothing
            and gives zero rows.
        slope: As in `linear_attention`.
        log_gate: As in `linear_attention`.
        scale: Any finite number.
        token_slots: `[batch, seq]`: where the state after each token goes, -1 for nowhere. An
            entry's own slot then changes only if it is among these.

    Returns:
        `out`, shaped like `v`. JAX arrays are immutable, so they give `(out, new_states)`.
    """
