import itertools
import math

import peft
import pytest
import torch
from torch.nn import functional

import published
import tiny
from indexcache import Pattern, distill, distillation_loss, index_scores, load, patch
from indexcache.bench.memory import peak_memory
from indexcache.calibrate.distill.optimizer import Optimizer
from indexcache.calibrate.distill.passes import DistillationStep

BATCHES = [tiny.make_tokens(seed=seed) for seed in range(3)]


def _weights(model):
    return {name: x.detach().clone() for name, x in model.named_parameters()}


def _changed(model, before):
    return {name for name, x in model.named_parameters() if not torch.equal(x, before[name])}


def test_the_multi_layer_gradient_is_that_of_the_averaged_target():
    scores, layers = torch.randn(2, 5, 9, requires_grad=True), torch.randn(3, 2, 5, 9).softmax(-1)

    def kl(target):
        return functional.kl_div(scores.log_softmax(-1), target, reduction="sum") / 10

    loss = distillation_loss(scores, list(layers))
    torch.testing.assert_close(loss, sum(map(kl, layers)) / 3)
    assert loss > kl(layers.mean(0)) + 0.01
    torch.testing.assert_close(*(torch.autograd.grad(x, scores) for x in (loss, kl(layers.mean(0)))))


def test_keys_that_do_not_count():
    scores = torch.tensor([[0, 0, -math.inf], [-math.inf] * 3], requires_grad=True)
    loss = distillation_loss(scores, torch.tensor([[3.0, 0, math.nan], [1, 1, 1]]))
    assert loss.item() == pytest.approx(math.log(2) / 2)
    assert torch.autograd.grad(loss, scores)[0].tolist() == [[-0.25, 0.25, 0], [0, 0, 0]]
    with pytest.raises(ValueError, match="shape of scores"):
        distillation_loss(scores, [torch.ones(2, 2)])


@pytest.mark.parametrize("multi_layer", [True, False])
@pytest.mark.parametrize("dense", [True, False])
@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4", "qwen4_moe", "minimax_m3_vl"])
def test_the_targets_are_stock_attention(family, dense, multi_layer, monkeypatch):
    monkeypatch.setattr("indexcache.attention.student.MAX_SUMMED_KEYS", 20)
    monkeypatch.setattr("indexcache.calibrate.distill.trainer._Trainer.fit_log_scales", lambda *_: None)
    monkeypatch.setattr("indexcache.attention.chunks.CHUNK_ELEMENTS", 1)
    stock = tiny.share_by_hooks(tiny.make_model(family, **tiny.with_top_k(family, 48) if dense else {}), "FSSF")
    stock.set_attn_implementation("eager")
    model, ids, seen, select = tiny.make_model(family), BATCHES[0], [], DistillationStep.select
    model.load_state_dict(stock.state_dict())

    def note(self, indexing):
        query, selected = indexing.queries(slice(0, 40)), select(self, indexing)
        if family == "minimax_m3_vl":
            dots = torch.einsum("bthd,bsd->bths", query.q, indexing.keys).detach() / 4
            scores = dots.where(torch.ones(40, 40).tril().bool()[:, None], -math.inf)
        else:
            scores = index_scores(query.q, indexing.keys, query.weights, ends=indexing.ends).detach()[:, :, None]
        chosen = (indexing.keys_of(selected, slice(0, 40))[..., None] == torch.arange(scores.shape[-1])).any(-2)
        seen.append(scores if dense else scores.where(chosen, -math.inf))
        return selected

    monkeypatch.setattr(DistillationStep, "select", note)
    (loss,) = distill(model, [ids], "FSSF", steps=1, warmup=float(dense), multi_layer=multi_layer).losses
    lists, keys = seen[0].shape[2:]
    first = 40 if family == "deepseek_v4" else 0  # its compressed keys follow the window's
    tokens_per_key, maps = 4 if family == "qwen4_moe" else 1, []

    def note_attention(module, args, output):
        by_list = output[1].unflatten(1, (lists, -1)).mean(2).transpose(1, 2)
        maps.append(by_list[..., first : first + keys * tokens_per_key].unflatten(-1, (keys, -1)).sum(-1))

    for indexer in tiny.indexers(stock):
        stock.model.layers[indexer.layer_idx].self_attn.register_forward_hook(note_attention)
    stock(ids)
    expected = distillation_loss(seen[0], maps[: 3 if multi_layer else 1]) + distillation_loss(seen[1], maps[3])
    assert loss == pytest.approx(expected.item() / 2, rel=1e-4)


