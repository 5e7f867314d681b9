"""A call uses the values that its mask's arrays hold now, and its backward the same ones."""

import numpy as np
import pytest
import torch
from torch.utils.checkpoint import checkpoint

import attnkit
import mask_cases
from attnkit import masks
from attnkit._torch import tensors
from checking import Expected, check_attention, random_d_out
from graphs import busy_stream, capture, differentiated
from mask_cases import Draw
from targets import EACH_DEVICE, GPU, ONE_CPU, ONE_GPU, on


def count_calls(monkeypatch, owner, name):
    calls, function = [], getattr(owner, name)

    def counted(*arguments):
        calls.append(name)
        return function(*arguments)

    monkeypatch.setattr(owner, name, counted)
    return calls


@on(EACH_DEVICE)
def test_one_mask_serves_different_calls(target):
    case = Draw(target, 200, 300).tiled_ranges()
    for shape in ({}, {"k_len": 170}, {"heads": 3}, {"batch": 1}):
        arrays = target.qkv(200, **{"k_len": 300} | shape)
        check_attention(*arrays, **case.options)
    for options in ({"causal": True}, {"softcap": 5.0}, {"deterministic": True}, {}):
        check_attention(*target.qkv(200, 300), **case.options, **options)
    check_attention(*(x[..., :64] for x in target.qkv(200, 300)), **case.options)


@on(EACH_DEVICE)
@pytest.mark.parametrize("place", ["beside_q", "cpu"])
def test_a_tensor_is_read_again_after_a_write_that_pytorch_does_not_count(target, place):
    end = target.randint(0, 200, 200).to("cpu" if place == "cpu" else target.device)
    mask = masks.row_ends(end)
    for _ in range(2):
        sees = mask_cases.row_ends(end.to(target.device)).sees
        check_attention(*target.qkv(200), mask=mask, sees=sees)
        end.data[50:].random_(0, 200)


@on(EACH_DEVICE)
def test_a_tensor_changed_in_inference_mode_is_read_again(target):
    q, k, v = target.qkv(70)
    with torch.inference_mode():
        end = target.randint(1, 70, 70)
        mask = masks.row_ends(end)
        assert attnkit.attention(q, k, v, mask=mask).any()
        end.zero_()
        assert not attnkit.attention(q, k, v, mask=mask).any()


@on(EACH_DEVICE)
@pytest.mark.parametrize("options", [{}, {"softcap": 9.0}], ids=["short_way", "usual_way"])
@pytest.mark.parametrize("kind", [mask_cases.row_ends, mask_cases.documents])
def test_the_backward_uses_the_mask_that_the_forward_did(target, kind, options):
    q, k, v = (x.requires_grad_() for x in target.qkv(200))
    d_out, values = random_d_out(q, v), target.randint(0, 20, 200) * 10
    case = kind(values)
    expected = Expected(q, k, v, d_out, sees=case.sees, **options)
    out = attnkit.attention(q, k, v, mask=case.mask, **options)
    values.fill_(200)
    attnkit.attention(q, k, v, mask=case.mask, **options)
    out.backward(d_out)
    expected.check({"d_q": q.grad, "d_k": k.grad, "d_v": v.grad})


@on(EACH_DEVICE)
def test_a_plan_may_be_moved_or_made_again(target):
    q, k, v = (x.requires_grad_() for x in target.qkv(200))
    d_out, case = random_d_out(q, v), Draw(target, 200, 200).documents(2)
    with torch.autograd.graph.save_on_cpu():
        moved = attnkit.attention(q, k, v, mask=case.mask)
    again = checkpoint(attnkit.attention, q, k, v, mask=case.mask, use_reentrant=False)
    for out in (moved, again):
        gradients = dict(zip(("d_q", "d_k"), torch.autograd.grad(out, (q, k), d_out), strict=True))
        Expected(q, k, v, d_out, sees=case.sees).check(gradients)


@on(ONE_CPU)
def test_numpy_arrays_are_copied_when_the_mask_is_made(target):
    end = np.full(70, 5)
    mask = masks.row_ends(end)
    end[:] = 70
    check_attention(*target.qkv(70), mask=mask, sees=lambda at: at.j < 5)


@on(EACH_DEVICE)
def test_packed_plans_follow_the_offsets(target):
    case = Draw(target, 200, 200, packed_tokens=(300, 300)).ranges()
    offsets = target.offsets([100, 200])
    for _ in range(2):
        check_attention(*target.packed_qkv(300), cu_seqlens_q=offsets, **case.options)
        offsets.data[1] = 170


@on(ONE_GPU)
def test_host_arrays_are_uploaded_once_and_without_waiting(target, monkeypatch):
    uploads = count_calls(monkeypatch, tensors, "_upload")
    q, k, v = target.qkv(200)
    mask = masks.row_ends(list(range(200)))
    torch.cuda.set_sync_debug_mode("error")
    try:
        attnkit.attention(q, k, v, mask=mask)
        attnkit.attention(q, k, v, mask=mask & masks.window(9), causal=True)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert len(uploads) == 1


@on(ONE_GPU)
def test_one_mask_serves_two_streams(target):
    q, k, v = target.qkv(200)
    case, d_out = Draw(target, 200, 200).ranges(), random_d_out(q, v)
    with busy_stream():
        late = differentiated(q, k, v, d_out, mask=case.mask)
        with torch.cuda.stream(torch.cuda.default_stream()):
            early = differentiated(q, k, v, d_out, mask=case.mask)
    expected = Expected(q, k, v, d_out, sees=case.sees)
    expected.check(early)
    expected.check(late)


@on(GPU)
def test_a_graph_follows_the_masks_tensors(target):
    q, k, v = target.qkv(400)
    d_out, end = random_d_out(q, v), target.randint(0, 50, 400)
    case = mask_cases.row_ends(end)
    graph, results = capture(lambda: differentiated(q, k, v, d_out, mask=case.mask))
    for longest in (400, 130):
        end.random_(0, longest)
        graph.replay()
        Expected(q, k, v, d_out, sees=case.sees).check(results)
    check_attention(q, k, v, **case.options)


@on(ONE_GPU)
def test_a_graph_outlives_a_mask_made_from_a_list(target):
    q, k, v = target.qkv(200)
    d_out, ends = random_d_out(q, v), list(range(200))
    graph, results = capture(lambda: differentiated(q, k, v, d_out, mask=masks.row_ends(ends)))
    attnkit.attention(q, k, v, mask=masks.row_ends([0] * 200))
    graph.replay()
    Expected(q, k, v, d_out, sees=lambda at: at.j < at.i).check(results)


@on(ONE_GPU)
@pytest.mark.parametrize("on_host", [torch.tensor, np.array])
def test_a_capture_refuses_host_arrays_that_a_replay_would_not_follow(target, on_host):
    q, k, v = target.packed_qkv(200)
    with pytest.raises(ValueError, match="cu_seqlens_q: expected a tensor on cuda:0 while a CUDA"):
        capture(lambda: attnkit.attention(q, k, v, cu_seqlens_q=on_host([0, 90, 200])))


@pytest.mark.hopper
@on(ONE_GPU)
def test_scratch_memory_that_runs_out_is_pytorchs_error(target):
    # These rows overlap and are not aligned, so they are copied first: 512 GiB.
    k = target.randn(1 << 23).as_strided((1, 1 << 22, 512, target.dim), (1, 1, 1, 1))
    with pytest.raises(torch.OutOfMemoryError, match="out of memory"):
        attnkit.attention(target.randn(1, 200, 512, target.dim), k, k)
