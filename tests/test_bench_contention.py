"""The benchmark's suite of kernels beside one that holds some of the SMs."""

import re
from contextlib import nullcontext
from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from bench import cli
from bench.attention import peers
from bench.attention.problem import Shape
from bench.cache.cases import step_case
from bench.case import FORWARD, Suite
from bench.contention import cases, holder, kernel
from bench.results import OURS
from bench.runner import run
from bench.suites.contention import beside_cudnn
from bench_cases import SETTINGS, SMALL_STEP, small_case

pytestmark = pytest.mark.usefixtures("short_benchmark_rounds")

GPU = torch.device("cuda")


def pretend(monkeypatch, held_ms):
    """Every call takes 2 ms alone, and beside the holder what `held_ms` returns."""

    def flushed_ms(call, device, during):
        call()
        return 2.0 if during is nullcontext else held_ms()

    monkeypatch.setattr(cases, "flushed_ms", flushed_ms)
    monkeypatch.setattr(cases, "_holder_of", lambda _: SimpleNamespace(holding=None))


def test_each_pass_is_shown_alone_held_and_as_a_slowdown(monkeypatch, tmp_path):
    pretend(monkeypatch, lambda: 3.0)
    chosen = [
        cases.contended("dense", small_case(peers={"sdpa": peers.sdpa})),
        cases.contended("decode", step_case(SMALL_STEP, ["sdpa"])),
    ]
    report = run([Suite("contention", "", lambda _: chosen)], re.compile(""), SETTINGS, tmp_path)
    assert [(row.stage, row.figure(OURS), row.figure("sdpa")) for row in report.rows] == [
        ("alone", 2000, 2000),
        ("held", 3000, 3000),
        ("slowdown", 1.5, 1.5),
    ] * 3
    assert cli.main(["--redraw", str(tmp_path / "results.json")]) == 0
    assert "|densesmallbwd|1.5|1.5|\n" in (tmp_path / "results.md").read_text().replace(" ", "")


def test_a_peer_that_outlasts_the_holder_loses_only_its_own_figure(monkeypatch):
    def held_ms():
        if not turns:
            turns.append("the peer goes first")
            raise RuntimeError("did not end")
        return 3.0

    turns = []
    pretend(monkeypatch, held_ms)
    case = cases.contended("dense", small_case(peers={"sdpa": peers.sdpa}), FORWARD)
    alone, _, slowdown = case.measure("test", SETTINGS)
    assert (alone.figure("sdpa"), slowdown.measurements["sdpa"].status) == (2000, "failed")
    assert slowdown.figure(OURS) == 1.5


@pytest.mark.skipif(not torch.version.cuda, reason="needs PyTorch's NVRTC")
def test_the_holder_compiles():
    assert kernel.cubin_of(holder.SOURCE, (9, 0)).startswith(b"\x7fELF")


@pytest.mark.gpu
def test_the_holder_keeps_other_blocks_off_its_sms():
    source = """extern "C" __global__ void mark(int* used) {
      int sm;
      asm volatile("mov.u32 %0, %%smid;" : "=r"(sm));
      used[sm] = 1;
      __nanosleep(100000);
    }"""
    mark = kernel.WholeSmKernel(source, "mark")
    used = torch.zeros(1024, dtype=torch.int32, device=GPU)
    with holder.Holder(GPU).holding() as held:
        mark.launch(2048, torch.cuda.current_stream(), used.data_ptr())
        free = {sm for sm, flag in enumerate(used.tolist()) if flag}
    assert not free & held
    assert len(free) == torch.cuda.get_device_properties(GPU).multi_processor_count - 8


@pytest.mark.gpu
def test_the_holder_ends_by_itself_and_says_so(monkeypatch):
    monkeypatch.setattr(holder, "LIMIT_S", 0.2)
    with pytest.raises(RuntimeError, match="did not end"), holder.Holder(GPU).holding():
        torch.cuda.synchronize()


@pytest.mark.gpu
def test_attention_is_timed_beside_the_holder():
    settings = replace(SETTINGS, device=GPU, dtypes=["bf16"], rounds=1)
    rows = list(beside_cudnn("dense", Shape(2, 1024, 1024, 8, 8, 64)).measure("test", settings))
    assert {(m.status, m.detail) for row in rows for m in row.measurements.values()} == {("ok", "")}
    assert all(row.figure(OURS) > 0 for row in rows)
