"""One call of latent attention: checks it, picks the form of each pass, and runs them."""

from collections.abc import Sequence
from functools import lru_cache
from itertools import pairwise
from typing import Any, ClassVar, cast

from attnkit._attention_call import AttentionCall, plain_settings
from attnkit._frameworks import Array, Framework, MutableFramework
from attnkit._mla.absorbed import Absorbed
from attnkit._mla.cost import ABSORBED, FUSED, Choice, choose_backward, choose_forward
from attnkit._mla.expanded import Expanded
from attnkit._mla.operands import HeadGroup, Operands, Results
from attnkit._mla.sizes import Sizes, measure
from attnkit._operation import SoftmaxOperation
from attnkit.masks import Mask

OPERANDS = len(Operands._fields)


@lru_cache(maxsize=256)
def _runs_of_heads(heads: int, count: int) -> list[slice]:
    """The first few have one more head than the others."""
    size, larger = divmod(heads, count)
    bounds = (at * size + min(at, larger) for at in range(count + 1))
    return [slice(*ends) for ends in pairwise(bounds)]


class MlaCall(SoftmaxOperation):
    """Holds the options and mask plans from the forward pass to the backward.

    The inputs, then two settings, follow the order of `MlaCall` in src/binding/export_mla.cpp.
    The methods that take groups of heads write in place, so JAX has its own.
    """

    name = "mla_attention"
    setting_types: ClassVar = {
        "causal": bool,
        "scale": float | None,
        "deterministic": bool,
        "forced_form": str,
        "with_lse_terms": bool,
    }
    per_batch = 0, 1, 4, 5
    shared = 2, 3

    sizes: Sizes

    def __init__(
        self,
        framework: Framework,
        settings: Sequence[Any],
        mask: Mask | None = None,
    ) -> None:
        super().__init__(framework, settings, mask)
        self._causal, self._scale, self._deterministic, self._forced, _ = settings
        self._is_checked = False
        self._mask_words: Sequence[object] = ()
        self._calls: dict[tuple[int, int], AttentionCall] = {}

    def empty_results(self, inputs: Sequence[Array], with_lse: bool = True) -> tuple[Array, ...]:
        q, w_up_v = inputs[0], inputs[3]
        return self.framework.empty_out_and_lse(
            q, w_up_v.shape, with_lse, None, False, self.settings[-1]
        )

    def empty_gradient(self, like: Array) -> Array:
        return self.framework.empty(like, like.shape)

    def forward(self, inputs: Sequence[Array], with_lse: bool = True) -> tuple[Array, ...]:
        self._check(inputs)
        choice = choose_forward(self.sizes, self._forced)
        if choice.form != FUSED:
            return self.forward_in_groups(choice, inputs, with_lse)
        results = self.empty_results(inputs, with_lse)
        plan = None if self.mask is None else self._attention(0, self.sizes.heads, inputs).plan
        self._invoke("mla_attention", inputs, *self.public(results), plan, *self._mask_words)
        return results

    def forward_and_keep(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        results = self.forward(inputs)
        if self.mask is not None:
            # Plans made now keep the backward from seeing later changes to the mask's arrays.
            self._groups(choose_backward(self.sizes, self._forced), inputs)
        return results

    def backward(
        self,
        inputs: Sequence[Array],
        results: Sequence[Array],
        upstream: Sequence[Array],
        wanted: Sequence[bool],
    ) -> tuple[Array, ...]:
        d_out, d_lse = upstream
        if d_out is None:
            d_out = self.framework.zeros_like(results[0])
        if not self._is_checked:
            self._check(inputs)
            self._invoke("check_mla_backward", inputs, *self.public(results), d_out, d_lse)
        choice = choose_backward(self.sizes, self._forced)
        # Each form rounds the scores in its own way, so one's lse would not normalise another's.
        same_form = choice.form == choose_forward(self.sizes, self._forced).form
        own_results, needs = Results(*results) if same_form else None, Operands(*wanted[:OPERANDS])
        found = self.backward_in_groups(choice, inputs, own_results, Results(d_out, d_lse), needs)
        return *found, None, None

    def explain(self, inputs: Sequence[Array]) -> str:
        self._check(inputs)
        forward = choose_forward(self.sizes, self._forced)
        backward = choose_backward(self.sizes, self._forced)
        if forward.form == FUSED:
            kernel = self._invoke("explain_mla", inputs, *self._mask_words)
        else:
            kernel = self.explain_group(forward, inputs)
        return f"{kernel}\nforward: {self._describe(forward)}\nbackward: {self._describe(backward)}"

    def forward_in_groups(self, choice: Choice, inputs: Sequence[Array], with_lse: bool) -> Results:
        results = Results(*self.empty_results(inputs, with_lse))
        self._form(choice, inputs).forward(results)
        return results

    def backward_in_groups(
        self,
        choice: Choice,
        inputs: Sequence[Array],
        results: Results | None,
        upstream: Results,
        wanted: Operands,
    ) -> Operands:
        """Without `results`, it makes them again."""
        with self._mutable.without_gradients():
            return self._form(choice, inputs).backward(results, upstream, wanted)

    def explain_group(self, choice: Choice, inputs: Sequence[Array]) -> str:
        with self._mutable.without_gradients():
            return self._form(choice, inputs, with_plan=False).explain()

    def plain_attention(self, mask: Mask | None) -> AttentionCall:
        """What a form runs on its queries, keys and values."""
        scale = self.sizes.qk_dim**-0.5 if self._scale is None else self._scale
        settings = plain_settings(self._causal, scale, self._deterministic, self.settings[-1])
        return AttentionCall(self.framework, settings, mask)

    @property
    def _mutable(self) -> MutableFramework:
        return cast("MutableFramework", self.framework)

    def _invoke(self, name: str, inputs: Sequence[Array], *rest: object) -> Any:
        return self.framework.call(name, *inputs, self._causal, self._scale, *rest)

    def _check(self, inputs: Sequence[Array]) -> None:
        framework, mask, q = self.framework, self.mask, inputs[0]
        if mask is not None:
            self._mask_words = mask.words_on(framework, q)
        self._invoke("check_mla", inputs, *self._mask_words)
        self.sizes = measure(framework, inputs, self._causal, mask is None or mask.is_band)
        self._is_checked = True

    def _form(
        self, choice: Choice, inputs: Sequence[Array], with_plan: bool = True
    ) -> Absorbed | Expanded:
        operands, groups = Operands(*inputs[:OPERANDS]), self._groups(choice, inputs, with_plan)
        if choice.form == ABSORBED:
            return Absorbed(self._mutable, operands, groups)
        return Expanded(self._mutable, operands, groups, self.sizes.overwrites_keys)

    def _groups(
        self, choice: Choice, inputs: Sequence[Array], with_plan: bool = True
    ) -> list[HeadGroup]:
        offsets = inputs[OPERANDS:]
        return [
            HeadGroup(run, self._attention(run.start, run.stop, inputs, with_plan), offsets)
            for run in _runs_of_heads(self.sizes.heads, choice.groups)
        ]

    def _attention(
        self, first: int, end: int, inputs: Sequence[Array], with_plan: bool = True
    ) -> AttentionCall:
        """The options and mask plan of these heads. All heads share them if the mask allows."""
        mask = self.mask
        if mask is None or not mask.has_heads:
            first, end = 0, self.sizes.heads
        call = self._calls.get((first, end))
        if call is None:
            call = self.plain_attention(None if mask is None else mask.for_heads(first, end))
            if with_plan and mask is not None and not mask.is_band:
                # A plan does not depend on the head dimension.
                q, k = inputs[0][..., first:end, :1], inputs[1][..., None, :1]
                group = HeadGroup(slice(first, end), call, inputs[OPERANDS:])
                call.plan_ahead(group.inputs((q, k, k)))
            self._calls[first, end] = call
        return call

    def _describe(self, choice: Choice) -> str:
        text = choice.form
        if choice.form == FUSED:
            text += ", absorbed in one call"
        elif choice.groups > 1:
            most = -(-self.sizes.heads // choice.groups)
            text += f", in {choice.groups} groups of up to {most} heads"
        if self._forced:
            text += ", forced by ATTNKIT_MLA_FORM"
        costs = (f"{form} {cost.seconds * 1e3:.3f} ms" for form, cost in choice.estimates.items())
        return f"{text}; cost model: {', '.join(costs)}"
