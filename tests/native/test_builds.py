"""The contract on other builds of the C++ code: sanitised, for Arm under qemu, and with stand-in instructions."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from indexcache.backends import cpu, native
from indexcache.contract import CASES, Target
from llama import ggufs
from remote import Remote

pytestmark = pytest.mark.builds

HERE = Path(__file__).parent
OPTIONS = {
    "sanitised": [
        "-DCMAKE_CXX_FLAGS=-O1 -g1 -fsanitize=address,undefined,float-cast-overflow -fno-sanitize-recover=all"
    ],
    "stand-ins": [f"-DCMAKE_CXX_FLAGS=-O2 -w -include '{HERE / 'stand_ins.h'}'"],
    "arm": [
        "-DCMAKE_BUILD_TYPE=Release",
        "-DCMAKE_SYSTEM_NAME=Linux",
        "-DCMAKE_SYSTEM_PROCESSOR=aarch64",
        "-DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++",
    ],
}
HOST = list(native.library().instruction_sets)
X86 = ("avx2", "avx2_vnni", "avx512", "avx512_vnni", "avx512_bf16")
STAND_INS = {"avx2_vnni": "avx2", "avx512_bf16": "avx512_vnni"}  # and the set that each runs on
VARIANTS = [
    *(("sanitised", name) for name in HOST if name in ("portable", "avx2", HOST[-1])),  # one of each vector width
    *(("stand-ins", name) for name, base in STAND_INS.items() if base in HOST and name not in HOST),
    *(("arm", name) for name in ("neon", "neon_dot", "neon_bf16")),
]


@pytest.fixture(scope="session")
def build_folder(tmp_path_factory):
    root = tmp_path_factory.mktemp("builds")

    def build_folder(build):
        folder = root / build
        if build == "arm" and not (shutil.which("qemu-aarch64") and shutil.which("aarch64-linux-gnu-g++")):
            pytest.fail("install qemu-user and g++-aarch64-linux-gnu")
        if not folder.exists():
            left_out = [f"-DIC_HAS_{name}=0" for name in X86 if (build, name) not in VARIANTS]
            subprocess.run(["cmake", "-S", HERE, "-B", folder, *OPTIONS[build], *left_out], check=True)
            subprocess.run(["cmake", "--build", folder, "--parallel", str(torch.get_num_threads())], check=True)
        return folder

    return build_folder


@pytest.fixture(scope="session")
def start(build_folder):
    def start(build, model="max"):
        folder = build_folder(build)
        emulator = ["qemu-aarch64", "-cpu", model, "-L", "/usr/aarch64-linux-gnu"] if build == "arm" else []
        return Remote([*emulator, folder / "driver", folder / "kernels" / "libindexcache.so"])

    return start


@pytest.fixture(params=VARIANTS, ids="-".join)
def remote_target(request, start, monkeypatch):
    build, name = request.param
    remote = start(build)
    remote.take_over(monkeypatch, name)
    yield Target("cpu", torch.device("cpu"), emulated=build == "arm")
    remote.close()
    assert remote.calls or "empty" in request.node.name


@pytest.mark.parametrize("name", CASES)
def test_contract(remote_target, name):
    CASES[name](remote_target)


@pytest.mark.parametrize(("model", "best"), [("cortex-a53", "neon"), ("neoverse-n1", "neon_dot"), ("max", "neon_bf16")])
def test_each_arm_cpu_gets_the_best_set_that_it_runs(start, model, best):
    remote = start("arm", model)
    remote.close()
    assert [name for name, supported in remote.supported.items() if supported][-1] == best


def test_the_sanitiser_sees_an_overrun(start, monkeypatch, capfd):
    start("sanitised").take_over(monkeypatch, "portable")
    with pytest.raises(AssertionError, match="driver stopped"):
        cpu.topk(torch.ones(1, 2, 9), None, None, False, 0, torch.empty(1, 1, 4, dtype=torch.int32))
    assert "heap-buffer-overflow" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("architecture", "cache"), [("glm-dsa", "q8_0"), ("deepseek4", "bf16"), ("qwen4exp", "f16"), ("gpt-oss", "f16")]
)
def test_the_sanitised_plug_in_runs_in_llama_cpp(build_folder, tmp_path, architecture, cache):
    runtimes = [
        subprocess.check_output(["cc", f"-print-file-name={x}.so"], text=True) for x in ("libasan", "libstdc++")
    ]
    variables = {
        "LD_PRELOAD": ":".join(
            [*map(str.strip, runtimes), f"{build_folder('sanitised')}/kernels/libindexcache-ggml.so"]
        ),
        "ASAN_OPTIONS": "detect_leaks=0",  # Python leaves much behind
        "INDEXCACHE_LLAMA_PATTERN": "FS",
        "INDEXCACHE_LLAMA_TOP_K": "24",
    }
    model = ggufs.write(tmp_path / f"{architecture}.gguf", architecture, 2)
    command = [sys.executable, HERE.parent / "llama/scenes.py", model, cache]
    done = subprocess.run(command, env=os.environ | variables, capture_output=True, text=True)
    kind = "dense" if architecture == "gpt-oss" else "sparse"
    serving = f"indexcache: serving 2 of 2 {kind} layers on the CPU, pattern FS, k=24\n"
    assert (done.returncode, done.stderr) == (0, serving)
