"""Attention from its definition, to be run in fp64."""

import functools
import random
from collections.abc import Callable

import torch
from torch import Tensor

from bench.attention.problem import ROWS_PER_CHUNK, Problem
from bench.check import worst_block_error
from bench.passes import Inputs, Results

# What dropout multiplies the probabilities by, given some of the batch and a head.
Factors = Callable[[slice, int], Tensor]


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
    problem: Problem, inputs: Inputs, gradients: bool, dropout: Factors | None = None
) -> Callable[[str, Tensor], float]:
    """A result's error on the last KV head and a random one, with all their query heads."""
    shape = problem.shape
    last = (shape.batch - 1, shape.kv_heads - 1)
    drawn = (random.randrange(shape.batch), random.randrange(shape.kv_heads))

    def entries(batch: int) -> slice:
        # A trained bias sums its gradient over the batch.
        return slice(None) if "attn_mask" in inputs.trained else slice(batch, batch + 1)

    @functools.cache
    def exact(batch: int, kv_head: int) -> Results:
        return _exact_group(problem, inputs, entries(batch), kv_head, gradients, dropout)

    def error(name: str, actual: Tensor) -> float:
        width = 1 if name in ("d_k", "d_v") else shape.heads // shape.kv_heads
        actual = actual.transpose(1, 2) if name == "d_attn_mask" else actual
        return max(
            worst_block_error(
                actual[entries(batch)].narrow(2, kv_head * width, width),
                exact(batch, kv_head)[name],
            )
            for batch, kv_head in {last, drawn}
        )

    return error


def _exact_group(
    problem: Problem,
    inputs: Inputs,
    entries: slice,
    kv_head: int,
    gradients: bool,
    dropout: Factors | None,
) -> Results:
    shape = problem.shape
    group = shape.heads // shape.kv_heads
    heads = slice(kv_head * group, (kv_head + 1) * group)

    def wide(x: Tensor) -> Tensor:
        return x.detach().double().requires_grad_(gradients)

    q = wide(inputs.trained["q"][entries, :, heads])
    k, v = (wide(inputs.trained[name][entries, :, kv_head, None]) for name in "kv")
    leaves = {"d_q": q, "d_k": k, "d_v": v}
    bias = None
    if "attn_mask" in inputs.trained:
        bias = leaves["d_attn_mask"] = wide(inputs.trained["attn_mask"][:, heads].transpose(1, 2))
    elif "attn_mask" in inputs.fixed:
        bias = _as_bias(inputs.fixed["attn_mask"][entries]).transpose(1, 2)

    out = q.new_empty(len(q), shape.q_len, group, shape.value_dim)
    for member, head in enumerate(range(heads.start, heads.stop)):
        factors = dropout(entries, head) if dropout else None
        for rows in torch.arange(shape.q_len, device=q.device).split(ROWS_PER_CHUNK):
            scores = (q[:, rows, member] * shape.dim**-0.5) @ k[:, :, 0].mT
            added = None
            if bias is not None:
                added = bias.expand(-1, shape.q_len, group, -1)[:, rows, member]
            weights = _probabilities(problem, scores, added, rows, head)
            chunk = (weights if factors is None else weights * factors[:, rows]) @ v[:, :, 0]
            out[:, rows, member] = chunk.detach()
            if gradients:
                torch.autograd.backward(chunk, inputs.d_out[entries, rows, head].double())
    return {"out": out} | {name: x.grad for name, x in leaves.items() if x.grad is not None}


def _as_bias(attn_mask: Tensor) -> Tensor:
    return attn_mask if attn_mask.is_floating_point() else torch.where(attn_mask, 0.0, -torch.inf)


def _probabilities(
    problem: Problem, scores: Tensor, bias: Tensor | None, rows: Tensor, head: int
) -> Tensor:
    modifiers = problem.modifiers
    i, j = rows[:, None], torch.arange(problem.shape.k_len, device=rows.device)
    if "softcap" in modifiers:
        scores = modifiers["softcap"] * torch.tanh(scores / modifiers["softcap"])
    if "alibi_slopes" in modifiers:
        distance = (i + problem.shape.k_len - problem.shape.q_len - j).abs()
        scores = scores - modifiers["alibi_slopes"][head].double() * distance
    if bias is not None:
        scores = scores + bias
    if problem.visible is not None:
        scores = scores.masked_fill(~problem.visible(i, j), -torch.inf)
    if "sinks" in modifiers:
        sink = modifiers["sinks"][head].double().expand(*scores.shape[:-1], 1)
        return torch.cat([scores, sink], dim=-1).softmax(-1)[..., :-1]
    return scores.softmax(-1)
