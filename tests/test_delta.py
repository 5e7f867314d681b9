"""Both rules under each kind of gate: results and gradients, against the recurrence."""

import pytest
import torch

import attnkit
from checking import assert_zero
from delta_cases import DELTA, EACH_KERNEL, GATED, GDN, KDA, RULES, USUAL, floats_of, under
from graphs import capture
from layouts import in_random_layout
from linear_cases import (
    GENERAL,
    PORTABLE,
    TOKENS,
    TUNED,
    Expected,
    by_recurrence,
    check_linear,
    differentiated,
    draw_upstream,
    function_for,
    run_linear,
)
from targets import EVERY_CPU, ONE_GPU, Target, on


@on(USUAL)
@under(RULES)
def test_against_the_recurrence_itself(target, rule):
    check_linear(rule.draw(target, 70, group=2) | {"scale": 0.3}, exact=by_recurrence)


@on(EVERY_CPU)
@under([GDN, KDA])
def test_every_cpu_kernel(target, rule):
    check_linear(rule.draw(target, 150, batch=1, v_dim=75))


@pytest.mark.parametrize(
    ("dim", "v_dim"),
    [
        *((64, 64), (128, 128), (96, 192), (128, 64), (32, 40), (8, 264)),
        *((256, 256), (43, 5), (1, 1), (257, 70)),
    ],
)
@on(
    [Target("cpu", "fp32", 0), Target("cuda", "fp32", 0)]
    + [Target(backend, dtype, 0) for backend in ("cuda", "sm80") for dtype in ("bf16", "fp16")]
)
@under(GATED)
def test_dims(target, rule, dim, v_dim):
    arguments = rule.draw(Target(target.backend, target.dtype_name, dim), 200, batch=1, v_dim=v_dim)
    kernel = target.family
    if target.on_gpu and (dim > 128 or dim % 8 != 0 or v_dim % 8 != 0):
        kernel = "sm80" if dim <= 256 else "general"
    explain = attnkit.explain_delta if rule.is_delta else attnkit.explain_linear
    assert explain(**arguments).startswith(kernel)
    check_linear(arguments, parallel_keys=rule.is_delta and dim == 1)


@on(EACH_KERNEL)
@under(GATED)
@pytest.mark.parametrize("length", [1, 2, 63, 64, 65, 127, 128, 129, 257])
def test_lengths(target, rule, length):
    check_linear(rule.draw(target, length))


@on(EACH_KERNEL)
@under(GATED)
@pytest.mark.parametrize(("heads", "group"), [(3, 2), (2, 3), (1, 24)])
def test_grouped_value_heads(target, rule, heads, group):
    check_linear(rule.draw(target, 100, batch=1 + (group < 24), heads=heads, group=group))


@on(USUAL)
@under(DELTA)
def test_normalize_qk(target, rule):
    arguments = rule.draw(target, 150, group=2) | {"normalize_qk": True, "scale": 0.5}
    for name in "qk":
        rows = arguments[name].shape[:-1]
        arguments[name] = target.randn(*rows, target.dim) * target.randn(*rows, 1).exp()
    check_linear(arguments)


@on(EACH_KERNEL)
@under([GDN, KDA])
@pytest.mark.parametrize("size", [0, 1e-4])
def test_normalize_qk_on_rows_that_its_epsilon_outweighs(target, rule, size):
    arguments = rule.draw(target, 100) | {"normalize_qk": True}
    arguments["q"][:, [0, 7, 64]] *= size
    arguments["k"][:, [0, 9, 63, 99]] *= size
    # The gradients of these rows are 1000 times as large, and must fit fp16.
    check_linear(arguments, [d / 16 for d in draw_upstream(arguments)])


@on(EACH_KERNEL)
@under(RULES)
def test_no_first_state(target, rule):
    check_linear(rule.draw(target, 130, state=False))


@on(EACH_KERNEL)
@under([GDN, KDA])
@pytest.mark.parametrize("scale", [0, -1.5])
def test_scales(target, rule, scale):
    check_linear(rule.draw(target, 100) | {"scale": scale})


@on(EACH_KERNEL)
@under(GATED)
@pytest.mark.parametrize("used", ["out", "final_state"])
def test_gradients_through_one_result(target, rule, used):
    arguments = rule.draw(target, 130)
    d_out, d_final_state = draw_upstream(arguments)
    check_linear(arguments, (d_out, None) if used == "out" else (None, d_final_state))


@on(EACH_KERNEL)
@under([GDN, KDA])
@pytest.mark.parametrize("trained", ["k", "beta", "log_gate", "state"])
def test_one_trained_array(target, rule, trained):
    check_linear(rule.draw(target, 100), trained=(trained,))


@on(USUAL)
@under(GATED)
def test_packed_sequences(target, rule):
    arguments = rule.draw(target, 280, group=2, lengths=[0, 70, 1, 0, 129, 64, 0], first=5)
    arguments |= {"normalize_qk": True} if rule.is_delta else {}
    outside, by_token = [*range(5), *range(269, 280)], [x for x in TOKENS if x in arguments]
    upstream = draw_upstream(arguments)
    expected = Expected(arguments, upstream)
    for array in (*(arguments[name] for name in by_token), upstream[0]):
        array[outside] = torch.nan
    results = run_linear(arguments, upstream)
    expected.check(results)
    assert_zero(results["out"][outside], *(results[f"d_{name}"][outside] for name in by_token))
    assert results["final_state"][[0, 3, 6]].equal(arguments["state"][[0, 3, 6]])


