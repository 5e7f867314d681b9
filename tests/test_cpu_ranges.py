"""The CPU kernels at the ends of their range: huge scores, faint keys, tiny values, NaN and inf."""

import pytest
import torch

import attnkit
from attnkit import masks
from checking import Expected, random_d_out, run_attention
from linear_cases import differentiated, draw, draw_upstream
from linear_reference import recurrence, reference_linear
from targets import CPU, INSTRUCTION_SETS, ONE_CPU, Target, on

FP32 = [Target(isa, "fp32", 16) for isa in INSTRUCTION_SETS[:3]]
# With 3 queries the keys are read in place.
TILES_AND_DECODE = pytest.mark.parametrize("q_len", [24, 3], ids=["tiles", "decode"])


@pytest.fixture(params=[1, 5], ids=["whole", "split"])
def threads(request):
    before = torch.get_num_threads()
    torch.set_num_threads(request.param)
    yield
    torch.set_num_threads(before)


def assert_close(results, exact, tolerance):
    errors = {
        name: float((got - exact[name]).abs().max() / exact[name].abs().max())
        for name, got in results.items()
    }
    assert all(error < tolerance for error in errors.values()), errors


def linear_by_recurrence(**arguments):
    return reference_linear(recurrence, **arguments)


def tolerance_of(target):
    return max(4 * torch.finfo(target.dtype).eps, 2e-5)


def with_rounded_logits(q, k, v, d_out, bias, sinks):
    """fp64 gradients of the weights whose logits were rounded to the dtype of the bias."""
    arrays = {"q": q, "k": k, "v": v, "bias": bias, "sinks": sinks}
    leaves = {name: x.double().requires_grad_() for name, x in arrays.items()}
    scores = torch.einsum("bihd,bjhd->bhij", leaves["q"], leaves["k"]) / q.shape[-1] ** 0.5
    scores = scores + leaves["bias"]
    scores = scores + (scores.to(bias.dtype) - scores).detach()
    sink = leaves["sinks"][:, None, None].expand(*scores.shape[:-1], 1)
    weights = torch.cat([scores, sink], -1).softmax(-1)[..., :-1]
    out = torch.einsum("bhij,bjhd->bihd", weights, leaves["v"])
    gradients = torch.autograd.grad(out, list(leaves.values()), d_out.double())
    return {"out": out.detach()} | {f"d_{n}": x for n, x in zip(leaves, gradients, strict=True)}


def without_saved_terms(q, k, v, d_out, **options):
    out, lse = attnkit.attention(q, k, v, return_lse=True, **options)
    gradients = attnkit.attention_backward(
        d_out, q, k, v, out, lse, return_modifier_grads=True, **options
    )
    named = zip(("d_q", "d_k", "d_v", "d_bias", "d_sinks"), gradients, strict=True)
    return {"out": out} | {name: x for name, x in named if x is not None}


BOTH_BACKWARDS = pytest.mark.parametrize("run", [run_attention, without_saved_terms])


@on(CPU)
@BOTH_BACKWARDS
@pytest.mark.parametrize("fill", ["-1e9", "min"])
@pytest.mark.parametrize("rows", [slice(0, 160), slice(98, 101)], ids=["tiles", "decode"])
def test_rows_that_an_additive_mask_hides_whole(target, threads, run, fill, rows):
    fill = -1e9 if fill == "-1e9" else torch.finfo(target.lse_dtype).min
    q, k, v = target.qkv(512, batch=1)
    visible = torch.ones(512, 512, dtype=torch.bool).tril() & (torch.arange(512) >= 100)
    bias = torch.zeros(512, 512, dtype=target.lse_dtype).masked_fill(~visible, fill)
    q, bias, sinks = q[:, rows], bias[rows], torch.full((2,), fill, dtype=bias.dtype)
    d_out = random_d_out(q, v)
    results = run(q, k, v, d_out, bias=bias, sinks=sinks)
    results.pop("lse", None)
    exact = with_rounded_logits(q, k, v, d_out, bias, sinks)
    # A sink's gradient is a sum that mostly cancels.
    assert_close({"d_sinks": results.pop("d_sinks")}, exact, min(200 * tolerance_of(target), 0.5))
    assert_close(results, exact, tolerance_of(target))


