"""The registry of DSA families. Each file here states what is particular to one, and none imports torch."""

from indexcache.families.axk2 import AXK2
from indexcache.families.base_family import ConfigKeys, Family
from indexcache.families.deepseek_v4 import DeepseekV4
from indexcache.families.deepseek_v32 import DeepseekV32
from indexcache.families.deepseek_v41 import DeepseekV41
from indexcache.families.dense_family import Dense
from indexcache.families.dots3_note import Dots3Note
from indexcache.families.glm5_next import Glm5Next
from indexcache.families.glm_moe_dsa import GlmMoeDsa
from indexcache.families.hy_v4 import HYV4, HYV4VL
from indexcache.families.kolibri1_1 import Kolibri11
from indexcache.families.minimax_m3_vl import MiniMaxM3VL
from indexcache.families.mistral_large4 import MistralLarge4
from indexcache.families.qwen4 import Qwen4

FAMILIES: dict[str, Family] = {
    family.model_type: family
    for family in (
        GlmMoeDsa(),
        DeepseekV32(),
        DeepseekV4(),
        DeepseekV41(),
        HYV4(),
        AXK2(),
        MistralLarge4(),
        Glm5Next(),
        Dots3Note(),
        HYV4VL(),
        Qwen4("qwen4", "Qwen4TextAttention"),
        Qwen4("qwen4_exp", "Qwen4ExpTextAttention"),
        Qwen4("qwen4_moe", "Qwen4MoeTextAttention"),
        Kolibri11(),
        MiniMaxM3VL(),
    )
}
_INDEXER_KEYS = ("index_head_dim", "index_n_heads", "indexer_head_dim")


def by_model_type(model_type: str) -> Family | None:
    """A multimodal model's text config has the family's name with a suffix."""
    return FAMILIES.get(model_type) or FAMILIES.get(model_type.removesuffix("_text"))


def by_config(keys: ConfigKeys) -> Family:
    """The family whose rules read a config. One of an unknown type is read as the published model that it resembles."""
    model_type = keys.get("model_type")
    if family := by_model_type(str(model_type)):
        return family
    if "compress_ratios" in keys:
        return FAMILIES["deepseek_v4"]
    if model_type is None:
        return FAMILIES["glm_moe_dsa"]
    has_indexer = any(key in keys for key in _INDEXER_KEYS) or "indexed_attention" in str(keys.get("layer_types"))
    return Family() if has_indexer else Dense(model_type)


def refusal(keys: ConfigKeys) -> str | None:
    """Why `patch` does not take a model with this config, as far as that alone shows."""
    family = by_config(keys)
    if family.is_dense or (family.adapter is not None and family is by_model_type(keys["model_type"])):
        return None
    supported = ", ".join(name for name, known in FAMILIES.items() if known.adapter is not None)
    return f"{keys['model_type']} has an indexer that is not supported; the supported ones are those of {supported}"


def dense_needs(model_type: str, option: str) -> str:
    """Why a dense model is not patched without `option`, which gives k."""
    return (
        f"{model_type} is a dense model, so it needs {option}: how many keys each query attends to, such as 1024. "
        'The pattern "auto" brings its own. '
        "Up to that many tokens the result is stock's, and beyond them an approximation. "
        "To study latent DSA instead, `indexcache convert` makes such a model from a Llama-style one"
    )
