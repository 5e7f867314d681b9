"""What attention on a KV cache and on a latent one share."""

from collections.abc import Mapping

from attnkit._frameworks import Arrays
from attnkit._frameworks.axes import Axes
from attnkit._operation import Inference
from attnkit.masks._mask import causal_by_default


class Decoding(Inference):
    @classmethod
    def axes_of(cls, name: str, ranks: Mapping[str, int]) -> Axes | None:
        axes = super().axes_of(name, ranks)
        is_pool = name.endswith("cache") and "block_table" in ranks
        return axes._replace(batch=None) if axes is not None and is_pool else axes

    def complete(self, inputs: Arrays) -> None:
        if "causal" not in self.settings:
            self.settings["causal"] = causal_by_default(self.mask)
