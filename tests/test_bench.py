"""The benchmark's runner and report, and its suites of plain attention."""

import itertools
import json
import re
from dataclasses import replace
from functools import partial

import pytest
import torch

import attnkit
from bench import cli
from bench.attention import patterns, peers
from bench.attention.cases import attention_case
from bench.case import Suite
from bench.results import OURS, Measurement, Report, Row
from bench.runner import run
from bench.suites import SUITES, dense, planning
from bench.table import markdown
from bench_cases import (
    CPU,
    SETTINGS,
    SMALL,
    SMALL_PATTERNS,
    measure,
    small_case,
)

pytestmark = pytest.mark.usefixtures("short_benchmark_rounds")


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
    assert re.fullmatch("d_k against fp64 is off by [^;]*", rows["bwd"][OURS].detail)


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


def test_implementations_take_turns_and_only_chosen_peers_run():
    turns = itertools.count()
    others = {"sdpa": peers.sdpa, "flash": peers.sdpa, "cudnn": peers.sdpa}
    case = small_case(peers=others, timer=lambda call, device: next(turns))
    (row,) = case.measure("test", replace(SETTINGS, passes=["fwd"], peers=["sdpa", "cudnn"]))
    rounds = [(name, m.rounds_ms) for name, m in row.measurements.items()]
    assert rounds == [(OURS, [2, 5]), ("sdpa", [1, 4]), ("cudnn", [0, 3])]


def test_a_peer_is_not_timed_without_the_rows_modifier_or_mask():
    mild = attention_case(patterns.dense(SMALL), modifier=lambda *_: {"softcap": 1e4})
    masked = attention_case(patterns.window(SMALL, keys=95), peers=["flash"])
    for case in mild, masked:
        assert [m.status for m in measure(case)["fwd"].values()] == ["ok", "unsupported"]


def test_a_deterministic_backward_that_varies_is_caught(monkeypatch):
    def varying(attend=attnkit.attention, **arguments):
        out = attend(**arguments)
        out.register_hook(lambda d_out: d_out * (1 + 1e-6 * torch.randn_like(d_out)))
        return out

    monkeypatch.setattr(attnkit, "attention", varying)
    assert (
        "d_q differs between calls" in measure(dense.deterministic_case(SMALL))["bwd"][OURS].detail
    )


def test_an_interrupted_run_keeps_its_finished_rows(tmp_path):
    def interrupt(**_):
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


def test_results_with_fields_of_another_version_can_be_read(tmp_path):
    path, row = tmp_path / "results.json", Row("dense", "any", "bf16", "fwd", "us")
    report = Report({}, "", {}, rows=[row])
    report.save(path)
    saved = json.loads(path.read_text())
    saved["other"] = saved["rows"][0]["other"] = None
    path.write_text(json.dumps(saved))
    assert Report.load(path) == report


def test_only_visible_pairs_count():
    problem = patterns.dense(replace(SMALL, causal=True))
    assert problem.forward_operations(CPU) == 4 * 2 * 4 * 16 * (96 * 97 // 2)


@pytest.mark.parametrize(
    "case",
    [
        *map(attention_case, SMALL_PATTERNS),
        dense.deterministic_case(replace(SMALL, causal=True)),
        dense.on_threads(small_case(), threads=1),
        *SUITES["offgrid"].cases(SETTINGS),
    ],
    ids=lambda case: case.name,
)
def test_every_kind_of_case_passes_its_own_check(case):
    faults = {m.detail for row in measure(case).values() for m in row.values()}
    assert faults == {""}


@pytest.mark.parametrize("pattern", SMALL_PATTERNS, ids=lambda pattern: pattern.name)
def test_flex_gets_the_blocks_that_pytorch_would_give_it(pattern):
    from torch.nn.attention.flex_attention import create_block_mask

    from bench.attention.flex import block_mask

    shape = pattern.shape
    expected = create_block_mask(
        lambda b, h, i, j: pattern.visible(i, j), None, None, shape.q_len, shape.k_len, CPU
    )
    actual = block_mask(pattern.visible, shape, CPU)
    for name in ("kv_num_blocks", "kv_indices", "full_kv_num_blocks", "full_kv_indices"):
        assert getattr(actual, name).equal(getattr(expected, name)), name


@pytest.mark.parametrize(
    ("tokens", "options"),
    [(70, planning.one_document), (2048, planning.documents), (70, planning.short_prefixes)],
)
def test_planning_is_timed_beside_a_call_with_the_same_results(tokens, options):
    for row in planning.planning_case("small", tokens, options).measure("planning", SETTINGS):
        for timed in row.measurements.values():
            assert (timed.status, len(timed.rounds_ms)) == ("ok", SETTINGS.rounds)


def test_planning_is_not_timed_beside_a_call_that_hides_other_keys():
    case = planning.planning_case("small", 70, lambda _: ({"causal": True}, {}))
    assert [(row[OURS].status, row[OURS].ms) for row in measure(case).values()] == [
        ("mismatch", None)
    ] * 2
