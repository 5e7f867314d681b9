"""Keys that no query sees may hold anything."""

import pytest
import torch

import mask_cases
from checking import Expected, random_d_out, run_attention
from mask_cases import causal, dense, documents, ranges, window
from reference import Grid
from targets import USUAL, Target, on

TARGETS = [*USUAL, Target("cuda", "bf16", 192)]


def check_with_junk(q, k, v, case, **options):
    d_out, grid = random_d_out(q, v), Grid.of(q, k)
    expected = Expected(q, k, v, d_out, sees=case.sees, **options)
    visible = (case.sees(grid) & grid.together).expand(len(grid.b), q.shape[-2], -1, -1)
    hidden = ~visible.any(2).unflatten(1, (k.shape[-2], -1)).any(2).mT
    assert hidden.any()
    k, v = k.clone(), v.clone()
    k[hidden], v[hidden] = torch.inf, torch.nan
    expected.check(run_attention(q, k, v, d_out, mask=case.mask, **options))


def hole(target, *leading):
    visible = torch.ones(*leading, 1, 300, dtype=torch.bool, device=target.device)
    visible[..., 70:100] = False
    return visible


def holes_by_head(target):
    return dense(hole(target, 2, 4) & target.booleans(0.5, 2, 4, 1, 300))


def gaps_between_ranges(target):
    start = torch.arange(200, device=target.device) // 2 * 3
    return ranges(start, start + 2)


CASES = {
    "hole": lambda target: dense(hole(target)),
    "causal_hole": lambda target: causal() & dense(hole(target, 2, 1)),
    "holes_by_head": holes_by_head,
    "gaps_between_ranges": gaps_between_ranges,
    "earlier_document": lambda target: documents(target.indices([0] * 90 + [1] * 210)),
    "blocks": lambda target: mask_cases.blocks(target.indices([[1, 0, 1, 1, 0, 1]]) > 0, 50),
    "before_a_window": lambda target: window(29),
    "after_top_left": lambda target: causal("top_left"),
}


@on(TARGETS)
@pytest.mark.parametrize("name", CASES)
def test_junk_in_them_changes_nothing(target, name):
    check_with_junk(*target.qkv(200, 300, heads=4, kv_heads=2), CASES[name](target))


@on(TARGETS)
@pytest.mark.parametrize("options", [{"softcap": 9.0}, {"deterministic": True}], ids=str)
@pytest.mark.parametrize("name", ["hole", "before_a_window"])
def test_under_other_options(target, name, options):
    check_with_junk(*target.qkv(200, 300), CASES[name](target), **options)


@on(TARGETS)
@pytest.mark.parametrize("name", ["hole", "before_a_window"])
def test_with_few_queries(target, name):
    check_with_junk(*target.qkv(3, 300), CASES[name](target))


@on(TARGETS)
@pytest.mark.parametrize("planned", [False, True])
def test_in_packed_sequences(target, planned):
    q, k, v = target.packed_qkv(200, 500)
    options = {
        "cu_seqlens_q": target.offsets([130, 0, 70]),
        "cu_seqlens_k": target.offsets([211, 40, 249]),
    }
    case = window(20) | window(50, -45) if planned else window(20)
    d_out = random_d_out(q, v)
    expected = Expected(q, k, v, d_out, sees=case.sees, **options)
    k[:25], v[:25], k[211:370], v[211:370] = (torch.nan,) * 4
    expected.check(run_attention(q, k, v, d_out, mask=case.mask, **options))
