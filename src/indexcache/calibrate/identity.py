"""What must be the same for saved work to be continued."""

import hashlib
import json
from collections.abc import Collection, Iterable
from typing import Any

from torch import Tensor

from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.checkpoint import fingerprint
from indexcache.pattern.config import INDEXED_LAYERS_KEY, PATTERN_KEYS

Identity = dict[str, Any]

# Config keys that do not change what a model computes, or that the rest of an identity accounts for.
_IGNORED_KEYS = {*PATTERN_KEYS, INDEXED_LAYERS_KEY, "use_index_cache", "use_cache", "return_dict"}
_IGNORED_KEYS |= {"architectures", "dtype", "transformers_version"}


def identify(model: CalibrationModel, samples: Iterable[Tensor], trained: Collection[str] = ()) -> Identity:
    """The weights that are named in `trained` are left out, for the caller to account for."""
    return {
        "model_type": model.config.model_type,
        "k": model.top_k,
        "int8": model.options.int8,
        "weights": fingerprint.fingerprint(model.model, lambda name: name not in trained),
        "samples": fingerprint.digest_of(samples),
        "settings": _settings(model),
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
    changed = [name for name in {**wanted, **saved} if name != "settings" and saved.get(name) != wanted.get(name)]
    # Releases of transformers add and drop config keys, so only those that both sides have are compared.
    changed += [key for key, value in saved.get("settings", {}).items() if wanted["settings"].get(key, value) != value]
    if changed:
        raise ValueError(f"{path} was made with other {' and '.join(changed)}; remove it, or save to another file")


def _settings(model: CalibrationModel) -> dict[str, str]:
    """A short digest of each thing besides the weights that decides what the model computes."""
    ignored = _IGNORED_KEYS | set(model.family.top_k_keys(model.config, model.top_k))
    keys = model.config.to_dict()
    values = {key: keys[key] for key in keys if key not in ignored and not key.startswith(("_", "output_"))}
    adapted = [module for module in model.model.modules() if hasattr(module, "base_layer")]
    values["adapters"] = [
        [getattr(module, name, None) for name in ("scaling", "active_adapters", "disable_adapters")]
        for module in adapted
    ]
    values["kept tokens"] = model.options.sink_tokens, model.options.local_tokens
    texts = {key: json.dumps(value, sort_keys=True, default=str) for key, value in values.items()}
    return {key: hashlib.sha256(text.encode()).hexdigest()[:8] for key, text in texts.items()}
