"""Decoding from a KV cache: pages, layouts, lengths, heads and appending."""

import random

import pytest
import torch

import attnkit
from cache_cases import LAYOUTS, CacheCase, assert_same_bits, check_cache
from checking import assert_zero
from graphs import busy_stream, capture
from targets import (
    CPU,
    EACH_DEVICE,
    EVERY,
    GENERAL,
    GPU,
    ONE_CPU,
    ONE_GENERAL,
    ONE_GPU,
    SM80,
    USUAL,
    Target,
    on,
)

RAGGED = [0, 1, 63, 64, 200, 333]


@on(EVERY)
def test_one_step_with_append(target):
    case = CacheCase(target, RAGGED, append=1)
    case.check()
    assert case.arguments["cache_lens"].tolist() == RAGGED


@on(EACH_DEVICE)
@pytest.mark.parametrize("page_size", [None, 1, 3, 16, 64, 100, 256])
@pytest.mark.parametrize(("q_len", "append"), [(1, None), (5, 5)])
def test_page_sizes(target, page_size, q_len, append):
    check_cache(target, [0, 62, 255, 700], q_len, append=append, page_size=page_size)


@on(EACH_DEVICE)
def test_sequences_that_share_pages(target):
    check_cache(target, [96, 97, 130, 400], 2, append=2, shared_pages=6)


@on(EACH_DEVICE + SM80[:1] + GENERAL[1:])
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("page_size", [None, 16])
def test_layouts(target, layout, page_size):
    check_cache(target, [70, 150], 2, append=2, layout=layout, page_size=page_size)


@on(EACH_DEVICE)
def test_strided_queries_new_tokens_and_indices(target):
    case = CacheCase(target, [70, 150, 99], 3, append=3, index_dtype=torch.int64)
    given = case.arguments
    fused = torch.cat([given[name].transpose(1, 2) for name in "qkv"], 1).transpose(1, 2)
    q, k, v = fused.split([4, 2, 2], 2)
    lengths = given["cache_lens"].repeat_interleave(2)[::2]
    table = given["block_table"].T.contiguous().T
    case.check(case.run(q=q, k=k, v=v, cache_lens=lengths, block_table=table))


@on(EACH_DEVICE)
def test_lists_and_host_tensors_as_indices(target):
    case = CacheCase(target, [70, 70], [2, 1], append=True)
    lists = {name: case.arguments[name].tolist() for name in ("cache_lens", "block_table")}
    case.check(case.run(**lists, cu_seqlens_q=case.arguments["cu_seqlens_q"].cpu()))


@on(EACH_DEVICE)
def test_one_length_for_the_whole_batch(target):
    case = CacheCase(target, [70] * 3, append=1)
    case.check(case.run(cache_lens=70))


@on(USUAL)
def test_lengths_from_none_to_tens_of_thousands(target):
    lengths = [0, 30_011 if target.on_gpu else 20_011, 1, 100, 2_500]
    check_cache(target, lengths, append=1, heads=2, kv_heads=1)


@on(EACH_DEVICE)
@pytest.mark.parametrize(("page_size", "q_len"), [(None, 1), (1, 1), (100, 17)])
def test_a_lone_long_sequence(target, page_size, q_len):
    check_cache(target, [10_007], q_len, page_size=page_size)


@on(EACH_DEVICE)
@pytest.mark.parametrize("batch", [33, 133, 256, 600])
def test_large_batches(target, batch):
    lengths = [random.randrange(150 if target.on_gpu else 40) for _ in range(batch)]
    lengths[random.randrange(batch)] = 3_000
    check_cache(target, lengths, append=1, heads=2)


@on(EACH_DEVICE)
@pytest.mark.parametrize(
    ("group", "kv_heads"), [(1, 1), (1, 8), (4, 8), (7, 1), (3, 7), (16, 3), (71, 1), (1, 5)]
)
@pytest.mark.parametrize("q_len", [1, 5])
def test_groups(target, group, kv_heads, q_len):
    check_cache(target, [9, 600], q_len, append=q_len, heads=group * kv_heads, kv_heads=kv_heads)


