"""The indexer's arguments, and its calls from compiled PyTorch, JAX and NumPy."""

import numpy as np
import pytest
import torch

import attnkit
import targets
from compiling import compiled, fresh_compiler  # noqa: F401
from targets import on
from top_keys_cases import check_top_keys, draw, draw_packed, judge

CPU = targets.ONE_CPU[0]
Q, K, WEIGHTS = draw(CPU, 5, 9)
PACKED = {"q": Q[0], "k": K[0], "weights": WEIGHTS[0]}


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"q": Q[0]}, ValueError, "q: expected 4 axes"),
        ({"q": Q[0, 0, 0]}, ValueError, "q: expected 4 axes"),
        ({"q": Q.int()}, TypeError, "q: expected dtype float16"),
        ({"k": K[:, :, None]}, ValueError, r"k: expected 3 axes \[batch, seq, dim\]"),
        ({"k": K[:1]}, ValueError, "k: expected batch size 2 like q"),
        ({"k": K[..., :8]}, ValueError, "k: expected head dimension 64 like q"),
        ({"k": K.half()}, TypeError, "k: expected dtype float32 like q"),
        ({"k": K.numpy()}, TypeError, "k: expected a PyTorch tensor"),
        ({"weights": WEIGHTS[..., :3]}, ValueError, r"weights: expected shape .* = \[2, 5, 4\]"),
        ({"weights": WEIGHTS.int()}, TypeError, "weights: expected dtype float16"),
        ({"count": -1}, ValueError, "count: expected 0 to"),
        ({"count": 2**40}, ValueError, "count: expected"),
        ({"count": 2.0}, TypeError, "count: expected an integer"),
        ({"count": None}, TypeError, "count: expected an integer"),
        ({"cu_seqlens_k": [0, 9]}, ValueError, "cu_seqlens_q: expected offsets to go with"),
        ({**PACKED, "cu_seqlens_q": [0, 6]}, ValueError, "cu_seqlens_q: expected offsets from 0"),
        ({**PACKED, "cu_seqlens_q": [0, 5], "cu_seqlens_k": [4, 3]}, ValueError, "never decrease"),
    ],
)
@pytest.mark.parametrize("function", [attnkit.top_keys, attnkit.explain_top_keys])
def test_bad_arguments(function, changed, error, message):
    with pytest.raises(error, match=message):
        function(**{"q": Q, "k": K, "weights": WEIGHTS, "count": 3} | changed)


@on(targets.EACH_DEVICE)
@pytest.mark.parametrize("wrap", [lambda x: x, compiled], ids=["eager", "compiled"])
def test_inputs_may_require_gradients(target, wrap):
    arrays = [x.requires_grad_() for x in draw(target, 20, 50)]
    found = wrap(attnkit.top_keys)(*arrays, 6)
    assert not found.requires_grad
    judge(found, *arrays)


@on(targets.EACH_DEVICE)
def test_one_compiled_graph_serves_any_lengths_and_count(target):
    @compiled(dynamic=True)
    def quarter(q, k, weights, offsets):
        return attnkit.top_keys(q, k, weights, k.shape[0] // 4, cu_seqlens_q=offsets)

    for stance, lengths in ("default", [20, 31]), ("fail_on_recompile", [50, 3, 40]):
        arrays, offsets = draw_packed(target, lengths, lengths)
        with torch.compiler.set_stance(stance):
            found = quarter(*arrays, offsets["cu_seqlens_q"])
        assert found.shape == (1, sum(lengths), sum(lengths) // 4)
        judge(found, *arrays, **offsets)


@on(targets.ONE_CPU)
def test_autocast_leaves_the_weights_alone(target):
    q, k, weights = draw(target, 20, 300)
    with torch.autocast("cpu", torch.bfloat16):
        found = attnkit.top_keys(q, k.bfloat16(), weights, 100)
    judge(found, q.bfloat16(), k.bfloat16(), weights)


def test_numpy_with_reversed_arrays():
    arrays = draw(CPU, 20, 50, whole=True)
    reversed_twice = [np.flip(np.flip(x.numpy()).copy()) for x in arrays]
    found = attnkit.top_keys(*reversed_twice, np.int64(6))
    assert found.dtype == np.int32
    judge(torch.from_numpy(found), *arrays, exact=True)


@on(targets.EACH_DEVICE)
def test_jax(target, monkeypatch):
    bridge = pytest.importorskip("jax_bridge")
    jax, top_keys = bridge.jax, attnkit.top_keys
    monkeypatch.setattr(attnkit, "top_keys", bridge.through_jax(top_keys))
    packed, offsets = draw_packed(target, [9, 30], [70, 30])
    check_top_keys(*packed, 6, **offsets)

    arrays = draw(target, 20, 50)
    q, k, weights = bridge.to_jax(arrays)
    mapped = jax.vmap(lambda q, weights: top_keys(q, k, weights, 6))(q[None], weights[None])
    judge(bridge.to_torch(mapped[0]), *arrays)

    def picked(k):
        return k[0, top_keys(q, k, weights, 6)[0, 0, -1]].sum()

    rows = bridge.to_torch(jax.grad(picked)(k))[0, :, 0].nonzero()[:, 0]
    assert rows.tolist() == mapped[0, 0, 0, -1].tolist()
