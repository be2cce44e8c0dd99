"""Every causal model type in transformers is patched rightly or refused, as docs/reference/architectures.md lists.

python tests/hf/test_architectures.py    writes that page
"""

import copy
import re
import sys
import warnings
from collections import defaultdict
from pathlib import Path

import pytest
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

sys.path.insert(0, str(Path(__file__).parents[1]))

import tiny
from dense_oracle import K, with_oracle
from indexcache import families, patch, search
from indexcache.hf import miniature
from indexcache.hf.layout import find_layout

PAGE = Path(__file__).parents[2] / "docs/reference/architectures.md"
TYPES = sorted(name for name in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES if families.by_model_type(name) is None)
WORKS, NO_SEARCH, NOT_BUILT = "Accepted", "Accepted, but not by `search` or the retrieval test", "Not tried"

# For the types whose default config is incomplete, or has no layer that sees the whole context.
_HYBRID = {"num_hidden_layers": 3, "layer_types": ["full_attention", "linear_attention", "full_attention"]}
SETTINGS = {
    "bamba": {"attn_layer_indices": [0, 2], "num_hidden_layers": 3},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "gemma3n_text": {"num_hidden_layers": 5, "num_kv_shared_layers": 0},
    "granitemoehybrid": _HYBRID,
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_v1_moe": {"head_dim": 32},
    "lfm2_moe": _HYBRID | {"layer_types": ["full_attention", "conv", "full_attention"]},
    "ministral": {"head_dim": 32, "num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral": {"sliding_window": None},
    "nemotron": {"num_key_value_heads": 8},
}


def _shallow(config, depth):
    """Its text model with the first `depth` layers."""
    keys = config.get_text_config().to_dict()
    own = keys.get("num_hidden_layers", 0)
    cut = {key: x[:depth] for key, x in keys.items() if isinstance(x, list) and len(x) == own}
    return cut | ({"num_hidden_layers": depth} if own > depth else {})


def _tiny_model(model_type):
    """None if the type's default config gives none. A type that is refused at once stays on the meta device."""
    build = transformers.AutoModelForCausalLM.from_config
    try:
        config = transformers.AutoConfig.for_model(model_type, **SETTINGS.get(model_type, {}))
        with torch.device("meta"):
            whole = build(config)
    except Exception:
        return None
    layout = find_layout(whole)
    config = config if type(config.get_text_config()) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING else layout.config
    depth = layout.layers.indexed[:2][-1] + 1
    with miniature.aside():
        cuts = [{}] if config.get_text_config() is not config else [_shallow(config, depth), {}]
        return next(filter(None, (miniature.miniature(build, config, **cut) for cut in cuts)), None)


def _padded_logits(model, ids, cached):
    mask = tiny.left_padded(ids, (0, 3))["attention_mask"]
    if not cached:
        return model(ids, attention_mask=mask, use_cache=False).logits[:, -2:].float()
    first = model(ids[:, :-1], attention_mask=mask[:, :-1], use_cache=True)
    last = model(ids[:, -1:], attention_mask=mask, cache=first.cache, use_cache=True)
    return torch.cat([first.logits[:, -1:], last.logits], 1).float()


def _assert_close(actual, expected):
    assert (actual - expected).abs().max() < 2e-3 * expected.abs().max()


@torch.no_grad()
def outcome(model_type):
    """A heading of the page, or the reason for a refusal. Raises if an accepted model is wrong."""
    try:
        if (stock := _tiny_model(model_type)) is None:
            return NOT_BUILT
        model = copy.deepcopy(stock)
        pattern = ("FS" * 99)[: len(find_layout(model).indexed)]
        patch(model, pattern, top_k=K)
    except ValueError as error:
        reason = re.sub(r"^this \S+ model", "it", str(error).rpartition("tiny model: ")[2])
        reason = re.sub(r" for .* differed.*", " differed from stock's", reason)
        return re.sub(r"layer \d+", "a layer", reason.removeprefix("attention stays dense, since "))

    ids = tiny.make_tokens(length=30) % 29 + 3
    dense = _padded_logits(stock, ids, cached=False)
    for cached in (False, True):
        _assert_close(_padded_logits(model, ids[:, :K], cached), _padded_logits(stock, ids[:, :K], cached))
    with_oracle(stock, pattern)
    for cached in (False, True):
        _assert_close(_padded_logits(model, ids, cached), _padded_logits(stock, ids, cached))
    assert not torch.allclose(_padded_logits(model, ids, cached=False), dense, rtol=1e-5, atol=1e-6)

    try:
        result = search(model, [ids], keep=1)
    except ValueError as error:
        if "layers in turn" not in str(error):
            raise
        return NO_SEARCH
    patch(model, result.pattern, top_k=K)
    loss = torch.nn.functional.cross_entropy(model(ids).logits[:, :-1].flatten(0, 1), ids[:, 1:].flatten())
    assert result.loss == pytest.approx(float(loss), rel=1e-4)
    return WORKS


def _listed():
    rows = re.findall(r"(?m)^\| (.*?) \| (`.*) \|$", PAGE.read_text())
    return {name: heading for heading, names in rows for name in re.findall(r"`(.*?)`", names)}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", TYPES)
def test_each_type_is_right_or_refused(model_type):
    found = outcome(model_type)
    if f"transformers {transformers.__version__}." in PAGE.read_text():
        assert found == _listed()[model_type], f"run python {Path(__file__).name}"


def _write_page():
    types = defaultdict(list, {WORKS: [], NO_SEARCH: []})
    for model_type in TYPES:
        types[outcome(model_type)].append(f"`{model_type}`")
    rows = {heading: f"| {heading} | {', '.join(names)} |\n" for heading, names in types.items() if names}
    tried = "".join(rows.pop(heading, "") for heading in (WORKS, NO_SEARCH, NOT_BUILT))
    introduction = re.sub(r"transformers [\d.]+\.", f"transformers {transformers.__version__}.", PAGE.read_text())
    tables = f"| Result | `model_type` |\n|---|---|\n{tried}\n| Refused, because | `model_type` |\n|---|---|\n"
    PAGE.write_text(introduction.partition("| Result |")[0] + tables + "".join(sorted(rows.values())))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    _write_page()