@on(CPU)
@BOTH_BACKWARDS
@TILES_AND_DECODE
def test_tied_huge_scores_share_their_row(target, threads, run, q_len):
    q, k, v = target.qkv(q_len, 1500, batch=1)
    q, k = q * 1e4, (k[:, :500] * 1e4).repeat(1, 3, 1, 1)
    d_out = random_d_out(q, v)
    results = run(q, k, v, d_out)
    winners = torch.einsum("bihd,bjhd->bhij", q.double(), k[:, :500].double()).argmax(-1)
    weights = torch.nn.functional.one_hot(winners, 500).repeat(1, 1, 1, 3).double() / 3
    exact = {
        "out": torch.einsum("bhij,bjhd->bihd", weights, v.double()),
        "d_v": torch.einsum("bhij,bihd->bjhd", weights, d_out.double()),
    }
    assert_close({name: results[name] for name in exact}, exact, tolerance_of(target))


@on(ONE_CPU)
def test_a_huge_lse_may_cover_more_keys_than_the_backward_gets(target):
    q, k, v = target.qkv(70, 200)
    d_out, bias = random_d_out(q, v), torch.full((1, 200), 300.0)
    exact = Expected(q, k, v, d_out).exact
    out, lse = attnkit.attention(q, k, v, bias=bias, return_lse=True)
    _, d_k, d_v = attnkit.attention_backward(
        d_out, q, k[:, :80], v[:, :80], out, lse, bias=bias[:, :80]
    )
    assert_close({"d_k": d_k, "d_v": d_v}, {n: exact[n][:, :80] for n in ("d_k", "d_v")}, 2e-4)


@on(FP32)
@TILES_AND_DECODE
@pytest.mark.parametrize(("heavy", "threads"), [(0, 1), (100_001, 5)], indirect=["threads"])
def test_faint_keys_count_beside_a_heavy_one(target, threads, q_len, heavy):
    keys = 2**18
    q, k, v = target.qkv(q_len, keys, batch=1, heads=1)
    q[..., 0], q[..., 1:], k[..., 0] = 4, 0, 0
    k[:, heavy, :, 0] = torch.tensor(99.0 * (keys - 1)).log()
    d_out = v[:, heavy, None].expand_as(q)
    results = run_attention(q, k, v, d_out)

    # All rows have the same weights, so one stands for them.
    q, k, v, d_out = (x[0, :, 0].double() for x in (q, k, v, d_out))
    weights = k[:, 0].softmax(0)
    out = weights @ v
    d_scores = weights * ((v - out) @ d_out.sum(0))
    exact = {
        "out": out,
        "d_q": d_out @ ((v - out).T * weights) @ k / 4,
        "d_k": d_scores[:, None] * q[0] / 4,
        "d_v": weights[:, None] * d_out.sum(0),
    }
    results = {name: results[name][0, :, 0] for name in exact}
    assert_close({"out": results.pop("out")}, exact, 3e-6)
    # The heavy key's score gradient is a difference a hundred times smaller than its terms.
    assert_close(results, exact, 2e-4)


@on(FP32)
@TILES_AND_DECODE
def test_a_maximum_that_keeps_rising_along_a_long_row(target, q_len):
    q, k, v = target.qkv(q_len, 5000, batch=1)
    options = {"alibi_slopes": torch.tensor([1e-3, 0.2]), "sinks": torch.tensor([0.0, -9.0])}
    d_out = random_d_out(q, v)
    Expected(q, k, v, d_out, **options).check(run_attention(q, k, v, d_out, **options))


@on(FP32)
@TILES_AND_DECODE
@pytest.mark.parametrize("tiny", ["q", "k", "v", "d_out"])
def test_values_near_the_smallest_normal_number(target, threads, q_len, tiny):
    arrays = dict(zip("qkv", target.qkv(q_len, 300), strict=True))
    arrays["d_out"] = random_d_out(arrays["q"], arrays["v"])
    arrays[tiny] = arrays[tiny] * 1e-37
    options = {"causal": True, "bias": target.randn(q_len, 300)}
    results = run_attention(**arrays, **options)
    assert_close(results, Expected(**arrays, **options).exact, 2e-5)


@on(FP32)
@pytest.mark.parametrize("tiny", ["q", "k", "v", "d_out"])
def test_linear_attention_near_the_smallest_normal_number(target, tiny):
    arguments = draw(target, 100, only=["log_gate"])
    d_out, _ = draw_upstream(arguments)
    (arguments | {"d_out": d_out})[tiny].mul_(1e-37)
    exact = differentiated(linear_by_recurrence, arguments, (d_out, None), torch.float64)
    assert_close(differentiated(attnkit.linear_attention, arguments, (d_out, None)), exact, 2e-5)


