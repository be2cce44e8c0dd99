"""Quantisation schemes: which of a checkpoint's tensors make up a weight, and what their bytes mean."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from indexcache.cache.weights import Number, QuantizedWeight
from indexcache.checkpoint.shards import Entry
from indexcache.checkpoint.stored_weights import Parts, StoredWeight

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_FP4_PAIRS = (torch.int8, torch.uint8, torch.float4_e2m1fn_x2)
_FP4_BLOCK = (1, 32)


class Scheme:
    """That of a checkpoint which is not quantised."""

    name = "unquantised"
    bits = 16.0  # for each weight of a linear layer, where there are no files to measure
    exempt_key = "modules_to_not_convert"  # which lists the modules that are not quantised

    def __init__(self, keys: Mapping[str, Any]) -> None:
        """`keys` is the config's `quantization_config`."""
        self.keys = dict(keys)

    def weights(self, entries: Mapping[str, Entry]) -> dict[str, StoredWeight]:
        """Every tensor but the scales and the like, under the name that it would have if it were not quantised."""
        found = dict(self.quantized(entries))
        used = {entry.name for weight in found.values() for entry in weight.entries.values()}
        for name, entry in entries.items():
            if name in used:
                continue
            if name.endswith(".weight") and entry.dtype not in _FLOATS:
                raise ValueError(f"{entry.path} holds {name} as {entry.dtype}, but no scales for it ({self.name})")
            found[name] = StoredWeight({"weight": entry}, entry.shape)
        return found

    def quantized(self, entries: Mapping[str, Entry]) -> Iterable[tuple[str, StoredWeight]]:
        return ()

    def leaving_out(self, modules: list[str]) -> dict[str, Any]:
        """The `quantization_config` which says that these modules are not quantised."""
        listed = self.keys.get(self.exempt_key) or ()
        return self.keys | {self.exempt_key: list(dict.fromkeys([*listed, *modules]))}


class BlockFp8(Scheme):
    """DeepSeek's and GLM's: e4m3 with a scale for each block. V4's experts are FP4, with one for every 32."""

    name, bits = "block FP8", 8.0

    def __init__(self, keys: Mapping[str, Any]) -> None:
        super().__init__(keys)
        if str(keys.get("fmt", "e4m3")).lower() != "e4m3":
            raise ValueError(f"the FP8 format {keys['fmt']!r} is not supported, only e4m3")
        block = keys.get("weight_block_size", (128, 128))
        is_pair = isinstance(block, list | tuple) and len(block) == 2
        if block is not None and not (is_pair and all(isinstance(size, int) and size > 0 for size in block)):
            raise ValueError(f"weight_block_size must be two sizes, not {block!r}")
        self._block = None if block is None else (block[0], block[1])
        if "ignored_layers" in keys:
            self.exempt_key = "ignored_layers"

    def quantized(self, entries: Mapping[str, Entry]) -> Iterable[tuple[str, StoredWeight]]:
        for name, codes in entries.items():
            if len(codes.shape) < 2 or codes.dtype not in (torch.float8_e4m3fn, *_FP4_PAIRS):
                continue
            module = name.removesuffix(".weight")
            names = f"{name}_scale_inv", f"{name}_scale", f"{module}.scale", f"{module}.qscale_weight"
            if (scales := next((entries[x] for x in names if x in entries), None)) is not None:
                yield name, self._weight(codes, scales)

    def _weight(self, codes: Entry, scales: Entry) -> StoredWeight:
        entries = {"weight": codes, "weight_scale": scales}
        if codes.dtype in _FP4_PAIRS:
            return scaled_weight(entries, (*codes.shape[:-1], 2 * codes.shape[-1]), "e2m1", _FP4_BLOCK)
        is_one_scale = math.prod(scales.shape) == math.prod(codes.shape[:-2])
        whole = codes.shape[-2], codes.shape[-1]
        return scaled_weight(entries, codes.shape, "e4m3", whole if is_one_scale else self._block or whole)


def scheme_of(keys: Mapping[str, Any] | None) -> Scheme:
    """From a config's `quantization_config`. It raises for one that we cannot read."""
    if not keys:
        return Scheme({})
    if not isinstance(keys, Mapping):
        raise ValueError(f"quantization_config must be a JSON object, not {keys!r}")
    method = str(keys.get("quant_method")).lower().replace("_", "-")
    if method == "fp8":
        return BlockFp8(keys)
    if method == "compressed-tensors":
        from indexcache.checkpoint.compressed import CompressedTensors

        return CompressedTensors(keys)
    raise ValueError(
        f"the quantisation scheme {keys.get('quant_method')!r} is not supported, only fp8 and compressed-tensors"
    )


def scaled_weight(
    entries: dict[str, Entry], shape: tuple[int, ...], number: Number, block: tuple[int, int]
) -> StoredWeight:
    """One that our kernels read where it lies."""
    *stack, rows, columns = shape
    grid = math.ceil(rows / block[0]), math.ceil(columns / block[1])
    scales = entries["weight_scale"]
    if [size for size in scales.shape if size != 1] != [size for size in (*stack, *grid) if size != 1]:
        raise ValueError(
            f"{scales.path} holds {scales.name} as {list(scales.shape)}, but a {rows} x {columns} matrix "
            f"in blocks of {block[0]} x {block[1]} needs {list(grid)}"
        )
    return StoredWeight(entries, shape, _interpreter(number, columns, block, grid))


@functools.cache  # tens of thousands of experts share a few
def _interpreter(
    number: Number, columns: int, block: tuple[int, int], grid: tuple[int, int]
) -> Callable[[Parts], QuantizedWeight]:
    def interpret(parts: Parts) -> QuantizedWeight:
        codes = parts["weight_packed" if "weight_packed" in parts else "weight"].view(torch.uint8)
        scales, divisor = parts["weight_scale"].reshape(grid), float(parts.get("weight_global_scale", 1))
        weight = QuantizedWeight(codes, number, columns, scales, block, divisor=divisor)
        if scales.dtype.itemsize > 1:
            return weight
        is_e4m3 = scales.dtype == torch.float8_e4m3fn
        return weight._replace(scales=scales.view(torch.uint8), scale_number="e4m3" if is_e4m3 else "ue8m0")

    return interpret
