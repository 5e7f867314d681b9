"""Masks, score modifiers and fp8 on a KV cache."""

import pytest
import torch

import attnkit
from cache_cases import CacheCase, check_cache
from mask_cases import COMBINATIONS, KINDS, Draw, tree, window
from targets import EACH_DEVICE, EVERY, INSTRUCTION_SETS, ONE_GPU, USUAL, Target, on

EVERY_16_BIT = [target for target in EVERY if target.dtype.itemsize == 2]
FP8_EACH_DEVICE = [Target("cpu", "bf16", 64), *ONE_GPU]


@on(EACH_DEVICE)
@pytest.mark.parametrize("kind", KINDS | COMBINATIONS)
def test_every_kind_of_mask(target, kind):
    mask = (KINDS | COMBINATIONS)[kind](Draw(target, 5, 400, batch=3, heads=4))
    check_cache(target, [0, 130, 395], 5, append=5, capacity=400, causal=False, **mask.options)


@on(EACH_DEVICE)
@pytest.mark.parametrize("kind", ["window_top_left", "ranges", "prefix_lm", "odd_blocks", "dense"])
def test_masks_with_packed_queries(target, kind):
    mask = KINDS[kind](Draw(target, 70, 333, batch=4, heads=4, packed_tokens=(75, None)))
    lengths, q_lens = [332, 5, 0, 200], [1, 0, 70, 2]
    check_cache(
        target,
        lengths,
        q_lens,
        append=True,
        unused_tokens=1,
        causal=kind != "prefix_lm",
        **mask.options,
    )


