"""attnkit.compat.fastdeploy."""

import numpy as np
import pytest
import torch

from attnkit.compat.fastdeploy import flash_attention_mask, flash_mask_attention
from checking import Expected
from compiling import compiled, fresh_compiler  # noqa: F401
from reference import reference_attention
from signatures import signature_text
from targets import EACH_DEVICE, ONE_CPU, ONE_GPU, Target, on


def check(out, q, k, v, **options):
    assert out.shape == (len(q), q[0].numel())
    Expected(q[None], k[None], v[None], q[None], **options).check({"out": out.view(1, *q.shape)})


@on([Target("cpu", "bf16", 128), *ONE_GPU])
def test_text_around_an_image_after_a_cached_prefix(target):
    q, k, v = (x / 2 for x in target.packed_qkv(1024, 2048, heads=8, kv_heads=1))
    ends = torch.arange(1025, 2049, dtype=torch.int32, device=target.device)
    ends[300:700] = 1024 + 700
    padded_v = torch.cat([v, torch.full_like(v[:128], torch.nan)])
    lengths = target.offsets([1024]), target.offsets([2048]), target.indices([1024])
    out = flash_attention_mask(q, k, padded_v, *lengths, ends, 8, 1, 128, 2048, 1024, 1024)
    some = slice(250, 750, 3)
    check(out[some], q[some], k, v, sees=lambda at: at.j < ends[some, None])


@on(EACH_DEVICE)
@pytest.mark.parametrize("with_mask", [False, True])
def test_only_the_real_queries_of_each_sequence_count(target, with_mask):
    q, k, v = target.packed_qkv(270, 400, heads=4, kv_heads=2)
    lengths = [0, 100, 120, 270], [0, 150, 200, 400], [[70], [0], [150]]
    ends = target.randint(1, 150, 270) if with_mask else None
    out = flash_attention_mask(q.flatten(1), k, v, *lengths, ends, 4, 2, target.dim, 400, 150, 50)
    assert not out[70:120].any()
    for rows, keys in [(slice(0, 70), slice(0, 150)), (slice(120, 270), slice(200, 400))]:
        sees = (lambda at, rows=rows: at.j < ends[rows, None]) if with_mask else None
        check(out[rows], q[rows], k[keys], v[keys], causal=not with_mask, sees=sees)


@on(ONE_CPU)
def test_numpy_arrays(target):
    q, k, v = target.packed_qkv(9, 12)
    arrays = (x.numpy() for x in (q, k, v))
    out = flash_attention_mask(*arrays, [0, 9], [0, 12], [9], None, 2, 2, target.dim, 12, 9, 3)
    expected, _ = reference_attention(q[None], k[None], v[None], causal=True)
    np.testing.assert_allclose(out, expected[0].flatten(1), atol=1e-5)


@on(ONE_CPU)
def test_wrong_arguments(target):
    def call(counts, heads):
        arrays = target.packed_qkv(9)
        flash_attention_mask(*arrays, [0, 4, 9], [0, 4, 9], counts, None, heads, 2, 64, 9, 5, 0)

    with pytest.raises(ValueError, match=r"q_input: expected shape \[tokens, 4, 64\]"):
        call([4, 5], 4)
    with pytest.raises(ValueError, match="seq_len_encoder: expected 2 counts, got 1"):
        call([4], 2)
    with pytest.raises(ValueError, match="seq_len_encoder"):
        call([5, 5], 2)


def test_the_signature_with_attn_out():
    assert signature_text(flash_mask_attention) == (
        "q, k, v, cu_seqlens_q, cu_seqlens_k, seq_lens_encoder, attn_out, attn_mask_offsets=None, "
        "num_heads=0, kv_num_heads=0, head_dim=128"
    )


@on(EACH_DEVICE)
@pytest.mark.parametrize("with_mask", [False, True])
@pytest.mark.parametrize("wrap", [lambda f: f, compiled], ids=["eager", "compiled"])
def test_attn_out_gets_the_real_queries_alone(target, with_mask, wrap):
    q, k, v = target.packed_qkv(280, 400, heads=4, kv_heads=2)
    lengths = map(target.indices, ([0, 100, 120, 270], [0, 150, 200, 400], [70, 0, 150]))
    starts, ends = target.randint(0, 80, 280), target.randint(60, 150, 280)
    bounds = torch.stack([starts, ends], 1).flatten() if with_mask else None
    out = torch.full_like(q, 7).flatten(1)
    assert wrap(flash_mask_attention)(q, k, v, *lengths, out, bounds, 4, 2, target.dim) is None
    assert (torch.cat([out[70:120], out[270:]]) == 7).all()
    for rows, keys in [(slice(0, 70), slice(0, 150)), (slice(120, 270), slice(200, 400))]:

        def sees(at, rows=rows):
            return (at.j >= starts[rows, None]) & (at.j < ends[rows, None])

        options = {"sees": sees} if with_mask else {"causal": True}
        check(out[rows], q[rows], k[keys], v[keys], **options)


@on(ONE_CPU)
def test_attn_out_of_numpy_with_another_dtype_and_strides(target):
    q, k, v = target.packed_qkv(9, 12)
    out = np.full((target.dim, 2, 9), 7, np.float16).T
    arrays = (x.numpy() for x in (q, k, v))
    flash_mask_attention(*arrays, [0, 9], [0, 12], [8], out, None, 2, 2, target.dim)
    expected, _ = reference_attention(q[None, :8], k[None], v[None], causal=True)
    np.testing.assert_allclose(out[:8], expected[0], atol=2e-3)
    assert (out[8] == 7).all()


@on(ONE_CPU)
def test_wrong_arguments_beside_attn_out(target):
    call = dict(zip("qkv", target.packed_qkv(9), strict=True))
    call |= {"cu_seqlens_q": [0, 9], "cu_seqlens_k": [0, 9], "seq_lens_encoder": [9]}
    call |= {"attn_out": torch.zeros(9, 128), "num_heads": 2, "kv_num_heads": 2, "head_dim": 64}
    for error, name, value in [
        (ValueError, "attn_out", torch.zeros(8, 128)),
        (ValueError, "attn_out", torch.zeros(9, 64)),
        (TypeError, "attn_out", torch.zeros(9, 128).int()),
        (ValueError, "attn_mask_offsets", torch.arange(9)),
        (ValueError, "seq_lens_encoder", [10]),
        (ValueError, "kv_num_heads", 0),
    ]:
        with pytest.raises(error, match=f"^{name}: "):
            flash_mask_attention(**call | {name: value})
    assert not call["attn_out"].any()
