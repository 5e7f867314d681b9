"""Steps of both rules: grouped heads, any pool, several tokens, and a slot for each token."""

import random
import re
from collections import Counter

import pytest
import torch
from torch.nn.functional import pad

from delta_cases import DELTA, GATED, GDN, KDA, MAMBA, RULES, USUAL, under
from graphs import capture
from layouts import in_random_layout, inside_nans
from linear_cases import TOKENS, Expected, check_step, function_for
from targets import EACH_DEVICE, EVERY_CPU, ONE_CPU, ONE_GPU, Target, on

POOL_DTYPES = pytest.mark.parametrize("pool_dtype", [None, torch.bfloat16, torch.float16], ids=str)
POOL_LAYOUTS = {
    "keys first": lambda x: x,
    "values first": lambda x: x.mT.contiguous().mT,
    "one layer of many": lambda x: torch.stack([x, x, x], 1)[:, 1],
    "odd strides": lambda x: inside_nans(x, 1, (0, 1, 0, 1)),
    "values first, odd strides": lambda x: inside_nans(x.mT, 1, (0, 0, 1, 3)).mT,
    "every other element": lambda x: x.repeat_interleave(2, -1)[..., ::2],
}


@on([*EVERY_CPU, *(Target("cuda", dtype, 128) for dtype in ("bf16", "fp16", "fp32"))])
@under(RULES)
def test_a_step_updates_only_its_slots(target, rule):
    check_step(rule.draw_step(target, [4, -1, 0, 2], group=2) | {"scale": -0.3})


@pytest.mark.parametrize(
    ("dim", "v_dim"),
    [(64, 64), (96, 192), (128, 64), (32, 40), (256, 256), (37, 75), (1, 1), (576, 8)],
)
@pytest.mark.parametrize("layout", ["keys first", "values first"])
@on([Target("cpu", "fp32", 0), Target("cuda", "bf16", 0)])
@under(GATED)
def test_dims(target, rule, dim, v_dim, layout):
    step = rule.draw_step(Target(target.backend, target.dtype_name, dim), [1, 3], 2, v_dim=v_dim)
    check_step(step | {"states": POOL_LAYOUTS[layout](step["states"])})


@on(EACH_DEVICE)
@under(GATED)
@POOL_DTYPES
@pytest.mark.parametrize("layout", POOL_LAYOUTS)
@pytest.mark.parametrize("tokens", [1, 3])
def test_pools(target, rule, pool_dtype, layout, tokens):
    step = rule.draw_step(target, [3, -1, 1], tokens, pool_dtype=pool_dtype, group=2)
    check_step(step | {"states": POOL_LAYOUTS[layout](step["states"])})


@on([Target("cpu", "fp64", 9), Target("cpu", "fp32", 40), Target("cuda", "fp32", 40)])
@under([GDN, MAMBA])
def test_a_16_bit_pool_rounds_no_state_between_tokens(target, rule):
    check_step(rule.draw_step(target, [2, 0], 70, pool_dtype=torch.bfloat16))


@on(EACH_DEVICE)
@under(GATED)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_layouts_and_dtypes_of_the_tokens(target, rule, dtype):
    step = rule.draw_step(target, [3, 1], 3, heads=1, group=24)
    step |= {name: step[name].to(dtype) for name in ("log_gate", "beta") if name in step}
    check_step(step | {name: in_random_layout(step[name]) for name in TOKENS if name in step})


@pytest.mark.sanitizer
@on([Target("cuda", dtype, dim) for dtype, dim in [("bf16", 38), ("fp32", 37), ("fp16", 300)]])
@under([GDN, KDA])
@pytest.mark.parametrize("offset", [0, 1, 4])
def test_tokens_that_are_slices_of_wider_rows(target, rule, offset):
    step = rule.draw_step(target, [3, 1], 3, v_dim=66)
    for name in TOKENS & step.keys():
        width = step[name].shape[-1]
        wide = pad(step[name], (offset, -(offset + width) % 8), value=torch.nan)
        step[name] = wide[..., offset : offset + width]
    check_step(step)


