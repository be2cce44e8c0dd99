"""Other tools change a patched model and its cache. Each result is a stock model's, or a refusal that says why."""

import functools

import pytest
import torch
import transformers
from torch import nn
from torch.nn.modules.module import register_module_forward_hook

import tiny
from indexcache import patch
from indexcache.ops import linear

DENSE = ["llama", "granitemoehybrid"]
FAMILIES = [*tiny.FAMILIES, *DENSE]
OPTIONS = {family: {"top_k": 64} for family in DENSE}  # with which they give stock's results
LATENT = ["glm_moe_dsa", "deepseek_v32", "hy_v4", "axk2", "mistral_large4", "glm5_next", "dots3_note"]
IDS = tiny.make_tokens(length=36)

every_family = pytest.mark.parametrize("family", FAMILIES)


@pytest.fixture(autouse=True)
def _decoding_with_kernels(monkeypatch):
    monkeypatch.setattr(linear, "MIN_WEIGHTS", 1)
    with torch.no_grad():
        yield


def stock_and_patched(family):
    stock, model = tiny.make_model(family), tiny.make_model(family)
    patch(model, **OPTIONS.get(family, {}))
    return stock, model


def prefill(model):
    """A cache of 32 tokens, the last two of which were decoded."""
    cache = model(IDS[:, :30]).cache
    for token in (30, 31):
        model(IDS[:, token : token + 1], cache=cache)
    return cache


def decode(model, cache, mask=None):
    """The logits of the other four tokens."""
    masks = [None if mask is None else mask[:, : token + 1] for token in range(32, 36)]
    steps = zip(IDS[:, 32:].split(1, 1), masks, strict=True)
    return torch.cat([model(ids, attention_mask=seen, cache=cache).logits for ids, seen in steps], 1)


def with_keys(cache):
    return [layer for layer in cache.layers if getattr(layer, "keys", None) is not None]


def assert_as_stock_after(family, change):
    """`change(model, cache)` runs between two decode steps, and must matter."""
    stock, model = stock_and_patched(family)
    unchanged, caches = decode(stock, prefill(stock)), (prefill(stock), prefill(model))
    change(stock, caches[0])
    change(model, caches[1])
    expected = decode(stock, caches[0])
    assert (expected - unchanged).abs().max() > 1e-2
    tiny.assert_close(decode(model, caches[1]), expected)


# The cache


@pytest.mark.parametrize("family", tiny.FAMILIES)
@pytest.mark.parametrize("lengths", [(32, 24, 16, 8, 4, 2), (2, 4, 8, 16, 24, 32)])
def test_layers_cut_to_different_lengths_are_refused(family, lengths):
    model = stock_and_patched(family)[1]
    cache = prefill(model)
    for layer, length in zip(with_keys(cache), lengths, strict=False):
        layer.keys, layer.values = layer.keys[:, :, :length], layer.values[:, :, :length]
    before = [layer.keys for layer in with_keys(cache)]
    with pytest.raises(ValueError, match=r"cache's layer.* length"):
        decode(model, cache)
    assert all(layer.keys is keys for layer, keys in zip(with_keys(cache), before, strict=True))


NEW_DATA = {
    "a shorter copy": lambda rows: rows[:, :, 8:].clone(),
    "a shorter view": lambda rows: rows[:, :, 8:],
    "as many others": lambda rows: rows.flip(0),
}


@every_family
@pytest.mark.parametrize("new_data", NEW_DATA)
def test_a_cache_is_given_new_data(family, new_data):
    if family == "deepseek_v4" and "shorter" in new_data:
        pytest.skip("all its layers slide, so they cannot be shortened")

    def change(model, cache):
        for layer in with_keys(cache):
            if not layer.is_sliding or "shorter" not in new_data:
                keys, values = NEW_DATA[new_data](layer.keys), NEW_DATA[new_data](layer.values)
                layer.keys.data, layer.values.data = keys, values

    assert_as_stock_after(family, change)


@pytest.mark.parametrize("family", [*LATENT, "deepseek_v4", "qwen4_moe", "minimax_m3_vl"])
def test_indexer_keys_are_given_new_data(family):
    def change(model, cache):
        for layer in cache.layers:
            for states in getattr(layer, "compressed_states", {}).values():
                states.data = states.flip(0)

    assert_as_stock_after(family, change)


@every_family
def test_cached_keys_are_edited_in_place(family):
    def change(model, cache):
        with_keys(cache)[0].keys[:, :, -3:-1] *= -3

    with torch.inference_mode():
        assert_as_stock_after(family, change)