@on(USUAL)
@pytest.mark.parametrize("q_len", [2, 17, 200])
def test_several_queries(target, q_len):
    check_cache(target, [0, 450], q_len, append=q_len, heads=3, kv_heads=1)


@on(EACH_DEVICE)
@pytest.mark.parametrize(("q_len", "append"), [(1, 300), (17, 2), (5, 0), (0, 3), (200, None)])
def test_appending_more_or_fewer_tokens_than_there_are_queries(target, q_len, append):
    check_cache(target, [0, 3, 270], q_len, append=append)


@on(EACH_DEVICE)
@pytest.mark.parametrize("page_size", [None, 16])
def test_appending_up_to_the_last_slot(target, page_size):
    check_cache(target, [61, 61, 5], 3, append=3, capacity=64, page_size=page_size, spare_pages=0)


@on(EACH_DEVICE)
@pytest.mark.parametrize("q_len", [1, 17])
def test_not_causal(target, q_len):
    check_cache(target, [0, 3, 500], q_len, causal=False)


@on(USUAL)
def test_prefill_chunks_beside_decode_steps(target):
    lengths, q_lens = [0, 900, 40, 0, 130, 77, 0], [150, 1, 0, 0, 37, 1, 1]
    check_cache(target, lengths, q_lens, append=True, unused_tokens=3)


@on(EACH_DEVICE)
@pytest.mark.parametrize("page_size", [None, 3])
def test_packed_queries_on_tokens_that_are_already_there(target, page_size):
    # There are more query tokens than any sequence has slots.
    q_lens = [0, 40, 40, 1, 40]
    check_cache(target, [9, 50, 20, 0, 40], q_lens, page_size=page_size, index_dtype=torch.int64)


@on(CPU + GENERAL)
@pytest.mark.parametrize("v_dim", [1, 120, 576])
def test_values_with_their_own_dimension(target, v_dim):
    check_cache(target, [9, 150], 2, append=2, v_dim=v_dim, heads=21, kv_heads=7)


@on([Target("cuda", "fp32", 1), Target("cuda", "fp32", 576), Target("cuda", "fp16", 576)])
def test_the_narrowest_and_widest_heads(target):
    check_cache(target, [9, 700], 3, append=3, heads=48, kv_heads=2)


@on(EACH_DEVICE)
@pytest.mark.parametrize("page_size", [None, 16])
def test_empty_caches_give_zero(target, page_size):
    results = check_cache(target, [0, 0], page_size=page_size)
    assert_zero(results["out"], results["lse"] != -torch.inf)


@on(EACH_DEVICE)
def test_an_empty_batch(target):
    q, cache = target.randn(0, 1, 2, target.dim), target.randn(3, 16, 2, target.dim)
    lengths, table = target.indices([]), target.indices([]).view(0, 4)
    out = attnkit.attention_with_cache(
        q, cache, cache.clone(), lengths, k=q, v=q, block_table=table
    )
    assert out.shape == q.shape


@on(EACH_DEVICE)
def test_a_cache_with_no_slots(target):
    q, k_cache, v_cache = target.qkv(1, 0)
    assert_zero(attnkit.attention_with_cache(q, k_cache, v_cache, [0, 0]))


@on(EACH_DEVICE + ONE_GENERAL)
def test_explain_names_the_kernel_and_appends_nothing(target):
    case = CacheCase(target, [70, 150], append=1)
    kernel = attnkit.explain_with_cache(**case.arguments, return_lse=True)
    assert kernel.startswith(f"{target.kernel} decode" if target.on_gpu else "cpu")
    case.assert_appended([])


@on(ONE_CPU)
def test_appending_is_a_change_that_autograd_notices(target):
    case = CacheCase(target, [7], append=1, page_size=None)
    q, k_cache, v_cache = (case.arguments[name] for name in ("q", "k_cache", "v_cache"))
    k_cache, v_cache = k_cache.nan_to_num(), v_cache.nan_to_num()
    out = attnkit.attention(q.clone().requires_grad_(), k_cache, v_cache)
    case.run(k_cache=k_cache, v_cache=v_cache)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@on(ONE_CPU)
def test_inference_mode(target):
    with torch.inference_mode():
        check_cache(target, [70, 150], append=1)


