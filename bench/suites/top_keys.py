"""The indexer of sparse attention, beside PyTorch on a chunk of queries at a time."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import attnkit
from bench.case import FORWARD, Case, Suite, Trial, Work, by_device
from bench.check import Check
from bench.contest import Contest, Forms
from bench.passes import Pass
from bench.timing import captured

DIM, TOP = 128, 2048
_CHUNKS = 32, 128, 512
_SAMPLED_QUERIES = 32
_MOST_DECODED_QUERIES = 4

Indexer = Callable[[], Tensor]


def chunked(q: Tensor, k: Tensor, weights: Tensor, count: int, chunk: int) -> Tensor:
    """Products are in the arrays' dtype, and stop at the chunk's causal edge."""
    (batch, queries, heads, _), shift = q.shape, k.shape[1] - q.shape[1]
    out = q.new_full((batch, 1, queries, count), -1, dtype=torch.int32)
    for first in range(0, queries, chunk):
        end = min(first + chunk, queries)
        rows, keys = end - first, end + shift
        products = (q[:, first:end].flatten(1, 2) @ k[:, :keys].mT).relu_()
        scores = (weights[:, first:end, None] @ products.view(batch, rows, heads, keys))[:, :, 0]
        scores[..., -rows:] += q.new_full((rows, rows), -torch.inf).triu(1)
        best, found = scores.topk(min(count, keys), sorted=False)
        out[:, 0, first:end, : found.shape[-1]] = found.where(best > -torch.inf, -1)
    return out


def _shortfall(q: Tensor, k: Tensor, weights: Tensor, name: str, found: Tensor) -> float:
    """How far a key that was left out beats one that was taken, as a share of the scores' range."""
    batch, queries, count = len(q), q.shape[1], found.shape[-1]
    worst = 0.0
    for at in torch.linspace(0, batch * queries - 1, _SAMPLED_QUERIES).long().tolist():
        entry, row = divmod(at, queries)
        keys = k[entry, : row + k.shape[1] - queries + 1]
        scores = weights[entry, row].double() @ (q[entry, row].double() @ keys.double().T).relu()
        taken = torch.isin(torch.arange(len(keys), device=q.device), found[entry, 0, row])
        if not taken.sum() == (found[entry, 0, row] >= 0).sum() == min(count, len(keys)):
            return 1.0
        if not taken.all():
            gap = scores[~taken].max() - scores[taken].min()
            worst = max(worst, float(gap / (scores.max() - scores.min())))
    return worst


def top_keys_case(batch: int, queries: int, keys: int, heads: int, count: int = TOP) -> Case:
    decodes = queries <= _MOST_DECODED_QUERIES

    def contest(trial: Trial) -> Contest:
        randn = partial(torch.randn, dtype=trial.dtype, device=trial.device)
        q, k = randn(batch, queries, heads, DIM), randn(batch, keys, DIM)
        arrays = q, k, randn(batch, queries, heads)

        def pass_of(indexer: Indexer, stage: str) -> Pass:
            indexer()  # What a first call allocates cannot be captured.
            run = captured(indexer) if decodes and trial.settings.on_gpu else indexer
            return Pass(run, lambda: {"out": run()})

        def peer() -> Forms:
            sizes = sorted({min(size, queries) for size in _CHUNKS})
            return Forms({f"chunks of {n}": partial(chunked, *arrays, count, n) for n in sizes})

        # Queries that see no more than `count` keys need no scores.
        scores = batch * sum(range(max(keys - queries, count) + 1, keys + 1))
        by_bytes = decodes and trial.settings.on_gpu
        flops = Work.flops(2 * scores * heads * DIM, trial.settings)
        return Contest(
            trial,
            Work("GB/s", k.nbytes) if by_bytes else flops,
            Check(partial(_shortfall, *arrays)),
            pass_of,
            lambda: partial(attnkit.top_keys, *arrays, count),
            {"torch": peer},
            table="decode" if decodes else "prefill",
        )

    return Case(f"b{batch} q{queries} s{keys} h{heads} d{DIM} top {count}", contest, FORWARD)


GPU = [
    top_keys_case(1, 32768, 32768, heads=64),
    top_keys_case(4, 8192, 8192, heads=64),
    top_keys_case(1, 4096, 131072, heads=32),
    top_keys_case(1, 32768, 32768, heads=4, count=512),
    top_keys_case(64, 1, 32768, heads=64),
    top_keys_case(64, 2, 32768, heads=64),
    top_keys_case(1, 1, 131072, heads=64),
]
CPU = [top_keys_case(1, 64, 8192, heads=64), top_keys_case(2, 1, 32768, heads=64)]

TOP_KEYS = Suite(
    "top_keys",
    "The indexer, always causal, with weights of both signs. `torch` is eager PyTorch on the "
    "fastest of 32, 128 and 512 queries at a time: two products in the arrays' dtype that stop at "
    "the causal edge, a relu in place between them, and an unsorted `topk`. FLOP/s count the "
    "products of the queries that have a choice. On a GPU, decode rows count the keys' bytes and "
    "replay a CUDA graph. The check compares 32 queries' keys with their fp64 scores.",
    by_device(GPU, CPU),
)
