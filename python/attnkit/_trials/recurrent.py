"""Trials of linear attention and the delta rule."""

from collections.abc import Sequence

import numpy as np

import attnkit
from attnkit._frameworks import Array
from attnkit._trials.trial import BATCH, DIM, HEADS, TOKENS, HostArray, Trial, with_pools


def _draw_tokens(random: np.random.Generator, count: int) -> Sequence[HostArray]:
    """q, k, v, beta and log_gate."""
    q, k, v = random.standard_normal((3, BATCH, count, HEADS, DIM))
    beta, rate = random.random((2, BATCH, count, HEADS))
    return q, k / np.linalg.norm(k, axis=-1, keepdims=True), v, beta, -rate / 32


def _draw_sequences(random: np.random.Generator) -> Sequence[HostArray]:
    return *_draw_tokens(random, TOKENS), random.standard_normal((BATCH, TOKENS, HEADS, DIM))


def _draw_step(random: np.random.Generator) -> Sequence[HostArray]:
    states = random.standard_normal((5, HEADS, DIM, DIM), np.float32)
    return *_draw_tokens(random, 1), states, random.permutation(5)[:BATCH].astype(np.int32)


def _by_token(*arrays: HostArray) -> Sequence[HostArray]:
    """With each vector as a row and each number as a 1 x 1 matrix."""
    return [x.reshape(*x.shape[:3], 1, -1).swapaxes(0, 1) for x in arrays]


def _exact_sequences(*arrays: HostArray, erases: bool) -> Sequence[HostArray]:
    """Linear attention is the delta rule that erases nothing and has a beta of 1."""
    q, k, v, beta, log_gate, d_out = _by_token(*arrays)
    beta = beta if erases else np.ones_like(beta)
    out, dq, dk, dv, d_beta, d_gate = (np.empty_like(x) for x in (v, q, k, v, beta, beta))
    state, decayed, missing = np.zeros_like(k[0].mT @ v[0]), [], []
    for t in range(len(q)):
        decayed.append(np.exp(log_gate[t]) * state)
        missing.append(v[t] - erases * k[t] @ decayed[t])
        state = decayed[t] + k[t].mT @ (beta[t] * missing[t])
        out[t], dq[t] = q[t] @ state, d_out[t] @ state.mT
    d_state = np.zeros_like(state)
    for t in reversed(range(len(q))):
        d_state += q[t].mT @ d_out[t]
        d_written = k[t] @ d_state
        dv[t], d_beta[t] = beta[t] * d_written, d_written @ missing[t].mT
        dk[t] = beta[t] * missing[t] @ d_state.mT - erases * dv[t] @ decayed[t].mT
        d_state -= erases * k[t].mT @ dv[t]
        d_gate[t] = (d_state * decayed[t]).sum((-2, -1), keepdims=True)
        d_state *= np.exp(log_gate[t])
    results = (out, dq, dk, dv, d_beta, d_gate) if erases else (out, dq, dk, dv, d_gate)
    return [x.swapaxes(0, 1).squeeze() for x in results]


def _exact_step(*arrays: HostArray, erases: bool) -> Sequence[HostArray]:
    q, k, v, beta, log_gate = (x[0] for x in _by_token(*arrays[:5]))
    states, slots = arrays[5:]
    decayed = np.exp(log_gate) * states[slots]
    states[slots] = decayed + k.mT @ (beta * (v - k @ decayed) if erases else v)
    return (q @ states[slots]).swapaxes(1, 2), states


def _run_linear(*arrays: Array) -> Sequence[Array]:
    q, k, v, _, log_gate, d_out = arrays
    out, _ = attnkit.linear_attention(q, k, v, log_gate=log_gate)
    gradients = attnkit.linear_attention_backward(
        d_out, q, k, v, log_gate=log_gate, return_gate_grads=True
    )
    return out, *gradients[:3], gradients[-1]


def _run_linear_step(*arrays: Array) -> Sequence[Array]:
    q, k, v, _, log_gate, states, slots = arrays
    result = attnkit.linear_attention_decode(q, k, v, states, slots, log_gate=log_gate)
    return with_pools(result, states)


def _run_delta(*arrays: Array) -> Sequence[Array]:
    q, k, v, beta, log_gate, d_out = arrays
    out, _ = attnkit.delta_attention(q, k, v, beta, log_gate=log_gate)
    return out, *attnkit.delta_attention_backward(d_out, q, k, v, beta, log_gate=log_gate)[:5]


def _run_delta_step(*arrays: Array) -> Sequence[Array]:
    q, k, v, beta, log_gate, states, slots = arrays
    result = attnkit.delta_attention_decode(q, k, v, beta, states, slots, log_gate=log_gate)
    return with_pools(result, states)


TRIALS = (
    Trial(
        "Linear attention and its gradients",
        _draw_sequences,
        _run_linear,
        lambda *arrays: _exact_sequences(*arrays, erases=False),
        lambda *arrays: attnkit.explain_linear(*arrays[:3], log_gate=arrays[4]),
    ),
    Trial(
        "A step of linear attention",
        _draw_step,
        _run_linear_step,
        lambda *arrays: _exact_step(*arrays, erases=False),
    ),
    Trial(
        "The gated delta rule and its gradients",
        _draw_sequences,
        _run_delta,
        lambda *arrays: _exact_sequences(*arrays, erases=True),
        lambda *arrays: attnkit.explain_delta(*arrays[:4], log_gate=arrays[4]),
    ),
    Trial(
        "A step of the gated delta rule",
        _draw_step,
        _run_delta_step,
        lambda *arrays: _exact_step(*arrays, erases=True),
    ),
)
