"""Latent attention's results and gradients, in each form."""

import random

import pytest
import torch

import attnkit
from attnkit._ops.mla import budget, call, cost
from attnkit._ops.mla.operands import HeadGroup
from attnkit._torch import copies
from checking import assert_zero
from graphs import capture
from mask_cases import COMBINATIONS, KINDS, Draw
from mla_cases import (  # noqa: F401
    DEEPSEEK,
    ExpectedMla,
    check_mla,
    draw,
    forced_form,
    in_forms,
    leaves_of,
    random_d_out,
    run_mla,
    small_groups,
)
from targets import CPU, Target, on

CPU_FP32, CPU_BF16 = Target("cpu", "fp32", 16), Target("cpu", "bf16", 32)
GPU_FP32, GPU_BF16 = Target("cuda", "fp32", 16), Target("cuda", "bf16", 64)
USUAL = [*CPU, GPU_FP32, GPU_BF16, Target("cuda", "fp16", 40)]
EACH_DEVICE = [CPU_FP32, GPU_BF16]
FP32 = [CPU_FP32, GPU_FP32]
BF16 = [CPU_BF16, GPU_BF16]


@on(USUAL)
@in_forms()
@pytest.mark.parametrize(("rope_dim", "causal"), [(0, True), (8, True), (5, False)])
def test_each_form(target, form, rope_dim, causal):
    arrays = draw(target, 70, 131, v_dim=target.dim + rope_dim, rope_dim=rope_dim)
    assert f"forward: {form}" in attnkit.explain_mla(**arrays)
    check_mla(arrays, d_lse=target.randn(2, 70, 3, dtype=target.lse_dtype), causal=causal)


@on(BF16)
@in_forms("fused", "absorbed")
def test_an_expanded_backward_after_another_forward(target, form, monkeypatch):
    monkeypatch.setattr(call, "choose_backward", lambda x, _: cost.choose_backward(x, "expanded"))
    arrays = draw(target, 70, 131, rope_dim=8)
    assert "backward: expanded" in attnkit.explain_mla(**arrays)
    check_mla(arrays, d_lse=target.randn(2, 70, 3, dtype=target.lse_dtype))


@on(FP32)
@pytest.mark.parametrize("trial", range(4))
def test_odd_small_sizes_with_unscaled_weights(target, trial):
    sizes = {"batch": (1, 3), "heads": (1, 6), "rank": (17, 33), "dim": (7, 25), "q_len": (23, 41)}
    arrays = draw(target, **{name: random.randint(*ends) for name, ends in sizes.items()})
    arrays |= {name: torch.randn_like(arrays[name]) for name in ("w_up_k", "w_up_v")}
    assert "forward: fused" in attnkit.explain_mla(**arrays)
    check_mla(arrays)


@on([*BF16, Target("cuda", "fp16", 128), GPU_FP32])
@in_forms()
@pytest.mark.parametrize("q_len", [2, 150])
def test_deepseek_widths(target, form, q_len):
    check_mla(draw(target, q_len, 200, batch=1, heads=4, **DEEPSEEK))


@on([GPU_BF16])
@in_forms("expanded")
@pytest.mark.parametrize("scale", [0.1, -0.1])
def test_gradients_take_the_place_of_keys_and_values(target, form, scale):
    # A negative scale takes the kernel whose consumers split dk and dv.
    check_mla(draw(target, 700, heads=5, **DEEPSEEK), scale=scale)


@on(EACH_DEVICE)
@in_forms("expanded")
@pytest.mark.parametrize("batch", [2, None])
@pytest.mark.parametrize(("rope_dim", "shares"), [(0, False), (8, False), (8, True)])
@pytest.mark.parametrize(("overwrites", "keeps"), [(False, False), (True, False), (True, True)])
def test_each_way_to_hold_the_gradients(
    target, form, batch, rope_dim, shares, overwrites, keeps, monkeypatch
):
    def from_copies(group, qkv, *others, differentiate=HeadGroup.differentiate):
        differentiate(group, [x.clone() for x in qkv], *others)

    if target.device == "cpu":  # whose kernels cannot overwrite keys
        monkeypatch.setattr(HeadGroup, "differentiate", from_copies)
    room = budget.Room(overwrites, keeps, shares, None)
    monkeypatch.setattr(budget, "room_in_backward", lambda *_: room)
    options = {} if batch else {"cu_seqlens_q": [0, 20, 65], "cu_seqlens_k": [2, 50, 130]}
    check_mla(draw(target, 70, 131, batch=batch, heads=5, rope_dim=rope_dim), **options)


