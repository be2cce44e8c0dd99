"""Loading models by name or folder: safetensors and JSON only, and no remote code."""

import copy
import functools
import math
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from indexcache.backends import cpu
from indexcache.checkpoint.assemble import assemble
from indexcache.checkpoint.schemes import scheme_of
from indexcache.checkpoint.shards import SINGLE_FILE, read_entries, read_weight_map
from indexcache.checkpoint.stored_weights import StoredWeight
from indexcache.files import read_json_object
from indexcache.hf import trial
from indexcache.hf.compat import require_transformers
from indexcache.hf.miniature import miniature
from indexcache.protocols import Config, Tokenizer

_CPU = torch.device("cpu")
_GENERATION_FILE = "generation_config.json"
_SMALL_FILES = ("*.json", "*.jinja", "*.model", "*.tiktoken", "*.txt", "LICENSE*")  # which a saved copy should have
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "tekken.json")


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Without bf16 instructions, a CPU is several times slower in bf16 than in fp32."""
    return torch.float32 if device.type == "cpu" and not cpu.has_bf16_dot() else torch.bfloat16


def load_config(source: str, **overrides: Any) -> Config:
    require_transformers()
    import transformers

    source = _checked(source)
    if not Path(source).is_dir():
        return transformers.AutoConfig.from_pretrained(source, trust_remote_code=False, **overrides)
    # Read here rather than by transformers, which rejects the byte-order mark that some editors add.
    keys = read_json_object(Path(source, "config.json"))
    if keys.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ValueError(f"{source} has model_type {keys.get('model_type')!r}, which transformers does not know")
    config_class: Any = transformers.CONFIG_MAPPING[keys["model_type"]]
    keys = config_class._decode_special_floats(keys)  # such as infinity, which JSON lacks
    return config_class.from_dict({**keys, **overrides}, name_or_path=source)


def load_model(
    source: str,
    dtype: torch.dtype | None,
    config: Config | None = None,
    *,
    device: torch.device = _CPU,
    max_memory: int | None = None,
) -> Any:
    """Raises if any weights but an indexer's are missing; `patch` decides whether those are needed."""
    config = load_config(source) if config is None else config
    scheme = scheme_of(quantization_keys(config))
    folder = download(source)
    weights = scheme.weights(read_entries(folder))
    dtype = dtype or config.dtype or _dtype_of(weights.values())

    if max_memory is None and not scheme.keys:
        model, missing = _from_pretrained(source, config, dtype)
        model.to(device)
    else:
        if not trial.is_tested_release():
            trial.require_once("load", _auto_class(config), config, functools.partial(_compare_streamed, config))
        model = empty_model(config, dtype)
        missing = assemble(model, weights, dtype, device, math.inf if max_memory is None else max_memory)
        _load_generation_config(model, folder)
        model.source_folder = folder
    if needed := sorted(name for name in missing if ".indexer." not in name):
        raise ValueError(f"{source} lacks {len(needed)} of its weights, among them {needed[0]}")
    return model.eval()


def empty_model(config: Config, dtype: torch.dtype) -> Any:
    """The stock model on the meta device."""
    with torch.device("meta"):
        return _auto_class(config).from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False)


def quantization_keys(config: Config) -> Any:
    keys = getattr(config, "quantization_config", None)
    return keys or getattr(config.get_text_config(), "quantization_config", None)


def download(source: str, *, offline: bool = False) -> Path:
    """The folder that holds the model's shards. They are fetched if it is on the Hub."""
    from huggingface_hub import snapshot_download

    if Path(source := _checked(source)).is_dir():
        return Path(source).absolute()
    fetch = functools.partial(snapshot_download, source, local_files_only=offline)
    folder = Path(fetch(allow_patterns=[*_SMALL_FILES, SINGLE_FILE], ignore_patterns="*/*"))
    if not (folder / SINGLE_FILE).is_file():
        fetch(allow_patterns=sorted(set(read_weight_map(folder).values())))
    return folder


def has_tokenizer(source: str) -> bool:
    folder = Path(_checked(source))
    return not folder.is_dir() or any((folder / name).exists() for name in _TOKENIZER_FILES)


def load_tokenizer(source: str, config: Config) -> Tokenizer:
    import transformers

    if not has_tokenizer(source):
        raise FileNotFoundError(f"{source} has no tokenizer files")
    return transformers.AutoTokenizer.from_pretrained(_checked(source), config=config, trust_remote_code=False)


def _compare_streamed(config: Config) -> bool:
    """Saves a miniature, and reads it back as `load_model` does a big one, through transformers' private loader."""
    stock = miniature(_auto_class(config).from_config, config)
    if stock is None:
        return False
    with tempfile.TemporaryDirectory() as folder:
        stock.save_pretrained(folder)
        model, tokens = empty_model(stock.config, torch.float32).eval(), torch.arange(3, 11)[None]
        if missing := assemble(model, scheme_of(None).weights(read_entries(Path(folder))), torch.float32, _CPU, 0):
            raise trial.DiffersError(f"{min(missing)} was not loaded")
        trial.require_close("the logits", model(tokens).logits, stock(tokens).logits)
    return True


def _auto_class(config: Config) -> Any:
    import transformers

    config_class: Any = type(config)
    is_causal = config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    return transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText


def _from_pretrained(source: str, config: Config, dtype: torch.dtype) -> tuple[Any, set[str]]:
    """The model, and the names of its weights that the checkpoint lacks."""
    model, report = _auto_class(config).from_pretrained(
        _checked(source),
        config=config,
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    return model, report["missing_keys"]


def _load_generation_config(model: Any, folder: Path) -> None:
    from transformers import GenerationConfig

    if (folder / _GENERATION_FILE).is_file():
        model.generation_config = GenerationConfig.from_dict(read_json_object(folder / _GENERATION_FILE))


def _dtype_of(weights: Iterable[StoredWeight]) -> torch.dtype:
    """That of the largest weight which is not quantised."""
    plain = [weight.main for weight in weights if not weight.is_quantized and weight.main.dtype.is_floating_point]
    return max(plain, key=lambda entry: entry.nbytes).dtype if plain else torch.bfloat16


def _checked(source: str) -> str:
    """A model folder, or something that can be a name on the Hugging Face Hub."""
    path = Path(source).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise FileNotFoundError(f"{source} has no config.json, so it is not a model folder")
        return str(path)
    if path.exists():
        raise NotADirectoryError(f"{source} is a file; give the model's folder")
    if path.is_absolute() or source.startswith((".", "~")) or source.count("/") > 1 or source.endswith(os.sep):
        raise FileNotFoundError(f"{source} does not exist")
    return source
