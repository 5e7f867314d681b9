"""Linear attention with a decaying state: whole sequences, their gradients, and single steps."""

from typing import Any, ClassVar

from attnkit._frameworks import Array, Arrays, Backward, sum_dtype
from attnkit._operation import CHECKED, FROM_HOST, OPERAND, Inference, Input, Operation, Result
from attnkit._ops.entry_point import entry_point

TOKENS_PER_BLOCK = 256


class LinearAttention(Operation):
    name = "linear_attention"
    INPUTS: ClassVar = {
        "q": OPERAND,
        "k": OPERAND,
        "v": OPERAND,
        "slope": Input(from_host=True, batch="shared"),
        "log_gate": Input(from_host=True, batch="leading"),
        "state": Input(batch="leading"),
        "cu_seqlens": FROM_HOST,
    }
    SETTINGS: ClassVar = {"scale": float, "keeps_blocks": bool}
    RESULTS: ClassVar = {
        "out": Result(),
        "final_state": Result(),
        # The state before each block of tokens.
        "block_states": Result("keeps_blocks"),
    }
    keeps_results = False

    def empty_results(self, inputs: Arrays) -> Arrays:
        q, cu_seqlens = inputs["q"], inputs.get("cu_seqlens")
        empty, shape, v_shape = self.framework.empty, tuple(q.shape), tuple(inputs["v"].shape)
        sequences = shape[0] if cu_seqlens is None else max((*cu_seqlens.shape, 0)[0] - 1, 0)
        each_state, dtype = (*shape[-2:], v_shape[-1]), sum_dtype(q)
        results = {
            "out": empty(q, v_shape),
            "final_state": empty(q, (sequences, *each_state), dtype),
        }
        if self.settings.get("keeps_blocks"):
            blocks = sequences * -(-shape[-3] // TOKENS_PER_BLOCK)
            results["block_states"] = empty(q, (blocks, *each_state), dtype)
        return results

    def forward(self, inputs: Arrays) -> Arrays:
        rows = tuple(inputs["q"].shape)[:-1]
        if (
            len(rows) != (2 if "cu_seqlens" in inputs else 3)
            or rows != tuple(inputs["v"].shape)[:-1]
        ):
            # This raises the native error, before the wrong shapes can size an allocation.
            self.explain(inputs)
        return Operation.forward(self, inputs)

    def backward(self, call: Backward) -> Arrays:
        upstream = dict(call.upstream)
        if upstream.pop("block_states", None) is not None and self.settings.get("keeps_blocks"):
            raise NotImplementedError(
                "the states between blocks have no gradient: detach them, or use "
                "attnkit.linear_attention, whose final state has one"
            )
        if "out" not in upstream:
            upstream["out"] = self.framework.zeros_like(call.inputs["v"])
        return super().backward(call._replace(upstream=upstream))


class LinearDecode(Inference):
    name = "linear_attention_decode"
    INPUTS: ClassVar = {
        "q": OPERAND,
        "k": OPERAND,
        "v": OPERAND,
        "slope": FROM_HOST,
        "log_gate": FROM_HOST,
        "states": Input(),
        "slots": CHECKED,
    }
    SETTINGS: ClassVar = {"scale": float}
    RESULTS: ClassVar = {"out": Result()}
    written = ("states",)
    instead = "linear_attention"

    def empty_results(self, inputs: Arrays) -> Arrays:
        return {"out": self.framework.empty(inputs["q"], inputs["v"].shape)}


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
