"""A snapshot of a module notices every change that a shortcut around the module would miss."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook

import tiny
from indexcache.hf.changes import Snapshot, has_hooks, has_stock_forward


def _observe(*arguments):
    return None


def _set_data(module, change):
    module.weight.data = change(module.weight.data)


HOOKS = {
    "a hook": lambda layer: layer.mlp.act_fn.register_forward_hook(_observe),
    "a pre-hook": lambda layer: layer.self_attn.register_forward_pre_hook(_observe),
    "a global hook": lambda layer: register_module_forward_hook(_observe),
    "a global pre-hook": lambda layer: register_module_forward_pre_hook(_observe),
}
CHANGES = {
    "a forward": lambda layer: setattr(layer.input_layernorm, "forward", _observe),
    "a submodule": lambda layer: setattr(layer.mlp, "act_fn", copy.copy(layer.mlp.act_fn)),
    "a parameter": lambda layer: setattr(layer.mlp.up_proj, "weight", nn.Parameter(layer.mlp.up_proj.weight.data)),
    "a bias": lambda layer: setattr(layer.self_attn.o_proj, "bias", nn.Parameter(torch.ones(48))),
    "a buffer": lambda layer: layer.mlp.register_buffer("scale", torch.ones(1)),
    "a class": lambda layer: setattr(layer.mlp.up_proj, "__class__", type("Other", (nn.Linear,), {})),
    "moved data": lambda layer: _set_data(layer.mlp.up_proj, torch.clone),
    "a shape": lambda layer: _set_data(layer.mlp.up_proj, lambda data: data[:-1]),
    "strides": lambda layer: _set_data(layer.mlp.up_proj, lambda data: data.view(48, 64).t()),
    "a dtype": lambda layer: _set_data(layer.mlp.up_proj, lambda data: data.view(torch.int32)),
    "a setting": lambda layer: setattr(layer.input_layernorm, "variance_epsilon", 1.0),
    "a setting that becomes a tensor": lambda layer: setattr(layer.self_attn, "scaling", torch.ones(6)),
    "an added attribute": lambda layer: setattr(layer.self_attn, "sliding_window", 4),
    "a removed attribute": lambda layer: delattr(layer.self_attn, "scaling"),
    "training": lambda layer: layer.mlp.train(),
}


@pytest.fixture
def layer():
    return tiny.make_model("llama").requires_grad_(False).model.layers[0]


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_is_noticed(layer, change):
    snapshot = Snapshot(layer)
    assert snapshot.is_current()
    CHANGES[change](layer)
    assert not snapshot.is_current()
    assert Snapshot(layer).is_current()


@pytest.mark.parametrize("hook", HOOKS)
def test_a_hook_is_noticed_while_it_is_there(layer, hook):
    snapshot = Snapshot(layer)
    with HOOKS[hook](layer):
        assert has_hooks(layer)
        assert not snapshot.is_current()
    assert not has_hooks(layer)
    assert snapshot.is_current()


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.register_forward_hook(_observe, with_kwargs=True),
        lambda layer: setattr(layer.self_attn.config, "is_causal", False),
    ],
)
def test_only_a_thorough_snapshot_covers_own_hooks_and_the_config(layer, change):
    quick, thorough = Snapshot(layer), Snapshot(layer, thorough=True)
    change(layer)
    assert quick.is_current()
    assert not thorough.is_current()


@pytest.mark.parametrize("disguise", [lambda forward: forward, functools.wraps(nn.Linear.forward), torch.no_grad()])
def test_a_forward_on_a_class_is_noticed(layer, disguise, monkeypatch):
    snapshot = Snapshot(layer)
    assert has_stock_forward(layer.mlp.up_proj)
    monkeypatch.setattr(nn.Linear, "forward", disguise(lambda module, x: x))
    assert not snapshot.is_current()
    assert not has_stock_forward(layer.mlp.up_proj)
