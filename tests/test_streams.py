"""GPU calls follow the caller's stream, never wait for it, and can be captured."""

import pytest
import torch

import attnkit
from checking import Expected, check_attention, random_d_out
from graphs import busy_stream, capture, differentiated
from linear_cases import TUNED, draw
from targets import GPU, ONE_GPU, on


@on(GPU)
def test_inputs_that_arrive_late_on_a_side_stream(target):
    q, k, v = target.qkv(300)
    d_out = random_d_out(q, v)
    late_q, late_d_out = torch.zeros_like(q), torch.zeros_like(d_out)
    with busy_stream():
        results = differentiated(late_q.copy_(q), k, v, late_d_out.copy_(d_out), causal=True)
    Expected(q, k, v, d_out, causal=True).check(results)


@on(TUNED[:1])
@pytest.mark.parametrize("heads", [2, 40], ids=["in pieces", "whole"])
def test_a_scan_waits_for_the_state_of_the_one_before_it(target, heads, monkeypatch):
    monkeypatch.undo()  # Poisoning the outputs would put a kernel between the two.
    first, second = (draw(target, 4096, batch=1, heads=heads, only=["slope"]) for _ in range(2))
    attnkit.linear_attention(**second)  # Loading a kernel waits for the whole GPU.
    with busy_stream():
        _, state = attnkit.linear_attention(**first)
        at_once = attnkit.linear_attention(**second, state=state)
    torch.cuda.synchronize()
    afterwards = attnkit.linear_attention(**second, state=state)
    torch.testing.assert_close(at_once, afterwards, rtol=0, atol=0)


@on(ONE_GPU)
def test_calls_on_two_streams_at_once(target):
    problems = [(*target.qkv(700, heads=8), target.randn(2, 700, 8, target.dim)) for _ in range(2)]
    streams = [torch.cuda.Stream() for _ in problems]
    torch.cuda.synchronize()
    results = []
    for problem, stream in zip(problems, streams, strict=True):
        with torch.cuda.stream(stream):
            torch.cuda._sleep(10_000_000)
            results.append(differentiated(*problem, causal=True))
    torch.cuda.synchronize()
    for problem, result in zip(problems, results, strict=True):
        Expected(*problem, causal=True).check(result)


@on(ONE_GPU)
def test_streams_and_graphs_do_not_share_the_counter_that_deals_work(target):
    # Each call has more tiles than a GPU has blocks.
    problems = [target.qkv(length, batch=3, heads=16) for length in (900, 1_300, 700)]
    expected = [attnkit.attention(*problem, causal=True) for problem in problems]
    graph, replayed = capture(lambda: attnkit.attention(*problems[0], causal=True))
    results = []
    torch.cuda.synchronize()
    for replays in (True, False, False):
        with torch.cuda.stream(torch.cuda.Stream()):
            torch.cuda._sleep(10_000_000)
            for at in [0, 1, 2] * 5:
                if replays:
                    graph.replay()
                results.append((attnkit.attention(*problems[at], causal=True), expected[at]))
    torch.cuda.synchronize()
    assert all(torch.equal(*pair) for pair in [*results, (replayed, expected[0])])
    check_attention(*problems[2], causal=True)


@on(GPU)
@pytest.mark.parametrize("causal", [False, True])
def test_graph_replays_on_new_values(target, causal):
    q, k, v = target.qkv(300, 400, heads=4, kv_heads=2)
    d_out = random_d_out(q, v)
    graph, results = capture(lambda: differentiated(q, k, v, d_out, causal=causal))
    for _ in range(2):
        for array in (q, k, v, d_out):
            array.normal_()
        graph.replay()
        Expected(q, k, v, d_out, causal=causal).check(results)


@on(ONE_GPU)
def test_tensors_on_a_gpu_that_is_not_the_current_one(target):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    q, k, v = (array.to("cuda:1") for array in target.qkv(200))
    check_attention(q, k, v, causal=True)
    assert torch.cuda.current_device() == 0
    with pytest.raises(ValueError, match="k: expected device cuda:1 like q, got cuda:0"):
        attnkit.attention(q, k.to("cuda:0"), v)
