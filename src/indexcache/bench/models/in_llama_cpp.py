"""llama.cpp with the plug-in beside stock, in one process and on the same GGUF."""

import contextlib
import ctypes
import dataclasses
import functools
import itertools
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import llama_cpp as llama
import numpy as np
import torch

from indexcache.bench.harness import OURS, Result, Setting
from indexcache.bench.models import random_gguf
from indexcache.bench.models.llama_context import GgufContext, op_of
from indexcache.bench.models.random_gguf import LatentSizes
from indexcache.engines.llama_cpp import patch

STOCK = "stock llama.cpp"
_BATCH = 128  # with 8 of 64 experts, each then has as many tokens as in GLM-5's batch of 512
_UNTILED = 63  # from 64 queries up, stock uses a tiled attention that is slower at long contexts
_TOY = LatentSizes(width=64, heads=2, q_rank=32, nope=32, value=32, top_k=64, mlp=32, experts=2, used=2)
# Once it has repacked a quantised attn_k_b for AMX, stock llama.cpp has no kernel for that product, and aborts.
_Context = functools.partial(GgufContext, repack=not torch.cpu._is_amx_tile_supported())


@dataclasses.dataclass(frozen=True)
class _Contender:
    options: dict[str, Any] | None  # of `patch`, or None for stock
    batch: int = 512  # -ub


def glm5(setting: Setting) -> Iterator[Result]:
    lengths = [256] if setting.quick else [max(setting.tokens, 256)] if setting.tokens else [256, 8192, 32768, 131072]
    sizes = _TOY if setting.quick else LatentSizes()
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        layer = _write(folder / "layer.gguf", sizes, 1)
        contenders = {
            OURS: _Contender({}),
            STOCK: _Contender(None),
            f"{STOCK}, -ub {_UNTILED}": _Contender(None, _UNTILED),
        }
        for length, state in _filled_caches(folder, 1, lengths):
            yield from _compare("a GLM-5 layer", layer, contenders, length, state, by_op=length > sizes.top_k)

        four = _write(folder / "four.gguf", dataclasses.replace(sizes, experts=sizes.used), 4)
        contenders = {OURS: _Contender({"pattern": "FSSS"}), f"{OURS}, FFFF": _Contender({})}
        for length, state in _filled_caches(folder, 4, [min(max(lengths), 32768)]):
            yield from _compare("four GLM-5 layers, FSSS", four, contenders, length, state)

        keys, shapes = random_gguf.dense_model(2 if setting.quick else 30)
        dense = random_gguf.write(folder / "dense.gguf", "llama", keys, shapes, quantized=True)
        with _Context(dense) as context:
            context.decode(_tokens(256 - _BATCH))
            state = context.save()
        yield from _compare(
            "a model that is not served", dense, {OURS: _Contender({}), STOCK: _Contender(None)}, 256, state
        )


def _write(path: Path, sizes: LatentSizes, layers: int) -> Path:
    return random_gguf.write(path, "glm-dsa", *random_gguf.latent_model(sizes, layers), quantized=True)


def _tokens(count: int) -> list[int]:
    return torch.randint(random_gguf.VOCABULARY, (count,)).tolist()


def _filled_caches(folder: Path, layers: int, lengths: list[int]) -> Iterator[tuple[int, Any]]:
    """States that lack one batch of each length. A toy with the same caches fills them, or it would take hours."""
    toy = _write(folder / "toy.gguf", dataclasses.replace(_TOY, heads=1, index_heads=1), layers)
    with patch("F".ljust(layers, "S")), _Context(toy, torch.get_num_threads(), n_ctx=max(lengths)) as context:
        for length in lengths:
            while missing := length - _BATCH - context.length():
                context.decode(_tokens(min(missing, 512)))
            yield length, context.save()


def _compare(
    work: str, path: Path, contenders: dict[str, _Contender], length: int, state: Any, by_op: bool = False
) -> Iterator[Result]:
    for threads, is_prefill in itertools.product(sorted({1, torch.get_num_threads()}), (False, True)):
        racing = {name: x for name, x in contenders.items() if is_prefill or x.batch > _UNTILED}
        rounds = 15 if not is_prefill else 1 if length > 32768 else 3
        seconds, logits = _race(path, racing, threads, length, state, _BATCH if is_prefill else 1, rounds, by_op)
        shape = f"{'prefill' if is_prefill else 'decode'}, a token at {length}, {threads} thread{'s' * (threads > 1)}"
        for part, times in seconds.items():
            result = Result(
                f"llama.cpp, {work}{part}", shape, {name: statistics.median(x) for name, x in times.items()}
            )
            if not part and STOCK in logits:
                result.errors[OURS] = float(
                    np.linalg.norm(logits[OURS] - logits[STOCK]) / np.linalg.norm(logits[STOCK])
                )
            yield result


def _race(
    path: Path,
    contenders: dict[str, _Contender],
    threads: int,
    length: int,
    state: Any,
    count: int,
    rounds: int,
    by_op: bool,
) -> tuple[dict[str, dict[str, list[float]]], dict[str, Any]]:
    """The seconds for a token, by part, contender and round, and each contender's last logits."""
    seconds: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
    stopwatch, logits = _Stopwatch(), {}
    with contextlib.ExitStack() as stack:
        contexts = {}
        # A handle serves the contexts that are made until the next one is, so stock's are made under a removed one.
        for name, contender in contenders.items():
            handle = stack.enter_context(patch(**contender.options or {}))
            if contender.options is None:
                handle.remove()
            parameters = {"cb_eval": stopwatch.callback} if by_op else {}
            context = stack.enter_context(_Context(path, threads, n_ctx=length, n_ubatch=contender.batch, **parameters))
            context.decode([0])  # which brings the weights into memory
            context.restore(state)
            contexts[name] = context

        for number in range(rounds):
            tokens = _tokens(count)
            for name, context in list(contexts.items())[:: -1 if number % 2 else 1]:  # the first must wake the threads
                # Only whole batches of the size that the contender is named for.
                mine = tokens[: count // _UNTILED * _UNTILED] if contenders[name].batch == _UNTILED else tokens
                start = context.length()
                stopwatch.reset()
                logits[name] = context.decode(mine, logits=len(mine))  # or the last layer's experts see one token
                for part, total in stopwatch.parts().items():
                    seconds[part][name].append(total / len(mine))
                context.crop(start)
    return seconds, logits


class _Stopwatch:
    """Times the two sparse ops through llama.cpp's eval callback. The indexer's weights are scaled just before it."""

    def __init__(self) -> None:
        self.callback = llama.ggml_backend_sched_eval_callback(self._see)
        self.reset()

    def reset(self) -> None:
        self._until: dict[str, float] = defaultdict(float)
        self._started = self._last = time.perf_counter()

    def parts(self) -> dict[str, float]:
        ops = {": select": self._until["TOP_K"], ": attention": self._until["FLASH_ATTN_EXT"]}
        return {"": time.perf_counter() - self._started} | {name: total for name, total in ops.items() if total}

    def _see(self, node: ctypes.c_void_p, is_asking: bool, _: object) -> bool:
        if is_asking:
            return op_of(node) in ("SCALE", "TOP_K", "FLASH_ATTN_EXT")
        now = time.perf_counter()
        self._until[op_of(node)] += now - self._last
        self._last = now
        return True
