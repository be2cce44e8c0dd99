"""`patch(..., indexer_loss=...)` trains the Full layers' indexers, and changes nothing else."""

import copy
import gc
import math
import weakref

import peft
import pytest
import torch
import transformers
from transformers.models.glm_moe_dsa.modeling_glm_moe_dsa import apply_rotary_pos_emb_interleave

import published
import tiny
from indexcache import distill, distillation_loss, load, patch, record
from indexcache.bench.memory import peak_memory

IDS = tiny.make_tokens()
LEARNING = [family for family in tiny.FAMILIES if family != "kolibri1_1"]
pytestmark = pytest.mark.filterwarnings("error:the indexers learn nothing", "error:indexer_loss is added")
BOTH_PHASES = pytest.mark.parametrize("warmup", [False, True], ids=["sparse", "dense"])


def patched(family="glm_moe_dsa", warmup=False, indexer_loss=0.5, **overrides):
    model = tiny.make_model(family, **overrides).train()
    return model, patch(model, "FSSF", indexer_loss=indexer_loss, indexer_warmup=warmup)


def step(model, ids=IDS, **inputs):
    return tiny.gradients(model, model(ids, **{"labels": ids, **inputs}).loss)


def of_indexers(gradients):
    return {name: x for name, x in gradients.items() if ".indexer." in name}


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=2e-5, rtol=2e-3)


def stock_kl(warmup):
    """The paper's loss from a stock GLM-5's whole attention maps, with the indexer written out. And the model."""
    model = tiny.share_by_hooks(tiny.make_model("glm_moe_dsa", index_topk=40 if warmup else tiny.TOP_K), "FSSF")
    model.set_attn_implementation("eager")
    scores, maps = [], []

    def score(indexer, args, kwargs, selected):
        hidden, (cos, sin) = kwargs["hidden_states"].detach(), kwargs["position_embeddings"]
        q = indexer.wq_b(kwargs["q_resid"].detach()).unflatten(-1, (24, 16))
        k = indexer.k_norm(indexer.wk(hidden))[:, :, None]
        rotated = apply_rotary_pos_emb_interleave(q[..., :8], k[..., :8], cos, sin, unsqueeze_dim=2)
        q, k = (torch.cat([first, x[..., 8:]], -1) for first, x in zip(rotated, (q, k), strict=True))
        dots = torch.einsum("bthd,bsd->bths", q, k[:, :, 0]).relu()
        every = (dots * indexer.weights_proj(hidden)[..., None]).sum(2) / math.sqrt(24 * 16)
        scores.append(every.where((selected[..., None] == torch.arange(40)).any(-2), -math.inf))

    for layer in model.model.layers:
        layer.self_attn.indexer.register_forward_hook(score, with_kwargs=True)
        layer.self_attn.register_forward_hook(lambda module, args, out: maps.append(out[1].mean(1)))
    lm_loss = model(IDS, labels=IDS).loss
    return model, lm_loss, (distillation_loss(scores[0], maps[:3]) + distillation_loss(scores[3], maps[3])) / 2


@pytest.mark.parametrize("in_parts", [False, True])
@BOTH_PHASES
def test_the_loss_and_every_gradient_are_the_papers(warmup, in_parts, monkeypatch, native_calls):
    if in_parts:
        monkeypatch.setattr("indexcache.attention.chunks.CHUNK_ELEMENTS", 1)
        monkeypatch.setattr("indexcache.attention.student.MAX_SUMMED_KEYS", 1)
        monkeypatch.setattr("indexcache.attention.warmup.MAX_QUERIES", 7)
    (model, handle), (stock, lm_loss, kl) = patched(warmup=warmup), stock_kl(warmup)
    loss = model(IDS, labels=IDS).loss
    assert_same(loss, lm_loss + 0.5 * kl)
    assert handle.take_losses() == pytest.approx({"lm_loss": lm_loss.item(), "indexer_loss": kl.item()}, rel=1e-4)
    assert handle.take_losses() == {}
    assert_same(tiny.gradients(model, 3 * loss), tiny.gradients(stock, 3 * (lm_loss + 0.5 * kl)))
    assert {"attention_weights", "index_scores_backward"} <= set(native_calls)


@pytest.mark.parametrize("family", LEARNING)
def test_only_the_full_layers_indexers_get_more(family):
    (model, _), (plain, _) = patched(family), patched(family, indexer_loss=0)
    found, expected = step(model), step(plain)
    full = {x for indexer in tiny.indexers(model)[::3] for x in indexer.parameters()}
    assert found.keys() - expected.keys() == {name for name, x in model.named_parameters() if x in full}
    torch.testing.assert_close({name: found[name] for name in expected}, expected, atol=1e-6, rtol=1e-5)


