"""One call of latent attention: checks it, picks the form of each pass, and runs them."""

import os
from collections.abc import Sequence
from itertools import pairwise

from attnkit._attention_call import AttentionCall
from attnkit._frameworks import Array, framework_of, sum_dtype
from attnkit._library import native
from attnkit._mla.absorbed import Absorbed
from attnkit._mla.cost import ABSORBED, EXPANDED, FUSED, Choice, choose_backward, choose_forward
from attnkit._mla.expanded import Expanded
from attnkit._mla.operands import HeadGroup, Operands, Results
from attnkit._mla.sizes import Device, Sizes
from attnkit.masks import Mask, dense

_FORMS: dict[str, type[Absorbed | Expanded]] = {ABSORBED: Absorbed, EXPANDED: Expanded}
_OPERANDS = len(Operands._fields)


class MlaCall:
    """Holds the options and mask plans from the forward pass to the backward.

    `inputs`, then `_settings`, follow the order of `MlaCall` in src/binding/export_mla.cpp.
    """

    def __init__(
        self,
        q: Array,
        kv_latent: Array,
        w_up_k: Array,
        w_up_v: Array,
        q_rope: Array | None = None,
        k_rope: Array | None = None,
        causal: bool = True,
        mask: Mask | Array | None = None,
        scale: float | None = None,
        cu_seqlens_q: Array | None = None,
        cu_seqlens_k: Array | None = None,
        deterministic: bool = False,
    ) -> None:
        framework = self.framework = framework_of("q", q)
        adopt, place = framework.adopt, framework.place
        q = adopt("q", q)
        self.inputs: tuple[Array, ...] = (
            q,
            adopt("kv_latent", kv_latent),
            adopt("w_up_k", w_up_k),
            adopt("w_up_v", w_up_v),
            None if q_rope is None else adopt("q_rope", q_rope),
            None if k_rope is None else adopt("k_rope", k_rope),
            None if cu_seqlens_q is None else place("cu_seqlens_q", cu_seqlens_q, q),
            None if cu_seqlens_k is None else place("cu_seqlens_k", cu_seqlens_k, q),
        )
        self._mask = mask if mask is None or isinstance(mask, Mask) else dense(mask)
        self._mask_words: Sequence[object] = ()
        if self._mask is not None:
            self._mask_words = self._mask.words_on(framework, q, framework.queue(q))
        framework.call(native("check_mla"), *self.inputs, bool(causal), scale, *self._mask_words)

        self._sizes = self._measure(bool(causal))
        self._settings = bool(causal), self._sizes.qk_dim**-0.5 if scale is None else scale
        self._deterministic = deterministic
        self._given_offsets = cu_seqlens_q, cu_seqlens_k
        self._forced = os.environ.get("ATTNKIT_MLA_FORM", "")
        self._forward = choose_forward(self._sizes, self._forced)
        self._calls: dict[tuple[int, int], AttentionCall] = {}

    def run(self, return_lse: bool) -> tuple[Array, ...]:
        """Gives out and lse; lse is None unless it is asked for or a gradient will need it."""
        inputs = self.inputs
        if not self.framework.tracks(*inputs):
            return self.forward(inputs, return_lse)
        if self._mask is not None:
            # Plans made now keep the backward from seeing later changes to the mask's arrays.
            self._groups(choose_backward(self._sizes, self._forced), inputs)
        # The framework keeps the inputs from here on, so checkpointing can release them.
        self.inputs = ()
        return self.framework.differentiate(self, inputs)

    def run_backward(
        self, out: Array, lse: Array, d_out: Array, d_lse: Array | None
    ) -> tuple[Array, ...]:
        adopt, inputs = self.framework.adopt, self.inputs
        results = adopt("out", out), adopt("lse", lse)
        upstream = adopt("d_out", d_out), None if d_lse is None else adopt("d_lse", d_lse)
        self.framework.call(
            native("check_mla_backward"), *inputs, *self._settings, *results, *upstream
        )
        gradients = self.backward(inputs, results, upstream, [x is not None for x in inputs])
        return tuple(gradient for gradient in gradients if gradient is not None)

    def explain(self) -> str:
        framework, inputs = self.framework, self.inputs
        if self._forward.form == FUSED:
            arguments = *inputs, *self._settings, *self._mask_words
            kernel = str(framework.call(native("explain_mla"), *arguments))
        else:
            with framework.without_gradients():
                form = _FORMS[self._forward.form](framework, Operands(*inputs[:_OPERANDS]))
                kernel = form.explain(self._groups(self._forward, inputs, plan=False)[0])
        backward = choose_backward(self._sizes, self._forced)
        passes = f"forward: {self._describe(self._forward)}\nbackward: {self._describe(backward)}"
        return f"{kernel}\n{passes}"

    def forward(self, inputs: Sequence[Array], with_lse: bool = True) -> tuple[Array, ...]:
        framework, sizes, q = self.framework, self._sizes, inputs[0]
        rows = tuple(q.shape)[:-1]
        out = framework.empty(q, (*rows, sizes.v_dim))
        lse = framework.empty(q, rows, sum_dtype(q)) if with_lse else None
        if self._forward.form == FUSED:
            plan = None if self._mask is None else self._attention(0, sizes.heads, inputs).plan
            arguments = *inputs, *self._settings, out, lse, plan, *self._mask_words
            framework.call(native("mla_attention"), *arguments)
        else:
            form = _FORMS[self._forward.form](framework, Operands(*inputs[:_OPERANDS]))
            form.forward(self._groups(self._forward, inputs), Results(out, lse))
        return out, lse

    def backward(
        self,
        inputs: Sequence[Array],
        results: Sequence[Array],
        upstream: Sequence[Array],
        wanted: Sequence[bool],
    ) -> tuple[Array, ...]:
        framework, operands = self.framework, Operands(*inputs[:_OPERANDS])
        d_out, d_lse = upstream
        if d_out is None:
            d_out = framework.zeros_like(results[0])
        choice = choose_backward(self._sizes, self._forced)
        # Each form rounds the scores in its own way, so one's lse would not normalise another's.
        own_results = Results(*results) if choice.form == self._forward.form else None
        groups, needs = self._groups(choice, inputs), Operands(*wanted[:_OPERANDS])
        with framework.without_gradients():
            form = _FORMS[choice.form](framework, operands)
            gradients = form.backward(groups, own_results, Results(d_out, d_lse), needs)
        return *gradients, None, None

    def _measure(self, causal: bool) -> Sizes:
        q, kv_latent, w_up_k, w_up_v, q_rope, _, offsets, _ = self.inputs
        rank, heads, dim = w_up_k.shape
        q_tokens, k_tokens = q.shape[-3], kv_latent.shape[-2]
        if offsets is None:
            sequences = q.shape[0]
            q_tokens, k_tokens = sequences * q_tokens, sequences * k_tokens
        else:
            sequences = offsets.shape[0] - 1
        capability = self.framework.compute_capability(q)
        device: Device = "cpu"
        if capability is not None:
            tuned = capability == (9, 0) and os.environ.get("ATTNKIT_BACKEND") != "sm80"
            device = "hopper" if tuned else "other gpu"
        return Sizes(
            sequences,
            q_tokens,
            k_tokens,
            heads,
            dim,
            w_up_v.shape[2],
            rank,
            0 if q_rope is None else q_rope.shape[-1],
            q.itemsize,
            self.framework.product_itemsize(q),
            device,
            causal,
            regular=offsets is None and (self._mask is None or self._mask.is_band),
        )

    def _groups(
        self, choice: Choice, inputs: Sequence[Array], plan: bool = True
    ) -> list[HeadGroup]:
        """The first few have one more head than the others."""
        size, larger = divmod(self._sizes.heads, choice.groups)
        bounds = pairwise(at * size + min(at, larger) for at in range(choice.groups + 1))
        return [
            HeadGroup(slice(*ends), self._attention(*ends, inputs, plan), inputs[_OPERANDS:])
            for ends in bounds
        ]

    def _attention(
        self, first: int, end: int, inputs: Sequence[Array], plan: bool = True
    ) -> AttentionCall:
        """The options and mask plan of these heads. All heads share them if the mask allows."""
        mask = self._mask
        if mask is None or not mask.has_heads:
            first, end = 0, self._sizes.heads
        call = self._calls.get((first, end))
        if call is not None:
            return call
        q = k = inputs[0]
        offsets: Sequence[Array] = None, None
        if mask is not None and not mask.is_band:
            # A plan does not depend on the head dimension.
            q, k = q[..., first:end, :1], inputs[1][..., None, :1]
            mask, offsets = mask.for_heads(first, end), self._given_offsets
        causal, scale = self._settings
        call = self._calls[first, end] = AttentionCall(
            q, k, k, causal, mask, scale, cu_seqlens_q=offsets[0], cu_seqlens_k=offsets[1],
            deterministic=self._deterministic, will_run=plan,
        )  # fmt: skip
        call.inputs = ()
        return call

    def _describe(self, choice: Choice) -> str:
        text = choice.form
        if choice.form == FUSED:
            text += ", absorbed in one call"
        elif choice.groups > 1:
            most = -(-self._sizes.heads // choice.groups)
            text += f", in {choice.groups} groups of up to {most} heads"
        if self._forced:
            text += ", forced by ATTNKIT_MLA_FORM"
        costs = (f"{form} {cost.seconds * 1e3:.3f} ms" for form, cost in choice.estimates.items())
        return f"{text}; cost model: {', '.join(costs)}"