@on(USUAL)
@pytest.mark.parametrize("q_len", [1, 5])
def test_pages_behind_a_window_may_be_freed(target, q_len):
    case = CacheCase(target, [20, 150, 5_000], q_len, append=q_len, **window(100).options)
    case.arguments["block_table"][2, : 4_900 // 16] = -1
    case.check()


@on(EACH_DEVICE)
@pytest.mark.parametrize("page_size", [1, 16, 100])
@pytest.mark.parametrize(("q_len", "append"), [(1, None), (3, 3)])
def test_pages_between_the_first_tokens_and_a_window_may_be_freed(target, page_size, q_len, append):
    mask = window(100) | Draw(target, q_len, 0).first_keys(4)
    case = CacheCase(target, [50, 3_000], q_len, append=append, page_size=page_size, **mask.options)
    case.arguments["block_table"][1, 4 : 2_800 // page_size] = -1
    case.check()


@on(EACH_DEVICE)
def test_a_window_that_causality_empties(target):
    assert not check_cache(target, [300], 3, **window(-1, 5).options)["out"].any()


@on(EACH_DEVICE)
@pytest.mark.parametrize("columns", [1, 203, 208, 1_000])
def test_a_dense_mask_may_have_any_number_of_keys(target, columns):
    mask = Draw(target, 3, columns, heads=4).dense()
    check_cache(target, [200, 31], 3, append=3, capacity=208, **mask.options)


def draft_tree(target, size):
    """Each token sees itself and its ancestors."""
    visible = torch.eye(size, dtype=torch.bool)
    for token in range(1, size):
        visible[token] |= visible[torch.randint(token, ()).item()]
    return visible.to(target.device)


@on(USUAL)
@pytest.mark.parametrize("size", [7, 70])
def test_a_tree_of_draft_tokens(target, size):
    mask = tree(draft_tree(target, size))
    check_cache(target, [0, 32, 61, 1_500], size, append=size, **mask.options)


@on(EACH_DEVICE)
def test_trees_of_different_sizes(target):
    mask = Draw(target, 40, 0, batch=4, heads=4).tree(spare=3)
    check_cache(target, [95, 7, 0, 700], [40, 0, 33, 1], append=True, **mask.options)


@on(EACH_DEVICE)
def test_a_tree_with_more_queries_than_keys(target):
    mask = Draw(target, 40, 0).tree(rank=2, spare=30) & window(25, None)
    check_cache(target, [3, 38, 100], 40, causal=False, **mask.options)


MODIFIERS = {
    "scale": lambda target: {"scale": -0.2},
    "no_scale": lambda target: {"scale": 0.0},
    "softcap": lambda target: {"softcap": 1.5},
    "alibi": lambda target: {"alibi_slopes": target.randn(4, dtype=torch.float32).abs() / 500},
    "alibi_by_batch": lambda target: {"alibi_slopes": target.randn(3, 4).abs() / 500},
    # About as heavy as all the keys together, so that counting it for each part would show.
    "sinks": lambda target: {"sinks": target.randn(4, dtype=torch.float32) + 9},
}


@on(EACH_DEVICE)
@pytest.mark.parametrize("name", MODIFIERS)
def test_modifiers(target, name):
    check_cache(target, [0, 90, 5_000], 2, **MODIFIERS[name](target))


@on(USUAL)
@pytest.mark.parametrize("batch_invariant", [False, True])
def test_all_modifiers_with_a_window(target, batch_invariant):
    options = window(2_200).options | {"batch_invariant": batch_invariant}
    for name in ("softcap", "alibi_by_batch", "sinks"):
        options |= MODIFIERS[name](target)
    check_cache(target, [0, 90, 3_000], [20, 3, 1], append=True, **options)


@on(EVERY_16_BIT)
def test_fp8_with_a_scale_for_each_head(target):
    k_scale, v_scale = torch.rand(2, 2, device=target.device) / 10 + 0.01
    check_cache(target, [0, 70, 1_500], 2, append=2, fp8=True, k_scale=k_scale, v_scale=v_scale)


@on(FP8_EACH_DEVICE)
@pytest.mark.parametrize(
    "settings",
    [
        {"page_size": None},
        {"k_scale": 0.03, "v_scale": 2, "page_size": 1},
        {"k_scale": [0.02, 0.5], "v_scale": [0.25], "layout": "heads_first"},
        {"k_scale": [1, 2], "layout": "offset_3"},
        {"k_scale": 0.03, "softcap": 2.0, "batch_invariant": True},
    ],
    ids=["unscaled", "numbers", "lists", "unaligned", "softcap"],
)
def test_fp8(target, settings):
    check_cache(target, [0, 70, 2_500], [70, 1, 1], append=True, fp8=True, **settings)


@on(FP8_EACH_DEVICE)
def test_fp8_scales_as_tensors_of_one_element(target):
    k_scale, v_scale = target.indices(0.03, torch.float32), target.indices([0.5], target.dtype)
    check_cache(target, [70, 200], append=1, fp8=True, k_scale=k_scale, v_scale=v_scale)


@on([Target(isa, "fp16", 40) for isa in INSTRUCTION_SETS] + ONE_GPU)
def test_fp8_saturates_and_keeps_subnormals(target):
    case = CacheCase(target, [5], append=1, fp8=True, v_scale=0.5, scale=0.01)
    extremes = [torch.inf, -torch.inf, 1e4, -240.0, 2.0**-10, -(2.0**-9), 2.0**-12]
    case.arguments["v"][..., :7] = target.indices(extremes, target.dtype)
    case.check()
    stored = case.arguments["v_cache"].float()[case.table[0, 0], 5, 0, :7]
    assert stored.tolist() == [448, -448, 448, -448, 2**-9, -(2**-8), 0]


@on(
    [
        Target(backend, dtype, 256)
        for backend in ("cpu", "cuda", "sm80")
        for dtype in ("bf16", "fp16")
    ]
)
def test_every_fp8_value_is_widened_exactly(target):
    values = (
        torch.arange(256, device=target.device).byte().view(torch.float8_e4m3fn).view(1, 1, 1, -1)
    )
    keys = torch.zeros_like(values)
    out = attnkit.attention_with_cache(
        target.randn(1, 1, 1, 256), keys, values, target.indices([1])
    )
    torch.testing.assert_close(out, values.to(target.dtype), rtol=0, atol=0, equal_nan=True)