def _alone(case, b, rows):
    """Runs one sequence with a table no wider than it needs."""
    given = case.arguments
    pages = -(-case.k_lens[b] // case.page_size)
    out, lse = attnkit.attention_with_cache(
        given["q"][rows][None],
        given["k_cache"],
        given["v_cache"],
        given["cache_lens"][b : b + 1],
        block_table=given["block_table"][b : b + 1, :pages],
        batch_invariant=True,
        return_lse=True,
    )
    return {"out": out[0], "lse": lse[0]}


@on(USUAL)
@pytest.mark.parametrize("q_len", [1, 3])
def test_batch_invariant_alone_and_beside_31_others(target, q_len):
    lengths = [random.randrange(64, 256) for _ in range(32)]
    lengths[5], lengths[20] = 5_000, 9_000 if target.on_gpu else 2_500
    case = CacheCase(target, lengths, q_len, batch_invariant=True, heads=2, kv_heads=1)
    together = case.check()
    for b in (0, 5, 20):
        for name, array in _alone(case, b, b).items():
            assert_same_bits(array, together[name][b])


@on(EACH_DEVICE + GPU[::2])
def test_batch_invariant_beside_a_prefill_chunk(target):
    case = CacheCase(target, [300, 5_000, 3_000], [150, 1, 2], batch_invariant=True)
    together = case.check()
    for b, rows in enumerate([slice(150), slice(150, 151), slice(151, 153)]):
        for name, array in _alone(case, b, rows).items():
            assert_same_bits(array, together[name][rows])


@on(ONE_GPU + ONE_GENERAL)
@pytest.mark.parametrize(
    ("q_lens", "settings"),
    [
        ([1, 1, 1], {"page_size": None}),
        ([2, 2, 2], {}),
        ([[1, 70], [68, 3], [71, 0]], {"batch_invariant": True}),
    ],
    ids=["contiguous", "paged", "packed"],
)
def test_a_graph_follows_lengths_and_tables(target, monkeypatch, q_lens, settings):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    cases = []
    for lengths, q_len in zip([[256, 256], [500, 12], [0, 4_000]], q_lens, strict=True):
        added = [q_len] * 2 if isinstance(q_len, int) else q_len
        pages = sum(-(-(old + new) // 16) for old, new in zip(lengths, added, strict=True))
        sizes = {"capacity": 4_096, "spare_pages": 300 - pages}
        cases.append(CacheCase(target, lengths, q_len, append=True, **sizes, **settings))
    captured, *others = cases
    given = captured.arguments
    graph, (out, lse) = capture(lambda: attnkit.attention_with_cache(**given, return_lse=True))
    for case in others:
        for name, array in case.arguments.items():
            if isinstance(array, torch.Tensor):
                given[name].copy_(array)
        graph.replay()
        case.storage.copy_(captured.storage)
        case.check({"out": out, "lse": lse})


@on(ONE_GPU)
def test_new_tokens_produced_late_on_a_side_stream(target):
    case = CacheCase(target, [70, 3_000], append=1)
    late = {name: torch.full_like(case.arguments[name], torch.nan) for name in "qkv"}
    with busy_stream():
        for name, array in late.items():
            array.copy_(case.arguments[name])
        out, lse = attnkit.attention_with_cache(**case.arguments | late, return_lse=True)
    case.check({"out": out, "lse": lse})


@on(ONE_GPU)
def test_pages_beyond_2_to_the_31_elements(target):
    first = 131_072
    case = CacheCase(target, [40, 300], append=1, heads=8, kv_heads=8, spare_pages=0)
    small = {name: case.arguments[name] for name in ("k_cache", "v_cache")}
    large = {name: x.new_empty(first + len(x), *x.shape[1:]) for name, x in small.items()}
    assert large["k_cache"][:first].numel() == 2**31
    for name, cache in large.items():
        cache[first:] = small[name]
    table = (case.table + first).int()
    out, lse = attnkit.attention_with_cache(
        **case.arguments | large | {"block_table": table}, return_lse=True
    )
    for name, cache in large.items():
        small[name].copy_(cache[first:])
    case.check({"out": out, "lse": lse})
