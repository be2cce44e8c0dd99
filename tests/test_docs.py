"""The manual's examples run, and its links lead somewhere."""

import doctest
import re
import runpy
import shlex
from pathlib import Path

import pytest

import indexcache
import tiny
from indexcache.cli import main
from indexcache.sample import DEMO_MODEL
from manual import ROOT, code_blocks

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]


def _given():
    return {"model": tiny.make_model("glm_moe_dsa"), "input_ids": tiny.make_tokens(1)}


def test_the_api_reference_is_that_of_the_docstrings():
    script = runpy.run_path(str(ROOT / "scripts/api_reference.py"))
    assert sorted(name for names in script["SECTIONS"].values() for name in names) == indexcache.__all__
    assert script["PAGE"].read_text() == script["page"](), "run scripts/api_reference.py"


@pytest.mark.parametrize("example", code_blocks("docs/reference/api.md", "pycon"), ids=lambda _: "")
def test_an_example_of_the_api_reference(example, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    failed, attempted = doctest.DocTestRunner().run(doctest.DocTestParser().get_doctest(example, _given(), "", "", 0))
    assert attempted > failed == 0


@pytest.mark.parametrize("name", ["caches", "drop-ins", "backends", "ops", "replay", "search"])
def test_the_examples_of_a_page_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks, names = code_blocks(f"docs/reference/{name}.md"), _given()
    assert blocks
    for block in blocks:
        exec(block, names)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["README.md", "docs/guide/dense.md", "docs/guide/dsa.md"])
def test_what_a_guide_says_to_type(name, tmp_path, monkeypatch):
    """On a tiny model, with k and the lengths scaled down to it. tests/llama runs llama.cpp, and test_chat.py chats."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr("indexcache.calibrate.auto.DENSE_TOP_K", 32)
    tiny.save_llama(tmp_path / DEMO_MODEL, max_position_embeddings=256)
    for text in ("LICENSE", "book.txt"):
        Path(text).write_text((ROOT / "LICENSE").read_text()[:200])
    scripts = [block for block in code_blocks(name) if DEMO_MODEL in block]
    lines = [line for block in code_blocks(name, "sh") for line in block.splitlines()]
    commands = [line for line in lines if re.match("indexcache (?!llama|chat)", line)]
    assert scripts or commands
    for script in scripts:
        exec(script, {})
    for command in commands:
        scaled = re.sub(r"--top-k \d+", "--top-k 32", re.sub(r"--context \d+", "--context 256", command))
        assert main(shlex.split(scaled, comments=True)[1:]) == 0, command


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links(page):
    for target, anchor in re.findall(r"\]\(([^)#:]*)(?:#([^)]*))?\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.is_file()
        if anchor:
            headings = re.findall(r"(?m)^#+ (.*)", linked.read_text())
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]
