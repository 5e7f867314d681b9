"""Which form latent attention takes, and the memory and mask plans that it holds."""

import tracemalloc
import weakref

import pytest
import torch

import attnkit
from attnkit import masks
from attnkit._ops.mla import budget, kernels
from attnkit._ops.mla.cost import choose_backward, choose_forward
from attnkit._ops.mla.kernels import Kernel
from attnkit._ops.mla.operands import HeadGroup
from attnkit._ops.mla.sizes import Selection, Sizes
from mask_cases import dense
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
from targets import ONE_GPU, Target, on

CPU_FP32 = [Target("cpu", "fp32", 16)]


def on_hopper(batch, q_len, k_len, heads, dim=128, rank=512, rope_dim=0, itemsize=2, **selection):
    tokens = batch * q_len, batch * k_len
    widths = dim, dim, rank, rope_dim
    gpu = kernels.Gpu(0, "bfloat16" if itemsize == 2 else "float32", None)
    selected = Selection(**selection) if selection else None
    return Sizes(batch, *tokens, heads, *widths, itemsize, itemsize, gpu, True, True, selected)


MANY = kernels.MANY_QUERIES
# By dtype, the dims of q and v, and the numbers of queries and keys.
HOPPER_KERNELS = {
    ("float32", 16, 16, MANY): Kernel("sm80", 128, 1),
    ("float32", 24, 24, MANY): Kernel("sm80", 128, 1),
    ("bfloat16", 64, 64, MANY): Kernel("sm90", 128, 1),
    ("bfloat16", 128, 128, MANY): Kernel("sm90", 256, 1),
    ("bfloat16", 136, 128, MANY): Kernel("sm90", 320, 2),
    ("bfloat16", 192, 128, MANY): Kernel("sm90", 320, 2),
    ("bfloat16", 192, 192, MANY): Kernel("sm90", 384, 2),
    ("bfloat16", 512, 512, MANY): Kernel("sm90 wide", 1088),
    ("bfloat16", 576, 512, MANY): Kernel("sm90 wide", 1088),
    ("bfloat16", 1024, 1024, MANY): Kernel("unsupported", 2048),
    ("bfloat16", 1, 1, 64, 256): Kernel("general decode", 2),
    ("bfloat16", 1, 1, 65, 256): Kernel("general", 2),
    ("bfloat16", 1, 1, 64, 255): Kernel("general", 2),
}


@pytest.fixture
def hopper_kernels(monkeypatch):
    def kernel_for(gpu, qk_dim, v_dim, q_len=MANY, k_len=1):
        if qk_dim == 1:
            return Kernel("general decode" if q_len <= 64 and k_len >= 256 else "general", 2)
        return HOPPER_KERNELS[gpu.dtype, qk_dim, v_dim, q_len]

    monkeypatch.setattr(kernels, "kernel_for", kernel_for)


@pytest.mark.hopper
@on(ONE_GPU)
def test_the_native_library_names_the_kernels_that_these_tests_assume(target):
    found = {
        (dtype, *shape): kernels.kernel_for(kernels.Gpu(0, dtype, None), *shape)
        for dtype, *shape in HOPPER_KERNELS
    }
    for shape, kernel in HOPPER_KERNELS.items():
        # The passes of a wide backward decide nothing.
        assert found[shape][: 3 - kernel.is_wide] == kernel[: 3 - kernel.is_wide], shape


