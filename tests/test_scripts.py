"""The scripts install only when they have to. They run in a small checkout, with a Python that stands in for pip."""

import os
import shutil
import subprocess
from pathlib import Path

import pytest

RECORD = "lib/python3.11/site-packages/indexcache-0.1.0.dist-info"
PYTHON = f"""#!/bin/sh
home=$(dirname "$0")/..
case "$*" in
  *--editable*)
    echo "$*" >>"$home/installs"
    [ ! -e "$home/broken" ] || exit 1
    mkdir -p "$home/{RECORD}"
    echo editable >"$home/{RECORD}/direct_url.json" ;;
  *sysconfig*) echo "$home/lib" ;;
esac
"""


@pytest.fixture
def root(tmp_path):
    root = tmp_path / "a checkout"
    shutil.copytree(Path(__file__).parents[1] / "scripts", root / "scripts")
    files = dict.fromkeys(["CMakeLists.txt", "pyproject.toml", "csrc/simd/a.h", "src/indexcache/a.py"], "")
    files |= {f".venv/bin/{name}": PYTHON for name in ("python", "pip", "indexcache", "vllm")}
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(content)
        (root / name).chmod(0o755)
    (root / ".venv/newest").mkdir()
    return root


def installs(root, script, *arguments):
    """Whether running the script installs the checkout."""
    log = root / ".venv/installs"
    log.unlink(missing_ok=True)
    environment = {"PATH": os.environ["PATH"], "INDEXCACHE_VLLM_ENV": str(root / ".venv")}
    subprocess.run([root / "scripts" / script, *arguments], env=environment, check=True)
    return log.exists()


@pytest.mark.parametrize(
    ("scripts", "wanted"),
    [
        (["demo", "demo", "test", "demo", "test"], [True, False, True, False, False]),
        (["test", "demo", "test"], [True, False, False]),
        (["setup-vllm", "setup-vllm"], [True, False]),
    ],
)
def test_only_a_new_extra_installs_again(root, scripts, wanted):
    assert [installs(root, script) for script in scripts] == wanted


def test_extras_add_up(root):
    found = [installs(root, "setup", extras) for extras in ("triton", "datasets", "datasets,triton", "triton,lint")]
    assert found == [True, True, False, True]


@pytest.mark.parametrize("script", ["test", "setup-vllm"])
def test_what_the_build_reads_installs_again(root, script):
    installs(root, script)
    for name in ("CMakeLists.txt", "pyproject.toml", "csrc/simd/a.h", "csrc/new.cpp", "src/indexcache/new.py"):
        (root / name).write_text("changed")
        assert [installs(root, script), installs(root, script)] == [True, False], name
    (root / "src/indexcache/a.py").write_text("changed")
    assert not installs(root, script)


def test_an_uninstalled_package_is_installed_again(root):
    installs(root, "demo")
    shutil.rmtree(root / ".venv" / RECORD)
    assert installs(root, "demo")


def test_a_failed_install_is_tried_again(root):
    (root / ".venv/broken").touch()
    with pytest.raises(subprocess.CalledProcessError):
        installs(root, "demo")
    (root / ".venv/broken").unlink()
    assert installs(root, "demo")
