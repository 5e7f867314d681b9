"""Times calls against each other."""

import importlib
import statistics
import time
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Generic, TypeVar

import torch

from bench.case import Settings

# Bursts are short and far apart because a GPU under sustained load lowers its clocks.
PAUSE_S = 0.1
GPU_WARM_UP_MS = 5
GPU_TIMED_MS = 25
CPU_TIMED_MS = 150
HOST_CALLS = 50
CALLS_IN_A_ROW = 300
# What do_bench writes to flush L2, and about how long that takes.
_FLUSH_BYTES, _FLUSH_MS = 256 << 20, 0.1

Call = Callable[[], object]
# One round: the milliseconds that a call takes.
Timer = Callable[[Call, torch.device], float]
Result = TypeVar("Result")


def describe_method(settings: Settings) -> str:
    one_round = (
        f"triton.testing.do_bench ({GPU_WARM_UP_MS} ms warm-up, {GPU_TIMED_MS} ms timed, "
        "L2 flushed, median call)"
        if settings.on_gpu
        else f"at least {CPU_TIMED_MS} ms of calls (wall clock, median call)"
    )
    return (
        f"Each time is the median of {settings.rounds} interleaved round(s) of {one_round}, with a "
        f"{PAUSE_S} s pause before each. Unless a suite says otherwise, every implementation "
        "reads the same random normal [batch, seq, heads, dim] tensors. FLOP/s count visible pairs "
        "only. The backward is timed alone, through autograd, and counts 2.5 times the forward."
    )


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def interleaved_rounds(
    calls: Mapping[str, Call], settings: Settings, timer: Timer
) -> dict[str, list[float]]:
    """Milliseconds for each call in each round. Taking turns spreads any drift over all of them."""
    rounds: dict[str, list[float]] = {name: [] for name in calls}
    for _ in range(settings.rounds):
        for name, call in calls.items():
            rounds[name].append(timer(call, settings.device))
    return rounds


def fastest(calls: Mapping[str, Call], device: torch.device) -> str:
    """The winner of one round without pauses: enough to choose by, and not reported."""
    return min(calls, key=lambda name: _device_ms(calls[name], device))


def burst_ms(call: Call, device: torch.device) -> float:
    _pause(device)
    return _device_ms(call, device)


def wall_clock_burst_ms(call: Call, device: torch.device) -> float:
    """For a call that waits for work on a stream of its own."""
    _pause(device)
    return _cpu_ms(call)


def flushed_ms(
    call: Call, device: torch.device, during: Callable[[], AbstractContextManager[object]]
) -> float:
    """Like `burst_ms` on a GPU, but inside `during` it waits for no stream but its own."""
    filler = torch.empty(_FLUSH_BYTES // 4, dtype=torch.int32, device=device)

    def median_ms(calls: int) -> float:
        spans = [(_event(), _event()) for _ in range(calls)]
        for start, end in spans:
            filler.zero_()
            start.record()
            call()
            end.record()
        spans[-1][1].synchronize()
        return float(statistics.median(start.elapsed_time(end) for start, end in spans))

    _pause(device)
    # A first call may load a kernel or allocate, and either may wait for the whole device.
    calls = round(GPU_TIMED_MS / (median_ms(2) + _FLUSH_MS))
    with during():
        return median_ms(max(calls, 3))


def host_ms(call: Call, device: torch.device) -> float:
    """How long `call` keeps the host busy, when no earlier GPU work holds it up."""
    times = []
    for _ in range(HOST_CALLS):
        synchronize(device)
        times.append(_wall_ms(call))
    return statistics.median(times)


def back_to_back_ms(call: Call, device: torch.device) -> float:
    """The wall-clock time for each of many calls: the host's or the device's, whichever is more."""
    synchronize(device)
    start = time.perf_counter()
    for _ in range(CALLS_IN_A_ROW):
        call()
    synchronize(device)
    return (time.perf_counter() - start) * 1e3 / CALLS_IN_A_ROW


@dataclass(frozen=True)
class _Replay(Generic[Result]):
    graph: torch.cuda.CUDAGraph
    result: Result
    source: Call  # owns the arrays that the graph reads

    def __call__(self) -> Result:
        self.graph.replay()
        return self.result


def captured(call: Callable[[], Result]) -> Callable[[], Result]:
    """Replays the GPU work of `call` from a CUDA graph, without its host time."""
    try:
        return _capture(call)
    except Exception:
        # A broken capture leaves PyTorch's random generator unusable until another one ends.
        _capture(lambda: torch.zeros(1, device="cuda"))
        raise


def _capture(call: Callable[[], Result]) -> _Replay[Result]:
    # torch.cuda.graph would stay on its own stream after a broken capture.
    graph = torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        graph.capture_begin()
        try:
            result = call()
        finally:
            graph.capture_end()
    torch.cuda.synchronize()
    return _Replay(graph, result, call)


def _event() -> torch.cuda.Event:
    return torch.cuda.Event(enable_timing=True)


def _pause(device: torch.device) -> None:
    synchronize(device)
    time.sleep(PAUSE_S)


def _device_ms(call: Call, device: torch.device) -> float:
    return _gpu_ms(call) if device.type == "cuda" else _cpu_ms(call)


def _gpu_ms(call: Call) -> float:
    # CPU builds of PyTorch come without Triton.
    do_bench = importlib.import_module("triton.testing").do_bench
    return float(do_bench(call, warmup=GPU_WARM_UP_MS, rep=GPU_TIMED_MS, return_mode="median"))


def _cpu_ms(call: Call) -> float:
    times: list[float] = []
    while sum(times) < CPU_TIMED_MS:
        times.append(_wall_ms(call))
    return statistics.median(times)


def _wall_ms(call: Call) -> float:
    start = time.perf_counter()
    call()
    return (time.perf_counter() - start) * 1e3
