import os

# Spinning threads starve one another when test processes share the cores.
os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")

import random
import secrets
import zlib

import numpy as np
import pytest
import torch
from hypothesis import HealthCheck, settings

import poison
from bench import timing
from targets import has_hopper_kernels

# Fresh inputs on every run; a failure prints the setting that repeats it.
RUN_SEED = int(os.environ.get("ATTNKIT_TEST_SEED") or secrets.randbits(31))

settings.register_profile(
    "attnkit", deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("attnkit")


def pytest_addoption(parser):
    parser.addoption(
        "--random-calls", type=int, default=200, help="how many calls test_random_calls.py draws"
    )


def pytest_configure(config):
    if "PYTEST_XDIST_WORKER" in os.environ:
        torch.set_num_threads(2)


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if not torch.cuda.is_available() or torch.cuda.get_device_capability() < (8, 0):
        pytest.skip("needs a GPU of compute capability 8.0 or later")
    if item.get_closest_marker("hopper") and not has_hopper_kernels():
        pytest.skip("tests a kernel for Hopper")


@pytest.fixture(autouse=True)
def seed(request):
    print(f"repeat with ATTNKIT_TEST_SEED={RUN_SEED}")
    value = zlib.crc32(request.node.nodeid.encode(), RUN_SEED)
    random.seed(value)
    np.random.seed(value)
    torch.manual_seed(value)
    return value


@pytest.fixture
def target(request, monkeypatch):
    """The backend, dtype and head dimension that `targets.on` chose, with poisoned outputs."""
    request.param.select(monkeypatch)
    poison.poison_outputs(monkeypatch)
    yield request.param
    # Several test processes may share one GPU.
    if request.param.on_gpu and torch.cuda.memory_reserved() > 2**30:
        torch.cuda.empty_cache()


@pytest.fixture
def threads():
    """Sets how many threads CPU calls may use, whatever the number of cores."""
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


@pytest.fixture
def short_benchmark_rounds(monkeypatch):
    monkeypatch.setattr(timing, "PAUSE_S", 0)
    monkeypatch.setattr(timing, "CPU_TIMED_MS", 1e-6)
    monkeypatch.setattr(timing, "CALLS_IN_A_ROW", 2)
