"""Digests by which saved work knows the model and the samples that it was made with."""

import contextlib
import hashlib
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor, nn

from indexcache.checkpoint.shards import as_bytes
from indexcache.checkpoint.stand_ins import StoredModule, is_streamed
from indexcache.checkpoint.stored_weights import StoredWeight
from indexcache.progress import bar

PREFIX = "sha256:"  # which the sampled fingerprints of older files lack

_PIECE = 1 << 22  # elements widened at a time


class _Weight(NamedTuple):
    """An entry of the stock model's state dict."""

    name: str
    shape: tuple[int, ...]
    tensor: Tensor  # for a stored module, only its dtype counts
    stored: Sequence[StoredWeight] = ()

    def values(self) -> Iterator[Tensor]:
        """Flat, and in pieces."""
        tensors = (weight.read_values(self.tensor.dtype) for weight in self.stored) if self.stored else [self.tensor]
        for tensor in tensors:
            for piece in () if tensor.is_meta else tensor.detach().flatten().split(_PIECE):
                yield (piece.float() if piece.is_floating_point() else piece).cpu().contiguous()

    def content(self) -> Iterator[Tensor]:
        """The values, but for quantised ones their codes and scales, which are a quarter as much to digest or less."""
        if not any(weight.is_quantized for weight in self.stored):
            return self.values()
        return (as_bytes(entry.read()) for weight in self.stored for entry in weight.entries.values())


def fingerprint(model: nn.Module, include: Callable[[str], bool] = lambda name: True) -> str:
    """Covers every value of the named weights, but not their device, their offloading or a lossless change of dtype."""
    digest = hashlib.sha256()
    for weight in bar(_weights(model, ""), "Fingerprint", "weight", shown=is_streamed(model)):
        if include(weight.name):
            digest.update(repr((weight.name, weight.shape)).encode())
            for piece in weight.content():
                digest.update(piece.numpy().data)
    return PREFIX + digest.hexdigest()[:32]


def sampled_fingerprints(model: nn.Module, include: Callable[[str], bool] = lambda name: True) -> list[str]:
    """What older files hold: about 61 values of each parameter that was not offloaded when they were written.

    There is one for the model as it is placed now, and one for it with nothing offloaded. For a streamed model there
    is one for each place from which a memory limit could have offloaded the rest.
    """
    is_resident = {name: not weight.is_meta for name, weight in model.named_parameters()}
    samples: dict[str, Tensor] = {}
    seen: set[StoredWeight] = set()  # a tied weight counts once
    for weight in _weights(model, ""):
        is_parameter = weight.stored[0] not in seen if weight.stored else weight.name in is_resident
        if is_parameter and include(weight.name) and not weight.tensor.is_meta:
            samples[weight.name] = _sample(weight)
            seen.update(weight.stored)

    digest = hashlib.sha256()
    prefixes = [digest.hexdigest()[:16]]
    for sample in samples.values():
        digest.update(_described(sample))
        prefixes.append(digest.hexdigest()[:16])
    as_placed = digest_of(x for name, x in samples.items() if is_resident.get(name, True))
    return [as_placed, *(prefixes if is_streamed(model) else prefixes[-1:])]


def digest_of(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(_described(tensor))
    return digest.hexdigest()[:16]


def _described(tensor: Tensor) -> bytes:
    return repr(tuple(tensor.shape)).encode() + tensor.cpu().numpy().tobytes()


def _sample(weight: _Weight) -> Tensor:
    step, passed, picked = max(1, math.prod(weight.shape) // 61), 0, [torch.empty(0)]
    for piece in weight.values():
        picked.append(piece[-passed % step :: step].clone())
        passed += len(piece)
    return torch.cat(picked)


def _weights(module: nn.Module, prefix: str) -> Iterator[_Weight]:
    """One that is offloaded is in memory only until the next module's turn."""
    if isinstance(module, StoredModule):
        for name, matrices in module.stored().items():
            yield _Weight(prefix + name, module.stock_shape(matrices), module.like, matrices)
    with _in_memory(module):
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            yield _Weight(prefix + name, tuple(weight.shape), weight)
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if name not in vars(module)["_non_persistent_buffers_set"]:
                yield _Weight(prefix + name, tuple(buffer.shape), buffer)
        for name, child in module.named_children():
            yield from _weights(child, f"{prefix}{name}.")


def _in_memory(module: nn.Module) -> contextlib.AbstractContextManager[object]:
    if "_hf_hook" not in vars(module):
        return contextlib.nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(module)
