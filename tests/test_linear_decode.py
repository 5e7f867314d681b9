"""Single steps of linear attention on a pool of states."""

import numpy as np
import pytest
import torch

import attnkit
from checking import assert_zero
from graphs import capture
from linear_cases import USUAL, Expected, check_step, draw, draw_step
from targets import EACH_DEVICE, EVERY_CPU, ONE_CPU, ONE_GPU, Target, on


@on([*EVERY_CPU, *(Target("cuda", dtype, 128) for dtype in ("bf16", "fp16", "fp32"))])
def test_a_step_updates_only_its_slots(target):
    check_step(draw_step(target, [4, -1, 0, 2]) | {"scale": -0.3})


@on([Target(backend, "fp32", dim) for backend in ("cpu", "cuda") for dim in (1, 37, 256, 576)])
@pytest.mark.parametrize("v_dim", [1, 12, 75, 256, 515, 576])
def test_dims(target, v_dim):
    check_step(draw_step(target, [1, 3], v_dim=v_dim))


@on(EACH_DEVICE)
@pytest.mark.parametrize("only", [(), ("slope",), ("log_gate",)])
def test_absent_gates(target, only):
    check_step(draw_step(target, [1, 3], only=only))


@on(EACH_DEVICE)
def test_strong_decays(target):
    step = draw_step(target, [1, 3], heads=4)
    step["log_gate"][:] = torch.tensor([-1, -20, -100, -torch.inf])
    check_step(step)


@on(EACH_DEVICE)
@pytest.mark.parametrize("slots", [[0, -1], [-1, -1], []])
def test_padding_leaves_the_last_slot_alone(target, slots):
    step = draw_step(target, slots)
    for name in ("q", "k", "v", "log_gate"):
        step[name][step["slots"] == -1] = torch.nan
    check_step(step)


@on(EACH_DEVICE)
@pytest.mark.parametrize("kind", ["list", "int64", "strided"])
def test_kinds_of_slots(target, kind):
    step = draw_step(target, [3, -1, 1])
    slots = step["slots"]
    kinds = {"list": slots.tolist(), "int64": slots.long(), "strided": slots.repeat(2)[::2]}
    check_step(step | {"slots": kinds[kind]})


@on(EACH_DEVICE)
@pytest.mark.parametrize("layout", ["transposed", "one layer of many", "unaligned"])
def test_layouts(target, layout):
    step = draw_step(target, [3, 1])
    for name in ("q", "k", "v", "states"):
        x = step[name]
        if layout == "transposed":
            step[name] = x.mT.contiguous().mT
        elif layout == "one layer of many":
            step[name] = torch.stack([x, x, x], 1)[:, 1]
        else:
            step[name] = x.new_empty(x.numel() + 1)[1:].view(x.shape).copy_(x)
    check_step(step)


@on(USUAL)
def test_prefill_then_decode_equals_one_long_prefill(target):
    arguments, prompt, slots = draw(target, 90), 75, [2, 0]
    tokens = {name: arguments[name] for name in ("q", "k", "v", "log_gate")}
    out, state = attnkit.linear_attention(
        **arguments | {n: x[:, :prompt] for n, x in tokens.items()}
    )
    states = state.new_full((3, *state.shape[1:]), torch.nan)
    states[slots] = state
    outs = [out]
    for at in range(prompt, 90):
        token = {name: x[:, at, None] for name, x in tokens.items()}
        outs.append(
            attnkit.linear_attention_decode(
                **token, states=states, slots=slots, slope=arguments["slope"]
            )
        )
    results = {"out": torch.cat(outs, 1), "final_state": states[slots]}
    Expected(arguments, trained=()).check(results)


@on([Target("cpu", "fp32", 4), Target("cuda", "fp32", 4)])
def test_a_slight_decay_does_not_drift(target):
    step = draw_step(target, [0], heads=64, only=("slope",))
    step["slope"].uniform_(1e-3, 3e-3)
    step["k"].zero_()
    exact = step["states"][0].double() * (-1000 * step["slope"].double()).exp()[:, None, None]
    for _ in range(1000):
        attnkit.linear_attention_decode(**step)
    # A factor rounded to fp32 would be off by 2e-5.
    assert (step["states"][0] - exact).norm() < 5e-6 * exact.norm()


@on(EACH_DEVICE)
@pytest.mark.parametrize(
    ("slots", "message"),
    [
        ([0, 5], "slots: expected -1 or one of the 5 slots of states, got 5 at index 1"),
        ([0, -2], "slots: expected -1 or one of the 5 slots of states, got -2 at index 1"),
        ([3, 1, 3], "slots: expected each slot at most once, got 3 at indices 0 and 2"),
    ],
)
def test_bad_slots_raise_and_change_nothing(target, slots, message, monkeypatch):
    if target.on_gpu:
        monkeypatch.setenv("ATTNKIT_CHECK", "1")
    step = draw_step(target, slots)
    before = step["states"].clone()
    with pytest.raises(ValueError, match=message):
        attnkit.linear_attention_decode(**step)
    assert step["states"].equal(before)


@pytest.mark.sanitizer
@on(ONE_GPU)
def test_unchecked_slots_out_of_range_give_nan(target, monkeypatch):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    step = draw_step(target, [0, 1, 2, 3, 4])
    step["slots"] = target.indices([5, -2, 2, 2**32 + 1, -1], torch.int64)
    before = step["states"].clone()
    out = attnkit.linear_attention_decode(**step)
    assert out[[0, 1, 3]].isnan().all()
    assert out[2].isfinite().all()
    assert_zero(out[4])
    assert (step["states"] != before).flatten(1).any(1).tolist() == [0, 0, 1, 0, 0]


@on(ONE_GPU)
def test_a_graph_replays_with_other_slots(target):
    step = draw_step(target, [0, 1, 2])
    graph, out = capture(lambda: attnkit.linear_attention_decode(**step))
    for name, array in draw_step(target, [4, -1, 0]).items():
        step[name].copy_(array)

    def replay(**_):
        graph.replay()
        return out

    check_step(step, replay)


@on(ONE_GPU)
def test_a_slot_beyond_two_to_the_31_elements(target):
    step = draw_step(target, [1])
    states = step["states"][:2]
    memory = states.new_empty(2**31 + states[0].numel())
    far = memory.as_strided(states.shape, (2**31, *states.stride()[1:]))
    check_step(step | {"states": far.copy_(states)})


@on(ONE_CPU)
@pytest.mark.parametrize("name", ["q", "k", "v", "states", "slope", "log_gate"])
def test_arrays_that_need_gradients_are_refused(target, name):
    step = draw_step(target, [1])
    step[name].requires_grad_()
    before = step["states"].clone()
    with pytest.raises(NotImplementedError, match=f"{name}: requires a gradient"):
        attnkit.linear_attention_decode(**step)
    assert step["states"].equal(before)
    with torch.no_grad():
        attnkit.linear_attention_decode(**step)


@on(ONE_CPU)
def test_autograd_learns_that_the_states_changed(target):
    step = draw_step(target, [1])
    loss = (step["states"] * torch.ones((), requires_grad=True)).sum()
    attnkit.linear_attention_decode(**step)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


@on(ONE_CPU)
def test_numpy(target):
    def on_numpy(**step):
        out = attnkit.linear_attention_decode(**{name: x.numpy() for name, x in step.items()})
        assert isinstance(out, np.ndarray)
        return torch.from_numpy(out)

    check_step(draw_step(target, [2, -1, 0]), on_numpy)
