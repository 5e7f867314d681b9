"""What `attention_with_cache` refuses, and NumPy caches."""

import re

import ml_dtypes
import numpy as np
import pytest
import torch

import attnkit
from attnkit import masks
from cache_cases import FP8, CacheCase, bits
from targets import Target


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape, dtype=dtype)


def booleans(*shape):
    return torch.ones(shape, dtype=torch.bool)


def caches(*shape, **dtype):
    return {"k_cache": zeros(*shape, **dtype), "v_cache": zeros(*shape, **dtype)}


def sound_arguments():
    tokens = {"q": zeros(2, 3, 4, 8), "k": zeros(2, 3, 2, 8), "v": zeros(2, 3, 2, 8)}
    return tokens | caches(5, 4, 2, 8) | {"cache_lens": [1, 2], "block_table": [[0, 1], [2, 3]]}


IN_FP8 = caches(5, 4, 2, 8, dtype=FP8)
PACKED = {"q": zeros(6, 4, 8), "k": zeros(6, 2, 8), "v": zeros(6, 2, 8), "cu_seqlens_q": [0, 3, 6]}

BAD_VALUES = [
    ({"q": zeros(6, 4, 8)}, "q: expected 4 axes [batch, seq, heads, dim], got shape [6, 4, 8]"),
    ({"q": zeros(2, 3, 3, 8)}, "q: expected a multiple of the 2 heads of k_cache, got 3"),
    ({"k_cache": zeros(20, 2, 8)}, "k_cache: expected 4 axes [pages, page_size, kv_heads, dim]"),
    ({"k_cache": zeros(5, 4, 2, 7)}, "k_cache: expected head dimension 8 like q, got 7"),
    ({"v_cache": zeros(6, 4, 2, 8)}, "v_cache: expected page count 5 like k_cache, got 6"),
    ({"v_cache": zeros(5, 3, 2, 8)}, "v_cache: expected page size 4 like k_cache, got 3"),
    ({"v_cache": zeros(5, 4, 1, 8)}, "v_cache: expected head count 2 like k_cache, got 1"),
    (caches(5, 0, 2, 8), "k_cache: expected a page size of at least 1"),
    ({"v_cache": zeros(4, 2, 8).expand(5, 4, 2, 8)}, "v_cache: expected an output that does not"),
    ({"k_cache": torch._neg_view(zeros(5, 4, 2, 8))}, "k_cache: expected a tensor that can be"),
    (
        {"block_table": None},
        "k_cache: expected batch size 2, the number of sequences in q (a paged",
    ),
    ({"block_table": [0, 1]}, "block_table: expected 2 axes [batch, max_pages], got shape [2]"),
    ({"block_table": [[0, 1]]}, "block_table: expected batch size 2"),
    ({"block_table": [[0, 1], [2]]}, "block_table: expected rows of one length"),
    ({"block_table": torch.tensor(0).expand(2, 2**28)}, "block_table: expected at most 536870912"),
    ({"cache_lens": [1]}, "cache_lens: expected shape [batch] = [2], got shape [1]"),
    ({"cache_lens": [[1], [2]]}, "cache_lens: expected shape [batch] = [2], got shape [2, 1]"),
    ({"v": None}, "v: expected new tokens to go with k, got none"),
    ({"k": None}, "k: expected new tokens to go with v, got none"),
    ({"k": zeros(1, 3, 2, 8)}, "k: expected batch size 2 like q, got 1"),
    ({"k": zeros(2, 3, 4, 8)}, "k: expected head count 2 like k_cache, got 4"),
    ({"v": zeros(2, 3, 2, 9)}, "v: expected head dimension 8 like v_cache, got 9"),
    ({"v": zeros(2, 2, 2, 8)}, "v: expected length 3 like k, got 2"),
    (PACKED | {"k": zeros(5, 2, 8)}, "k: expected token count 6 like q, got 5"),
    (PACKED | {"cu_seqlens_q": [0, 6]}, "block_table: expected batch size 1"),
    (PACKED | {"cu_seqlens_q": [0, 4, 3]}, "cu_seqlens_q: expected offsets that never decrease"),
    ({"k_scale": 0.5}, "k_scale: expected no scale for a cache of dtype bfloat16"),
    ({"v_scale": [1.0, 1.0]}, "v_scale: expected no scale for a cache of dtype bfloat16"),
    *[
        (IN_FP8 | {"v_scale": scale}, "v_scale: expected a positive number that is finite")
        for scale in (0, -1.0, 1e-60, float("inf"), float("nan"))
    ],
    (IN_FP8 | {"k_scale": [1.0] * 4}, "k_scale: expected a shape that broadcasts to [kv_heads]"),
    ({"softcap": -1.0}, "softcap: expected a positive, finite number"),
    ({"sinks": zeros(2)}, "sinks: expected shape [heads] = [4]"),
    ({"mask": booleans(2, 8)}, "mask: expected a shape that broadcasts to [batch, heads, queries"),
    ({"mask": masks.tree(booleans(2, 2))}, "mask tree: expected a row and a column for each of"),
    ({"mask": masks.tree(booleans(3, 8))}, "mask tree: expected a shape that broadcasts to"),
    (
        {"mask": masks.documents([0] * 5)},
        "mask ids: expected one value for each slot, in shape [8]",
    ),
    (
        PACKED | {"mask": masks.documents([0] * 8)},
        "mask ids: expected no documents mask on a cache",
    ),
]

