"""Loading the C++ kernels, choosing their instruction set, and calling them. The other side is csrc/api.cpp."""

import ctypes
import functools
import os
import struct
import threading
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

import indexcache

ABI_VERSION = 6
ISA_VARIABLE = "INDEXCACHE_CPU_ISA"
DTYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int32: 3, torch.int64: 4, torch.uint8: 5}

_FILE = "libindexcache.so"
# ic::Tensor for each number of axes: address, dtype, four sizes and four strides.
_LAYOUTS = {axes: struct.Struct(f"=Qq{axes}q{32 - 8 * axes}x{axes}q{32 - 8 * axes}x") for axes in (1, 2, 3, 4)}
_ABSENT = bytes(_LAYOUTS[4].size)
# Those of IC_OP in csrc/entry.h: the packed call, instruction set, threads, host, scratch and its capacity.
_OP_ARGUMENTS = [ctypes.c_char_p, ctypes.c_int64, ctypes.c_int64, ctypes.c_void_p, ctypes.c_void_p, ctypes.c_int64]
_THREADS_FAILED, _TOO_LARGE = -1, -2  # what an op returns in place of a size
_KEPT_SCRATCH = 4 << 20  # a calling thread keeps up to this much, which spares a decode step its allocations


@dataclass(frozen=True)
class Library:
    functions: ctypes.CDLL
    instruction_sets: dict[str, int]  # those that this CPU runs, slowest first
    parallel_for: int | None  # the address of torch's, if it exports one


class _Host(ctypes.Structure):
    """ic::Host in csrc/host.h."""

    _fields_ = tuple(
        (name, ctypes.c_void_p) for name in ("parallel_for", "release_gil", "acquire_gil", "check_signals")
    )


class _Scratch(NamedTuple):
    owner: Tensor | None = None
    address: int = 0
    capacity: int = 0


_NO_SCRATCH = _Scratch()


class _Thread(threading.local):
    host: "ctypes._CArgObject | None" = None
    scratch = _NO_SCRATCH


_thread = _Thread()


@functools.cache
def load() -> Library | str:
    """The library, or the reason why there is none."""
    # An editable install keeps built files in a second folder of the package.
    paths = [path for folder in indexcache.__path__ if (path := Path(folder, _FILE)).exists()]
    if not paths:
        return f"{_FILE} was not built; reinstall indexcache with GCC or Clang"
    try:
        functions = ctypes.PyDLL(str(paths[0]))  # an op releases the GIL itself, and may return with an exception set
    except OSError as error:
        return f"{_FILE} does not load: {error}"
    if functions.ic_abi_version() != ABI_VERSION:
        return f"{paths[0]} was built from another version; reinstall indexcache"

    integer, pointer = ctypes.c_int64, ctypes.c_void_p
    functions.ic_isa_name.restype = ctypes.c_char_p
    functions.ic_isa_name.argtypes = functions.ic_isa_supported.argtypes = [integer]
    sets = {
        functions.ic_isa_name(number).decode(): number
        for number in range(functions.ic_isa_count())
        if functions.ic_isa_supported(number)
    }
    parallel_for = getattr(ctypes.CDLL(torch._C.__file__), "torch_parallel_for", None)
    return Library(functions, sets, parallel_for and ctypes.cast(parallel_for, pointer).value)


def library() -> Library:
    loaded = load()
    if isinstance(loaded, str):
        raise RuntimeError(loaded)
    return loaded


def instruction_set() -> str:
    """The one that the environment names, or else the fastest that this CPU runs."""
    sets = library().instruction_sets
    name = os.environ.get(ISA_VARIABLE, "").strip().lower().replace("-", "_") or next(reversed(sets))
    if name not in sets:
        raise ValueError(f"{ISA_VARIABLE} is {name!r}, but this CPU and build offer {', '.join(sets)}")
    return name


def describe(*tensors: Tensor | None) -> bytes:
    """The tensors as consecutive ic::Tensor structs. The caller keeps them alive."""
    packed = b""
    for x in tensors:
        packed += _ABSENT if x is None else _LAYOUTS[x.dim()].pack(x.data_ptr(), DTYPES[x.dtype], *x.shape, *x.stride())
    return packed


def drop_scratch() -> None:
    """Frees the scratch that this thread has kept."""
    _thread.scratch = _NO_SCRATCH


def call(name: str, packed: bytes) -> None:
    """Runs an op on torch's threads, with scratch from torch's allocator. Ctrl-C stops it.

    So does any signal handler that raises. The op's outputs are then partly written.
    """
    loaded = library()
    op = getattr(loaded.functions, f"ic_{name}")
    if op.argtypes is None:
        op.restype, op.argtypes = ctypes.c_int64, _OP_ARGUMENTS
    host = _thread.host or _lend_host(loaded)
    arguments = packed, loaded.instruction_sets[instruction_set()], torch.get_num_threads(), host
    # A signal handler runs in the middle of an op, and may call another, which must not find the same scratch.
    kept, _thread.scratch = _thread.scratch, _NO_SCRATCH
    needed = op(*arguments, kept.address, kept.capacity)
    if needed > kept.capacity:
        owner = torch.empty(needed + 64, dtype=torch.uint8, device="cpu")
        fresh = _Scratch(owner, address=(owner.data_ptr() + 63) & ~63, capacity=needed)
        kept = fresh if needed <= _KEPT_SCRATCH else kept
        needed = op(*arguments, fresh.address, fresh.capacity)
    _thread.scratch = kept
    if needed == _TOO_LARGE:
        raise ValueError(f"the inputs of {name} are too large: its scratch memory could not be addressed")
    if needed == _THREADS_FAILED:
        raise RuntimeError(f"torch could not run the threads of {name}")


def _lend_host(loaded: Library) -> "ctypes._CArgObject":
    """This thread's ic::Host. Only the main thread runs signal handlers."""
    python = ctypes.pythonapi
    functions = [python.PyEval_SaveThread, python.PyEval_RestoreThread]
    if threading.current_thread() is threading.main_thread():
        functions.append(python.PyErr_CheckSignals)
    addresses = (ctypes.cast(function, ctypes.c_void_p) for function in functions)
    _thread.host = ctypes.byref(_Host(loaded.parallel_for, *addresses))
    return _thread.host
