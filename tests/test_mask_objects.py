"""What masks accept and refuse, and how they show themselves."""

import copy
import pickle
import re

import numpy as np
import pytest
import torch

import attnkit
from attnkit import masks
from checking import check_attention
from mask_cases import COMBINATIONS, KINDS, Draw, selected, window
from reference import Grid
from targets import EACH_DEVICE, ONE_CPU, ONE_GPU, on

CASES = KINDS | COMBINATIONS
HOST_FORMS = {
    "list": torch.Tensor.tolist,
    "numpy": lambda x: x.cpu().numpy(),
    "numpy_int64": lambda x: x.long().cpu().numpy(),
    "cpu_tensor": torch.Tensor.cpu,
}


@on(EACH_DEVICE)
@pytest.mark.parametrize("form", HOST_FORMS)
def test_index_arrays_from_the_host(target, form):
    end, lengths = target.randint(0, 90, 2, 70), target.randint(0, 90, 2)
    convert = HOST_FORMS[form]
    check_attention(
        *target.qkv(70, 90),
        mask=masks.row_ends(convert(end)) & masks.prefix_lm(convert(lengths)),
        sees=lambda at: (at.j < at.per_row(end)) & ((at.j < lengths[at.b]) | (at.j <= at.p)),
    )


@on(EACH_DEVICE)
def test_boolean_arrays_combine_from_either_side(target):
    visible = target.booleans(0.5, 70, 70)
    near = window(2)
    for mask in (visible.cpu().numpy() | near.mask, near.mask | visible):
        check_attention(*target.qkv(70), mask=mask, sees=lambda at: visible | near.sees(at))


@on(ONE_CPU)
def test_a_selection_for_each_kv_head_shows_itself(target):
    case = selected(target.randint(-1, 9, 1, 2, 5, 3), 4)
    assert repr(case.mask) == "selected(<[1, 2, 5, 3]>, 4)"
    assert case.mask.to_dense(5, 30).shape == (1, 2, 5, 30)
    case |= Draw(target, 5, 30, heads=6).ranges(3)
    assert torch.equal(
        case.mask.to_dense(5, 30), case.sees(Grid.of(*target.qkv(5, 30, heads=6)[:2]))
    )


@on(ONE_CPU)
def test_masks_on_numpy_arrays(target):
    q, k, v = target.qkv(70)
    visible = np.random.rand(2, 1, 70, 70) < 0.5
    mask = (masks.documents([5] * 30 + [2] * 40) | masks.prefix_lm(9)) & visible[..., ::-1]
    out = attnkit.attention(q.numpy(), k.numpy(), v.numpy(), mask=mask)
    booleans = torch.from_numpy(mask.to_dense(70, 70))
    expected = check_attention(q, k, v, mask=mask, sees=lambda _: booleans)["out"]
    np.testing.assert_allclose(out, expected, atol=1e-6)


@on(ONE_CPU)
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("lengths", [(50, 170), (170, 50)], ids=str)
def test_to_dense(target, name, lengths):
    case = CASES[name](Draw(target, *lengths))
    booleans = torch.as_tensor(case.mask.to_dense(*lengths))
    assert booleans.dtype == torch.bool
    assert booleans.shape[-2:] == lengths
    assert (booleans == case.sees(Grid.of(*target.qkv(*lengths)[:2]))).all()


def test_a_tree_covers_the_last_keys_with_its_first_rows_and_columns():
    mask = masks.tree(np.eye(3, dtype=bool))
    np.testing.assert_array_equal(mask.to_dense(2, 4), [[1, 1, 1, 0], [1, 1, 0, 1]])
    assert repr(mask) == "tree(<[3, 3]>)"
    with pytest.raises(ValueError, match=r"mask tree: expected .* each of the 4 queries"):
        mask.to_dense(4, 4)


def test_to_dense_follows_the_kind_and_the_axes_of_its_arrays():
    np.testing.assert_array_equal(masks.causal().to_dense(2, 3), [[1, 1, 0], [1, 1, 1]])
    assert masks.row_ends(np.ones((5, 2), int)).to_dense(2, 3).shape == (5, 1, 2, 3)
    assert isinstance(masks.row_ends(torch.tensor([1, 2])).to_dense(2, 3), torch.Tensor)
    with pytest.raises(ValueError, match="mask end: expected one value for each query"):
        masks.row_ends([1, 2, 3]).to_dense(2, 3)


def test_plot_counts_the_tiles():
    pytest.importorskip("matplotlib")
    from matplotlib.figure import Figure

    ax = masks.causal().plot(512, 512, ax=Figure().subplots())
    labels = [text.get_text() for text in ax.get_legend().get_texts()]
    assert labels == ["6 skipped", "4 partial", "6 full"]


