"""Softmax attention with the whole matrix of weights, over `[batch, tokens, heads, dim]`."""

from collections.abc import Sequence

import numpy as np

from attnkit._trials.trial import HostArray


def _by_head(array: HostArray, heads: int) -> HostArray:
    return array.repeat(heads // array.shape[2], axis=2).swapaxes(1, 2)


def _weights(q: HostArray, k: HostArray, visible: HostArray) -> HostArray:
    weights: HostArray = visible * np.exp(q.shape[-1] ** -0.5 * q @ k.mT)
    weights /= weights.sum(-1, keepdims=True)
    return weights


def output(q: HostArray, k: HostArray, v: HostArray, visible: HostArray) -> HostArray:
    q, k, v = (_by_head(x, q.shape[2]) for x in (q, k, v))
    out: HostArray = _weights(q, k, visible) @ v
    return out.swapaxes(1, 2)


def output_and_gradients(*arrays: HostArray, visible: HostArray) -> Sequence[HostArray]:
    """`out`, `dq`, `dk` and `dv`, from `q`, `k`, `v` and `d_out`."""
    heads, kv_heads = arrays[0].shape[2], arrays[1].shape[2]
    q, k, v, d_out = (_by_head(x, heads) for x in arrays)
    weights = _weights(q, k, visible)
    out = weights @ v
    d_scores = q.shape[-1] ** -0.5 * weights * (d_out @ v.mT - (d_out * out).sum(-1, keepdims=True))
    dk, dv = (
        x.reshape(len(x), kv_heads, -1, *x.shape[2:]).sum(2)
        for x in (d_scores.mT @ q, weights.mT @ d_out)
    )
    return [result.swapaxes(1, 2) for result in (out, d_scores @ k, dk, dv)]
