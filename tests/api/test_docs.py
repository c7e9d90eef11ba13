"""The manual's examples run, its links resolve, and it covers every public name."""

import re
import sys

import pytest
from support import ROOT, output_of

import tilewright as tw
from tilewright.primitives.core.trace import PRIMITIVES

PAGES = [ROOT / "README.md", ROOT / "benchmarks/README.md", *sorted(ROOT.glob("docs/*.md"))]


@pytest.mark.parametrize(
    "page", [p for p in PAGES if "```python" in p.read_text()], ids=lambda p: p.name
)
def test_each_pages_examples_run_and_produce_a_checked_kernel(page, tmp_path, monkeypatch, request):
    monkeypatch.chdir(tmp_path)
    for sweep in re.findall(r"```toml\n(.*?)```", page.read_text(), re.DOTALL):
        (tmp_path / "sweep.toml").write_text(sweep)
    examples = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    text = "\n".join([*examples, "assert kernel.is_checked"])
    if "import torch" in text:
        output_of(sys.executable, "-c", text, env=request.getfixturevalue("extras"))
    else:
        exec(text, {})


def test_every_public_name_and_primitive_is_documented():
    reference, guide = (
        (ROOT / f"docs/{name}.md").read_text() for name in ("reference", "scheduling")
    )
    assert [name for name in tw.__all__ if f"`{name}" not in reference] == []
    assert [name for name in PRIMITIVES - {"enter_postproc"} if f"`{name}`" not in guide] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda p: str(p.relative_to(ROOT)))
def test_links_point_to_existing_files_and_headings(page):
    for file, anchor in re.findall(r"\]\((?!https:)([^)#]+)#?([^)]*)\)", page.read_text()):
        assert (page.parent / file).exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", (page.parent / file).read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", h).lower().replace(" ", "-") for h in headings]


def test_the_files_that_the_architecture_page_names_exist():
    paths = re.findall(r"`(\w+/[\w/]+\.\w+)`", (ROOT / "docs/architecture.md").read_text())
    assert len(paths) > 20
    assert [path for path in paths if not (ROOT / path).exists()] == []
