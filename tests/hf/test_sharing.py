"""Shared indices stay right in every situation."""

import concurrent.futures
import copy
import threading

import accelerate
import pytest
import torch
import transformers

import tiny
from indexcache import patch


@pytest.fixture(params=[*tiny.MAIN_FAMILIES, "minimax_m3_vl"])
def family(request):
    return request.param


@pytest.fixture
def model(family):
    model = tiny.make_model(family)
    patch(model, "FSFS")
    return model


@pytest.fixture
def oracle(family):
    return tiny.share_by_hooks(tiny.make_model(family), "FSFS")


@torch.no_grad()
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_a_copied_and_reordered_cache(model, oracle, kind):
    ids, cache = tiny.make_tokens(), tiny.new_cache(model, kind)
    expected = oracle(ids).logits[:, 30:]
    model(ids[:, :30], cache=cache)
    twin = copy.deepcopy(cache)
    tiny.assert_close(model(ids[:, 30:], cache=cache).logits, expected)
    twin.reorder_cache(torch.tensor([1, 0]))
    tiny.assert_close(model(ids[:, 30:].flip(0), cache=twin).logits, expected.flip(0))


@torch.no_grad()
def test_a_cropped_cache(model, oracle):
    ids, cache = tiny.make_tokens(), tiny.new_cache(model)
    cache.activate_past_recording()
    model(torch.cat([ids[:, :29], tiny.make_tokens(length=6, seed=5)], 1), cache=cache)
    cache.crop(-6)
    tiny.assert_close(model(ids[:, 29:], cache=cache).logits, oracle(ids).logits[:, 29:])


@torch.no_grad()
def test_stock_and_patched_continue_each_others_cache(family):
    model, ids = tiny.make_model(family), tiny.make_tokens()
    expected, cache = model(ids).logits, model(ids[:, :20]).cache
    handle = patch(model)
    tiny.assert_close(model(ids[:, 20:30], cache=cache).logits, expected[:, 20:30])
    handle.remove()
    tiny.assert_close(model(ids[:, 30:], cache=cache).logits, expected[:, 30:])


@torch.no_grad()
@pytest.mark.parametrize("kind", ["dynamic", "static"])
def test_indexer_keys_that_fell_behind_are_refused(model, kind):
    ids, cache = tiny.make_tokens(), tiny.new_cache(model, kind)
    for pattern, part in (("FFFF", ids[:, :20]), ("FSFS", ids[:, 20:30])):
        patch(model, pattern)
        model(part, cache=cache)
    patch(model, "FFFF")
    with pytest.raises(ValueError, match="start a new cache"):
        model(ids[:, 30:], cache=cache)


@torch.no_grad()
@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v32"])
def test_given_indices_win_over_those_of_captured_keywords(model):
    first, second, captured = *model.model.layers[:2], []
    with second.register_forward_pre_hook(lambda _, args, kwargs: captured.append((*args, kwargs)), with_kwargs=True):
        calls = []
        first.self_attn.indexer.register_forward_hook(lambda module, args, out: calls.append(out))
        patch(model, "FSSS")
        model(tiny.make_tokens(seed=1), use_cache=False)
        expected = model(tiny.make_tokens(seed=2), use_cache=False, output_hidden_states=True).hidden_states[2]
    (_, first_keywords), (second_hidden, _) = captured
    found = second(second_hidden, **first_keywords | {"prev_topk_indices": calls[1]})
    tiny.assert_close(found[0] if isinstance(found, tuple) else found, expected)


@pytest.mark.parametrize("family", ["mistral_large4", "glm_moe_dsa", "dots3_note"])
def test_prompt_lookup_gives_the_greedy_tokens(family):
    model, ids = tiny.make_model(family), tiny.make_tokens(1, 200)
    expected = model.generate(ids, max_new_tokens=9)
    patch(model)
    assert torch.equal(model.generate(ids, max_new_tokens=9, prompt_lookup_num_tokens=3), expected)


def test_assisted_decoding(model, oracle, family):
    ids, draft = tiny.make_tokens(1, 30), tiny.make_model(family)
    patch(draft, "FSSS")
    draft.generation_config.assistant_confidence_threshold, draft.generation_config.num_assistant_tokens = 0, 3
    found = model.generate(ids, assistant_model=draft, max_new_tokens=10)
    assert torch.equal(found, oracle.generate(ids, max_new_tokens=10))


