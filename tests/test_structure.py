"""The rules of docs/internals/architecture.md."""

import ast
import subprocess
import sys
from collections import Counter
from pathlib import Path

import pytest
import torch

import tiny
from indexcache import Pattern, families, patch, search
from indexcache.families.latent_family import LatentFamily

ROOT = Path(__file__).parents[1]


def test_imports_point_one_way():
    command = [sys.executable, "-c", "from importlinter.cli import lint_imports as run; exit(run(no_cache=True))"]
    result = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "3 kept" in result.stdout


def test_no_two_modules_or_classes_share_a_name():
    paths = list((ROOT / "src").rglob("*.py"))
    names = [path.name for path in paths if path.name != "__init__.py"]
    names += [x.name for path in paths for x in ast.parse(path.read_text()).body if isinstance(x, ast.ClassDef)]
    assert [name for name, count in Counter(names).items() if count > 1] == []


def _is_private(name):
    return name.startswith("_") and not name.endswith("__")


def _private_names(source):
    """Those that a module defines, and those that it takes from elsewhere."""
    defined, used = set(), set()
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
        elif isinstance(node, ast.Attribute):
            is_own = isinstance(node.ctx, ast.Store) and isinstance(node.value, ast.Name) and node.value.id == "self"
            (defined if is_own else used).add(node.attr)
        elif isinstance(node, ast.ImportFrom):
            used.update(alias.name for alias in node.names)
    return set(filter(_is_private, defined)), set(filter(_is_private, used - defined))


def test_no_module_reaches_into_anothers_private_names():
    assert _private_names("from a import _b\n_c = d._e + _c._c") == ({"_c"}, {"_b", "_e"})
    modules = {path: _private_names(path.read_text()) for path in (ROOT / "src").rglob("*.py")}
    ours = set().union(*(defined for defined, _ in modules.values()))
    assert {path: used & ours for path, (_, used) in modules.items() if used & ours} == {}


@pytest.mark.parametrize("name", [name for name, x in families.FAMILIES.items() if x.adapter == "latent"])
def test_only_its_own_file_and_the_registry_name_a_latent_family(name):
    naming = {path.relative_to(ROOT / "src/indexcache").parts[0] for path in _files_with(f'"{name}"')}
    assert naming <= {"families", "bench"}  # the benchmark builds a GLM-5


def _files_with(text):
    return [path for path in (ROOT / "src").rglob("*.py") if text in path.read_text()]


@torch.no_grad()
def test_a_new_latent_family_needs_only_a_class_and_the_registry(monkeypatch):
    class New(LatentFamily):
        model_type = "deepseek_v32"
        attention_class = "DeepseekV32Attention"
        index_rope_interleaved = False

    model, ids = tiny.make_model("deepseek_v32"), tiny.make_tokens()
    monkeypatch.delitem(families.FAMILIES, "deepseek_v32")
    with pytest.raises(ValueError, match="not supported"):
        patch(model)
    monkeypatch.setitem(families.FAMILIES, "deepseek_v32", New())
    pattern = search(model, [ids]).pattern
    assert pattern == Pattern("FSSS")
    patch(model, pattern)
    tiny.assert_close(model(ids).logits, tiny.share_by_hooks(tiny.make_model("deepseek_v32"), "FSSS")(ids).logits)
