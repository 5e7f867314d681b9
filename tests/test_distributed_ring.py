"""Ring attention against the one-process reference, and the order of its work and transfers."""

import random
from collections import defaultdict
from functools import partial
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import attnkit
from attnkit.distributed._ring_schedule import RingSchedule
from attnkit.distributed._sharding import Sharding
from checking import Expected
from distributed_cases import (
    FP64,
    LAYOUTS,
    NARROW,
    check_softmax,
    draw_softmax_upstream,
    on_a_rank,
    run_sharded,
    tokens_of,
)
from distributed_world import among
from targets import on


def check_ring(world, *arrays, **options):
    check_softmax(world, "ring_attention", *arrays, **options)


def in_window(left, right, grid):
    left, right = (10**6 if bound is None else bound for bound in (left, right))
    return (grid.p - left <= grid.j) & (grid.j <= grid.p + right)


def in_document(ids, grid):
    ids = torch.atleast_2d(ids)
    return (ids[:, :, None] == ids[:, None, :])[:, None]


def random_ids(*shape):
    return (torch.rand(shape) < 0.1).cumsum(-1)


@among(1, 2, 3, 4)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("causal", [False, True])
def test_grouped_heads_and_a_narrower_v(world, layout, causal):
    q, k, v = FP64.qkv(72, heads=6, kv_heads=2)
    check_ring(world, q, k, v[..., :5], causal=causal, layout=layout)


@among(1, 3)
@pytest.mark.parametrize("causal", [False, True])
def test_scale_softcap_and_sinks(world, causal):
    options = {"scale": -0.7, "softcap": 2.0, "sinks": FP64.randn(2) + 2, "deterministic": True}
    check_ring(world, *FP64.qkv(30), causal=causal, **options)


@among(2, 4)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("window", [(0, 0), (5, 0), (20, 3), (None, 9), (7, None)], ids=str)
def test_windows(world, layout, window):
    sees = partial(in_window, *window)
    check_ring(world, *FP64.qkv(48), window=window, sees=sees, layout=layout)


@among(1, 3)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_documents(world, layout):
    for ids, causal in ((random_ids(60), False), (random_ids(2, 60).int(), True)):
        sees = partial(in_document, ids)
        check_ring(world, *FP64.qkv(60), document_ids=ids, causal=causal, sees=sees, layout=layout)


@among(4)
def test_the_masks_intersect(world):
    ids = random_ids(2, 64)
    options = {"causal": True, "window": (6, 6), "document_ids": ids.tolist()}

    def sees(grid):
        return in_document(ids, grid) & in_window(6, 6, grid)

    check_ring(world, *FP64.qkv(64), sees=sees, sinks=FP64.randn(2), **options)


@among(3)
@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("lengths", [(6, 6), (12, 42), (42, 12), (0, 12), (12, 0), (0, 0)], ids=str)
def test_short_and_unequal_lengths(world, lengths, causal):
    check_ring(world, *FP64.qkv(*lengths), causal=causal)


@among(1)
def test_one_rank_takes_an_odd_length(world):
    check_ring(world, *FP64.qkv(7), causal=True)


@among(2)
def test_a_loss_from_one_result(world):
    q, k, v = FP64.qkv(16)
    d_out, d_lse = draw_softmax_upstream(q, v)
    for upstream in ((d_out, None), (None, d_lse)):
        arguments = {"q": q, "k": k, "v": v, "causal": True}
        results = run_sharded(world, "ring_attention", arguments, upstream)
        Expected(q, k, v, *upstream, causal=True).check(results)


@on(NARROW)
@among(4)
@pytest.mark.parametrize("causal", [False, True])
def test_16_bits(world, target, causal):
    check_ring(world, *target.qkv(192, batch=1, heads=4, kv_heads=2), causal=causal)


