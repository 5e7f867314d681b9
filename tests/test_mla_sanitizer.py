"""Small GPU cases that reach each kernel of latent attention, for compute-sanitizer."""

import pytest

from mask_cases import Draw
from mla_cases import DEEPSEEK, check_mla, draw, forced_form, in_forms  # noqa: F401
from mla_decode_cases import LatentCacheCase, check_decode
from targets import Target, on

pytestmark = pytest.mark.sanitizer

LATENT_KERNEL = [Target(backend, "bf16", 576) for backend in ("cuda", "sm80")]


@on([Target("cuda", "fp32", 17), Target("cuda", "bf16", 24)])
@in_forms("fused")
def test_fused(target, form):
    check_mla(draw(target, 70, 131, rank=23, rope_dim=5), **Draw(target, 70, 131).ranges().options)


@on([Target("cuda", "bf16", 128)])
@in_forms("expanded")
def test_expanded_to_192_and_128(target, form):
    check_mla(draw(target, 150, 197, batch=1, heads=2, **DEEPSEEK))


@on(LATENT_KERNEL)
@pytest.mark.parametrize(("heads", "page_size"), [(5, 7), (96, 64), (16, None)])
def test_latent_decode_up_to_the_last_slot(target, heads, page_size):
    check_decode(target, [0, 70, 448], 2, heads=heads, page_size=page_size, capacity=448)


@on([Target("cuda", "fp32", 29)])
def test_general_decode(target):
    check_decode(target, [0, 70, 301], 2, heads=5, page_size=7, capacity=301)


@on(LATENT_KERNEL)
def test_wild_lengths_and_page_ids(target, monkeypatch):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    case = LatentCacheCase(target, [70] * 4)
    case.arguments["cache_lens"][:2] = target.indices([2**31 - 1, -(2**31)])
    case.arguments["block_table"][2] = 2**31 - 1
    case.check(spoilt=[0, 1, 2])
