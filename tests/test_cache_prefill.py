"""Many queries on a cache, alone and mixed with steps: on a GPU, the prefill kernels."""

import random

import pytest
import torch

import attnkit
from cache_cases import CacheCase, assert_same_bits, check_cache
from graphs import capture
from mask_cases import COMBINATIONS, KINDS, Draw, window
from targets import EACH_DEVICE, GPU, ONE_CPU, ONE_GPU, Target, on

TILE_SHAPES = [Target("cuda", dtype, dim) for dtype in ("bf16", "fp16") for dim in (64, 128, 256)]
TILE_SHAPES += [
    Target("sm80", "fp16", 48),
    Target("sm80", "bf16", 128),
    Target("sm80", "bf16", 256),
]
PADDED = [Target("cuda", "bf16", 80), Target("cuda", "fp16", 16), Target("cuda", "bf16", 208)]
CPU_16_BIT = [Target("cpu", "bf16", 64)]


@on([*ONE_GPU, Target("sm80", "bf16", 128)])
@pytest.mark.parametrize(
    ("q_len", "settings", "kernel"),
    [
        (32, {}, "decode"),
        (33, {}, "prefill"),
        ([1] * 40, {}, "decode"),
        ([1] * 39 + [2], {}, "prefill"),
        (33, {"fp8": True, "page_size": 1}, "prefill"),
        (33, {"batch_invariant": True}, "decode and prefill"),
    ],
)
def test_which_calls_take_the_prefill_kernel(target, q_len, settings, kernel):
    case = CacheCase(target, [50] * 40, q_len, **settings)
    kernel = kernel if target.on_hopper else kernel.removesuffix(" and prefill")
    assert attnkit.explain_with_cache(**case.arguments).startswith(f"{target.family} {kernel}:")


@on(TILE_SHAPES + PADDED + CPU_16_BIT)
@pytest.mark.parametrize("fp8", [False, True], ids=["16_bit", "fp8"])
@pytest.mark.parametrize("softcap", [None, 3.0])
def test_chunks_drafts_and_steps(target, fp8, softcap):
    options = {"k_scale": [0.02, 0.05], "v_scale": 0.03} if fp8 else {}
    options |= {"softcap": softcap} if softcap else {"sinks": target.randn(6)}
    lengths, q_lens = [0, 1_000, 3_001, 77, 0, 500], [300, 130, 1, 5, 1, 0]
    check_cache(target, lengths, q_lens, append=True, heads=6, fp8=fp8, unused_tokens=2, **options)


@on(TILE_SHAPES[:2] + GPU[2:] + CPU_16_BIT)
@pytest.mark.parametrize("page_size", [None, 1, 5, 8, 24, 64, 256])
@pytest.mark.parametrize("fp8", [False, True], ids=["16_bit", "fp8"])
def test_page_sizes(target, page_size, fp8):
    check_cache(target, [333, 1_024], 70, page_size=page_size, fp8=fp8, layout="k_and_v_by_row")


@on(ONE_GPU)
@pytest.mark.parametrize("fp8", [False, True], ids=["16_bit", "fp8"])
@pytest.mark.parametrize(("dim", "v_dim"), [(192, 128), (128, 192), (64, 128), (256, 32)])
def test_values_with_their_own_dimension(target, dim, v_dim, fp8):
    check_cache(Target("cuda", "bf16", dim), [2_000, 90], [90, 1], v_dim=v_dim, fp8=fp8)


@on(EACH_DEVICE)
@pytest.mark.parametrize(("heads", "kv_heads"), [(3, 3), (14, 2), (71, 1), (200, 1)])
def test_groups_that_do_not_divide_a_tile(target, heads, kv_heads):
    check_cache(target, [700, 260, 9], [67, 1, 3], heads=heads, kv_heads=kv_heads)


@on(TILE_SHAPES[:2])
@pytest.mark.parametrize("seed", range(6))
def test_random_mixes_with_more_work_than_blocks(target, seed):
    draw = random.Random(seed)
    count = draw.choice([3, 40, 600])
    q_lens = [200] + [draw.choice([0, 1, 1, 1, 4, 37]) for _ in range(count)]
    lengths = [draw.choice([0, 40, 700]) + draw.randrange(99) for _ in q_lens]
    lengths[draw.randrange(3)] = draw.choice([9, 20_000]) if count < 600 else 0
    check_cache(target, lengths, q_lens, append=True, heads=8, kv_heads=4, fp8=seed % 3 == 0)


