"""Eager PyTorch calls on q, k and v alone, for `out` alone, which take the fast path."""

import pytest
import torch

import attnkit
from attnkit._torch import fast_path
from checking import Expected, random_d_out
from graphs import capture
from targets import EACH_DEVICE, ONE_CPU, ONE_GPU, on


def drop_in(q, k, v, causal=False, scale=None):
    arrays = (x.transpose(1, 2) for x in (q, k, v))
    out = attnkit.scaled_dot_product_attention(*arrays, None, 0.0, causal, scale, enable_gqa=True)
    return out.transpose(1, 2)


in_both_layouts = pytest.mark.parametrize("attend", [attnkit.attention, drop_in])


def both_passes(attend, inputs, d_out, **options):
    leaves = [x.detach().requires_grad_() for x in inputs]
    out = attend(*leaves, **options)
    gradients = torch.autograd.grad(out, leaves, d_out)
    return dict(zip(("out", "d_q", "d_k", "d_v"), (out.detach(), *gradients), strict=True))


@on(EACH_DEVICE)
@in_both_layouts
@pytest.mark.parametrize("options", [{}, {"causal": True, "scale": 0.07}], ids=str)
def test_against_the_reference(target, attend, options):
    q, k, v = target.qkv(150, heads=4, kv_heads=2)
    v = v[..., : target.dim // 2]
    d_out = random_d_out(q, v)
    expected = Expected(q, k, v, d_out, **options)
    expected.check(both_passes(attend, (q, k, v), d_out, **options))
    out = attend(q, k, v, **options)
    assert out.is_contiguous()
    expected.check({"out": out})


@on(ONE_CPU)
@in_both_layouts
def test_only_inputs_and_results_are_saved(target, attend):
    q, k, v = (x.requires_grad_() for x in target.qkv(30))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        out = attend(q, k, v)
    *arrays, lse = saved
    assert [x.data_ptr() for x in arrays] == [x.data_ptr() for x in (q, k, v, out)]
    assert lse.shape == (*out.shape[:-1], 3)


@on(ONE_CPU)
@pytest.mark.parametrize(("asked", "set_globally"), [(False, False), (True, False), (False, True)])
def test_determinism_reaches_the_backward(target, asked, set_globally, monkeypatch):
    seen = []

    def watched(function, names, call, *arrays, invoke=fast_path._invoke):
        seen.append((function, call[1][2]))
        return invoke(function, names, call, *arrays)

    monkeypatch.setattr(fast_path, "_invoke", watched)
    q, k, v = target.qkv(9)
    torch.use_deterministic_algorithms(set_globally)
    try:
        out = attnkit.attention(q.requires_grad_(), k, v, deterministic=asked)
    finally:
        torch.use_deterministic_algorithms(False)
    out.sum().backward()
    assert seen[-1] == ("attention_backward", asked or set_globally)


class Marked(torch.Tensor):
    pass


@on(EACH_DEVICE)
@in_both_layouts
def test_a_subclass_gets_its_own_kind_back(target, attend):
    q, k, v = target.qkv(9)
    out = attend(q.as_subclass(Marked), k, v)
    assert type(out) is Marked
    Expected(q, k, v, random_d_out(q, v)).check({"out": out.as_subclass(torch.Tensor)})


@on(EACH_DEVICE)
@in_both_layouts
def test_results_are_ordinary_tensors(target, attend):
    q, k, v = target.qkv(9)
    out = attend(q, k, v)
    assert (out.device, out.is_inference()) == (q.device, False)
    assert out.untyped_storage().resizable()
    with torch.inference_mode():
        assert attend(q, k, v).is_inference()


@on(ONE_GPU)
@in_both_layouts
def test_both_passes_replay_from_a_cuda_graph(target, attend):
    inputs = target.qkv(150)
    d_out = random_d_out(inputs[0], inputs[2])
    graph, results = capture(lambda: both_passes(attend, inputs, d_out))
    for array, fresh in zip(inputs, target.qkv(150), strict=True):
        array.copy_(fresh)
    graph.replay()
    Expected(*inputs, d_out).check(results)
