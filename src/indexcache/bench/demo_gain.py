"""The demo's first part: a dense model over its whole context, as it is and with sharing."""

import math
from typing import Any

import torch
from torch import Tensor

from indexcache.bench.harness import Setting, Turns
from indexcache.calibrate import auto, retrieval
from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.checkpoint import pretrained
from indexcache.pattern import Pattern
from indexcache.progress import bar
from indexcache.sample import sample_text

_NEW_TOKENS = 16


def measure(source: str, dtype: torch.dtype, context: int | None) -> dict[str, Any]:
    language_model = pretrained.load_model(source, dtype)
    limit = language_model.config.max_position_embeddings
    if (context or 0) > limit:
        raise ValueError(f"--context is over the model's limit of {limit}")
    length = (context or min(limit, 8192)) - _NEW_TOKENS
    tokenizer, text = pretrained.load_tokenizer(source, language_model.config), sample_text()
    unseen = tokenizer(text[len(text) * 4 // 5 :], verbose=False).input_ids  # a search keeps this fifth back
    sample = retrieval.hide_codes(unseen[:length], tokenizer, retrieval.CODES_PER_SAMPLE, seed=0)

    top_k = min(auto.DENSE_TOP_K, length // 4)  # so that a short context is sparse too
    profiled = auto.recall_or_profile(language_model, tokenizer, top_k)
    uniform = Pattern.uniform(len(profiled), round(1 / auto.DENSE_KEEP), offset=1)
    model, patterns = (
        CalibrationModel(language_model, top_k),
        {"dense": None, "uniform sharing": uniform, "auto": profiled},
    )
    runs = [_run(model, name, pattern, sample) for name, pattern in bar(patterns.items(), "Dense model", "run")]
    return {"tokens": sample.tokens.shape[1], "top_k": top_k, "questions": len(sample.questions), "runs": runs}


@torch.no_grad()
def _run(model: CalibrationModel, name: str, pattern: Pattern | None, sample: retrieval.Sample) -> dict[str, Any]:
    """One pass over the prompt gives its time, its loss and the answers."""
    model.set_letters(None if pattern is None else str(pattern))
    language_model, tokens, hidden = model.model, sample.tokens, []
    output = language_model(tokens[:, :16])  # mapped weights are read from the disk now, and not in the timed pass

    def advance(tokens: Tensor | None) -> None:
        """Reads a prompt, or else the likeliest next token."""
        nonlocal output
        tokens, cache = (output.logits.argmax(-1), output.cache) if tokens is None else (tokens, None)
        output = language_model(tokens, cache=cache, use_cache=True, logits_to_keep=1)

    setting = Setting(language_model.device, language_model.dtype)
    with language_model.get_decoder().register_forward_hook(lambda module, args, output: hidden.append(output[0])):
        first_token_seconds = setting.race({name: advance}, [tokens], Turns(1))[name]
    step_seconds = setting.race({name: advance}, [None], Turns(_NEW_TOKENS))[name]

    loss = float(torch.cat(list(model.token_losses(hidden[0], tokens))).mean())
    predictions = language_model.get_output_embeddings()(hidden[0][sample.answers.roll(-1, 1)]).argmax(-1)
    return {
        "name": name,
        "pattern": pattern and str(pattern),
        "first_token_seconds": first_token_seconds,
        "tokens_per_second": 1 / step_seconds,
        "perplexity": math.exp(loss),
        "codes_found": sum(retrieval.mark(sample, predictions)),
    }
