"""NumPy arrays of every dtype and memory layout."""

import ml_dtypes
import numpy as np
import pytest
import torch

import attnkit
from checking import Expected

TORCH_DTYPES = {
    ml_dtypes.bfloat16: torch.bfloat16,
    np.float16: torch.float16,
    np.float32: torch.float32,
    np.float64: torch.float64,
}


def random_arrays(dtype=np.float32):
    """q, k, v and d_out."""
    shapes = (2, 50, 4, 24), (2, 70, 2, 24), (2, 70, 2, 9), (2, 50, 4, 9)
    return [np.random.randn(*shape).astype(dtype) for shape in shapes]


def to_torch(array):
    return torch.from_numpy(array.astype(np.float64)).to(TORCH_DTYPES[array.dtype.type])


def run(q, k, v, d_out):
    out, lse = attnkit.attention(q, k, v, causal=True, return_lse=True)
    d_q, d_k, d_v = attnkit.attention_backward(d_out, q, k, v, out, lse, causal=True)
    return {"out": out, "lse": lse, "d_q": d_q, "d_k": d_k, "d_v": d_v}


@pytest.mark.parametrize("dtype", TORCH_DTYPES)
def test_results_and_gradients(dtype):
    arrays = random_arrays(dtype)
    results = run(*arrays)
    for name, result in results.items():
        assert type(result) is np.ndarray
        assert result.dtype == (np.float32 if name == "lse" and dtype != np.float64 else dtype)
    expected = Expected(*map(to_torch, arrays), causal=True)
    expected.check({name: to_torch(result) for name, result in results.items()})


def read_only(array):
    return np.broadcast_to(array, array.shape)


def reversed_in_memory(array):
    return np.flip(np.flip(array).copy())


def unaligned(array):
    return np.frombuffer(b"\0" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def byte_swapped(array):
    return array.astype(array.dtype.newbyteorder())


def field_of_records(array):
    records = np.zeros(array.shape, [("value", array.dtype), ("flag", np.uint8)])
    records["value"] = array
    return records["value"]


@pytest.mark.parametrize(
    "store",
    [read_only, reversed_in_memory, unaligned, byte_swapped, field_of_records, np.asfortranarray],
)
@pytest.mark.parametrize("dtype", [np.float16, np.float32])
def test_storage_does_not_change_the_results(store, dtype):
    arrays = random_arrays(dtype)
    results = run(*map(store, arrays))
    expected = Expected(*map(to_torch, arrays), causal=True)
    expected.check({name: to_torch(result) for name, result in results.items()})


@pytest.mark.parametrize("store", [read_only, reversed_in_memory, unaligned, np.asfortranarray])
def test_storage_of_bfloat16(store):
    arrays = random_arrays(ml_dtypes.bfloat16)
    np.testing.assert_array_equal(run(*map(store, arrays))["out"], run(*arrays)["out"])


@pytest.mark.parametrize(
    "dtype", [np.uint16, np.int32, np.complex64, np.longdouble, object, ml_dtypes.float8_e4m3fn]
)
def test_other_dtypes_are_refused(dtype):
    q = np.ones((1, 2, 1, 4), dtype)
    with pytest.raises(TypeError, match=r"q: expected .*dtype"):
        attnkit.attention(q, q, q)


def test_no_keys():
    q, k, v, d_out = random_arrays()
    results = run(q, k[:, :0], v[:, :0], d_out)
    assert not results["out"].any()
    assert not results["d_q"].any()
    assert results["d_k"].shape == (2, 0, 2, 24)