def test_repr_shows_the_expression():
    mask = masks.window(4) | masks.documents([0, 0, 1]) & masks.row_ends([[1, 2, 3]])
    assert repr(mask) == "(window(4, 0) | (documents(<[3]>) & row_ends(<[1, 3]>)))"
    assert repr(masks.blocks([[True, False]], [4, 32])) == "blocks(<[1, 2]>, (4, 32))"


@on(ONE_CPU)
@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))])
@pytest.mark.parametrize("kind", ["ranges", "wide_blocks"])
def test_a_used_mask_can_be_copied(target, duplicate, kind):
    case = KINDS[kind](Draw(target, 70, 70))
    check_attention(*target.qkv(70), **case.options)
    check_attention(*target.qkv(70), mask=duplicate(case.mask), sees=case.sees)


def ints(*shape):
    return np.zeros(shape, np.int32)


def flags(*shape):
    return np.ones(shape, bool)


@on(ONE_CPU)
@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (
            lambda: masks.row_ends(ints(9)),
            ValueError,
            "mask end: expected one value for each query",
        ),
        (
            lambda: masks.row_ends(ints(3, 7)),
            ValueError,
            "[7], [2, 7] or [2, 2, 7], got shape [3, 7]",
        ),
        (lambda: masks.ranges(ints(2, 3, 7), ints(7)), ValueError, "mask start: expected a shape"),
        (lambda: masks.row_ends([1.5] * 7), TypeError, "mask end: expected dtype int32 or int64"),
        (
            lambda: masks.row_ends([[1], [2, 3]]),
            ValueError,
            "mask end: expected rows of one length",
        ),
        (lambda: masks.row_ends(None), TypeError, "mask end: expected a list or an array"),
        (lambda: masks.documents(ints(7)), ValueError, "mask ids: expected one value for each key"),
        (lambda: masks.prefix_lm(ints(3)), ValueError, "mask lengths: expected a shape"),
        (lambda: masks.blocks(flags(2, 2), 4), ValueError, "key blocks] = [2, 2, 2, 3], got shape"),
        (lambda: masks.blocks(flags(2, 2), 0), ValueError, "block_size: expected a positive size"),
        (lambda: masks.blocks(flags(3, 4), (2, 3)), ValueError, "= [2, 2, 4, 3], got shape [3, 4]"),
        (
            lambda: masks.blocks(flags(1), (2, 0)),
            ValueError,
            "block_size: expected a positive size",
        ),
        (lambda: masks.blocks(flags(1), (2, 1.5)), TypeError, "block_size: expected a 64-bit"),
        (lambda: masks.blocks(flags(1), (1, 2, 3)), ValueError, "one size or (rows, keys), got"),
        (lambda: flags(9, 7), ValueError, "mask: expected a shape that broadcasts to"),
        (lambda: torch.zeros(7, 9), TypeError, "mask: expected dtype bool, got float32"),
        (lambda: "causal", TypeError, "mask: expected a list or an array"),
        (lambda: masks.window(-1), ValueError, "mask window: expected left + right >= 0"),
        (lambda: masks.window(1.5), TypeError, "mask window left: expected a 64-bit integer"),
        (lambda: masks.causal("top"), ValueError, "align: expected"),
    ],
)
def test_malformed_masks(target, make, error, message):
    with pytest.raises(error, match=re.escape(message)):
        attnkit.attention(*target.qkv(7, 9), mask=make())


@on(ONE_CPU)
def test_too_many_masks_in_one_expression(target):
    mask = masks.window(0)
    for left in range(16):
        mask |= masks.window(left)
    with pytest.raises(ValueError, match="at most 16 masks in one expression, got 17"):
        attnkit.attention(*target.qkv(7), mask=mask)


@on(ONE_GPU)
def test_mask_on_the_wrong_device(target):
    q, k, v = target.qkv(7)
    with pytest.raises(ValueError, match="mask: expected device cuda:0 like q, got cpu"):
        attnkit.attention(q, k, v, mask=torch.ones(7, 7, dtype=torch.bool))
    with pytest.raises(ValueError, match="mask end: expected device cpu like q, got cuda:0"):
        attnkit.attention(q.cpu(), k.cpu(), v.cpu(), mask=masks.row_ends(target.randint(0, 7, 7)))


def test_a_mask_is_neither_true_nor_false():
    mask, q = masks.documents([0, 0, 1]), np.zeros((1, 3, 1, 8), np.float32)
    for misuse in (
        lambda: mask and masks.causal(),
        lambda: mask or masks.causal(),
        lambda: attnkit.attention(q, q, q, causal=mask),
        lambda: attnkit.attention(q, q, q, causal=mask, softcap=1.0),
        lambda: attnkit.attention_with_cache(q, q, q, [3], causal=mask),
    ):
        with pytest.raises(TypeError, match="neither true nor false"):
            misuse()
