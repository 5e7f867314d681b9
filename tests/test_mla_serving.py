"""Packed queries, masks, sinks and fp8 on a latent cache. Unused slots and pages hold anything."""

import pytest
import torch

import attnkit
from cache_cases import FP8
from graphs import capture
from latent_serving_cases import LatentServingCase, check_latent
from mask_cases import COMBINATIONS, KINDS, Draw, prefix_lm, tree, window
from targets import Target, on
from test_cache_options import draft_tree

# A target's dim is the cache's width, and 576 has rank 512.
GPU_BF16 = Target("cuda", "bf16", 576)
EACH_DEVICE = [Target("cpu", "bf16", 576), GPU_BF16]
TUNED = [*EACH_DEVICE, Target("cuda", "fp16", 576)]
# Where the CPU's code does not depend on the width, a narrow cache spares the reference time.
NARROW_CPU = Target("cpu", "bf16", 72)
QUICK = [NARROW_CPU, GPU_BF16]
OTHER_16_BIT = [
    *(Target(isa, "fp16", 45) for isa in ("generic", "avx2", "avx512")),
    *(Target("amx", "bf16", 72), Target("cuda", "bf16", 288), Target("cuda", "fp16", 29)),
]
OTHERS = [*OTHER_16_BIT, Target("cpu", "fp64", 27), Target("cuda", "fp32", 576)]

with_fp8 = pytest.mark.parametrize("fp8", [{}, {"fp8": True, "cache_scale": 0.03}], ids=["", "fp8"])
with_heads = pytest.mark.parametrize("heads", [16, 128])
with_pages = pytest.mark.parametrize("page_size", [1, 16, 64])


def sinks_of(target, heads):
    """About as heavy as all the keys together, so that counting one for each part would show."""
    return target.randn(heads, dtype=torch.float32) + 7


@on(QUICK)
@with_fp8
@with_heads
@pytest.mark.parametrize("page_size", [None, 1, 16, 64])
def test_prefill_chunks_beside_steps(target, page_size, heads, fp8):
    lengths, q_lens = [300, 70, 9, 0, 129, 64], [1, 70, 0, 0, 37, 3]
    check_latent(target, lengths, q_lens, heads=heads, page_size=page_size, unused_tokens=2, **fp8)


@on(TUNED)
@with_fp8
@with_heads
def test_rank_512_with_every_option(target, heads, fp8):
    mask = window(40) | Draw(target, 21, 0).first_keys(4)
    options = {"sinks": sinks_of(target, heads) - 3, "index_dtype": torch.int64} | mask.options
    check_latent(target, [150, 19, 3], [1, 19, 1], heads=heads, page_size=64, **options, **fp8)