BAD_TYPES = [
    (caches(5, 4, 2, 8, dtype=torch.half), "k_cache: expected dtype bfloat16 like q, got float16"),
    ({"k_cache": IN_FP8["k_cache"]}, "v_cache: expected dtype float8_e4m3fn like k_cache"),
    (
        IN_FP8 | {"q": zeros(2, 3, 4, 8).float()},
        "k_cache: expected dtype float32 like q (fp8 needs",
    ),
    (caches(5, 4, 2, 8, dtype=torch.float8_e5m2), "for a KV cache, got another 8-bit float"),
    (IN_FP8 | {"q": zeros(2, 3, 4, 8, dtype=FP8)}, "q: expected dtype float16, bfloat16, float32"),
    (IN_FP8 | {"k": zeros(2, 3, 2, 8, dtype=FP8)}, "k: expected dtype bfloat16 like q, got float8"),
    (IN_FP8 | {"k_scale": zeros(2, dtype=FP8)}, "k_scale: expected dtype float16, bfloat16"),
    (IN_FP8 | {"k_scale": "1"}, "k_scale: expected a list or an array like q, got str"),
    ({"k_cache": np.zeros((5, 4, 2, 8))}, "k_cache: expected a PyTorch tensor like the others"),
    ({"v_cache": None}, "v_cache: expected a PyTorch tensor like the others, got NoneType"),
    ({"cache_lens": None}, "cache_lens: expected a list or an array like q, got NoneType"),
    ({"cache_lens": [1.0, 2.0]}, "cache_lens: expected dtype int32 or int64, got float64"),
    ({"block_table": zeros(2, 2)}, "block_table: expected dtype int32 or int64, got bfloat16"),
    ({"mask": masks.tree(zeros(3, 3))}, "mask tree: expected dtype bool, got bfloat16"),
]


@pytest.mark.parametrize(
    ("error", "changes", "message"),
    [(ValueError, *bad) for bad in BAD_VALUES] + [(TypeError, *bad) for bad in BAD_TYPES],
    ids=lambda value: value.split(":")[0] if isinstance(value, str) else "",
)
def test_bad_arguments_are_refused_by_name(error, changes, message):
    for function in (attnkit.attention_with_cache, attnkit.explain_with_cache):
        with pytest.raises(error, match=re.escape(message)):
            function(**sound_arguments() | changes)


@pytest.mark.parametrize("name", ["q", "k", "v", "bias", "sinks", "alibi_slopes", "mask"])
def test_plain_attention_takes_no_fp8(name):
    arguments = {array: zeros(1, 1, 1, 8) for array in "qkv"}
    arguments[name] = arguments.get(name, zeros(1)).to(FP8)
    with pytest.raises(TypeError, match=f"{name}: expected dtype .* got float8_e4m3fn"):
        attnkit.attention(**arguments)


def test_merge_takes_no_fp8():
    with pytest.raises(TypeError, match=r"expected dtype .* got float8_e4m3fn"):
        attnkit.merge([zeros(2, 8, dtype=FP8)], [torch.zeros(2)])


@pytest.mark.parametrize("name", ["q", "k", "v", "k_cache", "v_cache", "sinks", "alibi_slopes"])
def test_inputs_that_require_a_gradient(name):
    arguments = sound_arguments() | {"sinks": zeros(4), "alibi_slopes": zeros(4), "k_scale": 1.0}
    arguments[name].requires_grad_()
    with pytest.raises(NotImplementedError, match=f"^{name}: requires a gradient"):
        attnkit.attention_with_cache(**arguments)
    with torch.no_grad():
        assert not attnkit.attention_with_cache(**arguments).any()


def test_a_cache_that_is_only_read_may_overlap_itself():
    cache = torch.ones(1, 4, 2, 8).expand(2, 4, 2, 8)
    out = attnkit.attention_with_cache(torch.zeros(2, 1, 2, 8), cache, cache, [1, 4])
    assert (out == 1).all()


NUMPY_DTYPES = {
    torch.bfloat16: ml_dtypes.bfloat16,
    FP8: ml_dtypes.float8_e4m3fn,
    torch.float32: np.float32,
}


def as_numpy(arguments):
    """The arrays share their memory with the tensors."""

    def convert(value):
        if not isinstance(value, torch.Tensor):
            return value
        return bits(value).numpy().view(NUMPY_DTYPES.get(value.dtype, np.int32))

    return {name: convert(value) for name, value in arguments.items()}


@pytest.mark.parametrize(
    ("dtype", "settings"),
    [
        ("fp32", {"layout": "heads_first"}),
        ("bf16", {"page_size": None}),
        ("bf16", {"fp8": True, "k_scale": np.float32(0.1), "v_scale": [0.1, 0.2]}),
    ],
)
def test_numpy_caches_are_appended_to_in_place(dtype, settings):
    case = CacheCase(Target("cpu", dtype, 24), [0, 70], 2, append=2, **settings)
    out, lse = attnkit.attention_with_cache(**as_numpy(case.arguments), return_lse=True)
    assert out.dtype == NUMPY_DTYPES[case.target.dtype]
    out = torch.from_numpy(out.astype(np.float32)).to(case.target.dtype)
    case.check({"out": out, "lse": torch.from_numpy(lse)})


def read_only(array):
    array.flags.writeable = False
    return array


def unaligned(array):
    moved = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    moved[...] = array
    return moved


@pytest.mark.parametrize("spoil", [read_only, unaligned, lambda array: array.astype(">f4")])
def test_numpy_caches_that_cannot_be_written_can_still_be_read(spoil):
    q, k_cache = np.zeros((1, 1, 1, 8), np.float32), np.zeros((1, 4, 1, 8), np.float32)
    v_cache = spoil(np.ones((1, 4, 1, 8), np.float32))
    assert (attnkit.attention_with_cache(q, k_cache, v_cache, [2]) == 1).all()
    with pytest.raises(ValueError, match=r"v_cache: expected .*writ"):
        attnkit.attention_with_cache(q, k_cache, v_cache, [2], k=q, v=q)