@pytest.mark.parametrize("family", ["deepseek_v4", "qwen4_moe", "minimax_m3_vl"])
def test_the_gradient_is_the_slope_of_the_loss(family):
    model, _ = patched(family, warmup=True)
    model.requires_grad_(False)
    weights = list(tiny.indexers(model)[0].requires_grad_().parameters())
    slope = torch.autograd.grad(model(IDS).loss, weights)
    norm, losses = torch.cat([x.flatten() for x in slope]).norm(), []
    for distance in (0.01, -0.02):
        for weight, direction in zip(weights, slope, strict=True):
            weight.data += distance * direction / norm
        losses.append(model(IDS).loss.item())
    assert (losses[0] - losses[1]) / 0.02 == pytest.approx(norm.item(), rel=0.02)


@pytest.mark.parametrize("reentrant", [False, True])
@BOTH_PHASES
def test_checkpointing_with_two_forwards_in_flight(warmup, reentrant):
    model, _ = patched(warmup=warmup)

    def both():
        losses = [model(ids, labels=ids).loss for ids in IDS.split(1)]
        return tiny.gradients(model, losses[0] + 2 * losses[1])

    expected = both()
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    assert_same(both(), expected)


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("indexer_loss", [0, 0.5])
def test_checkpointing_draws_the_same_dropout_masks(indexer_loss, reentrant, monkeypatch):
    monkeypatch.setattr("indexcache.attention.chunks.CHUNK_ELEMENTS", 16 * 1024)  # one run in training, or several
    targets = ["q_b_proj", "kv_b_proj", "o_proj", "wq_b", "wk", "weights_proj"]
    config = peft.LoraConfig(r=2, target_modules=targets, lora_dropout=0.3, init_lora_weights=False)
    model, _ = patched(indexer_loss=indexer_loss, num_attention_heads=16, num_key_value_heads=16)
    model = peft.get_peft_model(model, config)
    torch.manual_seed(1)
    expected = step(model.train(), use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.manual_seed(1)
    assert_same(step(model, use_cache=False), expected)


@pytest.mark.parametrize("family", ["hy_v4", "deepseek_v4", "qwen4_moe"])
def test_long_samples_keep_less_for_the_same_gradients(family, monkeypatch):
    def step_and_saved_numbers():
        sizes = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: (sizes.append(x.numel()), x)[1], lambda x: x):
            return step(model), sum(sizes)

    model, _ = patched(family)
    monkeypatch.setattr("indexcache.attention.chunks.CHUNK_ELEMENTS", 1)
    expected, all_saved = step_and_saved_numbers()
    monkeypatch.setattr("indexcache.attention.layer.MAX_KEPT_ELEMENTS", 0)
    found, saved = step_and_saved_numbers()
    assert saved < all_saved
    assert_same(found, expected)
    model.gradient_checkpointing_enable({"use_reentrant": family == "hy_v4"})
    assert_same(step(model), expected)


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_step_leaves_nothing_behind(reentrant):
    (model, _), passes = patched(), []
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    model.model.layers[0].register_forward_pre_hook(
        lambda module, args, kwargs: passes.append(weakref.ref(kwargs["indexcache_pass"])), with_kwargs=True
    )
    step(model)
    model(IDS, labels=IDS)  # with no backward pass
    gc.collect()
    assert [alive() for alive in passes] == [None, None]


@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4", "qwen4_moe", "minimax_m3_vl"])
@BOTH_PHASES
def test_accumulating_samples_is_as_padding_or_packing_them(family, warmup):
    model, _ = patched(family, warmup)
    mask, labels = torch.ones_like(IDS), IDS.clone()
    mask[1, :6] = mask[1, 33:] = 0  # MiniMax-M3's blocks of 3 tokens count the padding
    labels[:, 0] = labels[1, :20] = labels[1, 33:] = -100  # the second sample has a prompt
    samples = [(IDS[:1], labels[:1]), (IDS[1:, 6:33], labels[1:, 6:33])]
    items = (labels != -100).sum()
    losses = [model(ids, labels=own, num_items_in_batch=items).loss for ids, own in samples]
    expected = of_indexers(tiny.gradients(model, sum(losses)))
    assert_same(of_indexers(step(model, labels=labels, attention_mask=mask)), expected)
    if family == "glm_moe_dsa":
        ids, labels = (torch.cat(parts, 1) for parts in zip(*samples, strict=True))
        position_ids = torch.cat([torch.arange(40), torch.arange(27)])[None]
        assert_same(of_indexers(step(model, ids, labels=labels, position_ids=position_ids)), expected)


def test_trainer_accumulates_with_checkpointing_and_lora(tmp_path):
    def trained(batch_size):
        config = peft.LoraConfig(r=2, target_modules=["wq_b", "wk", "kv_b_proj"], init_lora_weights=False)
        model, _ = patched()
        torch.manual_seed(0)
        model = peft.get_peft_model(model, config)
        before = copy.deepcopy(model.state_dict())
        arguments = transformers.TrainingArguments(
            tmp_path,
            per_device_train_batch_size=batch_size,
            gradient_accumulation_steps=2 // batch_size,
            gradient_checkpointing=batch_size == 1,
            max_steps=1,
            optim="sgd",
            learning_rate=1.0,
            max_grad_norm=0,
            save_strategy="no",
            use_cpu=True,
        )
        samples = [{"input_ids": ids, "labels": ids} for ids in (IDS[0].tolist(), IDS[1, :25].tolist())]
        collator = transformers.DataCollatorWithFlattening()
        transformers.Trainer(model, arguments, train_dataset=samples, data_collator=collator).train()
        return {name: x - before[name] for name, x in model.state_dict().items() if not x.equal(before[name])}

    whole = trained(2)
    assert {name.split(".")[4] for name in of_indexers(whole)} == {"0", "3"}
    assert all("lora_" in name for name in whole)
    assert_same(trained(1), whole)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "glm5_next"])
