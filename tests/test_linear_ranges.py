"""Both rules where their intermediates leave fp16's range, and gates that grow or clear."""

import pytest
import torch

import attnkit
from delta_cases import GDN, GLA, KDA, MAMBA, under
from linear_cases import (
    GENERAL,
    PORTABLE,
    TUNED,
    by_recurrence,
    check_step,
    differentiated,
    draw,
    draw_step,
    draw_upstream,
    exact_linear,
    run_linear,
)
from targets import ONE_GPU, Target, on

FP16 = [Target("cpu", "fp16", 64), *(Target("cuda", "fp16", dim) for dim in (64, 128, 40))]
FP16 += [Target("sm80", "fp16", 128), Target("cuda", "fp16", 264)]


def assert_equals_the_recurrence(arguments, upstream):
    """The bound is relative to each result's size, and owes nothing to arithmetic in fp16."""
    results = run_linear(arguments, upstream)
    exact = differentiated(exact_linear, arguments, upstream, torch.float64)
    for name, got in results.items():
        assert exact[name].to(got.dtype).isfinite().all(), f"{name} must be representable"
        info = torch.finfo(got.dtype)
        rounding = info.smallest_normal * info.eps * got.numel() ** 0.5
        # d_slope sums the tokens' gradients, and may be near 0 by luck.
        size = (
            exact["d_log_gate"].transpose(1, 2).flatten(2).abs().sum(2)
            if name == "d_slope"
            else exact[name]
        )
        # Neighbouring tokens share most terms of d_log_gate, so its errors do not average out.
        allowed = 4e-3 if name == "d_log_gate" else 2e-3
        assert (got - exact[name]).norm() <= allowed * size.norm() + rounding, name


@on(FP16)
@pytest.mark.parametrize("heads", [1, 80], ids=["cut into pieces", "whole"])
def test_a_state_beyond_65504(target, heads):
    if heads > 1 and not target.on_gpu:
        pytest.skip("only a GPU needs many heads to leave sequences whole")
    arguments = draw(target, 4096, batch=1, heads=heads, only=())
    for name, mean in {"q": 1e-3, "k": 4.5, "v": 4.5}.items():
        arguments[name] = mean * (1 + arguments[name] / 10)
    d_out, _ = draw_upstream(arguments)
    assert_equals_the_recurrence(arguments, (d_out * 1e-3, None))


# The sizes of q, k, v and d_out, and the scale.
SIZES = {
    "large states": (1e-4, 300, 300, 1e-4, 1.0),
    "large gradients of states": (300, 1e-4, 1e-4, 300, 1.0),
    "large weights": (300, 300, 1e-4, 1e-4, 1.0),
    "tiny states": (200, 1e-4, 1e-4, 200, 1.0),
    "tiny weights": (1e-4, 1e-4, 200, 200, 1.0),
    "a large scale": (1e-3, 1e-3, 1e-3, 1e-3, 1e8),
    "a tiny scale": (300, 300, 300, 300, 1e-9),
}


@on(FP16)
@pytest.mark.parametrize(("rule", "v_dim"), [(MAMBA, 64), (MAMBA, 128), (GLA, 64)], ids=str)
@pytest.mark.parametrize("sizes", SIZES)
def test_intermediates_out_of_range(target, sizes, rule, v_dim):
    *of_inputs, of_d_out, scale = SIZES[sizes]
    arguments = rule.draw(target, 700, batch=1, v_dim=v_dim) | {"scale": scale}
    for name, size in zip("qkv", of_inputs, strict=True):
        arguments[name] *= size
    arguments["state"] *= of_inputs[1] * of_inputs[2]
    d_out, d_state = draw_upstream(arguments)
    assert_equals_the_recurrence(
        arguments, (d_out * of_d_out, d_state * (of_inputs[0] * of_d_out * scale))
    )


