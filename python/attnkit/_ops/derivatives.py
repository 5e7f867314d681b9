"""Attention's tangents, and those of its gradients. They are not public."""

from typing import ClassVar

from attnkit._frameworks import Arrays
from attnkit._frameworks.axes import TOKENS
from attnkit._operation import Inference, Input, Result
from attnkit._ops.attention import Attention

_VARIABLES = "q", "k", "v", "bias", "sinks"
_ROWS = Input(axes=TOKENS)


class AttentionJvp(Inference):
    name = "attention_jvp"
    # Attention's own come last, so that they can grow.
    INPUTS: ClassVar = {
        "out": _ROWS,
        "lse": _ROWS,
        "plan": Input(),
        **{f"t_{name}": Input(axes=Attention.INPUTS[name].axes) for name in _VARIABLES},
        **Attention.INPUTS,
    }
    SETTINGS: ClassVar = Attention.SETTINGS
    RESULTS: ClassVar = {"t_out": Result(), "t_lse": Result()}
    instead = "attention"

    def empty_results(self, inputs: Arrays) -> Arrays:
        lse = inputs["lse"]
        rows = tuple(lse.shape)[: -1 if self.settings.get("with_lse_terms") else None]
        t_out = self.framework.empty_like(inputs["out"])
        return {"t_out": t_out, "t_lse": self.framework.empty(lse, rows)}


class AttentionHvp(Inference):
    name = "attention_hvp"
    INPUTS: ClassVar = {
        **dict.fromkeys(("d_out", "d_lse", "t_out", "t_lse"), _ROWS),
        **AttentionJvp.INPUTS,
    }
    SETTINGS: ClassVar = Attention.SETTINGS
    RESULTS: ClassVar = {f"h_{name}": Result(like=name) for name in _VARIABLES}
    instead = "attention"

    def empty_results(self, inputs: Arrays) -> Arrays:
        made = [x for x in _VARIABLES if x in ("q", "k", "v") or f"h_{x}" in self.requested]
        return {f"h_{x}": self.framework.empty_like(inputs[x]) for x in made if x in inputs}