@pytest.mark.parametrize(
    ("sizes", "forward", "backward"),
    [
        (on_hopper(2, 32, 32, 4, dim=16, rank=24, itemsize=4), "fused", "absorbed"),
        (on_hopper(2, 50_000, 50_000, 4, dim=16, rank=24, itemsize=4), "fused", "expanded"),
        (on_hopper(32, 1, 4096, 128, rope_dim=64), "absorbed", "absorbed"),
        (on_hopper(4, 64, 4096, 128, rope_dim=64), "absorbed", "absorbed"),
        (on_hopper(1, 512, 4096, 128, rope_dim=64), "expanded", "expanded"),
        (on_hopper(1, 8192, 8192, 128), "expanded", "expanded"),
        (on_hopper(8, 1024, 1024, 16), "expanded", "expanded"),
        (on_hopper(1, 8192, 8192, 16, rank=64), "absorbed", "absorbed"),
        (on_hopper(1, 1, 4096, 16, rank=1024), "expanded", "expanded"),
        (on_hopper(1, 32768, 32768, 128, rope_dim=64, keys=2048), "absorbed", "absorbed"),
        (on_hopper(1, 32768, 32768, 16, rope_dim=64, keys=2048), "absorbed", "absorbed"),
        (on_hopper(1, 2048, 2048, 128, rope_dim=64, keys=2048), "expanded", "expanded"),
        (on_hopper(2, 32, 512, 4, dim=16, rank=24, itemsize=4, keys=8), "absorbed", "absorbed"),
    ],
)
@pytest.mark.usefixtures("hopper_kernels")
def test_what_the_cost_model_picks_on_hopper(sizes, forward, backward):
    assert (choose_forward(sizes, "").form, choose_backward(sizes, "").form) == (forward, backward)


@pytest.mark.usefixtures("hopper_kernels")
def test_a_small_problem_is_expanded_in_halves():
    sizes = on_hopper(8, 1024, 1024, 16)
    assert (choose_forward(sizes, "").groups, choose_backward(sizes, "").groups) == (2, 2)


@pytest.mark.parametrize(
    ("sizes", "keeps", "shares"),
    [
        (on_hopper(8, 1024, 1024, 16), True, True),
        (on_hopper(4, 1024, 1024, 16, rope_dim=64), True, True),
        (on_hopper(8, 1024, 1024, 16, rope_dim=64), False, True),
        (on_hopper(1, 8192, 8192, 128, rope_dim=64), False, False),
    ],
)
@pytest.mark.usefixtures("hopper_kernels")
def test_a_short_backward_spends_spare_memory_on_fewer_steps(sizes, keeps, shares):
    room = budget.room_in_backward(sizes, choose_backward(sizes, "").groups, False)
    assert (room.keeps_key_gradients, room.shares_query_gradients) == (keeps, shares)


@pytest.mark.usefixtures("hopper_kernels")
def test_a_selection_keeps_the_heads_that_share_it_together():
    def cuts(**selection):
        sizes = on_hopper(1, 32768, 32768, 128, rope_dim=64, keys=2048, **selection)
        return choose_backward(sizes, "absorbed").estimates["absorbed"][1:]

    assert cuts() == (1, 16)
    assert cuts(can_cut_rows=False) == (1, 1)
    groups, strips = cuts(shared_by_heads=False)
    assert groups > strips == 1


@on(CPU_FP32)
def test_explain_gives_the_kernel_and_the_costs(target):
    arrays = draw(target, 1024, batch=1, heads=8, **DEEPSEEK)
    q, kv_latent, w_up_k, w_up_v, q_rope, k_rope = leaves_of(arrays).values()
    text = attnkit.explain(q, kv_latent, w_up_k, w_up_v, q_rope=q_rope, k_rope=k_rope)
    assert text == attnkit.explain_mla(**arrays, return_lse=True)
    kernel, forward, backward = text.splitlines()
    assert kernel.startswith("cpu ")
    assert forward.startswith("forward: expanded, in 2 groups of up to 4 heads; cost model: abs")
    assert backward.startswith("backward: expanded")


@pytest.mark.hopper
@on(ONE_GPU)
@pytest.mark.parametrize(
    ("q_len", "kernel", "picked"), [(2, "sm90 latent", "absorbed"), (2048, "sm90:", "expanded")]
)
def test_deepseek_widths_take_the_tuned_kernels(target, q_len, kernel, picked):
    text = attnkit.explain_mla(**draw(target, q_len, 2048, heads=16, **DEEPSEEK))
    assert text.startswith(kernel)
    assert f"forward: {picked}" in text
    assert "copied" not in text


@on(CPU_FP32 + ONE_GPU)
@in_forms()
def test_only_inputs_and_results_are_saved(target, form):
    leaves, saved = leaves_of(draw(target, 40, rope_dim=8)), []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x.data_ptr()), id):
        results = attnkit.mla_attention(**leaves, return_lse=True)
    assert sorted(saved) == sorted(x.data_ptr() for x in (*leaves.values(), *results))


