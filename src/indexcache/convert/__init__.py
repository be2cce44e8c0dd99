"""Converting a Llama-style model into a stock GLM-5 checkpoint, for studying DSA on a small machine."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from indexcache.attention.rope import Rope
from indexcache.checkpoint import pretrained
from indexcache.convert import llama
from indexcache.files import new_folder, require_new_folder, user_path
from indexcache.progress import bar
from indexcache.protocols import AttentionModule, Config, LanguageModel, Tokenizer
from indexcache.sample import sample_text

FORMAT_VERSION = 1
TOLERANCE = 1e-3  # between the fp32 logits of the source and the result

_ARCHITECTURES = ("llama", "mistral", "qwen2")
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")
_KEPT_KEYS = (
    "vocab_size hidden_size intermediate_size num_hidden_layers hidden_act rms_norm_eps max_position_embeddings "
    "tie_word_embeddings bos_token_id eos_token_id pad_token_id"
)
_FIT_TOKENS, _CHECK_TOKENS = 2048, 128


@dataclass(frozen=True)
class Conversion:
    layers: int
    top_k: int
    logit_error: float  # the largest difference from the source's fp32 logits, with every key selected
    fitted_on: str


@torch.no_grad()
def convert(source: str, out: Path, top_k: int) -> Conversion:
    """Writes the new folder `out`, whose files appear only once they have been checked against the source."""
    if top_k < 1:
        raise ValueError(f"top_k must be at least 1, not {top_k}")
    out = require_new_folder(out)
    config = pretrained.load_config(source)
    _check_convertible(config)
    model = pretrained.load_model(source, None, config)
    dtype = model.dtype if model.dtype == torch.bfloat16 else torch.float32  # fp16 cannot hold the constants
    model = model.float()
    tokenizer = pretrained.load_tokenizer(source, config) if pretrained.has_tokenizer(source) else None
    tokens = _sample_tokens(config, tokenizer)

    with new_folder(out) as folder:
        _write(model, tokens, folder, dtype, top_k, source)
        if tokenizer is not None:
            tokenizer.save_pretrained(folder)
        expected = model(tokens[:, :_CHECK_TOKENS]).logits
        del model
        error = _logit_error(folder, tokens[:, :_CHECK_TOKENS], expected)
        if not error <= TOLERANCE:
            raise ValueError(f"{source} does not convert exactly: its logits would change by {error:.2g}")
    return Conversion(config.num_hidden_layers, top_k, error, "random tokens" if tokenizer is None else "text")


def _check_convertible(config: Config) -> None:
    def refuse(reason: str) -> ValueError:
        return ValueError(f"this {config.model_type} model cannot be converted exactly: {reason}")

    if config.model_type not in _ARCHITECTURES:
        raise refuse(f"only the {', '.join(_ARCHITECTURES)} architectures can")
    rope, window = config.rope_parameters, getattr(config, "sliding_window", None)
    slides = "sliding_attention" in getattr(config, "layer_types", ["sliding_attention"])
    if window is not None and slides and window < config.max_position_embeddings:
        raise refuse("it has a sliding window")
    if rope.get("rope_type", "default") not in _FIXED_ROPES:
        raise refuse(f"the frequencies of its {rope['rope_type']} RoPE are not fixed")
    if rope.get("partial_rotary_factor", 1) != 1:
        raise refuse("its RoPE is partial")
    if getattr(config, "mlp_bias", False):
        raise refuse("its MLP has biases (mlp_bias)")
    if getattr(config, "quantization_config", None):
        raise refuse("it is quantised")


def _sample_tokens(config: Config, tokenizer: Tokenizer | None) -> Tensor:
    length = min(_FIT_TOKENS, config.max_position_embeddings)
    if tokenizer is None:
        return torch.randint(config.vocab_size, (1, length), generator=torch.Generator().manual_seed(0))
    # From the end of the text, since the demo measures on its start.
    return torch.tensor([tokenizer(sample_text()[-16 * length :], verbose=False).input_ids[:length]])


def _write(model: LanguageModel, tokens: Tensor, folder: Path, dtype: torch.dtype, top_k: int, source: str) -> None:
    from safetensors.torch import save_file
    from transformers import GlmMoeDsaConfig

    config, layers = model.config, model.model.layers
    heads, head_dim = config.num_attention_heads, layers[0].self_attn.head_dim
    sizes = llama.LlamaSizes(config.hidden_size, heads, config.num_key_value_heads, head_dim)
    weights = {name: x.to(dtype) for name, x in model.state_dict().items() if ".self_attn." not in name}
    is_tied = model.lm_head.weight is model.model.embed_tokens.weight
    if is_tied:
        del weights["lm_head.weight"]

    with bar(None, "Converting", "layer", len(layers)) as progress:

        def rewrite(attention: AttentionModule, args: Any, kwargs: dict[str, Any]) -> None:
            cos, sin = kwargs["position_embeddings"]
            rewritten = llama.attention_weights(attention, sizes, kwargs["hidden_states"][0], Rope(cos[0], sin[0]))
            for name, x in rewritten.items():
                weights[f"model.layers.{attention.layer_idx}.self_attn.{name}"] = x.to(dtype, copy=True).contiguous()
            progress.update()

        hooks = [layer.self_attn.register_forward_pre_hook(rewrite, with_kwargs=True) for layer in layers]
        model.model(tokens, use_cache=False)
        for hook in hooks:
            hook.remove()

    keys = {key: getattr(config, key) for key in _KEPT_KEYS.split()}
    keys |= llama.config_keys(sizes, model.model.rotary_emb, config.max_position_embeddings)
    keys |= {
        "architectures": ["GlmMoeDsaForCausalLM"],
        "dtype": dtype,
        "tie_word_embeddings": is_tied,
        "first_k_dense_replace": len(layers),
        "index_topk": top_k,
        "topk_method": "noaux_tc",  # vLLM needs these two
        "indexer_rope_interleave": True,
        "indexcache_conversion": {"version": FORMAT_VERSION, "source": user_path(source).resolve().name},
    }
    GlmMoeDsaConfig(**keys).save_pretrained(folder)
    model.generation_config.to_json_file(folder / "generation_config.json")
    save_file(weights, folder / "model.safetensors", {"format": "pt"})


def _logit_error(folder: Path, tokens: Tensor, expected: Tensor) -> float:
    config = pretrained.load_config(str(folder), index_topk=tokens.shape[1])
    return float((pretrained.load_model(str(folder), torch.float32, config)(tokens).logits - expected).abs().max())
