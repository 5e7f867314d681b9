"""DTensors over gloo, against the same call on whole tensors in fp64."""

import functools

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import Replicate, Shard, distribute_tensor, init_device_mesh
from torch.distributed.tensor.debug import CommDebugMode

import attnkit
from attnkit import masks
from distributed_world import among
from transform_cases import FP64, assert_same

BATCH, HEADS, WHOLE = Shard(0), Shard(2), Replicate()


@functools.cache
def mesh_of(axes):
    return init_device_mesh("cpu", (dist.get_world_size(),) if axes == 1 else (2, 2))


def with_options(q, k, v, bias, sinks):
    ids = torch.arange(4)[:, None] * torch.arange(7) // 6
    mask = masks.documents(ids) | masks.row_ends(torch.arange(4 * 7).view(1, 4, 7) % 5)
    options = {"bias": bias, "sinks": sinks, "mask": mask, "dropout_p": 0.3, "seed": 7}
    out, lse = attnkit.attention(q, k, v, **options, return_lse=True)
    return out * lse[..., None]


def drop_in(*arrays):
    heads_first = (x.transpose(1, 2) for x in arrays)
    out = attnkit.scaled_dot_product_attention(*heads_first, is_causal=True, enable_gqa=True)
    return out.transpose(1, 2)


def routed(*arrays):
    with attnkit.route_sdpa():
        heads_first = (x.transpose(1, 2) for x in arrays)
        return torch.nn.functional.scaled_dot_product_attention(*heads_first).transpose(1, 2)


def delta(q, k, v, gate):
    return attnkit.delta_attention(q, k, v, gate.sigmoid(), normalize_qk=True)[0]


def merged(first, second, *lses):
    return attnkit.merge([first, second], lses)[0]


ROWS = 4, 7, 4, 6
CALLS = {
    "options": (with_options, [ROWS] * 3, [(4, 7, 7), (4,)]),
    "grouped": (drop_in, [ROWS, (4, 7, 2, 6), (4, 7, 2, 6)], []),
    "one_kv_head": (drop_in, [ROWS], [(4, 7, 1, 6), (4, 7, 1, 6)]),
    "routed": (routed, [ROWS] * 3, []),
    "delta": (delta, [ROWS, ROWS, ROWS, ROWS[:3]], []),
    "merge": (merged, [ROWS, ROWS, ROWS[:3], ROWS[:3]], []),
    "mla": (attnkit.mla_attention, [ROWS], [(4, 7, 5), (5, 4, 6), (5, 4, 6)]),
}


def on_a_rank(function, sharded, replicated, placements, is_compiled=False):
    """The result, its placements, the collectives of the forward, and the gradients."""
    mesh = mesh_of(len(placements))
    leaves = [distribute_tensor(x, mesh, placements).requires_grad_() for x in sharded]
    leaves += [distribute_tensor(x, mesh).requires_grad_() for x in replicated]
    if is_compiled:
        out, sent = torch.compile(function, fullgraph=True, backend="aot_eager")(*leaves), 0
    else:
        with CommDebugMode() as collectives:
            out = function(*leaves)
        sent = collectives.get_total_counts()
    gradients = torch.autograd.grad(out.full_tensor().sin().sum(), leaves)
    return out.placements, sent, [x.full_tensor().detach() for x in (out, *gradients)]


def check(world, name, placements, stays=True, **options):
    function, *shapes = CALLS[name]
    sharded, replicated = ([FP64.randn(*x) for x in part] for part in shapes)
    leaves = [x.clone().requires_grad_() for x in (*sharded, *replicated)]
    out = function(*leaves)
    expected = [out, *torch.autograd.grad(out.sin().sum(), leaves)]
    replies = world.run(on_a_rank, function, sharded, replicated, placements, **options)
    for kept, sent, found in replies:
        assert_same(found, expected)
        assert not stays or (kept, sent) == (placements, 0)


