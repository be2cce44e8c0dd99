"""A dense model in a GGUF, through transformers' own loader, which widens every weight in memory."""

import contextlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from indexcache.files import require_library
from indexcache.pattern.gguf_file import GgufModel
from indexcache.protocols import Config, Tokenizer

_LLAMA3_FACTORS = "rope_freqs.weight"  # one for each of RoPE's frequencies


def config(path: Path) -> Config:
    import transformers

    with _reading(path) as where:
        found = transformers.AutoConfig.from_pretrained(**where)
        _require_rope_scaling(found, GgufModel.read(path))
    found.name_or_path = str(path)
    return found


def model(path: Path, config: Config, dtype: torch.dtype | None) -> Any:
    import transformers

    require_library("accelerate", "reading a GGUF through transformers")
    # Otherwise it would fetch kernels from the Hub to run the weights as they are.
    widened = transformers.GgufConfig(dequantize=True)
    auto_class: Any = transformers.AutoModelForCausalLM
    with _reading(path) as where:
        found, report = auto_class.from_pretrained(
            **where, config=config, dtype=dtype, quantization_config=widened, output_loading_info=True
        )
        if report["missing_keys"]:
            raise ValueError(f"it finds no {min(report['missing_keys'])}")
    if (factors := _rope_factors(GgufModel.read(path)).get(_LLAMA3_FACTORS)) is not None and _is_llama(config):
        found.model.rotary_emb.inv_freq /= torch.tensor(factors)
    found.name_or_path = str(path)
    return found.eval()


def tokenizer(path: Path) -> Tokenizer:
    import transformers

    with _reading(path) as where:
        return transformers.AutoTokenizer.from_pretrained(**where)


def _require_rope_scaling(config: Config, file: GgufModel) -> None:
    """transformers drops most kinds in silence. `model` applies Llama 3's itself."""
    factors = _rope_factors(file).keys() - ({_LLAMA3_FACTORS} if _is_llama(config) else set())
    stated = file.header.fields.get(f"{file.architecture}.rope.scaling.type")
    is_scaled = factors or (stated is not None and stated.contents() != "none")
    rope = getattr(config, "rope_parameters", None) or {}
    if is_scaled and rope.get("full_attention", rope).get("rope_type", "default") == "default":
        raise ValueError("it ignores the file's RoPE scaling")


def _rope_factors(file: GgufModel) -> dict[str, Any]:
    return {tensor.name: tensor.data for tensor in file.header.tensors if tensor.name.startswith("rope_")}


def _is_llama(config: Config) -> bool:
    return config.model_type == "llama"


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[dict[str, Any]]:
    # By its whole path, since a bare name would be sought in the current folder first.
    file = path.absolute()
    try:
        yield {"pretrained_model_name_or_path": str(file.parent), "gguf_file": str(file), "trust_remote_code": False}
    except (ValueError, LookupError, NotImplementedError) as error:
        raise ValueError(
            f"transformers cannot read {path} ({error}). Name the model that it was made from instead, whose pattern "
            "serves all of its quantisations"
        ) from None
