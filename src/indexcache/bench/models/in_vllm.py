"""Time to the first token and decode rate in vLLM. Two engines run side by side, and take turns."""

import contextlib
import json
import multiprocessing
import os
import statistics
import tempfile
import time
import uuid
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple
from unittest import mock

from indexcache.backends import native
from indexcache.bench.harness import OURS, Result, Setting
from indexcache.sample import DEMO_MODEL, DEMO_PATTERN, DEMO_TOP_K, sample_text

_NEW_TOKENS = 32
_REQUESTS = 8
_DECODE_ROUNDS = 5
# Four layers of one of eight tensor-parallel ranks of GLM-5: the whole indexer, and an eighth of the heads and MLP.
_GLM5 = {
    "architectures": ["GlmMoeDsaForCausalLM"],
    "model_type": "glm_moe_dsa",
    "num_hidden_layers": 4,
    "first_k_dense_replace": 4,
    "num_attention_heads": 8,
    "num_key_value_heads": 8,
    "intermediate_size": 1536,
    "vocab_size": 1024,
}
_ENVIRONMENT = {
    "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # so that the kernels run in the process that times them
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_LOGGING_STREAM": "ext://sys.stderr",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_NO_USAGE_STATS": "1",
    "DO_NOT_TRACK": "1",
}
_engine: Any  # in an engine's own process


class _EngineTime(NamedTuple):
    seconds: float
    in_kernels: float  # the seconds spent in our C++


def glm5(setting: Setting) -> Iterator[Result]:
    lengths = [64] if setting.quick else [2048, 8192, 32768]
    patterns = {OURS: "FSSS", "all Full": "FFFF"}
    overrides = {name: {"index_topk_pattern": pattern} for name, pattern in patterns.items()}
    options = {"load_format": "dummy", "enable_prefix_caching": False, "kv_cache_memory_bytes": 1 << 30}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_GLM5))
        with _engines(setting, folder, overrides, lengths[-1], max_num_batched_tokens=1024, **options) as generate:
            for length in lengths:
                phases = generate([[i * i % 1021 for i in range(length)]], _NEW_TOKENS)
                for phase, times in phases.items():
                    result = Result(f"vLLM as FSSS, {phase}", f"{length} tokens")
                    for name, (seconds, in_kernels) in times.items():
                        result.seconds[name] = seconds
                        result.figures[f"share in our CPU kernels, {patterns[name]}"] = in_kernels / seconds
                    yield result


def smollm2(setting: Setting) -> Iterator[Result]:
    """Each prompt is first read alone. The prefix cache then has them all, so decoding can be timed again and again."""
    from transformers import AutoTokenizer

    model, length = f"{DEMO_MODEL}-Instruct", 2 * DEMO_TOP_K if setting.quick else setting.tokens or 8000
    tokens = AutoTokenizer.from_pretrained(model)(sample_text(), verbose=False).input_ids
    starts = range(0, len(tokens) - length, (len(tokens) - length) // _REQUESTS)
    prompts = [tokens[start : start + length] for start in starts[:_REQUESTS]]
    overrides = {OURS: {"index_topk": DEMO_TOP_K, "index_topk_pattern": str(DEMO_PATTERN)}, "dense vLLM": {}}
    with _engines(setting, model, overrides, length, kv_cache_memory_bytes=3 << 30) as generate:
        firsts = [generate([prompt], 2)["first token"] for prompt in prompts]
        steps = [generate(prompts, _NEW_TOKENS)["decode"] for _ in range(_DECODE_ROUNDS)]
    yield _over_rounds("SmolLM2-135M in vLLM, first token", f"{length} tokens", firsts)
    yield _over_rounds("SmolLM2-135M in vLLM, decode", f"{_REQUESTS} requests of {length} tokens", steps)


def _over_rounds(work: str, shape: str, rounds: list[dict[str, _EngineTime]]) -> Result:
    ours, peer = (_median(times[name] for times in rounds) for name in (OURS, "dense vLLM"))
    gains = [times["dense vLLM"].seconds / times[OURS].seconds for times in rounds]
    figures = {
        "speed-up in the worst round": min(gains),
        "speed-up in the best round": max(gains),
        "share in our CPU kernels": ours.in_kernels / ours.seconds,
    }
    return Result(work, shape, {OURS: ours.seconds, "dense vLLM": peer.seconds}, figures=figures)


def _median(times: Iterable[_EngineTime]) -> _EngineTime:
    return _EngineTime(*map(statistics.median, zip(*times, strict=True)))


@contextlib.contextmanager
def _engines(
    setting: Setting, model: str, overrides: dict[str, dict[str, Any]], length: int, **options: Any
) -> Iterator[Callable[[list[list[int]], int], dict[str, dict[str, _EngineTime]]]]:
    """A function that has each contender generate so many tokens for some prompts, and gives the times by phase.

    Each engine lives in a process of its own, since vLLM holds only one in a process. `options` go to `vllm.LLM`.
    """

    def generate(prompts: list[list[int]], new_tokens: int) -> dict[str, dict[str, _EngineTime]]:
        steps = {name: pool.submit(_generate, prompts, new_tokens).result() for name, pool in pools.items()}
        return {
            "first token": {name: times[0] for name, times in steps.items()},
            "decode": {name: _median(times[1:]) for name, times in steps.items()},
        }

    options |= {"dtype": str(setting.dtype).removeprefix("torch."), "max_model_len": length + 2 * _NEW_TOKENS}
    with contextlib.ExitStack() as stack:
        spawning = multiprocessing.get_context("spawn")
        pools = {name: stack.enter_context(ProcessPoolExecutor(1, spawning)) for name in overrides}
        for name, pool in pools.items():
            pool.submit(_start, model, hf_overrides=overrides[name], **options).result()
        generate([[1] * 16], _NEW_TOKENS)  # warms up
        yield generate


def _start(model: str, **options: Any) -> None:
    global _engine
    os.environ.update(_ENVIRONMENT)
    import vllm

    _engine = vllm.LLM(model, skip_tokenizer_init=True, gpu_memory_utilization=0.2, **options).llm_engine


def _generate(prompts: list[list[int]], new_tokens: int) -> list[_EngineTime]:
    """The time until every request has a token, and then until each later step that gives all of them one."""
    import vllm

    call, in_kernels, steps = native.call, 0.0, []

    def timed_call(name: str, packed: bytes) -> None:
        nonlocal in_kernels
        called = time.perf_counter()
        call(name, packed)
        in_kernels += time.perf_counter() - called

    sampling = vllm.SamplingParams(max_tokens=new_tokens, temperature=0, ignore_eos=True)
    for prompt in prompts:
        _engine.add_request(uuid.uuid4().hex, {"prompt_token_ids": prompt}, sampling)
    with mock.patch.object(native, "call", timed_call):
        started = time.perf_counter()
        while _engine.has_unfinished_requests():
            if len(_engine.step()) == len(prompts):
                steps.append(_EngineTime(time.perf_counter() - started, in_kernels))
                started, in_kernels = time.perf_counter(), 0.0
    return steps
