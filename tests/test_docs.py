"""The manual's examples run, and its links lead somewhere."""

import doctest
import re
import runpy
from pathlib import Path

import pytest

import indexcache
import tiny

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def _blocks(page, language):
    return re.findall(rf"(?ms)^```{language}\n(.*?)^```", page.read_text())


def _given():
    return {"model": tiny.make_model("glm_moe_dsa"), "input_ids": tiny.make_tokens(1)}


def test_the_api_reference_is_that_of_the_docstrings():
    script = runpy.run_path(str(ROOT / "scripts/api_reference.py"))
    assert sorted(name for names in script["SECTIONS"].values() for name in names) == indexcache.__all__
    assert script["PAGE"].read_text() == script["page"](), "run scripts/api_reference.py"


@pytest.mark.parametrize("example", _blocks(ROOT / "docs/api.md", "pycon"), ids=lambda _: "")
def test_an_example_of_the_api_reference(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(example, _given(), "", "", 0))
    assert attempted > failed == 0


@pytest.mark.parametrize("name", ["caches", "drop-ins", "gpu", "models", "ops", "patterns", "replay", "search"])
def test_the_examples_of_a_page_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names = _blocks(ROOT / f"docs/{name}.md", "python"), _given()
    assert blocks
    for block in blocks:
        exec(block, names)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.is_file()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
