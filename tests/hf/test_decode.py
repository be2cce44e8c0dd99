"""A decode step's shortcuts: each is taken, gives stock's results, and yields to whatever it would bypass."""

import copy

import pytest
import torch
from torch.nn.modules.module import register_module_forward_hook

import tiny
from indexcache import patch
from indexcache.bench.models.long_cache import attention_ops
from indexcache.ops import linear

IDS = tiny.make_tokens(length=30)


def decode(model, mask=None, between=lambda: None):
    """The logits of the last four tokens, taken one at a time. `between` runs ahead of the last two."""
    mask = torch.ones_like(IDS) if mask is None else mask
    cache, logits = model(IDS[:, :26], attention_mask=mask[:, :26]).cache, []
    for end in range(27, 31):
        if end == 29:
            between()
        logits.append(model(IDS[:, end - 1 : end], attention_mask=mask[:, :end], cache=cache).logits)
    return torch.cat(logits, 1)


def dense(family="llama", backend=None, dtype=torch.float32):
    model = tiny.make_model(family, dtype)
    patch(model, "FSFS", backend, top_k=12)
    return model


@torch.no_grad()
@pytest.mark.parametrize("family", ["llama", "ministral", "qwen2", "qwen3", "smollm3"])
def test_a_dense_layer_decodes_without_calling_its_modules(family, monkeypatch):
    mask, model, called = tiny.left_padded(IDS)["attention_mask"], dense(family), []
    expected, call = decode(dense(family, "reference"), mask), torch.nn.Module.__call__
    monkeypatch.setattr(torch.nn.Module, "__call__", lambda self, *a, **k: called.append(self) or call(self, *a, **k))
    tiny.assert_close(decode(model, mask), expected)
    model.generate(IDS, attention_mask=mask, max_new_tokens=3)
    assert called.count(model.model.layers[0].mlp) == 2  # for the two prompts


@torch.no_grad()
def test_it_has_the_bits_of_the_same_kernels_called_one_at_a_time(monkeypatch):
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 1)
    model = dense("qwen3", dtype=torch.bfloat16)
    with register_module_forward_hook(lambda *arguments: None):  # which the prepared step leaves to the modules
        expected = decode(model)
    assert torch.equal(decode(model), expected)


def _double(module, args, out):
    return 2 * out


CHANGES = {
    "a hook": lambda layer: layer.mlp.act_fn.register_forward_hook(_double),
    "a hook on attention": lambda layer: layer.self_attn.register_forward_hook(lambda m, a, out: (2 * out[0], None)),
    "a hook for all": lambda layer: register_module_forward_hook(lambda m, a, out: 2 * out if m is layer.mlp else out),
    "a wrapper": lambda layer: setattr(layer.mlp, "up_proj", torch.nn.Sequential(layer.mlp.up_proj, torch.nn.ReLU())),
    "a forward": lambda layer: setattr(layer.input_layernorm, "forward", lambda x: x),
    "a write": lambda layer: layer.self_attn.o_proj.weight.data.mul_(2),
    "new data": lambda layer: setattr(layer.mlp.up_proj.weight, "data", 2 * layer.mlp.up_proj.weight.data),
    "a bias": lambda layer: setattr(layer.self_attn.o_proj, "bias", torch.nn.Parameter(torch.ones(layer.hidden_size))),
    "a setting": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 1.0),
}


@torch.no_grad()
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_steps_is_noticed(change):
    def changed(model):
        handles = []
        logits = decode(model, between=lambda: handles.append(CHANGES[change](model.model.layers[1])))
        getattr(handles[0], "remove", list)()
        return logits

    found = changed(dense())
    tiny.assert_close(found, changed(dense(backend="reference")))
    assert (found - decode(dense())).abs().max() > 1e-2


@torch.no_grad()
def test_a_replaced_rope_function_is_used(monkeypatch):
    model, reference = dense(), dense(backend="reference")
    monkeypatch.setattr("transformers.models.llama.modeling_llama.apply_rotary_pos_emb", lambda q, k, *angles: (q, k))
    tiny.assert_close(decode(model), decode(reference))


@torch.no_grad()
def test_copies_of_a_model_and_of_a_cache_decode_apart():
    model = dense()
    twin, cache = copy.deepcopy(model), model(IDS[:, :27]).cache
    model(IDS[:, 27:28], cache=cache)
    twin.model.layers[0].mlp.down_proj.weight.zero_()
    expected = twin(IDS[:, 28:29], cache=copy.deepcopy(cache)).logits
    shallow = copy.copy(cache)
    shallow.layers = [copy.copy(layer) for layer in cache.layers]
    tiny.assert_close(twin(IDS[:, 28:29], cache=cache).logits, expected)
    keys = cache.layers[0].keys.clone()
    model(IDS[:, 29:], cache=shallow)
    assert torch.equal(cache.layers[0].keys, keys)


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_latent_layer_dispatches_at_most_forty_ops(dtype, monkeypatch):
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 1)  # as at the real size
    model = tiny.make_model("glm_moe_dsa", dtype)
    patch(model, "FSSS")
    cache = model(IDS[:, :28]).cache
    model(IDS[:, 28:29], cache=cache)
    full, shared, *_ = attention_ops(model.model, lambda: model(IDS[:, 29:], cache=cache))
    assert (full.count("append_rows"), full.count("select"), shared.count("append_rows")) == (2, 1, 1)
    assert len(shared) < len(full) <= 40, full


@torch.no_grad()
def test_hooks_on_norms_are_called_in_a_latent_layer():
    model = tiny.make_model("glm_moe_dsa")
    attention = model.model.layers[0].self_attn
    attention.kv_a_layernorm.register_forward_hook(_double)
    attention.indexer.k_norm.register_forward_hook(lambda module, args, out: -out)
    expected = decode(model)
    patch(model)
    tiny.assert_close(decode(model), expected)


@torch.no_grad()
@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])
@pytest.mark.parametrize("tokens", [1, 3])
def test_experts_go_to_the_kernel(family, tokens, monkeypatch, native_calls):
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 1)
    model = tiny.make_model(family)
    experts = next(module for module in model.modules() if hasattr(module, "gate_up_proj"))
    chosen = torch.tensor([[2, 0], [0, 1], [1, 2]])[:tokens]
    inputs = torch.randn(tokens, model.config.hidden_size), chosen, torch.rand(tokens, 2)
    expected = experts(*inputs)
    patch(model)
    tiny.assert_close(experts(*inputs), expected)
    assert native_calls == ["linear"] * 2 * len(chosen.unique())


@torch.no_grad()
def test_a_bf16_prompt_is_multiplied_in_fp32_without_bf16_instructions(monkeypatch):
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 1)
    monkeypatch.setenv("INDEXCACHE_CPU_ISA", "portable")
    model = tiny.make_model("glm_moe_dsa", torch.bfloat16)
    patch(model)
    with torch.profiler.profile(record_shapes=True) as profile:
        model(IDS)
    products = [event for event in profile.events() if event.name in ("aten::mm", "aten::bmm", "aten::_grouped_mm")]
    wide = [event for event in products if event.input_dtypes[0] == "float"]
    assert len(wide) == len(products) > 40
