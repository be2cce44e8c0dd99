"""Loading models by name or folder: safetensors and JSON only, and no remote code."""

import os
from pathlib import Path
from typing import Any

import torch

from indexcache.backends import cpu
from indexcache.files import read_json_object
from indexcache.hf.compat import require_transformers
from indexcache.protocols import Config, Tokenizer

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
    return config_class.from_dict({**keys, **overrides}, name_or_path=source)


def load_model(source: str, dtype: torch.dtype | str, config: Config | None = None, **placement: Any) -> Any:
    """Raises if any weights but an indexer's are missing; `patch` decides whether those are needed."""
    config = load_config(source) if config is None else config
    import transformers

    config_class: Any = type(config)
    is_causal = config_class in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    auto: Any = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModelForImageTextToText
    model, report = auto.from_pretrained(
        _checked(source),
        config=config,
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
        **placement,
    )
    if missing := sorted(name for name in report["missing_keys"] if ".indexer." not in name):
        raise ValueError(f"{source} lacks {len(missing)} of its weights, among them {missing[0]}")
    return model.eval()


def has_tokenizer(source: str) -> bool:
    folder = Path(_checked(source))
    return not folder.is_dir() or any((folder / name).exists() for name in _TOKENIZER_FILES)


def load_tokenizer(source: str, config: Config) -> Tokenizer:
    import transformers

    if not has_tokenizer(source):
        raise FileNotFoundError(f"{source} has no tokenizer files")
    return transformers.AutoTokenizer.from_pretrained(_checked(source), config=config, trust_remote_code=False)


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
