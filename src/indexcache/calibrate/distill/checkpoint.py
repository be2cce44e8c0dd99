"""The file from which a distillation resumes. docs/reference/search.md has its format."""

import json
import math
import time
from pathlib import Path

import torch

from indexcache.calibrate import identity as identities
from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.distill.optimizer import TrainingState
from indexcache.calibrate.identity import Identity
from indexcache.files import replaced_file, safetensors_metadata

FORMAT = "indexcache.distillation"
VERSION = 1
TRAINED = "trained weights"  # in an identity: their fingerprint before the first step

_ADAM_STATE = ("step", "exp_avg", "exp_avg_sq")


class Checkpoint:
    def __init__(self, path: Path, identity: Identity) -> None:
        self._path, self._identity = path, identity
        self._next_save = 0.0

    @property
    def exists(self) -> bool:
        return self._path.exists() and self._path.stat().st_size > 0

    @property
    def is_due(self) -> bool:
        return time.monotonic() > self._next_save

    def save(self, state: TrainingState) -> None:
        from safetensors.torch import save_file

        started = time.monotonic()
        tensors = {"losses": torch.tensor(state.losses, dtype=torch.float64)}
        for name, weight in state.weights.items():
            tensors[f"weight/{name}"] = weight
            tensors |= {f"{kind}/{name}": state.adam[name][kind] for kind in _ADAM_STATE}
        described = {"identity": json.dumps(self._identity), "rates": json.dumps(state.rates)}
        with replaced_file(self._path) as scratch:
            save_file(tensors, scratch, {"format": FORMAT, "version": str(VERSION), **described})
        self._next_save = started + 30 * (time.monotonic() - started)  # saving takes at most a thirtieth of the time

    def load(self, model: CalibrationModel, fresh: TrainingState) -> TrainingState:
        """The saved state, if it is that of a run on this model. `fresh` is how a new run would start."""
        saved_identity, state = self._read()
        wanted = self._identity
        if identities.is_sampled(saved_identity) and _same_rates(state, fresh):
            # Such a file holds no fingerprint of the trained weights, but each one's rate is a multiple of its norm.
            saved_identity[TRAINED] = wanted[TRAINED]
        elif _holds(model, state):
            # This model is where the saved run left it.
            wanted = wanted | {TRAINED: saved_identity.setdefault(TRAINED, wanted[TRAINED])}
        identities.require_same(self._path, identities.upgraded(saved_identity, wanted, model, fresh.weights), wanted)
        self._identity = wanted
        return state

    def _read(self) -> tuple[Identity, TrainingState]:
        from safetensors.torch import load_file

        path, metadata = self._path, safetensors_metadata(self._path)
        if metadata.get("format") != FORMAT:
            raise FileExistsError(f"{path} exists and is not a distillation checkpoint, so it is not replaced")
        if metadata.get("version") != str(VERSION):
            raise ValueError(f"{path} has checkpoint version {metadata.get('version')}; this release reads {VERSION}")
        try:
            # Copies, since the file is replaced as training goes on.
            tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
            rates = json.loads(metadata["rates"])
            weights = {name: tensors[f"weight/{name}"] for name in rates}
            adam = {name: {kind: tensors[f"{kind}/{name}"] for kind in _ADAM_STATE} for name in rates}
            return json.loads(metadata["identity"]), TrainingState(weights, rates, adam, tensors["losses"].tolist())
        except (KeyError, TypeError, ValueError) as error:
            raise ValueError(f"{path} is a damaged checkpoint ({type(error).__name__}: {error})") from None


def _same_rates(saved: TrainingState, fresh: TrainingState) -> bool:
    return all(math.isclose(saved.rates.get(name, 0), rate, rel_tol=1e-5) for name, rate in fresh.rates.items())


def _holds(model: CalibrationModel, state: TrainingState) -> bool:
    """Whether the model's weights are the saved ones."""
    shared = [(weight, state.weights[name]) for name, weight in model.model.named_parameters() if name in state.weights]
    return bool(shared) and all(not x.is_meta and torch.equal(x, saved.to(x)) for x, saved in shared)
