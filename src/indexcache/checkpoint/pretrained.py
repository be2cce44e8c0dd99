"""Loading models by name or path: safetensors, JSON and GGUF only, and no remote code."""

import copy
import functools
import math
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from indexcache.backends import cpu
from indexcache.checkpoint import accounting, from_gguf, hub
from indexcache.checkpoint.assemble import assemble
from indexcache.checkpoint.names import find_places
from indexcache.checkpoint.schemes import Scheme, is_of_activations, scheme_of
from indexcache.checkpoint.shards import INDEX_FILE, read_entries, read_weight_map
from indexcache.checkpoint.stored_weights import StoredWeight
from indexcache.files import read_json_object, user_path
from indexcache.hf import trial
from indexcache.hf.compat import require_transformers
from indexcache.hf.miniature import miniature
from indexcache.pattern.gguf_file import is_gguf
from indexcache.protocols import Config, Tokenizer

_CPU = torch.device("cpu")
_COMMIT = "_commit_hash"  # an attribute of a config, which transformers does not save
_TOKENIZER_FILES = ("tokenizer.json", "tokenizer_config.json", "tokenizer.model", "vocab.json", "tekken.json")


def fastest_dtype(device: torch.device) -> torch.dtype:
    """Without bf16 instructions, a CPU is several times slower in bf16 than in fp32."""
    return torch.float32 if device.type == "cpu" and not cpu.has_bf16_dot() else torch.bfloat16


def load_config(source: str, *, revision: str | None = None, **overrides: Any) -> Config:
    """For a name on the Hub it notes the commit, from which `load_model` and `load_tokenizer` then take their files."""
    require_transformers()
    import transformers

    if is_gguf(user_path(source)):
        return from_gguf.config(user_path(source))
    if revision is not None and hub.is_local(source):
        raise ValueError(f"revision is for a name on the Hugging Face Hub, but {source} is a folder")
    folder = hub.small_files(source, revision, [hub.CONFIG_FILE, hub.MODELOPT_FILE])
    # Read here rather than by transformers, which rejects the byte-order mark that some editors add.
    keys = read_json_object(folder / hub.CONFIG_FILE)
    if keys.get("model_type") == "mistral" and "layer_types" in keys:  # as AutoConfig has it
        keys["model_type"] = "ministral"
    if keys.get("model_type") not in transformers.CONFIG_MAPPING:
        raise ValueError(f"{source} has model_type {keys.get('model_type')!r}, which transformers does not know")
    config_class: Any = transformers.CONFIG_MAPPING[keys["model_type"]]
    keys = config_class._decode_special_floats(keys)  # such as infinity, which JSON lacks
    config = config_class.from_dict({**keys, **overrides}, name_or_path=hub.checked(source))
    if not quantization_keys(config) and (stated := _modelopt_keys(folder / hub.MODELOPT_FILE)):
        config.quantization_config = stated
    if not hub.is_local(source):
        vars(config)[_COMMIT] = folder.name
    return config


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
    if is_gguf(user_path(source)):
        if max_memory is not None:
            raise ValueError("a GGUF cannot be streamed; name the model that it was made from, or set no memory limit")
        return from_gguf.model(user_path(source), config, dtype).to(device)
    scheme = scheme_of(quantization_keys(config))
    folder = hub.small_files(source, commit_of(config), hub.SMALL_FILES)
    if not hub.is_local(source):
        _check_index(source, folder, config, scheme)
        hub.download_shards(source, folder)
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
    accounting.refuse_missing(missing, source)
    return model.eval()


def empty_model(config: Config, dtype: torch.dtype) -> Any:
    """The stock model on the meta device."""
    with torch.device("meta"):
        return _auto_class(config).from_config(copy.deepcopy(config), dtype=dtype, trust_remote_code=False)


def quantization_keys(config: Config) -> Any:
    keys = getattr(config, "quantization_config", None)
    return keys or getattr(config.get_text_config(), "quantization_config", None)


def commit_of(config: Config) -> str | None:
    return vars(config).get(_COMMIT)


def has_tokenizer(source: str) -> bool:
    return not hub.is_local(source) or any(Path(hub.checked(source), name).exists() for name in _TOKENIZER_FILES)


def load_tokenizer(source: str, config: Config) -> Tokenizer:
    import transformers

    if is_gguf(user_path(source)):
        return from_gguf.tokenizer(user_path(source))
    if not has_tokenizer(source):
        raise FileNotFoundError(f"{source} has no tokenizer files")
    return transformers.AutoTokenizer.from_pretrained(
        hub.checked(source), revision=commit_of(config), config=config, trust_remote_code=False
    )


def _modelopt_keys(path: Path) -> dict[str, Any] | None:
    """None if there is no such file, or if only the KV cache is quantised."""
    if not path.is_file():
        return None
    stated = read_json_object(path).get("quantization")
    if not isinstance(stated, dict) or "quant_algo" not in stated:
        raise ValueError(f'{path} has no quant_algo under "quantization"')
    return stated | {"quant_method": "modelopt"} if stated["quant_algo"] else None


def _check_index(source: str, folder: Path, config: Config, scheme: Scheme) -> None:
    """Refuses what the tensors' names can show, before hundreds of gigabytes are downloaded."""
    model = empty_model(config, torch.float32)
    if not (folder / INDEX_FILE).is_file() or not trial.is_tested_release():  # names are mapped by its internals
        return
    names = [name.replace(".weight_packed", ".weight") for name in read_weight_map(folder)]
    places = find_places(model, names)
    accounting.require_none_missing(model, places, source)
    unread = [name for name in names if not name.endswith(scheme.suffixes) and not is_of_activations(name)]
    # transformers only warns of what an unquantised model has over, but scales show that its scheme is not stated.
    if scheme.keys or any(name.endswith(("weight_scale", "weight_scale_inv")) for name in unread):
        accounting.require_none_left_over(model, places, unread, source)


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
        hub.checked(source),
        revision=commit_of(config),
        config=config,
        dtype=dtype,
        use_safetensors=True,
        trust_remote_code=False,
        output_loading_info=True,
    )
    return model, report["missing_keys"]


def _load_generation_config(model: Any, folder: Path) -> None:
    from transformers import GenerationConfig

    if (folder / hub.GENERATION_FILE).is_file():
        model.generation_config = GenerationConfig.from_dict(read_json_object(folder / hub.GENERATION_FILE))


def _dtype_of(weights: Iterable[StoredWeight]) -> torch.dtype:
    """That of the largest weight which is not quantised."""
    plain = [weight.main for weight in weights if not weight.is_quantized and weight.main.dtype.is_floating_point]
    return max(plain, key=lambda entry: entry.nbytes).dtype if plain else torch.bfloat16
