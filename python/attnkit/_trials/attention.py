"""Trials of the operations on whole sequences that end in a softmax or serve one."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

import attnkit
from attnkit import masks
from attnkit._frameworks import Array
from attnkit._trials import softmax
from attnkit._trials.trial import BATCH, DIM, HEADS, RANK, ROPE_DIM, SHAPE, TOKENS, HostArray, Trial

_CAUSAL = np.tri(TOKENS, dtype=bool)
# So few of so many keys are gathered, on any GPU.
_SELECTED, _KEYS = 64, 4000


def _attention_trial(
    title: str,
    draw: Callable[[np.random.Generator], Sequence[HostArray]],
    options: Callable[..., dict[str, Any]],
    visible: Callable[..., HostArray],
) -> Trial:
    """`draw` gives q, k, v and d_out, then the arrays that `options` and `visible` take."""

    def run(q: Array, k: Array, v: Array, d_out: Array, *rest: Array) -> Sequence[Array]:
        out, lse = attnkit.attention(q, k, v, return_lse=True, **options(*rest))
        return out, *attnkit.attention_backward(d_out, q, k, v, out, lse, **options(*rest))

    return Trial(
        title,
        draw,
        run,
        lambda *arrays: softmax.output_and_gradients(*arrays[:4], visible=visible(*arrays[4:])),
        lambda q, k, v, _, *rest: attnkit.explain(q, k, v, **options(*rest)),
    )


def _draw_documents(random: np.random.Generator) -> Sequence[HostArray]:
    ids = np.sort(random.integers(3, size=(BATCH, TOKENS), dtype=np.int32))
    return *random.standard_normal((4, *SHAPE)), ids


def _draw_selection(random: np.random.Generator) -> Sequence[HostArray]:
    q, d_out = random.standard_normal((2, 1, 100, 8, DIM))
    k, v = random.standard_normal((2, 1, _KEYS, 1, DIM))
    indices = random.random((1, 1, 100, _KEYS)).argsort()[..., :_SELECTED].astype(np.int32)
    return q, k, v, d_out, indices


def _visible_selection(indices: HostArray) -> HostArray:
    visible = np.zeros((*indices.shape[:-1], _KEYS), bool)
    np.put_along_axis(visible, indices, True, -1)
    return visible


def _draw_indexer(random: np.random.Generator) -> Sequence[HostArray]:
    """Small whole numbers make every score exact, so that rounding cannot reorder the keys."""
    shapes = (BATCH, TOKENS, 8, DIM), (BATCH, TOKENS, DIM), (BATCH, TOKENS, 8)
    return [random.integers(-2, 3, shape).astype(np.float64) for shape in shapes]


def _exact_top_keys(q: HostArray, k: HostArray, weights: HostArray) -> Sequence[HostArray]:
    scores = (weights[..., None] * np.maximum(q @ k.mT[:, None], 0)).sum(2)
    return [np.sort(np.argsort(-scores, stable=True)[:, None, :, :_SELECTED])]


def _draw_parts(random: np.random.Generator) -> Sequence[HostArray]:
    return random.standard_normal((3, *SHAPE)), random.standard_normal((3, *SHAPE[:-1]), np.float32)


def _exact_merge(outs: HostArray, lses: HostArray) -> Sequence[HostArray]:
    lse = np.logaddexp.reduce(lses)
    return (np.exp(lses - lse)[..., None] * outs).sum(0), lse


def _draw_latents(random: np.random.Generator) -> Sequence[HostArray]:
    q, d_out = random.standard_normal((2, BATCH, TOKENS, HEADS, 128))
    w_up_k, w_up_v = random.standard_normal((2, RANK, HEADS, 128)) * RANK**-0.5
    shapes = (RANK,), (HEADS, ROPE_DIM), (ROPE_DIM,)
    latent, q_rope, k_rope = (random.standard_normal((BATCH, TOKENS, *last)) for last in shapes)
    return q, latent, w_up_k, w_up_v, q_rope, k_rope, d_out


def _run_latents(*arrays: Array) -> Sequence[Array]:
    q, latent, w_up_k, w_up_v, q_rope, k_rope, d_out = arrays
    inputs, rope = (q, latent, w_up_k, w_up_v), {"q_rope": q_rope, "k_rope": k_rope}
    out, lse = attnkit.mla_attention(*inputs, return_lse=True, **rope)
    return out, *attnkit.mla_attention_backward(d_out, *inputs, out, lse, **rope)


def _exact_latents(*arrays: HostArray) -> Sequence[HostArray]:
    q, latent, w_up_k, w_up_v, q_rope, k_rope, d_out = arrays
    k, v = np.tensordot(latent, w_up_k, 1), np.tensordot(latent, w_up_v, 1)
    k = np.concat([k, k_rope[:, :, None].repeat(HEADS, 2)], -1)
    out, dq, dk, dv = softmax.output_and_gradients(
        np.concat([q, q_rope], -1), k, v, d_out, visible=_CAUSAL
    )
    (dq, dq_rope), (dk, dk_rope) = (np.split(x, [-ROPE_DIM], -1) for x in (dq, dk))
    d_latent = sum(np.tensordot(x, np.moveaxis(w, 0, -1)) for x, w in ((dk, w_up_k), (dv, w_up_v)))
    d_weights = (np.tensordot(latent, x, ((0, 1), (0, 1))) for x in (dk, dv))
    return out, dq, np.asarray(d_latent), *d_weights, dq_rope, dk_rope.sum(2)


TRIALS = (
    _attention_trial(
        "Causal attention and its gradients",
        lambda random: list(random.standard_normal((4, *SHAPE))),
        lambda: {"causal": True},
        lambda: _CAUSAL,
    ),
    _attention_trial(
        "Attention within documents and its gradients",
        _draw_documents,
        lambda ids: {"mask": masks.documents(ids)},
        lambda ids: ids[:, None, :, None] == ids[:, None, None, :],
    ),
    _attention_trial(
        "Attention over selected keys and its gradients",
        _draw_selection,
        lambda indices: {"mask": masks.selected(indices)},
        _visible_selection,
    ),
    Trial(
        "The indexer",
        _draw_indexer,
        lambda q, k, weights: [attnkit.top_keys(q, k, weights, _SELECTED, causal=False)],
        _exact_top_keys,
        lambda q, k, weights: attnkit.explain_top_keys(q, k, weights, _SELECTED, causal=False),
    ),
    Trial("The merge", _draw_parts, lambda outs, lses: attnkit.merge(outs, lses), _exact_merge),
    Trial(
        "Latent attention and its gradients",
        _draw_latents,
        _run_latents,
        _exact_latents,
        lambda *arrays: attnkit.explain_mla(*arrays[:4], q_rope=arrays[4], k_rope=arrays[5]),
    ),
)
