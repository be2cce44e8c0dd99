"""The models that the vLLM tests serve, and the same in transformers."""

import json
from unittest import mock

import torch
import transformers
from safetensors.torch import save_file

import published
import tiny
from indexcache import patch

# GLM-5.2's miniature is FFSF, so a second pipeline stage starts on a Shared layer.
QUANTISED = {"fp8": "v3.2", "w4a16": "glm-5.2", "w8a8": "glm-5.2"}
SELECTING = {"index_topk": 16, "index_topk_pattern": "FFSF"}  # for a dense model


def miniature(folder, model, scheme, seed=0, **overrides):
    """The folders of a published checkpoint's miniature and of its dequantised twin."""
    seed_torch = torch.manual_seed
    with mock.patch("torch.manual_seed", side_effect=lambda _: seed_torch(seed)):
        return published.write(folder, model, scheme, **overrides)


def rewritten(source, folder, *, without=None, **keys):
    """A copy of a checkpoint that lacks the tensors whose names hold `without`, and has other config keys."""
    folder.mkdir()
    tensors = {name: x for name, x in published.read(source).items() if without is None or without not in name}
    save_file(tensors, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(json.loads((source / "config.json").read_text()) | keys))
    return folder


def stock(folder, **overrides):
    """Its latent norms have the epsilon that vLLM gives them, since a near tie between keys can turn on that."""
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, **overrides)
    for name, module in model.named_modules():
        if name.endswith("_a_layernorm"):
            module.variance_epsilon = model.config.rms_norm_eps
    return model


def sharing(folder, pattern, **overrides):
    return tiny.share_by_hooks(stock(folder, **overrides), pattern)


def dense(folder, kind):
    return tiny.save_llama(folder, kind, head_dim=32)


def patched(folder, pattern=SELECTING["index_topk_pattern"], **options):
    model = stock(folder)
    patch(model, pattern, **{"top_k": SELECTING["index_topk"]} | options)
    return model


def code_bytes(tensors):
    """Of a miniature's quantised matrices, but for the layer that predicts further tokens."""
    matrices = (x for name, x in tensors.items() if name.endswith((".weight", "_packed")) and ".layers.4." not in name)
    return sum(x.nbytes for x in matrices if x.dtype not in (torch.bfloat16, torch.float32))
