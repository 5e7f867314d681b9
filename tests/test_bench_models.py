"""The benchmark's suites of models' shapes and modifiers."""

import re
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch

import attnkit
from bench.attention import patterns
from bench.attention.packed import Packed
from bench.attention.problem import Shape
from bench.results import OURS
from bench.suites import modifiers, shapes
from bench_cases import SETTINGS, SMALL, measure

pytestmark = pytest.mark.usefixtures("short_benchmark_rounds")

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
ROWS = {row.label: row for rows in (modifiers.MODELS, *modifiers.TABLES.values()) for row in rows}
PACKED = Packed("small", [5, 70, 8, 33], heads=4, kv_heads=2, dim=16)


def small(label, length=96, **fields):
    row = modifiers.on_a_cpu(ROWS[label], length, keys=20)
    return replace(row, **fields).case


def faults(case, device):
    settings = replace(SETTINGS, device=torch.device(device), rounds=1)
    if device == "cuda":
        settings = replace(settings, dtypes=["bf16"], peers=["sdpa"])
    rows = case.measure("test", settings)
    return {(m.status, m.detail) for row in rows for m in row.measurements.values()}


def statuses(case):
    return {row[OURS].status for row in measure(case).values()}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("label", ROWS)
def test_every_modifier_passes_its_own_check(label, device):
    case = small(label) if device == "cpu" else small(label, peers=[])
    assert faults(case, device) == {("ok", "")}


@pytest.mark.parametrize(
    ("label", "argument", "status"),
    [
        ("Gemma-2 softcap", "softcap", "mismatch"),
        ("ALiBi", "alibi_slopes", "mismatch"),
        ("GPT-OSS", "sinks", "mismatch"),
        ("GPT-2 dropout", "dropout_p", "failed"),
        ("fixed bias", "attn_mask", "mismatch"),
        ("BERT additive padding", "attn_mask", "mismatch"),
        ("BERT boolean padding", "attn_mask", "mismatch"),
    ],
)
def test_an_ignored_modifier_is_caught_in_bf16(label, argument, status, monkeypatch):
    def ignoring(attend, *arrays, **options):
        del options[argument]
        return attend(*arrays, **options)

    for name in ("attention", "scaled_dot_product_attention"):
        monkeypatch.setattr(attnkit, name, partial(ignoring, getattr(attnkit, name)))
    # Among fewer keys, no score might come near a softcap.
    case = small(label, 512 if argument == "softcap" else 96, peers=[])
    rows = case.measure("test", replace(SETTINGS, dtypes=["bf16"]))
    assert [row.measurements[OURS].status for row in rows] == [status] * 2


def test_a_wrong_gradient_of_a_trained_bias_is_caught(monkeypatch):
    def doubled(*arrays, attn_mask, attend=attnkit.scaled_dot_product_attention, **options):
        return attend(*arrays, 2 * attn_mask - attn_mask.detach(), **options)

    monkeypatch.setattr(attnkit, "scaled_dot_product_attention", doubled)
    rows = measure(small("T5 trained bias", peers=[]))
    assert rows["fwd"][OURS].status == "ok"
    assert re.fullmatch("d_attn_mask against fp64 is off by [^;]*", rows["bwd"][OURS].detail)


def test_a_backward_that_drops_other_probabilities_is_caught(monkeypatch):
    def twice(attend=attnkit.attention, **arguments):
        first, second = attend(**arguments), attend(**arguments)
        return first.detach() + (second - second.detach())

    monkeypatch.setattr(attnkit, "attention", twice)
    rows = measure(small("GPT-2 dropout", peers=[]))
    assert [row[OURS].status for row in rows.values()] == ["ok", "mismatch"]


@pytest.mark.parametrize("label", ["Gemma-2 softcap", "softcap", "GPT-OSS"])
def test_fa3_gets_the_softcap_and_the_window_but_no_sinks(label, monkeypatch):
    def flash_attn_func(q, k, v, causal, window_size, softcap):
        mask = attnkit.masks.window(window_size[0]) if window_size[0] >= 0 else None
        return attnkit.attention(q, k, v, causal=causal, mask=mask, softcap=softcap or None)

    library = SimpleNamespace(flash_attn_func=flash_attn_func)
    monkeypatch.setitem(sys.modules, "flash_attn_interface", library)
    assert faults(small(label, peers=["fa3"]), "cpu") == {("ok", "")}


@pytest.mark.parametrize("causal", [False, True])
def test_flex_gets_alibi_and_compiles_it_once(causal, monkeypatch):
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    problem = patterns.dense(Shape(1, 128, 128, 4, 2, 16, causal=True))
    if not causal:
        problem = patterns.prefix_lm(replace(problem.shape, causal=False), 50, SETTINGS.device)
    case = replace(ROWS["ALiBi"], plain=problem).case
    with torch._dynamo.config.patch(error_on_recompile=True):
        (row,) = case.measure("test", replace(SETTINGS, passes=["fwd"]))
    assert {(m.status, m.detail) for m in row.measurements.values()} == {("ok", "")}


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("causal", [False, True])
def test_packed_sequences_pass_their_own_check(causal, device):
    assert faults(replace(PACKED, causal=causal).case, device) == {("ok", "")}


def test_packed_sequences_that_see_each_other_are_caught(monkeypatch):
    def unpacked(*arrays, attend=attnkit.attention, **_):
        return attend(*(x[None] for x in arrays))[0]

    monkeypatch.setattr(attnkit, "attention", unpacked)
    assert statuses(PACKED.case) == {"mismatch"}


def test_packed_sequences_count_their_own_pairs():
    case = Packed("two", [2, 3], heads=1, kv_heads=1, dim=16, causal=True).case
    assert next(case.measure("test", SETTINGS)).operations == 4 * 16 * (3 + 6)


def test_only_short_forwards_are_also_shown_as_bandwidth():
    rows = list(shapes.batched("short", SMALL, "other").measure("test", SETTINGS))
    assert [row.stage for row in rows] == ["other fwd", "short fwd", "other bwd"]
    assert rows[1].operations == 2 * 96 * (4 + 2 + 2 + 4) * 16 * 4
    longer = shapes.batched("long", replace(SMALL, k_len=shapes.SHORT + 1))
    assert list(measure(longer)) == ["fwd", "bwd"]
