"""Small GPU cases that reach each kernel under each kind of gate, for compute-sanitizer."""

import pytest
import torch

from delta_cases import GATED, GDN, KDA, under
from linear_cases import check_linear, check_step, draw_upstream, run_linear
from targets import Target, on

pytestmark = pytest.mark.sanitizer

KERNELS = [
    Target("cuda", "bf16", 96),
    Target("sm80", "bf16", 96),
    Target("sm80", "fp16", 136),
    Target("cuda", "fp32", 37),
    Target("cuda", "fp32", 260),
]


@on(KERNELS)
@under(GATED)
def test_one_piece(target, rule):
    check_linear(rule.draw(target, 70, batch=1, heads=1, group=2, v_dim=72))


@on([*KERNELS, Target("cuda", "fp16", 64)])
@under([GDN, KDA])
def test_packed_pieces_with_steep_gates(target, rule):
    arguments = rule.draw(target, 600, heads=1, lengths=[0, 530, 65], first=2)
    arguments["log_gate"][100:140] = -30
    check_linear(arguments | {"normalize_qk": True})


@on(KERNELS)
@under([GDN, KDA])
def test_wild_offsets(target, rule, monkeypatch):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    arguments = rule.draw(target, 100, lengths=[25] * 4)
    arguments["cu_seqlens"] = target.indices([0, 2**31 - 1, 50, -(2**31), 101])
    run_linear(arguments, draw_upstream(arguments))
    torch.cuda.synchronize()


@on(KERNELS)
@under(GATED)
def test_a_step_on_the_last_slot(target, rule):
    step = rule.draw_step(target, [3, -1, 0], 2, pool_dtype=torch.bfloat16, group=2)
    check_step(step | {"token_slots": target.indices([[3, 4], [-1, -1], [-1, 0]])})
