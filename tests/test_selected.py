"""`masks.selected` in `attention`. Keys that no query sees hold NaN."""

import pytest
import torch

import attnkit
from cache_cases import assert_same_bits
from checking import assert_zero, check_attention, random_d_out, run_attention
from dropout_masks import kept_on_the_cpu
from graphs import capture, differentiated
from head_shapes import SeenKeysCase, check_seen, on_heads
from mask_cases import Draw, causal, documents, ranges, selected, window
from memory import peak_bytes
from selected_cases import (
    DENSE,
    EVERY,
    EVERY_GPU,
    GROUPS_OF_8,
    GROUPS_OF_16,
    LATENTS,
    ONE_CPU,
    SPARSE,
    UNALIGNED,
    USUAL,
    Selecting,
    either_way,
    random_indices,
)
from targets import Target
from test_huge_scores import assert_near
from test_max_logit import check as check_max_logit


@on_heads(EVERY)
@either_way
def test_results_and_gradients(target, heads, spread):
    call = Selecting(heads, spread)
    check_seen(*call.qkv(), call.case(), causal=True, with_d_lse=True)


@on_heads(EVERY)
def test_explain_tells_whether_it_gathers(target, heads):
    def gathers(spread):
        call = Selecting(heads, spread, q_len=200, batch=1)
        return "gather" in attnkit.explain(*call.qkv(), mask=call.case().mask)

    assert gathers(SPARSE)
    if target.on_gpu and heads.count < 32 * heads.kv_heads:  # more heads fill a gathered tile
        assert not gathers(DENSE)


@on_heads(USUAL)
@pytest.mark.parametrize(("q_len", "keys"), [(1, 1), (1, 700), (3, 64), (2, 129), (300, 20)])
def test_few_and_many_queries_and_keys(target, heads, q_len, keys):
    call = Selecting(heads, q_len=q_len, keys=keys, batch=1)
    check_seen(*call.qkv(), call.case())


@on_heads([LATENTS.but(count=16), GROUPS_OF_8])
def test_long_lists_for_a_few_waves_of_works_and_a_rest(target, heads):
    call = Selecting(heads, q_len=405, keys=1100, batch=1)
    sinks = target.randn(heads.count, dtype=target.lse_dtype) + 6
    check_seen(*call.qkv(), call.case(call.indices(1)), sinks=sinks)


@on_heads(USUAL)
@pytest.mark.parametrize("keys", [64, 128, 257])
def test_lists_without_repeats_that_fill_their_tiles(target, heads, keys):
    call = Selecting(heads, q_len=3, keys=keys, batch=1)
    order = torch.rand(1, heads.kv_heads, 3, call.blocks - 1, device=target.device).argsort()
    check_seen(*call.qkv(), call.case(order[..., : call.count]))


