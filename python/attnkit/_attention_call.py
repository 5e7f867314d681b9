"""One attention call in the form that the native library reads, which is also what checks it."""

import operator
import os
from collections.abc import Sequence
from typing import Any

from attnkit._frameworks import Array, framework_of, sum_dtype
from attnkit._library import native
from attnkit.masks import Mask, dense

# Where each array is in `AttentionCall.inputs`.
_BIAS, _SINKS, _ALIBI_SLOPES = 3, 4, 5


def _as_int64(seed: int) -> int:
    try:
        return (operator.index(seed) + 2**63) % 2**64 - 2**63
    except TypeError:
        raise TypeError(f"seed: expected an integer, got {type(seed).__name__}") from None


class AttentionCall:
    """Holds the options from the forward pass to the backward.

    `inputs`, then `settings`, `plan` and `mask_words` follow the order of `read_options` in
    src/binding/export_attention.cpp.
    """

    __slots__ = ("framework", "inputs", "lse_dtype", "mask_words", "plan", "settings")

    def __init__(
        self,
        q: Array,
        k: Array,
        v: Array,
        causal: bool = False,
        mask: Mask | Array | None = None,
        scale: float | None = None,
        softcap: float | None = None,
        alibi_slopes: Array | None = None,
        bias: Array | None = None,
        sinks: Array | None = None,
        dropout_p: float = 0.0,
        seed: int | None = None,
        cu_seqlens_q: Array | None = None,
        cu_seqlens_k: Array | None = None,
        deterministic: bool = False,
        *,
        fp64_arithmetic: bool = False,
        will_run: bool = True,
    ) -> None:
        framework = self.framework = framework_of("q", q)
        adopt, place = framework.adopt, framework.place
        q = adopt("q", q)
        draws_seed = will_run and seed is None and dropout_p != 0
        self.inputs: tuple[Array, ...] = (
            q,
            adopt("k", k),
            adopt("v", v),
            None if bias is None else place("bias", bias, q),
            None if sinks is None else place("sinks", sinks, q),
            None if alibi_slopes is None else place("alibi_slopes", alibi_slopes, q),
            None if cu_seqlens_q is None else place("cu_seqlens_q", cu_seqlens_q, q),
            None if cu_seqlens_k is None else place("cu_seqlens_k", cu_seqlens_k, q),
            framework.draw_seed(q) if draws_seed else None,
        )
        self.settings = (
            bool(causal),
            scale,
            softcap,
            dropout_p,
            0 if seed is None else _as_int64(seed),
            bool(deterministic) or framework.wants_determinism(),
            fp64_arithmetic,
        )
        self.lse_dtype = "float64" if fp64_arithmetic else sum_dtype(q)
        self.plan: Array | None = None
        self.mask_words: Sequence[object] = ()
        if mask is not None:
            mask = mask if isinstance(mask, Mask) else dense(mask)
            self._apply_mask(mask, (cu_seqlens_q, cu_seqlens_k), will_run)

    def run(self, return_lse: bool) -> tuple[Array, ...]:
        """Gives out and lse; lse is None unless it is asked for or a gradient will need it."""
        inputs = self.inputs
        if not self.framework.tracks(*inputs):
            return self.forward(inputs, return_lse)
        if inputs[_ALIBI_SLOPES] is not None and self.framework.tracks(inputs[_ALIBI_SLOPES]):
            raise NotImplementedError("alibi_slopes gets no gradient: detach it, or use a bias")
        # The framework keeps the inputs from here on, so checkpointing can release them.
        self.inputs = ()
        return self.framework.differentiate(self, inputs)

    def explain(self) -> str:
        return str(self.invoke("explain", self.inputs))

    def forward(self, inputs: Sequence[Array], with_lse: bool = True) -> tuple[Array, ...]:
        q, v = inputs[0], inputs[2]
        rows = tuple(q.shape)[:-1]
        out = self.framework.empty(q, rows + tuple(v.shape)[-1:])
        lse = self.framework.empty(q, rows, self.lse_dtype) if with_lse else None
        self.invoke("attention", inputs, out, lse)
        return out, lse

    def backward(
        self,
        inputs: Sequence[Array],
        results: Sequence[Array],
        upstream: Sequence[Array],
        wanted: Sequence[bool],
    ) -> tuple[Array, ...]:
        empty_like = self.framework.empty_like
        d_out, d_lse = upstream
        if d_out is None:
            d_out = self.framework.zeros_like(results[0])
        gradients = (
            empty_like(inputs[0]),
            empty_like(inputs[1]),
            empty_like(inputs[2]),
            empty_like(inputs[_BIAS]) if wanted[_BIAS] else None,
            empty_like(inputs[_SINKS]) if wanted[_SINKS] else None,
        )
        self.invoke("attention_backward", inputs, *results, d_out, d_lse, *gradients)
        return gradients + (None,) * (len(inputs) - len(gradients))

    def invoke(self, name: str, inputs: Sequence[Array], *arrays: Array) -> Any:
        """Calls a native function under these options. `arrays` follow q, k and v."""
        return self.framework.call(
            native(name),
            *inputs[:3],
            *arrays,
            *inputs[3:],
            *self.settings,
            self.plan,
            *self.mask_words,
        )

    def _apply_mask(self, mask: Mask, cu_seqlens: Sequence[Array], will_run: bool) -> None:
        if mask.is_band:
            self.mask_words = mask.words
            return
        q, k, v, bias, _, alibi_slopes = self.inputs[:6]
        queue = self.framework.queue(q)
        self.mask_words = mask.words_on(self.framework, q, queue)
        if not will_run:
            return
        causal, _, softcap, dropout_p, _, deterministic, _ = self.settings
        purpose = (
            (queue, q.dtype, q.shape, k.shape, v.shape, causal, deterministic),
            (None if bias is None else bias.shape, softcap is None, alibi_slopes is None),
            (dropout_p == 0, os.getenv("ATTNKIT_CPU_ISA"), os.getenv("ATTNKIT_BACKEND")),
        )
        if queue is None:
            self.plan = self._make_plan()
        else:
            self.plan = mask.plans.get(purpose, cu_seqlens, self._make_plan)

    def _make_plan(self) -> Array | None:
        size = self.invoke("mask_plan_bytes", self.inputs)
        if size == 0:
            return None
        plan = self.framework.empty_bytes(self.inputs[0], size)
        self.invoke("plan_mask", self.inputs, plan)
        return plan