# The sizes of q, k, v, beta, the state and d_out, and further options.
DELTA_SIZES = {
    # A larger beta would erase nearly all of the state, but not the errors of rounding it.
    "a large state": (1e-4, 1, 1, 1 / 16, 1e6, 1e-4, {}),
    "a tiny state": (200, 1e-2, 1e-4, 1e-2, 1e-8, 200, {}),
    "large gradients of states": (300, 1, 1e-2, 1e-3, 1e-4, 300, {}),
    "tiny gradients of states": (1e-4, 1, 5e3, 1, 5e3, 1e-4, {}),
    "large weights": (300, 3e3, 1e-2, 1e-7, 1e-5, 1e-2, {}),
    "tiny weights": (1e-4, 1e-2, 200, 1, 2, 200, {}),
    "a large scale": (1e-3, 1, 1e-3, 1, 1e-3, 1e-3, {"scale": 1e7}),
    "a tiny scale": (300, 1, 300, 1, 300, 300, {"scale": 1e-8}),
    "long rows to normalize": (1e3, 1e4, 1, 1, 1, 100, {"normalize_qk": True}),
    "short rows to normalize": (1e-3, 1e-2, 1, 1, 1, 1e-2, {"normalize_qk": True}),
}


@on(FP16)
@under([GDN, KDA])
@pytest.mark.parametrize("sizes", DELTA_SIZES)
def test_intermediates_of_the_delta_rule_out_of_range(target, rule, sizes):
    *of_inputs, of_d_out, options = DELTA_SIZES[sizes]
    arguments = rule.draw(target, 700, batch=1) | options
    for name, size in zip((*"qkv", "beta", "state"), of_inputs, strict=True):
        arguments[name] *= size
    of_q = 1 if "normalize_qk" in options else of_inputs[0] * options.get("scale", 1)
    d_out, d_state = draw_upstream(arguments)
    assert_equals_the_recurrence(arguments, (d_out * of_d_out, d_state * (of_q * of_d_out)))


@on(FP16)
def test_each_column_of_the_values_has_its_own_range(target):
    arguments = draw(target, 300, only=())
    arguments["q"] *= 1e-4
    arguments["k"] *= 1e3
    arguments["v"] *= torch.tensor([100, 1e-4], device=target.device).repeat(target.dim // 2)
    arguments["v"][:, 100, :, 2] = torch.inf
    out, _ = attnkit.linear_attention(**arguments)
    exact, _ = exact_linear(**{name: x.double() for name, x in arguments.items()})
    errors = (out - exact).norm(dim=1) / exact.norm(dim=1)
    assert errors[..., [0, 1, *range(3, target.dim)]].max() < 2e-3


@on(FP16)
def test_a_state_that_has_all_but_decayed(target):
    arguments = draw(target, 128, only=("slope",))
    arguments["slope"].fill_(0.4)
    arguments["v"][:, 70:] = 0
    _, state = attnkit.linear_attention(**arguments)
    _, exact = exact_linear(**{name: x.double() for name, x in arguments.items()})
    assert (state - exact).norm() < 2e-3 * exact.norm()


@on(FP16)
def test_gates_that_grow_the_state_beyond_fp16(target):
    arguments = draw(target, 64, only=("log_gate",))
    arguments["log_gate"].fill_(0.25)
    for name in "qkv":
        arguments[name] *= 1e-2
    d_out, _ = draw_upstream(arguments)
    assert_equals_the_recurrence(arguments, (d_out * 1e-2, None))


@on(TUNED + PORTABLE + GENERAL)
@pytest.mark.parametrize("at", [10, 130], ids=["chunks earlier", "in the same chunk"])
def test_an_infinite_value_ends_with_the_chunk_whose_gate_clears_it(target, at):
    arguments = draw(target, 900, batch=1, only=("log_gate",))
    arguments["log_gate"][:, 150] = -torch.inf
    arguments["v"][:, at] = torch.inf
    out, state = attnkit.linear_attention(**arguments)
    later = {name: x[:, 150:].double() for name, x in arguments.items()}
    exact, exact_state = by_recurrence(**later)
    first = 192 if target.on_hopper else 150
    for got, expected in ((out[:, first:], exact[:, first - 150 :]), (state, exact_state)):
        assert (got - expected).norm() < 1e-2 * expected.norm()


@on(ONE_GPU)
def test_a_step_whose_gate_clears_its_state_ignores_what_that_held(target):
    step = draw_step(target, [1, 3])
    step["log_gate"][0] = -torch.inf

    def on_a_dirty_slot(**step):
        step["states"][1] = torch.nan
        return attnkit.linear_attention_decode(**step)

    check_step(step, on_a_dirty_slot)
