"""One attention layer of Qwen3.8-Flash-Next's shape with random weights, patched and stock."""

import statistics
from functools import partial
from typing import Any

import torch
from torch import Tensor

from indexcache.bench.memory import free_bytes, peak_memory
from indexcache.bench.timing import OURS, STOCK, Case, Result, Setting
from indexcache.hf.patch import patch

_WORK = "Qwen3.8-Flash-Next attention"
_STOCK_BYTES_PER_PAIR = 12  # of a query and a key: the indexer's scores, twice, and the mask as bytes and as floats
_DECODE_ROUNDS = 15
# The model's width is not published, so it is transformers' default for the family.
_SHAPE = {"num_attention_heads": 24, "num_key_value_heads": 2, "head_dim": 256, "indexer_head_dim": 128}
_TOY = {"hidden_size": 64, "num_attention_heads": 4, "head_dim": 128, "indexer_head_dim": 128, "indexer_budget": 16}


def cases(setting: Setting) -> list[Case]:
    """Stock survives the middle length on 24 GiB, but not twice that."""
    return [partial(_measure, setting, *((32, 96, 192) if setting.quick else (8192, setting.tokens or 32768, 131072)))]


@torch.no_grad()
def _measure(setting: Setting, short: int, both: int, long: int) -> list[Result]:
    layer, results, caches = _Layer(setting), [], {}
    for length in (short, both, long):
        hidden = setting.randn(1, length, layer.config.hidden_size)
        result, outputs = Result(f"{_WORK} prefill", f"{length} tokens"), {}
        stock_bytes = _STOCK_BYTES_PER_PAIR * length**2
        if length == both and stock_bytes > free_bytes(setting.device):
            result.skipped[STOCK] = f"needs about {stock_bytes >> 30} GiB"
        for name in (OURS, STOCK) if length == both and not result.skipped else (OURS,):
            cache = caches[name, length] = layer.new_cache()
            with peak_memory(setting.device) as peak:
                result.seconds[name], outputs[name] = layer.timed(name, hidden, cache)
            result.peak_bytes[name] = max(0, peak.bytes - outputs[name].nbytes - _bytes_in(cache))
        if STOCK in outputs:
            ours, stock = outputs[OURS].float(), outputs[STOCK].float()
            result.figures["relative difference from stock"] = float((ours - stock).norm() / stock.norm())
        results.append(result)

    steps: dict[tuple[str, int], list[float]] = {key: [] for key in caches}
    for token in setting.randn(_DECODE_ROUNDS, 1, 1, layer.config.hidden_size):
        for (name, length), cache in caches.items():
            steps[name, length].append(layer.timed(name, token, cache)[0])
    for length in (short, both, long):
        seconds = {name: statistics.median(times) for (name, at), times in steps.items() if at == length}
        results.append(Result(f"{_WORK} decode", f"{length} tokens", seconds))
    return results


class _Layer:
    """The attention module on its own, with the masks and angles that its decoder would make."""

    def __init__(self, setting: Setting) -> None:
        from transformers import Qwen4MoeTextConfig
        from transformers.models.qwen4_moe import modeling_qwen4_moe as modeling

        keys: dict[str, Any] = {
            "num_hidden_layers": 1,
            "layer_types": ["indexed_attention"],
            "rope_parameters": {"rope_theta": 1e7, "partial_rotary_factor": 0.25},
            "attn_implementation": "sdpa",
            **(_TOY if setting.quick else _SHAPE),
        }
        self.config, self._setting = Qwen4MoeTextConfig(**keys), setting
        self._rotary = modeling.Qwen4MoeTextRotaryEmbedding(self.config).to(setting.device)
        self._modules = {name: modeling.Qwen4MoeTextAttention(self.config, 0).eval() for name in (OURS, STOCK)}
        self._modules[OURS].load_state_dict(self._modules[STOCK].state_dict())
        for module in self._modules.values():
            module.to(setting.device, setting.dtype)
        patch(self._modules[OURS])

    def new_cache(self) -> Any:
        from transformers import DynamicCache

        return DynamicCache(config=self.config)

    def timed(self, name: str, hidden: Tensor, cache: Any) -> tuple[float, Tensor]:
        from transformers.masking_utils import create_compression_mask

        started = self._setting.clock()
        positions = torch.arange(hidden.shape[1], device=hidden.device) + cache.get_seq_length()
        mask = create_compression_mask(self.config, hidden, None, cache)
        output, _ = self._modules[name](hidden, self._rotary(hidden, positions.expand(3, 1, -1)), mask, cache)
        return self._setting.clock() - started, output


def _bytes_in(cache: Any) -> int:
    (layer,) = cache.layers
    return sum(x.nbytes for x in (layer.keys, layer.values, *layer.compressed_states.values()))
