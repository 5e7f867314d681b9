"""The benchmark's suites of selected keys and of wide heads."""

import re
from dataclasses import replace

import pytest
import torch

import attnkit
from bench import cli
from bench.attention import patterns
from bench.attention.cases import attention_case
from bench.attention.problem import Shape
from bench.case import Suite
from bench.results import OURS
from bench.runner import run
from bench.sparse.cases import DENSE_MASK, also_for_each_query, sparse_case
from bench.sparse.decode import fp8_step_case
from bench.sparse.problem import Selected, Selection, alike_indices, distinct_indices
from bench.suites import sparse
from bench_cases import CPU, SETTINGS, measure

pytestmark = pytest.mark.usefixtures("short_benchmark_rounds")

LATENTS = Selection(Shape(1, 40, 300, 4, 1, 48, v_dim=32), top=24, values="v a view of k")
GROUPS = Selection(Shape(1, 150, 150, 16, 2, 32, causal=True), top=32, block=4)
WINDOWED = Selection(Shape(1, 80, 100, 4, 1, 32, causal=True), top=8, values="k is v", window=16)
SELECTIONS = [LATENTS, GROUPS, replace(GROUPS, each_kv_head=True, alike=True), WINDOWED]


def test_indices_are_distinct_shuffled_and_spread_over_their_reach():
    reach = torch.tensor([0, 5, 64, 65, 100_000])
    indices = distinct_indices(reach, 64)
    for row, limit in zip(indices.tolist(), reach.tolist(), strict=True):
        used = row[: min(limit, 64)]
        assert len(set(used)) == len(used)
        assert all(0 <= index < limit for index in used)
        assert row[len(used) :] == [-1] * (64 - len(used))
    assert used != sorted(used)
    assert min(used) < 30_000 < 70_000 < max(used)


def test_alike_neighbours_have_most_keys_in_common():
    first, neighbour, stranger = (
        set(row) for row in alike_indices(torch.full((70,), 100_000), 400)[[0, 63, 64]].tolist()
    )
    assert len(first) == len(neighbour) == 400
    assert 300 <= len(first & neighbour) < 350
    assert len(first & stranger) < 20


@pytest.mark.parametrize("selection", SELECTIONS, ids=str)
def test_the_work_and_the_dense_mask_are_those_of_the_selection(selection):
    selected, shape = Selected(selection, CPU), selection.shape
    q, k, v = shape.random_inputs(torch.float32, CPU).trained.values()
    # With scores of zero, a row's sum of exponentials counts its keys.
    for mask, causal in (selected.mask(), shape.causal), (selected.dense_mask(), False):
        _, lse = attnkit.attention(0 * q, k, v, mask=mask, causal=causal, return_lse=True)
        found, counts = lse[0].T.exp().round(), selected.visible(selected.rows).sum(-1)
        assert (found.unflatten(0, (len(counts), -1)) == counts[:, None]).all()
        assert found.sum() == shape.heads * selected.pairs()


@pytest.mark.parametrize(
    "case",
    [
        *(sparse_case(selection, "small", dense_mask=True) for selection in SELECTIONS),
        sparse_case(GROUPS, "small", deterministic=True),
        sparse_case(replace(LATENTS, values="v_dim"), "small"),
        fp8_step_case(3, 256, heads=16, queries=2, top=64),
        attention_case(patterns.dense(Shape(1, 70, 70, 4, 2, 48, causal=True, v_dim=32))),
    ],
    ids=lambda case: case.name,
)
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_kind_of_case_passes_its_own_check(case, device):
    settings = replace(SETTINGS, device=torch.device(device), dtypes=["bf16"], peers=[], rounds=1)
    rows = list(case.measure("test", settings))
    assert {(m.status, m.detail) for row in rows for m in row.measurements.values()} == {("ok", "")}


def test_one_dropped_index_is_caught(monkeypatch):
    monkeypatch.setattr(Selected, "mask", lambda s: attnkit.masks.selected(s.indices[..., 1:]))
    rows = measure(sparse_case(LATENTS, "small"))
    assert [row[OURS].status for row in rows.values()] == ["mismatch", "mismatch"]


def test_latents_without_their_values_gradient_are_caught(monkeypatch):
    def detached(q, k, v, attend=attnkit.attention, **options):
        return attend(q, k, v.detach(), **options)

    monkeypatch.setattr(attnkit, "attention", detached)
    rows = measure(sparse_case(LATENTS, "small"))
    assert rows["fwd"][OURS].status == "ok"
    assert re.fullmatch("d_k against fp64 is off by [^;]*", rows["bwd"][OURS].detail)


def test_the_time_for_each_query_is_shown_and_drawn_beside_the_rate(tmp_path):
    case = also_for_each_query(sparse_case(GROUPS, "small", dense_mask=True), 150)
    suite = Suite("sparse", "", lambda _: [case.in_table("groups")])
    rate, time, *backward = run([suite], re.compile(""), SETTINGS, tmp_path).rows
    assert [row.stage for row in backward] == ["groups bwd", "groups bwd time"]
    for name in OURS, DENSE_MASK:
        assert time.figure(name) == pytest.approx(rate.measurements[name].ms * 1e6 / 150)
    assert cli.main(["--redraw", str(tmp_path / "results.json")]) == 0


def test_latents_count_both_products_over_the_selected_keys():
    selection = sparse.latents(heads=128, queries=3)
    pairs = Selected(selection, CPU).pairs()
    assert selection.shape.operations(pairs) == 2 * 3 * 128 * 2048 * (576 + 512)
