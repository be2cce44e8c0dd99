import os
import subprocess
import sys

import pytest
import torch
from huggingface_hub import constants

import metal_simulator
from indexcache.backends import native
from indexcache.contract import Target

if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"  # read when Triton is imported

INSTRUCTION_SETS = list(native.library().instruction_sets)  # tests/native runs the others in emulation


def pytest_pyfunc_call(pyfuncitem):
    """Gives a `fresh_heap` test its own process.

    Temporaries spread over the holes that earlier tests left in the heap, which can double the resident memory.
    """
    if not pyfuncitem.get_closest_marker("fresh_heap") or "HAS_FRESH_HEAP" in os.environ:
        return None
    command = [sys.executable, "-m", "pytest", "-q", "-m", "fresh_heap", "-p", "no:cacheprovider", pyfuncitem.nodeid]
    subprocess.run(command, cwd=pyfuncitem.config.rootpath, env={**os.environ, "HAS_FRESH_HEAP": "1"}, check=True)
    return True


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder(tmp_path_factory):
    """So that no trial is skipped for having passed under earlier code. Downloaded models stay where they are."""
    with pytest.MonkeyPatch.context() as patched:
        patched.setenv("HF_HOME", constants.HF_HOME)
        patched.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def _seeded():
    torch.manual_seed(0)


def _use(name, monkeypatch):
    monkeypatch.setenv(native.ISA_VARIABLE, name)
    return name


@pytest.fixture(params=INSTRUCTION_SETS)
def instruction_set(request, monkeypatch):
    return _use(request.param, monkeypatch)


@pytest.fixture
def triton_target(monkeypatch):
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        return Target("triton", torch.device("cuda"))
    import triton_interpreter

    triton_interpreter.take_over(monkeypatch)
    return Target("triton", torch.device("cpu"), emulated=True)


@pytest.fixture
def metal_target(monkeypatch):
    if torch.mps.is_available():
        return Target("metal", torch.device("mps"))
    metal_simulator.take_over(monkeypatch)
    return Target("metal", torch.device("cpu"), emulated=True)


@pytest.fixture(params=["triton", "metal"])
def gpu_target(request):
    """On the real device if there is one, and otherwise emulated."""
    return request.getfixturevalue(f"{request.param}_target")


@pytest.fixture(params=["reference", *INSTRUCTION_SETS])
def target(request, monkeypatch):
    """The reference, and the C++ kernels of every instruction set."""
    if request.param == "reference":
        return Target("reference", torch.device("cpu"))
    _use(request.param, monkeypatch)
    return Target("cpu", torch.device("cpu"))


@pytest.fixture
def native_calls(monkeypatch):
    """The names of the C++ ops that run."""
    calls, call = [], native.call
    monkeypatch.setattr(native, "call", lambda name, packed: (calls.append(name), call(name, packed))[1])
    return calls
