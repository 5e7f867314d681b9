"""The CPU kernels jump over hidden keys. tests/cpp/cpu_visibility_test.cpp counts their steps."""

import pytest
import torch

import attnkit
from attnkit import masks
from checking import ExpectedForward, check_attention
from targets import Target, on

NARROW = [Target("cpu", "fp32", 8)]
KEYS = 20_000


def far_apart(kind, q_len):
    """A mask whose visible keys lie thousands apart, and its definition."""
    if kind == "window and first keys":
        mask = masks.window(100) | masks.row_ends(torch.full((q_len,), 4))
        return mask, lambda g: ((g.j <= g.p) & (g.j >= g.p - 100)) | (g.j < 4)
    if kind == "ranges":
        start = torch.randint(KEYS, (q_len // 30 + 1,)).repeat_interleave(30)[:q_len]
        return masks.ranges(
            start, start + 90
        ), lambda g: (start[g.i] <= g.j) & (g.j < start[g.i] + 90)
    if kind == "scattered documents":
        ids = torch.arange(KEYS) // 50 % 150
        return masks.documents(ids), lambda g: ids[g.p] == ids[g.j]
    visible = torch.rand(1, 2, -(-q_len // 40), KEYS // 40) < 0.004
    visible[..., 411] = True
    return masks.blocks(visible, 40), lambda g: g.read(visible, 40)


KINDS = ["window and first keys", "ranges", "scattered documents", "blocks"]


@on(NARROW)
@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("q_len", [70, 2], ids=["tiles", "decode"])
def test_no_visible_key_is_skipped(target, kind, q_len):
    mask, sees = far_apart(kind, q_len)
    check_attention(*target.qkv(q_len, KEYS, batch=1, kv_heads=1), mask=mask, sees=sees)


@on(NARROW)
def test_a_selection_among_very_many_keys(target):
    """A bit for each query and key would take a terabyte."""
    q_len, k_len = 2**15, 2**28
    q, k, v = target.qkv(q_len, 1, batch=1, kv_heads=1)
    k, v = (x.expand(1, k_len, 1, -1) for x in (k, v))
    indices = target.randint(0, k_len // 8, 1, 1, q_len, 1) + torch.arange(3) * (k_len // 4)
    _, lse = attnkit.attention(
        q, k, v, mask=masks.selected(indices) | masks.window(1), scale=0.0, return_lse=True
    )
    torch.testing.assert_close(lse.exp(), torch.full_like(lse, 5))


@on(NARROW)
def test_only_the_pages_that_a_query_sees_must_exist(target):
    q, k, v = target.qkv(3, KEYS, batch=1)
    mask, sees = far_apart("window and first keys", 3)
    pages = [x.view(-1, 10, 2, 8) for x in (k, v)]
    table = torch.arange(KEYS // 10, dtype=torch.int32)[None]
    table[:, 1:-11] = -1

    def attend():
        lengths = target.indices([KEYS])
        return attnkit.attention_with_cache(
            q, *pages, lengths, block_table=table, mask=mask, causal=True
        )

    ExpectedForward(q, k, v, sees=sees).check({"out": attend()})
    table[:, -11] = -1
    with pytest.raises(ValueError, match="at index 1989"):
        attend()
