"""`out=` of the calls on a cache."""

import pytest
import torch

import attnkit
from cache_cases import CacheCase, bits
from graphs import capture
from latent_serving_cases import LatentServingCase
from layouts import LAYOUTS, inside_nans
from targets import EACH_DEVICE, GENERAL, ONE_CPU, ONE_GPU, Target, on

LATENT = [Target("cpu", "bf16", 72), Target("cuda", "bf16", 576), Target("cuda", "fp16", 72)]
KINDS = "reading", "appending", "latent"


def case_of(kind, target, lengths=(70, 3), q_len=2, **settings):
    if kind == "latent":
        return LatentServingCase(target, lengths, q_len, **settings)
    return CacheCase(target, lengths, q_len, append=kind == "appending" or None, **settings)


def function_of(kind):
    return attnkit.mla_decode if kind == "latent" else attnkit.attention_with_cache


def nans_for(case):
    q = case.arguments["q"]
    return q.new_full((*q.shape[:-1], case.dims[1]), torch.nan)


def check_filled(case, out):
    """Nothing else in the memory around `out` changes."""
    whole = bits(out).as_strided([out.untyped_storage().nbytes() // out.itemsize], [1], 0)
    expected = whole.clone()
    results = case.run(out=out)
    assert results["out"] is out
    case.check(results)
    expected.as_strided(out.shape, out.stride(), out.storage_offset()).copy_(bits(out))
    assert whole.equal(expected)


@on(EACH_DEVICE + GENERAL)
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("kind", ["reading", "appending"])
def test_any_strides(target, kind, layout):
    case = case_of(kind, target, [3_000, 0, 70], 3, v_dim=target.dim - 8)
    check_filled(case, LAYOUTS[layout](nans_for(case)))


@on(LATENT)
@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides_on_a_latent_cache(target, layout):
    case = case_of("latent", target, [1_500, 0, 70])
    check_filled(case, LAYOUTS[layout](nans_for(case)))


@on(EACH_DEVICE + GENERAL)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("offset", [0, 1])
def test_packed_tokens_outside_every_sequence_become_zero(target, kind, offset):
    case = case_of(kind, target, [300, 9, 70], [150, 0, 1], unused_tokens=2, heads=4)
    check_filled(case, inside_nans(nans_for(case), offset, padding=(1, 1, 8)))


@on(EACH_DEVICE)
@pytest.mark.parametrize("kind", KINDS)
def test_out_is_returned_alone_and_counts_as_changed(target, kind):
    case = case_of(kind, target)
    out = nans_for(case)
    version = out._version
    assert function_of(kind)(**case.arguments, out=out) is out
    assert out._version > version
    case.check({"out": out, "lse": case.run()["lse"]})


@on(EACH_DEVICE)
@pytest.mark.parametrize("kind", KINDS)
def test_explain_takes_it_and_leaves_it_alone(target, kind):
    case = case_of(kind, target)
    explain = attnkit.explain_mla_decode if kind == "latent" else attnkit.explain_with_cache
    out = nans_for(case)
    assert explain(**case.arguments, out=out) == explain(**case.arguments)
    assert out.isnan().all()


@on(EACH_DEVICE)
@pytest.mark.parametrize("kind", KINDS)
def test_overlap_is_refused(target, kind):
    case = case_of(kind, target, heads=2)
    arguments, out = case.arguments, nans_for(case)
    _, q_len, heads, dim = out.shape
    inside_out = {
        "cache_lens": out.view(-1)[:4].view(torch.int32)[:2],
        "sinks": out[1, 1, :, 0],
        "mask": out.view(torch.bool)[1, :, 0, :1],
    }
    for name, array in inside_out.items():
        with pytest.raises(ValueError, match=f"^{name}: expected memory of its own, .* out$"):
            case.run(out=out, **{name: array})
    for name in sorted({"q", "k", "v"} & set(arguments)):
        with pytest.raises(ValueError, match=f"^{name}: expected memory of its own, .* out$"):
            case.run(out=arguments[name][..., :dim])
    for name in sorted({"k_cache", "v_cache", "cache"} & set(arguments)):
        rows = arguments[name][:2, : q_len * heads]
        rows = rows if kind == "latent" else rows[:, :, 0]
        with pytest.raises(ValueError, match=f"^out: expected memory of its own, .* {name}$"):
            case.run(out=rows[..., :dim].unflatten(1, (q_len, heads)))
    assert out.isnan().all()
    case.assert_appended([])


@on(EACH_DEVICE)
def test_out_may_lie_between_the_rows_of_q(target):
    case = case_of("appending", target)
    q, out = torch.cat([case.arguments["q"], nans_for(case)], -1).chunk(2, -1)
    case.arguments["q"] = q
    check_filled(case, out)


@on(ONE_CPU)
@pytest.mark.parametrize("kind", KINDS)
def test_a_bad_call_changes_nothing(target, kind):
    case = case_of(kind, target)
    out = nans_for(case)
    for error, message, changes in [
        (ValueError, "out: expected shape", {"out": out[:1]}),
        (ValueError, "out: expected shape", {"out": out.flatten(2)}),
        (TypeError, "out: expected dtype float32 like q", {"out": out.double()}),
        (TypeError, "out: expected a PyTorch tensor", {"out": out.numpy()}),
        (ValueError, "out: .* does not overlap itself", {"out": out[:1].expand_as(out)}),
        (ValueError, "out: .* negated view", {"out": torch._neg_view(out)}),
        (NotImplementedError, "out: requires a gradient", {"out": out.detach().requires_grad_()}),
        (ValueError, "cache_lens: ", {"out": out, "cache_lens": [70, -1]}),
        (ValueError, "block_table: ", {"out": out, "block_table": [[-1] * 5] * 2}),
    ]:
        with pytest.raises(error, match=f"^{message}"):
            case.run(**changes)
    assert out.isnan().all()
    case.assert_appended([])


@on(ONE_GPU)
@pytest.mark.parametrize("kind", KINDS)
def test_a_graph_fills_it_at_each_replay(target, kind):
    case = case_of(kind, target)
    out = nans_for(case)
    graph, (_, lse) = capture(lambda: function_of(kind)(**case.arguments, out=out, return_lse=True))
    out.fill_(torch.nan)
    case.arguments["q"].normal_()
    graph.replay()
    case.check({"out": out, "lse": lse})
