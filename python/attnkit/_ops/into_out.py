"""`out=` for the operations that decode."""

from collections.abc import Mapping
from typing import ClassVar

from attnkit._frameworks import Arrays, sum_dtype
from attnkit._operation import Inference, Result


class IntoOut(Inference):
    """Goes before an operation among the bases of its variant, which writes the input `out`.

    An operator may not return its argument, so `out` is none of the variant's own results.
    """

    RESULTS: ClassVar[Mapping[str, Result]] = {"lse": Result("return_lse")}

    def empty_results(self, inputs: Arrays) -> Arrays:
        if "lse" not in self.requested:
            return {}
        q = inputs["q"]
        return {"lse": self.framework.empty(q, tuple(q.shape)[:-1], sum_dtype(q))}

    def forward(self, inputs: Arrays) -> Arrays:
        results = super().forward(inputs)
        results["out"] = inputs["out"]
        return results

    def explain(self, inputs: Arrays) -> str:
        return super().explain({name: x for name, x in inputs.items() if name != "out"})
