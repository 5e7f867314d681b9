"""What linear attention and the delta rule share: a state for each sequence and value head."""

from typing import ClassVar

from attnkit._frameworks import Arrays, Backward, sum_dtype
from attnkit._frameworks.axes import BATCH, TOKENS, Axes
from attnkit._operation import Inference, Input, Operation, Result, checked

GATE = Input(from_host=True, axes=TOKENS)
STATE = Input(axes=Axes(0, 1))
POOL = Input(axes=Axes(heads=1))
STATES_AT = SLOTS = checked(BATCH)
FINAL_STATE = Result(axes=Axes(0, 1))
NAMED_STATES = Result("states_at", differentiable=False, axes=Axes(0, 2))


class Scan(Operation):
    """Whole sequences."""

    keeps_results = False

    def empty_results(self, inputs: Arrays) -> Arrays:
        q, cu_seqlens = inputs["q"], inputs.get("cu_seqlens")
        empty, shape, v_shape = self.framework.empty, tuple(q.shape), tuple(inputs["v"].shape)
        sequences = shape[0] if cu_seqlens is None else max((*cu_seqlens.shape, 0)[0] - 1, 0)
        each_state, dtype = (*v_shape[-2:-1], shape[-1], v_shape[-1]), sum_dtype(q)
        results = {
            "out": empty(q, v_shape),
            "final_state": empty(q, (sequences, *each_state), dtype),
        }
        if "states_at" in inputs:
            count = tuple(inputs["states_at"].shape)[1:]
            results["named_states"] = empty(q, (sequences, *count, *each_state), dtype)
        return results

    def forward(self, inputs: Arrays) -> Arrays:
        q_shape, v_shape = tuple(inputs["q"].shape), tuple(inputs["v"].shape)
        if (
            len(q_shape) != (3 if "cu_seqlens" in inputs else 4)
            or q_shape[:-2] != v_shape[:-2]
            or ("states_at" in inputs and len(inputs["states_at"].shape) != 2)
        ):
            # This raises the native error, before wrong shapes can size an allocation.
            self.explain(inputs)
        return Operation.forward(self, inputs)

    def backward(self, call: Backward) -> Arrays:
        if "out" not in call.upstream:
            zeros = self.framework.zeros_like(call.inputs["v"])
            call = call._replace(upstream={**call.upstream, "out": zeros})
        return super().backward(call)


class Step(Inference):
    """A few tokens for each batch entry, on a pool of states."""

    RESULTS: ClassVar = {"out": Result()}
    written = ("states",)

    def empty_results(self, inputs: Arrays) -> Arrays:
        return {"out": self.framework.empty(inputs["q"], inputs["v"].shape)}
