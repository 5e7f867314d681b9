"""How attention takes part in PyTorch's autograd."""

import pytest
import torch
from torch.autograd import forward_ad
from torch.utils.checkpoint import checkpoint

import attnkit
from checking import Expected, check_attention, random_d_out
from targets import EACH_DEVICE, ONE_CPU, Target, on


@on([Target("cpu", "fp64", 3)])
@pytest.mark.parametrize("causal", [False, True])
def test_gradients_match_finite_differences(target, causal):
    inputs = [x.requires_grad_() for x in target.qkv(4, 5, batch=1, kv_heads=1)]
    assert torch.autograd.gradcheck(lambda *x: attnkit.attention(*x, causal=causal), inputs)


@on(EACH_DEVICE)
@pytest.mark.parametrize("name", ["q", "k", "v"])
def test_one_input_alone_needs_a_gradient(target, name):
    inputs = dict(zip("qkv", target.qkv(70), strict=True))
    d_out = random_d_out(inputs["q"], inputs["v"])
    inputs[name].requires_grad_()
    attnkit.attention(**inputs).backward(d_out)
    Expected(**inputs, d_out=d_out).check({f"d_{name}": inputs[name].grad})


@on(ONE_CPU)
def test_nothing_is_recorded_when_no_gradient_is_needed(target):
    q, k, v = target.qkv(9)
    assert attnkit.attention(q, k, v).grad_fn is None
    with torch.no_grad():
        assert attnkit.attention(q.requires_grad_(), k, v).grad_fn is None


@on(ONE_CPU)
def test_only_inputs_and_results_are_saved(target):
    q, k, v = (x.requires_grad_() for x in target.qkv(300))
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(saved.append, lambda _: None):
        out, lse = attnkit.attention(q, k, v, return_lse=True)
    assert [x.data_ptr() for x in saved] == [x.data_ptr() for x in (q, k, v, out, lse)]


@on(ONE_CPU)
def test_an_input_changed_before_the_backward_is_noticed(target):
    q, k, v = target.qkv(9)
    out = attnkit.attention(q.requires_grad_(), k, v)
    k.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        out.sum().backward()


@on(EACH_DEVICE)
@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing(target, reentrant):
    q, k, v = (x.requires_grad_() for x in target.qkv(70))
    d_out = random_d_out(q, v)
    checkpoint(attnkit.attention, q, k, v, use_reentrant=reentrant).backward(d_out)
    Expected(q, k, v, d_out).check({"d_q": q.grad, "d_k": k.grad, "d_v": v.grad})


@on(ONE_CPU)
def test_a_lazily_negated_view_is_read_as_negated(target):
    q, k, v = target.qkv(9)
    negated = torch.complex(v, v).conj().imag
    assert negated.is_neg()
    assert torch.equal(attnkit.attention(q, k, negated), attnkit.attention(q, k, -v))


@on(ONE_CPU)
def test_a_call_on_constants_may_stand_inside_a_transform(target):
    q, k, v = target.qkv(5)
    with forward_ad.dual_level():
        check_attention(q, k, v)
