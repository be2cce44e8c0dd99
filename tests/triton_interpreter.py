"""Makes Triton's interpreter quick, and its products independent of a row's place in a tile.

What ships runs with neither change in tests/backends/test_compiled.py.
"""

import numpy as np
from triton.runtime import interpreter

from indexcache.backends.triton import backward_lists, tile_sizes
from indexcache.backends.triton.candidates import Tile

# The interpreter's time goes on each step, whatever its size.
LARGE_TILES = tile_sizes.Tiles(
    scores=Tile(keys=512, heads=64, columns=128, warps=4, stages=1),
    grouped_scores=Tile(keys=512, heads=64, columns=128, warps=4, stages=1),
    logits=Tile(keys=512, heads=64, columns=256, warps=4, stages=1),
    values=Tile(keys=256, heads=64, columns=256, warps=4, stages=1),
    few_values=None,
    fp32=Tile(keys=256, heads=64, columns=256, warps=4, stages=1),
    sorted_together=1024,
    has_fp8=False,
    programs=4,
)


def take_over(monkeypatch):
    monkeypatch.setattr(interpreter.InterpreterBuilder, "create_dot", _dot_in_float64)
    monkeypatch.setattr(tile_sizes, "IN_USE", {"interpreter": LARGE_TILES})
    monkeypatch.setattr(backward_lists, "TILES", dict.fromkeys(backward_lists.TILES, (128, 64, 256)))
    monkeypatch.setattr(backward_lists, "ROWS_ADDED_TOGETHER", 128)
    _patch_once_a_launch(monkeypatch)


def _patch_once_a_launch(monkeypatch):
    """The interpreter patches the whole language again at every call of a helper, which is most of its time."""
    patched, patch, launch = set(), interpreter._patch_lang, interpreter.GridExecutor.__call__

    def patch_if_new(function):
        is_tritons = function.__module__.startswith("triton.")  # which see the language as another module
        if is_tritons not in patched:
            patched.add(is_tritons)
            return patch(function)

    def launch_afresh(executor, *arguments, **options):
        patched.clear()
        return launch(executor, *arguments, **options)

    monkeypatch.setattr(interpreter, "_patch_lang", patch_if_new)
    monkeypatch.setattr(interpreter.GridExecutor, "__call__", launch_afresh)


def _dot_in_float64(builder, a, b, total, *precision):
    """NumPy's order of addition depends on a row's place, which would show in fp32."""
    exact = a.data.astype(np.float64) @ b.data.astype(np.float64) + total.data
    return interpreter.TensorHandle(exact.astype(total.data.dtype), total.dtype.scalar)
