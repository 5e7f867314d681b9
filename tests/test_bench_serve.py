"""The benchmark's suite of a server's batches."""

import sys
from dataclasses import replace
from itertools import pairwise
from types import SimpleNamespace

import pytest
import torch

import attnkit
from bench.cache import serving
from bench.cache.cases import BASELINE
from bench.cache.serving import SAMPLE_EVERY, sampled_rows, serve_case
from bench.cache.step import Step, StepInputs
from bench.results import OURS
from bench.suites import serve
from bench_cases import SETTINGS, SMALL_STEP, measure

pytestmark = pytest.mark.usefixtures("short_benchmark_rounds")

MIXED = Step((150, 33, 70), (100, 1, 3), heads=4, kv_heads=2, dim=64, page_size=16)
CHUNKS = Step((90, 90), (40, 40), heads=4, kv_heads=2, dim=64)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_kind_of_serve_case_passes_its_own_check(device):
    peers = ["sdpa", "flash"]
    cases = [
        serve.paged("mixed", MIXED),
        serve.paged("chunks", replace(CHUNKS, page_size=1)),
        serve.contiguous(40, 90, peers),
        serve.one_step(SMALL_STEP, peers),
        serve.from_fp8("mixed", MIXED),
        serve.windowed(300, window=20),
        serve.windowed(300, window=20, first=4),
        serve.windowed(22, window=20, first=4),
        serve_case("windows", "chunks", replace(CHUNKS, window=7, first=4)),
    ]
    settings = replace(SETTINGS, device=torch.device(device), dtypes=["bf16"], peers=peers)
    rows = [row for case in cases for row in case.measure("serve", settings)]
    assert {(m.status, m.detail) for row in rows for m in row.measurements.values()} == {("ok", "")}
    assert [BASELINE in row.measurements for row in rows].count(True) == 3


def test_rows_have_names_of_their_own():
    for cases in serve.GPU, serve.CPU:
        assert len({case.name for case in cases}) == len(cases)


@pytest.mark.parametrize(
    "step", [MIXED, replace(MIXED, window=7), replace(MIXED, window=30, first=4)]
)
def test_only_visible_pairs_and_keys_count(step):
    seen = [
        step.visible(torch.arange(length - queries, length)[:, None], torch.arange(length))
        for length, queries in zip(step.lengths, step.queries, strict=True)
    ]
    assert step.operations() == 4 * 4 * 64 * sum(x.sum() for x in seen)
    assert step.cache_bytes(torch.bfloat16) == 2 * 2 * 2 * 64 * sum(x.any(0).sum() for x in seen)


@pytest.mark.parametrize("queries", [1, 16, 17, 1000])
def test_the_sample_has_both_ends_and_meets_every_run_of_rows(queries):
    rows = sampled_rows(queries)
    assert (rows[0], rows[-1]) == (0, queries - 1)
    assert {row // SAMPLE_EVERY for row in rows} == {row // SAMPLE_EVERY for row in range(queries)}


@pytest.mark.parametrize("tokens", [slice(32, 48), 100, 102])
def test_a_wrong_tile_or_step_of_one_head_is_caught(tokens, monkeypatch):
    def spoiled(inputs, attend=StepInputs.attend):
        out = attend(inputs)
        out[tokens, 3] *= 0.9
        return out

    monkeypatch.setattr(StepInputs, "attend", spoiled)
    assert measure(serve_case("test", "mixed", MIXED))["test"][OURS].status == "mismatch"


def test_a_wrong_row_outside_the_sample_is_caught_by_a_peer(monkeypatch):
    def spoiled(*arrays, attend=attnkit.attention, **options):
        out = attend(*arrays, **options)
        out[1, 5, 3] *= 0.9
        return out

    monkeypatch.setattr(attnkit, "attention", spoiled)
    monkeypatch.setattr(serving, "sampled_rows", lambda queries: [0])
    ours = measure(serve_case("test", "chunks", CHUNKS, ["sdpa"], plain=True))["test"][OURS]
    assert ours.detail.startswith("out against sdpa is off")


def test_peers_are_not_timed_on_what_they_are_not_given(monkeypatch):
    monkeypatch.setitem(sys.modules, "flash_attn_interface", SimpleNamespace())
    step = replace(SMALL_STEP, window=70, first=4)
    row = measure(serve_case("test", "step", step, ["sdpa", "fa3"]))["test"]
    assert [m.status for m in row.values()] == ["ok", "unsupported", "unsupported"]


@pytest.mark.parametrize(
    ("step", "forms"), [(MIXED, 4), (CHUNKS, 6), (replace(SMALL_STEP, window=20), 6)]
)
def test_flash_attention_3_is_given_the_whole_step_in_every_form(step, forms, monkeypatch):
    def stand_in(q, k, v, *, page_table, cache_seqlens=None, scheduler_metadata=None, **shared):
        capacity = k.shape[1] * (1 if page_table is None else page_table.shape[1])
        offsets, left = shared["cu_seqlens_q"], shared["window_size"][0]
        counts = [q.shape[1]] if offsets is None else [b - a for a, b in pairwise(offsets)]
        assert shared["max_seqlen_q"] == max(counts)
        if scheduler_metadata:
            for name, value in (shared | {"max_seqlen_k": capacity}).items():
                assert str(scheduler_metadata[name]) == str(value)
        return attnkit.attention_with_cache(
            *(q, k, v, capacity if cache_seqlens is None else cache_seqlens),
            block_table=page_table,
            cu_seqlens_q=offsets,
            causal=shared["causal"],
            mask=attnkit.masks.window(left) if left >= 0 else None,
        )

    library = SimpleNamespace(flash_attn_with_kvcache=stand_in, get_scheduler_metadata=dict)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", library)
    row = measure(serve_case("test", "any", step, ["fa3"]))["test"]
    assert row[OURS].status == "ok"
    assert row["fa3"].form.endswith(f"({forms} of {forms} forms ran)")
