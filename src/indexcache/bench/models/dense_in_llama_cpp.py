"""Real dense models in Q8_0, in llama.cpp with the plug-in and without."""

import statistics
import tempfile
from collections.abc import Iterator
from pathlib import Path

import torch

from indexcache.bench.harness import OURS, Result, Setting, Turns
from indexcache.bench.models import converted_gguf, dense_prompts
from indexcache.bench.models.dense_prompts import RealModel
from indexcache.bench.models.in_llama_cpp import STOCK
from indexcache.bench.models.llama_context import GgufContext
from indexcache.calibrate.auto import DENSE_TOP_K
from indexcache.engines.llama_cpp import patch

_BATCH = 512  # llama.cpp's default
_SAMPLES = 4  # batches of a prompt that are timed, evenly through it


def smollm2(setting: Setting) -> Iterator[Result]:
    return _compare(setting, dense_prompts.SMOLLM2, [256, 8000])


def granite(setting: Setting) -> Iterator[Result]:
    """With the default k."""
    return _compare(setting, dense_prompts.GRANITE._replace(top_k=DENSE_TOP_K), [DENSE_TOP_K, 32000])


def _compare(setting: Setting, real: RealModel, lengths: list[int]) -> Iterator[Result]:
    lengths = [setting.tokens] if setting.tokens else lengths
    model, tokens = real.load(torch.float32)
    with tempfile.TemporaryDirectory() as scratch:
        path = converted_gguf.write(Path(scratch, "model.gguf"), model, quantized=True)
        room, threads = max(lengths) + 64, torch.get_num_threads()
        with (
            GgufContext(path, threads, n_ctx=room) as stock,
            patch(real.pattern, top_k=real.top_k),
            GgufContext(path, threads, n_ctx=room) as ours,
        ):
            for length in lengths:
                shape, prompt = real.shape(length), tokens[0, :length].tolist()
                yield Result(f"llama.cpp, {real.title} prefill, a token", shape, _prefill(setting, ours, stock, prompt))
                stock.restore(ours.save())
                steps = {OURS: ours.decode, STOCK: stock.decode}
                seconds = setting.race(steps, [prompt[-1:]], Turns(7, warm_ups=1, in_a_row=4))
                yield Result(f"llama.cpp, {real.title} decode", shape, seconds)


def _prefill(setting: Setting, ours: GgufContext, stock: GgufContext, prompt: list[int]) -> dict[str, float]:
    """The mean seconds for a token. Stock reads only the timed batches, from our cache, or it could take an hour."""
    starts = range(0, len(prompt), _BATCH)
    timed = {starts[(2 * i + 1) * len(starts) // (2 * _SAMPLES)] for i in range(_SAMPLES)}
    samples = []
    ours.crop(0)
    for start in starts:
        batch = prompt[start : start + _BATCH]
        if start not in timed:
            ours.decode(batch)
            continue
        stock.restore(ours.save())
        rereading = {
            name: lambda batch, context=context, start=start: (context.crop(start), context.decode(batch))
            for name, context in ((OURS, ours), (STOCK, stock))
        }
        seconds = setting.race(rereading, [batch], Turns(1 if len(timed) > 1 else 3))
        samples.append({name: total / len(batch) for name, total in seconds.items()})
    return {name: statistics.mean(sample[name] for sample in samples) for name in (OURS, STOCK)}
