"""Linear attention and its gradients against the recurrence."""

import itertools

import pytest
import torch

import attnkit
from attnkit._ops.linear import LinearAttention
from checking import assert_zero
from graphs import busy_stream, capture
from linear_cases import (
    EACH_KERNEL,
    GENERAL,
    PORTABLE,
    TUNED,
    USUAL,
    Expected,
    by_recurrence,
    check_linear,
    differentiated,
    draw,
    draw_upstream,
    exact_linear,
    run_linear,
)
from targets import EVERY_CPU, ONE_CPU, Target, on


@on(USUAL)
def test_against_the_recurrence_itself(target):
    check_linear(draw(target, 70) | {"scale": 0.3}, exact=by_recurrence)


@on(EVERY_CPU)
def test_every_cpu_kernel(target):
    check_linear(draw(target, 300, v_dim=75))


@on(
    [
        Target(backend, dtype, dim)
        for backend in ("cuda", "sm80")
        for dtype in ("bf16", "fp16")
        for dim in (64, 128)
    ]
)
@pytest.mark.parametrize("v_dim", [64, 128])
def test_every_tuned_kernel(target, v_dim):
    arguments = draw(target, 200, heads=3, v_dim=v_dim)
    assert attnkit.explain_linear(**arguments).startswith(target.family)
    check_linear(arguments)


@on([Target("cuda", "fp32", 256), Target("cuda", "bf16", 576), Target("cuda", "fp16", 43)])
@pytest.mark.parametrize("v_dim", [575, 256, 64, 5])
def test_wide_and_odd_heads_on_a_gpu(target, v_dim):
    arguments = draw(target, 150, v_dim=v_dim)
    assert attnkit.explain_linear(**arguments).startswith(
        "sm80" if target.dim <= 256 else "general"
    )
    check_linear(arguments)


@on([Target("cpu", "fp32", 1), Target("cpu", "fp32", 576), Target("cuda", "fp32", 1)])
@pytest.mark.parametrize("v_dim", [1, 130])
def test_extreme_dims(target, v_dim):
    check_linear(draw(target, 100, v_dim=v_dim))


@on(EACH_KERNEL)
@pytest.mark.parametrize("length", [1, 2, 31, 64, 65, 256, 257])
def test_lengths(target, length):
    check_linear(draw(target, length))


@on(EACH_KERNEL)
@pytest.mark.parametrize("only", [(), ("slope",), ("log_gate",), ("state",), ("slope", "log_gate")])
def test_absent_arguments(target, only):
    check_linear(draw(target, 130, only=only))


@on(EACH_KERNEL)
@pytest.mark.parametrize("scale", [0, -1.5])
def test_scales(target, scale):
    check_linear(draw(target, 100) | {"scale": scale})


@on(EACH_KERNEL)
@pytest.mark.parametrize("used", ["out", "final_state"])
def test_gradients_through_one_result(target, used):
    arguments = draw(target, 130)
    d_out, d_final_state = draw_upstream(arguments)
    check_linear(arguments, (d_out, None) if used == "out" else (None, d_final_state))


@on(EACH_KERNEL)
@pytest.mark.parametrize("trained", [("v",), ("slope",), ("log_gate",), ("state",)])
def test_one_trained_array(target, trained):
    check_linear(draw(target, 100), trained=trained)


@on([Target("cpu", "fp32", 8), Target("cuda", "fp32", 8)])
def test_errors_do_not_grow_with_the_length(target):
    arguments = draw(target, 16384, batch=1)
    arguments["slope"][1] = 1e-5
    arguments["log_gate"][..., 1] = 0
    check_linear(arguments)


@on(USUAL)
def test_packed_sequences(target):
    arguments = draw(target, 280, lengths=[0, 70, 1, 0, 129, 64, 0], first=5)
    outside = [*range(5), *range(269, 280)]
    upstream = draw_upstream(arguments)
    expected = Expected(arguments, upstream)
    for array in (*(arguments[name] for name in ("q", "k", "v", "log_gate")), upstream[0]):
        array[outside] = torch.nan
    results = run_linear(arguments, upstream)
    expected.check(results)
    assert_zero(*(results[name][outside] for name in ("out", "d_q", "d_k", "d_v", "d_log_gate")))
    assert results["final_state"][[0, 3, 6]].equal(arguments["state"][[0, 3, 6]])


@on(EACH_KERNEL)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float64])
def test_gates_have_a_dtype_of_their_own(target, dtype):
    arguments = draw(target, 100)
    arguments |= {name: arguments[name].to(dtype) for name in ("slope", "log_gate")}
    results = check_linear(arguments)
    assert results["d_slope"].dtype == results["d_log_gate"].dtype == dtype


@on(USUAL)
@pytest.mark.parametrize("gate", ["slope", "log_gate"])
def test_strong_decays(target, gate):
    arguments = draw(target, 100, heads=4, only=(gate, "state"))
    rates = torch.tensor([0.0, 1, 20, 100], device=target.device)
    arguments[gate][:] = rates if gate == "slope" else -rates
    check_linear(arguments)