@among(2)
@pytest.mark.parametrize("name", CALLS)
@pytest.mark.parametrize("placement", [BATCH, HEADS, WHOLE], ids=str)
def test_shards_stay_where_they_are(world, name, placement):
    check(world, name, (placement,))


@among(4)
@pytest.mark.parametrize("placements", [(BATCH, HEADS), (HEADS, HEADS), (WHOLE, BATCH)], ids=str)
def test_a_mesh_of_two_axes(world, placements):
    check(world, "options", placements)


@among(3)
@pytest.mark.parametrize("placement", [BATCH, HEADS, Shard(3)], ids=str)
def test_other_splits_are_redistributed(world, placement):
    check(world, "grouped", (placement,), stays=False)


@among(2)
@pytest.mark.parametrize("name", ["grouped", "options"])
def test_compiled(world, name):
    check(world, name, (HEADS,), is_compiled=True)


def replicas_with_dropout(x):
    torch.manual_seed(dist.get_rank())
    x = distribute_tensor(x, mesh_of(1))
    return attnkit.attention(x, x, x, dropout_p=0.5).to_local()


@among(2)
def test_replicas_drop_the_same_scores(world):
    assert torch.equal(*world.run(replicas_with_dropout, FP64.randn(*ROWS)))


def appended(q, cache, placement):
    q = distribute_tensor(q, mesh_of(1), [HEADS])
    caches = [distribute_tensor(cache.clone(), mesh_of(1), [placement]) for _ in "kv"]
    out = attnkit.attention_with_cache(q, *caches, [0, 1, 2, 3], k=q, v=q)
    return [x.full_tensor() for x in (out, *caches)]


def refusal(function, *arguments):
    with pytest.raises((ValueError, NotImplementedError)) as error:
        function(*arguments)
    return str(error.value)


@among(2)
def test_a_cache_is_written_in_place(world):
    q, cache = FP64.randn(4, 2, 4, 6), FP64.randn(*ROWS)
    caches = cache.clone(), cache.clone()
    expected = [attnkit.attention_with_cache(q, *caches, [0, 1, 2, 3], k=q, v=q), *caches]
    assert_same(world.run(appended, q, cache, HEADS), [expected] * 2)
    assert "k_cache: expected a DTensor placed" in world.run(refusal, appended, q, cache, BATCH)[0]


@among(2)
def test_sharded_tokens_are_refused(world):
    arguments = drop_in, [FP64.randn(4, 8, 4, 6)] * 3, [], (Shard(1),)
    assert "use attnkit.distributed" in world.run(refusal, on_a_rank, *arguments)[0]


@among(2)
def test_shapes_are_checked_before_they_are_cut(world):
    arguments = attnkit.attention, [FP64.randn(2, 7, 4, 6)], [FP64.randn(1, 7, 4, 6)] * 2, (BATCH,)
    assert "k: expected batch" in world.run(refusal, on_a_rank, *arguments)[0]


def penalty_gradients(q, kv, is_sharded):
    if is_sharded:
        q, kv = distribute_tensor(q, mesh_of(1), [HEADS]), distribute_tensor(kv, mesh_of(1))
    leaves = [x.clone().requires_grad_() for x in (q, kv)]
    loss = drop_in(*leaves, leaves[1] * 2).sin().sum()
    gradients = torch.autograd.grad(loss, leaves, create_graph=True)
    found = torch.autograd.grad(sum(x.square().sum() for x in gradients), leaves)
    return [x.full_tensor() if is_sharded else x for x in found]


@among(2)
def test_second_derivatives(world):
    arrays = FP64.randn(*ROWS), FP64.randn(4, 7, 1, 6)
    if torch.__version__ < "2.16":
        assert "create_graph" in world.run(refusal, penalty_gradients, *arrays, True)[0]
    else:
        expected = penalty_gradients(*arrays, False)
        assert_same(world.run(penalty_gradients, *arrays, True), [expected] * 2)
