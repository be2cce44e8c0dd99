"""The pattern "auto": a profile on built-in text, which is made once for a model and remembered."""

import contextlib
import hashlib
import json
import warnings

from torch import nn

from indexcache.calibrate import data, retrieval
from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.ranks import Ranks
from indexcache.calibrate.search.methods import Search
from indexcache.calibrate.sweep.run import DEFAULT_MEMORY
from indexcache.checkpoint.pretrained import load_tokenizer
from indexcache.families.base_family import Family
from indexcache.files import cache_folder
from indexcache.hf.installation import existing_installation
from indexcache.hf.layout import find_layout
from indexcache.hf.patch_options import checked_options
from indexcache.pattern import Pattern
from indexcache.pattern.config import context_limit
from indexcache.protocols import Config, Tokenizer
from indexcache.sample import sample_text
from indexcache.search_result import SearchResult

DENSE_TOP_K = 2048
DENSE_KEEP = 1 / 2
DSA_KEEP = 1 / 4

# A dense model's layers rank alike at any k, so a small one lets a short sample be sparse.
_PROFILE_TOP_K = 192
_TOKENS_PER_KEY = 12  # in the sample, for each that a query selects
_MIN_TOKENS = 1024  # which have room for the codes
_MAX_TOKENS = 1 << 16  # which the built-in text can fill
_FOLDER = "profiles-v1"


def default_top_k(family: Family, config: Config) -> int | None:
    """None where the model has a k of its own."""
    return DENSE_TOP_K if family.is_dense and family.config_top_k(config) is None else None


def recall_or_profile(
    model: nn.Module, tokenizer: Tokenizer | None = None, top_k: int | None = None, backend: str | None = None
) -> Pattern:
    """The pattern for a transformers model, patched or not, that is to run with `top_k`. It is left as it was."""
    calibrated = _for_profile(model, top_k, backend)
    sample = _sample(calibrated, _own_tokenizer(calibrated) if tokenizer is None else tokenizer)
    search = Search(
        calibrated,
        [sample.tokens],
        DENSE_KEEP if calibrated.family.is_dense else DSA_KEEP,
        Ranks(),
        None,
        method="profile",
        exact=False,
        stages=1,
        memory=DEFAULT_MEMORY // 2,
        answers=[sample.answers] if sample.questions else None,
    )
    name = hashlib.sha256(json.dumps(search.result.identity, sort_keys=True).encode()).hexdigest()[:32]
    path = cache_folder() / _FOLDER / f"{name}.json"
    with contextlib.suppress(OSError, ValueError):  # a file that is absent or damaged is made again
        remembered = SearchResult.load(path)
        remembered.keep = search.result.keep
        return remembered.pattern

    result = search.run()
    try:
        path.unlink(missing_ok=True)
        result.save(path)
    except OSError as error:
        warnings.warn(f"the profile cannot be remembered, so the next call will repeat it: {error}", stacklevel=3)
    return result.pattern


def _for_profile(model: nn.Module, top_k: int | None, backend: str | None) -> CalibrationModel:
    """With options that owe nothing to an earlier patch."""
    layout = find_layout(model)
    if layout.family.is_dense:
        wanted = top_k or layout.family.config_top_k(layout.config) or DENSE_TOP_K
        top_k = min(wanted, _PROFILE_TOP_K, context_limit(layout.config) // 4)
    calibrated = CalibrationModel(model, None if existing_installation(layout) else top_k)
    calibrated.options = checked_options(layout, backend, top_k=top_k)
    return calibrated


def _own_tokenizer(model: CalibrationModel) -> Tokenizer:
    advice = 'the pattern "auto" needs the model\'s tokenizer; pass it to patch as `tokenizer`'
    if not model.layout.source:
        raise ValueError(f"this model was not loaded from a folder or the Hub, and {advice}")
    try:
        return load_tokenizer(model.layout.source, model.config)
    except (OSError, ValueError) as error:
        raise ValueError(f"{error}, and {advice}") from None


def _sample(model: CalibrationModel, tokenizer: Tokenizer) -> retrieval.Sample:
    wanted = _TOKENS_PER_KEY * model.family.top_k_tokens(model.config, model.top_k)
    length = min(max(wanted, _MIN_TOKENS), _MAX_TOKENS, context_limit(model.config))
    text = data.windows(sample_text(), tokenizer, length, count=1)[0]
    return retrieval.hide_codes(text, tokenizer, retrieval.CODES_PER_SAMPLE, seed="profile")