@pytest.mark.parametrize("family", ["kolibri1_1", "llama"])
def test_a_model_with_no_indexer_weights_is_refused(family):
    with pytest.raises(ValueError, match="no indexer weights to train"):
        distill(tiny.make_model(family), BATCHES)


@pytest.mark.parametrize("family", [family for family in tiny.FAMILIES if family != "kolibri1_1"])
def test_only_the_full_layers_indexers_learn(family):
    model = tiny.make_model(family)
    before, indexers = _weights(model), tiny.indexers(model)
    losses = distill(model, BATCHES[:1], "FSFS", steps=8, warmup=0.75, learning_rate=0.1).losses
    assert losses[5] < 0.9 * losses[0]
    trained = {x for indexer in indexers[::2] for x in indexer.parameters()}
    assert _changed(model, before) == {name for name, x in model.named_parameters() if x in trained}
    assert not any("forward" in vars(module) for module in model.modules())
    assert all(x.requires_grad and x.grad is None for x in model.parameters())


def test_training_does_not_depend_on_the_scale_of_the_scores():
    plain, sharp = tiny.make_model("glm_moe_dsa"), tiny.make_model("glm_moe_dsa")
    for indexer in tiny.indexers(sharp):
        indexer.weights_proj.weight.data *= math.exp(3)
    losses = [distill(model, BATCHES, "FSFS", steps=4).losses for model in (plain, sharp)]
    assert losses[1] == pytest.approx(losses[0], rel=1e-3)


def test_the_model_may_learn_too():
    model, ids = tiny.make_model("glm_moe_dsa", torch.bfloat16), BATCHES[0]
    patch(model, "FSSF")
    before = model(ids, labels=ids).loss
    assert distill(
        model, itertools.repeat(ids), steps=6, warmup=0, train_model=True, learning_rate=0.5
    ).pattern == Pattern("FSSF")
    assert model(ids, labels=ids).loss < before - 0.2


@pytest.mark.parametrize("quantised", [False, True])
@pytest.mark.parametrize("targets", [["q_b_proj", "wq_b"], ["kv_b_proj"]])
def test_frozen_weights_stay_frozen_and_adapters_are_saved_merged(targets, quantised, tmp_path):
    model = tiny.make_model("deepseek_v32")
    if quantised:
        model = load(published.write(tmp_path, "v3.2", "fp8")[0], dtype=torch.float32)
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=targets, init_lora_weights=False))
    before = _weights(model)
    result = distill(model, BATCHES, "FSFS", steps=2, warmup=0, train_model=not quantised)
    changed = {name for name, x in model.named_parameters() if name in before and not x.equal(before[name])}
    assert all("lora_" in name or (".indexer." in name and "wq_b" not in targets) for name in changed)
    assert any(".indexer." in name for name in changed)
    assert any(targets[0] in name for name in changed) == (not quantised)

    trained = _weights(model)
    result.save(tmp_path / "out")
    assert not _changed(model, trained)
    reloaded = load(tmp_path / "out", dtype=torch.float32)
    assert patch(reloaded).pattern == patch(model, "FSFS").pattern
    tiny.assert_close(reloaded(BATCHES[0]).logits, model(BATCHES[0]).logits)


