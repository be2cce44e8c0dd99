"""Quantisation schemes: which of a checkpoint's tensors make up a weight, and what their bytes mean."""

import functools
import math
import re
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from indexcache.cache.weights import Number, QuantizedWeight
from indexcache.checkpoint.shards import Entry
from indexcache.checkpoint.stored_weights import OVERALL_SCALES, Parts, StoredWeight

_FLOATS = (torch.float64, torch.float32, torch.float16, torch.bfloat16)
_SCALE_DTYPES = (*_FLOATS, torch.float8_e4m3fn, torch.float8_e8m0fnu, torch.uint8)
_OF_ACTIVATIONS = re.compile(r"(input|output|activation)_.*|(q|k|v|prob)_(scale|zero_point)|[kv]_bias")


class Scheme:
    """That of a checkpoint which is not quantised."""

    name = "unquantised"
    suffixes: tuple[str, ...] = ()  # of the names of the tensors that go with a weight's codes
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
            if _holds_codes(entry):
                raise ValueError(f"{entry.path} holds {name} as {entry.dtype}, but no scales for it ({self.name})")
            found[name] = StoredWeight({"weight": entry}, entry.shape)
        return found

    def quantized(self, entries: Mapping[str, Entry]) -> Iterable[tuple[str, StoredWeight]]:
        return ()

    def bits(self, module: str, is_mixture: bool) -> int:
        """For each weight of a module in a decoder layer, where there are no files to measure."""
        return 16

    def leaving_out(self, modules: list[str]) -> dict[str, Any]:
        """The `quantization_config` which says that these modules are not quantised."""
        listed = self.keys.get(self.exempt_key) or ()
        return self.keys | {self.exempt_key: list(dict.fromkeys([*listed, *modules]))}


def scheme_of(keys: Mapping[str, Any] | None) -> Scheme:
    """From a config's `quantization_config`, or modelopt's own file. It raises for one that we cannot read."""
    from indexcache.checkpoint.compressed import CompressedTensors
    from indexcache.checkpoint.minifloats import BlockFp8, ModelOpt

    if not keys:
        return Scheme({})
    if not isinstance(keys, Mapping):
        raise ValueError(f"quantization_config must be a JSON object, not {keys!r}")
    if isinstance(keys.get("quantization"), Mapping):
        return ModelOpt(keys["quantization"])
    method = str(keys.get("quant_method", "modelopt" if "quant_algo" in keys else None)).lower().replace("_", "-")
    if method in ("fp8", "mxfp8"):
        return BlockFp8(keys, is_mx=method == "mxfp8")
    if method.startswith("modelopt"):
        return ModelOpt(keys)
    if method == "compressed-tensors":
        return CompressedTensors(keys)
    raise ValueError(
        f"indexcache reads fp8, mxfp8, modelopt and compressed-tensors weights, not {keys.get('quant_method')!r}. "
        "Load this model with transformers' from_pretrained, and then call indexcache.patch(model)"
    )


def is_of_activations(name: str) -> bool:
    """Whether a tensor only says how to round activations or the KV cache, which we leave unrounded."""
    return _OF_ACTIVATIONS.fullmatch(name.rpartition(".")[2]) is not None


def has_a_scale_per_block(scales: Entry, shape: tuple[int, ...], block: tuple[int, int]) -> bool:
    return _squeezed(scales.shape) == _squeezed((*shape[:-2], *_grid(shape, block)))


def check_scales(entries: dict[str, Entry], shape: tuple[int, ...], block: tuple[int, int]) -> None:
    (*stack, rows, columns), scales = shape, entries["weight_scale"]
    if not has_a_scale_per_block(scales, shape, block):
        raise ValueError(
            f"{scales.path} holds {scales.name} as {list(scales.shape)}, but a {rows} x {columns} matrix "
            f"in blocks of {block[0]} x {block[1]} needs {[*stack, *_grid(shape, block)]}"
        )
    if scales.dtype not in _SCALE_DTYPES:
        raise ValueError(f"{scales.path} holds {scales.name} as {scales.dtype}, which is no type for scales")
    for overall in (entries[role] for role in OVERALL_SCALES if role in entries):
        if _squeezed(overall.shape) != _squeezed(stack) or overall.dtype not in _FLOATS:
            raise ValueError(f"{overall.path} must hold {overall.name} as one float for each matrix")


def scaled_weight(
    entries: dict[str, Entry], shape: tuple[int, ...], number: Number, block: tuple[int, int]
) -> StoredWeight:
    """One that our kernels read where it lies."""
    check_scales(entries, shape, block)
    return StoredWeight(entries, shape, _interpreter(number, shape[-1], block))


@functools.cache  # tens of thousands of experts share a few
def _interpreter(number: Number, columns: int, block: tuple[int, int]) -> Callable[[Parts], QuantizedWeight]:
    def interpret(parts: Parts) -> QuantizedWeight:
        codes = parts["weight_packed" if "weight_packed" in parts else "weight"].view(torch.uint8)
        scales = parts["weight_scale"].reshape(-1, math.ceil(columns / block[1]))
        divisor = parts["weight_scale_2"].float().reciprocal() if "weight_scale_2" in parts else 1
        weight = QuantizedWeight(codes, number, columns, scales, block)
        weight = weight._replace(divisor=float(parts.get("weight_global_scale", divisor)))
        if scales.dtype.itemsize > 1:
            return weight
        is_e4m3 = scales.dtype == torch.float8_e4m3fn
        return weight._replace(scales=scales.view(torch.uint8), scale_number="e4m3" if is_e4m3 else "ue8m0")

    return interpret


def _holds_codes(entry: Entry) -> bool:
    if entry.dtype in _FLOATS or "scale" in entry.name.rpartition(".")[2]:
        return False
    is_stack_of_bytes = len(entry.shape) == 3 and entry.dtype in (torch.int8, torch.uint8)
    return entry.name.endswith(".weight") or entry.dtype.is_floating_point or is_stack_of_bytes


def _grid(shape: tuple[int, ...], block: tuple[int, int]) -> tuple[int, int]:
    return math.ceil(shape[-2] / block[0]), math.ceil(shape[-1] / block[1])


def _squeezed(shape: Iterable[int]) -> list[int]:
    return [size for size in shape if size != 1]
