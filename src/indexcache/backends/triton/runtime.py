"""Launching a kernel, and the forms in which the kernels take their arguments."""

import functools
import warnings
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from indexcache.backends.interface import BuildError
from indexcache.cache.formats import FORMATS
from indexcache.cache.keys import Keys

TYPES = {
    torch.float32: tl.float32,
    torch.bfloat16: tl.bfloat16,
    torch.float16: tl.float16,
    torch.float8_e4m3fn: tl.float8e4nv,
    torch.int8: tl.int8,
}
SCRATCH_BYTES = 128 << 20  # for the scores of `select`, and for the weights of attention
_MAX_FIXED_PAGE = 256

Arguments = tuple[Any, ...]


class Plan:
    """A kernel with its compile-time constants. Launchers cache these, since they depend only on a model's sizes."""

    def __init__(
        self, kernel: Any, architecture: str, *, warps: int, stages: int = 1, fuse: bool = True, **constants: Any
    ) -> None:
        self.kernel = kernel
        self.options = {**constants, "num_warps": warps, "num_stages": stages, "enable_fp_fusion": fuse}
        if architecture.startswith("sm_"):
            # Left to itself, the assembler spills a few registers to fit one more block. A block may have 65,536.
            self.options["maxnreg"] = min(255, 2048 // warps)
        self._misses, self._failure = 0, ""  # the calls since the last that ran, and why

    def launch(self, programs: int, like: Tensor, *arguments: Any) -> None:
        """Runs on the device of `like`.

        A fault may pass, as when the device was full, but a build that fails may take seconds each time. So a kernel
        is tried again after 1, 2, 4, 8 and so on calls have gone without it.
        """
        if self._misses.bit_count() > 1 and not like.is_cpu:  # the interpreter builds nothing
            self._misses += 1
            raise BuildError(self._failure)
        run = self.kernel[(programs,)]
        try:
            if like.is_cpu:
                with warnings.catch_warnings():  # the interpreter's NumPy warns of the infinities that kernels rely on
                    warnings.simplefilter("ignore")
                    run(*arguments, **self.options)
            elif like.is_cuda and like.get_device() != torch.cuda.current_device():
                with torch.cuda.device(like.device):
                    run(*arguments, **self.options)
            else:
                run(*arguments, **self.options)
        except Exception as error:  # the compiler, the C compiler and the driver each raise types of their own
            self._misses += 1
            self._failure = BuildError.describe(f"Triton's {self.kernel.__name__} kernel", error)
            raise BuildError(self._failure) from error
        self._misses = 0


def probe(architecture: str, device: torch.device) -> None:
    """Builds, loads and launches the smallest of kernels, without waiting for the device."""
    out = torch.empty(1, dtype=torch.int32, device=device)
    Plan(trial, architecture, warps=1).launch(1, out, out)


@triton.jit
def trial(out):  # type: ignore[no-untyped-def]
    tl.store(out, 1)


def strided(tensor: Tensor | None) -> Arguments | None:
    """The address and the strides, as one argument."""
    return None if tensor is None else (tensor, *tensor.stride())


def growing_rows(tensor: Tensor) -> Arguments:
    """For [B,T,*], whose rows may grow with the context. key_loads.py says why their strides stay out of the tuple."""
    batch, query, column = tensor.stride()
    return (tensor, column), batch, query


class KeyLayout(NamedTuple):
    """What a kernel is compiled for, of its keys."""

    groups: int
    format: str | None
    scale_bytes: int
    page: int  # PAGE: a page's tokens if they are an engine's usual number, and otherwise 0


def cache_arguments(keys: Keys) -> tuple[KeyLayout, Arguments]:
    """The layout, and the `requests`, `pages`, `table`, `table_stride` and `length` of key_loads.py."""
    pages, table, requests, format = keys
    count, tokens, layout, strides = _describe_pages(pages.shape, pages.stride(), format, table is not None)
    if table is None:
        return layout, (None, (pages, *strides), None, 0, tokens)
    (rows, width), (row_stride, column_stride) = table.shape, table.stride()
    lookup = table, column_stride, 2 * rows + 1, 2 * count + 1, 2 * tokens + 1
    return layout, (strided(requests), (pages, *strides), lookup, row_stride, width * tokens)


def pages_argument(pages: Tensor, format: str | None = None) -> tuple[KeyLayout, Arguments]:
    """The layout, and the kernels' `pages` alone."""
    _, _, layout, strides = _describe_pages(pages.shape, pages.stride(), format, False)
    return layout, (pages, *strides)


@functools.lru_cache(256)
def _describe_pages(
    shape: torch.Size, strides: tuple[int, ...], format: str | None, has_table: bool
) -> tuple[int, int, KeyLayout, tuple[int, ...]]:
    """Their number, their tokens, their layout and their four strides."""
    count, tokens = shape[:2]
    page = tokens if has_table and tokens <= _MAX_FIXED_PAGE and tokens.bit_count() == 1 else 0
    if format is not None:
        scale_bytes = FORMATS[format].scale_bytes(FORMATS[format].head_dim(shape[2]))
        return count, tokens, KeyLayout(1, format, scale_bytes, page), (strides[0], shape[2] - scale_bytes, 0, 1)
    groups, group_stride = (shape[2], strides[2]) if len(shape) == 4 else (1, 0)
    return count, tokens, KeyLayout(groups, None, 0, page), (strides[0], strides[1], group_stride, strides[-1])


def power_of_two(size: int, minimum: int = 16) -> int:
    return max(minimum, 1 << (size - 1).bit_length())