@on(QUICK)
@with_fp8
def test_a_long_chunk_and_long_steps(target, fp8):
    longest = 9_000 if target.on_gpu else 2_000
    check_latent(target, [longest, 700, longest // 2], [1, 300, 2], page_size=64, **fp8)


@on(QUICK)
def test_packed_queries_that_are_not_causal_or_outnumber_their_keys(target):
    check_latent(target, [130, 2, 0], [5, 70, 2], causal=False)
    check_latent(target, [130, 2, 0], [5, 70, 2])


@on(QUICK)
@pytest.mark.parametrize("kind", KINDS | COMBINATIONS)
def test_every_kind_of_mask(target, kind):
    mask = (KINDS | COMBINATIONS)[kind](Draw(target, 5, 400, batch=3, heads=16))
    check_latent(target, [5, 135, 400], 5, capacity=400, causal=False, **mask.options)


@on(QUICK)
@with_fp8
@with_heads
@with_pages
@pytest.mark.parametrize("kind", ["window", "tree", "window_or_first_tokens", "blocks_by_head"])
def test_masks_on_a_mixed_batch(target, kind, page_size, heads, fp8):
    draw = Draw(target, 20, 450, batch=3, heads=heads, packed_tokens=(28, None))
    mask = {
        "window": lambda: window(100),
        "tree": lambda: tree(draft_tree(target, 20)),
        "window_or_first_tokens": lambda: window(100) | draw.first_keys(4),
        "blocks_by_head": lambda: draw.blocks(16),
    }[kind]()
    options = {"heads": heads, "page_size": page_size} | mask.options | fp8
    check_latent(target, [450, 33, 200], [1, 20, 7], **options)


@on(QUICK)
@with_fp8
@with_heads
@pytest.mark.parametrize("q_len", [1, 3])
def test_sinks(target, q_len, heads, fp8):
    lengths = [0, 90, 3_000 if target.on_gpu else 600]
    check_latent(target, lengths, q_len, heads=heads, sinks=sinks_of(target, heads), **fp8)


@on(TUNED)
@pytest.mark.parametrize("page_size", [None, 1, 7, 16, 64])
def test_fp8_steps(target, page_size):
    check_latent(target, [500, 0, 1, 64], 2, page_size=page_size, fp8=True, cache_scale=0.02)


@on(QUICK)
@pytest.mark.parametrize("form", ["none", "list", "scalar", "vector"])
def test_forms_of_the_scale(target, form):
    scales = {
        "none": None,
        "list": [0.25],
        "scalar": target.indices(0.03, torch.float32),
        "vector": target.indices([0.5], target.dtype),
    }
    check_latent(target, [200, 31], heads=128, fp8=True, cache_scale=scales[form])


@on(QUICK)
@with_fp8
@pytest.mark.parametrize("layout", ["k_and_v_by_row", "offset_3", "tokens_last"])
def test_strided_caches(target, layout, fp8):
    check_latent(target, [200, 31], [9, 1], layout=layout, **fp8)


@on(OTHERS)
def test_other_widths_and_dtypes(target):
    options = window(300).options | {"sinks": sinks_of(target, 5), "page_size": 7}
    check_latent(target, [700, 0, 40], [1, 0, 33], heads=5, **options)


@on(OTHER_16_BIT)
def test_fp8_at_other_widths(target):
    check_latent(target, [700, 0, 40], [1, 0, 33], heads=5, fp8=True, cache_scale=0.02)


@on(QUICK)
def test_decoding_reads_what_write_cache_stored(target):
    case = LatentServingCase(target, [70], 3, fp8=True, cache_scale=0.25)
    cache, keys = case.arguments["cache"], torch.arange(70, device=target.device)
    pages, offsets = case.table[0, keys // 16], keys % 16
    tokens = (cache.float()[pages, offsets] * 0.25).to(target.dtype)
    fresh = torch.full_like(cache, torch.nan)
    attnkit.write_cache(fresh, None, tokens, None, pages * 16 + offsets, k_scale=0.25)
    case.check(case.run(cache=fresh))


FAULTS = {
    "too_long": ("cache_lens", 1, 513),
    "negative_length": ("cache_lens", 1, -1),
    "negative_page": ("block_table", (1, 0), -1),
    "largest_page": ("block_table", (1, 31), 2**31 - 1),
}


@on(QUICK)
@with_fp8
@pytest.mark.parametrize("masked", [False, True])
@pytest.mark.parametrize("fault", FAULTS)
def test_faults_raise_or_spoil_only_their_sequence(target, monkeypatch, fault, masked, fp8):
    options = (window(100) | Draw(target, 44, 0).first_keys(4)).options if masked else {}
    case = LatentServingCase(target, [70, 512, 300], [1, 40, 3], capacity=512, **options, **fp8)
    name, at, value = FAULTS[fault]
    case.arguments[name][at] = value
    if target.on_gpu:
        monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
        case.check(spoilt=[1])
        if masked and name == "block_table":
            return  # The host does not know which pages such a mask shows.
        monkeypatch.setenv("ATTNKIT_CHECK", "1")
    with pytest.raises(ValueError, match=f"{name}: expected"):
        case.run()


@on(QUICK)
@pytest.mark.parametrize("bad", [0.0, -0.1, float("inf"), float("nan")])
def test_a_bad_scale(target, bad):
    case = LatentServingCase(target, [70, 3], fp8=True)
    for given in bad, [bad]:
        with pytest.raises(ValueError, match=r"^cache_scale: expected (a )?positive number"):
            case.run(cache_scale=given)
    if target.on_gpu:
        assert case.run(cache_scale=target.indices([bad], torch.float32))["out"].isnan().all()


@on([NARROW_CPU])
def test_bad_arguments(target):
    case = LatentServingCase(target, [20, 9], [3, 1], page_size=None)
    q, fp8 = case.arguments["q"], case.arguments["cache"].to(FP8)
    for error, message, changes in [
        (ValueError, r"q: expected 3 axes \[tokens, heads, rank", {"q": q[None]}),
        (ValueError, "q: expected 4 axes", {"cu_seqlens_q": None}),
        (ValueError, "cache: expected batch size 1 like cu_seqlens_q", {"cu_seqlens_q": [0, 4]}),
        (ValueError, "cu_seqlens_q: expected offsets from 0 to", {"cu_seqlens_q": [0, 3, 5]}),
        (ValueError, "cu_seqlens_q: expected shape", {"cu_seqlens_q": [[0, 3, 4]]}),
        (ValueError, r"sinks: expected shape \[heads\] = \[16\]", {"sinks": [1.0]}),
        (ValueError, "cache_scale: expected no scale for a cache of", {"cache_scale": 0.5}),
        (ValueError, "cache_scale: expected a shape", {"cache": fp8, "cache_scale": [0.5, 2.0]}),
        (TypeError, "cache: .* needs 16-bit queries", {"cache": fp8, "q": q.float()}),
        (ValueError, "cache_lens: .* that mask covers", {"mask": torch.ones(3, 19).bool()}),
    ]:
        for function in attnkit.mla_decode, attnkit.explain_mla_decode:
            with pytest.raises(error, match=f"^{message}"):
                function(**case.arguments | changes)


@on(QUICK)
@pytest.mark.parametrize("causal", [False, True])
def test_a_prefix_needs_an_explicit_causal(target, causal):
    mask = prefix_lm(target.indices([9, 4]))
    case = LatentServingCase(target, [12, 14], 12, causal=causal, **mask.options)
    with pytest.raises(ValueError, match="causal: expected an explicit causal="):
        case.run(causal=None)
    case.check()


@on(EACH_DEVICE)
@with_fp8
def test_explain_takes_every_option(target, fp8):
    options = window(9).options | {"sinks": sinks_of(target, 16)} | fp8
    text = attnkit.explain_mla_decode(**LatentServingCase(target, [70], [5], **options).arguments)
    assert text.startswith((target.family, "general decode"))


@on([GPU_BF16])
@with_fp8
def test_one_graph_serves_every_mix(target, fp8):
    mixes = [([300, 70, 9], [1, 70, 1]), ([40, 320, 200], [40, 2, 30]), ([0, 72, 5], [0, 72, 0])]
    cases = [LatentServingCase(target, *x, page_size=None, capacity=320, **fp8) for x in mixes]
    arguments = {n: x.clone() if torch.is_tensor(x) else x for n, x in cases[0].arguments.items()}
    graph, (out, lse) = capture(lambda: attnkit.mla_decode(**arguments, return_lse=True))
    for case in reversed(cases):
        for name in "q", "cache", "cache_lens", "cu_seqlens_q":
            arguments[name].copy_(case.arguments[name])
        graph.replay()
        case.check({"out": out, "lse": lse})


@pytest.mark.sanitizer
@on([GPU_BF16])
@with_fp8
def test_a_small_mixed_batch_up_to_the_last_slot(target, fp8):
    options = (window(40) | Draw(target, 10, 0).first_keys(4)).options | fp8
    check_latent(
        target, [128, 9], [1, 9], capacity=128, spare_pages=0, sinks=sinks_of(target, 16), **options
    )
