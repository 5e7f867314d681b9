"""Calls of linear attention, in the order that src/binding/export_linear.cpp reads them."""

from collections.abc import Sequence
from typing import Any, ClassVar

from attnkit._frameworks import Array, framework_of, sum_dtype
from attnkit._operation import Inference, Operation

TOKENS_PER_BLOCK = 256


class LinearCall(Operation):
    """Gives out, the final state, and the state before each block of tokens or None."""

    __slots__ = ()

    name = "linear_attention"
    setting_types: ClassVar = {"scale": float, "keeps_blocks": bool}
    result_count = 3
    keeps_results = False
    per_batch = 0, 1, 2, 4, 5
    shared = (3,)

    def empty_results(self, inputs: Sequence[Array], with_lse: bool = True) -> tuple[Array, ...]:
        q, _, v, *_, cu_seqlens = inputs
        _, keeps_blocks = self.settings
        empty, shape, v_shape = self.framework.empty, tuple(q.shape), tuple(v.shape)
        sequences = shape[0] if cu_seqlens is None else max((*cu_seqlens.shape, 0)[0] - 1, 0)
        each_state = (*shape[-2:], v_shape[-1])
        out, final_state = empty(q, v_shape), empty(q, (sequences, *each_state), sum_dtype(q))
        if not keeps_blocks:
            return out, final_state, None
        blocks = sequences * -(-shape[-3] // TOKENS_PER_BLOCK)
        return out, final_state, empty(q, (blocks, *each_state), sum_dtype(q))

    def forward(self, inputs: Sequence[Array], with_lse: bool = True) -> tuple[Array, ...]:
        q, _, v, *_, cu_seqlens = inputs
        if q.ndim != (4 if cu_seqlens is None else 3) or q.shape[:-1] != v.shape[:-1]:
            # This raises the native error, before the wrong shapes can size an allocation.
            self.explain(inputs)
        results = self.empty_results(inputs)
        self.invoke("linear_attention", inputs, *results)
        return results

    def backward(
        self,
        inputs: Sequence[Array],
        results: Sequence[Array],
        upstream: Sequence[Array],
        wanted: Sequence[bool],
    ) -> tuple[Array, ...]:
        empty_like = self.framework.empty_like
        d_out, d_final_state, d_block_states = upstream
        _, keeps_blocks = self.settings
        if keeps_blocks and d_block_states is not None:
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

    def explain(self, inputs: Sequence[Array]) -> str:
        return str(self.invoke("explain_linear", inputs))

    def invoke(self, name: str, inputs: Sequence[Array], *arrays: Array) -> Any:
        scale, _ = self.settings
        return self.framework.call(name, *inputs, scale, *arrays)


class LinearStep(Inference):
    __slots__ = ()

    name = "linear_attention_decode"
    instead = "linear_attention"
    input_names = "q", "k", "v", "slope", "log_gate", "states", "slots"
    setting_types: ClassVar = {"scale": float}
    result_count = 1
    written = (5,)

    def empty_results(self, inputs: Sequence[Array], with_lse: bool = True) -> tuple[Array, ...]:
        return (self.framework.empty(inputs[0], inputs[2].shape),)

    def forward(self, inputs: Sequence[Array], with_lse: bool = True) -> tuple[Array, ...]:
        results = self.empty_results(inputs)
        self.framework.call("linear_attention_decode", *inputs, *self.settings, *results)
        return results


def describe_linear(
    q: Array,
    k: Array,
    v: Array,
    slope: Array | None = None,
    log_gate: Array | None = None,
    state: Array | None = None,
    scale: float = 1.0,
    cu_seqlens: Array | None = None,
    *,
    keeps_blocks: bool = False,
    out: Array = None,
) -> tuple[LinearCall, tuple[Array, ...]]:
    """The call and its inputs. An earlier `out` tells which dtype mixed precision gave them."""
    framework = framework_of("q", q)
    adopt, place = framework.adopt, framework.place
    q = adopt("q", q)
    inputs = (
        *framework.autocast((q, adopt("k", k), adopt("v", v)), out),
        None if slope is None else place("slope", slope, q),
        None if log_gate is None else place("log_gate", log_gate, q),
        None if state is None else adopt("state", state),
        None if cu_seqlens is None else place("cu_seqlens", cu_seqlens, q),
    )
    return LinearCall(framework, (scale, keeps_blocks)), inputs
