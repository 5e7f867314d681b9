"""Thread counts, concurrent callers, forks and imports."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch

import attnkit
from checking import Expected, check_attention, random_d_out
from graphs import differentiated
from processes import run_python
from targets import ONE_CPU, on


@pytest.fixture(autouse=True)
def _default_threads():
    yield
    attnkit.set_num_threads(0)


@on(ONE_CPU)
@pytest.mark.parametrize("count", [1, 2, 5])
def test_one_head_on_any_number_of_threads(target, count):
    attnkit.set_num_threads(count)
    assert attnkit.get_num_threads() == count
    check_attention(*target.qkv(700, batch=1, heads=1), causal=True)


@on(ONE_CPU)
def test_tensors_follow_the_thread_count_of_pytorch(target):
    before = torch.get_num_threads()
    torch.set_num_threads(3)
    try:
        assert "threads: 3" in attnkit.explain(*target.qkv(9))
    finally:
        torch.set_num_threads(before)


def test_other_arrays_follow_omp_num_threads_until_told_otherwise(monkeypatch):
    monkeypatch.setenv("OMP_NUM_THREADS", "5")
    script = """
import attnkit, numpy as np
q = np.ones((1, 9, 1, 4), np.float32)
for count in 0, 7, 0:
    attnkit.set_num_threads(count)
    print(attnkit.explain(q, q, q).split()[-1])
"""
    assert run_python(script) == ["5", "7", "5"]


def test_wrong_thread_counts():
    with pytest.raises(ValueError, match=r"count: expected .* got -1"):
        attnkit.set_num_threads(-1)
    with pytest.raises(TypeError, match="count: expected"):
        attnkit.set_num_threads(1.5)


@on(ONE_CPU)
def test_calls_from_several_threads_at_once(target):
    problems = [target.qkv(length) for length in (100, 200, 300, 400)]
    problems = [(q, k, v, random_d_out(q, v)) for q, k, v in problems]

    def run(problem):
        on_numpy = attnkit.attention(*(array.numpy() for array in problem[:3]), causal=True)
        return differentiated(*problem, causal=True), on_numpy

    with ThreadPoolExecutor(len(problems)) as pool:
        for problem, (results, on_numpy) in zip(problems, pool.map(run, problems), strict=True):
            Expected(*problem, causal=True).check(results)
            np.testing.assert_allclose(on_numpy, results["out"], atol=1e-5)


FORKS = """
import os, signal, numpy as np, torch
torch.set_num_threads(2)
q = torch.randn(1, 600, 4, 32)
heads_first = q.transpose(1, 2)
expected = torch.softmax(heads_first @ heads_first.mT, -1) @ heads_first
expected = expected.transpose(1, 2).numpy()

def attention_is_right():
    import attnkit
    outs = [attnkit.attention(x, x, x, scale=1.0) for x in (q, q.numpy())]
    return all(np.allclose(np.asarray(out), expected, atol=1e-4) for out in outs)

def status_of_child():
    if (child := os.fork()) == 0:
        signal.alarm(60)
        os._exit(0 if attention_is_right() else 1)
    return os.waitpid(child, 0)[1]

print(status_of_child())  # only PyTorch's threads have run
import attnkit
print(status_of_child())  # attnkit is imported but not loaded
print(attention_is_right(), status_of_child())
"""


def test_a_forked_child_does_not_hang():
    assert run_python(FORKS) == ["0", "0", "True", "0"]


def test_importing_attnkit_imports_no_framework():
    imported = set(run_python("import sys, attnkit; print(*sys.modules)"))
    assert "attnkit" in imported
    assert not imported & {"torch", "jax", "transformers", "tvm_ffi", "matplotlib"}


def test_numpy_calls_work_where_pytorch_is_not_installed():
    script = """
import sys
sys.modules["torch"] = None
import attnkit, numpy as np
ones = np.ones((1, 3, 1, 4), np.float32)
print(attnkit.attention(ones, ones, ones, mask=attnkit.masks.row_ends([0, 1, 2])).sum())
"""
    assert run_python(script) == ["8.0"]
