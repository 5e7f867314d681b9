"""One call of latent attention: checks it, picks the form of each pass, and runs them."""

import os
from collections.abc import Mapping
from functools import lru_cache
from itertools import pairwise
from typing import Any, ClassVar, cast

from attnkit._frameworks import Array, Arrays, Backward, MutableFramework
from attnkit._frameworks.axes import BATCH, Axes
from attnkit._frameworks.rehearsal import REHEARSAL
from attnkit._operation import OFFSETS, OPERAND, Input
from attnkit._ops.attention import Attention
from attnkit._ops.mla.absorbed import Absorbed
from attnkit._ops.mla.cost import ABSORBED, FUSED, Choice, choose_backward, choose_forward
from attnkit._ops.mla.expanded import Expanded
from attnkit._ops.mla.operands import HeadGroup, Operands, Results
from attnkit._ops.mla.sizes import Sizes, measure
from attnkit._ops.mla.strips import AbsorbedStrips, Strip, offsets_of_strip
from attnkit._ops.softmax import SoftmaxOperation
from attnkit.masks import Mask
from attnkit.masks._mask import causal_by_default

_WEIGHTS = Input(autocast=True, axes=Axes(heads=1))
_FOR_ALL_HEADS = Input(autocast=True, axes=BATCH)
_OFFSETS: tuple[str, ...] = "cu_seqlens_q", "cu_seqlens_k"


@lru_cache(maxsize=256)
def _runs_of(total: int, count: int) -> list[slice]:
    """The first few are one longer than the others."""
    size, larger = divmod(total, count)
    bounds = (at * size + min(at, larger) for at in range(count + 1))
    return [slice(*ends) for ends in pairwise(bounds)]


