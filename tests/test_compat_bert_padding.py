"""attnkit.compat.flash_attn.bert_padding."""

import pytest
import torch

from attnkit.compat.flash_attn import bert_padding, flash_attn_varlen_qkvpacked_func
from attnkit.compat.flash_attn.bert_padding import pad_input, unpad_input
from checking import Expected
from targets import EACH_DEVICE, on

MASK = [[1, 1, 1, 0, 0], [0, 0, 0, 0, 0], [0, 1, 0, 1, 1]]


@on(EACH_DEVICE)
@pytest.mark.parametrize("dtype", [torch.bool, torch.int64])
def test_attention_between_unpad_and_pad(target, dtype):
    qkv = target.randn(3, 5, 3, 2, target.dim).requires_grad_()
    packed, indices, offsets, longest, used = unpad_input(qkv, target.indices(MASK, dtype))
    assert indices.tolist() == [0, 1, 2, 11, 13, 14]
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 3, 3, 6], 3, [3, 0, 3])
    assert (offsets.dtype, type(longest), used.dtype) == (torch.int32, int, torch.int32)

    out = pad_input(flash_attn_varlen_qkvpacked_func(packed, offsets, longest), indices, 3, 5)
    out.backward(d_out := torch.randn_like(out))
    real = target.indices(MASK, torch.bool)
    sees = real[:, None, :, None] & real[:, None, None, :]
    results = dict(zip(("d_q", "d_k", "d_v"), qkv.grad.unbind(2), strict=True))
    Expected(*qkv.unbind(2), d_out, sees=lambda _: sees).check(results | {"out": out.detach()})


def test_unused_tokens_are_packed_but_not_counted_as_used():
    tokens, unused = torch.arange(15).view(3, 5), torch.zeros(3, 5, dtype=torch.bool)
    unused[:2, 3] = True
    packed, indices, offsets, longest, used = unpad_input(tokens, torch.tensor(MASK), unused)
    assert packed.tolist() == indices.tolist() == [0, 1, 2, 3, 8, 11, 13, 14]
    assert (offsets.tolist(), longest, used.tolist()) == ([0, 4, 5, 8], 4, [3, 0, 3])


def test_no_tokens():
    packed, indices, offsets, longest, _ = unpad_input(torch.ones(2, 3, 4), torch.zeros(2, 3))
    assert (packed.shape, offsets.tolist(), longest) == ((0, 4), [0, 0, 0], 0)
    assert pad_input(packed, indices, 2, 3).equal(torch.zeros(2, 3, 4))


def test_concatenated_sequences():
    lengths = torch.tensor([[1, 3, 0, 0, 0], [0, 0, 0, 0, 0], [2, 2, 1, 0, 0]])
    unpad = bert_padding.unpad_input_for_concatenated_sequences
    packed, indices, offsets, longest = unpad(torch.arange(15).view(3, 5), lengths)
    assert packed.tolist() == indices.tolist() == [0, 1, 2, 3, 10, 11, 12, 13, 14]
    assert (offsets.tolist(), offsets.dtype, longest) == ([0, 1, 4, 6, 8, 9], torch.int32, 3)


@pytest.mark.parametrize("dtype", [torch.int32, torch.int64])
def test_indexing_and_its_gradients(dtype):
    x, rows = torch.randn(4, 2, 3).double().requires_grad_(), torch.tensor([3, 0], dtype=dtype)
    assert bert_padding.IndexFirstAxis.apply(x, rows).equal(x[[3, 0]])
    chosen, residual = bert_padding.IndexFirstAxisResidual.apply(x, rows)
    placed = bert_padding.IndexPutFirstAxis.apply(chosen, rows, 4)
    is_chosen = torch.tensor([1, 0, 0, 1])[:, None, None]
    assert placed.equal(x * is_chosen)
    (placed + residual).backward(upstream := torch.randn_like(x))
    assert x.grad.equal(upstream * (1 + is_chosen))


def test_a_mask_of_another_shape():
    with pytest.raises(ValueError, match=r"^attention_mask: expected shape \[2, 3\]"):
        unpad_input(torch.ones(2, 3, 4), torch.ones(3, 2))
