"""The ways into another process, and staying out of a ggml that differs from the one that the plug-in knows."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from indexcache.calibrate.auto import DENSE_TOP_K
from indexcache.engines.llama_cpp import plug_in_path

pytestmark = pytest.mark.llama
llama = pytest.importorskip("llama_cpp")

SERVING = "indexcache: serving 2 of 2 sparse layers on the CPU, pattern {}\n"
DECODE = """
import sys, pathlib, llama_cpp
from indexcache.bench.models.llama_context import GgufContext
{}
with GgufContext(pathlib.Path(sys.argv[1]), n_ctx=256) as context:
    context.decode(list(range(100)))
assert "torch" not in sys.modules
print("decoded")
"""


def run(command, **variables):
    return subprocess.run(list(map(str, command)), env=os.environ | variables, capture_output=True, text=True)


def program(path, first=""):
    return [sys.executable, "-c", DECODE.format(first), path]


def test_the_command_reaches_a_program_that_never_looks_for_plug_ins(model):
    assert run(program(model("glm-dsa", 2)), GGML_BACKEND_PATH=str(plug_in_path())).stderr == ""
    done = run([sys.executable, "-m", "indexcache", "llama", "--pattern", "fs", "--", *program(model("glm-dsa", 2))])
    assert (done.stdout, done.stderr) == ("decoded\n", SERVING.format("FS"))


def test_a_dense_model_that_was_declined_once_is_not_taken_for_a_draft(model):
    slow = "with GgufContext(pathlib.Path(sys.argv[1]), flash_attn_type=0) as context: context.decode([1])"
    variables = {"LD_PRELOAD": str(plug_in_path()), "INDEXCACHE_LLAMA_PATTERN": "FS"}
    declined, served = run(program(model("llama", 2), slow), **variables).stderr.splitlines()
    assert "flash attention is off" in declined
    assert served.endswith(f"2 dense layers on the CPU, pattern FS, k={DENSE_TOP_K}")


def test_ggmls_own_loader_takes_a_copy_of_the_two_libraries(model, tmp_path):
    for name in ("libindexcache.so", "libindexcache-ggml.so"):
        shutil.copy(plug_in_path().with_name(name), tmp_path)
    command = program(model("glm-dsa", 2), "llama_cpp.llama_cpp._lib.ggml_backend_load_all()")
    done = run(command, GGML_BACKEND_PATH=str(tmp_path / name), INDEXCACHE_LLAMA_PATTERN=" f s\r")
    assert "loaded indexcache backend" in done.stderr
    assert done.stderr.endswith(SERVING.format("FS"))


@pytest.mark.parametrize(
    ("variable", "value", "cause"),
    [
        ("PATTERN", "FSS", "length 3, but the model has 2"),
        ("PATTERN", "SF", "starting with F"),
        ("TOP_K", "6", "a multiple of 4"),
        ("FREQ", "two", "a positive integer"),
    ],
)
def test_a_refusal_ends_the_program_before_it_reads_a_token(model, variable, value, cause):
    variables = {"LD_PRELOAD": str(plug_in_path()), f"INDEXCACHE_LLAMA_{variable}": value}
    done = run(program(model("qwen4exp", 2)), **variables)
    assert (done.returncode, done.stdout) == (1, "")
    assert cause in done.stderr


# Each stands in for a function of ggml's, as a later release might change it.
CHANGES = {
    "other answers": """
        int ggml_backend_graph_compute_async(void* backend, void* graph) {
          int status = REAL(ggml_backend_graph_compute_async)(backend, graph);
          void* last = graph ? ggml_graph_node(graph, -1) : 0;
          if (last && !strcmp(ggml_op_desc(last), "FLASH_ATTN_EXT")) ggml_set_zero(last);
          return status;
        }""",
    "other nodes": "void* ggml_flash_attn_ext(void* c, void* q, void* k, void* v, void* m, float s, float b, float l)"
    " { return REAL(ggml_flash_attn_ext)(c, q, k, v, m, s, b, 30); }",
    "tensors have another layout": "void ggml_set_output(void* t) {}",
    "graphs have another layout": "int ggml_graph_n_nodes(void* g) { return -1; }",
    "types have other numbers": 'const char* ggml_type_name(int type) { return "q4_0"; }',
}
PRELUDE = """
#define _GNU_SOURCE
#include <dlfcn.h>
#include <string.h>
#define REAL(name) ((__typeof__(name)*)dlsym(RTLD_NEXT, #name))
const char* ggml_op_desc(void*);
void *ggml_graph_node(void*, int), *ggml_set_zero(void*);
"""


@pytest.mark.parametrize("cause", CHANGES)
def test_it_stays_out_of_a_changed_ggml_and_says_why(model, tmp_path, cause):
    changed, real = tmp_path / "changed.so", Path(llama.llama_cpp._lib._name)
    linking = ["-Wl,--no-as-needed", real, real.with_name("libggml-base.so"), f"-Wl,-rpath,{real.parent}"]
    compile = ["cc", "-shared", "-fPIC", "-o", changed, "-x", "c", "-", "-x", "none", *linking]
    subprocess.run(compile, input=PRELUDE + CHANGES[cause], text=True, check=True)
    attach = f"import ctypes; llama_cpp.llama_cpp._lib = ctypes.CDLL({str(changed)!r})\n"
    done = run(program(model("glm-dsa", 2), attach + "from indexcache.engines.llama_cpp import patch; patch()"))
    assert done.stdout == "decoded\n"
    assert "the plug-in stays out" in done.stderr
    assert cause in done.stderr
    assert "serving" not in done.stderr


def test_the_benchmark_runs():
    done = run([sys.executable, "-m", "indexcache", "bench", "--only", "llama-cpp", "--quick"])
    assert done.returncode == 0, done.stderr
    assert all(part in done.stdout for part in ("layer: select", "layer: attention", "FSSS", "not served"))
