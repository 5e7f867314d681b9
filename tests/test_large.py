"""Sizes at which the whole score matrix would not fit, checked in parts."""

import torch

import attnkit
from checking import Expected, random_d_out
from targets import GPU, ONE_GPU, SM80, on


def forward_and_backward(q, k, v, d_out, **options):
    out, lse = attnkit.attention(q, k, v, return_lse=True, **options)
    d_q, d_k, d_v = attnkit.attention_backward(d_out, q, k, v, out, lse, **options)
    return {"out": out, "lse": lse, "d_q": d_q, "d_k": d_k, "d_v": d_v}


@on(GPU + SM80[:1])
def test_128k_tokens_in_linear_memory(target):
    length = 128 * 1024
    q, k, v = target.qkv(length, batch=1, heads=1)
    d_out = random_d_out(q, v)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    results = forward_and_backward(q, k, v, d_out, causal=True)
    # Four results, and room for fp32 sums of the three gradients.
    assert torch.cuda.max_memory_allocated() - before < 12 * q.nbytes

    for end in (128, 70_001, length):
        rows = slice(end - 128, end)
        expected = Expected(q[:, rows], k[:, :end], v[:, :end], d_out[:, rows], causal=True)
        expected.check({name: results[name][:, rows] for name in ("out", "lse", "d_q")})

    # Only the last rows see the last keys, so those rows give their whole gradient.
    for name in ("d_k", "d_v"):
        exact = expected.exact[name][:, rows]
        error = results[name][:, rows] - exact
        # In fp16 these gradients are subnormal.
        assert error.norm() < 0.02 * exact.norm(), name

    # Each row's weights sum to 1, so d_v sums to what d_out does if no tile is lost or repeated.
    total = d_out.double().sum(1)
    assert (results["d_v"].double().sum(1) - total).norm() < 0.02 * total.norm()


@on(ONE_GPU)
def test_arrays_and_scratch_above_2_to_the_31_elements(target):
    q, k, v = target.qkv(4200, 64, batch=65, heads=64, kv_heads=32)
    assert q[:-1].numel() > 2**31
    d_out = random_d_out(q, v)
    results = forward_and_backward(q, k, v, d_out)
    for entry in (slice(0, 1), slice(64, 65)):
        of_q, of_kv = (entry, slice(None), slice(62, 64)), (entry, slice(None), slice(31, 32))
        Expected(q[of_q], k[of_kv], v[of_kv], d_out[of_q]).check(
            {name: x[of_kv if name in ("d_k", "d_v") else of_q] for name, x in results.items()}
        )