@on([GPU_BF16])
@in_forms("absorbed", "expanded")
def test_rank_512_without_rope(target, form):
    check_mla(draw(target, 130, heads=4, rank=512, dim=128))


@on(FP32)
@in_forms()
def test_long_sequences(target, form):
    check_mla(draw(target, 70, 20_000, batch=1, heads=2, rope_dim=4))


@on(BF16)
@in_forms("absorbed", "expanded")
@pytest.mark.usefixtures("small_groups")
def test_sums_over_many_groups_stay_accurate(target, form):
    arrays = draw(target, 64, batch=1, heads=96, rank=64, rope_dim=16)
    groups = attnkit.explain_mla(**arrays).split(f"backward: {form}, in ")[1].split()[0]
    assert int(groups) >= 24
    check_mla(arrays)


@on(EACH_DEVICE)
@in_forms()
@pytest.mark.parametrize("scale", [0, -0.1, 0.2])
def test_any_scale(target, form, scale):
    check_mla(draw(target, 40, rope_dim=8), scale=scale)


def check_masked(target, make_mask):
    case = make_mask(Draw(target, 70, 150, heads=3))
    check_mla(draw(target, 70, 150, rope_dim=8), causal=False, **case.options)


@on([CPU_FP32])
@in_forms()
@pytest.mark.parametrize("kind", KINDS | COMBINATIONS)
@pytest.mark.usefixtures("small_groups")
def test_every_mask(target, form, kind):
    check_masked(target, (KINDS | COMBINATIONS)[kind])


@on([GPU_BF16])
@in_forms()
@pytest.mark.parametrize("kind", ["window", "documents_by_batch", "ranges_by_head", "dense"])
def test_masks_on_the_gpu(target, form, kind):
    check_masked(target, KINDS[kind])


@on(EACH_DEVICE)
@in_forms()
def test_booleans_for_each_head_intersect_with_causal(target, form):
    visible = target.booleans(0.6, 5, 40, 40)
    check_mla(draw(target, 40, heads=5), mask=visible, sees=lambda _: visible)


@on(EACH_DEVICE)
@in_forms()
@pytest.mark.parametrize("masked", [False, True])
def test_packed_sequences(target, form, masked):
    arrays = draw(target, 120, 190, batch=None, rope_dim=8)
    options = {
        "cu_seqlens_q": target.offsets([70, 0, 5, 38], first=3),
        "cu_seqlens_k": target.offsets([100, 9, 0, 70], first=2),
    }
    if masked:
        options |= Draw(target, 70, 100, batch=4, heads=3).dense().options
    results = check_mla(arrays, **options)
    assert_zero(results["out"][:3], results["d_q"][116:], results["d_kv_latent"][181:])


@on(EACH_DEVICE)
@in_forms()
def test_offsets_as_a_list_serve_the_keys_too(target, form):
    check_mla(draw(target, 50, batch=None), cu_seqlens_q=[0, 20, 50])


@on(EACH_DEVICE)
@in_forms()
@pytest.mark.parametrize(("batch", "q_len", "k_len"), [(0, 5, 5), (2, 0, 5), (2, 5, 0)])
def test_empty_inputs(target, form, batch, q_len, k_len):
    arrays = draw(target, q_len, k_len, batch=batch, rope_dim=8)
    results = run_mla(arrays, random_d_out(arrays))
    assert (results.pop("lse") == -torch.inf).all()
    assert results["out"].shape == (batch, q_len, 3, target.dim)
    assert_zero(*results.values())


@on(EACH_DEVICE)
@in_forms()
def test_rows_that_see_no_key(target, form):
    results = check_mla(draw(target, 40, 25))
    assert_zero(results["out"][:, :15], results["d_q"][:, :15])


def heads_first(arrays):
    return {name: x.transpose(-3, -2).contiguous().transpose(-3, -2) for name, x in arrays.items()}


def last_axis_first(arrays):
    return {name: x.movedim(-1, 0).contiguous().movedim(0, -1) for name, x in arrays.items()}


def off_by_one(arrays):
    return {name: torch.cat([x[..., :1], x], -1)[..., 1:] for name, x in arrays.items()}


def as_a_model_holds_them(arrays):
    """Each pair is the columns of one tensor, and the weights are a linear layer's."""
    views = {}
    for names in (("q", "q_rope"), ("kv_latent", "k_rope"), ("w_up_k", "w_up_v")):
        parts = [arrays[name] for name in names]
        both = torch.cat(parts, -1)
        if names[0] == "w_up_k":
            both = both.movedim(0, -1).contiguous().movedim(-1, 0)
        views |= zip(names, both.split([part.shape[-1] for part in parts], -1), strict=True)
    return views


