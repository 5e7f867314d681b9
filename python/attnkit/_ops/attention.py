"""Softmax attention and its gradients."""

from collections.abc import Collection, Sequence
from typing import Any, ClassVar

from attnkit._frameworks import Array, Arrays, Framework, sum_dtype
from attnkit._frameworks.axes import SCORES, SHARED
from attnkit._operation import OFFSETS, OPERAND, PER_HEAD, Input, Result, is_integer
from attnkit._ops.entry_point import entry_point
from attnkit._ops.softmax import ALIBI_SLOPES, SoftmaxOperation
from attnkit.masks import Mask


class Attention(SoftmaxOperation):
    """Where there is a fast path, it also takes the setting `heads_first`.

    That says that q, k, v, out and their gradients are `[batch, heads, seq, dim]`.
    """

    name = "attention"
    INPUTS: ClassVar = {
        "q": OPERAND,
        "k": OPERAND,
        "v": OPERAND._replace(optional=True),
        "bias": Input(from_host=True, axes=SCORES),
        "sinks": PER_HEAD,
        "alibi_slopes": ALIBI_SLOPES,
        "cu_seqlens_q": OFFSETS,
        "cu_seqlens_k": OFFSETS,
        "seed_offset": Input(axes=SHARED),
    }
    SETTINGS: ClassVar = {
        "causal": bool,
        "scale": float | None,
        "softcap": float | None,
        "dropout_p": float,
        "seed": int,
        "deterministic": bool,
        "fp64_arithmetic": bool,
        "with_lse_terms": bool,
        "v_dim": int | None,
        # Whether out lies in memory as q does.
        "follows_q": bool,
    }
    RESULTS: ClassVar = {
        "out": Result(),
        "lse": Result("return_lse"),
        "max_logit": Result("return_max_logit", differentiable=False, added_later=True),
    }

    # Whether an array that is both k and v gets one gradient, which the kernels sum.
    _joins_gradients = True

    def prepare(self, inputs: Arrays, out: Array = None) -> None:
        self._find_values(inputs)  # before mixed precision copies them apart
        super().prepare(inputs, out)

    def complete(self, inputs: Arrays) -> None:
        self._find_values(inputs)
        framework, settings = self.framework, self.settings
        if framework.wants_determinism():
            settings["deterministic"] = True
        if "seed" in settings or settings.get("dropout_p", 0) != 0:
            settings["seed"], offset = framework.seed(settings.get("seed"), inputs["q"])
            if offset is not None:
                inputs["seed_offset"] = offset

    def empty_results(self, inputs: Arrays) -> Arrays:
        q, dtype = inputs["q"], "float64" if self.settings.get("fp64_arithmetic") else None
        results = self.empty_out_and_lse(q, self._values_shape(inputs), dtype)
        if "max_logit" in self.requested:
            rows = tuple(q.shape)[:-1]
            results["max_logit"] = self.framework.empty(q, rows, dtype or sum_dtype(q))
        return results

    def forward_and_keep(self, inputs: Arrays) -> Arrays:
        """The plan joins the results, so that the backward sees the mask as the forward did."""
        results = self.empty_results(inputs)
        results["plan"] = self.invoke("attention", inputs, {**results, "keep_plan": True})
        return results

    def gradients(
        self, inputs: Arrays, results: Arrays, upstream: Arrays, wanted: Sequence[str]
    ) -> tuple[Array, ...]:
        self._joins_gradients = False
        return super().gradients(inputs, results, upstream, wanted)

    def refuse_gradients(self, wanted: Collection[str]) -> None:
        if "alibi_slopes" in wanted:
            raise NotImplementedError("alibi_slopes gets no gradient: detach it, or use a bias")

    def _find_values(self, inputs: Arrays) -> None:
        k, v_dim = inputs["k"], self.settings.get("v_dim")
        if v_dim is not None:
            if isinstance(v_dim, bool) or not is_integer(v_dim):
                raise TypeError(f"v_dim: expected an integer, got {type(v_dim).__name__}")
        elif "v" not in inputs:
            raise TypeError("v: expected an array, or v_dim to take the values from k, got None")
        elif inputs["v"] is k and self._joins_gradients and getattr(k, "ndim", 0) > 0:
            self.settings["v_dim"] = inputs.pop("v").shape[-1]

    def _values_shape(self, inputs: Arrays) -> tuple[int, ...]:
        if "v" in inputs:
            return tuple(inputs["v"].shape)
        # The native call refuses a width out of range, which must not fail the allocation first.
        k, v_dim = inputs["k"], self.settings["v_dim"]
        return (v_dim if k.ndim and 0 < v_dim <= k.shape[-1] else 0,)


