"""Stands in for torch.mps.compile_shader: builds Metal source with g++ over metal/metal_stdlib, for the CPU."""

import ctypes
import functools
import re
import subprocess
import tempfile
from pathlib import Path

import torch

from indexcache.backends import metal

THREADGROUP_BYTES = 32 << 10
_BUILT_INS = {
    "threadgroup_position_in_grid": "simulator::block",
    "simdgroup_index_in_threadgroup": "simulator::current / 32",
    "thread_index_in_simdgroup": "simulator::current % 32",
}


def take_over(monkeypatch, edit=str):
    """`edit` changes the source before it is built."""
    monkeypatch.setattr(metal, "DEVICE_TYPE", "cpu")
    monkeypatch.setattr(metal, "architecture", lambda device: "simulator")
    monkeypatch.setattr(metal, "_kernels", functools.cache(metal._kernels.__wrapped__))
    monkeypatch.setattr(torch.mps, "compile_shader", lambda source: _compile(edit(source)))


class _Library:
    def __init__(self, functions, buffers):
        self._functions, self._buffers = functions, buffers

    def __getattr__(self, name):
        def run(*arguments, threads, group_size):
            assert (len(arguments), threads[0] % group_size[0], group_size[1]) == (self._buffers[name], 0, 1)
            # As in torch, Python's integers arrive as int64 and its floats as float32.
            tensors = [x if isinstance(x, torch.Tensor) else torch.tensor(x) for x in arguments]
            addresses = (ctypes.c_void_p * len(tensors))(*(x.data_ptr() for x in tensors))
            groups = threads[0] // group_size[0], threads[1]
            assert getattr(self._functions, f"run_{name}")(addresses, *groups, group_size[0]), "threads diverged"

        return run


@functools.cache
def _compile(source):
    entries, buffers = [], {}
    for name, parameters, body in re.findall(r"^kernel void (\w+)\((.*?)\) \{\n(.*?)^\}", source, re.S | re.M):
        arguments = []
        for kind, attribute, number in re.findall(r"\s*([^,]+?) \w+ \[\[(\w+)(?:\((\d+)\))?\]\]", parameters):
            cast = f"*({kind[:-1]}*)" if kind.endswith("&") else f"({kind})"
            arguments.append(f"{cast}buffers[{number}]" if number else _BUILT_INS[attribute])
        buffers[name] = parameters.count("[[buffer")
        sizes = "".join(f" + sizeof({x}{y})" for x, y in re.findall(r"^  threadgroup (\w+) \w+(\[.*?\]);", body, re.M))
        entries.append(
            f"static_assert(0{sizes} <= {THREADGROUP_BYTES});\n"
            f'extern "C" int run_{name}(void** buffers, uint x, uint y, uint threads) {{\n'
            f"  return simulator::run(x, y, threads, [&] {{ ::{name}({', '.join(arguments)}); }});\n}}"
        )
    shared = r"  static \1 \2\3; static bool \2_shared = simulator::share(\2, sizeof \2);"
    code = re.sub(r"^  threadgroup (\w+) (\w+)(\[.*?\]);", shared, source, flags=re.M)
    with tempfile.TemporaryDirectory() as folder:
        flags = "-std=c++20 -O2 -shared -fPIC -ffp-contract=off -fno-strict-aliasing -fno-gnu-unique -Wno-attributes"
        command = ["g++", *flags.split(), "-I", Path(__file__).with_name("metal"), "-xc++", "-", "-o", f"{folder}/m.so"]
        subprocess.run(command, input="\n".join([code, *entries]).encode("ascii"), check=True)
        return _Library(ctypes.CDLL(f"{folder}/m.so"), buffers)
