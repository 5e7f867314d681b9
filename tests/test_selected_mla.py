"""`masks.selected` in `mla_attention`."""

import pytest
import torch

import attnkit
from mask_cases import Draw, selected, window
from mla_cases import (  # noqa: F401
    DEEPSEEK,
    ExpectedMla,
    check_mla,
    draw,
    forced_form,
    in_forms,
    leaves_of,
    random_d_out,
    small_groups,
)
from selected_cases import random_indices
from targets import Target, on

CPU, GPU = Target("cpu", "fp32", 16), Target("cuda", "bf16", 128)


def latents(target, q_len, k_len, **sizes):
    widths = DEEPSEEK if target.dim == 128 else {"rope_dim": 8}
    return draw(target, q_len, k_len, heads=16, **widths, **sizes)


@on([CPU, GPU, Target("cuda", "fp32", 24)])
@in_forms("", "absorbed", "expanded")
@pytest.mark.parametrize(("k_len", "count"), [(1400, 20), (130, 70)])
@pytest.mark.parametrize("lists", [1, 16])
def test_each_form(target, form, k_len, count, lists):
    case = selected(random_indices(target, k_len, 2, lists, 37, count))
    check_mla(latents(target, 37, k_len), **case.options)


@on([CPU, GPU])
@pytest.mark.parametrize("name", ["alone", "or_first_keys"])
def test_a_sparse_call_is_absorbed_and_gathers(target, name):
    mask = selected(random_indices(target, 4096, 1, 1, 300, 64)).mask
    if name == "or_first_keys":
        mask |= Draw(target, 300, 4096).first_keys(4).mask
    text = attnkit.explain_mla(**latents(target, 300, 4096, batch=1), mask=mask)
    kernel, forward, backward = text.splitlines()
    assert "gather" in kernel
    assert forward.startswith("forward: absorbed; ")
    assert backward.startswith("backward: absorbed; ")
    assert "fused" not in text


@on([CPU, GPU])
@in_forms("fused")
def test_forcing_the_fused_form_still_gathers(target, form):
    arrays, case = draw(target, 9, 700, dim=16), selected(random_indices(target, 700, 2, 1, 9, 5))
    assert "gather" in attnkit.explain_mla(**arrays, mask=case.mask)
    check_mla(arrays, **case.options)


# Each with whether the queries can be cut under it: if the call is causal, and if it is not.
OTHERS = {
    "alone": (lambda case, draw: case, True, True),
    "or_window": (lambda case, draw: case | window(9, 2), True, False),
    "or_ranges": (lambda case, draw: case | draw.ranges(2), True, True),
    "and_documents": (lambda case, draw: case & draw.documents(2), True, False),
    "or_top_left": (lambda case, draw: case | window(9, 0, "top_left"), False, False),
    "and_blocks": (lambda case, draw: case & draw.blocks(16, rank=2), False, False),
}


def check_in_strips(arrays, case, is_cut, **options):
    text = attnkit.explain_mla(**arrays, mask=case.mask, **options)
    assert ("strips of queries" in text) == is_cut
    d_lse = torch.randn(arrays["q"].shape[:-1], device=arrays["q"].device)
    check_mla(arrays, d_lse=d_lse, **case.options, **options)


@on([CPU, GPU])
@in_forms("absorbed")
@pytest.mark.usefixtures("small_groups")
@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("k_len", [150, 20])
def test_strips_of_queries(target, form, name, causal, k_len):
    combine, *is_cut = OTHERS[name]
    case = combine(selected(random_indices(target, k_len, 2, 1, 37, 30)), Draw(target, 37, k_len))
    check_in_strips(latents(target, 37, k_len), case, is_cut[not causal], causal=causal)


@on([CPU, GPU])
@in_forms("absorbed")
@pytest.mark.usefixtures("small_groups")
@pytest.mark.parametrize("shape", [(37, 150), (2, 1, 1, 150), (37, 1)], ids=str)
def test_strips_under_booleans(target, form, shape):
    visible = target.booleans(0.7, *shape)
    case = selected(random_indices(target, 150, 1, 1, 37, 30))
    both = type(case)(case.mask & visible, lambda at: case.sees(at) & visible)
    check_in_strips(latents(target, 37, 150), both, is_cut=True)


@on([CPU, GPU])
@in_forms("absorbed")
@pytest.mark.usefixtures("small_groups")
@pytest.mark.parametrize("block", [(1, 7), (1, 40), (7, 1)], ids=str)
def test_strips_under_rectangular_blocks(target, form, block):
    case = selected(random_indices(target, 150, 1, 1, 37, 30))
    case &= Draw(target, 37, 150).blocks(block, rank=2)
    check_in_strips(latents(target, 37, 150), case, is_cut=block[0] == 1)


@on([CPU, GPU])
@in_forms("absorbed")
@pytest.mark.usefixtures("small_groups")
@pytest.mark.parametrize("name", OTHERS)
@pytest.mark.parametrize("causal", [True, False])
def test_strips_of_packed_queries(target, form, name, causal):
    combine, *is_cut = OTHERS[name]
    sizes = Draw(target, 30, 100, batch=4, packed_tokens=(57, 140))
    case = combine(selected(random_indices(target, 30, 1, 57, 9)), sizes)
    offsets = {
        "cu_seqlens_q": target.offsets([30, 0, 20, 3], 2),
        "cu_seqlens_k": target.offsets([100, 5, 4, 27], 1),
    }
    arrays = latents(target, 57, 140, batch=None)
    check_in_strips(arrays, case, is_cut[not causal], causal=causal, **offsets)


@on([CPU])
@in_forms("absorbed")
@pytest.mark.usefixtures("small_groups")
def test_the_backward_of_strips_keeps_the_indices_of_its_forward(target, form):
    arrays, indices = latents(target, 37, 150), random_indices(target, 150, 2, 1, 37, 30)
    case, leaves, d_out = selected(indices), leaves_of(arrays), random_d_out(arrays)
    expected = ExpectedMla(arrays, d_out, sees=case.sees)
    out = attnkit.mla_attention(**leaves, mask=case.mask)
    indices.zero_()
    out.backward(d_out)
    expected.check({f"d_{name}": leaf.grad for name, leaf in leaves.items()})
