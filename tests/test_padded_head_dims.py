"""Head dims that differ between K and V, or that are narrower than the kernel that takes them."""

import pytest
import torch

import attnkit
from attnkit import masks
from cache_cases import check_cache
from checking import check_attention
from targets import Target, on

TARGETS = [Target("cpu", "fp32", 0), Target("cuda", "bf16", 0), Target("cuda", "fp16", 0)]
# Latent attention expands to the first pair.
DIMS = [
    (192, 128),
    (32, 32),
    (8, 40),
    (72, 72),
    (80, 80),
    (96, 96),
    (160, 160),
    (136, 56),
    (24, 200),
]
each_pair = pytest.mark.parametrize(("dim", "v_dim"), DIMS)
some_pairs = pytest.mark.parametrize(("dim", "v_dim"), [(192, 128), (24, 24), (72, 72), (160, 160)])


def qkv(target, dim, v_dim, q_len, k_len, batch=2):
    """Each row has NaN beside it."""

    def array(length, heads, width):
        wide = target.randn(batch, length, heads, width + 64)
        wide[..., width:] = torch.nan
        return wide[..., :width]

    return array(q_len, 4, dim), array(k_len, 2, dim), array(k_len, 2, v_dim)


@on(TARGETS)
@each_pair
@pytest.mark.parametrize(
    ("q_len", "k_len", "causal"), [(1, 300, False), (130, 77, True), (333, 515, False)]
)
def test_any_lengths(target, dim, v_dim, q_len, k_len, causal):
    q, k, v = qkv(target, dim, v_dim, q_len, k_len)
    assert attnkit.explain(q, k, v).startswith(target.family)
    check_attention(q, k, v, causal=causal)


@on(TARGETS)
@some_pairs
def test_planned_mask(target, dim, v_dim):
    q, k, v = qkv(target, dim, v_dim, 200, 300)
    ends = target.randint(0, 300, 200)
    visible = torch.arange(300, device=target.device) < ends[:, None]
    check_attention(q, k, v, mask=masks.row_ends(ends), sees=lambda _: visible)


@on(TARGETS)
@some_pairs
def test_packed_sequences(target, dim, v_dim):
    q, k, v = (array[0] for array in qkv(target, dim, v_dim, 400, 400, batch=1))
    check_attention(q, k, v, causal=True, cu_seqlens_q=target.offsets([150, 0, 3, 247]))


@on(TARGETS)
@some_pairs
def test_score_modifiers(target, dim, v_dim):
    q, k, v = qkv(target, dim, v_dim, 140, 260)
    check_attention(q, k, v, causal=True, softcap=20.0, bias=target.randn(140, 260))


@on(TARGETS[1:2])
@pytest.mark.sanitizer
@pytest.mark.parametrize(
    ("dim", "v_dim", "fp8"), [(72, 8, False), (144, 160, False), (192, 128, False), (80, 48, True)]
)
def test_nothing_past_a_row_is_touched(target, dim, v_dim, fp8):
    target = Target(target.backend, target.dtype_name, dim)
    check_cache(target, [0, 70, 2_500], 2, append=2, v_dim=v_dim, fp8=fp8)
    q, k, _ = target.qkv(70, 130, batch=1)
    check_attention(q, k, target.randn(1, 130, 2, v_dim))


@pytest.mark.hopper
@on(TARGETS[1:2])
def test_explain_counts_the_passes_of_the_backward(target):
    assert "in one pass" in attnkit.explain(*qkv(target, 128, 128, 100, 100))
    assert "in two passes" in attnkit.explain(*qkv(target, 192, 128, 100, 100))
    assert "in two passes" in attnkit.explain(*qkv(target, 256, 256, 100, 100), softcap=5.0)


@pytest.mark.hopper
@on(TARGETS[1:2])
def test_explain_tells_of_the_padding(target):
    assert "padded to 96 and 96" in attnkit.explain(*qkv(target, 80, 80, 100, 100))
    assert "padded to 192 and 192" in attnkit.explain(*qkv(target, 160, 160, 100, 100))
    assert "padded" not in attnkit.explain(*qkv(target, 32, 32, 100, 100))
    assert "padded" not in attnkit.explain(*qkv(target, 192, 128, 100, 100))
