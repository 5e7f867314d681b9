"""Checks a sample of the queries in fp64, against all keys under a dense mask."""

import functools
import random

import torch
from torch import Tensor

from bench.attention.reference import masked_attention
from bench.check import worst_block_error
from bench.passes import Inputs, Results
from bench.sparse.problem import Selected

_SAMPLED_ROWS = {"cuda": 128, "cpu": 16}


class SampledRows:
    """Every key's gradient depends on many queries. So the backward is checked on `probe_d_out`,
    which is zero outside the sample.
    """

    def __init__(self, selected: Selected, inputs: Inputs) -> None:
        self._selected, self._inputs = selected, inputs
        rows = range(len(selected.rows))
        drawn = random.sample(rows, min(len(rows), _SAMPLED_ROWS[inputs.d_out.device.type]))
        self._rows = selected.rows[sorted({rows[0], *drawn, rows[-1]})]
        self._exact = functools.cache(self._exact_results)

    def probe_d_out(self) -> Tensor:
        d_out = self._inputs.d_out
        return torch.zeros_like(d_out).index_copy_(1, self._rows, d_out[:, self._rows])

    def error(self, name: str, actual: Tensor) -> float:
        exact = self._exact("fwd" if name == "out" else "bwd")[name]
        if name in ("d_k", "d_v"):
            return worst_block_error(actual, exact)
        # With rows as the batch, each is judged alone.
        return worst_block_error(actual[0, self._rows, :, None], exact[0, :, :, None])

    def _exact_results(self, stage: str) -> Results:
        visible = self._selected.visible(self._rows)[:, None]
        value_dim = self._selected.selection.shape.value_dim

        def reference(q: Tensor, k: Tensor, v: Tensor | None = None) -> Tensor:
            return masked_attention(q, k, k[..., :value_dim] if v is None else v, visible)

        arrays = self._inputs.trained | {"q": self._inputs.trained["q"][:, self._rows]}
        wide = {name: x.double() for name, x in arrays.items()}
        d_out = self._inputs.d_out[:, self._rows].double()
        return Inputs(wide, d_out).pass_of(reference, stage).results()
