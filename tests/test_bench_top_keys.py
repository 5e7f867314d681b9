"""The benchmark's suite of the indexer."""

import pytest

import attnkit
from bench.results import OURS
from bench.suites.top_keys import top_keys_case
from bench_cases import measure

pytestmark = pytest.mark.usefixtures("short_benchmark_rounds")


@pytest.mark.parametrize("queries", [1, 70])
def test_attnkit_and_its_peer_pass_the_check(queries):
    (row,) = measure(top_keys_case(2, queries, 80, heads=3, count=20)).values()
    assert [(x.status, x.detail) for x in row.values()] == [("ok", "")] * 2


@pytest.mark.parametrize(
    "wrong",
    [
        lambda right, q, k, weights, count: right(q, k, weights.abs(), count),
        lambda right, *arguments: right(*arguments, causal=False),
        lambda right, *arguments: right(*arguments) // 2 * 2,
    ],
)
def test_wrong_keys_are_caught(wrong, monkeypatch):
    right = attnkit.top_keys
    monkeypatch.setattr(attnkit, "top_keys", lambda *arguments: wrong(right, *arguments))
    (row,) = measure(top_keys_case(1, 70, 80, heads=3, count=20)).values()
    assert row[OURS].status == "mismatch"
