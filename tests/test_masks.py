"""Attention under each kind of mask, and under expressions of them."""

import functools
import operator
import random

import hypothesis
import pytest
import torch
from hypothesis import strategies

import attnkit
import mask_cases
from attnkit import masks
from checking import assert_zero, check_attention
from mask_cases import COMBINATIONS, KINDS, Draw
from reference import Grid
from targets import EACH_DEVICE, EVERY_GPU, SM80, USUAL, on

CASES = KINDS | COMBINATIONS


@on(USUAL)
@pytest.mark.parametrize("name", CASES)
def test_mask(target, name):
    lengths = (530, 777) if target.on_gpu else (210, 290)
    case = CASES[name](Draw(target, *lengths))
    check_attention(*target.qkv(*lengths, kv_heads=1), **case.options)


@on(EACH_DEVICE)
@pytest.mark.parametrize("name", KINDS)
def test_mask_with_causal_and_more_queries_than_keys(target, name):
    case = KINDS[name](Draw(target, 300, 170))
    check_attention(*target.qkv(300, 170), causal=True, **case.options)


@on(USUAL)
@pytest.mark.parametrize(
    ("left", "right"), [(0, 0), (63, 0), (128, 64), (17, None), (None, -1), (-2, 9), (2**40, 2**40)]
)
def test_window_bounds(target, left, right):
    check_attention(*target.qkv(400, batch=1), **mask_cases.window(left, right).options)


@on(USUAL)
def test_window_of_3_has_four_equal_weights(target):
    q, k, v = target.qkv(200, batch=1, heads=1)
    keys = torch.arange(200, device=target.device)
    v[0, :, 0] = keys[:, None] % 16 == torch.arange(target.dim, device=target.device)
    out = attnkit.attention(q.zero_(), k, v, mask=masks.window(3))
    assert torch.equal(out[0, 3:], v[0].unfold(0, 4, 1).sum(-1) / 4)


@on(EACH_DEVICE)
def test_windows_with_nothing_in_common_hide_everything(target):
    case = mask_cases.window(None, -150) & mask_cases.window(3)
    results = check_attention(*target.qkv(300), **case.options)
    assert_zero(results["out"], results["d_q"], results["d_k"], results["d_v"])


@on(USUAL)
def test_boolean_array_with_hidden_rows_and_keys(target):
    visible = target.booleans(0.7, 400, 400)
    visible[3] = visible[190:390] = visible[:, 120:330] = False
    results = check_attention(*target.qkv(400, batch=1), mask=visible, sees=lambda _: visible)
    assert_zero(results["out"][:, 3], results["d_q"][:, 190:390], results["d_k"][:, 120:330])
    assert (results["lse"][:, 3] == -torch.inf).all()


@on(EACH_DEVICE)
@pytest.mark.parametrize("shape", [(), (150,), (130, 1), (2, 1, 1), (2, 1, 130, 150)], ids=str)
def test_boolean_arrays_broadcast(target, shape):
    visible = target.booleans(0.7, *shape)
    check_attention(*target.qkv(130, 150), mask=visible, sees=lambda _: visible)


@on(EACH_DEVICE)
def test_strided_mask_arrays(target):
    visible = target.booleans(0.5, 150, 131).T[1:].expand(2, 2, 130, 150)
    start, end = target.randint(0, 150, 130, 2).T
    case = mask_cases.dense(visible) | mask_cases.ranges(start, end.long().expand(2, 130))
    check_attention(*target.qkv(130, 150), **case.options)


@on(EACH_DEVICE)
def test_ranges_far_outside_the_keys_are_clamped(target):
    values = target.indices([-(2**62), -(2**32) + 5, -1, 7, 2**31, 2**32 + 5, 2**62], torch.int64)
    case = mask_cases.ranges(*torch.cartesian_prod(values, values).T)
    check_attention(*target.qkv(49, 150), **case.options)


@on(USUAL)
def test_masked_scores_are_excluded_however_large(target):
    q, k, v = target.qkv(140)
    q, v[:, 100:] = q.abs(), 100
    k[:, 100:] = 200
    check_attention(q, k, v, **Draw(target, 140, 140).first_keys(100).options)