@on(CPU_FP32)
@in_forms()
def test_checkpointing_can_release_the_inputs(target, form):
    arrays = {name: 2 * x for name, x in leaves_of(draw(target, 40, rope_dim=8)).items()}
    mask = masks.documents([0] * 10 + [1] * 30)
    with torch.autograd.graph.saved_tensors_hooks(torch.clone, lambda x: x):
        out = attnkit.mla_attention(**arrays, mask=mask)
    storages = [weakref.ref(x.untyped_storage()) for x in arrays.values()]
    del arrays
    assert not any(storage() for storage in storages)
    out.sum().backward()


@on(ONE_GPU)
@pytest.mark.parametrize("rope_dim", [0, 64])
@pytest.mark.parametrize(("batch", "heads"), [(1, 128), (8, 16)])
def test_gpu_memory_is_within_a_quarter_of_the_expanded_keys_and_values_or_100_mib(
    target, batch, heads, rope_dim
):
    shape = {"batch": batch, "heads": heads, "rank": 512, "rope_dim": rope_dim}
    leaves = leaves_of(draw(target, 8192 // batch, **shape))
    d_out = random_d_out(leaves)

    def peak_beyond_results():
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        out = attnkit.mla_attention(**leaves)
        forward = torch.cuda.max_memory_allocated() - before - out.nbytes
        gradients = torch.autograd.grad(out, list(leaves.values()), d_out)
        results = sum(x.nbytes for x in (out, *gradients))
        return max(forward, torch.cuda.max_memory_allocated() - before - results)

    peak_beyond_results()  # cuBLAS allocates its workspaces.
    assert peak_beyond_results() <= max(8192 * heads * (256 + rope_dim) * 2 / 4, 100 << 20)


@on([Target("cpu", "fp32", 64), Target("cpu", "fp16", 64)])
@in_forms("absorbed", "expanded")
@pytest.mark.usefixtures("small_groups")
def test_numpy_memory_is_within_a_quarter_of_the_expanded_keys_and_values(target, form):
    tensors = draw(target, 256, batch=1, heads=128, rank=24, rope_dim=16)
    arrays = {name: x.numpy() for name, x in tensors.items()}
    d_out = random_d_out(tensors).numpy()
    attnkit.explain_mla(**arrays)  # Loads the library.
    tracemalloc.start()
    try:
        out, lse = attnkit.mla_attention(**arrays, return_lse=True)
        forward = tracemalloc.get_traced_memory()[1] - out.nbytes
        gradients = attnkit.mla_attention_backward(d_out, **arrays, out=out, lse=lse)
        backward = tracemalloc.get_traced_memory()[1] - sum(x.nbytes for x in (out, *gradients))
    finally:
        tracemalloc.stop()
    assert max(forward, backward) <= 256 * 128 * (128 + 16) * out.itemsize / 4


@on(CPU_FP32)
@in_forms("expanded")
@pytest.mark.parametrize(("mask_heads", "expected"), [(1, 1), (4, 2)])
def test_groups_and_passes_share_plans(target, form, monkeypatch, mask_heads, expected):
    plans, make_plan = [], HeadGroup.plan_mask
    monkeypatch.setattr(HeadGroup, "plan_mask", lambda *x: plans.append(x) or make_plan(*x))
    case = dense(target.booleans(0.5, mask_heads, 40, 40))
    check_mla(draw(target, 40, heads=4), **case.options)
    assert len(plans) == expected


@on(CPU_FP32)
@in_forms()
def test_a_changed_mask_reaches_the_next_call_but_not_an_earlier_backward(target, form):
    visible, arrays = target.booleans(0.5, 3, 40, 40), draw(target, 40)
    case, leaves, d_out = dense(visible), leaves_of(arrays), random_d_out(arrays)
    expected = ExpectedMla(arrays, d_out, sees=case.sees)
    out = attnkit.mla_attention(**leaves, mask=case.mask)
    visible.logical_not_()
    out.backward(d_out)
    expected.check({f"d_{name}": leaf.grad for name, leaf in leaves.items()})
    check_mla(arrays, **case.options)
