"""The simulator defines Metal's address spaces away, so clang checks them."""

import os
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from indexcache.backends import metal

pytestmark = pytest.mark.builds


def errors(source):
    if not shutil.which("clang") and not os.environ.get("CI"):
        pytest.skip("clang is not installed")
    # In C++ a local array cannot have an address space, but what a pointer points to can.
    source = re.sub(r"^  (threadgroup \w+) (\w+)\[.*?\];", r"  \1* \2;", source, flags=re.M)
    language = ["-xc++", "-std=c++14", "-target", "arm64-apple-macos", "-nostdinc++", "-Wno-unknown-attributes"]
    command = ["clang", *language, "-fsyntax-only", "-I", Path(__file__).parents[1] / "metal/address_spaces", "-"]
    result = subprocess.run(command, input=source, text=True, capture_output=True)
    return result.stderr if result.returncode else None


def test_every_pointer_is_in_its_address_space():
    assert errors(metal.source()) is None


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("threadgroup float* mine = logits + head", "device float* mine = logits + head"),
        ("sum_lanes(device const float* wide", "sum_lanes(threadgroup const float* wide"),
        ("inline float read_scale(device const uchar* at)", "inline float read_scale(const uchar* at)"),
        (
            "constant Keys& keys = call.keys;\n  const long row = block.y",
            "thread const Keys& keys = call.keys;\n  const long row = block.y",
        ),
    ],
)
def test_a_planted_pointer_is_caught(right, wrong):
    assert metal.source().count(right) == 1
    assert re.search(
        "address space|cannot initialize a variable of type 'device", errors(metal.source().replace(right, wrong))
    )
