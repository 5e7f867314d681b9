"""Ulysses attention against the one-process reference."""

import itertools

import pytest
import torch

from attnkit import distributed, masks
from checking import Expected
from distributed_cases import (
    FP64,
    LAYOUTS,
    NARROW,
    assembled,
    check_softmax,
    draw_softmax_upstream,
    on_a_rank,
)
from distributed_world import among
from mask_cases import Draw, selected
from targets import on


def check_ulysses(world, *arrays, **options):
    check_softmax(world, "ulysses_attention", *arrays, **options)


@among(1, 2, 3, 4)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kv_heads", [1, 2, 3, 12])
def test_any_number_of_kv_heads(world, layout, kv_heads):
    q, k, v = FP64.qkv(24, heads=12, kv_heads=kv_heads)
    check_ulysses(world, q, k, v[..., :5], causal=True, layout=layout)


@among(2, 3)
def test_options_for_each_head(world):
    q, k, v = FP64.qkv(24, 36, heads=6, kv_heads=2)
    visible, start = FP64.booleans(0.7, 2, 6, 24, 36), FP64.randint(0, 18, 2, 6, 24)
    slopes = FP64.randn(2, 6).abs() / 8
    for options in (
        {"sinks": FP64.randn(6), "alibi_slopes": slopes, "scale": 0.5, "softcap": 3.0},
        {"bias": FP64.randn(2, 6, 24, 36), "alibi_slopes": slopes[0].tolist()},
        {"bias": FP64.randn(6, 1, 36)},
        {"bias": FP64.randn(2, 1, 24, 36)},
        {"bias": FP64.randn(24, 36)},
        {"mask": visible, "sees": lambda _: visible},
        {"mask": visible[0].numpy(), "sees": lambda _: visible[0]},
        Draw(FP64, 24, 36, heads=6).blocks((5, 3)).options,
        Draw(FP64, 24, 36, heads=6).function_of_ranges().options,
        {
            "mask": masks.ranges(start, start + 15) & masks.window(20) & visible[:, :1],
            "sees": lambda grid: (
                (start[..., None] <= grid.j)
                & (grid.j < start[..., None] + 15)
                & (grid.p - 20 <= grid.j)
                & (grid.j <= grid.p)
                & visible[:, :1]
            ),
        },
    ):
        check_ulysses(world, q, k, v, **options)


@among(2, 3)
@pytest.mark.parametrize(("kv_heads", "lists"), [(2, 1), (2, 2), (2, 12), (3, 3), (6, 6)])
def test_selections(world, kv_heads, lists):
    indices = FP64.randint(-1, 18, 2, lists, 24, 4)
    sees = selected(indices, 2).sees
    for given in indices, indices.numpy():
        arrays = FP64.qkv(24, 36, heads=12, kv_heads=kv_heads)
        check_ulysses(world, *arrays, mask=masks.selected(given, 2), sees=sees)


@among(3)
def test_packed_sequences(world):
    arrays = FP64.packed_qkv(42, heads=6, kv_heads=2)
    check_ulysses(world, *arrays, causal=True, cu_seqlens_q=[0, 5, 5, 31, 42])


@among(2)
def test_empty_arrays(world):
    check_ulysses(world, *FP64.qkv(0, 8))
    check_ulysses(world, *FP64.qkv(8, batch=0))


@on(NARROW)
@among(4)
def test_16_bits(world, target):
    check_ulysses(world, *target.qkv(192, batch=1, heads=4, kv_heads=2), causal=True)


def with_dropout(arguments, upstream, generator_seed):
    """What dropout keeps, found as in `dropout_masks`, and the results of the same dropout."""
    batch, length, heads, _ = arguments["q"].shape
    zeros = distributed.shard(torch.zeros(batch, length, heads, 1))
    values = distributed.shard(torch.eye(length)[:, None].expand(batch, length, heads, length))
    dropout = {name: arguments[name] for name in ("dropout_p", "seed")}
    # Training scripts commonly give every rank the same generator.
    torch.manual_seed(generator_seed)
    weights = distributed.ulysses_attention(zeros, zeros, values, **dropout)
    torch.manual_seed(generator_seed)
    results = on_a_rank("ulysses_attention", arguments, upstream)
    return (distributed.unshard(weights) != 0).transpose(1, 2), results


@among(4)
@pytest.mark.parametrize("given_seed", [None, 7, -1])
def test_every_head_has_its_own_dropout(world, given_seed, seed):
    q, k, v = FP64.qkv(64, heads=8)
    upstream = draw_softmax_upstream(q, v)
    arguments = {"q": q, "k": k, "v": v, "dropout_p": 0.5, "seed": given_seed}
    (kept, *_), by_rank = zip(*world.run(with_dropout, arguments, upstream, seed), strict=True)
    for first, second in itertools.combinations(kept.unbind(1), 2):
        assert 0.4 < (first == second).float().mean() < 0.6
    Expected(q, k, v, *upstream, dropout_p=0.5, kept=kept).check(assembled(by_rank))

    later = world.run(with_dropout, arguments, upstream, seed + 1)[0][0]
    assert later.equal(kept) == (given_seed is not None)


def max_logit_on_a_rank(arrays):
    shards = [distributed.shard(x, 1).requires_grad_() for x in arrays]
    out, top = distributed.ulysses_attention(*shards, return_max_logit=True)
    assert out.requires_grad
    assert not top.requires_grad
    return {"lse": top}


@among(2)
def test_max_logit(world):
    q, k, v = FP64.qkv(24)
    expected = torch.einsum("bihd,bjhd->bihj", q, k).amax(-1) * FP64.dim**-0.5
    got = assembled(world.run(max_logit_on_a_rank, (q, k, v)))["lse"]
    torch.testing.assert_close(got, expected)