class MlaAttention(SoftmaxOperation):
    """Holds the mask plans from the forward pass to the backward.

    The methods that take groups of heads write in place, so JAX has its own.
    """

    name = "mla_attention"
    INPUTS: ClassVar = {
        "q": OPERAND,
        "kv_latent": _FOR_ALL_HEADS,
        "w_up_k": _WEIGHTS,
        "w_up_v": _WEIGHTS,
        "q_rope": OPERAND,
        "k_rope": _FOR_ALL_HEADS,
        "cu_seqlens_q": OFFSETS,
        "cu_seqlens_k": OFFSETS,
    }
    SETTINGS: ClassVar = {
        "causal": bool,
        "scale": float | None,
        "deterministic": bool,
        "forced_form": str,
        "with_lse_terms": bool,
    }

    # These are set by `_measure`.
    sizes: Sizes
    _by_heads: dict[tuple[int, int], HeadGroup]
    _by_queries: list[Strip]

    def complete(self, inputs: Arrays) -> None:
        settings = self.settings
        if self.framework.wants_determinism():
            settings["deterministic"] = True
        if "causal" not in settings:
            settings["causal"] = causal_by_default(self.mask)
        settings["forced_form"] = os.environ.get("ATTNKIT_MLA_FORM", "")

    def empty_results(self, inputs: Arrays) -> Arrays:
        return self.empty_out_and_lse(inputs["q"], inputs["w_up_v"].shape)

    def empty_gradient(self, like: Array) -> Array:
        return self.framework.empty(like, like.shape)

    def forward(self, inputs: Arrays) -> Arrays:
        try:
            self._measure(inputs)
            choice = choose_forward(self.sizes, self.settings["forced_form"])
        except Exception:
            self._check_arguments(inputs)  # which names the argument that is at fault
            raise
        # The fused call checks its arguments itself.
        if choice.form != FUSED or self.mask is not None:
            self._check_arguments(inputs)
        if choice.form != FUSED:
            return self.forward_in_groups(choice, inputs)
        results = self.empty_results(inputs)
        arrays = self.without_terms(results)
        if self.mask is not None:
            arrays = arrays | self._group(slice(0, self.sizes.heads), inputs).layout
        self.invoke("mla_attention", inputs, arrays)
        return results

    def forward_and_keep(self, inputs: Arrays) -> Arrays:
        results = self.forward(inputs)
        if self.mask is not None:
            # Plans made now keep the backward from seeing later changes to the mask's arrays.
            choice = choose_backward(self.sizes, self.settings["forced_form"])
            (self._strips if choice.strips > 1 else self._groups)(choice, inputs)
        return results

    def backward(self, call: Backward) -> Arrays:
        inputs, results, upstream, wanted = call
        d_out, d_lse = upstream.get("out"), upstream.get("lse")
        if d_out is None:
            d_out = self.framework.zeros_like(results["out"])
        if not hasattr(self, "sizes"):
            self._check(inputs, **self.without_terms(results), d_out=d_out, d_lse=d_lse)
        forward, choice = self._choices()
        # Each form rounds the scores in its own way, so one's lse would not normalise another's.
        own_results = Results(**results) if choice.form == forward.form else None
        needs = Operands(*[name in wanted for name in Operands._fields])
        found = self.backward_in_groups(choice, inputs, own_results, Results(d_out, d_lse), needs)
        return found._asdict()

    def rehearse(self, outlines: Arrays) -> None:
        MlaAttention(REHEARSAL, self.settings, (), self.mask)._check_arguments(outlines)

    def explain(self, inputs: Arrays) -> str:
        self._check(inputs)
        forward, backward = self._choices()
        if forward.form == FUSED:
            kernel = super().explain(inputs)
        else:
            kernel = self.explain_group(forward, inputs)
        return f"{kernel}\nforward: {self._describe(forward)}\nbackward: {self._describe(backward)}"

    def invoke(self, function: str, inputs: Arrays, others: Mapping[str, Any]) -> Any:
        """The other settings are for the forms that Python composes."""
        causal, scale = self.settings["causal"], self.settings.get("scale")
        arguments = {"causal": causal, "scale": scale, **inputs, **others}
        return self.framework.call(function, arguments, self._mask_words)

    def forward_in_groups(self, choice: Choice, inputs: Arrays) -> Arrays:
        results = self.empty_results(inputs)
        self._form(choice, inputs).forward(Results(**results))
        return results

    def backward_in_groups(
        self,
        choice: Choice,
        inputs: Arrays,
        results: Results | None,
        upstream: Results,
        wanted: Operands,
    ) -> Operands:
        """Without `results`, it makes them again."""
        with self._mutable.without_gradients():
            return self._form(choice, inputs).backward(results, upstream, wanted)

    def explain_group(self, choice: Choice, inputs: Arrays) -> str:
        with self._mutable.without_gradients():
            return self._form(choice, inputs, with_plan=False).explain()

    def plain_attention(self, heads: slice, mask: Mask | None, inputs: Arrays) -> HeadGroup:
        """What a form runs on the queries, keys and values of these heads."""
        settings = {name: x for name, x in self.settings.items() if name in Attention.SETTINGS}
        if settings.get("scale") is None:
            settings["scale"] = self.sizes.qk_dim**-0.5
        offsets = {name: inputs[name] for name in _OFFSETS if name in inputs}
        return HeadGroup(heads, Attention(self.framework, settings, ("out", "lse"), mask), offsets)

    @property
    def _mutable(self) -> MutableFramework:
        return cast("MutableFramework", self.framework)

    def _check(self, inputs: Arrays, **rows: Array) -> None:
        self._check_arguments(inputs, **rows)
        self._measure(inputs)

    def _check_arguments(self, inputs: Arrays, **rows: Array) -> None:
        if self.mask is not None:
            self._mask_words = self.mask.words_on(self.framework, inputs["q"])
        self.invoke("check_mla", inputs, rows)

    def _measure(self, inputs: Arrays) -> None:
        self.sizes = measure(self.framework, inputs, self.settings["causal"], self.mask)
        self._by_heads, self._by_queries = {}, []

    def _choices(self) -> tuple[Choice, Choice]:
        forced = self.settings["forced_form"]
        return choose_forward(self.sizes, forced), choose_backward(self.sizes, forced)

    def _form(
        self, choice: Choice, inputs: Arrays, with_plan: bool = True
    ) -> Absorbed | AbsorbedStrips | Expanded:
        if choice.strips > 1:
            strips = self._strips(choice, inputs, with_plan)
            return AbsorbedStrips(self._mutable, Operands.among(inputs), strips)
        operands, groups = Operands.among(inputs), self._groups(choice, inputs, with_plan)
        if choice.form == ABSORBED:
            return Absorbed(self._mutable, operands, groups)
        return Expanded(self._mutable, operands, groups, self.sizes)

    def _groups(self, choice: Choice, inputs: Arrays, with_plan: bool = True) -> list[HeadGroup]:
        """All groups share one call and one mask plan, if the mask allows."""
        runs = _runs_of(self.sizes.heads, choice.groups)
        if self.mask is not None and self.mask.has_heads:
            return [self._group(heads, inputs, with_plan) for heads in runs]
        _, call, layout = self._group(slice(0, self.sizes.heads), inputs, with_plan)
        return [HeadGroup(heads, call, layout) for heads in runs]

    def _group(self, heads: slice, inputs: Arrays, with_plan: bool = True) -> HeadGroup:
        mask, first, end = self.mask, heads.start, heads.stop
        group = self._by_heads.get((first, end))
        if group is None:
            own_mask = None if mask is None else mask.for_heads(first, end)
            group = self._by_heads[first, end] = self.plain_attention(heads, own_mask, inputs)
            if with_plan and mask is not None and not mask.is_band and self.framework.is_mutable:
                q, k = inputs["q"][..., first:end, :1], inputs["kv_latent"][..., None, :1]
                group.plan_mask(self._mutable, q, k)
        return group

    def _strips(self, choice: Choice, inputs: Arrays, with_plan: bool = True) -> list[Strip]:
        if self._by_queries or self.mask is None:
            return self._by_queries
        q, latents, causal = inputs["q"], inputs["kv_latent"], self.settings["causal"]
        for queries in _runs_of(q.shape[-3], choice.strips):
            keys, offsets = slice(None), {}
            if "cu_seqlens_q" in inputs:
                offsets = offsets_of_strip(self._mutable, inputs, queries, causal)
            elif causal:
                keys = slice(max(latents.shape[-2] - q.shape[-3] + queries.stop, 0))
            mask = self.mask.for_rows(queries, keys)
            group = self.plain_attention(slice(0, self.sizes.heads), mask, offsets)
            if with_plan:
                group.plan_mask(self._mutable, q[..., queries, :, :1], latents[..., keys, None, :1])
            self._by_queries.append(Strip(queries, keys, group))
        return self._by_queries

    def _describe(self, choice: Choice) -> str:
        text = choice.form
        if choice.form == FUSED:
            text += ", absorbed in one call"
        elif choice.strips > 1:
            text += f", in {choice.strips} strips of queries"
        elif choice.groups > 1:
            most = -(-self.sizes.heads // choice.groups)
            text += f", in {choice.groups} groups of up to {most} heads"
        if self.settings["forced_form"]:
            text += ", forced by ATTNKIT_MLA_FORM"
        costs = (f"{form} {cost.seconds * 1e3:.3f} ms" for form, cost in choice.estimates.items())
        return f"{text}; cost model: {', '.join(costs)}"