@on(EVERY_GPU)
def test_sparse_mask_over_many_more_tiles_than_multiprocessors(target):
    draw = Draw(target, 900, 900, batch=3, heads=16)
    case = draw.blocks() & draw.tiled_ranges() | draw.documents(2) & mask_cases.window(30)
    check_attention(*target.qkv(900, batch=3, heads=16, kv_heads=4), **case.options)


@on(SM80)
def test_each_head_has_its_mask_where_one_block_sums_a_group(target):
    case = Draw(target, 70, 130, batch=200, heads=8).blocks(64)
    check_attention(*target.qkv(70, 130, batch=200, heads=8, kv_heads=2), **case.options)


@on(USUAL)
def test_mask_over_more_keys_than_one_word_of_tiles(target):
    draw = Draw(target, 150, 9000 if target.on_gpu else 4200, batch=1, heads=1)
    arrays = target.qkv(draw.q_len, draw.k_len, batch=1, heads=1)
    check_attention(*arrays, **(draw.blocks(256) | draw.first_keys(3)).options)


@on(EACH_DEVICE)
def test_mask_over_more_rows_than_one_word_of_tiles(target):
    draw = Draw(target, 4500, 200, batch=1, heads=1)
    check_attention(*target.qkv(4500, 200, batch=1, heads=1), **draw.tiled_ranges().options)


@on(EACH_DEVICE)
@pytest.mark.parametrize("shape", ["balanced", "left", "right"])
def test_sixteen_masks_in_one_expression(target, shape):
    draw = Draw(target, 70, 90)
    cases = [draw.ranges() for _ in range(16)]
    if shape == "balanced":
        for join in (operator.and_, operator.or_, operator.and_, operator.or_):
            cases = list(map(join, cases[::2], cases[1::2]))
    joins = iter([operator.and_, operator.or_] * 8)
    case = functools.reduce(
        lambda a, b: next(joins)(*((a, b) if shape == "left" else (b, a))), cases
    )
    check_attention(*target.qkv(70, 90), **case.options)


@on(EACH_DEVICE)
@pytest.mark.parametrize(("batch", "q_len", "k_len"), [(2, 0, 9), (2, 9, 0), (0, 9, 9)])
def test_masks_on_empty_arrays(target, batch, q_len, k_len):
    draw = Draw(target, q_len, k_len, batch)
    q, k, v = (x.requires_grad_() for x in target.qkv(q_len, k_len, batch=batch))
    out = attnkit.attention(q, k, v, mask=(draw.row_ends(2) | draw.dense()).mask)
    assert_zero(out, *torch.autograd.grad(out.sum(), (q, k, v)))


EXPRESSIONS = strategies.recursive(
    strategies.sampled_from(sorted(KINDS)),
    lambda operands: strategies.tuples(strategies.sampled_from("&|"), operands, operands),
    max_leaves=6,
)


def drawn(expression, draw):
    if isinstance(expression, str):
        return KINDS[expression](draw)
    symbol, *operands = expression
    first, second = (drawn(operand, draw) for operand in operands)
    return first & second if symbol == "&" else first | second


@on(USUAL)
def test_random_expressions(target, seed):
    lengths = strategies.integers(8, 600 if target.on_gpu else 200)

    @hypothesis.seed(seed)
    @hypothesis.settings(max_examples=15, phases=[hypothesis.Phase.generate])
    @hypothesis.given(
        EXPRESSIONS, lengths, lengths, strategies.booleans(), strategies.integers(0, 999)
    )
    def agrees_with_its_definition(expression, q_len, k_len, causal, values):
        random.seed(values)
        torch.manual_seed(values)
        case = drawn(expression, Draw(target, q_len, k_len))
        q, k, v = target.qkv(q_len, k_len)
        check_attention(q, k, v, causal=causal, **case.options)
        booleans = torch.as_tensor(case.mask.to_dense(q_len, k_len), device=target.device)
        assert (booleans == case.sees(Grid.of(q, k))).all()

    agrees_with_its_definition()
