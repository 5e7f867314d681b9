"""Attention on the q, k and v of a real GPT-2 layer, whose scores are wide and sharply peaked."""

from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from checking import check_attention
from targets import EVERY_CPU, EVERY_GPU, ONE_GENERAL, on

DIM = 64
EVERY_BACKEND = [replace(target, dim=DIM) for target in EVERY_CPU + ONE_GENERAL]
EVERY_BACKEND += [target for target in EVERY_GPU if target.dim % DIM == 0]


@pytest.fixture(scope="module")
def layer():
    with np.load(Path(__file__).parent / "data" / "gpt2_layer.npz") as arrays:
        return [torch.from_numpy(arrays[name]) for name in "qkv"]


def test_exp_of_the_scores_overflows_fp16_and_underflows_fp32(layer):
    q, k, _ = (x.double() for x in layer)
    scores = (torch.einsum("bihd,bjhd->bhij", q, k) * DIM**-0.5).tril()
    assert scores.max().half().exp() == torch.inf
    assert scores.min().float().exp() == 0


@on(EVERY_BACKEND)
@pytest.mark.parametrize(
    ("first_query", "causal"),
    [(0, True), (0, False), (290, True)],
    ids=["causal", "full", "cached prefix"],
)
def test_forward_and_backward_match_fp64(target, layer, first_query, causal):
    # Repeating the features and dividing the scale gives wider kernels the same scores.
    copies = target.dim // DIM
    q, k, v = (x.to(target.device, target.dtype).repeat(1, 1, 1, copies) for x in layer)
    check_attention(q[:, first_query:], k, v, causal=causal, scale=DIM**-0.5 / copies)
