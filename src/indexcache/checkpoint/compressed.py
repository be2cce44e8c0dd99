"""compressed-tensors checkpoints. Its library reads the config, and unpacks whatever our kernels do not read."""

import functools
import math
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from indexcache.cache.weights import Number
from indexcache.checkpoint.schemes import Scheme, check_scales, scaled_weight
from indexcache.checkpoint.shards import Entry
from indexcache.checkpoint.stored_weights import PackedWeight, Parts, StoredWeight
from indexcache.files import require_library

_FORMATS = {"dense", "mixed-precision", "naive-quantized", "int-quantized", "float-quantized", "pack-quantized"}
_FORMATS |= {"nvfp4-pack-quantized", "mxfp4-pack-quantized", "mxfp8-quantized"}
_ROLES = ("weight_packed", "weight", "weight_scale", "weight_global_scale", "weight_zero_point", "weight_shape")
# By the type and bits of the scheme, and the dtype of the codes.
_NUMBERS: dict[tuple[str, int, torch.dtype], Number] = {
    ("int", 8, torch.int8): "int8",
    ("int", 4, torch.int32): "int4",
    ("float", 8, torch.float8_e4m3fn): "e4m3",
    ("float", 4, torch.uint8): "e2m1",
}
_UNPACKED = {(kind, dtype) for kind, _, dtype in _NUMBERS}


class CompressedTensors(Scheme):
    """Activations stay floating, whatever the scheme says of them, so its scales for them are not read."""

    name = "compressed-tensors"
    suffixes = _ROLES[2:]
    exempt_key = "ignore"

    def __init__(self, keys: Mapping[str, Any]) -> None:
        super().__init__(keys)
        _refuse_unknown_parts(keys)
        require_library("compressed_tensors", "a compressed-tensors checkpoint", '"indexcache[compressed]"')
        from compressed_tensors.quantization import QuantizationConfig

        known = {key: value for key, value in keys.items() if key in QuantizationConfig.model_fields}
        self._groups = [x for x in QuantizationConfig.model_validate(known).config_groups.values() if x.weights]

    def weights(self, entries: Mapping[str, Entry]) -> dict[str, StoredWeight]:
        """A checkpoint that is calibrated but not yet compressed has scales beside floats, which need none."""
        return {name: x for name, x in super().weights(entries).items() if not name.endswith(self.suffixes)}

    def bits(self, module: str, is_mixture: bool) -> int:
        return min((group.weights.num_bits for group in self._groups), default=16)

    def quantized(self, entries: Mapping[str, Entry]) -> Iterable[tuple[str, StoredWeight]]:
        for name, scales in entries.items():
            module, _, role = name.rpartition(".")
            if role == "weight_g_idx":
                raise ValueError(f"{scales.path} holds {name}, but groups in activation order are not supported")
            if role != "weight_scale":
                continue
            parts = {role: entries[f"{module}.{role}"] for role in _ROLES if f"{module}.{role}" in entries}
            codes = parts.get("weight_packed") or parts.get("weight")
            if codes is not None and (not codes.dtype.is_floating_point or codes.dtype.itemsize == 1):
                yield f"{module}.weight", self._weight(module, parts)

    def _weight(self, module: str, entries: dict[str, Entry]) -> StoredWeight:
        group, codes = self._group_of(module), next(iter(entries.values()))
        rule = group.weights
        needed = ["weight_shape"] * (codes.dtype == torch.int32) + ["weight_zero_point"] * (not rule.symmetric)
        needed += ["weight_global_scale"] * (rule.strategy == "tensor_group")
        if missing := [role for role in needed if role not in entries]:
            raise ValueError(f"{codes.path.parent} lacks {module}.{missing[0]}")

        rows, columns = codes.shape[0], codes.shape[1] * (2 if codes.dtype == torch.uint8 else 1)
        if "weight_shape" in entries:
            rows, columns = entries["weight_shape"].read().tolist()
        packed = rows, math.ceil(columns * rule.num_bits / 32)
        if codes.dtype == torch.int32 and codes.shape != packed:
            raise ValueError(
                f"{codes.path} holds {codes.name} as {list(codes.shape)}, but the config gives it {rule.num_bits} "
                f"bits, with which a {rows} x {columns} matrix is packed as {list(packed)}"
            )
        if codes.dtype != torch.int32 and (rule.type, codes.dtype) not in _UNPACKED:
            raise ValueError(f"{codes.path} holds {codes.name} as {codes.dtype}, but the config makes it {rule.type}")
        blocks = {"tensor": (rows, columns), "channel": (1, columns), "block": tuple(rule.block_structure or ())}
        block = blocks.get(rule.strategy, (1, rule.group_size))
        if rule.symmetric and (number := _NUMBERS.get((rule.type, rule.num_bits, codes.dtype))):
            return scaled_weight(entries, (rows, columns), number, block)
        check_scales(entries, (rows, columns), block)
        unpack = functools.partial(_unpack, group)
        return StoredWeight(entries, (rows, columns), lambda parts: PackedWeight(parts, unpack))

    def _group_of(self, module: str) -> Any:
        """As in the library, a name beats a pattern, which beats a class."""
        from compressed_tensors.utils.match import match_name

        tests = (module.__eq__, functools.partial(match_name, module), lambda target: target in ("Linear", "Embedding"))
        matches = (group for test in tests for group in self._groups if any(map(test, group.targets)))
        if (group := self._groups[0] if len(self._groups) == 1 else next(matches, None)) is None:
            raise ValueError(f"{module} is quantised, but none of the config's config_groups targets it")
        return group


def _refuse_unknown_parts(keys: Mapping[str, Any]) -> None:
    groups = keys.get("config_groups")
    if not isinstance(groups, Mapping):
        raise ValueError("this compressed-tensors config has no config_groups")
    formats = [part.get("format") for part in (keys, *groups.values()) if isinstance(part, Mapping)]
    sparsity = (keys.get("sparsity_config") or {}).get("format")
    for name in filter(None, [*formats, sparsity]):
        if name not in _FORMATS:
            raise ValueError(f"the compressed-tensors format {name!r} is not supported")
    if keys.get("transform_config"):
        raise ValueError("compressed-tensors' transform_config, which rotates weights, is not supported")


def _unpack(group: Any, parts: Parts) -> Tensor:
    from compressed_tensors.compressors import BaseCompressor

    compressor = BaseCompressor.get_value_from_registry("naive-quantized" if "weight" in parts else "pack-quantized")
    return compressor.decompress(parts | {"weight_scale": parts["weight_scale"].float()}, group)["weight"]
