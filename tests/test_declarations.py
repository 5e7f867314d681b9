"""What follows from an operation's declaration, so that no layer can drop an option in silence."""

import ast
import inspect
from pathlib import Path
from typing import ClassVar

import pytest
import torch

import attnkit
from attnkit._operation import OPERATIONS, PER_HEAD
from attnkit._ops.attention import Attention
from attnkit._ops.entry_point import entry_point
from attnkit._torch import operators
from attnkit._torch.eager import TORCH

PACKAGE = Path(attnkit.__file__).parent
QKV = tuple(torch.randn(3, 1, 5, 2, 8))


def test_a_parameter_that_is_not_declared_is_refused():
    class Copy(Attention):
        pass

    def attention(q, k, v, *, temperature=None): ...

    with pytest.raises(TypeError, match="temperature: Copy declares no such"):
        entry_point(Copy)(attention)


def test_the_binding_refuses_a_name_that_it_does_not_read():
    class Grown(Attention):
        INPUTS: ClassVar = {**Attention.INPUTS, "gate": PER_HEAD}

    @entry_point(Grown)
    def attention(q, k, v, *, gate=None): ...

    assert attention(*QKV).shape == QKV[0].shape
    with pytest.raises(TypeError, match="gate: expected an argument that the native function"):
        attention(*QKV, gate=[1.0])


def options_of(function):
    parameters = inspect.signature(function).parameters.values()
    return [x.name for x in parameters if x.kind is x.KEYWORD_ONLY]


@pytest.mark.parametrize("name", options_of(attnkit.attention))
def test_the_fast_path_gets_an_option_or_is_not_taken(name, monkeypatch):
    fast_path_takes, calls = inspect.signature(TORCH.fast_attention).parameters, []
    monkeypatch.setattr(TORCH, "fast_attention", lambda *given: calls.append(given))
    monkeypatch.setattr(TORCH, "run", lambda call, inputs: calls.append((call, inputs)))
    value = attnkit.masks.causal() if name == "mask" else True
    attnkit.attention(*QKV, **{name: value})
    (given,) = calls
    if name in fast_path_takes:
        assert dict(zip(fast_path_takes, given, strict=False))[name] is value
    else:
        call, inputs = given
        assert name in inputs | call.settings or name.removeprefix("return_") in call.requested


@pytest.mark.parametrize("name", OPERATIONS)
def test_an_operator_ends_with_the_declared_settings(name):
    arguments = [x.name for x in getattr(torch.ops.attnkit, name).default._schema.arguments]
    assert arguments[arguments.index("mask_codes") + 1 :] == list(OPERATIONS[name].SETTINGS)


def test_a_program_of_a_later_release_is_refused_if_it_uses_a_new_input():
    given = [True] * 3 + [False] * (len(Attention.INPUTS) - 3)
    options = operators._FORWARD["attention"].options(*Attention.describe(*QKV))
    out, _ = torch.ops.attnkit.attention([*QKV], [], [*given, False], *options)
    torch.testing.assert_close(out, attnkit.attention(*QKV))
    with pytest.raises(ValueError, match="needs a later attnkit"):
        torch.ops.attnkit.attention([*QKV, QKV[0]], [], [*given, True], *options)


def private_names_of_torch(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom):
            names = [f"{node.module}.{alias.name}" for alias in node.names]
        else:
            names = [ast.unparse(node)] if isinstance(node, ast.Attribute) else []
        for name in names:
            root, *parts = name.split(".")
            is_private = any(x.startswith("_") and not x.startswith("__") for x in parts)
            if root in ("torch", "Tensor", "dist") and is_private:
                yield name


def test_pytorchs_private_names_are_in_one_module():
    users = [path for path in PACKAGE.rglob("*.py") if any(private_names_of_torch(path))]
    assert users == [PACKAGE / "_torch" / "internals.py"]
