"""Decoding from a latent cache."""

import pytest
import torch

import attnkit
from graphs import capture
from mla_decode_cases import LatentCacheCase, check_decode
from targets import Target, on

# A target's dim is the cache's width, and 576 has rank 512.
CPU_BF16, GPU_BF16 = Target("cpu", "bf16", 576), Target("cuda", "bf16", 576)
EACH_DEVICE = [CPU_BF16, GPU_BF16]
TUNED = [*EACH_DEVICE, Target("cuda", "fp16", 576), Target("sm80", "bf16", 576)]
GPU_GENERAL = Target("cuda", "fp32", 72)
OTHER_WIDTHS = [
    *(Target("generic", "fp32", 29), Target("avx2", "fp16", 144), Target("cpu", "fp64", 72)),
    *(Target("cuda", "fp32", 576), Target("cuda", "bf16", 288), Target("cuda", "fp16", 29)),
]


@on(TUNED)
@pytest.mark.parametrize("page_size", [None, 1, 4, 7, 8, 16, 48, 64, 256])
@pytest.mark.parametrize("heads", [16, 64])
def test_any_page_size(target, page_size, heads):
    check_decode(target, [700, 0, 1, 64, 193], 2, heads=heads, page_size=page_size)


@on(EACH_DEVICE)
@pytest.mark.parametrize("heads", [1, 5, 16, 64, 96, 128])
@pytest.mark.parametrize("q_len", [1, 2, 3, 4])
def test_any_heads_and_queries(target, heads, q_len):
    check_decode(target, [321, 2, 129], q_len, heads=heads)


@on(TUNED)
@pytest.mark.parametrize("heads", [16, 128])
def test_not_causal(target, heads):
    check_decode(target, [257, 1], 3, heads=heads, causal=False)


@on(TUNED)
@pytest.mark.parametrize(("heads", "q_len"), [(16, 1), (128, 2)])
def test_long_sequences_are_split(target, heads, q_len):
    check_decode(target, [30_001 if target.on_gpu else 4_001, 5, 1_500], q_len, heads=heads)


@on([GPU_BF16])
@pytest.mark.parametrize(("batch", "heads"), [(300, 16), (300, 128), (200, 16), (200, 128)])
def test_more_sequences_than_multiprocessors(target, batch, heads):
    case = LatentCacheCase(target, torch.randint(0, 400, (batch,)).tolist(), heads=heads)
    results = case.run()
    assert results["out"].isfinite().all()
    case.arguments["q"], case.tokens = case.arguments["q"][::23], case.tokens[::23]
    case.lengths = case.lengths[::23]
    case.check({name: x[::23] for name, x in results.items()})


@on(OTHER_WIDTHS)
@pytest.mark.parametrize("page_size", [None, 7])
def test_other_widths_and_dtypes(target, page_size):
    check_decode(target, [1_100, 0, 2], 3, heads=5, page_size=page_size, index_dtype=torch.int64)


@on([Target("cpu", "fp32", 24), Target("cuda", "bf16", 128), GPU_BF16])
def test_no_rope_part(target):
    check_decode(target, [200, 31], rank=target.dim)


@on(EACH_DEVICE)
@pytest.mark.parametrize("padding", [8, 3])
def test_strided_queries_and_cache(target, padding):
    case = LatentCacheCase(target, [200, 70], 2, page_size=16)
    q, cache = case.arguments["q"], case.arguments["cache"]
    case.arguments["q"] = q.transpose(1, 2).contiguous().transpose(1, 2)
    padded = torch.nn.functional.pad(cache, (padding, 0), value=torch.nan)
    case.arguments["cache"] = padded[..., padding:]
    case.check()


@on(TUNED)
@pytest.mark.parametrize("rise", [-12, 4, 9, 12, 100])
def test_scores_that_outgrow_each_earlier_maximum(target, rise):
    # So many sequences that a GPU's blocks take several tiles of each.
    batch = 140 if target.on_gpu else 2
    case = LatentCacheCase(target, [320] * batch, heads=2, page_size=None, capacity=320)
    case.arguments["q"][..., -1] = 1 / case.scale
    for tokens in case.tokens, case.arguments["cache"]:
        tokens[..., -1] = rise * (torch.arange(320, device=target.device) // 64 - 2)
    case.check()


@on(EACH_DEVICE)
def test_nothing_to_do(target):
    check_decode(target, [0, 0])
    case = LatentCacheCase(target, [5, 9], q_len=0)
    assert case.run()["out"].shape == (2, 0, 16, 512)


@on([*TUNED, GPU_GENERAL])
def test_explain_names_the_kernel(target):
    text = attnkit.explain_mla_decode(**LatentCacheCase(target, [100]).arguments)
    assert text.startswith("sm90 latent") == target.on_hopper
    assert not text.startswith("unsupported")


FAULTS = {
    "too_long": ("cache_lens", 1, 513),
    "negative_length": ("cache_lens", 1, -1),
    "negative_page": ("block_table", (1, 2), -1),
    "largest_page": ("block_table", (1, 31), 2**31 - 1),
}


@on([*EACH_DEVICE, GPU_GENERAL])
@pytest.mark.parametrize("fault", FAULTS)
def test_faults_raise_or_spoil_only_their_sequence(target, monkeypatch, fault):
    case = LatentCacheCase(target, [70, 512, 300], 2, page_size=16, capacity=512)
    name, at, value = FAULTS[fault]
    case.arguments[name][at] = value
    if target.on_gpu:
        monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
        case.check(spoilt=[1])
        monkeypatch.setenv("ATTNKIT_CHECK", "1")
    with pytest.raises(ValueError, match=f"{name}: expected"):
        case.run()


@on([GPU_BF16])
@pytest.mark.parametrize(("page_size", "heads"), [(1, 16), (16, 128)])
def test_one_query_misses_a_page(target, monkeypatch, page_size, heads):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    case = LatentCacheCase(target, [70, 900, 300], heads=heads, page_size=page_size)
    case.arguments["block_table"][1, 50] = -1
    case.check(spoilt=[1])


@on([GPU_BF16, GPU_GENERAL])
def test_a_graph_replays_with_other_lengths(target):
    case = LatentCacheCase(target, [3_000, 3_000], 2)
    lengths = case.arguments["cache_lens"].fill_(256)
    graph, (out, lse) = capture(lambda: attnkit.mla_decode(**case.arguments, return_lse=True))
    for case.lengths in ([3_000, 12], [0, 777]):
        lengths.copy_(target.indices(case.lengths))
        graph.replay()
        case.check({"out": out, "lse": lse})