@entry_point(Attention, fast_path=Framework.fast_attention)
def attention(
    q: Array,
    k: Array,
    v: Array | None,
    *,
    causal: bool = False,
    mask: Mask | Array | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    alibi_slopes: Array | None = None,
    bias: Array | None = None,
    sinks: Array | None = None,
    dropout_p: float = 0.0,
    seed: int | Array | None = None,
    cu_seqlens_q: Array | None = None,
    cu_seqlens_k: Array | None = None,
    deterministic: bool = False,
    return_lse: bool = False,
    return_max_logit: bool = False,
    v_dim: int | None = None,
) -> Array:
    """Exact attention in memory linear in the lengths.

    Query `i` has position `p = i + Sk - Sq`. Its score for key `j` is `scale * q.k`, then capped,
    then shifted by ALiBi and by the bias. A row that sees no key gives 0, with lse -inf.

    Args:
        q: `[batch, Sq, heads, dim]` with any strides; `[tokens, heads, dim]` when packed.
        k: `[batch, Sk, kv_heads, dim]`, where `kv_heads` divides `heads`.
        v: `[batch, Sk, kv_heads, v_dim]`, or None with `v_dim`.
        causal: Hides keys `j > p`.
        mask: One of `attnkit.masks`, or booleans that broadcast to `[batch, heads, Sq, Sk]`.
        scale: Any finite number; `dim ** -0.5` by default.
        softcap: Replaces a score `s` with `softcap * tanh(s / softcap)`.
        alibi_slopes: `[heads]` or `[batch, heads]`; subtracts `slope * |p - j|`.
        bias: Broadcasts to `[batch, heads, Sq, Sk]`, may hold -inf, and gets a gradient.
        sinks: `[heads]`; one more logit in each row's denominator. It gets a gradient.
        dropout_p: The chance, in [0, 1), that a probability is dropped.
        seed: Fixes the dropout. By default it comes from the framework's generator; JAX has none,
            and takes a key too.
        cu_seqlens_q: `[sequences + 1]` offsets of sequences packed along the token axis.
        cu_seqlens_k: The same for keys and values; `cu_seqlens_q` by default.
        deterministic: Gives gradients the same bits on every run.
        return_lse: Also returns each row's log-sum-exp, which is differentiable.
        return_max_logit: Also returns each row's largest visible score, which has no gradient.
        v_dim: Takes the values from the first `v_dim` columns of `k`, as in absorbed latent
            attention. The backward then makes one gradient for both, which is faster.

    Returns:
        `out`, shaped `[batch, Sq, heads, v_dim]`; or a tuple of it and the other results asked for.
    """


def attention_backward(
    d_out: Array,
    q: Array,
    k: Array,
    v: Array | None,
    out: Array,
    lse: Array,
    *,
    d_lse: Array | None = None,
    return_modifier_grads: bool = False,
    **options: Any,
) -> tuple[Array, ...]:
    """The gradients of `attention`, for callers without autograd and for ring attention.

    `options` are those of the forward call; dropout needs the same explicit `seed`. When `out` and
    `lse` cover more keys than `k` holds, the results are these keys' share of the gradients.

    Returns:
        `(dq, dk, dv)`, or with `return_modifier_grads` `(dq, dk, dv, d_bias, d_sinks)`, where the
        gradient of an absent argument is None. With `v_dim`, `dk` includes the values' gradient.
    """
    if options.get("dropout_p") and options.get("seed") is None:
        raise ValueError("seed: expected the forward call's seed, to repeat its dropout, got None")
    wanted = ("q", "k", "v", "bias", "sinks") if return_modifier_grads else ("q", "k", "v")
    operation, inputs = Attention.describe(q, k, v, **options)
    return operation.gradients(
        inputs, {"out": out, "lse": lse}, {"out": d_out, "lse": d_lse}, wanted
    )
