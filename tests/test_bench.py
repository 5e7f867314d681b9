"""The benchmark counts the right work, catches wrong results and reports what it measured."""

import json
import re
from dataclasses import replace
from functools import partial

import pytest
import torch

import attnkit
from attnkit._attention_call import AttentionCall
from bench import cli, decode_peers, linear_peers, patterns, peers, timing
from bench.attention_case import AttentionCase, Contest
from bench.cache_case import BASELINE, DecodeCase, VariantsCase
from bench.cache_step import Step, StepInputs
from bench.case import Settings, Suite
from bench.jax_case import JaxCase
from bench.linear_decode import LinearDecodeCase, LinearStep
from bench.linear_prefill import LinearCase, LinearInputs, LinearShape
from bench.mla_decode import LatentDecodeCase, LatentStep
from bench.mla_prefill import EagerCase, LatentShape, MemoryCase, PrefillCase
from bench.problem import Problem, Shape, causal
from bench.recorded import RecordedRates
from bench.results import OURS, Measurement, Report, Row
from bench.runner import run
from bench.suites import (
    SUITES,
    cache,
    decode,
    dense,
    deterministic,
    linear,
    masks,
    mla,
    modifiers,
    planning,
)
from bench.table import markdown
from linear_reference import recurrence, reference_linear

CPU = torch.device("cpu")
SETTINGS = Settings(CPU, dtypes=["fp32"], passes=["fwd", "bwd"], peers=cli.PEERS, rounds=2)
SMALL = Shape(2, 96, 96, 4, 2, 16)
ONE_SEQUENCE = Shape(1, 512, 512, 2, 1, 16)
SMALL_STEP = Step.decoding(3, 75, heads=6, kv_heads=2, dim=64)
SMALL_LATENTS = LatentShape(2, 96, heads=4, dim=32, rank=160, rope_dim=16)
SMALL_SCAN = LinearShape(2, 256, heads=3, dim=64)
SMALL_PATTERNS = [
    patterns.image_block(Shape(1, 256, 512, 2, 1, 16), range(40, 170), CPU),
    patterns.window(ONE_SEQUENCE, keys=3),
    patterns.documents(ONE_SEQUENCE, [0, 30, 300], packed=False, device=CPU),
    patterns.documents(ONE_SEQUENCE, [0, 30, 300], packed=True, device=CPU),
    patterns.prefix_lm(ONE_SEQUENCE, prefix=150, device=CPU),
    patterns.window_and_first(ONE_SEQUENCE, keys=100, first=4, device=CPU),
    patterns.random_blocks(ONE_SEQUENCE, size=64, share=0.6, device=CPU),
]


@pytest.fixture(autouse=True)
def _short_rounds(monkeypatch):
    monkeypatch.setattr(timing, "PAUSE_S", 0)
    monkeypatch.setattr(timing, "CPU_TIMED_MS", 1e-6)
    monkeypatch.setattr(timing, "CALLS_IN_A_ROW", 2)


def small_case(ours=attnkit.attention, **contest):
    return AttentionCase("small", lambda *_: Contest(Problem(SMALL), lambda: ours, **contest))


def measure(case):
    return {row.stage: row.measurements for row in case.measure("test", SETTINGS)}


def test_one_command_writes_table_json_and_plot_and_can_redraw_them(tmp_path):
    arguments = ["--device", "cpu", "--filter", "s256", "--dtype", "fp32", "--rounds", "1"]
    assert cli.main([*arguments, "--out", str(tmp_path)]) == 0

    report = Report.load(tmp_path / "results.json")
    assert report.complete
    assert report.environment["PyTorch"] == torch.__version__
    assert [row.stage for row in report.rows] == ["fwd", "bwd"]
    assert report.rows[1].operations == 2.5 * report.rows[0].operations == 10 * 8 * 8 * 256**2 * 64
    assert set(report.rows[0].measurements[OURS].errors) == {"out against fp64", "out against sdpa"}

    again = tmp_path / "again"
    assert cli.main(["--redraw", str(tmp_path / "results.json"), "--out", str(again)]) == 0
    assert (again / "results.md").read_text() == (tmp_path / "results.md").read_text()
    assert (again / "results.png").read_bytes().startswith(b"\x89PNG")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--filter", "no such row"], "no cpu case matches"),
        (["--filter", "("], "not a regex"),
        (["--rounds", "0"], "at least 1"),
        (["--suites", "deterministic", "--passes", "fwd"], "none of the chosen passes"),
        (["--redraw", "absent.json"], "cannot read"),
    ],
)
def test_bad_arguments_are_explained(arguments, message, tmp_path, capsys):
    with pytest.raises(SystemExit):
        cli.main(["--device", "cpu", "--out", str(tmp_path), *arguments])
    assert message in capsys.readouterr().err


