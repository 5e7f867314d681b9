"""Small GPU cases that reach each decode kernel, for compute-sanitizer."""

import pytest

from cache_cases import CacheCase, check_cache
from checking import check_attention
from mask_cases import Draw
from targets import GENERAL, GPU, ONE_GENERAL, ONE_GPU, SM80, Target, on

pytestmark = pytest.mark.sanitizer


@on([*GPU, *SM80, *GENERAL, Target("cuda", "fp16", 575)])
def test_paged_with_append(target):
    check_cache(target, [130, 255], append=1, page_size=3, capacity=258, spare_pages=0)


@on([*ONE_GPU, Target("sm80", "bf16", 80), Target("sm80", "fp16", 320), Target("cuda", "fp16", 43)])
def test_fp8_up_to_the_last_slot(target):
    scales = {"k_scale": [0.1, 0.2], "v_scale": 0.1}
    check_cache(target, [70, 197], 2, append=2, page_size=None, capacity=199, fp8=True, **scales)


@on(ONE_GPU + ONE_GENERAL)
def test_packed_with_masks_and_modifiers(target):
    draw = Draw(target, 37, 190, heads=4)
    options = (draw.tree() & draw.dense()).options | {"softcap": 5.0, "sinks": target.randn(4)}
    check_cache(target, [150, 189], [37, 1], append=True, unused_tokens=1, **options)


@on(GPU)
@pytest.mark.parametrize(("page_size", "fp8"), [(8, False), (3, False), (16, True)])
def test_prefill_beside_a_step(target, page_size, fp8):
    check_cache(target, [200, 700], [70, 1], append=True, page_size=page_size, fp8=fp8)


@on(ONE_GPU + ONE_GENERAL)
def test_lists_of_visible_tiles(target):
    check_cache(target, [700, 3], **Draw(target, 1, 700, heads=4).blocks(64).options)


@on(ONE_GPU + ONE_GENERAL)
def test_a_mask_beside_a_sequence_with_keys_and_no_queries(target):
    mask = Draw(target, 2, 300, heads=8, packed_tokens=(3, 0)).ranges()
    check_cache(target, [300, 200, 90], [1, 0, 2], heads=8, **mask.options)


@on(ONE_GPU)
def test_batch_invariant(target):
    check_cache(target, [1_100], kv_heads=1, batch_invariant=True)


@on(ONE_GPU + ONE_GENERAL)
def test_wild_lengths_and_page_ids(target, monkeypatch):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    case = CacheCase(target, [70] * 4, append=1)
    case.arguments["cache_lens"][:2] = target.indices([2**31 - 1, -(2**31)])
    case.arguments["block_table"][2] = 2**31 - 1
    case.check(spoilt=[0, 1, 2])


@on(ONE_GPU)
def test_few_queries_without_a_cache(target):
    check_attention(*target.qkv(3, 301, batch=1, kv_heads=1), causal=True)
