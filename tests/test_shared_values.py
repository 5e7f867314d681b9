"""Values that are the keys, or their first columns, get one gradient with them."""

import pytest
import torch

import attnkit
from checking import Expected, random_d_out
from head_shapes import Heads, SeenKeysCase, add_dv_to_dk, check_seen, on_heads
from mask_cases import window
from selected_cases import CPU_LATENTS, LATENTS, Selecting, either_way
from targets import EACH_DEVICE, EVERY, ONE_CPU, USUAL, Target, on

WITH_ROPE = [
    CPU_LATENTS,
    CPU_LATENTS.but(target=Target("cpu", "fp32", 40), v_dim=19),
    LATENTS,
    LATENTS.but(target=Target("cuda", "fp16", 576), count=16),
    LATENTS.but(target=Target("cuda", "bf16", 192), count=4, kv_heads=2, v_dim=128),
    LATENTS.but(target=Target("cuda", "fp32", 37), count=4, v_dim=19),
    LATENTS.but(target=Target("sm80", "bf16", 128), count=4, v_dim=64),
]


@on(EVERY)
@pytest.mark.parametrize("deterministic", [False, True])
def test_keys_that_are_the_values(target, deterministic):
    arrays = Heads(target, 4, 2, values="keys").qkv(150, 131)
    check_seen(*arrays, causal=True, deterministic=deterministic)


@on_heads(WITH_ROPE)
@pytest.mark.parametrize("deterministic", [False, True])
def test_the_first_columns(target, heads, deterministic):
    options = {"v_dim": heads.v_dim, "deterministic": deterministic, "with_d_lse": True}
    check_seen(*heads.qkv(70, 200), window(90), scale=-0.7 * target.dim**-0.5, **options)


@on_heads(WITH_ROPE)
@either_way
@pytest.mark.parametrize("with_window", [False, True])
@pytest.mark.parametrize("deterministic", [False, True])
def test_under_a_selection(target, heads, spread, with_window, deterministic):
    call = Selecting(heads, spread, batch=1)
    case = call.case() | window(9) if with_window else call.case()
    check_seen(*call.qkv(), case, v_dim=heads.v_dim, deterministic=deterministic)


@on_heads(WITH_ROPE)
def test_packed_with_modifiers(target, heads):
    options = {"softcap": 3.0, "cu_seqlens_q": target.offsets([70, 0, 9], 2), "v_dim": heads.v_dim}
    check_seen(*heads.qkv(83, 83, batch=None), **options)


@on_heads(WITH_ROPE[:2])
@pytest.mark.parametrize("q_len", [2, 70])
@pytest.mark.parametrize("selects", [False, True])
def test_on_many_threads(target, heads, threads, q_len, selects):
    threads(7)
    call = Selecting(heads, q_len=q_len, keys=200 if selects else 20, batch=1)
    check_seen(*call.qkv(), call.case() if selects else None, v_dim=heads.v_dim)


@on(USUAL)
@pytest.mark.parametrize("mixed", [False, True])
def test_the_fast_path(target, mixed):
    q, kv, _ = target.qkv(70)
    d_out = random_d_out(q, kv)
    expected = Expected(q, kv, kv, d_out, causal=True)
    add_dv_to_dk(expected)
    mixed &= q.itemsize == 2
    q, kv = ((x.float() if mixed else x).requires_grad_() for x in (q, kv))
    with torch.autocast(target.device, target.dtype if mixed else None, enabled=mixed):
        attnkit.attention(q, kv, kv, causal=True).backward(d_out)
    expected.check({"d_q": q.grad.to(target.dtype), "d_k": kv.grad.to(target.dtype)})


@on(EACH_DEVICE)
def test_the_explicit_backward_joins_them_only_with_v_dim(target):
    q, kv, _ = target.qkv(70)
    out, lse = attnkit.attention(q, kv, kv, return_lse=True)
    d_out = random_d_out(q, kv)
    expected = Expected(q, kv, kv, d_out)
    _, d_k, d_v = attnkit.attention_backward(d_out, q, kv, kv, out, lse)
    expected.check({"d_k": d_k, "d_v": d_v})
    _, d_k, d_v = attnkit.attention_backward(d_out, q, kv, None, out, lse, v_dim=target.dim)
    assert d_v is None
    add_dv_to_dk(expected)
    expected.check({"d_k": d_k})


@on(ONE_CPU)
def test_a_view_keeps_its_own_gradient(target):
    q, k, _ = (x.requires_grad_() for x in target.qkv(70))
    case = SeenKeysCase(q.detach(), k.detach(), k.detach()[..., :40])
    v = k[..., :40]
    (d_v,) = torch.autograd.grad(attnkit.attention(q, k, v), v, case.d_out)
    case.check({"d_v": d_v})


@on(ONE_CPU)
def test_bad_arguments(target):
    q, k, v = target.qkv(5)
    for error, message, values, v_dim in [
        (ValueError, "v: expected None with v_dim", v, 8),
        (ValueError, "v_dim: expected a number from 1 to 64", None, 65),
        (ValueError, "v_dim: expected a number from 1 to 64", None, 0),
        (ValueError, "v_dim: expected a number from 1 to 64", None, -1),
        (TypeError, "v_dim: expected an integer", None, 8.0),
        (TypeError, "v: expected", None, None),
    ]:
        for function in attnkit.attention, attnkit.explain:
            with pytest.raises(error, match=f"^{message}"):
                function(q, k, values, v_dim=v_dim)