@pytest.mark.parametrize("layout", LAYOUTS)
def test_larger_rings_compute_each_visible_score_once(layout):
    for _ in range(20):
        size = random.randint(2, 12)
        q_len, k_len = (2 * random.randint(1, 3) for _ in range(2))
        left, right = (random.choice([None, 0, random.randrange(k_len * size)]) for _ in range(2))
        q, k = torch.empty(1, q_len, 1, 1), torch.empty(1, k_len, 1, 1)
        counts, distances = torch.zeros(q_len * size, k_len * size), set()
        for rank in range(size):
            sharding = Sharding("unused", rank, size, layout == "zigzag")
            schedule = RingSchedule(sharding, q, k, left, right, None)
            steps = schedule.remote_steps()
            distances.add(tuple(step.distance for step in steps))
            for block in (*schedule.own_halves(), *(step.block for step in steps if step.block)):
                rows = tokens_of(rank, size, q_len * size, layout)[block.rows]
                keys = tokens_of(block.source, size, k_len * size, layout)[block.keys]
                options = schedule.mask_options(block)
                mask = attnkit.masks.causal() if options.get("causal") else options.get("mask")
                visible = True if mask is None else mask.to_dense(len(rows), len(keys))
                counts[rows[:, None], keys] += torch.as_tensor(visible)
        p = torch.arange(q_len * size)[:, None] + (k_len - q_len) * size
        grid = SimpleNamespace(p=p, j=torch.arange(k_len * size))
        assert counts.equal(in_window(left, right, grid).float())
        assert len(distances) == 1


def record_events(arguments, upstream):
    """What a rank does in both passes: ("start", transfers), ("compute", scores) and so on."""
    events = []
    start = dist.batch_isend_irecv

    def recorded_start(operations):
        assert all(op.tensor.is_contiguous() for op in operations)
        transfers = [(op.op is dist.isend, op.peer, op.tensor.dtype) for op in operations]
        events.append(("start", transfers))

        def wait(work):
            events.append(("wait", None))
            work.wait()

        return [SimpleNamespace(wait=partial(wait, work)) for work in start(operations)]

    def recorded(name, event):
        function = getattr(attnkit, name)

        def call(*arrays, **options):
            events.append(event(*arrays, **options))
            return function(*arrays, **options)

        return mock.patch.object(attnkit, name, call)

    def compute(q, k, *_, causal=False, **__):
        return "compute", q.shape[1] * (k.shape[1] - causal * q.shape[1] / 2)

    with (
        mock.patch.object(dist, "batch_isend_irecv", recorded_start),
        recorded("attention", compute),
        recorded("attention_backward", lambda _, *rest, **options: compute(*rest, **options)),
        recorded("merge", lambda outs, _: ("merge", {out.dtype for out in outs})),
    ):
        on_a_rank("ring_attention", arguments, upstream)
    return events


def events_by_rank(world, **options):
    q, k, v = NARROW[0].qkv(48)
    arguments = {"q": q, "k": k, "v": v, **options}
    return world.run(record_events, arguments, draw_softmax_upstream(q, v))


def details(events, kind):
    return [detail for name, detail in events if name == kind]


@among(4)
def test_causal_work_is_even_and_hides_every_transfer(world):
    by_rank = events_by_rank(world, causal=True)
    for events in by_rank:
        assert details(events, "compute") == details(by_rank[0], "compute")
        assert sum(details(events, "compute")) == 2 * 48**2 / 2 / world.size
        order = " ".join(name for name, _ in events)
        assert "start compute" in order
        assert "start wait" not in order


@among(3)
def test_partial_results_and_gradients_are_summed_in_fp32(world):
    for events in events_by_rank(world, causal=True):
        assert details(events, "merge") == [{torch.float32}] * 2
        # Keys make two hops in each pass, and their gradients three.
        dtypes = [transfers[0][2] for transfers in details(events, "start")]
        assert (dtypes.count(torch.bfloat16), dtypes.count(torch.float32)) == (4, 3)


@among(2, 4)
@pytest.mark.parametrize("window", [None, (2, 0)], ids=str)
def test_transfers_pair_up_by_their_order_as_nccl_needs(world, window):
    batches = [details(events, "start") for events in events_by_rank(world, window=window)]
    # A narrow window needs only the two neighbours' keys.
    hops = world.size - 1 if window is None else min(world.size - 1, 2)
    assert len(batches[0]) == 3 * hops + 1
    for together in zip(*batches, strict=True):
        sent, received = defaultdict(list), defaultdict(list)
        for rank, transfers in enumerate(together):
            for sends, peer, dtype in transfers:
                (sent[rank, peer] if sends else received[peer, rank]).append(dtype)
        assert sent == received
