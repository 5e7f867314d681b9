"""Selections, and values within the keys, from NumPy, JAX and PyTorch's compiler."""

import pytest
import torch

import attnkit
from attnkit import masks
from compiling import compiled, fresh_compiler  # noqa: F401
from head_shapes import SeenKeysCase, on_heads
from jax_bridge import jax, through_jax, to_jax, to_torch
from mask_cases import selected, window
from mla_cases import ExpectedMla, draw, leaves_of, random_d_out, small_groups  # noqa: F401
from selected_cases import LATENTS, ONE_CPU, Selecting, either_way, random_indices
from targets import EACH_DEVICE, on

CPU = ONE_CPU.but(values="view", v_dim=16)
VALUES = ["own", "keys", "first_columns"]


def attend(q, k, v, indices, *, heads, values):
    """Builds the mask inside, as a model does."""
    mask = masks.selected(indices, heads.block_size) | masks.window(3)
    if values == "first_columns":
        return attnkit.attention(q, k, None, v_dim=heads.v_dim, mask=mask)
    return attnkit.attention(q, k, k if values == "keys" else v, mask=mask)


def check_through(wrap, heads, values, spread=64, lengths=(9,)):
    if values != "first_columns":
        v_dim = None if values == "keys" else heads.v_dim
        heads = heads.but(values=values, v_dim=v_dim)
    function = wrap(lambda *arrays: attend(*arrays, heads=heads, values=values))
    for q_len in lengths:
        call = Selecting(heads, spread, q_len, keys=30 + q_len)
        indices, options = call.indices(), {"v_dim": heads.v_dim} if values == VALUES[2] else {}
        case = SeenKeysCase(*call.qkv(), call.case(indices) | window(3), **options)
        q, k, v = (x.clone().requires_grad_() for x in (case.q, case.k, case.v))
        out = function(q, k, v, indices)
        out.backward(case.d_out)
        d_v = {"d_v": v.grad} if values == "own" else {}
        case.check({"out": out.detach(), "d_q": q.grad, "d_k": k.grad} | d_v)


@on_heads([CPU, LATENTS])
@pytest.mark.parametrize("values", VALUES)
def test_compiled_for_any_sizes(target, heads, values):
    check_through(lambda function: compiled(function, dynamic=True), heads, values, lengths=(9, 20))


@on_heads([CPU])
@pytest.mark.parametrize("values", VALUES)
def test_exported(target, heads, values, tmp_path):
    def saved_and_loaded(function):
        class Layer(torch.nn.Module):
            def forward(self, *arrays):
                return function(*arrays)

        def call(*arrays):
            torch.export.save(torch.export.export(Layer(), arrays), tmp_path / "layer.pt2")
            return torch.export.load(tmp_path / "layer.pt2").module()(*arrays)

        return call

    check_through(saved_and_loaded, heads, values)


@on_heads([CPU, LATENTS])
@either_way
@pytest.mark.parametrize("values", VALUES)
def test_jax_jit_and_grad(target, heads, values, spread):
    check_through(through_jax, heads, values, spread)


@on_heads([CPU, LATENTS])
def test_jax_vmap(target, heads):
    def by_sequence(function):
        mapped = jax.vmap(lambda *arrays: function(*(x[None] for x in arrays))[0])
        return through_jax(mapped)

    check_through(by_sequence, heads, "first_columns")


@on_heads([CPU])
def test_a_selection_is_a_pytree(target, heads):
    call = Selecting(heads)
    indices = call.indices()
    case = SeenKeysCase(*call.qkv(), call.case(indices))
    mask = masks.selected(to_jax(indices), heads.block_size)
    function = jax.jit(lambda q, k, v, mask: attnkit.attention(q, k, v, mask=mask))
    case.check({"out": to_torch(function(*to_jax((case.q, case.k, case.v)), mask))})


@on_heads([CPU])
@either_way
@pytest.mark.parametrize("form", [torch.Tensor.numpy, torch.Tensor.tolist])
def test_numpy(target, heads, spread, form):
    call = Selecting(heads, spread)
    indices = call.indices()
    case = SeenKeysCase(*call.qkv(), call.case(indices), v_dim=heads.v_dim)
    q, k, d_out = (x.numpy() for x in (case.q, case.k, case.d_out))
    options = {"mask": masks.selected(form(indices), heads.block_size), "v_dim": heads.v_dim}
    out, lse = attnkit.attention(q, k, None, return_lse=True, **options)
    d_q, d_k, _ = attnkit.attention_backward(d_out, q, k, None, out, lse, **options)
    results = {"out": out, "lse": lse, "d_q": d_q, "d_k": d_k}
    case.check({name: torch.from_numpy(x) for name, x in results.items()})


@on(EACH_DEVICE)
@pytest.mark.usefixtures("small_groups")
@pytest.mark.parametrize("wrap", [compiled, through_jax], ids=["compiled", "jax"])
@pytest.mark.parametrize("lists", [1, 4])
def test_mla_attention(target, wrap, lists):
    def function(arrays, indices):
        return attnkit.mla_attention(**arrays, mask=masks.selected(indices))

    arrays = draw(target, 37, 700, heads=4, rope_dim=8)
    indices, d_out = random_indices(target, 700, 2, lists, 37, 9), random_d_out(arrays)
    leaves = leaves_of(arrays)
    out = wrap(function)(leaves, indices)
    out.backward(d_out)
    results = {"out": out.detach()} | {f"d_{name}": x.grad for name, x in leaves.items()}
    ExpectedMla(arrays, d_out, sees=selected(indices).sees).check(results)


@on(EACH_DEVICE[:1])
@pytest.mark.usefixtures("small_groups")
def test_packed_mla_attention_on_numpy(target, monkeypatch):
    monkeypatch.setenv("ATTNKIT_MLA_FORM", "absorbed")
    tensors = draw(target, 37, 700, batch=None, heads=4, rank=200, dim=8, rope_dim=8)
    indices, d_out = random_indices(target, 300, 1, 37, 9), random_d_out(tensors)
    offsets = {"cu_seqlens_q": [0, 20, 37], "cu_seqlens_k": [0, 400, 700]}
    arrays = {name: x.numpy() for name, x in tensors.items()}
    arrays |= offsets | {"mask": masks.selected(indices.numpy())}
    assert "strips" in attnkit.explain_mla(**arrays)
    out, lse = attnkit.mla_attention(**arrays, return_lse=True)
    gradients = attnkit.mla_attention_backward(d_out.numpy(), **arrays, out=out, lse=lse)
    results = zip(["out", *(f"d_{name}" for name in tensors)], [out, *gradients], strict=True)
    expected = ExpectedMla(tensors, d_out, sees=selected(indices).sees, **offsets)
    expected.check({name: torch.from_numpy(x) for name, x in results})
