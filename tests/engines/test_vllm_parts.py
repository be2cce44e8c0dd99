"""The parts of the plugin that import no vLLM: a rank's share of a stored matrix, and the means of paged keys."""

import json
from pathlib import Path

import pytest
import torch

import published
from indexcache.checkpoint.schemes import scheme_of
from indexcache.checkpoint.stored_weights import values_of
from indexcache.engines.vllm.inventory import Inventory
from indexcache.engines.vllm.stored import Context, ShardedLinear, Split

LAYER = "model.layers.0.self_attn"
ONE_LAYER = {"num_hidden_layers": 1, "n_routed_experts": 1}


def _checkpoint(folder, scheme):
    stored, twin = published.write(folder, "v3.2", scheme, **ONE_LAYER)
    keys = json.loads((stored / "config.json").read_text()).get("quantization_config")
    if scheme == "modelopt-file":  # as vLLM hands it over
        keys = json.loads((stored / "hf_quant_config.json").read_text()) | {"quant_method": "modelopt_fp4"}
    context = Context(scheme_of(keys), Path("miniature"), torch.float32, torch.device("cpu"))
    return context, published.read(stored), published.read(twin)


def _loaded(context, tensors, name, shape, split):
    module = ShardedLinear(name, context, tuple(shape), split, bias=False)
    for key in sorted(tensors, reverse=True):
        if key.startswith(f"{name}."):
            module.receive(key.rpartition(".")[2], tensors[key])
    module.prepare()
    return module


@pytest.mark.parametrize(
    "scheme", ["bf16", "fp8", "w8a8", "w4a16", "w4a16-asymmetric", "nvfp4", "modelopt-file", "modelopt-mixed", "mxfp8"]
)
def test_each_rank_has_exactly_its_part_of_the_matrix(scheme, tmp_path):
    context, stored, twin = _checkpoint(tmp_path, scheme)
    # The second of two ranks starts inside a block of q_b_proj, and so does every other of eight in o_proj.
    splits = [("q_b_proj", 0, 2), ("kv_a_proj_with_mqa", 0, 1), ("o_proj", 1, 2)]
    for module, axis, ranks in splits + [("o_proj", 1, 8)] * (scheme != "w4a16-asymmetric"):
        whole = twin[f"{LAYER}.{module}.weight"]
        for rank, part in enumerate(whole.chunk(ranks, axis)):
            layer = _loaded(context, stored, f"{LAYER}.{module}", whole.shape, Split(axis, rank, ranks))
            torch.testing.assert_close(values_of(layer.weight, torch.float32), part, atol=0, rtol=1e-6)
            x = torch.randn(2, part.shape[1])
            torch.testing.assert_close(layer(x), x @ part.T)


@pytest.mark.parametrize(
    ("scheme", "scales"), [("fp8", "weight_scale_inv"), ("w8a8", "weight_scale"), ("w4a16", "weight_scale")]
)
def test_codes_are_refused_without_their_scales_or_in_another_shape(scheme, scales, tmp_path):
    context, stored, _ = _checkpoint(tmp_path, scheme)
    name = f"{LAYER}.indexer.wk"
    with pytest.raises(ValueError, match=r"wk.weight is \[16, 64\], but the model's config needs \[32, 64\]"):
        _loaded(context, stored, name, (32, 64), Split())
    del stored[f"{name}.{scales}"]
    with pytest.raises(ValueError, match=r"wk.weight.* no scales"):
        _loaded(context, stored, name, (16, 64), Split())


def test_an_update_takes_effect_or_is_refused_with_nothing_changed(tmp_path):
    context, stored, twin = _checkpoint(tmp_path, "fp8")
    name = f"{LAYER}.indexer.wk"
    layer = _loaded(context, stored, name, (16, 64), Split())
    misfits = {"bias": torch.ones(16), "wieght": torch.ones(16, 64), "weight": stored[f"{name}.weight"].T}
    for role, tensor in misfits.items():
        with pytest.raises(ValueError, match=f"wk.{role}"):
            layer.receive(role, tensor)
    torch.testing.assert_close(values_of(layer.weight, torch.float32), twin[f"{name}.weight"])
    layer.receive("weight_scale", 2 * stored[f"{name}.weight_scale_inv"])
    layer.prepare()
    torch.testing.assert_close(values_of(layer.weight, torch.float32), 2 * twin[f"{name}.weight"])


@pytest.mark.parametrize("scheme", ["fp8", "w4a16"])
def test_the_inventory_misses_what_a_fused_tensor_would_hide(scheme, tmp_path):
    stored = published.read(published.write(tmp_path, "v3.2", scheme, n_routed_experts=4)[0])

    def missing(without):
        inventory = Inventory(experts=4)
        for name, tensor in stored.items():
            if without not in name:
                inventory.note(*name.rsplit(".", 1), tensor)
        return next(inventory.missing(), None)

    assert missing("nothing") is None
    assert missing("3.mlp.experts.2.up_proj") == "model.layers.3.mlp.experts.2.up_proj.weight"
    assert missing("3.mlp.experts.3.") == "model.layers.3.mlp.experts.3.gate_proj.weight"
    assert missing("1.self_attn.o_proj.weight_scale") == "the scales of model.layers.1.self_attn.o_proj.weight"
