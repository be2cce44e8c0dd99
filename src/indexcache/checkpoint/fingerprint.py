"""Digests by which saved work knows the model and the samples that it was made with."""

import contextlib
import hashlib
from collections.abc import Callable, Iterable, Iterator

import torch
from torch import Tensor, nn

PREFIX = "sha256:"  # which the sampled fingerprints of older files lack

_PIECE = 1 << 22  # elements widened at a time


def fingerprint(model: nn.Module, include: Callable[[str], bool] = lambda name: True) -> str:
    """Covers every value of the named weights, but not their device, their offloading or a lossless change of dtype."""
    digest = hashlib.sha256()
    for name, tensor in _weights(model, ""):
        if not include(name):
            continue
        digest.update(repr((name, tuple(tensor.shape))).encode())
        for piece in () if tensor.is_meta else tensor.detach().flatten().split(_PIECE):
            digest.update((piece.float() if piece.is_floating_point() else piece).cpu().contiguous().numpy())
    return PREFIX + digest.hexdigest()[:32]


def sampled_fingerprints(model: nn.Module, include: Callable[[str], bool] = lambda name: True) -> list[str]:
    """What older files hold: about 61 values of each parameter that was not offloaded when they were written.

    There is one for the model as it is placed now, and one for it with nothing offloaded.
    """
    resident = {name: not weight.is_meta for name, weight in model.named_parameters() if include(name)}
    samples = {
        name: weight.detach().flatten()[:: max(1, weight.numel() // 61)].to("cpu", torch.float32, copy=True)
        for name, weight in _weights(model, "")
        if name in resident and not weight.is_meta
    }
    return [digest_of(x for name, x in samples.items() if resident[name]), digest_of(samples.values())]


def digest_of(tensors: Iterable[Tensor]) -> str:
    digest = hashlib.sha256()
    for tensor in tensors:
        digest.update(repr(tuple(tensor.shape)).encode() + tensor.cpu().numpy().tobytes())
    return digest.hexdigest()[:16]


def _weights(module: nn.Module, prefix: str) -> Iterator[tuple[str, Tensor]]:
    """The entries of the state dict. One that is offloaded is in memory only until the next module's turn."""
    with _in_memory(module):
        for name, weight in module.named_parameters(recurse=False, remove_duplicate=False):
            yield prefix + name, weight
        for name, buffer in module.named_buffers(recurse=False, remove_duplicate=False):
            if name not in vars(module)["_non_persistent_buffers_set"]:
                yield prefix + name, buffer
        for name, child in module.named_children():
            yield from _weights(child, f"{prefix}{name}.")


def _in_memory(module: nn.Module) -> contextlib.AbstractContextManager[object]:
    if "_hf_hook" not in vars(module):
        return contextlib.nullcontext()
    from accelerate.utils import align_module_device

    return align_module_device(module)
