"""Turn a small real model into a DSA model, and compare stock transformers with indexcache on it."""

import argparse
import hashlib
import os
from pathlib import Path
from typing import Any

from indexcache.cli import info, options, text
from indexcache.cli.convert import DEFAULT_TOP_K
from indexcache.pattern import Pattern
from indexcache.sample import sample_text

SOURCE = "HuggingFaceTB/SmolLM2-135M"
# Found by: indexcache convert HuggingFaceTB/SmolLM2-135M smol-dsa --top-k 128 && indexcache search smol-dsa --keep 1/4
SEARCHED = Pattern("FFSSSSSFSFSSFSSSSFSSFFSSSSSSSS")
_TEXT_START = 40_000  # characters: past the search's first sample, and well before its second


def configure(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--source", default=SOURCE, help="the Llama-style model to convert (default: %(default)s)")
    parser.add_argument(
        "--tokens", metavar="N", type=options.at_least(2), default=2048, help="of the text (default: %(default)s)"
    )
    options.add_dtype(parser)


def run(arguments: argparse.Namespace) -> dict[str, Any]:
    from indexcache.calibrate.evaluate import windows
    from indexcache.checkpoint import load
    from indexcache.hf.patch import patch

    options.quiet_transformers()
    machine, dtype = info.run(), options.chosen_dtype(arguments)
    folder = str(converted(arguments.source))
    config = load.load_config(folder)
    if arguments.tokens > config.max_position_embeddings:
        raise ValueError(f"--tokens is over the model's limit of {config.max_position_embeddings}")
    tokens = load.load_tokenizer(folder, config)(sample_text()[_TEXT_START:], verbose=False).input_ids
    sample = windows(tokens, arguments.tokens)[:1]

    runs = [_measure("dense source", load.load_model(arguments.source, dtype), sample, None)]
    model = load.load_model(folder, dtype, config)
    every, quarter = (Pattern.uniform(config.num_hidden_layers, freq, offset=1) for freq in (1, 4))
    quarter = SEARCHED if arguments.source == SOURCE else quarter
    runs.append(_measure("stock DSA", model, sample, every))
    for name, pattern in (("patched", every), ("patched, IndexCache", quarter)):
        patch(model, pattern)
        runs.append(_measure(name, model, sample, pattern))
    return {
        "source": arguments.source,
        "model": folder,
        "tokens": sample[0].shape[1],
        "top_k": config.index_topk,
        "dtype": options.dtype_name(dtype),
        "backend": machine["devices"]["cpu"]["chosen"],
        "machine": machine,
        "runs": runs,
    }


def render(report: dict[str, Any]) -> str:
    stock = report["runs"][1]["seconds"]
    rows = [["", "indexers", "time", "speed-up", "peak memory", "perplexity"]]
    for row in report["runs"]:
        pattern, seconds = row["pattern"], row["seconds"]
        indexers, gain = (str(pattern.count("F")), f"{stock / seconds:.1f}x") if pattern else ("-", "-")
        peak = text.memory(row["peak_bytes"])
        rows.append([row["name"], indexers, text.duration(seconds), gain, peak, f"{row['perplexity']:.2f}"])
    return (
        f"{report['source']} as a DSA model: {report['tokens']:,} tokens of Python's documentation, "
        f"k={report['top_k']}, {report['dtype']}\n{info.machine(report['machine'])}\n\n{text.table(rows)}\n\n"
        "Peak memory is beyond the weights. The conversion is for studying DSA: it widens every head, so it\n"
        f"does more work than its dense source. The converted model is in\n{report['model']}"
    )


def converted(source: str) -> Path:
    """The source's conversion in the user's cache folder, made if it is not there yet."""
    from indexcache.convert import FORMAT_VERSION, convert

    local = Path(source).expanduser().resolve()
    name = source.replace("/", "--")
    if local.is_dir():
        stamps = sorted((file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in local.iterdir())
        name = f"{local.name}-{hashlib.sha256(repr((local, stamps)).encode()).hexdigest()[:12]}"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "indexcache"
    folder = cache / f"{name}-dsa-v{FORMAT_VERSION}"
    if not (folder / "config.json").exists():
        convert(source, folder, DEFAULT_TOP_K)
    return folder


def _measure(name: str, model: Any, sample: list[Any], pattern: Pattern | None) -> dict[str, Any]:
    from indexcache.bench.memory import peak_memory
    from indexcache.calibrate.evaluate import evaluate

    for weight in model.parameters():
        weight.detach().sum()  # mapped weights become resident when read, which must not count as the run's memory
    evaluate(model, [sample[0][:, :16]], "Warming up")
    with peak_memory() as peak:
        result = evaluate(model, sample, name)
    return {
        "name": name,
        "pattern": pattern and str(pattern),
        "seconds": result.seconds,
        "peak_bytes": peak.bytes,
        "loss": result.loss,
        "perplexity": result.perplexity,
    }
