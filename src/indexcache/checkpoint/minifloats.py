"""The schemes whose codes are FP8 or FP4: DeepSeek's, which most makers follow, and NVIDIA's modelopt.

A config says which encodings its checkpoint may hold. Each weight's own tensors say which of them it has.
"""

import fnmatch
import itertools
from collections.abc import Iterable, Mapping
from typing import Any, NamedTuple

import torch

from indexcache.cache.weights import Number
from indexcache.checkpoint.names import TABLE_SHARD
from indexcache.checkpoint.schemes import Scheme, has_a_scale_per_block, scaled_weight
from indexcache.checkpoint.shards import Entry
from indexcache.checkpoint.stored_weights import OVERALL_SCALES, StoredWeight

_NUMBERS: dict[torch.dtype, Number] = {
    torch.float8_e4m3fn: "e4m3",
    **dict.fromkeys((torch.int8, torch.uint8, torch.float4_e2m1fn_x2), "e2m1"),
}
_SCALES = ("weight_scale_inv", "weight_scale", "scale", "qscale_weight")


class _Encoding(NamedTuple):
    number: Number
    block_rows: int | None  # None for all of them
    block_columns: int | None

    def block(self, shape: tuple[int, ...]) -> tuple[int, int]:
        return self.block_rows or shape[-2], self.block_columns or shape[-1]


_PER_MATRIX = _Encoding("e4m3", None, None)
_BLOCK_FP8 = _Encoding("e4m3", 128, 128)
_MXFP8 = _Encoding("e4m3", 1, 32)
_MXFP4 = _Encoding("e2m1", 1, 32)
_NVFP4 = _Encoding("e2m1", 1, 16)  # its scales are e4m3, under one more for the matrix
_ALGORITHMS = {
    "NVFP4": _NVFP4,
    "W4A16_NVFP4": _NVFP4,
    "FP8": _PER_MATRIX,
    "FP8_PER_CHANNEL_PER_TOKEN": _Encoding("e4m3", 1, None),
    "FP8_PB_WO": _BLOCK_FP8,
    "FP8_BLOCK_SCALES": _BLOCK_FP8,
    "MXFP8": _MXFP8,
}


class _MinifloatScheme(Scheme):
    suffixes = (*(f".{role}" for role in (*_SCALES, *OVERALL_SCALES)), "_proj_scale", "_proj_scale_inv")
    _encodings: list[_Encoding]

    def quantized(self, entries: Mapping[str, Entry]) -> Iterable[tuple[str, StoredWeight]]:
        for stored_name, codes in entries.items():
            if len(codes.shape) < 2 or codes.dtype not in _NUMBERS:
                continue
            name = stored_name.removesuffix("_packed")
            if scales := _beside(name, _SCALES, entries):
                yield name, self._weight(name, {"weight": codes, "weight_scale": scales}, entries)

    def _weight(self, name: str, parts: dict[str, Entry], entries: Mapping[str, Entry]) -> StoredWeight:
        codes, scales = parts.values()
        number = _NUMBERS[codes.dtype]
        shape = codes.shape if number == "e4m3" else (*codes.shape[:-1], 2 * codes.shape[-1])
        stated = [x for x in self._encodings if x.number == number]
        if not stated:
            raise ValueError(f"{codes.path} holds {name} as {codes.dtype}, which {self.name} does not use")
        encoding = next((x for x in stated if has_a_scale_per_block(scales, shape, x.block(shape))), stated[0])
        if encoding == _NVFP4:
            parts = parts | {role: entry for role in OVERALL_SCALES if (entry := _beside(name, [role], entries))}
            if len(parts) != 3 or scales.dtype != torch.float8_e4m3fn:
                raise ValueError(f"{codes.path} holds {name} as NVFP4, which needs e4m3 scales and a weight_scale_2")
        return scaled_weight(parts, shape, number, encoding.block(shape))