@on(EACH_KERNEL)
@under(GATED)
def test_nan_in_neighbouring_sequences(target, rule):
    arguments = rule.draw(target, 200, lengths=[30, 90, 80])
    upstream, own = draw_upstream(arguments), slice(30, 120)
    clean = run_linear(arguments, upstream)
    for array in (*(arguments[name] for name in TOKENS if name in arguments), upstream[0]):
        array[: own.start] = array[own.stop :] = torch.nan
    arguments["state"][::2] = upstream[1][::2] = torch.nan
    results = run_linear(arguments, upstream)
    for name in results.keys() - {"d_slope"}:
        part = 1 if "state" in name else own
        assert results[name][part].equal(clean[name][part]), name


@on(EACH_KERNEL)
@under(GATED)
@pytest.mark.parametrize(
    "sizes",
    [
        {"length": 0},
        {"length": 5, "batch": 0},
        {"length": 0, "lengths": [0, 0]},
        {"length": 5, "lengths": []},
    ],
    ids=["no tokens", "no batch", "empty sequences", "no sequences"],
)
@pytest.mark.parametrize("group", [1, 2])
def test_empty_calls(target, rule, sizes, group):
    arguments = rule.draw(target, group=group, **sizes)
    upstream = draw_upstream(arguments)
    results = run_linear(arguments, upstream)
    assert results.pop("final_state").equal(arguments["state"])
    assert results.pop("d_state").equal(upstream[1])
    assert results["out"].shape == arguments["v"].shape
    assert_zero(*results.values())


@on(EACH_KERNEL)
@under(GATED)
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
def test_gates_and_beta_have_dtypes_of_their_own(target, rule, dtype):
    arguments = rule.draw(target, 100)
    names = [name for name in ("log_gate", "beta") if name in arguments]
    # Gradients of linear attention's gates outgrow fp16 at unit scale.
    upstream = [d / 64 for d in draw_upstream(arguments)]
    results = check_linear(arguments | {x: arguments[x].to(dtype) for x in names}, upstream)
    assert {results[f"d_{name}"].dtype for name in names} == {dtype}


@on(EACH_KERNEL)
@under(GATED)
@pytest.mark.parametrize("layout", ["values first", "gates by head", "broadcast", "random"])
def test_layouts(target, rule, layout):
    def laid_out(name, x):
        if layout == "values first":
            return x.mT.contiguous().mT if "state" in name else x
        if layout == "gates by head":
            is_gate = name in ("log_gate", "beta")
            return x.transpose(1, 2).contiguous().transpose(1, 2) if is_gate else x
        if layout == "broadcast":
            return (x[..., :1] if name in ("log_gate", "beta") else x[:1]).expand_as(x)
        return in_random_layout(x)

    arguments = rule.draw(target, 100, group=2, v_dim=48)
    upstream = tuple(map(laid_out, ("d_out", "d_final_state"), draw_upstream(arguments)))
    check_linear({name: laid_out(name, x) for name, x in arguments.items()}, upstream)


@on(EACH_KERNEL)
@under([GDN, KDA])
def test_inputs_are_unchanged_and_results_repeat(target, rule):
    arguments = rule.draw(target, 600, batch=1, group=2) | {"normalize_qk": True}
    before = {name: x.clone() for name, x in floats_of(arguments).items()}
    upstream = draw_upstream(arguments)
    first, second = (run_linear(arguments, upstream) for _ in range(2))
    assert all(arguments[name].equal(x) for name, x in before.items())
    assert all(second[name].equal(x) for name, x in first.items())


@on(TUNED[:1] + PORTABLE + GENERAL)
@under(GATED)
def test_a_graph_replays_with_new_values_and_lengths(target, rule):
    arguments = rule.draw(target, 700, lengths=[350, 350])
    upstream = draw_upstream(arguments)
    graph, results = capture(lambda: differentiated(function_for(arguments), arguments, upstream))
    for name, array in rule.draw(target, 700, lengths=[12, 650]).items():
        arguments[name].copy_(array)
    graph.replay()
    Expected(arguments, upstream).check(results)


@on([*ONE_GPU, PORTABLE[0], Target("sm80", "fp16", 128)])
@under(GATED)
@pytest.mark.parametrize(("batch", "heads", "group"), [(4, 16, 2), (1, 4, 1)])
def test_the_backward_needs_a_few_times_the_inputs(target, rule, batch, heads, group):
    arguments = rule.draw(target, 4096, batch=batch, heads=heads, group=group, state=False)
    leaves = [x.requires_grad_() for x in arguments.values()]
    out, _ = function_for(arguments)(**arguments)
    d_out = torch.randn_like(out)
    torch.cuda.reset_peak_memory_stats()
    gradients = torch.autograd.grad(out, leaves, d_out)
    scratch = torch.cuda.max_memory_allocated() - torch.cuda.memory_allocated()
    in_tf32 = target.dtype == torch.float16
    assert scratch <= (3.5 if in_tf32 else 3) * sum(x.nbytes for x in leaves)
    assert all(x.isfinite().all() for x in gradients)
