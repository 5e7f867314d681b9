"""The indexer on every backend."""

import random

import pytest
import torch

import attnkit
import poison
import targets
from fences import fences
from graphs import busy_stream, capture
from layouts import in_random_layout
from targets import Target, on
from top_keys_cases import UNWRITTEN, check_top_keys, draw, draw_packed, exact_scores, judge, run

HOPPER = [Target("cuda", "bf16", 128), Target("cuda", "fp16", 40)]
GENERAL = [Target("sm80", "bf16", 128), Target("cuda", "fp32", 37)]
EACH_KERNEL = [Target("cpu", "bf16", 72), Target("generic", "fp64", 17), *HOPPER, *GENERAL]


@pytest.fixture(autouse=True)
def unwritten_outputs(target, monkeypatch):
    poison.change_outputs(
        monkeypatch, lambda x: x.fill_(UNWRITTEN) if x.dtype == torch.int32 else x
    )


@on([*targets.EVERY, Target("cuda", "fp32", 576)])
def test_every_backend(target):
    check_top_keys(*draw(target, 75, 203, heads=5), 20)
    check_top_keys(*draw(target, 33, 130, heads=8, whole=True), 17, causal=False, exact=True)


@on(EACH_KERNEL)
@pytest.mark.parametrize("heads", [1, 4, 12, 32, 64, 70, 128, 136])
def test_head_counts_under_few_and_many_queries(target, heads):
    for q_len in 1, 2, 37:
        check_top_keys(*draw(target, q_len, 700, batch=3, heads=heads, whole=True), 90, exact=True)


@on(EACH_KERNEL)
@pytest.mark.parametrize("causal", [False, True])
def test_lengths_and_counts(target, causal):
    lengths = (0, 9), (9, 0), (1, 1), (64, 64), (130, 65), (65, 129)
    for (q_len, k_len), count in [(x, n) for x in lengths for n in (0, 1, 64, 65, 600)]:
        check_top_keys(*draw(target, q_len, k_len, whole=True), count, causal=causal, exact=True)
    assert run(*draw(target, 5, 9, batch=0), 3, causal=causal).numel() == 0


@on(EACH_KERNEL)
@pytest.mark.parametrize("whole", [False, True])
def test_a_few_queries_over_many_keys(target, whole, threads):
    threads(3)
    check_top_keys(*draw(target, 2, 20011, heads=16, whole=whole), 2048, exact=whole)


@on([Target("cpu", "fp32", 8), *HOPPER, GENERAL[0]])
def test_more_scores_than_are_kept_at_once(target, threads):
    threads(3)
    q_len, k_len = (600, 70000) if target.on_gpu else (130, 17000)
    check_top_keys(*draw(target, q_len, k_len, heads=2, whole=True), 100, exact=True)


@on(EACH_KERNEL)
def test_equal_keys_tie_wherever_they_lie(target):
    q, k, weights = draw(target, 9, 1, heads=24)
    found = run(q, k.expand(-1, 9000, -1).contiguous(), weights, 70)
    assert (found == torch.arange(70, device=target.device)).all()


@on(EACH_KERNEL)
def test_negative_weights_prefer_the_lowest_products(target):
    q, k, weights = draw(target, 20, 300, heads=2, whole=True)
    check_top_keys(q, k, -weights.abs(), 40, exact=True)
    check_top_keys(q.abs(), k.abs(), -weights.abs() - 1, 40, exact=True)


@on(EACH_KERNEL)
def test_scores_that_differ_only_in_their_last_bits(target):
    q, k, weights = (x.zero_() for x in draw(target, 3, 1000, heads=1))
    q[..., :3], weights[:] = q.new_tensor([4096, 64, 1]), 1
    k[..., 0], k[..., 1:3] = 2048, target.randint(0, 64, 2, 1000, 2)
    check_top_keys(q, k, weights, 333, exact=True)


@on(EACH_KERNEL)
def test_nan_is_the_highest_score_and_stays_in_its_place(target):
    q, k, weights = draw(target, 40, 200, heads=3, whole=True)
    k[0, 77, 1] = k[0, 199, 0] = q[1, 5, 2, 0] = weights[1, 9, 1] = torch.nan
    found = check_top_keys(q, k, weights, 8, exact=True)
    assert (found[0, 0] == 77).any(1).all()
    assert (found[0, 0] == 199).any(1).tolist() == [False] * 39 + [True]
    assert found[1, 0, [5, 9]].tolist() == [list(range(8))] * 2


@on(EACH_KERNEL)
def test_any_strides(target):
    for _ in range(8):
        arrays = draw(target, 21, 150, heads=3, whole=True)
        check_top_keys(*map(in_random_layout, arrays), 11, exact=True)
    q, k, weights = arrays
    shared = q[:, :, :1].expand_as(q), k[:1].expand_as(k), weights[:1, :1].expand_as(weights)
    check_top_keys(*shared, 11, exact=True)


@on(EACH_KERNEL)
@pytest.mark.parametrize("dtype", targets.DTYPES.values())
def test_weights_have_a_dtype_of_their_own(target, dtype):
    q, k, weights = draw(target, 10, 100)
    check_top_keys(q, k, target.randn(*weights.shape, dtype=dtype), 30)


