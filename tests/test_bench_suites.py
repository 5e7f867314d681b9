"""The benchmark's suites of caches, latent attention, host time and JAX."""

import os
import re
from dataclasses import replace

import pytest
import torch

import attnkit
from bench import cli, timing
from bench.attention.jax import jax_case
from bench.attention.problem import Shape
from bench.cache import peers as decode_peers
from bench.cache.cases import BASELINE, step_case, variants_case
from bench.cache.step import StepInputs
from bench.case import Settings, Suite
from bench.contest import Forms
from bench.mla.decode import latent_step_case
from bench.mla.prefill import eager_case, memory_case, prefill_case
from bench.results import OURS, Measurement, Report, Row
from bench.runner import run
from bench.suites import SUITES, cache, dense, mla, portable
from bench_cases import SETTINGS, SMALL, SMALL_LATENTS, SMALL_STEP, measure, small_case

pytestmark = pytest.mark.usefixtures("short_benchmark_rounds")


def test_a_peer_is_timed_in_its_fastest_right_form(monkeypatch):
    def forms(inputs):
        slow, quick = decode_peers.sdpa(inputs).values()
        costs.update({slow: 2.0, quick: 1.0})
        return Forms(wrong=lambda: 2 * quick(), raises=lambda: 1 / 0, slow=slow, quick=quick)

    costs = {}
    monkeypatch.setattr(timing, "_cpu_ms", lambda call: costs.get(call, 0.5))
    others = {"sdpa": forms, "flash": lambda _: Forms(raises=lambda: 1 / 0), "fa3": lambda _: 1 / 0}
    for name, build in others.items():
        monkeypatch.setitem(decode_peers.PEERS, name, build)
    row = measure(step_case(SMALL_STEP, list(others)))["fwd"]
    assert [m.status for m in row.values()] == ["ok", "ok", "failed", "failed"]
    assert (row["sdpa"].form, row["sdpa"].ms) == ("quick (2 of 4 forms ran)", 1.0)


@pytest.mark.parametrize("factor", [0.9, torch.nan])
def test_one_wrong_head_of_a_decode_step_is_caught(factor, monkeypatch):
    def spoiled(inputs, attend=StepInputs.attend):
        out = attend(inputs)
        out[1, 0, 4] *= factor
        return out

    monkeypatch.setattr(StepInputs, "attend", spoiled)
    ours = measure(step_case(SMALL_STEP, []))["fwd"][OURS]
    assert (ours.status, ours.ms) == ("mismatch", None)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_cache_variant_passes_its_own_check(device):
    step = SMALL_STEP
    variants = cache.paged(step) | cache.fp8(step) | cache.features(step) | cache.mixed(step, 20)
    cases = [variants_case(step, variants), cache.uneven_case(step, shortest=3, longest=300)]
    settings = replace(SETTINGS, device=torch.device(device), dtypes=["bf16"], rounds=1)
    rows = [row for case in cases for row in case.measure("cache", settings)]
    assert len(rows) == len(variants) + 1
    assert {(m.status, m.detail) for row in rows for m in row.measurements.values()} == {("ok", "")}


def test_an_fp8_cache_counts_half_the_bytes_and_is_compared_by_time(monkeypatch):
    monkeypatch.setattr(timing, "_cpu_ms", lambda call: 1.0)
    case = variants_case(SMALL_STEP, cache.fp8(SMALL_STEP))
    (row,) = case.measure("cache", replace(SETTINGS, dtypes=["fp32", "bf16"]))
    assert row.figure(BASELINE) == 2 * row.figure(OURS)
    assert row.speedup() == 1


@pytest.mark.gpu
def test_the_memory_of_attention_is_measured_and_linear():
    settings = Settings(torch.device("cuda"), ["bf16"], ["bwd"], [], rounds=1)
    cases = (dense.memory_case(Shape(1, n, n, 4, 4, 128, causal=True)) for n in (4096, 16384))
    short, longer = (next(case.measure("long", settings)).figure(OURS) for case in cases)
    assert 8 <= short < 9  # the fp32 sums of dq
    assert longer == pytest.approx(4 * short, rel=0.05)


def test_the_uneven_batch_has_the_total_of_its_baseline():
    lengths = cache.uneven_lengths(16, shortest=100, longest=100_000)
    assert (min(lengths), max(lengths)) == (100, 100_000)
    (row,) = cache.uneven_case(SMALL_STEP, shortest=3, longest=301).measure("cache", SETTINGS)
    assert row.operations == row.measurements[BASELINE].operations


