"""`attention` under a selection, beside other libraries or the same selection as a dense mask."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial

from torch import Tensor

import attnkit
from attnkit import masks
from bench.case import BACKWARD, BOTH, Case, Trial, Work
from bench.check import Check, by_head
from bench.contest import Contest
from bench.passes import Function
from bench.results import Row
from bench.sparse.peers import PEERS
from bench.sparse.problem import Selected, Selection
from bench.sparse.reference import SampledRows

DENSE_MASK = "dense mask"


def _ours(selection: Selection, mask: Callable[[], masks.Mask], deterministic: bool) -> Function:
    shape = selection.shape
    attend: Function = partial(
        attnkit.attention, mask=mask(), causal=shape.causal, deterministic=deterministic
    )

    def on_keys_alone(q: Tensor, k: Tensor) -> Tensor:
        if selection.values == "v_dim":
            return attend(q, k, None, v_dim=shape.value_dim)
        return attend(q, k, k if selection.values == "k is v" else k[..., : shape.value_dim])

    return attend if selection.values == "own" else on_keys_alone


def _work(selected: Selected, trial: Trial) -> Work:
    """Latents have the heads to be bound by arithmetic, and on a GPU groups by their gather."""
    selection, shape = selected.selection, selected.selection.shape
    if selection.values != "own" or not trial.settings.on_gpu:
        return Work.flops(shape.operations(selected.pairs()), trial.settings)
    row_bytes = shape.kv_heads * (shape.dim + shape.value_dim) * trial.dtype.itemsize
    gathered = selected.pairs() * row_bytes
    return Work("GB/s", gathered, gathered)


def sparse_case(
    selection: Selection,
    label: str,
    peers: Sequence[str] = (),
    *,
    dense_mask: bool = False,
    deterministic: bool = False,
    passes: Sequence[str] = BOTH,
) -> Case:
    def contest(trial: Trial) -> Contest:
        selected = Selected(selection, trial.device)
        inputs = selection.random_inputs(trial.dtype, trial.device)
        sample = SampledRows(selected, inputs)
        ours = partial(_ours, selection, deterministic=deterministic)
        return Contest(
            trial,
            _work(selected, trial),
            Check(sample.error, from_peer=by_head, bitwise_repeatable=deterministic),
            partial(inputs.pass_of, probe_d_out=sample.probe_d_out()),
            ours=partial(ours, selected.mask),
            peers={name: partial(PEERS[name], selected, deterministic) for name in peers},
            baselines={DENSE_MASK: partial(ours, selected.dense_mask)} if dense_mask else {},
        )

    name = f"{label} {selection}" + " deterministic" * deterministic
    return Case(name, contest, BACKWARD if deterministic else passes)


def also_for_each_query(case: Case, queries: int) -> Case:
    """Shows each measurement a second time, as the time for one query."""

    def rows(trial: Trial) -> Iterator[Row]:
        for row in case.rows(trial):
            yield row
            yield replace(row, stage=f"{row.stage} time", unit="ns a query", operations=queries)

    return replace(case, rows=rows)
