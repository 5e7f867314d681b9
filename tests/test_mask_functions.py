"""`masks.from_function`: the functions that it takes, what it stores and what it refuses."""

import os
import pickle
import re
import subprocess
import sys
import tracemalloc

import numpy as np
import pytest
import torch
from torch.nn.attention.flex_attention import and_masks, create_mask, noop_mask, or_masks

import attnkit
from attnkit import masks
from attnkit.masks import _sampling
from checking import Expected, check_attention
from compiling import compiled, fresh_compiler  # noqa: F401
from mask_cases import Draw, window
from targets import EACH_DEVICE, ONE_CPU, on

Q_LEN, K_LEN = 50, 70


@pytest.fixture
def short_strips(monkeypatch):
    monkeypatch.setattr(_sampling, "_SCORES_PER_STRIP", 8 * K_LEN)


def causal(b, h, i, j):
    return j <= i


def assert_same(mask, expected):
    found = torch.as_tensor(mask.to_dense(*expected.shape[-2:]), device=expected.device)
    assert torch.equal(found.expand_as(expected), expected)


def mask_mods(target):
    ids, ends = target.randint(0, 3, 2, K_LEN), target.randint(0, K_LEN, 2)
    table, points = target.booleans(0.5, 2, 3, Q_LEN, K_LEN), target.randn(K_LEN, 2)

    def shifted_in_place(b, h, i, j):
        i += 3
        return j <= i

    return {
        "arithmetic": lambda b, h, i, j: (i - j + b) % (h + 2) == 0,
        "documents": lambda b, h, i, j: ids[b, i] == ids[b, j],
        "chained_indices": lambda b, h, i, j: ids[b][i] == ids[b][j],
        "prefix": or_masks(lambda b, h, i, j: j < ends[b], causal),
        "and_masks": and_masks(causal, lambda b, h, i, j: i - j < 4 * h),
        "where": lambda b, h, i, j: torch.where(h > b, j <= i, j > i),
        "table": lambda b, h, i, j: table[b, h, i, j],
        "last_axis": lambda b, h, i, j: (points[i] - points[j]).abs().amax(-1) < 1,
        "first_of_a_pair": lambda b, h, i, j: points[i][0] > points[j][1],
        "reduction": lambda b, h, i, j: (ids[b][:5] == j).any() | (j == i),
        "one_element": lambda b, h, i, j: j <= i + ends[:1],
        "keys_alone": lambda b, h, i, j: ids[b, j] > 0,
        "rows_alone": lambda b, h, i, j: ids[b, i] > 0,
        "noop": noop_mask,
        "in_place": shifted_in_place,
    }


@on(EACH_DEVICE)
@pytest.mark.usefixtures("short_strips")
@pytest.mark.parametrize("names_device", [False, True])
@pytest.mark.parametrize(("batch", "heads"), [(2, 3), (None, 3), (2, None), (None, None)])
def test_it_means_what_flex_attention_means(target, names_device, batch, heads):
    device = target.device if names_device else None
    for fn in mask_mods(target).values():
        mask = masks.from_function(fn, Q_LEN, K_LEN, batch=batch, heads=heads, device=device)
        expected = create_mask(fn, batch, heads, Q_LEN, K_LEN, target.device)
        assert_same(mask, expected.reshape(expected.shape[:4]))


