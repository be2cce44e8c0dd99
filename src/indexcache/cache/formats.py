"""The byte layouts of quantised caches, as vLLM, SGLang, DeepGEMM and FlashMLA keep them.

A page of P tokens holds P runs of data and then P runs of `scale_bytes` bytes. docs/reference/caches.md has a table.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor
from torch.nn import functional

from indexcache.cache import int8
from indexcache.cache.numbers import E2M1, E4M3, decode_ue8m0, divide, encode_ue8m0

_ROTARY = 64  # the last columns of an attention row, which stay in bf16
_E4M3_NAN = 0x7F


@dataclass(frozen=True)
class Format:
    number: int  # ic::Format in csrc/kernels.h
    for_indexer: bool
    token_bytes: str  # for messages
    head_dim: Callable[[int], int]  # elements in a row of so many bytes, or 0 if there is no such row
    scale_bytes: Callable[[int], int]  # for a row of so many elements
    encode: Callable[[Tensor, bool], tuple[Tensor, Tensor]]  # fp32 rows and `ue8m0` to bytes of data and of scales
    decode: Callable[[Tensor, Tensor], Tensor]  # and back

    def split(self, pages: Tensor) -> tuple[Tensor, Tensor]:
        """Views [N,P,*] of the data and the scales in `pages` [N,P,bytes]."""
        tokens, width = pages.shape[1:]
        scale_bytes = self.scale_bytes(self.head_dim(width))
        data, scales = pages.flatten(1).split([tokens * (width - scale_bytes), tokens * scale_bytes], 1)
        return data.unflatten(1, (tokens, width - scale_bytes)), scales.unflatten(1, (tokens, scale_bytes))


def as_floats(data: Tensor, dtype: torch.dtype = torch.float32) -> Tensor:
    return data.clone(memory_format=torch.contiguous_format).view(dtype).float()


def _as_bytes(values: Tensor) -> Tensor:
    return values.clone(memory_format=torch.contiguous_format).view(torch.uint8)


def _to_e4m3(values: Tensor, group: int, ue8m0: bool) -> tuple[Tensor, Tensor]:
    """Codes, and an fp32 scale for each `group` of them."""
    groups = values.unflatten(-1, (-1, group))
    scales = divide(groups.abs().amax(-1).clamp_min(1e-4), E4M3.largest)
    scales = decode_ue8m0(encode_ue8m0(scales)) if ue8m0 else scales.where(scales.isfinite(), math.nan)
    return E4M3.encode(groups / scales[..., None]).flatten(-2), scales


def _to_e2m1_pairs(groups: Tensor) -> Tensor:
    codes = E2M1.encode(groups).flatten(-2)
    return codes[..., 0::2] | codes[..., 1::2] << 4


def _from_e2m1_pairs(pairs: Tensor) -> Tensor:
    return E2M1.decode(torch.stack([pairs & 15, pairs >> 4], -1).flatten(-2))


def _scaled(values: Tensor, scales: Tensor) -> Tensor:
    return (values.unflatten(-1, (scales.shape[-1], -1)) * scales[..., None]).flatten(-2)


def _encode_fp8(values: Tensor, ue8m0: bool) -> tuple[Tensor, Tensor]:
    codes, scales = _to_e4m3(values, values.shape[-1], ue8m0)
    return codes, _as_bytes(scales)


def _decode_fp8(data: Tensor, scales: Tensor) -> Tensor:
    return E4M3.decode(data) * as_floats(scales)


def _encode_int8(values: Tensor, ue8m0: bool) -> tuple[Tensor, Tensor]:
    codes, scales = int8.quantise(values)
    return codes.to(torch.int8).view(torch.uint8), _as_bytes(scales[..., None])


def _decode_int8(data: Tensor, scales: Tensor) -> Tensor:
    return data.view(torch.int8) * as_floats(scales)


def _encode_mxfp4(values: Tensor, ue8m0: bool) -> tuple[Tensor, Tensor]:
    groups = values.unflatten(-1, (-1, 32))
    scales = encode_ue8m0(divide(groups.abs().amax(-1), E2M1.largest).clamp_min(2.0**-126))
    return _to_e2m1_pairs(groups / decode_ue8m0(scales)[..., None]), scales


def _decode_mxfp4(data: Tensor, scales: Tensor) -> Tensor:
    return _scaled(_from_e2m1_pairs(data), decode_ue8m0(scales))


def _encode_mla(values: Tensor, ue8m0: bool) -> tuple[Tensor, Tensor]:
    # Always powers of two, because FlashMLA's SM100 kernels truncate any other scale.
    codes, scales = _to_e4m3(values[..., :-_ROTARY], 128, ue8m0=True)
    return torch.cat([codes, _as_bytes(scales), _as_bytes(values[..., -_ROTARY:].bfloat16())], -1), codes[..., :0]


def _decode_mla(data: Tensor, _: Tensor) -> Tensor:
    codes, scales, rotary = data.split([512, 16, 2 * _ROTARY], -1)
    return torch.cat([_scaled(E4M3.decode(codes), as_floats(scales)), as_floats(rotary, torch.bfloat16)], -1)


def _encode_v4(values: Tensor, ue8m0: bool) -> tuple[Tensor, Tensor]:
    codes, scales = _to_e4m3(values[..., :-_ROTARY], 64, ue8m0=True)
    data = torch.cat([codes, _as_bytes(values[..., -_ROTARY:].bfloat16())], -1)
    return data, functional.pad(encode_ue8m0(scales), (0, 1))


def _decode_v4(data: Tensor, scales: Tensor) -> Tensor:
    codes, rotary = data.split([448, 2 * _ROTARY], -1)
    values = _scaled(E4M3.decode(codes), decode_ue8m0(scales[..., :7]))
    return torch.cat([values, as_floats(rotary, torch.bfloat16)], -1)


def _encode_v41(values: Tensor, ue8m0: bool) -> tuple[Tensor, Tensor]:
    codes, scales = _to_e4m3(values, 32, ue8m0=True)
    return torch.cat([codes, encode_ue8m0(scales)], -1), codes[..., :0]


def _decode_v41(data: Tensor, _: Tensor) -> Tensor:
    codes, scales = data.split([512, 16], -1)
    return _scaled(E4M3.decode(codes), decode_ue8m0(scales))


def _encode_nvfp4(values: Tensor, ue8m0: bool) -> tuple[Tensor, Tensor]:
    groups = values.unflatten(-1, (-1, 16))
    exact = divide(groups.abs().amax(-1), E2M1.largest)
    scales = E4M3.encode(exact.clamp_min(2.0**-9)).where(exact.isfinite(), _E4M3_NAN)
    return torch.cat([_to_e2m1_pairs(groups / E4M3.decode(scales)[..., None]), scales], -1), scales[..., :0]


def _decode_nvfp4(data: Tensor, _: Tensor) -> Tensor:
    pairs, scales = data.split([256, 32], -1)
    return _scaled(_from_e2m1_pairs(pairs), E4M3.decode(scales))


FORMATS = {
    "fp8": Format(1, True, "D + 4", lambda n: max(0, n - 4), lambda _: 4, _encode_fp8, _decode_fp8),
    "mxfp4": Format(
        2,
        True,
        "17 for every 32 elements",
        lambda n: 0 if n % 17 else n // 17 * 32,
        lambda head_dim: head_dim // 32,
        _encode_mxfp4,
        _decode_mxfp4,
    ),
    "int8": Format(3, True, "D + 4", lambda n: max(0, n - 4), lambda _: 4, _encode_int8, _decode_int8),
    "fp8_ds_mla": Format(4, False, "656", lambda n: 576 if n == 656 else 0, lambda _: 0, _encode_mla, _decode_mla),
    "fp8_v4": Format(5, False, "584", lambda n: 512 if n == 584 else 0, lambda _: 8, _encode_v4, _decode_v4),
    "fp8_v41": Format(6, False, "528", lambda n: 512 if n == 528 else 0, lambda _: 0, _encode_v41, _decode_v41),
    "nvfp4_v41": Format(7, False, "288", lambda n: 512 if n == 288 else 0, lambda _: 0, _encode_nvfp4, _decode_nvfp4),
}