@on(EACH_KERNEL)
@pytest.mark.parametrize("heads", [3, 64])
@pytest.mark.parametrize("causal", [False, True])
def test_packed(target, heads, causal):
    mixed = [3, 0, 70, 1, 1, 5, 20], [300, 50, 70, 1100, 0, 2, 65]
    steps = [1] * 9, [random.randrange(900) for _ in range(9)]
    for lengths in mixed, steps:
        arrays, offsets = draw_packed(target, *lengths, heads=heads, whole=True)
        check_top_keys(*arrays, 16, causal=causal, exact=True, **offsets)


@on(EACH_KERNEL)
def test_tokens_outside_every_sequence_select_nothing_and_are_not_selected(target):
    (q, k, weights), _ = draw_packed(target, [150], [150], whole=True)
    q[:7] = k[:7] = q[137:] = k[137:] = torch.nan
    for offsets in target.offsets([30, 100], first=7), target.indices([9], torch.int64):
        check_top_keys(q, k, weights, 5, cu_seqlens_q=offsets, exact=True)


@on([Target("cpu", "fp32", 8), HOPPER[1], GENERAL[1]])
def test_many_short_sequences_cost_only_their_own_lengths(target):
    """All pairs of these tokens would take 360 GB."""
    q, k, weights = draw(target, 6, 6, batch=50000, heads=1, whole=True)
    offsets = target.offsets([6] * len(q))
    found = run(q.flatten(0, 1), k.flatten(0, 1), weights.flatten(0, 1), 2, cu_seqlens_q=offsets)
    found = found.view(len(q), 1, 6, 2)
    torch.testing.assert_close(found, run(q, k, weights, 2))
    judge(*(x[::997] for x in (found, q, k, weights)), exact=True)


@on(targets.EACH_DEVICE)
def test_the_result_is_a_selection(target):
    q, k, v = target.qkv(50, 90)
    indexer = draw(target, 50, 90)
    found = run(*indexer, 12)
    scores = torch.stack([exact_scores(*each) for each in zip(*indexer, strict=True)])
    visible = torch.ones_like(scores, dtype=torch.bool).tril(40)
    chosen = torch.zeros_like(visible).scatter(2, found[:, 0].long(), True)
    assert (chosen <= visible).all()
    expected = attnkit.attention(q, k, v, mask=chosen[:, None])
    close = {"atol": 2e-2, "rtol": 0} if target.on_gpu else {}
    out = attnkit.attention(q, k, v, mask=attnkit.masks.selected(found))
    torch.testing.assert_close(out, expected, **close)

    offsets = {"cu_seqlens_q": target.offsets([50, 50]), "cu_seqlens_k": target.offsets([90, 90])}
    mask = attnkit.masks.selected(run(*(x.flatten(0, 1) for x in indexer), 12, **offsets))
    out = attnkit.attention(*(x.flatten(0, 1) for x in (q, k, v)), mask=mask, **offsets)
    torch.testing.assert_close(out, expected.flatten(0, 1), **close)


@on(EACH_KERNEL)
def test_explain(target):
    kernel = "sm90" if target.on_hopper else "general" if target.on_gpu else "cpu"
    assert attnkit.explain_top_keys(*draw(target, 9, 9), 4).startswith(kernel)
    if target.on_hopper:
        answer = attnkit.explain_top_keys(*draw(target, 9, 9, heads=130), 4)
        assert answer.startswith("general")
        assert "up to 128 heads" in answer


@on([HOPPER[0], GENERAL[0]])
def test_a_graph_serves_new_values_and_lengths(target):
    arrays, offsets = draw_packed(target, [30, 2, 8], [100, 700, 200], heads=16)
    graph, found = capture(lambda: attnkit.top_keys(*arrays, 32, **offsets))
    for array in arrays:
        array.normal_()
    offsets["cu_seqlens_q"].copy_(target.offsets([1, 35, 0]))
    offsets["cu_seqlens_k"].copy_(target.offsets([900, 60, 5]))
    graph.replay()
    judge(found, *arrays, **offsets)


@on([HOPPER[0]])
def test_a_side_stream(target):
    with busy_stream():
        arrays = draw(target, 30, 500)
        found = attnkit.top_keys(*arrays, 32)
    judge(found, *arrays)


@on([HOPPER[0]])
def test_gpu_memory_is_linear_in_the_lengths(target):
    arrays = draw(target, 65536, 65536, batch=1, heads=8)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    found = attnkit.top_keys(*arrays, 64)
    assert torch.cuda.max_memory_allocated() - before <= found.nbytes + 260 * 2**20
    q, k, weights = arrays
    judge(found[:, :, -40:], q[:, -40:], k, weights[:, -40:])


@on([*HOPPER, *GENERAL])
@pytest.mark.parametrize("side", ["before", "after"])
def test_malformed_offsets_stay_inside_the_arrays(target, side, monkeypatch):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    arrays, _ = draw_packed(target, [90], [200], heads=5)
    with fences(side) as fenced:
        arrays = [fenced(x) for x in arrays]
        for _ in range(10):
            of_q, of_k = target.randint(-50, 300, 2, 6)
            found = run(*arrays, 7, cu_seqlens_q=of_q, cu_seqlens_k=of_k)
            assert ((found >= -1) & (found < 200)).all()


@pytest.mark.sanitizer
@on([*HOPPER, *GENERAL])
def test_each_gpu_kernel(target):
    check_top_keys(*draw(target, 1, 600, heads=20), 40)
    arrays, offsets = draw_packed(target, [13, 2], [450, 70], heads=64)
    check_top_keys(*arrays, 40, **offsets)