def test_a_wrong_result_is_not_timed_and_fails_the_run(tmp_path, monkeypatch):
    case = small_case(partial(attnkit.attention, scale=0.26))
    monkeypatch.setitem(SUITES, "dense", Suite("dense", "", lambda _: [case]))
    arguments = ["--device", "cpu", "--suites", "dense", "--peers", "none", "--dtype", "fp32"]
    assert cli.main([*arguments, "--out", str(tmp_path)]) == 1
    ours = [row.measurements[OURS] for row in Report.load(tmp_path / "results.json").rows]
    assert [(m.status, m.ms) for m in ours] == [("mismatch", None)] * 2


@pytest.mark.parametrize("factor", [0.0, torch.nan])
def test_one_wrong_row_of_any_head_is_caught(factor):
    def spoiled(q, k, v):
        factors = torch.ones_like(q)
        factors[0, 70, 1] = factor
        return attnkit.attention(q, k, v) * factors

    rows = measure(small_case(spoiled, peers={"sdpa": peers.sdpa}))
    assert [row[OURS].status for row in rows.values()] == ["mismatch", "mismatch"]


def test_a_wrong_gradient_is_caught_under_a_right_output():
    rows = measure(small_case(lambda q, k, v: attnkit.attention(q, 2 * k - k.detach(), v)))
    assert rows["fwd"][OURS].status == "ok"
    assert re.fullmatch("dk against fp64 is off by [^;]*", rows["bwd"][OURS].detail)


def test_peers_that_cannot_run_are_shown_and_do_not_stop_the_run():
    def raising(error):
        raise error

    others = {
        "cudnn": partial(raising, NotImplementedError("too wide")),
        "flash": partial(raising, RuntimeError("out of memory")),
        "fa3": partial(raising, ModuleNotFoundError("absent")),
        "flex": partial(peers.sdpa, causal=True),
        "sdpa": peers.sdpa,
    }
    row = measure(small_case(peers=others))["bwd"]
    assert {name: (m.status, len(m.rounds_ms)) for name, m in row.items()} == {
        OURS: ("ok", 2),
        "cudnn": ("unsupported", 0),
        "flash": ("failed", 0),
        "fa3": ("not installed", 0),
        "flex": ("mismatch", 0),
        "sdpa": ("ok", 2),
    }


def test_an_interrupted_run_keeps_its_finished_rows(tmp_path):
    def interrupt(*_):
        raise KeyboardInterrupt

    suite = Suite("test", "", lambda _: [small_case(), small_case(interrupt)])
    with pytest.raises(KeyboardInterrupt):
        run([suite], re.compile(""), SETTINGS, tmp_path)
    assert len(json.loads((tmp_path / "results.json").read_text())["rows"]) == 2
    assert "did not finish" in (tmp_path / "results.md").read_text()


def test_ratios_are_against_the_fastest_peer_of_each_row():
    def row(case, **rounds_ms):
        measurements = {name: Measurement(rounds_ms=ms) for name, ms in rounds_ms.items()}
        return Row("dense", case, "bf16", "fwd", "TFLOP/s", 8e11, measurements)

    rows = [
        row("first", attnkit=[1, 2, 9], cudnn=[1], flash=[4]),
        row("second", attnkit=[0.5], cudnn=[16], flash=[4]),
    ]
    table = markdown(Report({"hardware": "any"}, "", {"dense": ""}, rows=rows)).replace(" ", "")
    assert "|first|400|800|200|0.50x|" in table
    assert "|second|1600|50|200|8.00x|" in table
    assert "|**geometricmean**|800|200|200|2.00x|" in table


