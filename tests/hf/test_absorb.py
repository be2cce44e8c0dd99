"""Latent attention reads the `kv_b_proj` that stock would apply at this moment."""

import copy

import accelerate
import peft
import pytest
import torch
from torch import nn

import tiny
from indexcache import patch
from indexcache.attention.call import AttentionCall


class Fp8Linear(nn.Linear):
    """Weights stored as FP8 checkpoints have them, so that `weight` alone is wrong."""

    def __init__(self, source):
        super().__init__(source.in_features, source.out_features, bias=False)
        self.weight_scale_inv = nn.Parameter(source.weight.abs().max() / 448)
        self.weight = nn.Parameter((source.weight / self.weight_scale_inv).to(torch.float8_e4m3fn))

    def forward(self, x):
        return x @ (self.weight.float() * self.weight_scale_inv).T


def assert_like_stock(model):
    ids, stock = tiny.make_tokens(), copy.deepcopy(model)
    patch(stock).remove()
    tiny.assert_close(model(ids).logits, stock(ids).logits)


@pytest.fixture
def model():
    model = tiny.make_model("glm_moe_dsa")
    patch(model)
    with torch.no_grad():
        model(tiny.make_tokens())
    return model


@torch.no_grad()
def test_weights_changed_after_patching(model):
    first, second, third, _ = (layer.self_attn for layer in model.model.layers)
    first.kv_b_proj.weight.data.mul_(2)
    second.kv_b_proj.register_forward_hook(lambda module, args, out: -out)
    nn.utils.parametrizations.weight_norm(third.kv_b_proj).parametrizations.weight.original0.mul_(3)
    assert_like_stock(model)


@torch.no_grad()
def test_fp8_weights(model):
    for layer in model.model.layers:
        for parent, names in ((layer.self_attn, "kv_b_proj q_b_proj"), (layer.self_attn.indexer, "wk wq_b")):
            for name in names.split():
                setattr(parent, name, Fp8Linear(getattr(parent, name)))
    assert_like_stock(model)


class Scaled(nn.Module):
    """A wrapper with a setting of its own, which notes how many rows each call has."""

    def __init__(self, inner):
        super().__init__()
        self.inner, self.factor, self.rows = inner, 2.0, []

    def forward(self, x):
        self.rows.append(x.shape[-2])
        return self.factor * self.inner(x)


@torch.no_grad()
@pytest.mark.parametrize("wrapped", [False, True])
def test_hooks_that_observe_see_only_the_tokens_latents(wrapped):
    model, ids, inputs, outputs = tiny.make_model("glm_moe_dsa"), tiny.make_tokens(), [], []
    attention = model.model.layers[0].self_attn
    attention.kv_b_proj.register_forward_pre_hook(lambda module, args: inputs.append(args[0]))
    attention.kv_b_proj.register_forward_hook(lambda module, args, out: outputs.append(out))
    attention.kv_b_proj = Scaled(attention.kv_b_proj) if wrapped else attention.kv_b_proj
    model(ids)
    patch(model)
    model(ids[:, 39:], cache=model(ids[:, :39]).cache)
    for stock, *ours in (inputs, outputs):
        tiny.assert_close(torch.cat(ours, 2), stock)


@torch.no_grad()
def test_a_wrapper_is_absorbed_once(model):
    attention = model.model.layers[0].self_attn
    wrapper = attention.kv_b_proj = Scaled(attention.kv_b_proj)
    for _ in range(2):
        model.generate(tiny.make_tokens(), max_new_tokens=5)
    assert wrapper.rows == [16, attention.kv_lora_rank + 1, 16]  # each prompt checks the matrix on a few tokens


@torch.no_grad()
def test_offloaded_weights_are_not_read_for_each_token(model):
    projection, reads = model.model.layers[0].self_attn.kv_b_proj, []
    expected = model.generate(tiny.make_tokens(), max_new_tokens=5)

    class Store(dict):
        def __getitem__(self, name):
            reads.append(name)
            return super().__getitem__(name)

    hook = accelerate.hooks.AlignDevicesHook("cpu", offload=True, weights_map=Store(projection.state_dict()))
    accelerate.hooks.add_hook_to_module(projection, hook)
    assert torch.equal(model.generate(tiny.make_tokens(), max_new_tokens=5), expected)
    assert len(reads) == 2


