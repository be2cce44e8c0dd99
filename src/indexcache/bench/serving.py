"""Time to the first token and decode rate in vLLM. Two engines run side by side, and take turns."""

import contextlib
import json
import tempfile
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

from indexcache.bench import served
from indexcache.bench.timing import OURS, Case, Result, Setting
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

_Engines = dict[str, served.Generate]


def glm5_cases(setting: Setting) -> list[Case]:
    return [partial(_glm5, setting)]


def smollm2_cases(setting: Setting) -> list[Case]:
    return [partial(_smollm2, setting)]


def _glm5(setting: Setting) -> list[Result]:
    lengths = [64] if setting.quick else [2048, 8192, 32768]
    patterns = {OURS: "FSSS", "all Full": "FFFF"}
    overrides = {name: {"index_topk_pattern": pattern} for name, pattern in patterns.items()}
    options = {"load_format": "dummy", "enable_prefix_caching": False, "kv_cache_memory_bytes": 1 << 30}
    results = []
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(_GLM5))
        with _engines(setting, folder, overrides, lengths[-1], max_num_batched_tokens=1024, **options) as engines:
            for length in lengths:
                prompt = [i * i % 1021 for i in range(length)]
                times = {name: generate([prompt], _NEW_TOKENS) for name, generate in engines.items()}
                first = Result("vLLM as FSSS, first token", f"{length} tokens")
                decode = Result("vLLM as FSSS, decode", f"{length} tokens")
                for name, (first_token, step) in times.items():
                    for result, time in ((first, first_token), (decode, step)):
                        result.seconds[name] = time.seconds
                        result.figures[f"share in our CPU kernels, {patterns[name]}"] = time.in_kernels / time.seconds
                results += [first, decode]
    return results


def _smollm2(setting: Setting) -> list[Result]:
    """Each prompt is first read alone. The prefix cache then has them all, so decoding can be timed again and again."""
    from transformers import AutoTokenizer

    model, length = f"{DEMO_MODEL}-Instruct", 2 * DEMO_TOP_K if setting.quick else setting.tokens or 8000
    tokens = AutoTokenizer.from_pretrained(model)(sample_text(), verbose=False).input_ids
    starts = range(0, len(tokens) - length, (len(tokens) - length) // _REQUESTS)
    prompts = [tokens[start : start + length] for start in starts[:_REQUESTS]]
    overrides = {OURS: {"index_topk": DEMO_TOP_K, "index_topk_pattern": str(DEMO_PATTERN)}, "dense vLLM": {}}
    with _engines(setting, model, overrides, length, kv_cache_memory_bytes=3 << 30) as engines:
        firsts = [{name: generate([prompt], 2).first_token for name, generate in engines.items()} for prompt in prompts]
        steps = [
            {name: generate(prompts, _NEW_TOKENS).step for name, generate in engines.items()}
            for _ in range(_DECODE_ROUNDS)
        ]
    return [
        _over_rounds(Result("SmolLM2-135M in vLLM, first token", f"{length} tokens"), firsts),
        _over_rounds(Result("SmolLM2-135M in vLLM, decode", f"{_REQUESTS} requests of {length} tokens"), steps),
    ]


def _over_rounds(result: Result, rounds: list[dict[str, served.Time]]) -> Result:
    ours, peer = (served.Time.median([times[name] for times in rounds]) for name in (OURS, "dense vLLM"))
    gains = [times["dense vLLM"].seconds / times[OURS].seconds for times in rounds]
    result.seconds = {OURS: ours.seconds, "dense vLLM": peer.seconds}
    result.figures = {
        "speed-up in the worst round": min(gains),
        "speed-up in the best round": max(gains),
        "share in our CPU kernels": ours.in_kernels / ours.seconds,
    }
    return result


@contextlib.contextmanager
def _engines(
    setting: Setting, model: str, overrides: dict[str, dict[str, Any]], length: int, **options: Any
) -> Iterator[_Engines]:
    """One for each contender, warmed up, for prompts of up to `length` tokens."""
    options |= {"dtype": str(setting.dtype).removeprefix("torch."), "max_model_len": length + 2 * _NEW_TOKENS}
    with contextlib.ExitStack() as stack:
        engines = {
            name: stack.enter_context(served.engine(model, hf_overrides=keys, **options))
            for name, keys in overrides.items()
        }
        for generate in engines.values():
            generate([[1] * 16], _NEW_TOKENS)
        yield engines
