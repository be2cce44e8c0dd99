"""Checking the options of `patch` against a model, and filling in their defaults."""

import dataclasses
import math
import warnings

from indexcache import families
from indexcache.attention import dense
from indexcache.attention.plan import LOCAL_KEY, SINK_KEY, Options
from indexcache.hf.layout import ModelLayout
from indexcache.ops import arguments
from indexcache.pattern import Pattern
from indexcache.pattern import config as config_keys


def checked_options(
    layout: ModelLayout,
    backend: str | None = None,
    int8: bool = False,
    top_k: int | None = None,
    sink_tokens: int | None = None,
    local_tokens: int | None = None,
) -> Options:
    config, family = layout.config, layout.family
    backend, int8 = arguments.choice("backend", backend), arguments.flag("int8", int8)
    if family.is_dense:
        if top_k in (None, family.config_top_k(config)):
            top_k = family.config_top_k(config)
            sink_tokens = getattr(config, SINK_KEY, None) if sink_tokens is None else sink_tokens
            local_tokens = getattr(config, LOCAL_KEY, None) if local_tokens is None else local_tokens
        if top_k is None:
            raise ValueError(families.dense_needs(config.model_type, "top_k"))
        if int8:
            warnings.warn("int8 is for indexers, so it changes nothing in a dense model", stacklevel=3)
        return dataclasses.replace(dense.checked_options(top_k, sink_tokens, local_tokens, backend), int8=int8)

    if sink_tokens is not None or local_tokens is not None:
        raise ValueError("sink_tokens and local_tokens are for dense models; this one has an indexer")
    if top_k is not None:
        top_k, step = arguments.integer("top_k", top_k, least=1), family.top_k_step(config)
        if top_k % step:
            raise ValueError(f"top_k must be a multiple of {step}, since this model selects so many tokens together")
    return Options(backend, int8, top_k)


def with_indexer_loss(options: Options, indexer_loss: float, indexer_warmup: bool) -> Options:
    indexer_loss = arguments.real("indexer_loss", indexer_loss)
    if not 0 <= indexer_loss < math.inf:
        raise ValueError(f"indexer_loss must be 0 or above, not {indexer_loss}")
    if arguments.flag("indexer_warmup", indexer_warmup) and not indexer_loss:
        raise ValueError("indexer_warmup trains the indexers, so it needs an indexer_loss above 0")
    return dataclasses.replace(options, indexer_loss=indexer_loss, indexer_warmup=indexer_warmup)


def with_top_k(layout: ModelLayout, options: Options, top_k: int) -> Options:
    """Counts of kept tokens that were the defaults follow the new k, and others stay."""
    defaults = checked_options(layout, top_k=options.top_k)
    sink = None if options.sink_tokens == defaults.sink_tokens else options.sink_tokens
    local = None if options.local_tokens == defaults.local_tokens else options.local_tokens
    return checked_options(layout, options.backend, options.int8, top_k, sink, local)


def config_pattern(layout: ModelLayout) -> Pattern:
    if not layout.indexed:
        return Pattern("F")
    keys = config_keys.read_config(layout.config)
    pattern = Pattern(config_keys.read_letters(keys))
    # transformers fills indexer_types when it builds a config, so a key set later silently does nothing.
    if ("index_topk_pattern" in keys or "index_topk_freq" in keys) and (other := config_keys.vllm_disagreement(keys)):
        warnings.warn(other, stacklevel=3)
    return pattern
