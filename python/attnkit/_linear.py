"""Linear attention with a decaying state: whole sequences, their gradients, and single steps."""

from collections.abc import Sequence
from typing import Any

from attnkit._frameworks import Array, framework_of, sum_dtype
from attnkit._library import native

TOKENS_PER_BLOCK = 256


class LinearCall:
    """Holds the options from the forward pass to the backward.

    `inputs`, then `scale`, follow the order of `LinearCall` and `read_linear_options` in
    src/binding/export_linear.cpp.
    """

    __slots__ = ("framework", "inputs", "keeps_blocks", "scale")

    def __init__(
        self,
        q: Array,
        k: Array,
        v: Array,
        slope: Array | None = None,
        log_gate: Array | None = None,
        state: Array | None = None,
        scale: float = 1.0,
        cu_seqlens: Array | None = None,
    ) -> None:
        framework = self.framework = framework_of("q", q)
        adopt, place = framework.adopt, framework.place
        q = adopt("q", q)
        self.inputs: tuple[Array, ...] = (
            q,
            adopt("k", k),
            adopt("v", v),
            None if slope is None else place("slope", slope, q),
            None if log_gate is None else place("log_gate", log_gate, q),
            None if state is None else adopt("state", state),
            None if cu_seqlens is None else place("cu_seqlens", cu_seqlens, q),
        )
        self.scale = scale
        self.keeps_blocks = False

    def run(self, keep_blocks: bool = False) -> tuple[Array, ...]:
        """Gives out, the final state, and the state before each block of tokens or None."""
        self.keeps_blocks = keep_blocks
        # The framework keeps the inputs from here on, so checkpointing can release them.
        inputs, self.inputs = self.inputs, ()
        if self.framework.tracks(*inputs):
            return self.framework.differentiate(self, inputs, keep_results=False)
        return self.forward(inputs)

    def forward(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        q, _, v, *_, cu_seqlens = inputs
        empty, shape, v_shape = self.framework.empty, tuple(q.shape), tuple(v.shape)
        packed = cu_seqlens is not None
        if len(shape) != 4 - packed or shape[:-1] != v_shape[:-1]:
            # This raises the native error, before the wrong shapes can size an allocation.
            self.invoke("explain_linear", inputs)
        sequences = max((*cu_seqlens.shape, 0)[0] - 1, 0) if packed else shape[0]
        each_state = (*shape[-2:], v_shape[-1])
        out, final_state = empty(q, v_shape), empty(q, (sequences, *each_state), sum_dtype(q))
        block_states = None
        if self.keeps_blocks:
            blocks = sequences * -(-shape[-3] // TOKENS_PER_BLOCK)
            block_states = empty(q, (blocks, *each_state), sum_dtype(q))
        self.invoke("linear_attention", inputs, out, final_state, block_states)
        return out, final_state, block_states

    def backward(
        self,
        inputs: Sequence[Array],
        results: Sequence[Array],
        upstream: Sequence[Array],
        wanted: Sequence[bool],
    ) -> tuple[Array, ...]:
        empty_like = self.framework.empty_like
        d_out, d_final_state, d_block_states = upstream
        if d_block_states is not None:
            raise NotImplementedError(
                "the states between blocks have no gradient: detach them, or use "
                "attnkit.linear_attention, whose final state has one"
            )
        if d_out is None:
            d_out = self.framework.zeros_like(inputs[2])
        gradients = (
            *map(empty_like, inputs[:3]),
            *(empty_like(inputs[at]) if wanted[at] else None for at in range(3, 6)),
        )
        self.invoke("linear_attention_backward", inputs, d_out, d_final_state, *gradients)
        return (*gradients, None)

    def invoke(self, name: str, inputs: Sequence[Array], *arrays: Array) -> Any:
        return self.framework.call(native(name), *inputs, self.scale, *arrays)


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
    out, final_state, _ = LinearCall(q, k, v, slope, log_gate, state, scale, cu_seqlens).run()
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
    call = LinearCall(q, k, v, **options)
    adopt = call.framework.adopt
    upstream = (
        adopt("d_out", d_out),
        None if d_final_state is None else adopt("d_final_state", d_final_state),
        None,
    )
    wanted = [array is not None for array in call.inputs]
    if not return_gate_grads:
        wanted[3:5] = False, False
    dq, dk, dv, d_slope, d_log_gate, d_state, _ = call.backward(call.inputs, (), upstream, wanted)
    return (dq, dk, dv, d_state, *((d_slope, d_log_gate) if return_gate_grads else ()))


def explain_linear(q: Array, k: Array, v: Array, **options: Any) -> str:
    """As `explain`, for `linear_attention` with the same arguments."""
    call = LinearCall(q, k, v, **options)
    return str(call.invoke("explain_linear", call.inputs))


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

    A slot out of range or named twice raises on the CPU and under `ATTNKIT_CHECK=1`, before any
    state changes. Otherwise, on a GPU, a slot out of range touches nothing and gives a row of NaN.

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
        `out`, shaped like `v`.
    """
    framework = framework_of("q", q)
    adopt, place = framework.adopt, framework.place
    q, v = adopt("q", q), adopt("v", v)
    arrays = (
        q,
        adopt("k", k),
        v,
        None if slope is None else place("slope", slope, q),
        None if log_gate is None else place("log_gate", log_gate, q),
        framework.adopt_writable("states", states),
    )
    if framework.tracks(*arrays):
        names = "q", "k", "v", "slope", "log_gate", "states"
        raise framework.missing_gradient(
            "linear_attention_decode", "linear_attention", names, arrays
        )
    out = framework.empty(q, v.shape)
    framework.call(native("linear_attention_decode"), *arrays, place("slots", slots, q), scale, out)
    framework.mark_written(states)
    return out