# Stock Kolibri takes all hidden tokens for left padding, so it is no oracle for others.
@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "kolibri1_1"])
def test_the_mask_hides_other_tokens_at_each_step(family):
    def logits(model):
        cache, found = prefill(model), []
        for token, hidden in ((32, slice(3, 7)), (33, slice(26, 30)), (34, slice(11, 15))):
            mask = torch.ones_like(IDS[:, : token + 1])
            mask[:, hidden] = 0
            found.append(model(IDS[:, token : token + 1], attention_mask=mask, cache=cache).logits)
        return torch.cat(found, 1)

    stock, model = stock_and_patched(family)
    tiny.assert_close(logits(model), logits(stock))


# The modules

KINDS = {
    "norms": lambda module: type(module).__name__.endswith(("RMSNorm", "LayerNorm")),
    "linear layers": lambda module: type(module) is nn.Linear,
    "experts": lambda module: "gate_up_proj" in module._parameters,
}
WITH_EXPERTS = [family for family in tiny.FAMILIES if family not in ("glm5_next", "dots3_note", "minimax_m3_vl")]
every_kind = pytest.mark.parametrize(
    ("family", "kind"),
    [(family, kind) for family in FAMILIES for kind in KINDS if kind != "experts" or family in WITH_EXPERTS],
)


def modules_of(model, kind):
    return [module for module in model.modules() if KINDS[kind](module)]


def scaled(forward):
    """By column, which no norm undoes. It poses as the original, as a careful tool's would."""

    @functools.wraps(forward)
    def replacement(*args, **kwargs):
        out = forward(*args, **kwargs)
        return out * torch.linspace(0.7, 1.3, out.shape[-1])

    return replacement


@every_kind
def test_a_forward_is_replaced_on_the_class(family, kind, monkeypatch):
    classes = set()

    def change(model, cache):
        for new in {type(module) for module in modules_of(model, kind)} - classes:
            monkeypatch.setattr(new, "forward", scaled(new.forward))
            classes.add(new)

    assert_as_stock_after(family, change)


@every_kind
def test_a_class_is_swapped(family, kind):
    def change(model, cache):
        for module in modules_of(model, kind):
            module.__class__ = type("Swapped", (type(module),), {"forward": scaled(type(module).forward)})

    assert_as_stock_after(family, change)


@every_kind
def test_weights_are_given_other_strides(family, kind):
    def change(model, cache):
        for module in modules_of(model, kind):
            for weight in module.parameters(recurse=False):
                data = weight.data
                if data.dim() == 1:
                    weight.data = torch.stack([data.flip(0), data], 1)[:, 0]
                else:  # the same memory, read as its transpose was
                    weight.data = data.view(data.mT.shape).mT

    assert_as_stock_after(family, change)


@pytest.mark.parametrize("family", LATENT)
@pytest.mark.parametrize("by", ["identity", "label"])
def test_a_global_hook_changes_kv_b_proj(family, by):
    stock, model = stock_and_patched(family)
    targets = [part for whole in (stock, model) for name, part in whole.named_modules() if name.endswith("kv_b_proj")]
    for target in targets:
        target.label = "target"

    def hook(module, args, out):
        is_target = module in targets if by == "identity" else hasattr(module, "label")
        return -out if is_target else out

    expected, caches = decode(stock, prefill(stock)), (prefill(stock), prefill(model))
    with register_module_forward_hook(hook):
        hooked = decode(stock, caches[0])
        tiny.assert_close(decode(model, caches[1]), hooked)
    assert (hooked - expected).abs().max() > 1e-2
    tiny.assert_close(decode(model, prefill(model)), expected)


@every_family
def test_forwards_that_another_tool_binds_outlive_the_patch(family):
    model = tiny.make_model(family)
    handle, theirs = patch(model, **OPTIONS.get(family, {})), {}
    for norm in modules_of(model, "norms"):
        theirs[norm] = norm.forward = scaled(type(norm).forward).__get__(norm)
    handle.remove()
    assert {module: vars(module)["forward"] for module in model.modules() if "forward" in vars(module)} == theirs


@every_family
def test_a_model_is_stock_after_removal_though_another_tool_wraps_our_forwards(family, native_calls):
    model, called = tiny.make_model(family), set()
    expected = decode(model, prefill(model))
    handle = patch(model, "FSSS", **OPTIONS.get(family, {}))

    def wrap(module, forward):
        module.forward = lambda *args, **kwargs: called.add(module) or forward(*args, **kwargs)

    for module in model.modules():
        wrap(module, module.forward)
    prefill(model)
    assert native_calls
    handle.remove()
    watched = called.copy()
    called.clear()
    native_calls.clear()
    assert torch.equal(decode(model, prefill(model)), expected)
    assert called >= watched
    assert not native_calls