@on(EACH_DEVICE)
@under(DELTA)
def test_normalize_qk(target, rule):
    step = rule.draw_step(target, [3, 1], 3, group=2) | {"normalize_qk": True}
    step["k"] *= 7
    step["k"][0, 1] = step["q"][1, 0] = 0
    step["k"][1, 2] *= 1e-4
    check_step(step)


@on(EACH_DEVICE)
@under(GATED)
def test_strong_decays_and_extreme_beta(target, rule):
    step = rule.draw_step(target, [1, 3], 2, heads=5)
    step["log_gate"].movedim(2, -1)[:] = torch.tensor([0, -1, -20, -100, -torch.inf])
    if rule.is_delta:
        step["beta"][0], step["beta"][1] = 0, 2
    check_step(step)


@on(EACH_DEVICE)
@under(GATED)
def test_a_gate_that_clears_the_state_ignores_what_that_held(target, rule):
    step = rule.draw_step(target, [1, 3], 2)
    step["log_gate"][0, 0] = -torch.inf

    def on_a_dirty_slot(**step):
        step["states"][1] = torch.nan
        return function_for(step, "_decode")(**step)

    check_step(step, on_a_dirty_slot)


@on(EACH_DEVICE)
@under(GATED)
@POOL_DTYPES
def test_token_slots(target, rule, pool_dtype):
    cases = {
        0: [1, 2, 3],  # its own slot stays as it is
        4: [4, 5, -1],  # its own slot is overwritten before the second token
        6: [7, 6, 7],  # the later token's state stays
        8: [-1, -1, -1],
        -1: [0, 1, 99],  # padding names nothing
    }
    step = rule.draw_step(target, list(cases), 3, pool=10, pool_dtype=pool_dtype, group=2)
    for name in TOKENS & step.keys():
        step[name][-1] = torch.nan
    check_step(step | {"token_slots": target.indices(list(cases.values()))})


@on(EACH_DEVICE)
@pytest.mark.parametrize("kind", ["list", "int64", "strided", "one token", "many", "no entries"])
def test_kinds_of_token_slots(target, kind):
    slots = target.indices([[1, 2], [-1, 4]])
    slots = {
        "list": slots.tolist(),
        "int64": slots.long(),
        "strided": slots.T.contiguous().T,
        "one token": slots[:, :1],
        "many": target.indices([[1, *[-1] * 7, 2, *[-1] * 7, 0], [*[-1] * 9, 4, *[-1] * 7]]),
        "no entries": slots[:0],
    }[kind]
    batch, tokens = torch.as_tensor(slots).shape
    check_step(GDN.draw_step(target, [0, 3][:batch], tokens) | {"token_slots": slots})


@on(USUAL)
@under(GATED)
def test_prefill_then_steps_equal_one_long_prefill(target, rule):
    arguments, slots = rule.draw(target, 90, group=2), [2, 0]

    def tokens(begin, end):
        return {n: x[:, begin:end] if n in TOKENS else x for n, x in arguments.items()}

    expected = Expected(arguments, trained=())
    out, state = function_for(arguments)(**tokens(0, 75))
    del arguments["state"]
    states = state.new_full((3, *state.shape[1:]), torch.nan)
    states[slots] = state
    decode = function_for(arguments, "_decode")
    steps = [(75, 76), (76, 80), (80, 90)]
    outs = [decode(**tokens(*each), states=states, slots=slots) for each in steps]
    expected.check({"out": torch.cat([out, *outs], 1), "final_state": states[slots]})


