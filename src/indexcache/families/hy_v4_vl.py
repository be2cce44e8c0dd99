"""Hy4 with vision. Its text layers are Hy4's."""

from indexcache.families.hy_v4 import HYV4


class HYV4VL(HYV4):
    model_type = "hy_v4_vl"
    attention_class = "HYV4VLAttention"