def test_only_visible_pairs_count():
    assert Problem(SMALL, causal).forward_operations(CPU) == 4 * 2 * 4 * 16 * (96 * 97 // 2)


def test_recorded_rates_cover_the_gpu_rows_in_bf16_only():
    def recorded(suite, case, dtype="bf16"):
        row = Row(suite, case, dtype, "bwd", "TFLOP/s")
        RecordedRates().annotate(row)
        return row.recorded_peer

    names = {dense.case_name(*point) for point in dense.GPU_GRID}
    assert len(names) == 19
    assert all(recorded("dense", name) for name in names)
    assert not any(recorded("dense", name, "fp16") for name in names)
    fastest = [recorded("masks", pattern.name) for pattern in masks.gpu_patterns(CPU)]
    assert fastest == ["flex", "fa3", "fa3", "fa3", None, None, None]


@pytest.mark.parametrize(
    "case",
    [
        *map(masks.mask_case, SMALL_PATTERNS),
        *(modifiers.modifier_case(name, SMALL) for name in modifiers.MODIFIERS),
        deterministic.deterministic_case(SMALL, is_causal=True),
    ],
    ids=lambda case: case.name,
)
def test_every_kind_of_case_passes_its_own_check(case):
    faults = {m.detail for row in measure(case).values() for m in row.values()}
    assert faults == {""}


@pytest.mark.parametrize("pattern", SMALL_PATTERNS, ids=lambda pattern: pattern.name)
def test_flex_gets_the_blocks_that_pytorch_would_give_it(pattern):
    from torch.nn.attention.flex_attention import create_block_mask

    from bench.flex import block_mask

    shape = pattern.shape
    expected = create_block_mask(
        lambda b, h, i, j: pattern.visible(i, j), None, None, shape.q_len, shape.k_len, CPU
    )
    actual = block_mask(pattern.visible, shape, CPU)
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        assert getattr(actual, name).equal(getattr(expected, name)), name


def test_planning_plans_afresh_on_every_timed_call(monkeypatch):
    plans = []
    make_plan = AttentionCall._make_plan
    monkeypatch.setattr(timing, "HOST_CALLS", 3)
    monkeypatch.setattr(
        AttentionCall,
        "_make_plan",
        lambda *arguments: plans.append(make_plan(*arguments)) or plans[-1],
    )
    host = measure(planning.PlanningCase(SMALL_PATTERNS[0]))["host"][OURS]
    assert (host.status, len(host.rounds_ms)) == ("ok", SETTINGS.rounds)
    assert len(plans) == 1 + 3 * SETTINGS.rounds


def test_byte_counts_reproduce_the_recorded_decode_rates():
    recorded_ms = [0.02307, 0.1882, 0.1012, 0.6884]
    for step, ms in zip(decode.GPU_GRID, recorded_ms, strict=True):
        timed = {OURS: Measurement(rounds_ms=[ms])}
        row = Row(
            "decode", str(step), "bf16", "fwd", "GB/s", step.cache_bytes(torch.bfloat16), timed
        )
        RecordedRates().annotate(row)
        assert row.speedup_over_recorded() == pytest.approx(1, abs=1e-3)


def test_a_peer_is_timed_in_its_fastest_right_form(monkeypatch):
    def forms(inputs):
        slow, quick = decode_peers.sdpa(inputs).values()
        costs.update({slow: 2.0, quick: 1.0})
        return {"wrong": lambda: 2 * quick(), "raises": lambda: 1 / 0, "slow": slow, "quick": quick}

    costs = {}
    monkeypatch.setattr(timing, "_cpu_ms", lambda call: costs.get(call, 0.5))
    others = {"sdpa": forms, "flash": lambda _: {"raises": lambda: 1 / 0}, "fa3": lambda _: 1 / 0}
    row = measure(DecodeCase(SMALL_STEP, others))["fwd"]
    assert [m.status for m in row.values()] == ["ok", "ok", "failed", "failed"]
    assert (row["sdpa"].form, row["sdpa"].ms) == ("quick (2 of 4 forms ran)", 1.0)


@pytest.mark.parametrize("factor", [0.9, torch.nan])
def test_one_wrong_head_of_a_decode_step_is_caught(factor, monkeypatch):
    def spoiled(inputs, attend=StepInputs.attend):
        out = attend(inputs)
        out[1, 0, 4] *= factor
        return out

    monkeypatch.setattr(StepInputs, "attend", spoiled)
    ours = measure(DecodeCase(SMALL_STEP, {}))["fwd"][OURS]
    assert (ours.status, ours.ms) == ("mismatch", None)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_cache_variant_passes_its_own_check(device):
    step = SMALL_STEP
    variants = cache.paged(step) | cache.fp8(step) | cache.features(step) | cache.mixed(step, 20)
    cases = [VariantsCase(step, variants), cache.uneven_case(step, shortest=3, longest=300)]
    settings = replace(SETTINGS, device=torch.device(device), dtypes=["bf16"], rounds=1)
    rows = [row for case in cases for row in case.measure("cache", settings)]
    assert len(rows) == len(variants) + 1
    assert {(m.status, m.detail) for row in rows for m in row.measurements.values()} == {("ok", "")}


def test_an_fp8_cache_counts_half_the_bytes_and_is_compared_by_time(monkeypatch):
    monkeypatch.setattr(timing, "_cpu_ms", lambda call: 1.0)
    case = VariantsCase(SMALL_STEP, cache.fp8(SMALL_STEP))
    (row,) = case.measure("cache", replace(SETTINGS, dtypes=["fp32", "bf16"]))
    assert row.figure(BASELINE) == 2 * row.figure(OURS)
    assert row.speedup() == 1


def test_the_uneven_batch_has_the_total_of_its_baseline():
    case = cache.SUITE.cases(replace(SETTINGS, device=torch.device("cuda")))[-1]
    (uneven,) = case.variants.values()
    assert (min(uneven.lengths), max(uneven.lengths)) == (100, 100_000)
    assert len(set(case.baseline.lengths)) == 1
    assert sum(uneven.lengths) == sum(case.baseline.lengths)


@pytest.mark.gpu
def test_the_gpu_is_usable_after_a_broken_capture():
    x = torch.ones(4, device="cuda")
    with pytest.raises(RuntimeError):
        timing.captured(lambda: x.sum().item())
    assert torch.cuda.current_stream() == torch.cuda.default_stream()
    doubled = timing.captured(lambda: 2 * x)
    x.normal_()
    assert doubled().equal(2 * x)


def test_mla_work_reproduces_the_eight_recorded_rates():
    gpu, rows = replace(SETTINGS, device=torch.device("cuda")), []

    def add(name, stage, unit, work, ms):
        rows.append(
            Row("mla", name, "bf16", stage, unit, work, {OURS: Measurement(rounds_ms=[ms])})
        )

    for step, ms in zip(mla.GPU_STEPS, [0.2224, 0.2533, 0.4428, 0.07434], strict=True):
        case = LatentDecodeCase(step)
        add(case.name, *case.work(torch.bfloat16, gpu), ms)
    for shape, forward_ms, backward_ms in [(mla.LONG, 3.443, 10.57), (mla.SHORT, 0.1526, 0.5156)]:
        name, work = PrefillCase(shape, {}).name, shape.forward_operations
        add(name, "fwd", "TFLOP/s", work, forward_ms)
        add(name, "bwd", "TFLOP/s", 2.5 * work, backward_ms)
    for row in rows:
        RecordedRates().annotate(row)
        assert row.speedup_over_recorded() == pytest.approx(1, abs=2e-3)
    report = Report({"hardware": "any"}, "", {"mla": ""}, rows=rows)
    assert "mla, geometric mean of all 8 recorded rows: 1.00x" in markdown(report)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_kind_of_mla_case_passes_its_own_check(device, tmp_path):
    cases = [
        PrefillCase(SMALL_LATENTS, mla.SDPA),
        EagerCase(mla.TINY, mla.SDPA),
        LatentDecodeCase(LatentStep(3, 96, heads=5, queries=2, page_size=16)),
        *([MemoryCase(SMALL_LATENTS)] if device == "cuda" else []),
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
    rows = measure(PrefillCase(SMALL_LATENTS, {}))
    assert rows["fwd"][OURS].status == "ok"
    assert re.fullmatch("kv_latent against fp64 is off by [^;]*", rows["bwd"][OURS].detail)


def test_memory_rows_are_shown_and_drawn_beside_timed_ones(tmp_path):
    def row(case, stage, unit, **figures):
        return Row("mla", case, "bf16", stage, unit, 1e9, {OURS: Measurement(**figures)})

    rows = [row("prefill", stage, "TFLOP/s", rounds_ms=[1.0]) for stage in ("fwd", "bwd")]
    rows.append(row("memory", "peak", "MiB", mebibytes=93.5))
    environment = {"hardware": "any", "PyTorch": "any"}
    Report(environment, "", {"mla": ""}, rows=rows).save(tmp_path / "results.json")
    assert cli.main(["--redraw", str(tmp_path / "results.json")]) == 0
    assert "|memory|93.5|" in (tmp_path / "results.md").read_text().replace(" ", "")


def test_linear_byte_counts_reproduce_the_eight_recorded_rates():
    cases = linear.SUITE.cases(replace(SETTINGS, device=torch.device("cuda")))
    work = [
        (case.name, stage, case.shape.bytes_moved(stage, torch.bfloat16))
        for case in cases[:3]
        for stage in ("fwd", "bwd")
    ]
    work += [(case.name, "step", case.step.bytes_moved) for case in cases[3:5]]
    recorded_ms = [0.938, 3.406, 0.713, 1.716, 0.2756, 1.127, 0.7399, 0.0375]
    for (name, stage, moved), ms in zip(work, recorded_ms, strict=True):
        row = Row("linear", name, "bf16", stage, "GB/s", moved, {OURS: Measurement(rounds_ms=[ms])})
        RecordedRates().annotate(row)
        assert row.speedup_over_recorded() == pytest.approx(1, abs=2e-3)


@pytest.mark.parametrize("gated", [False, True])
def test_every_form_of_chunked_pytorch_equals_the_recurrence(gated):
    inputs = LinearInputs(LinearShape(2, 384, 3, 4, gated), torch.float64, CPU)
    arrays = {name: x.double() for name, x in (inputs.trained | inputs.fixed).items()}
    expected, _ = reference_linear(recurrence, **arrays)
    for scan in linear_peers.CHUNKED_FORMS.values():
        torch.testing.assert_close(scan(**arrays), expected, rtol=0, atol=1e-10)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_kind_of_linear_case_passes_its_own_check(device):
    peer = "torch" if device == "cpu" else None
    cases = [
        LinearCase(SMALL_SCAN, peer, dtype="fp32"),
        LinearCase(replace(SMALL_SCAN, gated=True), peer),
        LinearDecodeCase(LinearStep(5, heads=3, dim=64), "torch"),
    ]
    settings = replace(SETTINGS, device=torch.device(device), dtypes=["bf16"], rounds=1)
    rows = [row for case in cases for row in case.measure("linear", settings)]
    assert [row.dtype for row in rows] == ["fp32"] * 2 + ["bf16"] * 3
    assert {(m.status, m.detail) for row in rows for m in row.measurements.values()} == {("ok", "")}


def test_a_wrong_gradient_of_the_gates_is_caught(monkeypatch):
    def doubled(log_gate, attend=attnkit.linear_attention, **arrays):
        return attend(log_gate=2 * log_gate - log_gate.detach(), **arrays)

    monkeypatch.setattr(attnkit, "linear_attention", doubled)
    rows = measure(LinearCase(replace(SMALL_SCAN, gated=True)))
    assert rows["fwd"][OURS].status == "ok"
    assert re.fullmatch("d_log_gate against fp64 is off by [^;]*", rows["bwd"][OURS].detail)


def test_a_step_that_leaves_its_states_unchanged_is_caught(monkeypatch):
    def on_a_copy(q, k, v, states, slots, slope, decode=attnkit.linear_attention_decode):
        return decode(q, k, v, states.clone(), slots, slope=slope)

    monkeypatch.setattr(attnkit, "linear_attention_decode", on_a_copy)
    ours = measure(LinearDecodeCase(LinearStep(5, heads=3, dim=8), "torch"))["step"][OURS]
    assert re.fullmatch("states against fp64 is off by [^;]*", ours.detail)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_host_and_jax_cases_pass_their_own_checks(device):
    pytest.importorskip("jax_bridge")
    settings = replace(SETTINGS, device=torch.device(device), dtypes=["bf16"], rounds=1)
    cases = [*SUITES["host"].cases(settings), JaxCase("small", Shape(2, 128, 128, 4, 2, 64), True)]
    rows = [row for case in cases for row in case.measure("test", settings)]
    assert len(rows) == 4 + 2
    assert {(m.status, m.detail) for row in rows for m in row.measurements.values()} == {("ok", "")}
    assert all(row.speedup() > 0 for row in rows)


def test_host_and_jax_cases_catch_a_wrong_result(monkeypatch):
    pytest.importorskip("jax_bridge")
    attend = attnkit.attention
    monkeypatch.setattr(attnkit, "attention", lambda *x, **options: 1.01 * attend(*x, **options))
    for case in SUITES["host"].cases(SETTINGS)[0], JaxCase("small", SMALL, True):
        ours = measure(case)["fwd"][OURS]
        assert (ours.status, ours.rounds_ms) == ("mismatch", [])
