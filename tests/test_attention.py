"""Dense and causal attention against the reference, over shapes."""

import dataclasses

import pytest
import torch

import attnkit
from checking import Expected, check_attention, random_d_out, run_attention
from targets import CPU, EACH_DEVICE, EVERY, EVERY_GPU, GENERAL, SM80, USUAL, on

either_mask = pytest.mark.parametrize("causal", [False, True], ids=["full", "causal"])


@on(EVERY)
@either_mask
def test_every_kernel(target, causal):
    check_attention(*target.qkv(333, 401, heads=4, kv_heads=2), causal=causal)


@on(USUAL)
@either_mask
@pytest.mark.parametrize("length", [1, 63, 64, 65, 80, 127, 128, 129, 191, 193, 257])
def test_lengths_around_tile_edges(target, causal, length):
    check_attention(*target.qkv(length), causal=causal)


@on(USUAL)
@pytest.mark.parametrize(("length", "causal"), [(777, False), (777, True), (2003, True)])
def test_long_sequences(target, length, causal):
    check_attention(*target.qkv(length, batch=1, heads=3 if target.on_gpu else 1), causal=causal)


@on(USUAL)
@either_mask
@pytest.mark.parametrize(
    ("q_len", "k_len"),
    [(1, 777), (7, 2003), (65, 193), (129, 530), (193, 65), (777, 1), (530, 129)],
)
def test_unequal_lengths(target, causal, q_len, k_len):
    check_attention(*target.qkv(q_len, k_len), causal=causal)


@on(USUAL)
@pytest.mark.parametrize(("heads", "kv_heads"), [(7, 1), (6, 2), (21, 7)])
@pytest.mark.parametrize(("q_len", "causal"), [(3, False), (140, True)])
def test_grouped_queries(target, heads, kv_heads, q_len, causal):
    check_attention(*target.qkv(q_len, 150, batch=1, heads=heads, kv_heads=kv_heads), causal=causal)


@on([dataclasses.replace(target, dim=120) for target in EACH_DEVICE])
def test_21_heads_on_7_at_an_odd_dimension(target):
    check_attention(*target.qkv(70, 150, batch=1, heads=21, kv_heads=7), causal=True)


@on(EVERY_GPU)
@either_mask
def test_many_more_tiles_than_multiprocessors(target, causal):
    check_attention(*target.qkv(600, 700, batch=5, heads=24, kv_heads=12), causal=causal)


@on(USUAL)
def test_tiles_with_and_without_keys_follow_one_another(target):
    batch = 40 if target.on_gpu else 2
    check_attention(*target.qkv(600, 90, batch=batch, heads=4), causal=True)


@on(CPU + GENERAL + SM80[-1:])
@pytest.mark.parametrize(
    ("dim", "v_dim"),
    [(1, 1), (3, 5), (15, 33), (8, 136), (120, 120), (192, 128), (1, 576), (575, 2), (576, 512)],
)
def test_any_head_dimension(target, dim, v_dim):
    q, k = target.randn(1, 70, 6, dim), target.randn(1, 90, 2, dim)
    check_attention(q, k, target.randn(1, 90, 2, v_dim), causal=True)


@on(USUAL)
@either_mask
@pytest.mark.parametrize("scale", [0.0, -1.0, 0.02, 1.0])
def test_scale(target, causal, scale):
    check_attention(*target.qkv(150, 210), causal=causal, scale=scale)


@on(USUAL)
@pytest.mark.parametrize("direction", [1, -1], ids=["rising", "falling"])
def test_maximum_that_moves_from_tile_to_tile(target, direction):
    q, k, v = target.qkv(130, 900, batch=1)
    q[..., 0] = direction * target.dim**0.5
    k[..., 0] = torch.linspace(-40, 40, 900, device=target.device)[:, None]
    check_attention(q, k, v)


@on(USUAL)
def test_inference_gives_the_output_that_training_does(target):
    q, k, v = target.qkv(200)
    trained = check_attention(q, k, v, causal=True)["out"]
    with torch.inference_mode():
        assert torch.equal(attnkit.attention(q, k, v, causal=True), trained)


@on(EACH_DEVICE)
def test_inputs_are_left_alone(target):
    q, k, v = target.qkv(130)
    arrays = [q, k, v, random_d_out(q, v)]
    before = [array.clone() for array in arrays]
    run_attention(*arrays, causal=True)
    assert all(map(torch.equal, arrays, before))


@on(CPU)
@pytest.mark.parametrize("name", ["out", "lse", "d_q", "d_k", "d_v"])
def test_the_tolerances_notice_one_missing_key(target, name):
    q, k, v = target.qkv(257)
    d_out = random_d_out(q, v)
    wrong = Expected(q, k, v, d_out, sees=lambda at: at.j != 128).exact[name]
    with pytest.raises(AssertionError, match=name):
        Expected(q, k, v, d_out).check({name: wrong.to(target.lse_dtype)})
