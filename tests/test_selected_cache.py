"""`masks.selected` on caches and latents. Unselected slots hold NaN, and their pages wild ids."""

import pytest
import torch

import attnkit
from cache_cases import assert_same_bits
from graphs import capture
from head_shapes import on_heads
from latent_serving_cases import LatentServingCase, check_latent
from mask_cases import selected, window
from selected_cases import EVERY, GROUPS_OF_8, LATENTS, UNALIGNED, USUAL, random_indices
from targets import Target, on

FP8_SCALES = {"fp8": True, "k_scale": 0.03, "v_scale": 0.02}
SIXTEEN_BIT = [heads for heads in USUAL if heads.target.dtype.itemsize == 2]
# A target's dim is the cache's width, and 576 has rank 512.
LATENT = [Target("cpu", "bf16", 72), Target("cuda", "bf16", 576), Target("cuda", "fp16", 576)]
OTHER_LATENT = [Target("cpu", "fp32", 27), Target("cuda", "fp32", 576), Target("sm80", "bf16", 288)]


def selection(heads, *rows, capacity=600, keys=150, lists=None):
    """`rows` are the batch and the queries, or the packed tokens."""
    blocks, count = (-(-x // heads.block_size) for x in (capacity, keys))
    shape = *rows[:-1], lists or heads.kv_heads, rows[-1], count
    indices = random_indices(heads.target, blocks, *shape)
    indices[..., 1::7] = -1
    return selected(indices, heads.block_size)


@on_heads(EVERY)
def test_steps_that_append(target, heads):
    case = heads.cache([599, 0, 250], append=1, **selection(heads, 3, 1).options)
    case.check()
    assert not target.on_gpu or "gather" in attnkit.explain_with_cache(**case.arguments)


@on_heads(USUAL)
@pytest.mark.parametrize("page_size", [None, 1, 7, 16, 64])
@pytest.mark.parametrize("q_len", [1, 3, 70])
def test_pages_and_queries(target, heads, page_size, q_len):
    options = selection(heads, 2, q_len).options
    heads.cache([600 - q_len, 100], q_len, append=True, page_size=page_size, **options).check()


@on_heads(SIXTEEN_BIT)
@pytest.mark.parametrize("q_len", [1, 40])
def test_fp8(target, heads, q_len):
    options = (selection(heads, 2, q_len) | window(20)).options | FP8_SCALES
    heads.cache([600 - q_len, 100], q_len, append=True, **options).check()


@on_heads(USUAL)
@pytest.mark.parametrize("lists", ["one", "each_head"])
def test_a_mixed_batch_with_a_window_and_sinks(target, heads, lists):
    case = selection(heads, 28, lists=1 if lists == "one" else heads.count) | window(30)
    options = case.options | {"sinks": target.randn(heads.count, dtype=torch.float32) + 4}
    heads.cache([590, 9, 0, 300], [1, 20, 0, 3], append=True, unused_tokens=2, **options).check()


@on_heads(USUAL)
def test_modifiers_and_two_selections(target, heads):
    case = selection(heads, 2, 2) | selection(heads.but(block_size=5), 2, 2, keys=40, lists=1)
    slopes = torch.rand(heads.count, device=target.device) / 100
    heads.cache([600, 200], 2, softcap=3.0, alibi_slopes=slopes, **case.options).check()


@on_heads(USUAL)
def test_long_lists_and_empty_ones(target, heads):
    heads = heads.but(count=min(heads.count, 16))
    heads.cache([3000], **selection(heads, 1, 1, capacity=3000, keys=2048).options).check()
    heads.cache([600, 5], 2, **selection(heads, 2, 2, keys=0).options).check()


@on_heads(USUAL)
@pytest.mark.parametrize("layout", ["heads_first", "offset_3", "tokens_last"])
def test_strided_caches(target, heads, layout):
    heads.cache([600, 31], 2, layout=layout, **selection(heads, 2, 2).options).check()


@on_heads(USUAL)
def test_batch_invariant(target, heads):
    indices = random_indices(target, 600 // heads.block_size, 9, 1, 1, 400 // heads.block_size)
    options = (selected(indices, heads.block_size) | window(9)).options
    case = heads.cache([600] + [300] * 8, batch_invariant=True, **options)
    together = case.check()
    first = {name: case.arguments[name][:1] for name in ("q", "cache_lens", "block_table")}
    alone = case.run(**first, mask=(selected(indices[:1], heads.block_size) | window(9)).mask)
    for name, result in alone.items():
        assert_same_bits(result, together[name][:1])


@on_heads(USUAL)
@pytest.mark.parametrize("fault", ["length", "page"])
def test_faults_raise_or_spoil_only_their_sequence(target, heads, monkeypatch, fault):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    indices = random_indices(target, 300 // heads.block_size, 3, 1, 2, 4)
    indices[..., 0] = 0
    case = heads.cache([300] * 3, 2, **selected(indices, heads.block_size).options)
    name, at = ("cache_lens", 1) if fault == "length" else ("block_table", (1, 0))
    case.arguments[name][at] = 2**31 - 1
    if target.on_gpu:
        case.check(spoilt=[1])
    else:
        with pytest.raises(ValueError, match=f"^{name}: expected"):
            case.run()


@on_heads([LATENTS, GROUPS_OF_8, UNALIGNED])
def test_a_graph_follows_refilled_indices(target, heads):
    lists = [random_indices(target, 600 // heads.block_size, 2, 1, 1, 30) for _ in range(3)]
    settings = {"page_size": None, "capacity": 600}
    cases = [
        heads.cache(lengths, **settings, **selected(indices, heads.block_size).options)
        for lengths, indices in zip([[600, 70], [300, 599]], lists[1:], strict=True)
    ]
    mask = selected(lists[0], heads.block_size).mask
    arguments = heads.cache([9, 9], **settings, mask=mask).arguments
    graph, (out, lse) = capture(lambda: attnkit.attention_with_cache(**arguments, return_lse=True))
    for case, indices in zip(cases, lists[1:], strict=True):
        lists[0].copy_(indices)
        for name in "q", "k_cache", "v_cache", "cache_lens":
            arguments[name].copy_(case.arguments[name])
        graph.replay()
        case.check({"out": out, "lse": lse})


@on(LATENT)
@pytest.mark.parametrize("fp8", [{}, {"fp8": True, "cache_scale": 0.03}], ids=["", "fp8"])
@pytest.mark.parametrize("heads", [1, 16, 96, 128])
def test_mla_decode(target, heads, fp8):
    options = selected(random_indices(target, 600, 3, 1, 2, 150)).options | fp8
    case = LatentServingCase(target, [600, 0, 70], 2, heads=heads, page_size=64, **options)
    case.check()
    assert not target.on_gpu or "gather" in attnkit.explain_mla_decode(**case.arguments)


@on(LATENT + OTHER_LATENT)
@pytest.mark.parametrize("page_size", [None, 1, 64])
def test_mla_decode_of_a_mixed_batch(target, page_size):
    options = (selected(random_indices(target, 600, 1, 25, 150)) | window(30)).options
    sinks = target.randn(16, dtype=torch.float32) + 4
    check_latent(target, [600, 20, 70], [1, 20, 4], page_size=page_size, sinks=sinks, **options)


@pytest.mark.sanitizer
@on_heads([heads for heads in USUAL if heads.target.on_gpu])
@pytest.mark.parametrize("fp8", [False, True])
def test_a_small_call_up_to_the_last_slot(target, heads, fp8):
    options = (selection(heads, 4, capacity=128, keys=70) | window(2)).options
    options |= FP8_SCALES if fp8 and target.dtype.itemsize == 2 else {}
    heads.cache([127, 9], [1, 3], append=True, capacity=128, spare_pages=0, **options).check()
