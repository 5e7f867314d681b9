"""Plans of long sequences: right, and in memory linear in the tokens."""

import pytest
import torch

import attnkit
import mask_cases
from attnkit import masks
from checking import check_attention, random_d_out, run_attention
from mask_cases import causal, documents, window
from targets import EACH_DEVICE, ONE_GPU, USUAL, Target, on

# The sm90 backward in one pass and in three, sm80, and the general kernels.
WALKS = [Target("cuda", "bf16", 64), Target("cuda", "bf16", 256)]
WALKS += [Target("sm80", "bf16", 64), Target("cuda", "fp32", 128), Target("cuda", "fp32", 6)]


def runs(target, *lengths_by_id):
    ids, lengths = zip(*lengths_by_id, strict=True)
    return target.indices(ids, torch.int64).repeat_interleave(target.indices(lengths))


IDS = {
    "first_again": lambda target: runs(target, (0, 200), (1, 150), (2, 120), (0, 554)),
    "interleaved": lambda target: torch.arange(500, device=target.device) % 3,
    "random": lambda target: target.randint(-20, 20, 2, 500),
    "all_distinct": lambda target: torch.randperm(500, device=target.device),
    "beyond_32_bits": lambda target: runs(target, (1, 99), (1 + 2**32, 99), (-(2**63), 99), (1, 9)),
}


@on(USUAL)
@pytest.mark.parametrize("name", IDS)
@pytest.mark.parametrize("is_causal", [False, True])
def test_documents_take_any_ids(target, name, is_causal):
    ids = IDS[name](target)
    check_attention(*target.qkv(ids.shape[-1]), causal=is_causal, **documents(ids).options)


@on(USUAL)
def test_scattered_documents_stay_in_their_packed_sequence(target):
    case = documents(target.randint(0, 4, 12).repeat_interleave(40))
    offsets = target.offsets([170, 0, 3, 290], first=5)
    check_attention(*target.packed_qkv(480), cu_seqlens_q=offsets, **case.options)


def long_cases(target, length):
    at = torch.arange(length, device=target.device)
    blocks = -(-length // 96)
    return {
        "documents": causal() & documents(at // 1100),
        "padding_between_documents": documents(torch.where(at % 1500 > 1400, -1, at // 1500)),
        "window_or_first": causal() & (window(300) | mask_cases.row_ends(at * 0 + 4)),
        "first_rows_see_all": window(9, 9) | mask_cases.row_ends(torch.where(at < 3, length, 0)),
        "blocks": mask_cases.blocks(target.booleans(0.03, blocks, blocks), 96),
        "five_tables": documents(at // 3000)
        & (documents(at // 700) | documents(at % 5))
        & (mask_cases.row_ends(at + 999) | mask_cases.ranges(at + 2000, at + 2100)),
    }


@on([*WALKS, Target("cpu", "fp32", 8)])
@pytest.mark.parametrize("name", long_cases(Target("cpu", "fp32", 8), 1))
def test_several_words_of_tiles(target, name):
    length = 6500 if target.on_gpu else 4300
    case = long_cases(target, length)[name]
    deterministic = target.kernel == "sm90" and name != "documents"
    check_attention(
        *target.qkv(length, batch=1, heads=1), deterministic=deterministic, **case.options
    )


def assert_close(got, expected):
    for name, result in expected.items():
        error = (got[name].float() - result.float()).norm() / result.float().norm()
        assert error < (1e-2 if result.itemsize == 2 else 1e-4), name


@on(WALKS)
@pytest.mark.parametrize("stride", [(2048 + 200, 1), (1, 2048 + 200)], ids=["by_query", "by_key"])
@pytest.mark.parametrize("deterministic", [False, True])
def test_lists_that_outgrow_their_memory(target, stride, deterministic):
    """The rows of one tile, or the keys of one, meet 128 tiles that lie far apart."""
    q_len, k_len = (128 * step + 77 for step in reversed(stride))
    rows, keys = (torch.arange(128, device=target.device) * step for step in reversed(stride))
    q, k, v = target.qkv(max(q_len, k_len), batch=1, heads=1)
    start, end = torch.zeros(2, q.shape[1], dtype=torch.int64, device=target.device)
    start[rows], end[rows] = keys, keys + 1
    d_out = random_d_out(q, v)
    results = run_attention(
        q, k, v, d_out, mask=masks.ranges(start, end), deterministic=deterministic
    )
    out, d_v = torch.zeros_like(v), torch.zeros_like(v)
    out[:, rows], d_v[:, keys] = v[:, keys], d_out[:, rows]
    assert_close(results, {"out": out, "d_v": d_v})
    assert results["d_q"].abs().max() < 1e-3


@on(ONE_GPU)
def test_a_million_tokens_of_documents_take_linear_memory(target):
    tokens = 1 << 20
    q, k, v = target.qkv(tokens, batch=1, heads=1)
    d_out, at = random_d_out(q, v), torch.arange(tokens, device=target.device)
    mask = masks.documents(at // 1024)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out = attnkit.attention(q, k, v, mask=mask)
    assert torch.cuda.max_memory_allocated() - before - out.nbytes < 64 * tokens
    packed = run_attention(q[0], k[0], v[0], d_out[0], cu_seqlens_q=target.offsets([1024] * 1024))
    assert_close(run_attention(q, k, v, d_out, mask=mask), packed)


@on(EACH_DEVICE)
def test_many_short_sequences_under_prefix_lm(target):
    count = 20_000 if target.on_gpu else 2_000
    q, k, v = target.qkv(10, batch=count, heads=1)
    d_out, lengths = random_d_out(q, v), target.randint(0, 11, count)
    case = mask_cases.prefix_lm(lengths)
    batched = check_attention(q, k, v, d_out=d_out, **case.options)
    arrays = (x.flatten(0, 1) for x in (q, k, v, d_out))
    packed = run_attention(*arrays, mask=case.mask, cu_seqlens_q=target.offsets([10] * count))
    assert_close(packed, {name: x.flatten(0, 1) for name, x in batched.items()})
