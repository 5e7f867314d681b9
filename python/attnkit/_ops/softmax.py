"""What attention and latent attention share."""

from attnkit._frameworks import Arrays
from attnkit._frameworks.axes import Axes
from attnkit._operation import Input, Operation

ALIBI_SLOPES = Input(from_host=True, axes=Axes(-2, -1))


class SoftmaxOperation(Operation):
    """Its results start with `out` and `lse`, and it has the setting `with_lse_terms`.

    That gives `lse` a last axis of three: itself, and the two terms that hold it when it is huge.
    """

    def expect_backward(self) -> None:
        self.settings["with_lse_terms"] = True

    def public(self, results: Arrays) -> Arrays:
        return self.without_terms(results) if "lse" in self.requested else results

    def without_terms(self, results: Arrays) -> Arrays:
        if "lse" in results and self.settings.get("with_lse_terms"):
            return {**results, "lse": results["lse"][..., 0]}
        return results
