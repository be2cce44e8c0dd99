"""The forwards that `patch` gives to attention layers: one adapter for each way in which families cache and select."""

from indexcache.families.base_family import Family
from indexcache.hf.dsa.base_adapter import Adapter
from indexcache.hf.dsa.deepseek_v4_adapter import DeepseekV4Adapter
from indexcache.hf.dsa.glm5_next_adapter import Glm5NextAdapter
from indexcache.hf.dsa.kolibri_adapter import KolibriAdapter
from indexcache.hf.dsa.latent_adapter import LatentAdapter
from indexcache.hf.dsa.minimax_adapter import MiniMaxAdapter
from indexcache.hf.dsa.qwen4_adapter import Qwen4Adapter

_ADAPTERS: dict[str | None, type[Adapter]] = {
    "latent": LatentAdapter,
    "glm5_next": Glm5NextAdapter,
    "deepseek_v4": DeepseekV4Adapter,
    "qwen4": Qwen4Adapter,
    "minimax_m3_vl": MiniMaxAdapter,
    "kolibri1_1": KolibriAdapter,
}


def adapter_for(family: Family) -> Adapter:
    return _ADAPTERS[family.adapter](family)
