"""Inputs that random ones hide: repeated tokens, extreme beta, steep gates and long memories."""

import pytest
import torch

from delta_cases import DELTA, EACH_KERNEL, GATED, GDN, GLA, KDA, RULES, USUAL, under
from linear_cases import PORTABLE, TUNED, check_linear, draw_upstream
from targets import Target, on


def one_of(values, like):
    values = torch.tensor(values).to(like)
    return values[torch.randint(len(values), like.shape, device=like.device)]


@on(EACH_KERNEL)
@under(DELTA)
@pytest.mark.parametrize("beta", [1, 1.9, 2])
@pytest.mark.parametrize("repeated", ["k", "qkv"])
def test_one_token_repeated(target, rule, beta, repeated):
    arguments = rule.draw(target, 256, batch=1) | {"normalize_qk": True}
    # If the one q were at right angles to k, d_beta would be nothing but rounding.
    q, k = arguments["q"], arguments["k"]
    arguments["q"] = q + (q * k).sum(-1, keepdim=True).sign() * k / k.norm(dim=-1, keepdim=True)
    arguments |= {name: arguments[name][:, :1].repeat(1, 256, 1, 1) for name in repeated}
    arguments["beta"].fill_(beta)
    check_linear(arguments, [d / 16 for d in draw_upstream(arguments)], parallel_keys=True)


@on(EACH_KERNEL)
@under(DELTA)
@pytest.mark.parametrize("values", [[0], [1e-4], [2], [0, 1e-20, 1e-4, 1, 2]], ids=str)
def test_extreme_beta(target, rule, values):
    arguments = rule.draw(target, 150)
    results = check_linear(arguments | {"beta": one_of(values, arguments["beta"])})
    assert results["d_beta"].any(-1).all()


@on(USUAL)
@under(GATED)
@pytest.mark.parametrize("share", [0.02, 0.3, 1])
def test_steep_and_flat_gates_within_a_chunk(target, rule, share):
    arguments = rule.draw(target, 200)
    gate = arguments["log_gate"]
    steep = one_of([0, -1e-3, -1, -5, -20, -50, -100, -torch.inf], gate)
    check_linear(arguments | {"log_gate": steep.where(target.booleans(share, *gate.shape), gate)})


@on(EACH_KERNEL)
@under(GATED)
@pytest.mark.parametrize("fall", [-100, -1e30, -torch.inf])
def test_falls_at_the_borders_of_chunks_and_pieces(target, rule, fall, threads):
    threads(8)
    arguments = rule.draw(target, 600, batch=1)
    arguments["log_gate"][0, [0, 15, 16, 63, 64, 70, 71, 255, 256, 599], 0] = fall
    arguments["log_gate"][0, 300, 1] = fall
    check_linear(arguments)


@on(EACH_KERNEL)
@under(GATED)
@pytest.mark.parametrize("strength", [-0.5, -2, -4, -8, -20, -60])
def test_uniform_gates(target, rule, strength):
    arguments = rule.draw(target, 150)
    arguments["log_gate"].fill_(strength)
    check_linear(arguments)


@on(USUAL)
@under([KDA, GLA])
def test_each_channel_has_its_own_rate(target, rule):
    arguments = rule.draw(target, 200)
    arguments["log_gate"][:] = -torch.logspace(-4, 2, target.dim)[torch.randperm(target.dim)]
    check_linear(arguments)


@on(EACH_KERNEL)
@under(GATED)
def test_gates_that_grow_the_state(target, rule):
    arguments = rule.draw(target, 150)
    check_linear(arguments | {"log_gate": 0.1 * torch.randn_like(arguments["log_gate"])})


@on(USUAL)
@under(RULES)
def test_a_long_sequence_is_cut_into_pieces(target, rule, threads):
    threads(3)
    check_linear(rule.draw(target, 1300, batch=1, heads=1) | {"scale": 0.5})


@on(EACH_KERNEL)
@under(RULES)
def test_pieces_drop_no_history(target, rule, threads):
    threads(4)
    arguments = rule.draw(target, 4200, batch=1, heads=1, group=2, v_dim=40)
    # The delta rule forgets what it overwrites, also with no gate.
    for name, factor in {"beta": 1 / 256, "log_gate": 0, "slope": 0}.items():
        if name in arguments:
            arguments[name] *= factor
    check_linear(arguments, [d / 16 for d in draw_upstream(arguments)])


@on([*TUNED, *PORTABLE, Target("cpu", "fp32", 8)])
@under(RULES)
def test_enough_heads_to_leave_long_sequences_whole(target, rule):
    check_linear(rule.draw(target, 530, batch=9, heads=8, group=2))


@on(EACH_KERNEL)
@under(GATED)
def test_long_packed_sequences(target, rule, threads):
    threads(8)
    arguments = rule.draw(target, 1160, heads=1, group=2, lengths=[30, 600, 0, 520], first=3)
    check_linear(arguments | {"cu_seqlens": arguments["cu_seqlens"].long()})


@on(EACH_KERNEL)
@under([GDN, KDA])
def test_pieces_with_no_first_state_and_no_last_gradient(target, rule, threads):
    threads(8)
    arguments = rule.draw(target, 600, v_dim=192, state=False) | {"normalize_qk": True}
    check_linear(arguments, (draw_upstream(arguments)[0], None))