@pytest.mark.usefixtures("short_strips")
@pytest.mark.parametrize(
    ("fn", "stored"),
    [
        (causal, "row_ends(<[50]>)"),
        (lambda b, h, i, j: False, "row_ends(<[50]>)"),
        (lambda b, h, i, j: j > i + b, "ranges(<[2, 1, 50]>, <[50]>)"),
        (lambda b, h, i, j: j <= i + h + 0 * b, "row_ends(<[1, 3, 50]>)"),
        (lambda b, h, i, j: j <= (i + h if b == 1 else i), "row_ends(<[2, 3, 50]>)"),
        (lambda b, h, i, j: (j < 2) | (j == i), "(row_ends(<[50]>) | ranges(<[50]>, <[50]>))"),
        (lambda b, h, i, j: (i // 8 + j // 3) % 2 == 0, "blocks(<[7, 24]>, (8, 3))"),
        (lambda b, h, i, j: (i // 12 + j // 2 + h) % 2 == 0, "blocks(<[1, 3, 5, 35]>, (12, 2))"),
        (lambda b, h, i, j: j // 2 % 2 == b, "blocks(<[2, 1, 1, 35]>, (1, 2))"),
        (lambda b, h, i, j: (j // 2 % 2 == 0) ^ (i * j == 47 * 67), "blocks(<[50, 70]>, (1, 1))"),
        (lambda b, h, i, j: (i == 49) & (j % 2 == 0), "blocks(<[2, 70]>, (49, 1))"),
    ],
)
def test_it_stores_the_smallest_form(fn, stored):
    mask = masks.from_function(fn, Q_LEN, K_LEN, batch=2, heads=3)
    assert repr(mask) == f"from_function({stored}, 50, 70)"
    i, j = np.indices((Q_LEN, K_LEN))
    expected = [[np.broadcast_to(fn(b, h, i, j), i.shape) for h in range(3)] for b in range(2)]
    assert_same(pickle.loads(pickle.dumps(mask)), torch.tensor(np.array(expected)))


@on(EACH_DEVICE)
def test_two_masks_of_the_most_ranges_combine(target):
    def stripes(count):
        return lambda b, h, i, j: (j >= i // 2) & (j - i // 2 < 4 * count) & ((j - i // 2) % 4 < 2)

    draw = Draw(target, Q_LEN, K_LEN)
    eight, nine = draw.function(stripes(8)), draw.function(stripes(9))
    assert repr(eight.mask).count("ranges") == 8
    assert "ranges" not in repr(nine.mask)
    for case in eight & eight, (nine & window(None, -10)) | eight:
        check_attention(*target.qkv(Q_LEN, K_LEN), **case.options)


def test_torch_functions_beyond_flex_attention():
    valid, every = torch.arange(7) != 2, torch.ones(1, 2, 5, 7, dtype=torch.bool)
    mask = masks.from_function(lambda b, h, i, j: j.le(i) & valid, 5, 7, heads=2)
    assert_same(mask, every.tril() & valid)
    mask = masks.from_function(lambda b, h, i, j: valid[None][0, j], 5, 7)
    assert_same(mask, every & valid)
    mask = masks.from_function(lambda b, h, i, j: j.le(i) if h else j.ge(i), 5, 7, heads=2)
    assert_same(mask, torch.cat([every[:, :1].triu(), every[:, :1].tril()], 1))


def test_memory_is_that_of_a_strip_and_ignored_axes_cost_nothing():
    length, scores = 1 << 14, []

    def fn(b, h, i, j):
        scores.append(i.size * j.size)
        return (j <= i) & (j > i - 100)

    tracemalloc.start()
    masks.from_function(fn, length, length, batch=8, heads=16)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < length**2 / 16
    assert length**2 <= sum(scores) < 1.01 * length**2


@pytest.mark.parametrize("lengths", [(0, 5), (5, 0), (1, 1)], ids=str)
def test_the_smallest_lengths(lengths):
    for fn in causal, and_masks(causal):
        mask = masks.from_function(fn, *lengths, batch=2, heads=2)
        assert_same(mask, torch.ones(lengths, dtype=torch.bool))


def test_numpy_needs_no_other_framework():
    script = """
import sys
sys.modules["torch"] = sys.modules["jax"] = None
import numpy as np, attnkit
ids = np.arange(6) // 3
fn = lambda b, h, i, j: np.logical_and(ids[i] == ids[j], j.astype(float) <= i)
x = np.random.rand(1, 6, 1, 8)
expected = attnkit.attention(x, x, x, causal=True, mask=attnkit.masks.documents(ids))
for device in None, "cpu":
    mask = attnkit.masks.from_function(fn, 6, 6, device=device)
    np.testing.assert_allclose(attnkit.attention(x, x, x, mask=mask), expected)
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_the_device_decides_the_kind_of_the_arrays():
    assert isinstance(masks.from_function(noop_mask, 2, 2).to_dense(2, 2), np.ndarray)
    for device in "cpu", torch.device("cpu"):
        assert isinstance(
            masks.from_function(causal, 2, 2, device=device).to_dense(2, 2), torch.Tensor
        )


@on(ONE_CPU)
def test_jax(target):
    from jax_bridge import jax, to_jax, to_torch

    q, k, v = target.qkv(40)
    ids, device = jax.numpy.arange(40) % 3, jax.devices("cpu")[0]
    expected = Expected(q, k, v, torch.ones_like(q), sees=lambda at: at.i % 3 == at.j % 3)

    def made(ids=ids, **options):
        return masks.from_function(lambda b, h, i, j: ids[i] == ids.at[j].get(), 40, 40, **options)

    def attend(mask, arrays=to_jax((q, k, v))):  # noqa: B008
        return attnkit.attention(*arrays, mask=mask)

    for out in (
        jax.jit(attend)(made()),
        jax.jit(attend)(made(device=device)),
        jax.jit(lambda: attend(made()))(),
    ):
        expected.check({"out": to_torch(out)})
    other = jax.devices("cpu")[1]
    (end,) = jax.tree.leaves(masks.from_function(causal, 4, 4, device=other))
    assert end.devices() == {other}
    with pytest.raises(TypeError, match="fn: expected a result whose values can be read now"):
        jax.jit(made)(ids)
    with pytest.raises(ValueError, match="k_len = 40 that it was made for"):
        jax.jit(attend)(masks.from_function(causal, 40, 40), to_jax(target.qkv(40, 41)))


@on(EACH_DEVICE)
def test_torch_compile(target):
    q, k, v = target.qkv(Q_LEN, K_LEN)
    draw = Draw(target, Q_LEN, K_LEN)
    case = draw.function_of_ranges() | draw.function_of_blocks() & draw.blocks((3, 40))
    out = compiled(lambda *arrays: attnkit.attention(*arrays, mask=case.mask))(q, k, v)
    Expected(q, k, v, torch.ones_like(q), sees=case.sees).check({"out": out})

    def makes_its_mask(q, k, v):
        return attnkit.attention(q, k, v, mask=masks.from_function(causal, q.shape[1], k.shape[1]))

    with pytest.raises(torch._dynamo.exc.Unsupported, match="disable"):
        compiled(makes_its_mask)(q, k, v)
    out = compiled(makes_its_mask, fullgraph=False)(q, k, v)
    Expected(q, k, v, torch.ones_like(q), sees=lambda at: at.j <= at.i).check({"out": out})


@on(EACH_DEVICE)
@pytest.mark.parametrize(
    "fn", [causal, lambda b, h, i, j: j // 2 % 2 == 0], ids=["ranges", "blocks"]
)
def test_other_lengths_are_refused(target, fn):
    mask = masks.window(3) | masks.from_function(fn, Q_LEN, K_LEN)
    made_for = "mask: expected the q_len = 50 and k_len = 70 that it was made for, got "
    for q_len, k_len in (Q_LEN, K_LEN - 1), (Q_LEN, K_LEN + 1), (1, K_LEN):
        with pytest.raises(ValueError, match=f"{made_for}q_len = {q_len} and k_len = {k_len}"):
            attnkit.attention(*target.qkv(q_len, k_len), mask=mask)
        with pytest.raises(ValueError, match=made_for):
            mask.to_dense(q_len, k_len)
    with pytest.raises(ValueError, match=f"{made_for}packed sequences"):
        attnkit.attention(*target.packed_qkv(Q_LEN), cu_seqlens_q=[0, Q_LEN], mask=mask)
    with pytest.raises(ValueError, match="same lengths, got 50 x 70 and 50 x 71"):
        (mask & masks.from_function(fn, Q_LEN, K_LEN + 1)).to_dense(Q_LEN, K_LEN)


@on(ONE_CPU)
def test_a_cache_may_hold_no_more_keys_than_the_mask_was_made_for(target):
    q, k, v = target.qkv(3, 40)
    options = {"mask": masks.from_function(lambda b, h, i, j: j > i, 3, 20), "causal": False}
    out = attnkit.attention_with_cache(q, k, v, [20, 20], **options)
    seen = q, k[:, :20], v[:, :20], torch.ones_like(q)
    Expected(*seen, sees=lambda at: at.j > at.i).check({"out": out})
    with pytest.raises(ValueError, match="cache_lens: expected lengths within the 20 keys"):
        attnkit.attention_with_cache(q, k, v, [20, 21], **options)
    with pytest.raises(ValueError, match="made for, got q_len = 2"):
        attnkit.attention_with_cache(q[:, :2], k, v, [20, 20], **options)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"fn": masks.causal()}, TypeError, "fn: expected a function of (b, h, i, j), got Mask"),
        ({"fn": lambda i, j: j <= i}, TypeError, "fn: expected a function of index arrays"),
        (
            {"fn": lambda b, h, i, j: i - j},
            TypeError,
            "fn: expected a result of dtype bool, got int64",
        ),
        ({"fn": lambda b, h, i, j: torch.sigmoid(i - j)}, TypeError, "dtype bool, got float32"),
        ({"fn": lambda b, h, i, j: None}, TypeError, "fn's result: expected a PyTorch tensor"),
        ({"fn": lambda b, h, i, j: (j <= i).T}, ValueError, "shape [5, 7], got shape [7, 5]"),
        ({"fn": lambda b, h, i, j: np.stack([j <= i] * 2)}, ValueError, "got shape [2, 5, 7]"),
        ({"fn": lambda b, h, i, j: torch.ones(3)[j.abs()] > 0}, IndexError, "out of bounds"),
        ({"fn": lambda b, h, i, j: 1 // 0}, ZeroDivisionError, "by zero"),
        ({"fn": lambda b, h, i, j: torch.ones(3) > 0}, ValueError, "got shape [3]"),
        ({"q_len": -1}, ValueError, "q_len: expected at least 0, got -1"),
        ({"k_len": 7.0}, TypeError, "k_len: expected an integer, got float"),
        ({"batch": 0}, ValueError, "batch: expected at least 1, got 0"),
        ({"heads": "all"}, TypeError, "heads: expected an integer, got str"),
        ({"device": "abacus"}, ValueError, "device: expected a PyTorch device, got 'abacus'"),
        ({"device": np}, TypeError, "device: expected a device of PyTorch or of JAX"),
        ({"device": "meta"}, TypeError, "fn: expected a result whose values can be read now"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=re.escape(message)):
        masks.from_function(**{"fn": causal, "q_len": 5, "k_len": 7} | arguments)