@on(EACH_DEVICE + GPU[2:])
@pytest.mark.parametrize("kind", KINDS | COMBINATIONS)
def test_every_kind_of_mask(target, kind):
    mask = (KINDS | COMBINATIONS)[kind](Draw(target, 150, 2_300, heads=6))
    check_cache(
        target,
        [2_300, 400],
        150,
        capacity=2_300,
        page_size=20,
        heads=6,
        causal=False,
        **mask.options,
    )


@on(EACH_DEVICE)
@pytest.mark.parametrize("page_size", [16, 3, None])
@pytest.mark.parametrize("first_keys", [0, 4])
@pytest.mark.parametrize("q_len", [1, 200])
def test_nothing_behind_a_window_is_read(target, page_size, first_keys, q_len):
    mask = window(301)
    if first_keys:
        mask |= Draw(target, q_len, 0).first_keys(first_keys)
    check_cache(target, [9_000, 450], q_len, page_size=page_size, **mask.options)


@on(ONE_GPU)
def test_visible_tiles_among_over_a_million_keys(target):
    mask = window(3_000) | Draw(target, 1, 0).first_keys(4)
    check_cache(target, [1_100_000], heads=1, kv_heads=1, page_size=256, **mask.options)


@on(ONE_GPU + CPU_16_BIT)
@pytest.mark.parametrize("softcap", [None, 20.0])
def test_bf16_queries_beyond_the_range_of_fp16_on_an_fp8_cache(target, softcap):
    for k_scale, sizes in [(1e-20, [1e20, 1e5]), (1e20, [1e-20, 0.0]), (1.0, [1.0, 1e-30])]:
        case = CacheCase(target, [300], 80, heads=6, fp8=True, softcap=softcap)
        case.arguments["q"] *= target.indices(sizes * 3, target.dtype)[:, None]
        case.arguments["k_scale"], case.scales[0] = k_scale, case.scales[0] * k_scale
        case.check()


@on(ONE_CPU + ONE_GPU)
@pytest.mark.parametrize("scale", [0.0, -0.1])
def test_scales_that_are_not_positive(target, scale):
    check_cache(target, [300, 100], 80, scale=scale)


@on(ONE_GPU)
@pytest.mark.parametrize("fp8", [False, True], ids=["16_bit", "fp8"])
def test_a_missing_page_spoils_its_sequence_alone(target, monkeypatch, fp8):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    case = CacheCase(target, [4_000, 3_000, 2_000, 90], [100, 100, 1, 1], fp8=fp8)
    case.arguments["block_table"][1:3, 100] = -1
    case.check(spoilt=[1, 2])


@on(ONE_GPU)
def test_the_same_batch_gives_the_same_bits(target):
    case = CacheCase(target, [5_000, 3_000, 700], [100, 1, 4])
    first = case.check()
    for name, array in case.run().items():
        assert_same_bits(array, first[name])


@on(ONE_GPU)
def test_a_graph_stays_right_as_the_mix_changes(target, monkeypatch):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    mixes = [
        ([0, 50, 4_000], [298, 1, 1]),
        ([3_900, 0, 0], [100, 100, 100]),
        ([2_000, 3_000, 7], [0, 4, 296]),
    ]
    cases = []
    for lengths, q_lens in mixes:
        pages = sum(-(-(old + new) // 16) for old, new in zip(lengths, q_lens, strict=True))
        sizes = {"capacity": 4_096, "spare_pages": 400 - pages}
        cases.append(CacheCase(target, lengths, q_lens, append=True, **sizes))
    given = cases[0].arguments
    graph, (out, lse) = capture(lambda: attnkit.attention_with_cache(**given, return_lse=True))
    for case in cases[1:]:
        for name, array in case.arguments.items():
            given[name].copy_(array)
        graph.replay()
        case.storage.copy_(cases[0].storage)
        case.check({"out": out, "lse": lse})


@on(ONE_GPU)
def test_graphs_that_merge_inside_their_launch_may_run_at_once(target):
    cases = [CacheCase(target, [20_000], heads=8, kv_heads=8) for _ in range(3)]
    captured = [
        capture(lambda case=case: attnkit.attention_with_cache(**case.arguments, return_lse=True))
        for case in cases
    ]
    streams = [torch.cuda.Stream() for _ in cases]
    for _ in range(20):
        for stream, (graph, _) in zip(streams, captured, strict=True):
            with torch.cuda.stream(stream):
                graph.replay()
    torch.cuda.synchronize()
    for case, (_, (out, lse)) in zip(cases, captured, strict=True):
        case.check({"out": out, "lse": lse})