@pytest.mark.parametrize("inputs", [{}, {"attention_mask": tiny.left_padded(IDS[:, :39])["attention_mask"]}])
def test_the_warm_up_of_a_frozen_model_has_no_backward_pass_through_it(family, inputs, monkeypatch):
    monkeypatch.setattr("indexcache.attention.warmup.MAX_QUERIES", 14)
    model, _ = patched(family, warmup=True)
    expected = of_indexers(step(model, IDS[:, :39], **inputs))
    model.requires_grad_(False)
    for indexer in tiny.indexers(model):
        indexer.requires_grad_()
    assert not model(IDS).logits.requires_grad
    assert_same(step(model, IDS[:, :39], **inputs), expected)


def test_other_ways_of_calling():
    model, handle = patched()
    loss = model(IDS, labels=IDS).loss
    kl = handle.take_losses()["indexer_loss"]
    assert model(IDS, labels=IDS, return_dict=False)[0] == loss
    assert copy.deepcopy(model)(IDS, labels=IDS).loss == loss
    assert model(IDS).loss.item() == pytest.approx(0.5 * kl)
    with torch.no_grad():
        assert_same(model(IDS, labels=IDS).loss, loss)
    with record(model):
        assert model(IDS, labels=IDS).loss == loss
    with torch.autocast("cpu"):
        assert all(x.isfinite().all() and x.any() for x in of_indexers(step(model)).values())
    for labels in (None, IDS):
        with pytest.warns(UserWarning, match="output.loss"):
            model(IDS, labels=labels).logits.sum().backward()
    with pytest.warns(UserWarning, match="decoder alone"):
        model.model(IDS)
    assert model.generate(IDS, max_new_tokens=2).shape == (2, 42)
    distill(copy.deepcopy(model), [IDS], steps=1)
    assert_same(model.eval()(IDS, labels=IDS).loss, loss - 0.5 * kl)
    patch(model.train(), "FSSF", int8=True, indexer_loss=1.0)
    assert len(of_indexers(step(model))) == 10
    handle.remove()
    assert not any("forward" in vars(module) for module in model.modules())


def test_lora_trains_a_quantised_model_and_its_indexers(tmp_path):
    model = load(published.write(tmp_path, "v3.2", "fp8")[0], dtype=torch.float32).train()
    patch(model, "FSSF", indexer_loss=1.0)
    with pytest.raises(ValueError, match=r"quantised.*LoRA"):
        step(model)
    targets = ["wq_b", "wk", "kv_b_proj", "q_a_proj"]
    config = peft.LoraConfig(r=2, target_modules=targets, lora_dropout=0.1, init_lora_weights=False)
    gradients = step(peft.get_peft_model(model, config).train())
    assert {name.split(".")[-4] for name, x in gradients.items() if x.any()} == set(targets)


def test_what_cannot_be_trained_is_refused():
    model, _ = patched()
    with pytest.raises(ValueError, match="no cache"):
        model(IDS, cache=tiny.new_cache(model))
    with pytest.raises(ValueError, match="frozen"):
        step(model.requires_grad_(False))
    with pytest.raises(ValueError, match="language-model head"):
        patch(model.model, indexer_loss=1.0)
    with pytest.raises(ValueError, match="no indexer weights"):
        patch(tiny.make_model("llama"), top_k=8, indexer_loss=1.0)
    for options in ({"indexer_loss": -1}, {"indexer_loss": math.nan}, {"indexer_warmup": True}):
        with pytest.raises(ValueError, match="indexer_loss"):
            patch(model, **options)


@pytest.mark.parametrize("warmup", [False, pytest.param(True, marks=pytest.mark.slow)], ids=["sparse", "dense"])
@pytest.mark.fresh_heap
def test_no_matrix_of_floats_for_all_pairs_of_tokens_is_made(warmup):
    """One [T,T] matrix of floats or indices would take 256 MiB."""
    sizes = {"num_hidden_layers": 2, "mlp_layer_types": ["dense"] * 2, "index_n_heads": 2}
    model = tiny.make_model("glm_moe_dsa", **sizes).train()
    patch(model, "FS", indexer_loss=1.0, indexer_warmup=warmup)
    step(model)  # the first one imports modules
    with peak_memory() as peak:
        step(model, tiny.make_tokens(1, 8192))
    assert peak.bytes < 200 << 20