def shared_by_the_batch(arrays):
    return arrays | {name: arrays[name][:1].expand(2, -1, -1) for name in ("kv_latent", "k_rope")}


@on(EACH_DEVICE)
@in_forms()
@pytest.mark.parametrize(
    "layout", [heads_first, last_axis_first, off_by_one, as_a_model_holds_them, shared_by_the_batch]
)
@pytest.mark.parametrize("copies_words", [False, True])
def test_any_strides(target, form, layout, copies_words, monkeypatch):
    if copies_words:
        monkeypatch.setattr(copies, "LEAST_BYTES", 0)
    check_mla(layout(draw(target, 37, 70, rope_dim=8)))


@on([CPU_FP32])
@in_forms()
def test_inputs_are_left_alone(target, form):
    arrays = as_a_model_holds_them(draw(target, 20, rope_dim=8))
    del arrays["q_rope"], arrays["k_rope"]
    before = {name: x.clone() for name, x in arrays.items()}
    check_mla(arrays)
    assert all(arrays[name].equal(x) for name, x in before.items())


@on(EACH_DEVICE)
@in_forms()
def test_a_summed_output_and_a_loss_from_lse_alone(target, form):
    arrays = draw(target, 40, rope_dim=8)
    check_mla(arrays, d_out=target.randn(1).expand(2, 40, 3, target.dim))
    d_lse = target.randn(2, 40, 3, dtype=target.lse_dtype)
    ExpectedMla(arrays, None, d_lse).check(run_mla(arrays, None, d_lse))


@on([CPU_FP32])
@in_forms("absorbed", "expanded")
@pytest.mark.parametrize("name", ["q", "kv_latent", "w_up_k", "w_up_v", "q_rope", "k_rope"])
def test_one_input_alone_needs_a_gradient(target, form, name):
    arrays = draw(target, 20, rope_dim=8)
    d_out, leaf = random_d_out(arrays), arrays[name].requires_grad_()
    attnkit.mla_attention(**arrays).backward(d_out)
    ExpectedMla(arrays, d_out).check({f"d_{name}": leaf.grad})


@on(FP32)
@in_forms("absorbed", "expanded")
def test_fp32_stays_fp32_when_pytorch_may_use_tf32(target, form):
    arrays = draw(target, 70, rank=64, rope_dim=8)
    d_out, before = random_d_out(arrays), torch.get_float32_matmul_precision()
    torch.set_float32_matmul_precision("medium")
    try:
        results = run_mla(arrays, d_out)
    finally:
        torch.set_float32_matmul_precision(before)
    ExpectedMla(arrays, d_out).check(results)


@on(EACH_DEVICE)
@in_forms("absorbed", "expanded")
def test_deterministic_gradients(target, form):
    arrays = draw(target, 400, batch=1, rope_dim=8)
    d_out = random_d_out(arrays)
    first, second = (run_mla(arrays, d_out, deterministic=True) for _ in range(2))
    assert all(first[name].equal(second[name]) for name in first)


@on([GPU_BF16])
@in_forms()
def test_both_passes_replay_from_a_cuda_graph(target, form):
    arrays = draw(target, 130, rope_dim=8)
    d_out = random_d_out(arrays)

    def both_passes():
        leaves = leaves_of(arrays)
        out = attnkit.mla_attention(**leaves)
        gradients = torch.autograd.grad(out, list(leaves.values()), d_out)
        return {"out": out.detach()} | {f"d_{n}": x for n, x in zip(leaves, gradients, strict=True)}

    graph, results = capture(both_passes)
    for name, fresh in draw(target, 130, rope_dim=8).items():
        arrays[name].copy_(fresh)
    graph.replay()
    ExpectedMla(arrays, d_out).check(results)


@on([CPU_BF16])
@pytest.mark.parametrize("name", ["q", "kv_latent", "w_up_k", "w_up_v", "q_rope", "k_rope"])
def test_the_judge_refuses_a_gradient_that_is_two_percent_off(target, name):
    arrays = draw(target, 70, rope_dim=8)
    d_out = random_d_out(arrays)
    wrong = run_mla(arrays, d_out)[f"d_{name}"] * 1.02
    with pytest.raises(AssertionError):
        ExpectedMla(arrays, d_out).check({f"d_{name}": wrong})
