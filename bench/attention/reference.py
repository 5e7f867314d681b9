"""Attention from its definition, to be run in fp64."""

import functools
import random
from collections.abc import Callable

import torch
from torch import Tensor

import attnkit
from bench.attention.problem import ROWS_PER_CHUNK, Problem
from bench.check import worst_block_error
from bench.passes import Inputs, Results


def masked_attention(
    q: Tensor, k: Tensor, v: Tensor, visible: Tensor, scale: float | None = None
) -> Tensor:
    """On [..., seq, heads, dim], with GQA. `visible` is [queries, keys], after any
    [KV heads, 1].
    """
    grouped = torch.unflatten(q * (scale or q.shape[-1] ** -0.5), -2, (k.shape[-2], -1))
    scores = torch.einsum("...ihgd,...jhd->...hgij", grouped, k)
    weights = scores.masked_fill(~visible, -torch.inf).softmax(-1)
    return torch.einsum("...hgij,...jhd->...ihgd", weights, v).flatten(-3, -2)


def causal_attention(q: Tensor, k: Tensor, v: Tensor, scale: float | None = None) -> Tensor:
    """The last query sees the last key."""
    keys = torch.arange(k.shape[-3], device=k.device)
    return masked_attention(q, k, v, keys <= keys[-q.shape[-3] :, None], scale)


def reference_error(
    problem: Problem, inputs: Inputs, gradients: bool
) -> Callable[[str, Tensor], float]:
    """A result's error on the last KV head and a random one, with all their query heads."""
    shape = problem.shape
    last = (shape.batch - 1, shape.kv_heads - 1)
    drawn = (random.randrange(shape.batch), random.randrange(shape.kv_heads))

    @functools.cache
    def samples() -> dict[tuple[int, int], Results]:
        return {place: _exact_group(problem, inputs, *place, gradients) for place in {last, drawn}}

    def error(name: str, actual: Tensor) -> float:
        width = 1 if name in ("d_k", "d_v") else shape.heads // shape.kv_heads
        return max(
            worst_block_error(actual[batch, None].narrow(2, kv_head * width, width), exact[name])
            for (batch, kv_head), exact in samples().items()
        )

    return error


def _exact_group(
    problem: Problem, inputs: Inputs, batch: int, kv_head: int, gradients: bool
) -> Results:
    shape = problem.shape
    group = shape.heads // shape.kv_heads
    heads = slice(kv_head * group, (kv_head + 1) * group)
    q = inputs.trained["q"][batch, :, heads].double().requires_grad_(gradients)
    k = inputs.trained["k"][batch, :, kv_head].double().requires_grad_(gradients)
    v = inputs.trained["v"][batch, :, kv_head].double().requires_grad_(gradients)
    out = q.new_empty(shape.q_len, group, shape.value_dim)
    for member, head in enumerate(range(heads.start, heads.stop)):
        dropout = _dropout_factors(problem, inputs, batch, head)
        for rows in torch.arange(shape.q_len, device=q.device).split(ROWS_PER_CHUNK):
            scores = (q[rows, member] * shape.dim**-0.5) @ k.T
            probabilities = _probabilities(problem, scores, rows, head)
            chunk = (probabilities if dropout is None else probabilities * dropout[rows]) @ v
            out[rows, member] = chunk.detach()
            if gradients:
                torch.autograd.backward(chunk, inputs.d_out[batch, rows, head].double())
    results = {"out": out, "d_q": q.grad, "d_k": k.grad, "d_v": v.grad}
    return {n: x.reshape(1, len(x), -1, x.shape[-1]) for n, x in results.items() if x is not None}


def _probabilities(problem: Problem, scores: Tensor, rows: Tensor, head: int) -> Tensor:
    modifiers = problem.modifiers
    i, j = rows[:, None], torch.arange(problem.shape.k_len, device=rows.device)
    if "softcap" in modifiers:
        scores = modifiers["softcap"] * torch.tanh(scores / modifiers["softcap"])
    if "alibi_slopes" in modifiers:
        distance = (i + problem.shape.k_len - problem.shape.q_len - j).abs()
        scores = scores - modifiers["alibi_slopes"][head].double() * distance
    if "bias" in modifiers:
        scores = scores + modifiers["bias"][0, head, rows]
    if problem.visible is not None:
        scores = scores.masked_fill(~problem.visible(i, j), -torch.inf)
    if "sinks" in modifiers:
        sink = modifiers["sinks"][head].double().expand(len(rows), 1)
        return torch.cat([scores, sink], dim=1).softmax(-1)[:, :-1]
    return scores.softmax(-1)


def _dropout_factors(problem: Problem, inputs: Inputs, batch: int, head: int) -> Tensor | None:
    """What dropout multiplies one head's probabilities by, read out through one-hot values."""
    rate = problem.modifiers.get("dropout_p")
    if not rate:
        return None
    shape = problem.shape
    q, k = torch.zeros_like(inputs.trained["q"]), torch.zeros_like(inputs.trained["k"])
    keys = torch.arange(shape.k_len, device=q.device)
    columns = []
    for probed in keys.split(shape.dim):
        v = torch.zeros_like(inputs.trained["v"])
        v[:, probed, :, keys[: len(probed)]] = 1
        out = attnkit.attention(q, k, v, dropout_p=rate, seed=problem.modifiers["seed"])
        columns.append(out[batch, :, head, : len(probed)] > 0)
    kept = torch.cat(columns, dim=1).double()
    if abs(float(kept.mean()) - (1 - rate)) > 5 * (rate / kept.numel()) ** 0.5 + 1 / 256:
        raise ValueError(f"dropout_p={rate} kept a share of {float(kept.mean()):.3f}")
    return kept.div(1 - rate)