@pytest.mark.parametrize("family", ["glm_moe_dsa", "llama"])
def test_a_compressed_tensors_model_is_patched_before_its_first_pass(family, tmp_path):
    from compressed_tensors import compressors, quantization

    source = tiny.make_model(family, **({} if family in DENSE else {"mlp_layer_types": ["dense"] * 4}))
    weights = {"num_bits": 8, "strategy": "channel"}
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    config = quantization.QuantizationConfig(config_groups=groups, ignore=["lm_head", "re:.*weights_proj"])
    quantization.apply_quantization_config(source, config)
    for module in source.modules():
        if hasattr(module, "weight_scale"):
            module.weight_scale.copy_(module.weight.abs().amax(1, keepdim=True) / 127)
    compressor = compressors.ModelCompressor.from_pretrained_model(source, quantization_format="pack-quantized")
    compressor.compress_model(source)
    source.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)

    stock, model = (transformers.AutoModelForCausalLM.from_pretrained(tmp_path) for _ in range(2))
    handle = patch(model, **OPTIONS.get(family, {}))
    expected = decode(stock, prefill(stock))
    tiny.assert_close(decode(model, prefill(model)), expected)
    handle.remove()
    assert torch.equal(decode(model, prefill(model)), expected)


# The calls


RIGHT_PADDING = (torch.arange(20) < torch.tensor([[20], [13]])).long()


def generate_right_padded(model, use_cache):
    options = {"max_new_tokens": 4, "use_cache": use_cache, "output_logits": True, "return_dict_in_generate": True}
    return model.generate(IDS[:, :20] * RIGHT_PADDING, attention_mask=RIGHT_PADDING, **options)


@pytest.mark.parametrize("family", [family for family in FAMILIES if family != "kolibri1_1"])
@pytest.mark.parametrize("use_cache", [True, False])
def test_generate_with_right_padding(family, use_cache):
    expected, found = (generate_right_padded(model, use_cache) for model in stock_and_patched(family))
    assert torch.equal(found.sequences, expected.sequences)
    tiny.assert_close(found.logits, expected.logits)


@pytest.mark.parametrize("use_cache", [True, False])
def test_kolibris_tokens_after_right_padding_see_what_they_should(use_cache):
    """Its stock indexer takes all padding for left padding, so the oracle is the row without any."""
    stock, model = (tiny.make_model("kolibri1_1", layer_types=["indexed_attention"] * 5) for _ in range(2))
    patch(model)
    found = generate_right_padded(model, use_cache)
    ids, mask = found.sequences[1:, :-1], torch.nn.functional.pad(RIGHT_PADDING[1:], (0, 3), value=1)
    positions = torch.cat([torch.arange(20) * RIGHT_PADDING[1], torch.arange(1, 4)])[None]
    ids, mask, positions = (x[:, mask[0].bool()] for x in (ids, mask, positions))
    expected = stock(ids, attention_mask=mask, position_ids=positions).logits[0, -3:]
    tiny.assert_close(torch.stack(found.logits)[1:, 1], expected)


@pytest.mark.slow
@every_family
def test_decoding_into_a_static_cache_compiles_to_one_graph(family):
    def logits(model, step):
        cache, mask = tiny.new_cache(model, "static", 40), tiny.left_padded(IDS)["attention_mask"]
        mask = torch.nn.functional.pad(mask, (0, 4), value=1)
        model(IDS[:, :32], attention_mask=mask[:, :32], cache=cache)
        found = []
        for token in range(32, 35):
            ids, positions = IDS[:, token : token + 1].clone(), mask[:, :token].sum(1, keepdim=True)
            found.append(step(ids, attention_mask=mask, position_ids=positions, cache=cache).logits)
        return torch.cat(found, 1)

    stock, model = stock_and_patched(family)
    for whole in (stock, model):
        del whole.get_decoder().layers[2:]  # tracing takes seconds for each
    graphs = []
    torch.compiler.reset()
    compiled = torch.compile(model, backend=lambda graph, inputs: graphs.append(graph) or graph, fullgraph=True)
    tiny.assert_close(logits(model, compiled), logits(stock, stock))
    # transformers counts a sliding layer's tokens in Python, so the second step is traced again, for any count.
    assert len(graphs) == 1 + any(tiny.new_cache(model, "static").is_sliding[:2])
