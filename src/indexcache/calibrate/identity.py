"""What must be the same for saved work to be continued."""

from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor

from indexcache.calibrate.model import CalibrationModel
from indexcache.checkpoint import fingerprint

Identity = dict[str, Any]


def identify(model: CalibrationModel, samples: Iterable[Tensor], trained: Collection[str] = ()) -> Identity:
    """The weights that are named in `trained` are left out, for the caller to account for."""
    kept = {"kept tokens": [model.options.sink_tokens, model.options.local_tokens]} if model.family.is_dense else {}
    return kept | {
        "model_type": model.config.model_type,
        "k": model.top_k,
        "int8": model.options.int8,
        "weights": fingerprint.fingerprint(model.model, lambda name: name not in trained),
        "samples": fingerprint.digest_of(samples),
    }


def is_sampled(saved: Identity) -> bool:
    """Whether the file is an older one, whose fingerprint took only a sample of the weights."""
    return not str(saved.get("weights")).startswith(fingerprint.PREFIX)


def upgraded(saved: Identity, wanted: Identity, model: CalibrationModel, trained: Collection[str] = ()) -> Identity:
    """An older file's identity, with today's fingerprint if its own is this model's."""
    if is_sampled(saved):
        candidates = fingerprint.sampled_fingerprints(model.model, lambda name: name not in trained)
        if saved.get("weights") in candidates:
            return saved | {"weights": wanted["weights"]}
    return saved


def require_same(path: object, saved: Identity, wanted: Identity) -> None:
    if changed := [name for name in {**wanted, **saved} if saved.get(name) != wanted.get(name)]:
        raise ValueError(f"{path} was made with other {' and '.join(changed)}; remove it, or save to another file")