class BlockFp8(_MinifloatScheme):
    """e4m3 with a scale for each block, which MXFP8 makes 1 x 32. Experts may be FP4, as V4's are."""

    def __init__(self, keys: Mapping[str, Any], *, is_mx: bool) -> None:
        super().__init__(keys)
        if str(keys.get("fmt", "e4m3")).lower() != "e4m3":
            raise ValueError(f"the FP8 format {keys['fmt']!r} is not supported, only e4m3")
        block = keys.get("weight_block_size", (1, 32) if is_mx else (128, 128))
        is_pair = isinstance(block, list | tuple) and len(block) == 2
        if block is not None and not (is_pair and all(isinstance(size, int) and size > 0 for size in block)):
            raise ValueError(f"weight_block_size must be two sizes, not {block!r}")
        self.name = "MXFP8" if is_mx else "block FP8"
        self._encodings = [_Encoding("e4m3", *(block or (None, None))), _PER_MATRIX, _MXFP4]
        if experts := keys.get("moe_quant_algo"):
            self.name += f" with {experts} experts"
            self._encodings.insert(0, _encoding_of(experts, keys.get("group_size")))
        if "ignored_layers" in keys:
            self.exempt_key = "ignored_layers"

    def bits(self, module: str, is_mixture: bool) -> int:
        return 4 if is_mixture and _NVFP4 in self._encodings else 8


class ModelOpt(_MinifloatScheme):
    """`keys` are a config's, or those under "quantization" in hf_quant_config.json."""

    def __init__(self, keys: Mapping[str, Any]) -> None:
        super().__init__(keys)
        self.name = f"modelopt {keys.get('quant_algo')}"
        self.exempt_key = "ignore" if "ignore" in keys else "exclude_modules"
        self._excluded = keys.get(self.exempt_key) or []
        if not isinstance(self._excluded, list) or not all(isinstance(glob, str) for glob in self._excluded):
            raise ValueError(f"modelopt's {self.exempt_key} must be a list of names, not {self._excluded!r}")
        is_mixed = str(keys.get("quant_algo")).upper() == "MIXED_PRECISION"
        layers = keys.get("quantized_layers") if is_mixed else {"*": keys}
        if not layers or not isinstance(layers, Mapping) or not all(isinstance(x, Mapping) for x in layers.values()):
            raise ValueError("modelopt's MIXED_PRECISION needs quantized_layers, with a quant_algo for each")
        stated = (_encoding_of(layer.get("quant_algo"), layer.get("group_size")) for layer in layers.values())
        # What modelopt passed over, such as an MTP layer or an n-gram table, may be in its maker's own FP8.
        self._encodings = list(dict.fromkeys([*stated, _BLOCK_FP8, _PER_MATRIX]))

    def bits(self, module: str, is_mixture: bool) -> int:
        if any(fnmatch.fnmatchcase(module, glob) for glob in self._excluded):
            return 16
        return 4 if _NVFP4 in self._encodings and (is_mixture or "quantized_layers" not in self.keys) else 8


def _encoding_of(algorithm: object, group_size: object) -> _Encoding:
    if (encoding := _ALGORITHMS.get(str(algorithm).upper())) is None:
        raise ValueError(f"modelopt's quant_algo {algorithm!r} is not supported, only {', '.join(_ALGORITHMS)}")
    if encoding in (_NVFP4, _MXFP8) and group_size not in (None, encoding.block_columns):
        raise ValueError(f"{algorithm} needs a group_size of {encoding.block_columns}, not {group_size!r}")
    return encoding


def _beside(name: str, roles: Iterable[str], entries: Mapping[str, Entry]) -> Entry | None:
    """The first of these tensors that the weight has. The shards of a table may share theirs."""
    for owner, role in itertools.product((name, TABLE_SHARD.sub("", name)), roles):
        # A stack of experts has no "weight" in its name: down_proj stands beside down_proj_scale.
        suffixed = owner + role.removeprefix("weight")
        if found := entries.get(suffixed if role.startswith("weight") else f"{owner.removesuffix('.weight')}.{role}"):
            return found
    return None
