"""A vLLM engine to time. Each lives in a process of its own, since vLLM holds only one in a process."""

import concurrent.futures
import contextlib
import itertools
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from indexcache.backends import native

_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that the kernels run in the process that times them
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}


class Time(NamedTuple):
    seconds: float
    in_kernels: float  # the seconds spent in our C++

    @classmethod
    def median(cls, times: list["Time"]) -> "Time":
        return cls(*map(statistics.median, zip(*times, strict=True)))


class Times(NamedTuple):
    first_token: Time  # until every request has one
    step: Time  # the median of the later steps that gave every request a token


Generate = Callable[[list[list[int]], int], Times]


@contextlib.contextmanager
def engine(model: str, **options: Any) -> Iterator[Generate]:
    """A function that generates so many tokens for some prompts at once. `options` are those of `vllm.LLM`."""
    with concurrent.futures.ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as pool:
        pool.submit(_start, model, options).result()
        yield lambda prompts, new_tokens: pool.submit(_generate, prompts, new_tokens).result()


class _Worker:
    def __init__(self, model: str, options: dict[str, Any]) -> None:
        os.environ.update(_ENVIRONMENT)
        import vllm

        self._call, native.call = native.call, self._timed_call
        self._in_kernels, self._requests = 0.0, itertools.count()
        self._engine: Any = vllm.LLM(model, skip_tokenizer_init=True, gpu_memory_utilization=0.2, **options).llm_engine

    def generate(self, prompts: list[list[int]], new_tokens: int) -> Times:
        import vllm

        sampling = vllm.SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
        for prompt in prompts:
            self._engine.add_request(str(next(self._requests)), {"prompt_token_ids": prompt}, sampling)
        steps = []
        started, self._in_kernels = time.perf_counter(), 0.0
        while self._engine.has_unfinished_requests():
            if len(self._engine.step()) == len(prompts):
                steps.append(Time(time.perf_counter() - started, self._in_kernels))
                started, self._in_kernels = time.perf_counter(), 0.0
        return Times(steps[0], Time.median(steps[1:]))

    def _timed_call(self, name: str, packed: bytes) -> None:
        started = time.perf_counter()
        self._call(name, packed)
        self._in_kernels += time.perf_counter() - started


_worker: _Worker  # in an engine's process


def _start(model: str, options: dict[str, Any]) -> None:
    global _worker
    _worker = _Worker(model, options)


def _generate(prompts: list[list[int]], new_tokens: int) -> Times:
    return _worker.generate(prompts, new_tokens)