@pytest.mark.parametrize("reloaded", [True, False])
def test_it_resumes_from_a_checkpoint(reloaded, tmp_path, monkeypatch):
    whole, step, calls = tiny.make_model("glm_moe_dsa"), Optimizer.step, itertools.count()
    options = {"pattern": "FSFS", "steps": 6, "warmup": 0.5}
    expected = distill(whole, BATCHES, **options).losses

    def interrupted(*arguments):
        if next(calls) == 3:
            raise KeyboardInterrupt
        step(*arguments)

    monkeypatch.setattr(Optimizer, "step", interrupted)
    resumed = tiny.make_model("glm_moe_dsa")
    with pytest.raises(KeyboardInterrupt):
        distill(resumed, BATCHES, **options, checkpoint=tmp_path / "state")
    if reloaded:
        resumed = tiny.make_model("glm_moe_dsa")
    assert distill(resumed, BATCHES, **options, checkpoint=tmp_path / "state").losses == expected
    assert next(calls) == 4 + 3
    assert not _changed(resumed, _weights(whole))
    with pytest.raises(ValueError, match=r"other .*pattern"):
        distill(resumed, BATCHES, **options | {"pattern": "FSSS"}, checkpoint=tmp_path / "state")
    (tmp_path / "notes").write_text("mine")
    with pytest.raises(FileExistsError):
        distill(resumed, BATCHES, **options, checkpoint=tmp_path / "notes")


def test_a_finished_run_with_tied_weights_resumes_and_saves_its_k(tmp_path):
    model = tiny.make_model("glm_moe_dsa", tie_word_embeddings=True)
    options = {"steps": 1, "warmup": 0, "train_model": True, "checkpoint": tmp_path / "state"}
    handle = patch(model, "FSFS", top_k=4)
    first, again = (distill(model, BATCHES, **options) for _ in range(2))
    assert first.losses == again.losses
    handle.remove()
    again.save(tmp_path / "out")
    assert type(model).from_pretrained(tmp_path / "out").config.index_topk == 4


@pytest.mark.parametrize("train_model", [False, True])
@pytest.mark.parametrize("name", ["model.layers.0.self_attn.indexer.wk.weight", "model.layers.1.mlp.up_proj.weight"])
def test_a_checkpoint_never_replaces_another_models_weights(name, train_model, tmp_path):
    options = {"pattern": "FSFS", "steps": 1, "train_model": train_model, "checkpoint": tmp_path / "state"}
    distill(tiny.make_model("glm_moe_dsa"), BATCHES, **options)
    other = tiny.make_model("glm_moe_dsa")
    other.state_dict()[name].view(-1)[1].neg_()
    before = _weights(other)
    with pytest.raises(ValueError, match=r"other (trained )?weights"):
        distill(other, BATCHES, **options)
    assert not _changed(other, before)


@pytest.mark.parametrize("family", [*tiny.MAIN_FAMILIES, "glm5_next"])
@torch.no_grad()
def test_stock_transformers_loads_the_result(family, tmp_path):
    model = tiny.make_model(family)
    distill(model, BATCHES, "FFSF", steps=2).save(tmp_path / "out")
    loaded, report = type(model).from_pretrained(tmp_path / "out", output_loading_info=True)
    assert not any(report.values())
    stock_shares = family.startswith("glm")
    assert (len(tiny.indexers(loaded)), len(tiny.indexers(model))) == (3 if stock_shares else 4, 4)
    if not stock_shares:
        patch(loaded)
    patch(model, "FFSF")
    tiny.assert_close(loaded(BATCHES[0]).logits, model(BATCHES[0]).logits)


@pytest.mark.fresh_heap
def test_memory_is_linear_in_the_length():
    """One [T,T] matrix of floats or indices would take 256 MiB."""
    model = tiny.make_model("glm_moe_dsa", num_hidden_layers=2, mlp_layer_types=["dense"] * 2, index_n_heads=2)
    with peak_memory() as peak:
        distill(model, [tiny.make_tokens(1, 8192)], "FS", steps=2, warmup=0.5)
    assert peak.bytes < 200 << 20


@pytest.mark.parametrize("change", [{"steps": 0}, {"warmup": 2}, {"learning_rate": math.nan}, {"pattern": "FS"}])
def test_bad_arguments(change):
    with pytest.raises(ValueError, match=next(iter(change))):
        distill(tiny.make_model("glm_moe_dsa"), BATCHES, **change)
