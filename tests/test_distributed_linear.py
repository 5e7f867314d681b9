"""Sequence-parallel linear attention against the one-process recurrence."""

from functools import partial
from unittest import mock

import pytest
import torch
import torch.distributed as dist

from distributed_cases import FP64, LAYOUTS, NARROW, on_a_rank, run_sharded
from distributed_world import among
from linear_cases import FLOATS, Expected, draw, draw_upstream
from linear_reference import recurrence, reference_linear
from targets import Target, on

RECURRENCE = partial(reference_linear, recurrence)


def check_sharded(world, arguments, layout="zigzag", trained=FLOATS, upstream=None):
    upstream = upstream or draw_upstream(arguments)
    results = run_sharded(world, "linear_attention", arguments, upstream, layout, trained=trained)
    assert results["out"].dtype == arguments["q"].dtype
    assert results["final_state"].dtype == torch.promote_types(results["out"].dtype, torch.float32)
    Expected(arguments, upstream, RECURRENCE, trained).check(results)


@among(1, 2, 3, 4)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_argument(world, layout):
    # The ranks cannot share a state of 7 by 5 evenly.
    arguments = draw(Target("cpu", "fp64", 7), 48, heads=3, v_dim=5)
    check_sharded(world, arguments | {"scale": -0.3}, layout)


@among(3)
@pytest.mark.parametrize("only", [(), ("slope",), ("log_gate",), ("state",)], ids=str)
def test_absent_arguments(world, only):
    arguments = draw(FP64, 18, only=only)
    check_sharded(world, arguments, upstream=(draw_upstream(arguments)[0], None))


@among(2)
@pytest.mark.parametrize("trained", FLOATS)
def test_one_trained_array(world, trained):
    arguments = draw(FP64, 12)
    d_out, d_final_state = draw_upstream(arguments)
    # The final state does not depend on q.
    upstream = d_out, None if trained == "q" else d_final_state
    check_sharded(world, arguments, trained=[trained], upstream=upstream)


@among(4)
def test_states_smaller_than_the_group_and_chunks_of_one_token(world):
    check_sharded(world, draw(Target("cpu", "fp64", 1), 8, heads=1))


@among(2)
def test_no_tokens_pass_the_state_on(world):
    arguments = draw(FP64, 0)
    upstream = draw_upstream(arguments)
    results = run_sharded(world, "linear_attention", arguments, upstream)
    assert results["final_state"].equal(arguments["state"])
    assert results["d_state"].equal(upstream[1])


@among(3)
@pytest.mark.parametrize("dtype", ["fp32", "fp64"])
@pytest.mark.parametrize("log_decay", [-20, -100, -torch.inf])
def test_steep_decays(world, dtype, log_decay):
    arguments = draw(Target("cpu", dtype, 8), 48, heads=3, only=("log_gate", "state"))
    # At every token; inside a chunk and at the edges of two; and throughout one chunk.
    arguments["log_gate"][:, :, 0] = log_decay
    arguments["log_gate"][:, [3, 16, 31], 1] = log_decay
    arguments["log_gate"][:, 8:16, 2] = log_decay
    upstream = draw_upstream(arguments)
    results = run_sharded(world, "linear_attention", arguments, upstream)
    exact = Expected(arguments, upstream, RECURRENCE).exact
    for name, got in results.items():
        allowed = {"fp32": 1e-4, "fp64": 1e-11}[dtype] * exact[name].abs().max()
        assert (got - exact[name]).abs().max() <= allowed, name


@on(NARROW)
@among(4)
def test_16_bits(world, target):
    check_sharded(world, draw(target, 128, batch=1))


def bytes_exchanged(arguments, upstream):
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        on_a_rank("linear_attention", arguments, upstream)
    return sum(call.args[1].nbytes for call in exchange.call_args_list)


@among(2, 4)
def test_traffic_grows_with_neither_the_length_nor_the_group(world):
    for length in (8, 256):
        arguments = draw(Target("cpu", "fp32", 32), length)
        for count in world.run(bytes_exchanged, arguments, draw_upstream(arguments)):
            # Each pass sends two states, then two more and the final one, and a few decays.
            assert 10 <= count / arguments["state"].nbytes < 10.1
