"""`python -m attnkit`. tests/test_install.py runs it with NumPy alone."""

import os
import re
import subprocess
import sys
from collections import defaultdict
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
import torch

import attnkit
from attnkit import _self_check
from attnkit.__main__ import main
from attnkit._trials import TRIALS
from targets import Target

NOT_NATIVE = {"compat", "masks", "route_sdpa", "scaled_dot_product_attention"}
OPERATIONS = [
    name
    for name in attnkit.__all__
    if name not in NOT_NATIVE and not name.startswith("explain") and not name.endswith("threads")
]


def run(capsys):
    """The exit status, the rows of each label in order, and the last line."""
    status = main([])
    lines = capsys.readouterr().out.splitlines()
    rows = defaultdict(list)
    for line in lines:
        if line.startswith("  "):
            rows[line[:24].strip()].append(line[25:])
    return status, dict(rows), lines[-1]


def all_pass(rows):
    return len(rows) == len(TRIALS) and all(row.startswith("ok") for row in rows)


def check_only(monkeypatch, *frameworks):
    kept = {name: _self_check._FRAMEWORKS[name] for name in frameworks}
    monkeypatch.setattr(_self_check, "_FRAMEWORKS", kept)


def test_it_reports_the_build_and_passes(capsys, monkeypatch):
    monkeypatch.setenv("ATTNKIT_CPU_ISA", "generic")
    status, rows, last = run(capsys)
    assert (status, last) == (0, "OK")
    assert Path(*rows["library"]).is_file()
    assert rows["numpy"] == [np.__version__]
    assert rows["instruction set"] == rows["ATTNKIT_CPU_ISA"] == ["generic"]
    assert rows["threads"] == [str(attnkit.get_num_threads())]
    if not rows["CUDA"][0].startswith("not in this build"):
        assert re.fullmatch(r"\d+\.\d+, with code for (sm_\d+a?(, |$))*(PTX)?", *rows["CUDA"])
        assert ("cuda:0" in rows) != ("GPUs" in rows)
    for framework in filter(find_spec, ("numpy", "torch", "jax")):
        assert all_pass(rows[f"{framework} cpu float32"])
        for trial, row in zip(TRIALS, rows[f"{framework} cpu float32"], strict=True):
            assert ("(cpu generic" in row) == (trial.explain is not None)


@pytest.mark.gpu
def test_it_checks_both_kinds_of_kernel_on_a_gpu(capsys):
    status, rows, _ = run(capsys)
    assert status == 0
    gpu = torch.cuda.get_device_properties(0)
    assert rows["cuda:0"] == [f"{gpu.name}, compute capability {gpu.major}.{gpu.minor}"]
    for dtype, kernel in ("float16", Target("cuda", "fp16", 64).family), ("float32", "sm80"):
        assert all_pass(rows[f"torch cuda:0 {dtype}"])
        assert f"({kernel}" in rows[f"torch cuda:0 {dtype}"][0]


def test_right_fp16_results_pass_the_limit_that_gpus_get(capsys, monkeypatch):
    as_a_gpu = _self_check._Place("cpu", on_gpu=True, upload=np.asarray)
    monkeypatch.setattr(_self_check, "_FRAMEWORKS", {"numpy": lambda: [as_a_gpu]})
    assert all_pass(run(capsys)[1]["numpy cpu float16"])


def spoil(array, factor):
    if array.dtype.kind == "i":
        array.flat[0] += 1
    else:
        array *= factor


GRADIENTS = [
    *(("attention_backward", index) for index in range(3)),
    ("delta_attention_backward", 4),
]


@pytest.mark.parametrize(
    ("name", "index", "factor"),
    [
        *((name, 0, 1.001) for name in OPERATIONS if (name, 0) not in GRADIENTS),
        *((*gradient, factor) for gradient in GRADIENTS for factor in (1.001, float("nan"))),
        ("mla_attention_backward", 5, 1.001),
    ],
)
def test_one_wrong_result_of_any_operation_fails_it(capsys, monkeypatch, name, index, factor):
    operation, calls = getattr(attnkit, name), []

    def wrong(*arrays, **options):
        result = operation(*arrays, **options)
        written = arrays if result is None else result if isinstance(result, tuple) else [result]
        spoil(written[index], factor)
        calls.append(name)
        return result

    check_only(monkeypatch, "numpy")
    monkeypatch.setattr(attnkit, name, wrong)
    status, rows, last = run(capsys)
    assert (status, last) == (1, "FAILED")
    # No trial calls an operation twice, so each one that called it has failed.
    assert sum(row.startswith("FAILED, error") for row in rows["numpy cpu float32"]) == len(calls)


def test_an_error_in_one_framework_leaves_the_others_checked(capsys, monkeypatch):
    explain = attnkit.explain

    def explain_tensors(q, *arrays, **options):
        if isinstance(q, np.ndarray):
            raise RuntimeError("out of order")
        return explain(q, *arrays, **options)

    check_only(monkeypatch, "numpy", "torch")
    monkeypatch.setattr(attnkit, "explain", explain_tensors)
    status, rows, _ = run(capsys)
    assert status == 1
    assert rows["numpy cpu float32"][0] == "FAILED, RuntimeError: out of order"
    assert all_pass(rows["torch cpu float32"])


def test_a_bad_setting_is_named(capsys, monkeypatch):
    monkeypatch.setenv("ATTNKIT_CPU_ISA", "mmx")
    status, _, last = run(capsys)
    assert status == 1
    assert last.startswith("FAILED: ValueError: ATTNKIT_CPU_ISA: expected")


def test_a_missing_library_is_named(tmp_path):
    missing = tmp_path / "missing.so"
    settings = {"ATTNKIT_LIBRARY": str(missing), "PYTHONPATH": os.pathsep.join(sys.path)}
    result = subprocess.run(
        [sys.executable, "-m", "attnkit"], env=os.environ | settings, capture_output=True, text=True
    )
    assert (result.returncode, result.stderr) == (1, "")
    assert f"attnkit {attnkit.__version__}" in result.stdout
    assert f"native library is not at {missing}" in result.stdout
