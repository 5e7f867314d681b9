"""The states that a call of either rule returns from within its sequences."""

import itertools
import re

import pytest
import torch

from checking import assert_zero
from delta_cases import EACH_KERNEL, GATED, GDN, MAMBA, USUAL, check_named_states, under
from graphs import capture
from linear_cases import (
    GENERAL,
    PORTABLE,
    TUNED,
    Expected,
    differentiated,
    draw_upstream,
    function_for,
)
from targets import EACH_DEVICE, on


@on(USUAL)
@under(GATED)
def test_marks_in_any_order(target, rule):
    marks = target.indices([[0, 64, 128, 192, 192], [192, -1, 64, 0, 64]])
    check_named_states(rule.draw(target, 192, group=2), marks)


@on(EACH_KERNEL)
@under(GATED)
def test_marks_within_pieces_and_at_their_borders(target, rule, threads):
    threads(4)
    marks = target.indices([[1280, 256, 320, 1024, 0, 704]], torch.int64)
    check_named_states(rule.draw(target, 1300, batch=1, heads=1, state=False), marks)


@on(EACH_KERNEL)
@under(GATED)
def test_marks_count_from_the_start_of_a_packed_sequence(target, rule):
    arguments = rule.draw(target, 560, lengths=[70, 0, 128, 350], first=5)
    marks = target.indices([[64, 0, 128, 320], [0, -1, 64, 64]]).T
    check_named_states(arguments, marks)


@on(EACH_DEVICE)
@under([GDN, MAMBA])
@pytest.mark.parametrize(("length", "marks"), [(70, [[64], [0]]), (70, [[], []]), (0, [[0], [-1]])])
def test_lists_of_marks(target, rule, length, marks):
    check_named_states(rule.draw(target, length), marks)


@on(EACH_DEVICE)
@under([GDN, MAMBA])
def test_the_other_results_keep_their_gradients(target, rule):
    def attend(**arrays):
        *results, named = function_for(arrays)(**arrays, states_at=[[64], [0]])
        assert not named.requires_grad
        return results

    arguments = rule.draw(target, 100)
    upstream = draw_upstream(arguments)
    Expected(arguments, upstream).check(differentiated(attend, arguments, upstream))


@on(EACH_DEVICE)
@under([GDN, MAMBA])
@pytest.mark.parametrize("mark", [-2, -64, 32, 100, 128, 2**32])
@pytest.mark.parametrize("where", ["list", "checked array", "packed"])
def test_bad_marks_raise(target, rule, mark, where, monkeypatch):
    arguments, marks = rule.draw(target, 100), [[0, 64], [mark, -1]]
    if where != "list":
        monkeypatch.setenv("ATTNKIT_CHECK", "1")
        marks = target.indices(marks, torch.int64)
    if where == "packed":
        arguments = rule.draw(target, 300, lengths=[200, 100])
    message = (
        f"states_at: expected -1 or a multiple of 64 from 0 to 100, got {mark} at index [1, 0]"
    )
    with pytest.raises(ValueError, match=re.escape(message)):
        function_for(arguments)(**arguments, states_at=marks)


@pytest.mark.sanitizer
@on(TUNED[:1] + PORTABLE + GENERAL)
@under([GDN, MAMBA])
def test_unchecked_bad_marks_give_nan(target, rule, monkeypatch):
    monkeypatch.delenv("ATTNKIT_CHECK", raising=False)
    arguments = rule.draw(target, 400, heads=1, lengths=[100, 300])
    marks = target.indices([[128, -2, 64, -1], [32, 2**32 + 64, 256, -1]], torch.int64)
    *results, named = function_for(arguments)(**arguments, states_at=marks)
    assert named[:, :2].isnan().all()
    assert all(x.isfinite().all() for x in itertools.chain(results, named[:, 2]))
    assert_zero(named[:, 3])


@on(TUNED[:1])
def test_a_graph_replays_with_other_marks(target):
    arguments, marks = GDN.draw(target, 400), target.indices([[0, 64], [128, -1]])
    graph, results = capture(lambda: function_for(arguments)(**arguments, states_at=marks))
    marks.copy_(target.indices([[384, -1], [64, 256]]))

    def replay(**_):
        graph.replay()
        return results

    check_named_states(arguments, marks, replay)