@on(EACH_DEVICE)
@under([GDN, MAMBA])
@pytest.mark.parametrize("where", ["list", "checked array"])
@pytest.mark.parametrize(
    ("slots", "token_slots", "message"),
    [
        ([0, 5], [[0, 1], [2, 3]], "slots: expected -1 or one of the 5 slots of states, got 5"),
        ([0, 0], [[1, 1], [2, 2]], "slots: expected each slot at most once, got 0"),
        ([0, 1], [[0, 5], [1, 2]], "token_slots: expected -1 or one of the 5 slots of states"),
        ([0, 1], [[0, 2], [-2, 1]], "got -2 at index [1, 0]"),
        ([0, 1], [[0, 2], [1, 2]], "got 2 at index [1, 1], which entry 0 names too"),
        ([0, 1], [[1, 2], [3, 4]], "got 1 at index [0, 0], which entry 1 names too"),
    ],
)
def test_bad_slots_raise_and_change_nothing(
    target, rule, where, slots, token_slots, message, monkeypatch
):
    step = rule.draw_step(target, slots, 2) | {"slots": slots, "token_slots": token_slots}
    if where != "list":
        monkeypatch.setenv("ATTNKIT_CHECK", "1")
        step |= {name: target.indices(step[name]) for name in ("slots", "token_slots")}
    before = step["states"].clone()
    with pytest.raises(ValueError, match=re.escape(message)):
        function_for(step, "_decode")(**step)
    assert step["states"].equal(before)


def faulty_entries(slots, token_slots, pool):
    pairs = zip(slots, token_slots, strict=True)
    named = [set() if own == -1 else {own, *others} - {-1} for own, others in pairs]
    users = Counter(slot for entry in named for slot in entry)
    bad = {slot for slot, count in users.items() if count > 1 or not 0 <= slot < pool}
    return [at for at, entry in enumerate(named) if entry & bad]


@pytest.mark.sanitizer
@on([Target("cuda", "bf16", 16)])
@under([GDN, MAMBA])
@pytest.mark.parametrize("batch", [12, 300, 1100])
@pytest.mark.parametrize("names_tokens", [False, True])
def test_unchecked_bad_slots_give_nan(target, rule, batch, names_tokens, monkeypatch):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    pool = 12 * batch
    free = range(10, pool)
    rows = [[0, 1, 2], [3, 2, -1], [4, 4, 4], [-1, 4, pool], [5, pool, 5], [6, -2, 6], [7, 8, 8]]
    rows += [[pool, -1, -1], [2**32 + 9, -1, -1], [9, 9, -1]]
    rows += [random.choices(free, k=3) for _ in range(batch - len(rows) - 1)] + [[0, -1, -1]]
    slots, token_slots = [row[0] for row in rows], [row[1:] * names_tokens for row in rows]
    step = rule.draw_step(target, [0] * batch, 2, pool=pool, heads=1, group=2)
    step["slots"] = target.indices(slots, torch.int64)
    step |= {"token_slots": target.indices(token_slots)} if names_tokens else {}
    check_step(step, faulty=faulty_entries(slots, token_slots, pool))


@on(ONE_GPU)
@under([GDN, KDA, MAMBA])
def test_a_graph_replays_with_other_slots(target, rule):
    step = rule.draw_step(target, [0, 1, 2], 2, pool=7, pool_dtype=torch.bfloat16)
    step["token_slots"] = target.indices([[0, 3], [1, 4], [2, 5]])
    graph, out = capture(lambda: function_for(step, "_decode")(**step))
    for name, array in rule.draw_step(target, [4, -1, 0], 2, pool=7).items():
        step[name].copy_(array)
    step["token_slots"].copy_(target.indices([[6, 4], [1, 1], [-1, 2]]))

    def replay(**_):
        graph.replay()
        return out

    check_step(step, replay)


@on(ONE_CPU)
@pytest.mark.parametrize("name", ["k", "beta", "states"])
def test_arrays_that_need_gradients_are_refused(target, name):
    step = GDN.draw_step(target, [1])
    step[name].requires_grad_()
    with pytest.raises(NotImplementedError, match=f"{name}: requires .* or use delta_attention"):
        function_for(step, "_decode")(**step)
