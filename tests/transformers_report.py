"""Writes the sweep's verdicts as docs/models.md, and reads them back."""

import re
import textwrap
from pathlib import Path

import torch
import transformers

PAGE = Path(__file__).parents[1] / "docs" / "models.md"
# The heading and the meaning of each kind of verdict.
KINDS = {
    "equal": (
        "Supported",
        "It calls attnkit, and equals `eager` in every check that `eager` can run",
    ),
    "refused": ("Refused", "It, or a part, computes attention by itself: `NotImplementedError`"),
    "unreached": (
        "Unaffected",
        "It has no attention, or its own with its own masks, and equals `eager`",
    ),
    "untested": (
        "Untested",
        "The sweep cannot build it small, or has no input on which attention shows",
    ),
    "wrong": ("Wrong", "It differs from `eager`"),
    "crashes": ("Crashing", "It raises an error that `eager` does not"),
}
CHECKS = {
    "padded": "Outputs at the real tokens, with padding on either side and holes",
    "unpadded": "Outputs with no mask",
    "gradients": "The gradients of all parameters, with padding",
    "packed": "Documents in one row equal each alone, by `position_ids` without a cache",
    "collated": "The same with a cache: `DataCollatorWithFlattening`, and nothing else set",
    "offsets": "The same with `cu_seq_lens_q`, `cu_seq_lens_k` and `seq_idx`",
    "rows_as_offsets": "Offsets that only repeat the rows change nothing",
    "greedy": "The tokens and logits of `generate`, with padding",
    "beam": "The same with two beams",
    "static": "The same on a static cache",
    "assisted": "The same with an assistant model",
}
INTRODUCTION = """
# Model types

`make models` builds each of the {count} model types of transformers {version} small and with random
weights, and compares [attnkit](transformers.md) with `eager` attention in fp32. This page is its
result on a CPU with PyTorch {torch}. `ARGS=--write` renews it, `ARGS="llama t5"` picks types,
and `ARGS="--device cuda"` runs on a GPU. `make test` runs another share of the types each time.

The two Grounding DINOs give their text encoder a boolean mask, which `eager` adds to the scores.
attnkit masks with it, as `sdpa` does, and so does the sweep's reference for them.
"""
NEED_OFFSETS = """
These hand `position_ids` to neither their masks nor their layers, so no attention implementation
can find the documents by them. Give them offsets:
`DataCollatorWithFlattening(return_flash_attn_kwargs=True)`.
"""
ALWAYS_MIX = """
In these, packed documents differ from separate ones even with offsets, as with `eager`: they
mix tokens outside attention, choose keys across the whole row, or pass no offsets on.
"""


def _table(titles, rows):
    lines = ["| " + " | ".join(map(str, row)) + " |" for row in (titles, *rows)]
    return "\n".join([lines[0], "|---" * len(titles) + "|", *lines[1:]])


def _listed(names):
    text = ", ".join(f"`{name}`" for name in sorted(names))
    return textwrap.fill(text, 100, break_on_hyphens=False)


def write_page(verdicts):
    def having(**fields):
        return [
            name
            for name, verdict in verdicts.items()
            if all(getattr(verdict, field) == value for field, value in fields.items())
        ]

    def passing(check):
        return {name for name in having(kind="equal") if check in verdicts[name].passed}

    versions = {"version": transformers.__version__, "torch": torch.__version__.split("+")[0]}
    kinds = [(title, len(having(kind=kind)), text) for kind, (title, text) in KINDS.items()]
    checks = [(f"`{check}`", len(passing(check)), text) for check, text in CHECKS.items()]
    parts = [
        INTRODUCTION.format(count=len(verdicts), **versions),
        _table(["verdict", "types", "meaning"], kinds),
        _table(["check", "types that pass", "compares"], checks),
    ]
    for kind, (title, _) in KINDS.items():
        parts += [f"## {title}"] if having(kind=kind) else []
        if kind != "equal":
            parts.append(_listed(having(kind=kind)))
            continue
        parts.append("By the inputs that the sweep gives them, which may be fewer than they take.")
        for inputs in sorted({verdicts[name].inputs for name in having(kind=kind)}):
            parts += [f"### {inputs.capitalize()}", _listed(having(kind=kind, inputs=inputs))]
        mixed, by_offsets = passing("collated_mixed"), passing("offsets")
        parts += ["### Without packing", NEED_OFFSETS, _listed(mixed & by_offsets)]
        parts += [ALWAYS_MIX, _listed(mixed - by_offsets)]
    PAGE.write_text("\n\n".join(part.strip() for part in parts if part) + "\n")


def documented():
    """The page's version of transformers, and the kind of verdict that it gives each type."""
    introduction, *sections = PAGE.read_text().split("\n## ")
    kind_of = {title: kind for kind, (title, _) in KINDS.items()}
    kinds = {}
    for section in sections:
        title, text = section.split("### Without packing")[0].split("\n", 1)
        kinds |= dict.fromkeys(re.findall(r"`(.+?)`", text), kind_of[title])
    return re.search(r"transformers (\d\S+)", introduction)[1], kinds
