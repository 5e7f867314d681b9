"""Scans and shares of latent decoding that one block begins and another ends."""

import pytest
import torch

import attnkit
from bench.contention.holder import Holder
from delta_cases import GATED, GDN, MAMBA, check_named_states, under
from linear_cases import TUNED, check_linear, draw
from mask_cases import dense
from mla_decode_cases import LatentCacheCase
from targets import Target, on

LATENTS = [Target("cuda", "bf16", 576)]
# More than a GPU runs at once, and long enough to be cut.
MANY_SCANS = {"length": 1050, "batch": 9, "heads": 15, "v_dim": 72}


@on(TUNED)
@under(GATED)
def test_more_scans_than_multiprocessors(target, rule):
    check_linear(rule.draw(target, **MANY_SCANS))


@on(TUNED[:1])
def test_the_last_of_three_scans(target):
    check_linear(draw(target, 1050, batch=5, heads=11, only=["slope"]), trained=("q", "k", "v"))


@on(TUNED[:1])
def test_two_blocks_for_each_head(target):
    check_linear(GDN.draw(target, 1050, batch=7, heads=5, group=2, v_dim=192))


@on(TUNED[1:])
def test_states_are_named_in_both_legs(target):
    marks = [[64 * (2 * b + 1) % 1024, 1024 - 64 * b] for b in range(9)]
    check_named_states(GDN.draw(target, **MANY_SCANS), target.indices(marks))


@on(TUNED[1:])
@under([GDN, MAMBA])
def test_long_pieces_and_their_summaries(target, rule):
    check_linear(rule.draw(target, 4 * 8192 + 70, batch=1, heads=33), trained=())


def same_beside_a_holder(call):
    """It has run alone before, as loading a kernel waits for the whole GPU."""
    alone = call()
    with Holder(alone[0].device).holding():
        held = [call() for _ in range(3)]
    for results in (*held, call()):
        torch.testing.assert_close(results, alone, rtol=0, atol=0, equal_nan=True)
    return dict(zip(("out", "lse"), alone, strict=True))


@on(LATENTS)
@pytest.mark.parametrize(
    ("heads", "q_len", "page_size"),
    [(16, 1, 64), (128, 1, 64), (128, 2, 16), (20, 5, 1)],
)
def test_latent_decoding_has_the_same_bits_when_multiprocessors_are_held(
    target, heads, q_len, page_size
):
    lengths = [30_000, 0, 70, *range(100, 8500, 121)]
    case = LatentCacheCase(target, lengths, q_len, heads=heads, page_size=page_size)
    case.check(same_beside_a_holder(lambda: attnkit.mla_decode(**case.arguments, return_lse=True)))


@on(LATENTS)
def test_a_page_that_a_first_leg_missed_still_gives_nan(target):
    case = LatentCacheCase(target, [3000] * 128)
    case.arguments["block_table"][5::16, 0] = -1
    results = same_beside_a_holder(lambda: attnkit.mla_decode(**case.arguments, return_lse=True))
    case.check(results, spoilt=range(5, 128, 16))
    assert results["lse"][5::16].isnan().all()


@on([Target("cuda", "fp16", 512)])
@pytest.mark.parametrize("is_masked", [False, True])
def test_wide_decoding_has_the_same_bits_too(target, is_masked):
    q, (k, v) = target.randn(9, 1, 16, 512), target.randn(2, 9, 20_000, 2, 512)
    mask = dense(target.booleans(0.5, 1, 20_000)).mask if is_masked else None
    same_beside_a_holder(lambda: attnkit.attention(q, k, v, mask=mask, return_lse=True))
