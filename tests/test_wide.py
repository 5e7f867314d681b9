"""Head dims above 256, as of Gemma 4 and of latents. Keys that no query sees hold NaN."""

import pytest
import torch

import attnkit
from cache_cases import assert_same_bits
from checking import check_attention
from head_shapes import Heads, SeenKeysCase, check_seen, on_heads
from mask_cases import COMBINATIONS, KINDS, Draw, window
from targets import Target
from test_hidden_keys import CASES as HOLES
from test_max_logit import check as check_max_logit

D512 = Heads(Target("cuda", "bf16", 512), 4, 2)
LATENTS = Heads(Target("cuda", "bf16", 576), 4, v_dim=512, values="view")
TUNED = [D512, LATENTS]
EVERY_GPU = [
    *TUNED,
    D512.but(target=Target("cuda", "fp16", 512), kv_heads=4),
    D512.but(values="keys"),
    LATENTS.but(values="own"),
    LATENTS.but(target=Target("cuda", "fp16", 576), count=16),
    Heads(Target("cuda", "fp16", 320), 6, 2),
    Heads(Target("cuda", "bf16", 320), 3, v_dim=256, values="view"),
]
# The CPU's code does not depend on the width.
EVERY = [*EVERY_GPU, LATENTS.but(target=Target("cpu", "bf16", 576), count=2)]


@on_heads(EVERY)
@pytest.mark.parametrize("causal", [False, True])
def test_results_and_gradients(target, heads, causal):
    q, k, v = heads.qkv(150, 203)
    kernel = "general" if target.family == "sm80" else target.family
    assert attnkit.explain(q, k, v, causal=causal).startswith(kernel)
    check_seen(q, k, v, causal=causal, with_d_lse=True)


@on_heads(TUNED)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize(
    ("q_len", "k_len"),
    [(1, 1), (2, 900), (63, 65), (64, 64), (65, 63), (127, 129), (128, 128), (129, 257), (385, 70)],
)
def test_lengths_around_the_tiles(target, heads, q_len, k_len, causal):
    check_seen(*heads.qkv(q_len, k_len), causal=causal)


@on_heads(TUNED)
def test_more_tiles_than_multiprocessors(target, heads):
    check_seen(*heads.but(count=8).qkv(1100, 1100, batch=5), causal=True)


@on_heads(EVERY_GPU)
def test_a_window_with_sinks(target, heads):
    sinks = target.randn(heads.count, dtype=torch.float32) + 4
    check_seen(*heads.qkv(200, 450), window(100, 7), sinks=sinks)


@on_heads(TUNED)
@pytest.mark.parametrize("kind", KINDS | COMBINATIONS)
def test_every_kind_of_mask(target, heads, kind):
    case = (KINDS | COMBINATIONS)[kind](Draw(target, 270, 400, heads=heads.count))
    check_seen(*heads.qkv(270, 400), case)


@on_heads(TUNED)
@pytest.mark.parametrize("name", HOLES)
def test_hidden_keys(target, heads, name):
    check_seen(*heads.qkv(200, 300), HOLES[name](target))


@on_heads(EVERY_GPU)
@pytest.mark.parametrize("planned", [False, True])
def test_packed_sequences(target, heads, planned):
    offsets = {
        "cu_seqlens_q": target.offsets([130, 0, 1, 64, 9], 2),
        "cu_seqlens_k": target.offsets([211, 40, 129, 64, 0], 3),
    }
    case = window(20) | window(90, -70) if planned else None
    check_seen(*heads.qkv(210, 450, batch=None), case, causal=True, **offsets)


@on_heads(EVERY_GPU)
def test_deterministic(target, heads):
    case = SeenKeysCase(*heads.qkv(300, 400), causal=True, deterministic=True)
    first = case.check()
    for name, again in case.run().items():
        assert_same_bits(first[name], again)


@on_heads(TUNED)
def test_max_logit(target, heads):
    check_max_logit(*heads.qkv(150, 131), causal=True)


@on_heads(TUNED)
def test_modifiers_take_the_general_kernels(target, heads):
    q, k, v = heads.qkv(70, 131)
    options = {"softcap": 9.0, "bias": target.randn(70, 131)}
    assert attnkit.explain(q, k, v, **options).startswith("general")
    check_attention(q, k, v, **options)


@on_heads([D512])
@pytest.mark.parametrize("q_len", [2, 100])
@pytest.mark.parametrize("shared", ["k", "v"])
def test_one_array_is_broadcast_over_the_heads(target, heads, q_len, shared):
    arrays = dict(zip("qkv", heads.qkv(q_len, 500), strict=True))
    arrays[shared] = arrays[shared][:, :, :1].expand_as(arrays[shared])
    copies = {name: array.contiguous() for name, array in arrays.items()}
    assert_same_bits(attnkit.attention(**arrays), attnkit.attention(**copies))


@on_heads(EVERY_GPU)
@pytest.mark.parametrize("q_len", [1, 3, 130])
def test_caches(target, heads, q_len):
    case = heads.cache([700, 0, 129], q_len, append=True)
    assert attnkit.explain_with_cache(**case.arguments).startswith(target.family)
    case.check()


@on_heads(TUNED)
@pytest.mark.parametrize("page_size", [None, 1, 16, 64])
@pytest.mark.parametrize("fp8", [{}, {"fp8": True, "k_scale": 0.03}], ids=["", "fp8"])
@pytest.mark.parametrize("q_len", [1, [1, 70, 0, 3]], ids=["steps", "mixed"])
def test_pages_and_fp8(target, heads, page_size, fp8, q_len):
    heads.cache([2500, 80, 9, 64], q_len, append=True, page_size=page_size, **fp8).check()


@on_heads(TUNED)
@pytest.mark.parametrize("q_len", [2, 100])
@pytest.mark.parametrize("kind", ["window", "window_or_first_tokens", "blocks"])
def test_masks_and_sinks_on_a_cache(target, heads, q_len, kind):
    case = (KINDS | COMBINATIONS)[kind](Draw(target, q_len, 600, heads=heads.count))
    sinks = target.randn(heads.count, dtype=torch.float32) + 4
    heads.cache([600, 130], q_len, capacity=600, sinks=sinks, **case.options).check()


@pytest.mark.sanitizer
@on_heads(EVERY_GPU)
def test_small_calls(target, heads):
    check_seen(*heads.qkv(70, 131, batch=1), causal=True)
    heads.cache([127, 9], [1, 70], append=True, capacity=128, spare_pages=0).check()