CHANGES = {
    "data": lambda wrapper, outside: wrapper.inner.weight.data[5, 3].add_(0.5),
    "negated": lambda wrapper, outside: wrapper.inner.weight.data.neg_(),
    "setting": lambda wrapper, outside: setattr(wrapper, "factor", 2.01),
    "replaced": lambda wrapper, outside: setattr(wrapper, "inner", nn.Linear(24, 88, bias=False)),
    "new hook": lambda wrapper, outside: wrapper.register_forward_hook(lambda module, args, out: -out),
    "hook's state": lambda wrapper, outside: outside.append(0.99),
    "forward's state": lambda wrapper, outside: outside.append(0.99),
}


@torch.no_grad()
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_between_two_tokens_is_seen(change):
    def last_logits(is_patched):
        model, ids, outside = tiny.make_model("glm_moe_dsa"), tiny.make_tokens(), [1.0]
        attention = model.model.layers[0].self_attn
        wrapper = attention.kv_b_proj = Scaled(attention.kv_b_proj)
        if change == "hook's state":
            wrapper.register_forward_hook(lambda module, args, out: out * outside[-1])
        if change == "forward's state":
            wrapper.forward = lambda x: wrapper.inner(x) * outside[-1]
        if is_patched:
            patch(model)
        cache = model(ids[:, :38]).cache
        model(ids[:, 38:39], cache=cache)
        torch.manual_seed(1)
        CHANGES[change](wrapper, outside)
        return model(ids[:, 39:], cache=cache).logits

    tiny.assert_close(last_logits(True), last_logits(False))


def test_a_hook_may_train_weights_of_its_own():
    def gradients(is_patched):
        model, ids = tiny.make_model("glm_moe_dsa").requires_grad_(False), tiny.make_tokens()
        adapter = torch.zeros(88, 24, requires_grad=True)
        projection = model.model.layers[0].self_attn.kv_b_proj
        projection.register_forward_hook(lambda module, args, out: out + args[0] @ adapter.T)
        if is_patched:
            patch(model)
        return [torch.autograd.grad(model(ids, labels=ids).loss, adapter) for _ in range(2)]

    torch.testing.assert_close(gradients(True), gradients(False))


@pytest.mark.parametrize("dora", [False, True])
def test_lora_trains_switches_off_and_merges(model, dora):
    targets = ["kv_b_proj", "q_b_proj", "wq_b"]
    config = peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False, use_dora=dora)
    model, ids = peft.get_peft_model(model, config), tiny.make_tokens()
    stock = copy.deepcopy(model)
    patch(stock).remove()
    found, expected = (tiny.gradients(m, m(ids, labels=ids).loss) for m in (model, stock))
    assert any("kv_b_proj.lora_A" in name for name in found)
    torch.testing.assert_close(found, expected)
    with model.disable_adapter():
        tiny.assert_close(model(ids).logits, tiny.make_model("glm_moe_dsa")(ids).logits)
    tiny.assert_close(model.merge_and_unload()(ids).logits, stock(ids).logits)


def repeatable_dropout(dropout, x):
    """The same mask for the same shape, in whatever order the modules are called."""
    return x * (torch.rand(x.shape, generator=torch.Generator().manual_seed(0)) > dropout.p) / (1 - dropout.p)


@pytest.mark.parametrize(("dora", "extra_columns"), [(False, 2), (True, 24)])
def test_lora_with_dropout_on_every_linear_layer(dora, extra_columns, monkeypatch):
    monkeypatch.setattr(nn.Dropout, "forward", repeatable_dropout)
    config = peft.LoraConfig(r=2, target_modules="all-linear", lora_dropout=0.3, init_lora_weights=False, use_dora=dora)
    model, ids = tiny.make_model("glm_moe_dsa", mlp_layer_types=["dense"] * 4, index_topk=40), tiny.make_tokens()
    model = peft.get_peft_model(model, config).train()
    expected = tiny.gradients(model, model(ids, labels=ids).loss)
    patch(model)
    widths, run = set(), AttentionCall.run
    monkeypatch.setattr(AttentionCall, "run", lambda call: (widths.add(call.kv.v_dim), run(call))[1])
    torch.testing.assert_close(tiny.gradients(model, model(ids, labels=ids).loss), expected, atol=1e-4, rtol=1e-3)
    assert widths == {24 + extra_columns}


@pytest.mark.parametrize(
    ("after", "cause"), [(nn.Tanh(), "linear"), (nn.Linear(88, 88), "linear"), (nn.Dropout(), "dropout")]
)
def test_what_is_no_matrix_is_refused(model, after, cause):
    attention = model.model.layers[2].self_attn
    attention.kv_b_proj = nn.Sequential(attention.kv_b_proj, after)
    with pytest.raises(ValueError, match=f"layer 2's kv_b_proj.*{cause}"):
        model.train()(tiny.make_tokens())
