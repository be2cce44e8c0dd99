"""DeepSeek-V4.1. transformers has no such model, so only its configs are read."""

from indexcache.families.base_family import ConfigKeys, Family, listed

_SOURCES = "index_source_layer_ids"


class DeepseekV41(Family):
    model_type = "deepseek_v41"
    letter_for_every_layer = False
    note = f"One letter for each layer that compresses. vLLM and SGLang read {_SOURCES}, and ignore these flags."

    def indexed_layers(self, keys: ConfigKeys, depth: int) -> list[int]:
        if "compress_ratios" not in keys:
            raise ValueError("this deepseek_v41 config has no compress_ratios")
        return [layer for layer, ratio in enumerate(listed(keys, "compress_ratios")[:depth]) if ratio]

    def stated_letters(self, keys: ConfigKeys, depth: int) -> str | None:
        if _SOURCES not in keys:
            return None
        sources = listed(keys, _SOURCES)
        return "".join("F" if layer in sources else "S" for layer in self.indexed_layers(keys, depth))