@on(EACH_KERNEL)
def test_gates_that_grow_the_state(target):
    arguments = draw(target, 150)
    arguments["log_gate"] = 0.1 * torch.randn_like(arguments["log_gate"])
    arguments["slope"][1] = -0.01
    check_linear(arguments)


@on(EACH_KERNEL)
def test_a_nan_in_q_spoils_only_its_row(target):
    arguments = draw(target, 100)
    expected = Expected(arguments, trained=())
    arguments["q"][1, 40, 0, 3] = torch.nan
    out, final_state = attnkit.linear_attention(**arguments)
    assert out[1, 40, 0].isnan().all()
    out[1, 40, 0] = expected.exact["out"][1, 40, 0]
    expected.check({"out": out, "final_state": final_state})


@on([Target("cpu", "fp32", 2), Target("cuda", "fp32", 2)])
@pytest.mark.parametrize(("batch", "heads"), [(65536, 1), (1, 65536)])
def test_huge_batches_and_head_counts(target, batch, heads):
    arguments = draw(target, 3, batch=batch, heads=heads)
    upstream = draw_upstream(arguments)
    exact = differentiated(exact_linear, arguments, upstream, torch.float64)
    for name, got in run_linear(arguments, upstream).items():
        assert (got - exact[name]).abs().max() < 1e-4 * exact[name].abs().max(), name


@on(EACH_KERNEL)
def test_two_calls_in_a_row_equal_one(target):
    arguments = draw(target, 200)
    upstream = draw_upstream(arguments)

    def in_two(slope, state, **tokens):
        outs = []
        for part in (slice(77), slice(77, None)):
            own = {name: x[:, part] for name, x in tokens.items()}
            out, state = attnkit.linear_attention(**own, slope=slope, state=state)
            outs.append(out)
        return torch.cat(outs, 1), state

    Expected(arguments, upstream).check(differentiated(in_two, arguments, upstream))


@on(EACH_KERNEL)
def test_inputs_are_unchanged_and_results_repeat(target):
    arguments = draw(target, 600, batch=1)
    before, upstream = {name: x.clone() for name, x in arguments.items()}, draw_upstream(arguments)
    first, second = (run_linear(arguments, upstream) for _ in range(2))
    assert all(arguments[name].equal(x) for name, x in before.items())
    assert all(second[name].equal(x) for name, x in first.items())


@on(ONE_CPU)
def test_results_may_be_overwritten_before_the_backward(target):
    def halved(**arrays):
        return [x.mul_(0.5) for x in attnkit.linear_attention(**arrays)]

    arguments = draw(target, 20)
    upstream = draw_upstream(arguments)
    results = differentiated(halved, arguments, upstream)
    Expected(arguments, upstream).check({name: 2 * x for name, x in results.items()})


@on(ONE_CPU)
def test_the_gates_gradients_are_computed_only_when_wanted(target, monkeypatch):
    def spy(call, name, inputs, arrays, invoke=LinearAttention.invoke):
        asked[name] = set(arrays)
        return invoke(call, name, inputs, arrays)

    asked = {}
    monkeypatch.setattr(LinearAttention, "invoke", spy)
    check_linear(draw(target, 20), trained=("q", "k", "v"))
    assert asked["linear_attention_backward"] - {"d_out", "d_final_state"} == {"d_q", "d_k", "d_v"}


@on(TUNED[:1] + PORTABLE + GENERAL)
def test_a_graph_replays_with_new_values_and_lengths(target):
    arguments = draw(target, 700, lengths=[350, 350])
    upstream = draw_upstream(arguments)
    graph, results = capture(lambda: differentiated(attnkit.linear_attention, arguments, upstream))
    for name, array in draw(target, 700, lengths=[12, 650]).items():
        arguments[name].copy_(array)
    graph.replay()
    Expected(arguments, upstream).check(results)


@on(TUNED[:1])
def test_inputs_made_late_on_a_side_stream(target):
    arguments = draw(target, 600, batch=1)
    upstream, late = draw_upstream(arguments), torch.zeros_like(arguments["k"])
    with busy_stream():
        inputs = arguments | {"k": late.copy_(arguments["k"])}
        results = differentiated(attnkit.linear_attention, inputs, upstream)
    Expected(arguments, upstream).check(results)


@on([Target("cpu", "fp32", 64), Target("cpu", "bf16", 64)])
def test_the_tolerances_catch_small_faults(target):
    arguments = draw(target, 200)
    upstream = draw_upstream(arguments)
    expected = Expected(arguments, upstream)
    faults = [
        {"slope": 1.25 * arguments["slope"]},
        {"log_gate": arguments["log_gate"].roll(1, 1)},
        {"state": 0 * arguments["state"]},
    ]
    for fault, name in itertools.product(faults, ["out", "d_q", "d_log_gate"]):
        with pytest.raises(AssertionError, match=name):
            expected.check({name: run_linear(arguments | fault, upstream)[name]})
    if target.dtype == torch.float32:
        with pytest.raises(AssertionError, match="d_slope"):
            expected.check({"d_slope": 1.02 * run_linear(arguments, upstream)["d_slope"]})
