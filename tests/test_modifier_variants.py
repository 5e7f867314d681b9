"""Each kernel that is compiled for one set of modifiers, and each way in which a bias is read."""

import pytest
import torch

import attnkit
from checking import Expected, check_attention, random_d_out, run_attention
from dropout_masks import kept_on_the_cpu
from mask_cases import Draw, dense
from memory import peak_bytes
from targets import ONE_CPU, Target, on

HOPPER = [Target("cuda", "bf16", dim) for dim in (32, 64, 128)]
HOPPER += [Target("cuda", "fp16", dim) for dim in (64, 96, 160, 256)]
PORTABLE = [Target("sm80", "bf16", 64), Target("sm80", "fp16", 88), Target("sm80", "bf16", 256)]
GENERAL = Target("cuda", "fp32", 64)
Q_LEN, K_LEN, HEADS = 330, 408, 4


def options_for(names, target, q, k):
    makers = {
        "softcap": lambda: {"softcap": 2.5},
        "alibi": lambda: {"alibi_slopes": [0.3, 0.1, 0.01, 0.0]},
        "dropout": lambda: {
            "dropout_p": 0.2,
            "seed": 9,
            "kept": kept_on_the_cpu(q, k, dropout_p=0.2, seed=9),
        },
        "keys": lambda: {"bias": target.randn(2, 1, 1, K_LEN)},
        "fp32_keys": lambda: {"bias": target.randn(HEADS, 1, K_LEN, dtype=torch.float32)},
        "tiles": lambda: {"bias": target.randn(2, HEADS, Q_LEN, K_LEN)},
        "copied": lambda: {"bias": target.randn(Q_LEN, K_LEN + 1)[:, 1:]},
        "mask": lambda: Draw(target, Q_LEN, K_LEN, heads=HEADS).tiled_ranges().options,
    }
    return {key: x for name in names.split() for key, x in makers[name]().items()}


@on([*ONE_CPU, *HOPPER, *PORTABLE])
@pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])
@pytest.mark.parametrize(
    "names",
    [
        *("softcap", "alibi", "dropout", "keys", "fp32_keys", "tiles", "copied"),
        *("dropout mask", "dropout keys", "dropout tiles", "softcap mask"),
        *("softcap keys", "alibi tiles mask"),
    ],
)
def test_results_and_gradients(target, names, causal):
    q, k, v = target.qkv(Q_LEN, K_LEN, heads=HEADS, kv_heads=2)
    check_attention(q, k, v, causal=causal, **options_for(names, target, q, k))


@on([*HOPPER[1:3], PORTABLE[1], GENERAL])
@pytest.mark.parametrize("shape", [(24, 600, 600), (6, 1, 600, 600), (6, 1, 1, 600)], ids=str)
def test_a_bias_over_many_works(target, shape):
    arrays = target.qkv(600, batch=6, heads=24, kv_heads=6)
    check_attention(*arrays, causal=True, bias=target.randn(*shape))


@on([*ONE_CPU, *HOPPER[1:3], PORTABLE[1], GENERAL])
@pytest.mark.parametrize("masked", [False, True], ids=["band", "planned"])
def test_a_packed_bias_may_hold_anything_past_its_sequence(target, masked):
    lengths = [131, 0, 296, 70]
    q, k, v = target.packed_qkv(sum(lengths))
    bias, d_out = target.randn(4, 2, 296, 296), random_d_out(q, v)
    options = {"cu_seqlens_q": target.offsets(lengths)}
    expected = Expected(q, k, v, d_out, bias=bias, **options)
    for own, length in zip(bias, lengths, strict=True):
        own[:, length:] = own[..., length:] = torch.nan
    if masked:
        options["mask"] = dense(target.booleans(2, 296, 296)).mask
    expected.check(run_attention(q, k, v, d_out, bias=bias, **options))


@on([HOPPER[1], PORTABLE[0], GENERAL])
@pytest.mark.parametrize("shape", [(4096,), (16, 1, 4096), (4096, 1), (4096, 4096)], ids=str)
def test_a_broadcast_gradient_repeats_without_memory_for_the_scores(target, shape):
    q, k, v = target.qkv(4096, batch=4, heads=16)
    bias, d_out = target.randn(*shape, dtype=torch.float32), random_d_out(q, v)
    out, lse = attnkit.attention(q, k, v, bias=bias, return_lse=True)
    found = []

    def backward():
        options = {"bias": bias, "deterministic": True, "return_modifier_grads": True}
        found.append(attnkit.attention_backward(d_out, q, k, v, out, lse, **options)[3])

    assert peak_bytes(backward) < 8 * q.nbytes + bias.nbytes
    backward()
    assert torch.equal(*found)


@on([*HOPPER[1:3], PORTABLE[1], GENERAL])
@pytest.mark.sanitizer
@pytest.mark.parametrize("names", ["keys", "tiles", "dropout tiles"])
def test_under_the_sanitizer(target, names):
    q, k, v = target.qkv(Q_LEN, K_LEN, heads=HEADS, kv_heads=2)
    check_attention(q, k, v, causal=True, **options_for(names, target, q, k))


@on([HOPPER[1], PORTABLE[0]])
def test_explain_tells_of_the_slower_ways(target):
    arrays = target.qkv(Q_LEN, K_LEN, heads=HEADS)

    def explain(bias, **options):
        return attnkit.explain(*arrays, bias=bias, **options)

    bias = target.randn(Q_LEN, K_LEN + 8)
    assert ("slower" not in explain(bias[:, 8:])) == target.on_hopper
    assert "slower variant" in explain(bias[:, 8:], softcap=5.0)
    assert "a copy of the bias" in explain(bias[:, 1:-7])
    assert "score by score" in explain(bias[:, 8:].float())
