"""Shards, groups, the convention for gradients, and PyTorch's other machinery."""

from functools import partial

import pytest
import torch
import torch.distributed as dist
from torch.utils.checkpoint import checkpoint

import linear_cases
from attnkit import distributed
from checking import Expected
from delta_cases import KDA, MAMBA
from distributed_cases import (
    FP64,
    LAYOUTS,
    RESULTS,
    assembled,
    draw_softmax_upstream,
    on_a_rank,
    run_sharded,
    tokens_of,
)
from distributed_world import TIMEOUT, among
from reference import reference_attention
from targets import Target

each_function = pytest.mark.parametrize("name", RESULTS)


def draw_call(name, target=FP64, length=24):
    """Arguments, upstream gradients and the bounds on the results."""
    if rule := {"linear_attention": MAMBA, "delta_attention": KDA}.get(name):
        arguments = rule.draw(target, length, heads=3, group=2)
        upstream = linear_cases.draw_upstream(arguments)
        return arguments, upstream, linear_cases.Expected(arguments, upstream)
    q, k, v = target.qkv(length, heads=6, kv_heads=3)
    options = {"causal": True, "sinks": target.randn(6)}
    upstream = draw_softmax_upstream(q, v)
    return {"q": q, "k": k, "v": v, **options}, upstream, Expected(q, k, v, *upstream, **options)


def there_and_back(x, **where):
    own = distributed.shard(x, **where)
    assert own.is_contiguous()
    return own.double(), distributed.unshard(own, **where).equal(x)


@among(1, 2, 3, 4)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_shard_and_unshard(world, layout):
    values = torch.randint(0, 9, (48, 24, 72)).permute(2, 0, 1)
    for dim, dtype in ((1, torch.bfloat16), (0, torch.int16), (-1, torch.bool), (2, torch.int64)):
        x = values.to(dtype)
        by_rank = world.run(there_and_back, x, dim=dim, layout=layout)
        for rank, (own, came_back) in enumerate(by_rank):
            tokens = tokens_of(rank, world.size, x.shape[dim], layout)
            assert own.equal(x.index_select(dim, tokens).double())
            assert came_back


def gradients_through_unshard(x, weights):
    own = distributed.shard(x.requires_grad_())
    loss = (distributed.unshard(own) * weights[dist.get_rank()]).sum()
    return torch.autograd.grad(loss, (own, x))


@among(3)
def test_gradients_are_those_of_the_sum_of_the_losses(world):
    x, weights = FP64.randn(2, 12), FP64.randn(3, 2, 12)
    for rank, (d_own, d_x) in enumerate(world.run(gradients_through_unshard, x, weights)):
        tokens = tokens_of(rank, 3, 12)
        torch.testing.assert_close(d_own, weights.sum(0)[:, tokens])
        assert d_x.equal(torch.zeros_like(x).index_copy(1, tokens, d_own))


def in_subgroups(members, *call):
    groups = [dist.new_group(ranks, timeout=TIMEOUT) for ranks in members]
    results = None
    for group, ranks in zip(groups, members, strict=True):
        if dist.get_rank() in ranks:
            results = on_a_rank(*call, group=group)
            whole = distributed.unshard(results["out"], group=group)
            assert distributed.shard(whole, group=group).equal(results["out"])
        else:
            with pytest.raises(
                ValueError, match=f"group: expected one with rank {dist.get_rank()}"
            ):
                on_a_rank(*call, group=group)
    return results


@among(4)
@each_function
@pytest.mark.parametrize("members", [[[0, 2], [1, 3]], [[1, 2, 3], [0]]], ids=str)
def test_subgroups(world, name, members):
    arguments, upstream, expected = draw_call(name)
    by_rank = world.run(in_subgroups, members, name, arguments, upstream)
    for ranks in members:
        expected.check(assembled([by_rank[rank] for rank in ranks]))


def call_on_views(function, q, k, v, **options):
    views = (x.transpose(1, 2).contiguous().transpose(1, 2) for x in (q, k, v))
    return function(*views, **options)


def transposed(function):
    return partial(call_on_views, function)


def checkpointed(function):
    return partial(checkpoint, function, use_reentrant=False)


def compiled(function):
    return torch.compile(function, fullgraph=True, backend="aot_eager")


@among(2)
@each_function
@pytest.mark.parametrize("wrap", [transposed, checkpointed, compiled])
def test_wrapped_calls(world, name, wrap):
    arguments, upstream, expected = draw_call(name)
    expected.check(run_sharded(world, name, arguments, upstream, wrap=wrap))


def call_under_autocast(function, q, k, **rest):
    with torch.autocast("cpu", torch.bfloat16):
        return function(q.float(), k.float(), **rest)


def autocast(function):
    return partial(call_under_autocast, function)


@among(2)
@each_function
def test_autocast_is_a_cast_of_q_k_and_v(world, name):
    arguments, upstream, _ = draw_call(name, Target("cpu", "bf16", 16))
    plain = run_sharded(world, name, arguments, upstream)
    cast = run_sharded(world, name, arguments, upstream, wrap=autocast)
    torch.testing.assert_close(cast, plain)


def differentiate_twice(name):
    x = torch.randn(1, 4, 2, 8, requires_grad=True)
    beta = [torch.rand(1, 4, 2)] if name == "delta_attention" else []
    results = getattr(distributed, name)(x, x, x, *beta)
    out = results[0] if "final_state" in RESULTS[name] else results
    (gradient,) = torch.autograd.grad(out.sum(), x, create_graph=True)
    with pytest.raises(NotImplementedError) as caught:
        gradient.sum().backward()
    return str(caught.value)


@among(2)
@pytest.mark.parametrize("name", ["ring_attention", "linear_attention", "delta_attention"])
def test_a_double_backward_raises(world, name):
    assert all("no second derivatives" in text for text in world.run(differentiate_twice, name))


def penalty_gradient(attend, x):
    x = x.clone().requires_grad_()
    (gradient,) = torch.autograd.grad(attend(x, x, x).sin().sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)[0]


def sharded_penalty_gradient(x):
    own = penalty_gradient(distributed.ulysses_attention, distributed.shard(x))
    return distributed.unshard(own)


@among(2)
def test_ulysses_has_second_derivatives(world):
    x = torch.randn(1, 8, 2, 4, dtype=torch.float64)
    expected = penalty_gradient(lambda *arrays: reference_attention(*arrays)[0], x)
    torch.testing.assert_close(world.run(sharded_penalty_gradient, x), [expected] * 2)


def push_forward(name):
    x = torch.randn(1, 4, 2, 8)
    beta = [torch.rand(1, 4, 2)] if name == "delta_attention" else []
    with pytest.raises(NotImplementedError) as caught:
        torch.func.jvp(lambda q: getattr(distributed, name)(q, x, x, *beta), (x,), (x,))
    return str(caught.value)


@among(2)
@each_function
def test_a_tangent_raises(world, name):
    assert all("takes no tangents" in text for text in world.run(push_forward, name))