@pytest.mark.gpu
def test_the_gpu_is_usable_after_a_broken_capture():
    x = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError):
        timing.captured(lambda: x.sum().item())
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    doubled = timing.captured(lambda: 2 * x)
    x.normal_()
    assert doubled().equal(2 * x)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_kind_of_mla_case_passes_its_own_check(device, tmp_path):
    cases = [
        prefill_case(SMALL_LATENTS, ["sdpa"]),
        eager_case(mla.TINY, ["sdpa"]),
        latent_step_case(3, 96, heads=5, queries=2, page_size=16),
        *([memory_case(SMALL_LATENTS)] if device == "cuda" else []),
    ]
    settings = replace(SETTINGS, device=torch.device(device), dtypes=["bf16"], rounds=1)
    report = run([Suite("mla", "", lambda _: cases)], re.compile(""), settings, tmp_path)
    measurements = [m for row in report.rows for m in row.measurements.values()]
    assert {(m.status, m.detail) for m in measurements} == {("ok", "")}
    assert all(row.figure(OURS) > 0 for row in report.rows)


def test_a_wrong_gradient_of_the_latents_is_caught(monkeypatch):
    def doubled(kv_latent, attend=attnkit.mla_attention, **arrays):
        return attend(kv_latent=2 * kv_latent - kv_latent.detach(), **arrays)

    monkeypatch.setattr(attnkit, "mla_attention", doubled)
    rows = measure(prefill_case(SMALL_LATENTS))
    assert rows["fwd"][OURS].status == "ok"
    assert re.fullmatch("d_kv_latent against fp64 is off by [^;]*", rows["bwd"][OURS].detail)


def test_memory_rows_are_shown_and_drawn_beside_timed_ones(tmp_path):
    def row(case, stage, unit, **figures):
        return Row("mla", case, "bf16", stage, unit, 1e9, {OURS: Measurement(**figures)})

    rows = [row("prefill", stage, "TFLOP/s", rounds_ms=[1.0]) for stage in ("fwd", "bwd")]
    rows.append(row("memory", "peak", "MiB", mebibytes=93.5))
    environment = {"hardware": "any", "PyTorch": "any"}
    Report(environment, "", {"mla": ""}, rows=rows).save(tmp_path / "results.json")
    assert cli.main(["--redraw", str(tmp_path / "results.json")]) == 0
    assert "|memory|93.5|" in (tmp_path / "results.md").read_text().replace(" ", "")


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_host_and_jax_cases_pass_their_own_checks(device):
    pytest.importorskip("jax_bridge")
    settings = replace(SETTINGS, device=torch.device(device), dtypes=["bf16"], rounds=1)
    cases = [*SUITES["host"].cases(settings), jax_case(Shape(2, 128, 128, 4, 2, 64, causal=True))]
    rows = [row for case in cases for row in case.measure("test", settings)]
    assert len(rows) == 4 + 2
    assert {(m.status, m.detail) for row in rows for m in row.measurements.values()} == {("ok", "")}
    assert all(row.speedup() > 0 for row in rows)


@pytest.mark.gpu
def test_a_portable_case_takes_those_kernels_and_leaves_the_others_alone(monkeypatch):
    def attend(q, k, v, attention=attnkit.attention):
        kernels.add(attnkit.explain(q, k, v).split(":")[0])
        return attention(q, k, v)

    kernels = set()
    monkeypatch.delenv("ATTNKIT_BACKEND", raising=False)
    settings = replace(SETTINGS, device=torch.device("cuda"), dtypes=["bf16"], rounds=1)
    rows = list(portable.on_portable_kernels(small_case(attend)).measure("test", settings))
    assert [row.measurements[OURS].status for row in rows] == ["ok", "ok"]
    assert kernels == {"sm80"}
    assert "ATTNKIT_BACKEND" not in os.environ


def test_host_and_jax_cases_catch_a_wrong_result(monkeypatch):
    pytest.importorskip("jax_bridge")
    attend = attnkit.attention
    monkeypatch.setattr(attnkit, "attention", lambda *x, **options: 1.01 * attend(*x, **options))
    for case in SUITES["host"].cases(SETTINGS)[0], jax_case(SMALL):
        ours = measure(case)["fwd"][OURS]
        assert (ours.status, ours.rounds_ms) == ("mismatch", [])
