"""`patch`: putting the ops into one transformers model."""

import os
import warnings

import torch
from torch import nn

from indexcache import backends
from indexcache.calibrate import auto
from indexcache.hf import trial
from indexcache.hf.compat import require_transformers
from indexcache.hf.installation import Patch, install
from indexcache.hf.layout import find_layout
from indexcache.hf.patch_options import checked_options, config_pattern, with_indexer_loss
from indexcache.pattern import Pattern, is_untested_uniform
from indexcache.pattern.letters import is_auto
from indexcache.protocols import Tokenizer
from indexcache.search_result import named_search


def patch(
    model: nn.Module,
    pattern: Pattern | str | os.PathLike[str] | None = None,
    backend: str | None = None,
    *,
    int8: bool = False,
    top_k: int | None = None,
    sink_tokens: int | None = None,
    local_tokens: int | None = None,
    indexer_loss: float = 0.0,
    indexer_warmup: bool = False,
    tokenizer: Tokenizer | None = None,
) -> Patch:
    """Makes this one model run truly sparse attention, sharing indices between layers as `pattern` says.

    `pattern` is letters, "auto", or a search's file, which also gives its `top_k`. The default is the config's. "auto"
    profiles the model on built-in text, which takes a few forward passes' time, and remembers the result. It loads the
    model's own `tokenizer`, unless one is given.

    `int8` makes the indexers score in the exact int8 mode. Patching again replaces all the options. The weights, the
    state dict and the config's keys are not changed, and a model that is refused is left as it was. On a CPU, linear
    layers and norms also get faster kernels.

    `top_k` is how many keys a query attends to. For a DSA model it overrides the config's. A dense model, of any
    architecture, needs it or "auto", and then selects with its own queries and keys: the result is stock's up to
    `top_k` tokens, and **an approximation** beyond. Among those keys are always the first `sink_tokens` and the latest
    `local_tokens`; by default 4 and 64, but at most an eighth and a quarter of `top_k`.

    In training mode, `indexer_loss` times the multi-layer KL is added to the model's loss. It trains the Full layers'
    indexers for the layers that they serve, and changes no other gradient. With `indexer_warmup`, a model in training
    mode attends densely, and the KL covers every key rather than the selected ones.

    Returns a handle, whose `pattern` is the pattern in force and whose `remove()` restores the model.

    >>> import indexcache
    >>> handle = indexcache.patch(model, "FSSF")
    >>> model.generate(input_ids, max_new_tokens=4).shape
    torch.Size([1, 44])
    >>> handle.remove()
    """
    require_transformers()
    layout = find_layout(model)
    if search := named_search(pattern):
        pattern, top_k = search.pattern, search.identity.get("k") if top_k is None else top_k
    if is_auto(pattern) and top_k is None:
        top_k = auto.default_top_k(layout.family, layout.config)
    options = checked_options(layout, backend, int8, top_k, sink_tokens, local_tokens)
    options = with_indexer_loss(options, indexer_loss, indexer_warmup)
    if backend is not None:
        device = next((layout.stack or layout.standalone)[0].parameters()).device
        backends.choose(backend, torch.device("cpu") if device.type == "meta" else device)
    if pattern is not None and not layout.indexed:
        raise ValueError("pattern does not apply: this model has no stack of indexer layers to share between")
    if is_auto(pattern):
        pattern = auto.recall_or_profile(model, tokenizer, top_k, backend)
    letters = config_pattern(layout) if pattern is None else Pattern(pattern)  # type: ignore[arg-type]
    trial.require_as_stock(layout)
    handle = install(model, layout, letters, options).handle
    if layout.family.is_dense and pattern is not None and is_untested_uniform(letters):
        warnings.warn(
            f"{letters} is a uniform pattern, under which a dense model can keep its loss and yet fail to retrieve; "
            'the pattern "auto" finds the layers that must be Full',
            stacklevel=2,
        )
    return handle