@torch.no_grad()
def test_packed_sequences(model, oracle, family):
    ids, edges = tiny.make_tokens(1, 50), torch.tensor([0, 22, 25, 50], dtype=torch.int32)
    positions = torch.cat([torch.arange(length) for length in edges.diff()])[None]
    packing = {"position_ids": positions, "cu_seq_lens_q": edges, "cu_seq_lens_k": edges, "use_cache": False}
    if family in ("deepseek_v4", "minimax_m3_vl"):
        with pytest.raises(ValueError, match="packed"):
            model(ids, **packing)
        return
    expected = torch.cat([oracle(part).logits for part in ids.split(edges.diff().tolist(), 1)], 1)
    tiny.assert_close(model(ids, **packing).logits, expected)


@torch.no_grad()
def test_right_padding_and_holes(model, oracle):
    ids, mask = tiny.make_tokens(), torch.ones(2, 40, dtype=torch.long)
    mask[0, 31:] = mask[1, 12:17] = 0
    tiny.assert_close(model(ids, attention_mask=mask).logits, oracle(ids, attention_mask=mask).logits, mask)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_with_two_forwards_in_flight(model, reentrant):
    def both():
        batches = tiny.make_tokens(seed=1), tiny.make_tokens(seed=2)
        losses = [model(ids, labels=ids, use_cache=False).loss for ids in batches]
        return [tiny.gradients(model, loss) for loss in losses]

    model.train()
    expected = both()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    calls = tiny.watch_indexers(model)
    torch.testing.assert_close(both(), expected)
    assert len(calls) == 8


def test_two_threads_interleaved_at_every_layer(model):
    batches, barrier = [tiny.make_tokens(seed=seed) for seed in (1, 2)], threading.Barrier(2, timeout=60)
    run = torch.no_grad()(lambda ids: model(ids).logits)
    expected = list(map(run, batches))

    def meet(*_):
        barrier.wait()

    for layer in model.model.layers:
        layer.register_forward_hook(meet)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        tiny.assert_close(list(pool.map(run, batches)), expected)


@torch.no_grad()
@pytest.mark.parametrize("patch_first", [False, True])
def test_disk_offload(family, oracle, patch_first, tmp_path):
    ids, stock = tiny.make_tokens(), tiny.make_model(family)
    if patch_first:
        model = tiny.make_model(family)
        handle = patch(model, "FSFS")
        accelerate.disk_offload(model, tmp_path, execution_device="cpu", preload_module_classes=[])
    else:
        stock.save_pretrained(tmp_path)
        places = {f"model.{name}": "cpu" for name, _ in stock.model.named_children() if name != "layers"}
        places |= {f"model.layers.{i}": "disk" if i else "cpu" for i in range(len(stock.model.layers))}
        options = {"device_map": places | {"lm_head": "cpu"}, "offload_folder": tmp_path / "offload"}
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **options)
        handle = patch(model, "FSFS")
    assert all(weight.is_meta for weight in model.model.layers[1].self_attn.parameters())
    tiny.assert_close(model(ids).logits, oracle(ids).logits)
    assert torch.equal(model.generate(ids, max_new_tokens=2), oracle.generate(ids, max_new_tokens=2))
    handle.remove()
    tiny.assert_close(model(ids).logits, stock(ids).logits)


@torch.no_grad()
def test_indices_follow_the_layers_to_another_device():
    """The meta device stands in for a second accelerator: an op refuses tensors on two devices."""
    model = tiny.make_model("glm_moe_dsa", mlp_layer_types=["dense"] * 4)
    patch(model, "FSSS")
    for module in (*model.model.layers[2:], model.model.norm):
        accelerate.hooks.add_hook_to_module(module.to("meta"), accelerate.hooks.AlignDevicesHook("meta"))
    assert model.model(tiny.make_tokens(), use_cache=False).last_hidden_state.is_meta


@torch.no_grad()
@pytest.mark.slow
@pytest.mark.parametrize(("family", "layers"), [("glm_moe_dsa", 2), ("deepseek_v4", 4), ("minimax_m3_vl", 3)])
def test_a_compiled_model(family, layers, model, oracle):
    """Tracing takes seconds for each layer, so the models end at their first Shared one."""
    torch.compiler.reset()
    ids = tiny.make_tokens()
    del model.model.layers[layers:], oracle.model.layers[layers:]
    tiny.assert_close(torch.compile(model, backend="eager", fullgraph=True)(ids).logits, oracle(ids).logits)
