"""The demo's second part: the model is rewritten as a DSA model, on which stock transformers races indexcache."""

import hashlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from indexcache import patch
from indexcache.bench.memory import peak_memory
from indexcache.calibrate.text_loss import evaluate, windows
from indexcache.checkpoint import pretrained
from indexcache.convert import FORMAT_VERSION, convert
from indexcache.files import cache_folder
from indexcache.pattern import Pattern
from indexcache.protocols import LanguageModel
from indexcache.sample import DEMO_MODEL, DEMO_TOP_K, sample_text

# From the greedy search on loss alone, with k=128.
_SEARCHED = Pattern("FSFSSFSSSSSSSSFSSFSSFFSSFSSSSS")
_TEXT_START = 40_000  # characters: past the search's first sample, and well before its second


def measure(source: str, dtype: torch.dtype, length: int) -> dict[str, Any]:
    folder = str(converted(source))
    config = pretrained.load_config(folder)
    if length > config.max_position_embeddings:
        raise ValueError(f"--tokens is over the model's limit of {config.max_position_embeddings}")
    tokens = pretrained.load_tokenizer(folder, config)(sample_text()[_TEXT_START:], verbose=False).input_ids
    sample = windows(tokens, length)[0]

    runs = [_run("dense source", pretrained.load_model(source, dtype), sample, None)]
    model = pretrained.load_model(folder, dtype, config)
    every, quarter = (Pattern.uniform(config.num_hidden_layers, freq, offset=1) for freq in (1, 4))
    runs.append(_run("stock DSA", model, sample, every))
    for name, pattern in (("patched", every), ("patched, IndexCache", _SEARCHED if source == DEMO_MODEL else quarter)):
        patch(model, pattern)
        runs.append(_run(name, model, sample, pattern))
    return {"model": folder, "tokens": sample.shape[1], "top_k": config.index_topk, "runs": runs}


def converted(source: str) -> Path:
    """The source's conversion in the user's cache folder, made if it is not there yet."""
    local = Path(source).expanduser().resolve()
    name = source.replace("/", "--")
    if local.is_dir():
        stamps = sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in local.iterdir())
        name = f"{local.name}-{hashlib.sha256(repr((local, stamps)).encode()).hexdigest()[:12]}"
    folder = cache_folder() / f"{name}-dsa-v{FORMAT_VERSION}"
    if not (folder / "config.json").exists():
        convert(source, folder, DEMO_TOP_K)
    return folder


def _run(name: str, model: LanguageModel, sample: Tensor, pattern: Pattern | None) -> dict[str, Any]:
    for weight in model.parameters():
        weight.detach().sum()  # mapped weights become resident when read, which must not count as the run's memory
    evaluate(model, [sample[:, :16]], "Warming up")
    with peak_memory() as peak:
        result = evaluate(model, [sample], name)
    return {
        "name": name,
        "pattern": pattern and str(pattern),
        "seconds": result.seconds,
        "peak_bytes": peak.bytes,
        "loss": result.loss,
        "perplexity": result.perplexity,
    }
