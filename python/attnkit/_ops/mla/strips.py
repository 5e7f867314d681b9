"""The absorbed form on a strip of queries at a time.

Under a selection, all heads of a token share each gathered key and each scattered gradient. Groups
of heads would repeat that traffic, so the queries are cut instead.
"""

from collections.abc import Sequence
from typing import NamedTuple

from attnkit._frameworks import Array, Arrays, MutableFramework, sum_dtype
from attnkit._ops.mla.absorbed import Absorbed
from attnkit._ops.mla.operands import HeadGroup, Operands, Results, zeros


class Strip(NamedTuple):
    """Positions count from the last key, so a causal strip ends its keys with its last query's."""

    queries: slice
    keys: slice
    group: HeadGroup

    def operands(self, whole: Operands) -> Operands:
        q, q_rope = (_part(x, self.queries, -3) for x in (whole.q, whole.q_rope))
        latent, k_rope = (_part(x, self.keys, -2) for x in (whole.kv_latent, whole.k_rope))
        return Operands(q, latent, whole.w_up_k, whole.w_up_v, q_rope, k_rope)

    def results(self, whole: Results) -> Results:
        lse = _part(whole.lse, self.queries, -3 if whole.has_lse_terms else -2)
        return Results(_part(whole.out, self.queries, -3), lse)


def _part(array: Array, tokens: slice, axis: int) -> Array:
    return None if array is None else array[(..., tokens, *(slice(None),) * (-axis - 1))]


def offsets_of_strip(
    framework: MutableFramework, inputs: Arrays, queries: slice, causal: bool
) -> Arrays:
    """For packed sequences. Those that the strip leaves out keep some keys, and get no queries."""
    of_q = inputs["cu_seqlens_q"]
    whole: Array = inputs.get("cu_seqlens_k", of_q)
    of_k = whole
    if causal:
        of_k = framework.empty_like(whole)
        of_k[:1] = whole[:1]
        of_k[1:] = (whole[1:] - (of_q[1:] - queries.stop).clip(0)).clip(whole[:-1])
    within = of_q.clip(queries.start, queries.stop) - queries.start
    return {"cu_seqlens_q": within, "cu_seqlens_k": of_k}


class AbsorbedStrips:
    def __init__(
        self, framework: MutableFramework, inputs: Operands, strips: Sequence[Strip]
    ) -> None:
        if inputs.k_rope is not None:
            # Joined once, for the strips to read in place.
            keys = framework.side_by_side([inputs.kv_latent, inputs.k_rope], may_share=True)
            rank = inputs.kv_latent.shape[-1]
            inputs = inputs._replace(kv_latent=keys[..., :rank], k_rope=keys[..., rank:])
        self._framework, self._inputs, self._strips = framework, inputs, strips

    def forward(self, results: Results) -> None:
        for strip in self._strips:
            out, lse = strip.results(results)
            # The product writes all tokens as one matrix, which a part of a batch is not.
            joined = self._framework.empty(out, out.shape)
            self._form(strip).forward(Results(joined, lse))
            out[...] = joined

    def backward(self, results: Results | None, upstream: Results, wanted: Operands) -> Operands:
        framework, like = self._framework, self._inputs.q
        gradients = self._inputs.empty_gradients(framework, wanted)
        shared = {
            name: zeros(framework, like, x.shape, sum_dtype(like))
            for name, x in gradients._asdict().items()
            if x is not None and name not in ("q", "q_rope")
        }
        for strip in self._strips:
            terms = self._form(strip).backward(None, strip.results(upstream), wanted)
            parts = strip.operands(gradients._replace(**shared))
            for name, part, term in zip(Operands._fields, parts, terms, strict=True):
                if name in shared:
                    part += term
                elif part is not None:
                    part[...] = term
        for name, total in shared.items():
            getattr(gradients, name)[...] = total
        return gradients

    def explain(self) -> str:
        return self._form(self._strips[-1]).explain()

    def _form(self, strip: Strip) -> Absorbed:
        return Absorbed(self._framework, strip.operands(self._inputs), [strip.group])
