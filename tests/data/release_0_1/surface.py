"""Describes what users write against. As a script it writes surface.json; see ../README.md."""

import hashlib
import importlib
import inspect
import json
import re
import textwrap
from pathlib import Path

import attnkit

MODULES = ["", ".masks", ".distributed"] + [
    f".compat.{name}" for name in ("fastdeploy", "flash_attn", "tiled", "vllm")
]
OTHER_NAMES = ["transformers.register", "masks.Mask.to_dense", "masks.Mask.plot"]
PYTHON_BLOCK = re.compile(r"^ *```python\n(.*?)^ *```", re.MULTILINE | re.DOTALL)


def named(name):
    found = attnkit
    for part in name.split("."):
        found = getattr(found, part)
    return found


def signature(function):
    """Without annotations, which no call depends on."""
    parameters = inspect.signature(function).parameters.values()
    return inspect.Signature([x.replace(annotation=x.empty) for x in parameters])


def samples(page):
    """The Python blocks of a page, by their digests."""
    blocks = map(textwrap.dedent, PYTHON_BLOCK.findall(page.read_text()))
    return {hashlib.sha256(code.encode()).hexdigest()[:12]: code for code in blocks}


def structs(root):
    """The fields of each C++ struct in order, as `name` or `name = default`."""
    text = "".join(x.read_text() for x in sorted((root / "include").rglob("*.h")))
    text = re.sub(r"//.*|\{\}", "", text)
    found = {}
    for name, body in re.findall(r"^struct (\w+) \{(.*?)^\};", text, re.MULTILINE | re.DOTALL):
        body = re.sub(r"<[^;]*?>", "", re.sub(r"(?s)\{.*?\}", ";", body))
        lines = (x for x in body.split(";") if not re.search(r"\(|\b(static|enum|using)\b", x))
        found[name] = re.findall(r"(\w+(?: = [^,]+)?),", ",".join(lines) + ",")
    return found


def main():
    root, names = Path(attnkit.__file__).parents[2], list(OTHER_NAMES)
    for module in MODULES:
        exported = importlib.import_module(f"attnkit{module}").__all__
        names += [f"{module}.{name}"[1:] for name in exported]
    pages = [root / "README.md", *sorted((root / "docs").glob("*.md"))]
    settings = "".join((root / "docs" / x).read_text() for x in ("attention.md", "mla.md"))
    surface = {
        "functions": {x: str(signature(named(x))) for x in names if inspect.isfunction(named(x))},
        "variables": sorted(set(re.findall(r"ATTNKIT_\w+", settings))),
        "build_options": re.findall(r"\| `(ATTNKIT_\w+)`", (root / "docs/install.md").read_text()),
        "extras": re.findall(r"(?m)^\| `([a-z]+)` \|", (root / "docs/install.md").read_text()),
        "samples": {str(x.relative_to(root)): " ".join(samples(x)) for x in pages if samples(x)},
        "structs": {name: ", ".join(fields) for name, fields in structs(root).items()},
    }
    Path(__file__).with_suffix(".json").write_text(json.dumps(surface, indent=1) + "\n")


if __name__ == "__main__":
    main()