def in_two_documents(call, case):
    keys = torch.arange(call.k_len, device=call.heads.target.device)
    return case & documents(((keys >= call.k_len - 20) ^ (keys < call.k_len // 2)).int())


def or_ranges(call, case):
    start = call.heads.target.randint(-9, 150, call.batch, call.q_len)
    return case | ranges(start, start + call.heads.target.randint(-5, 70, *start.shape))


def two_selections(call, join):
    """They overlap, and differ in the size of their blocks."""
    first = call.indices(count=max(call.count // 2, 1))
    keys = first[:, :1, :, :9] * call.heads.block_size
    return join(call.case(first), selected(torch.cat([keys, keys // 2], -1)))


def by_head(call, case):
    return case & Draw(call.heads.target, call.q_len, call.k_len, heads=call.heads.count).blocks(32)


COMBINED = {
    "and_documents": in_two_documents,
    "and_window": lambda call, case: case & window(call.k_len // 2, 3),
    "and_blocks_by_head": by_head,
    "or_window": lambda call, case: case | window(70),
    "or_window_causal": lambda call, case: (case | window(20, 20)) & causal(),
    "or_ranges": or_ranges,
    "or_selection": lambda call, _: two_selections(call, lambda a, b: a | b),
    "and_selection": lambda call, _: two_selections(call, lambda a, b: a & b),
    "two_or_window": lambda call, _: two_selections(call, lambda a, b: a | window(9) | b),
}


@on_heads(USUAL)
@either_way
@pytest.mark.parametrize("name", COMBINED)
def test_with_other_masks(target, heads, spread, name):
    call = Selecting(heads, spread)
    check_seen(*call.qkv(), COMBINED[name](call, call.case()))


@on_heads(EVERY)
def test_a_window_or_a_selection_with_sinks(target, heads):
    call = Selecting(heads, q_len=70, batch=1)
    sinks = target.randn(heads.count, dtype=target.lse_dtype) + 4
    check_seen(*call.qkv(), call.case() | window(40), sinks=sinks, with_d_lse=True)


def out_of_range(call):
    indices = call.indices().long()
    wild = call.heads.target.indices(
        [-1, call.blocks, 2**31 - 1, -(2**31), 2**32, 2**32 + 1, -(2**63), 2**63 - 1], torch.int64
    )
    wild = wild[torch.randint_like(indices, len(wild))]
    return indices.where(call.heads.target.booleans(0.6, *indices.shape), wild)


INDICES = {
    "one_list": lambda call: call.indices(1),
    "a_list_for_each_head": lambda call: call.indices(call.heads.count),
    "one_batch": lambda call: call.indices()[:1],
    "expanded": lambda call: call.indices(1)[:1, :, :1].expand(2, call.heads.count, call.q_len, -1),
    "transposed": lambda call: call.indices().permute(3, 2, 1, 0).contiguous().permute(3, 2, 1, 0),
    "every_other": lambda call: call.indices(count=2 * call.count)[..., ::2],
    "all_the_same": lambda call: call.indices()[..., :1].expand(-1, -1, -1, call.count),
    "int64_out_of_range": out_of_range,
    "int32_out_of_range": lambda call: out_of_range(call).clamp(-(2**31), 2**31 - 1).int(),
}


@on_heads(USUAL)
@either_way
@pytest.mark.parametrize("name", INDICES)
def test_forms_of_indices(target, heads, spread, name):
    call = Selecting(heads, spread, q_len=9)
    check_seen(*call.qkv(), call.case(INDICES[name](call)))


@on_heads(USUAL)
def test_more_indices_than_keys(target, heads):
    indices = random_indices(target, 9 // heads.block_size + 3, 2, 1, 5, 300)
    check_seen(*heads.qkv(5, 9), selected(indices, heads.block_size))


@on_heads(USUAL)
@either_way
@pytest.mark.parametrize("with_sinks", [False, True])
def test_rows_that_select_nothing(target, heads, spread, with_sinks):
    call = Selecting(heads, spread)
    indices = call.indices()
    indices[:, :, ::3], indices[1] = -1, call.blocks
    options = {"sinks": target.randn(heads.count, dtype=torch.float32)} if with_sinks else {}
    results = check_seen(*call.qkv(), call.case(indices), **options)
    assert_zero(*(x for name in ("out", "d_q") for x in (results[name][:, ::3], results[name][1])))


@on_heads(USUAL)
def test_empty_lists_and_arrays(target, heads):
    nothing = selected(target.randint(0, 1, 2, 1, 5, 0), heads.block_size)
    results = check_seen(*heads.qkv(5, 300), nothing)
    assert_zero(results["out"], results["lse"] != -torch.inf)
    check_seen(*heads.qkv(5, 300), nothing | window(9))
    for q_len, k_len in (0, 300), (5, 0):
        mask = selected(target.randint(0, 9, 2, 1, q_len, 4), heads.block_size).mask
        q, k, v = heads.qkv(q_len, k_len)
        results = run_attention(q, k, v, random_d_out(q, v), mask=mask)
        assert_zero(results.pop("lse") != -torch.inf, *results.values())


@on_heads(EVERY)
@either_way
def test_deterministic(target, heads, spread):
    call = Selecting(heads, spread, q_len=150 if target.on_gpu else 37, batch=1)
    case = SeenKeysCase(*call.qkv(), call.case() | window(9), deterministic=True)
    first = case.check()
    for name, again in case.run().items():
        assert_same_bits(first[name], again)


@on_heads(USUAL)
@either_way
@pytest.mark.parametrize("modifier", ["softcap", "alibi", "bias", "dropout", "negative_scale"])
def test_modifiers(target, heads, spread, modifier):
    call = Selecting(heads.but(count=min(heads.count, 16)), spread, q_len=5, keys=20, batch=1)
    q, k, v = call.qkv()
    options = {
        "softcap": {"softcap": 2.0},
        "alibi": {"alibi_slopes": torch.rand(q.shape[2], device=q.device) * 4 / call.k_len},
        "bias": {"bias": target.randn(5, call.k_len)},
        "dropout": {"dropout_p": 0.3, "seed": 7},
        "negative_scale": {"scale": -(target.dim**-0.5)},
    }[modifier]
    if modifier == "dropout":
        options["kept"] = kept_on_the_cpu(q, k, **options)
    check_attention(q, k, v, **(call.case() | window(2)).options, **options)


@on_heads([GROUPS_OF_8, UNALIGNED])
@pytest.mark.parametrize("shared", ["", "b", "bh", "bhq", "hq", "k"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_gradient_of_a_shared_bias(target, heads, shared, deterministic):
    call = Selecting(heads, keys=20)
    q, k, v = call.qkv()
    extents = {"b": call.batch, "h": heads.count, "q": call.q_len, "k": call.k_len}
    bias = target.randn(*(1 if axis in shared else size for axis, size in extents.items()))
    case, options = call.case() | window(2), {"bias": bias, "deterministic": deterministic}
    check_attention(q, k, v, **case.options, **options)
    if deterministic:
        d_out = random_d_out(q, v)
        runs = (run_attention(q, k, v, d_out, mask=case.mask, **options) for _ in range(2))
        assert_same_bits(*(results["d_bias"] for results in runs))


@on_heads([GROUPS_OF_8])
def test_a_deterministic_bias_for_each_key_takes_linear_memory(target, heads):
    q, k, v = heads.qkv(16384, 16384, batch=1)
    mask = attnkit.masks.selected(target.randint(0, 4096, 1, 1, 16384, 8), 4)
    d_out, options = random_d_out(q, v), {"bias": target.randn(16384), "deterministic": True}
    assert "gather" in attnkit.explain(q, k, v, mask=mask, **options)
    assert peak_bytes(lambda: run_attention(q, k, v, d_out, mask=mask, **options)) < 16 * q.nbytes


@on_heads(USUAL)
@either_way
@pytest.mark.parametrize("with_window", [False, True])
def test_max_logit(target, heads, spread, with_window):
    call = Selecting(heads.but(count=min(heads.count, 16)), spread, q_len=5, keys=20, batch=1)
    indices = call.indices()
    indices[:, :, 0] = -1
    case = call.case(indices) | window(2) if with_window else call.case(indices)
    check_max_logit(*call.qkv(), sinks=target.randn(call.heads.count) + 9, **case.options)


@on_heads(USUAL)
@either_way
@pytest.mark.parametrize("deterministic", [False, True])
def test_huge_scores_scatter_d_out(target, heads, spread, deterministic):
    """Each query is a key that it selects, and all keys are equally long."""
    call = Selecting(heads.but(values="own"), spread, q_len=9, batch=1)
    (q, k, v), indices = call.qkv(), call.indices(1)
    k = (1e4 * torch.nn.functional.normalize(k.float(), dim=-1) * target.dim**0.5).to(k.dtype)
    chosen, group = indices[0, 0, :, 0].long() * heads.block_size, heads.count // heads.kv_heads
    q, d_out = k[:, chosen].repeat_interleave(group, 2), random_d_out(q, v)
    mask = (call.case(indices) | window(3)).mask
    results = run_attention(q, k, v, d_out, mask=mask, deterministic=deterministic)
    by_kv_head = d_out.double().unflatten(2, (-1, group)).sum(3)
    assert_near(results["out"], v[:, chosen].repeat_interleave(group, 2).double(), v.dtype)
    assert_near(results["d_v"], (0 * v.double()).index_add(1, chosen, by_kv_head), v.dtype)
    assert results["d_q"].isfinite().all()
    assert results["d_k"].isfinite().all()


@on_heads(USUAL)
def test_huge_scores_that_tie_across_a_window_and_a_selection(target, heads):
    call = Selecting(heads.but(values="own"), SPARSE, q_len=9, batch=1)
    (q, k, v), case = call.qkv(), call.case() | window(40)
    q, k, d_out = torch.full_like(q, 256), torch.full_like(k, 256), random_d_out(q, v)
    results = run_attention(q, k, v, d_out, mask=case.mask)
    # Each query's weights add up to 1.
    expected = d_out.double().unflatten(2, (heads.kv_heads, -1)).sum((1, 3))
    assert (results["d_v"].double().sum(1) - expected).norm() < 0.02 * expected.norm()


@on_heads([GROUPS_OF_16.but(count=4, kv_heads=4, block_size=512)])
def test_tiles_take_a_bit_for_each_large_block(target, heads):
    q, k, v = heads.qkv(16384, 16384, batch=1)
    mask = attnkit.masks.selected(target.randint(0, 32, 1, 4, 16384, 8), 512)
    assert "gather" not in attnkit.explain(q, k, v, mask=mask)
    assert peak_bytes(lambda: attnkit.attention(q, k, v, mask=mask)) < 2 * q.nbytes


@on_heads(USUAL)
def test_a_window_within_one_huge_block(target, heads):
    q, k, v = heads.qkv(5, 3000, batch=None)
    offsets = {"cu_seqlens_q": target.offsets([5]), "cu_seqlens_k": target.offsets([3000])}
    whole = attnkit.masks.selected(target.indices([[[0]] * 5]), 1 << 40)
    results = run_attention(
        q, k, v, d_out := random_d_out(q, v), mask=whole & window(99).mask, **offsets
    )
    for name, expected in run_attention(q, k, v, d_out, mask=window(99).mask, **offsets).items():
        assert (results[name] - expected).float().norm() <= 0.02 * expected.float().norm(), name


@on_heads(EVERY)
@pytest.mark.parametrize("with_window", [False, True])
def test_packed_sequences_count_keys_from_their_own_first(target, heads, with_window):
    q_lens, k_lens = [20, 0, 1, 9, 3], [700, 40, 300, 9, 0]
    blocks = -(-700 // heads.block_size)
    indices = random_indices(target, blocks, heads.kv_heads, 37, max(blocks // 5, 2))
    indices[..., 0] = 0
    case = selected(indices, heads.block_size)
    offsets = {"cu_seqlens_q": target.offsets(q_lens, 2), "cu_seqlens_k": target.offsets(k_lens, 3)}
    arrays = heads.qkv(37, 1060, batch=None)
    check_seen(*arrays, case | window(5) if with_window else case, causal=True, **offsets)


@on_heads([ONE_CPU.but(target=Target("cpu", "fp32", 64))])
@pytest.mark.parametrize("q_len", [2, 40])
@pytest.mark.parametrize("bias_heads", [None, 1, "all"])
def test_on_many_threads(target, heads, threads, q_len, bias_heads):
    threads(7)
    call = Selecting(heads, 10, q_len, keys=600 // q_len + 60, batch=1)
    rows = heads.count if bias_heads == "all" else bias_heads
    options = {"bias": target.randn(rows, q_len, call.k_len)} if rows else {}
    check_attention(*call.qkv(), **(call.case() | window(70)).options, **options)


@on_heads(USUAL)
@either_way
def test_nan_reaches_only_the_rows_that_select_it(target, heads, spread):
    call = Selecting(heads, spread, batch=1)
    (q, k, v), indices = call.qkv(), call.indices(1).clamp(min=1)
    indices[..., 5, 0] = 0
    k[:, 0], v[:, 0] = torch.nan, torch.nan
    out = attnkit.attention(q, k, v, mask=call.case(indices).mask)
    assert out[:, 5].isnan().all()
    # A GPU's masked tiles multiply hidden values by 0.
    if spread == SPARSE or not target.on_gpu:
        assert out.isnan().sum() == out[:, 5].numel()


@on_heads([LATENTS, GROUPS_OF_8, UNALIGNED])
@either_way
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_graph_follows_refilled_indices(target, heads, spread, deterministic):
    call = Selecting(heads, spread)
    (q, k, v), indices = call.qkv(), call.indices()
    case, d_out = call.case(indices) | window(9), random_d_out(q, v)
    options = {"mask": case.mask, "deterministic": deterministic}
    graph, results = capture(lambda: differentiated(q, k, v, d_out, **options))
    for _ in range(2):
        indices.copy_(call.indices())
        judge = SeenKeysCase(q, k.clone(), v.clone(), case)
        d_out.copy_(judge.d_out)
        graph.replay()
        judge.check(results)


@pytest.mark.sanitizer
@on_heads(EVERY_GPU)
@pytest.mark.parametrize("deterministic", [False, True])
def test_a_small_call_up_to_the_last_key(target, heads, deterministic):
    call = Selecting(heads, q_len=3, keys=70, batch=1)
    check_seen(*call.qkv(), call.case(out_of_range(call)) | window(2), deterministic=deterministic)


@on_heads([ONE_CPU])
def test_bad_arguments(target, heads):
    q, k, v = heads.qkv(5, 30)
    good = target.randint(0, 9, 2, 2, 5, 4)
    for indices in good[0], good[:, :, :4], good.repeat(1, 2, 1, 1), good.repeat(2, 1, 1, 1):
        with pytest.raises(ValueError, match=r"^mask indices: expected shape \[batch, heads"):
            attnkit.attention(q, k, v, mask=attnkit.masks.selected(indices))
    with pytest.raises(TypeError, match=r"^mask indices: expected"):
        attnkit.attention(q, k, v, mask=attnkit.masks.selected(good.float()))
    with pytest.raises(ValueError, match="block_size: expected"):
        attnkit.attention(q, k, v, mask=attnkit.masks.selected(good, 0))
