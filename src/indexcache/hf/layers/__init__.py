"""The forwards that `patch` gives to attention layers: one adapter for each way in which families cache and select."""

from indexcache.families.base import Family
from indexcache.hf.layers.base import Adapter
from indexcache.hf.layers.deepseek_v4 import DeepseekV4Adapter
from indexcache.hf.layers.dense import DenseAdapter
from indexcache.hf.layers.glm5_next import Glm5NextAdapter
from indexcache.hf.layers.kolibri1_1 import KolibriAdapter
from indexcache.hf.layers.latent import LatentAdapter
from indexcache.hf.layers.minimax_m3_vl import MiniMaxAdapter
from indexcache.hf.layers.qwen4 import Qwen4Adapter

_ADAPTERS: dict[str | None, type[Adapter]] = {
    "latent": LatentAdapter,
    "glm5_next": Glm5NextAdapter,
    "deepseek_v4": DeepseekV4Adapter,
    "dense": DenseAdapter,
    "qwen4": Qwen4Adapter,
    "minimax_m3_vl": MiniMaxAdapter,
    "kolibri1_1": KolibriAdapter,
}


def adapter_for(family: Family) -> Adapter:
    return _ADAPTERS[family.adapter](family)
