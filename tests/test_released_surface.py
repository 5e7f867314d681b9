"""A program that follows the manual of release 0.1.0 keeps working.

A break must be a gain for users. State its upgrade step in CHANGELOG.md and list it in `CHANGED`;
tests/data/release_0_1/surface.json stays as it is.
"""

import importlib
import inspect
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import attnkit
from data.release_0_1 import surface

ROOT = Path(__file__).parents[1]
DATA = ROOT / "tests" / "data" / "release_0_1"
RELEASED = json.loads((DATA / "surface.json").read_text())

# Today's form of a released parameter or field, and the changelog's words for its upgrade step.
CHANGED = {
    ("attention_with_cache", "causal=True"): ("causal=None", "`causal=True` for the former result"),
    ("mla_attention", "causal=True"): ("causal=None", "`causal=True` for the former result"),
    ("mla_decode", "causal=True"): ("causal=None", "Pass `False` for the former result"),
    ("CacheOptions", "causal = true"): ("causal", "takes `.value_or(true)`"),
}


def as_changed(owner, released):
    if (owner, released) not in CHANGED:
        return released
    today, upgrade_step = CHANGED[owner, released]
    assert upgrade_step in " ".join((ROOT / "CHANGELOG.md").read_text().split())
    return today


def released_parameters(name):
    return inspect.signature(eval(f"lambda {RELEASED['functions'][name][1:-1]}: 0")).parameters


@pytest.mark.parametrize("name", RELEASED["functions"])
def test_a_function_takes_what_it_took(name):
    released, today = released_parameters(name), surface.signature(surface.named(name)).parameters
    for at, old in enumerate(released.values()):
        if old.kind is old.VAR_KEYWORD:
            continue  # What passes through it is tested below.
        new = today[old.name]
        assert str(new) == as_changed(name, str(old))
        assert new.kind in (old.kind, new.POSITIONAL_OR_KEYWORD)
        assert old.kind is old.KEYWORD_ONLY or list(today)[at] == old.name
    for new in today.values():
        is_optional = new.default is not new.empty or str(new).startswith("*")
        assert is_optional or new.name in released


def test_explanations_and_backwards_take_every_option_of_their_function():
    def options_of(name, **given):
        parameters = released_parameters(name).values()
        return {x.name: x.default for x in parameters if x.kind is x.KEYWORD_ONLY} | given

    x, latent, weights = torch.randn(1, 4, 2, 8), torch.randn(1, 4, 8), torch.randn(8, 2, 8)
    attnkit.explain_with_cache(x, x, x, [4], **options_of("attention_with_cache"))
    attnkit.explain_mla_decode(x, latent, [4], **options_of("mla_decode", rank=4, scale=1.0))
    attnkit.explain_linear(x, x, x, **options_of("linear_attention"))
    attnkit.linear_attention_backward(x, x, x, x, **options_of("linear_attention"))
    for name, arrays in ("attention", [x] * 3), ("mla_attention", [x, latent, weights, weights]):
        options = options_of(name, return_lse=True)
        attnkit.explain(*arrays, **options)
        results = getattr(attnkit, name)(*arrays, **options)
        del options["return_lse"]
        getattr(attnkit, f"{name}_backward")(x, *arrays, *results, **options)


def test_modules_can_be_imported_by_name():
    for module in (*surface.MODULES, ".transformers", ".torch_ops"):
        importlib.import_module(f"attnkit{module}")


def test_each_import_brings_what_it_did():
    """In a new process, as this one's other imports would hide a missing one."""
    schemas = (DATA.parent / "format1" / "schemas.json").read_text()
    operators = set(re.findall(r"attnkit::(\w+)", schemas))
    distributed = {"all_to_all", "ring_attention", "ring_attention_backward"}
    script = f"""
import sys, attnkit
attnkit.masks, attnkit.compat.fastdeploy, attnkit.compat.tiled, attnkit.compat.vllm
assert not {{"torch", "jax"}} & set(sys.modules)
import torch, attnkit.torch_ops
[getattr(torch.ops.attnkit, name) for name in {operators - distributed}]
attnkit.compat.flash_attn, attnkit.distributed
[getattr(torch.ops.attnkit, name) for name in {distributed}]
"""
    environment = os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)}
    subprocess.run([sys.executable, "-c", script], env=environment, check=True)


def test_settings_keep_their_names():
    files = [x for folder in ("src", "python", "cmake") for x in (ROOT / folder).rglob("*")]
    files = [x for x in files if x.suffix in (".cpp", ".h", ".py", ".txt", ".cmake")]
    code = "".join(x.read_text() for x in (*files, ROOT / "CMakeLists.txt"))
    assert set(RELEASED["variables"]) <= set(re.findall(r'"(ATTNKIT_\w+)"', code))
    assert set(RELEASED["build_options"]) <= set(re.findall(r"(?:option|set)\((\w+)", code))
    extras = re.findall(r"(?m)^(\w+) = \[", (ROOT / "pyproject.toml").read_text())
    assert set(RELEASED["extras"]) <= set(extras)


@pytest.mark.parametrize("page", RELEASED["samples"])
def test_samples_run(page, tmp_path, monkeypatch):
    digests = RELEASED["samples"][page].split()
    pages = [ROOT / "README.md", *(ROOT / "docs").rglob("*.md")]
    if any(list(surface.samples(x))[: len(digests)] == digests for x in pages):
        return  # test_docs.py runs them.
    held = {}
    for x in (*pages, DATA / "samples.md"):
        held |= surface.samples(x)
    lost = [at for at, digest in enumerate(digests, 1) if digest not in held]
    assert not lost, f"copy Python blocks {lost} of `git show 47ebf9a:{page}` to {DATA}/samples.md"
    monkeypatch.chdir(tmp_path)
    namespace = {"__name__": "__main__"}
    for digest in digests:
        exec(held[digest], namespace)


def test_cpp_structs_only_gain_last_fields():
    """A field put in between may still compile, and take its neighbour's initialiser."""
    today = surface.structs(ROOT)
    for name, fields in RELEASED["structs"].items():
        released = [as_changed(name, field) for field in fields.split(", ")]
        assert today[name][: len(released)] == released, name


@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_cpp_usage_compiles():
    flags = ["-std=c++20", "-fsyntax-only", "-pedantic-errors", f"-I{ROOT / 'include'}"]
    subprocess.run(["g++", *flags, DATA / "usage.cpp"], check=True)
