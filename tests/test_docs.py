"""The samples in the README and the manual run, and their links lead somewhere."""

import re
from collections import Counter
from pathlib import Path
from urllib.parse import unquote

import pytest

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]

FENCED = re.compile(r"^( *)```(\w*)[^\n]*\n(.*?)^ *```", re.MULTILINE | re.DOTALL)
CODE_SPAN = re.compile(r"`[^`]*`")
LINK = re.compile(r"\]\(([^)\s]+)[^)]*\)|^\[[^\]]+\]: +(\S+)", re.MULTILINE)
HEADING = re.compile(r"^#+ +(.*)", re.MULTILINE)


def samples(page):
    """The Python blocks, compiled so that tracebacks point into the page."""
    text = page.read_text()
    for block in FENCED.finditer(text):
        indent, language, code = block.groups()
        if language == "python":
            lines_before = "\n" * text.count("\n", 0, block.start(3))
            code = re.sub(f"(?m)^{indent}", "", code)
            yield compile(lines_before + code, str(page), "exec")


def run_samples(page):
    namespace = {"__name__": "__main__"}
    for sample in samples(page):
        exec(sample, namespace)


def prose(page):
    return FENCED.sub("", page.read_text())


def anchors(page):
    """GitHub's names for the headings. A repeated one is numbered."""
    headings = (heading.strip().lower() for heading in HEADING.findall(prose(page)))
    counts = Counter(re.sub(r"[^\w\- ]", "", heading).replace(" ", "-") for heading in headings)
    return {f"{name}-{n}" if n else name for name, count in counts.items() for n in range(count)}


def broken_links(page):
    for link in map("".join, LINK.findall(CODE_SPAN.sub("", prose(page)))):
        if re.match(r"\w+:", link):
            continue
        path, _, anchor = unquote(link).partition("#")
        target = page.parent / path if path else page
        if not target.exists() or (
            anchor and target.suffix == ".md" and anchor not in anchors(target)
        ):
            yield link


def each(pages):
    return pytest.mark.parametrize("page", pages, ids=lambda page: str(page.relative_to(ROOT)))


@each([page for page in PAGES if "```python" in page.read_text()])
def test_samples_run(page, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if ".generate_batch(" in page.read_text():
        batching = pytest.importorskip("attnkit.transformers._batching")
        if not batching.has_known_protocol():
            pytest.skip("needs the continuous batching of transformers 5.27")
    assert len(list(samples(page))) == page.read_text().count("```python")
    run_samples(page)


@each(PAGES)
def test_links_lead_somewhere(page):
    assert list(broken_links(page)) == []


def test_a_failing_sample_is_traced_to_its_line(tmp_path):
    page = tmp_path / "page.md"
    page.write_text("```python\nx = 0\n```\n```sh\nmake\n```\n- So:\n  ```python\n  1 / x\n  ```\n")
    with pytest.raises(ZeroDivisionError) as failure:
        run_samples(page)
    assert (failure.traceback[-1].path, failure.traceback[-1].lineno + 1) == (page, 9)


def test_broken_links_are_found(tmp_path):
    page = tmp_path / "page.md"
    page.write_text(
        "# C++: `a.b`\n## Twice\n## Twice\n```sh\n# comment\n```\n"
        "[`a`](#c-ab) [b](page.md#twice-1) `f[0](x)` [c](https://example.com/)\n"
        "[d](other.md) [e](#comment) [f](page.md#twice-2)\n\n[g]: gone.md\n"
    )
    assert list(broken_links(page)) == ["other.md", "#comment", "page.md#twice-2", "gone.md"]
