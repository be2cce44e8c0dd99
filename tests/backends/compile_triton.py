"""Compiles what the launchers would run at production shapes, for architectures that need not be present.

python compile_triton.py ARCHITECTURE [WORD ...] [ARCHITECTURE [WORD ...] ...]

prints a line of JSON for each kernel of the calls whose names hold a WORD, or of all of them.
"""

import json
import math
import re
import subprocess
import sys
import tempfile

import triton
from production_calls import CALLS
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import create_function_from_signature

from indexcache.backends.triton.runtime import Plan

# The multiply-adds of one instruction for each warp, by the shape in its name. Four warps share a GMMA.
_SHAPES = {"16816": 16 * 8 * 16, "16832": 16 * 8 * 32, "1688": 16 * 8 * 8, "8816": 8 * 8 * 16}
# The sizes of the one product in each kernel's loop.
_PRODUCTS = {
    "score": ("KEYS", "BLOCK_HEADS", "WIDTH"),
    "weigh": ("KEYS", "BLOCK_HEADS", "WIDTH"),
    "combine": ("STEP", "BLOCK_HEADS", "WIDTH"),
}


def compile_launch(target, plan, arguments):
    """Specialises the arguments as a real launch does, since alignment changes the code."""
    kernel, backend = plan.kernel, make_backend(target)
    bind = create_function_from_signature(kernel.signature, kernel.params, backend)
    options, signature, constants, attributes = kernel._pack_args(
        backend, plan.options, *bind(*arguments, **plan.options)
    )[:4]
    return triton.compile(ASTSource(kernel, signature, constants, attributes), target=target, options=vars(options))


def amd_figures(built):
    code = built.asm["amdgcn"]
    spilled, registers = (int(re.search(rf"\.{x}: +(\d+)", code)[1]) for x in ("vgpr_spill_count", "vgpr_count"))
    return {"spilled": spilled, "registers": registers, "matrix": sorted(set(re.findall(r"v_mfma\w+", code)))}


def nvidia_figures(built, plan):
    with tempfile.NamedTemporaryFile() as file:
        file.write(built.asm["cubin"])
        file.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", "-sass", file.name]
        listing = subprocess.check_output(command, text=True, stderr=subprocess.DEVNULL)
    spilled, registers = (int(re.search(rf"{x}:(\d+)", listing)[1]) for x in ("STACK", "REG"))
    code = {int(at, 16): text for at, text in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?);", listing)}
    matrix = {
        at: text.split()[0] for at, text in code.items() if re.match(r"\w*MMA\b", text) and "gdesc[URZ]" not in text
    }
    figures = {"spilled": spilled, "registers": registers, "matrix": sorted(set(matrix.values()))}
    figures["atomics"] = len(re.findall(r"\b(atom|red)\.", built.asm["ptx"]))
    if matrix and plan.kernel.__name__ in _PRODUCTS and all(map(multiply_adds, matrix.values())):
        needed = math.prod(plan.options[name] for name in _PRODUCTS[plan.kernel.__name__])
        done = plan.options["num_warps"] * sum(map(multiply_adds, matrix.values()))
        loop = innermost_loop(code, min(matrix), max(matrix))
        figures |= {"matrix_count": len(matrix), "of_need": done / needed, "loop_length": len(loop)}
        # Whether the operands go straight to shared memory, ahead of their use.
        loads = {code[at].split()[0] for at in loop if code[at].startswith("LDG")}
        figures["prefetches"] = "LDGDEPBAR" in loads and not any(x.startswith("LDG.E.128") for x in loads)
    return figures


def multiply_adds(name):
    """0 for Blackwell's instructions, whose shape is not in their name."""
    if shape := re.search(r"GMMA\.(\d+)x(\d+)x(\d+)", name):
        return int(shape[1]) * int(shape[2]) * int(shape[3]) // 4
    return _SHAPES.get(name.partition(".")[2].partition(".")[0], 0)


def innermost_loop(code, first, last):
    """The addresses of the shortest loop that holds both of these."""
    jumps = ((int(to[1], 16), at) for at, text in code.items() if (to := re.match(r"BRA.*0x([0-9a-f]+)", text)))
    loops = [[at for at in code if start <= at <= end] for start, end in jumps if start <= first and last <= end]
    return min(loops, key=len, default=list(code))


def compile_calls(architecture, words):
    is_amd = architecture.startswith("gfx")
    target = GPUTarget("hip", architecture, 64) if is_amd else GPUTarget("cuda", int(architecture[3:]), 32)

    def report(plan, programs, like, *arguments):
        built = compile_launch(target, plan, arguments)
        if built.hash not in reported:  # a call in blocks launches its kernels again
            reported.add(built.hash)
            figures = amd_figures(built) if is_amd else nvidia_figures(built, plan)
            names = {"triton": triton.__version__, "architecture": architecture, "call": call}
            line = {**names, "kernel": plan.kernel.__name__, "shared": built.metadata.shared, **figures}
            print(json.dumps(line), flush=True)

    Plan.launch = report
    for call, run in CALLS.items():
        if not words or any(word in call for word in words):
            reported = set()
            run(architecture)


if __name__ == "__main__":
    requests = {}
    for argument in sys.argv[1:]:
        if argument.startswith(("sm_", "gfx")):
            words = requests.setdefault(argument, [])
        else:
            words.append(argument)
    for request in requests.items():
        compile_calls(*request)
