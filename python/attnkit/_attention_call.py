"""One attention call in the form that the native library reads, which is also what checks it."""

from collections.abc import Sequence
from typing import Any, ClassVar

from attnkit._frameworks import Array, Framework, MutableFramework, framework_of
from attnkit._operation import SoftmaxOperation
from attnkit.masks import Mask
from attnkit.masks._mask import as_mask

# Where each array is among the inputs.
_BIAS, _SINKS, _ALIBI_SLOPES = 3, 4, 5
# The inputs after q, k and v when there are none.
NO_MODIFIERS = (None,) * 6


class AttentionCall(SoftmaxOperation):
    """Holds the options from the forward pass to the backward.

    The inputs after q, k and v, then `settings`, `plan` and the mask's words, follow the order of
    `read_options` in src/binding/export_attention.cpp.
    """

    __slots__ = ("_mask_words", "heads_first", "plan")

    name = "attention"
    setting_types: ClassVar = {
        "causal": bool,
        "scale": float | None,
        "softcap": float | None,
        "dropout_p": float,
        "seed": int,
        "deterministic": bool,
        "fp64_arithmetic": bool,
        "with_lse_terms": bool,
    }
    per_batch = 0, 1, 2
    shared = (_SINKS,)

    def __init__(
        self,
        framework: Framework,
        settings: Sequence[Any],
        mask: Mask | None = None,
        heads_first: bool = False,
    ) -> None:
        self.framework, self.settings, self.mask = framework, settings, mask
        self._mask_words: Sequence[object] = ()
        # Without one, each native call plans for itself.
        self.plan: Array | None = None
        # Whether q, k, v, out and their gradients are [batch, heads, seq, dim].
        self.heads_first = heads_first

    def empty_results(self, inputs: Sequence[Array], with_lse: bool = True) -> tuple[Array, ...]:
        fp64_arithmetic, with_terms = self.settings[-2:]
        lse_dtype = "float64" if fp64_arithmetic else None
        return self.framework.empty_out_and_lse(
            inputs[0], inputs[2].shape, with_lse, lse_dtype, self.heads_first, with_terms
        )

    def forward(self, inputs: Sequence[Array], with_lse: bool = True) -> tuple[Array, ...]:
        results = self.empty_results(inputs, with_lse)
        self.invoke("attention", inputs, *results)
        return results

    def forward_and_keep(self, inputs: Sequence[Array]) -> tuple[Array, ...]:
        """The plan follows the results, so that the backward sees the mask as the forward did."""
        results = self.empty_results(inputs)
        return *results, self.invoke("attention_and_plan", inputs, *results)

    def refuse_gradients(self, wanted: Sequence[bool]) -> None:
        if wanted[_ALIBI_SLOPES]:
            raise NotImplementedError("alibi_slopes gets no gradient: detach it, or use a bias")

    def backward(
        self,
        inputs: Sequence[Array],
        results: Sequence[Array],
        upstream: Sequence[Array],
        wanted: Sequence[bool],
    ) -> tuple[Array, ...]:
        out, lse, *kept = results
        empty_like = self.framework.empty_like
        d_out, d_lse = upstream
        if d_out is None:
            d_out = self.framework.zeros_like(out)
        gradients = (
            empty_like(inputs[0]),
            empty_like(inputs[1]),
            empty_like(inputs[2]),
            empty_like(inputs[_BIAS]) if wanted[_BIAS] else None,
            empty_like(inputs[_SINKS]) if wanted[_SINKS] else None,
        )
        self.invoke(
            "attention_backward",
            inputs,
            out,
            lse,
            d_out,
            d_lse,
            *gradients,
            plan=kept[0] if kept else None,
        )
        return gradients + (None,) * (len(inputs) - len(gradients))

    def explain(self, inputs: Sequence[Array]) -> str:
        return str(self.invoke("explain", inputs))

    def invoke(self, name: str, inputs: Sequence[Array], *arrays: Array, plan: Array = None) -> Any:
        """Calls a native function under these options. `arrays` follow q, k and v."""
        if self.mask is not None and not self._mask_words:
            self._mask_words = self.mask.words_on(self.framework, inputs[0])
        return self.framework.call(
            name,
            self.heads_first,
            *inputs[:3],
            *arrays,
            *inputs[3:],
            *self.settings,
            self.plan if plan is None else plan,
            *self._mask_words,
        )

    def plan_ahead(self, inputs: Sequence[Array]) -> None:
        """Makes all later calls see the mask as it is now."""
        framework = self.framework
        if isinstance(framework, MutableFramework) and (
            size := self.invoke("mask_plan_bytes", inputs)
        ):
            plan = framework.empty_bytes(inputs[0], size)
            self.invoke("plan_mask", inputs, plan)
            self.plan = plan


def plain_settings(
    causal: bool, scale: float | None, deterministic: bool, with_lse_terms: bool
) -> tuple[Any, ...]:
    return causal, scale, None, 0.0, 0, deterministic, False, with_lse_terms


def describe_attention(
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
    seed: Any = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    deterministic: bool = False,
    *,
    fp64_arithmetic: bool = False,
    out: Array = None,
) -> tuple[AttentionCall, tuple[Array, ...]]:
    """The call and its inputs. An earlier `out` tells which dtype mixed precision gave them."""
    framework = framework_of("q", q)
    adopt, place = framework.adopt, framework.place
    q, k, v = framework.autocast((adopt("q", q), adopt("k", k), adopt("v", v)), out)
    seed, seed_offset = (0, None) if seed is None and dropout_p == 0 else framework.seed(seed, q)
    inputs = (
        q,
        k,
        v,
        None if bias is None else place("bias", bias, q),
        None if sinks is None else place("sinks", sinks, q),
        None if alibi_slopes is None else place("alibi_slopes", alibi_slopes, q),
        None if cu_seqlens_q is None else place("cu_seqlens_q", cu_seqlens_q, q),
        None if cu_seqlens_k is None else place("cu_seqlens_k", cu_seqlens_k, q),
        seed_offset,
    )
    deterministic = bool(deterministic) or framework.wants_determinism()
    settings = bool(causal), scale, softcap, dropout_p, seed, deterministic, fp64_arithmetic, False
    return AttentionCall(framework, settings, as_mask(mask)), inputs
