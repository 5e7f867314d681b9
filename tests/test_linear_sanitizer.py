"""Small GPU cases that reach each kernel of linear attention, for compute-sanitizer."""

import pytest
import torch

from linear_cases import check_linear, check_step, draw, draw_step, draw_upstream, run_linear
from targets import Target, on

pytestmark = pytest.mark.sanitizer

KERNELS = [Target("cuda", "bf16", 64), Target("sm80", "bf16", 64), Target("cuda", "fp32", 37)]


@on(KERNELS)
@pytest.mark.parametrize("v_dim", [64, 128])
def test_one_piece(target, v_dim):
    check_linear(draw(target, 70, batch=1, v_dim=v_dim))


@on([*KERNELS, Target("cuda", "fp16", 128)])
def test_packed_pieces(target):
    check_linear(draw(target, 600, heads=1, lengths=[0, 530, 65], first=2))


@on(KERNELS)
def test_wild_offsets(target, monkeypatch):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    arguments = draw(target, 100, lengths=[25] * 4)
    arguments["cu_seqlens"] = target.indices([0, 2**31 - 1, 50, -(2**31), 101])
    run_linear(arguments, draw_upstream(arguments))
    torch.cuda.synchronize()


@on(KERNELS)
def test_a_step_on_the_last_slot(target):
    check_step(draw_step(target, [4, -1, 0]))