def document_options(target, q_len, modified):
    options = {"bias": target.randn(q_len, 300), "softcap": 4.0} if modified else {}
    ids = torch.tensor([0] * 100 + [1] * 70 + [0] * 127 + [2, 1, 0])
    return ids, options, {"mask": masks.documents(ids)}, {"sees": lambda g: ids[g.p] == ids[g.j]}


@on(CPU)
@pytest.mark.parametrize("q_len", [300, 3], ids=["tiles", "decode"])
@pytest.mark.parametrize("modified", [False, True], ids=["plain", "modified"])
@pytest.mark.parametrize(
    ("spoilt", "value"),
    [("q", torch.inf), ("k", torch.nan), ("k", torch.inf), ("v", torch.inf), ("d_out", torch.nan)],
)
def test_one_document_spoils_no_other(target, q_len, modified, spoilt, value):
    arrays = dict(zip("qkv", target.qkv(q_len, 300, batch=1, heads=4, kv_heads=2), strict=True))
    arrays["d_out"] = random_d_out(arrays["q"], arrays["v"])
    ids, options, mask, sees = document_options(target, q_len, modified)
    expected = Expected(**arrays, **options, **sees)
    arrays[spoilt][0, -2, :, 5] = value
    results = run_attention(**arrays, **options, **mask)

    keys, rows = ids == 1, ids[-q_len:] == 1
    if spoilt == "v":
        assert results["out"][0, rows, :, 5].isposinf().all()
        assert results["out"][0, rows, :, :5].isfinite().all()
    for name, result in results.items():
        own = (0, keys if name in ("d_k", "d_v") else rows)
        own = rows[:, None] & keys if name == "d_bias" else own
        result[own] = expected.exact[name][own].to(result.dtype)
    expected.check(results)


@on(ONE_CPU)
def test_a_late_nan_reaches_no_earlier_row_of_a_split_call(target, threads):
    q, k, v = target.qkv(64, 1500, batch=1, heads=1)
    d_out = random_d_out(q, v)
    exact = Expected(q, k, v, d_out, causal=True).exact
    k[0, -10], v[0, -9] = torch.nan, torch.nan
    results = run_attention(q, k, v, d_out, causal=True)
    assert results["out"][:, -10:].isnan().all()
    exact = {name: exact[name][:, :-10] for name in ("out", "lse", "d_q")}
    assert_close({name: results[name][:, :-10] for name in exact}, exact, 2e-5)


@on(CPU)
@pytest.mark.parametrize("q_len", [130, 3], ids=["tiles", "decode"])
def test_keys_that_no_query_sees_change_no_bit(target, q_len):
    q, k, v = target.qkv(q_len, 200)
    d_out, visible = random_d_out(q, v), target.booleans(0.7, q_len, 200)
    visible[:, 70:100] = False
    clean = run_attention(q, k, v, d_out, mask=visible)
    k[:, 70:100], v[:, 70:85], v[:, 85:100] = torch.nan, torch.nan, torch.inf
    torch.testing.assert_close(run_attention(q, k, v, d_out, mask=visible), clean, rtol=0, atol=0)


@on(FP32)
@pytest.mark.parametrize("spoilt", ["q", "k", "v", "d_out"])
@pytest.mark.parametrize("document", [(290, 299), (256, 800)])
def test_a_closed_gate_stops_an_infinity(target, threads, spoilt, document):
    length, (begin, end) = 1300, document
    arguments = draw(target, length, batch=1, heads=1, v_dim=70)
    arguments.pop("slope")
    arguments["log_gate"][:, [begin, end]] = -torch.inf
    d_out, d_final = draw_upstream(arguments)

    exact = differentiated(linear_by_recurrence, arguments, (d_out, d_final), torch.float64)
    (arguments | {"d_out": d_out})[spoilt][0, begin + 4, 0, 3] = torch.inf
    results = differentiated(attnkit.linear_attention, arguments, (d_out, d_final))
    assert not all(x.isfinite().all() for x in results.values())
    for name, result in results.items():
        if "state" not in name:
            result[:, begin:end] = exact[name][:, begin:end]
    assert_close(results, exact, 2e-5)


@on(FP32)
def test_a_closed_gate_clears_a_spoilt_state_in_a_decode_step(target):
    q, k, v = target.qkv(1)
    states = torch.full((2, 2, 16, 16), torch.inf)
    log_gate = torch.full((2, 1, 2), -torch.inf)
    out = attnkit.linear_attention_decode(
        q, k, v, states, target.indices([0, 1]), log_gate=log_gate
    )
    torch.testing.assert_close(states, k[:, 0, :, :, None] * v[:, 0, :, None, :])
    torch.testing.assert_close(out, (q * k).sum(-1, keepdim=True) * v)
