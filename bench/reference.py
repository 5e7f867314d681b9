"""Attention in fp64 on a sample of heads, and how far a result is from another."""

import random
from collections.abc import Mapping

import torch
from torch import Tensor

import attnkit
from bench.problem import ROWS_PER_CHUNK, Inputs, Problem

# Several times the rounding error of a correct kernel, and far below that of one wrong row.
TOLERANCE = {torch.bfloat16: 2e-2, torch.float16: 3e-3, torch.float32: 1e-4}

_ROWS_PER_BLOCK = 64


def faults_beyond(tolerance: float, errors: Mapping[str, float]) -> list[str]:
    return [f"{what} is off by {error:.2g}" for what, error in errors.items() if error > tolerance]


def worst_block_error(actual: Tensor, expected: Tensor) -> float:
    """The largest relative error over blocks of rows of one head, of [batch, seq, heads, dim].

    A norm over the whole tensor would hide one wrong tile among thousands.
    """

    def block_norms(x: Tensor) -> Tensor:
        squares = x.square().sum(-1).transpose(1, 2)
        padded = torch.nn.functional.pad(squares, (0, -squares.shape[-1] % _ROWS_PER_BLOCK))
        return torch.unflatten(padded, -1, (-1, _ROWS_PER_BLOCK)).sum(-1).sqrt()

    expected = expected.float()
    sizes = block_norms(expected)
    errors = block_norms(actual.float() - expected) / sizes.clamp_min(1e-2 * sizes.mean())
    return float(errors.nan_to_num(nan=torch.finfo(errors.dtype).max).max())


class SampledReference:
    """Exact results for the last KV head and a random one, with all their query heads."""

    def __init__(self, problem: Problem, inputs: Inputs, gradients: bool) -> None:
        shape = problem.shape
        self._group = shape.heads // shape.kv_heads
        last = (shape.batch - 1, shape.kv_heads - 1)
        drawn = (random.randrange(shape.batch), random.randrange(shape.kv_heads))
        self._exact = {
            sample: _exact_group(problem, inputs, *sample, gradients) for sample in {last, drawn}
        }

    def error(self, name: str, actual: Tensor) -> float:
        width = 1 if name in ("dk", "dv") else self._group
        return max(
            worst_block_error(actual[batch, None].narrow(2, kv_head * width, width), exact[name])
            for (batch, kv_head), exact in self._exact.items()
        )


def _exact_group(
    problem: Problem, inputs: Inputs, batch: int, kv_head: int, gradients: bool
) -> dict[str, Tensor]:
    shape = problem.shape
    group = shape.heads // shape.kv_heads
    heads = slice(kv_head * group, (kv_head + 1) * group)
    q = inputs.q[batch, :, heads].double().requires_grad_(gradients)
    k = inputs.k[batch, :, kv_head].double().requires_grad_(gradients)
    v = inputs.v[batch, :, kv_head].double().requires_grad_(gradients)
    out = torch.empty_like(q)
    for member, head in enumerate(range(heads.start, heads.stop)):
        dropout = _dropout_factors(problem, inputs, batch, head)
        for rows in torch.arange(shape.q_len, device=q.device).split(ROWS_PER_CHUNK):
            scores = (q[rows, member] * shape.dim**-0.5) @ k.T
            probabilities = _probabilities(problem, scores, rows, head)
            chunk = (probabilities if dropout is None else probabilities * dropout[rows]) @ v
            out[rows, member] = chunk.detach()
            if gradients:
                torch.autograd.backward(chunk, inputs.d_out[batch, rows, head].double())
    results = {"out": out, "dq": q.grad, "dk": k.grad, "dv": v.grad}
    return {n: x.reshape(1, len(x), -1, shape.dim) for n, x in results.items() if x is not None}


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
    q, k = torch.zeros_like(inputs.q), torch.zeros_like(inputs.k)
    keys = torch.arange(shape.k_len, device=q.device)
    columns = []
    for probed in keys.split(shape.dim):
        v = torch.zeros_like(inputs.v)
        v[:, probed, :, keys[: len(probed)]] = 1
        out = attnkit.attention(q, k, v, dropout_p=rate, seed=problem.modifiers["seed"])
        columns.append(out[batch, :, head, : len(probed)] > 0)
    kept = torch.cat(columns, dim=1).double()
    if abs(float(kept.mean()) - (1 - rate)) > 5 * (rate / kept.numel()) ** 0.5 + 1 / 256:
        raise ValueError(f"dropout_p={rate} kept a share of {float(kept.mean()):.3f}")
    return kept.div(1 - rate)
