import itertools
import json
import random
import weakref
from unittest.mock import Mock

import pytest
import torch

import published
import tiny
from indexcache import Pattern, SearchResult, load, patch, search
from indexcache.attention.hooks import Hook
from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.ranks import Ranks
from indexcache.calibrate.search import profile
from indexcache.calibrate.search.evaluator import PatternEvaluator
from indexcache.checkpoint.store import Store
from indexcache.hf.installation import installation_of

IDS = tiny.make_tokens(1)
ANSWERS = torch.isin(torch.arange(40), torch.tensor([15, 36, 37]))[None]


class _Whole(Hook):
    """Keeps every indexer layer's call and output, in one graph."""

    def __init__(self):
        self.seen = []

    def attend(self, call):
        out = call.run()[0]
        if call.plan.source is not None:
            self.seen.append((call, out))
        return out


def _table_by_autograd(model, top_k):
    patch(model, "FFFF", top_k=top_k)
    whole = _Whole()
    with installation_of(model).hooked(lambda kwargs: whole):
        logits = model(IDS, use_cache=False).logits[0]
    queries = [14, *range(20, 39)]
    shares = logits.double().softmax(-1)[queries].gather(1, IDS[0, 1:][queries, None])[:, 0]
    objective = shares.logit().where(ANSWERS[0, 1:][queries], shares.log()).sum()
    gradients = torch.autograd.grad(objective, [out for _, out in whole.seen])

    table, causal = torch.zeros(4, 4), (torch.arange(1, 41).expand(40, -1).tril() - 1).int()[None]
    for i, j in itertools.combinations_with_replacement(range(4), 2):
        call, out = whole.seen[j]
        exact = call._replace(indices=causal).run()[0] if top_k else out
        change = call._replace(indices=whole.seen[i][0].indices).run()[0] - exact
        table[i, j] = (gradients[j] * change).sum((2, 3))[0, queries].abs().mean().detach()
    return table


def _table(model, top_k=None, memory=1 << 30):
    calibrated = CalibrationModel(model, top_k)
    with calibrated.eval_mode():
        return torch.tensor(profile.cost_table(calibrated, [IDS], [ANSWERS], Ranks(), memory))


@pytest.mark.parametrize("family", [*tiny.FAMILIES, "llama", "gemma4", "gpt_oss"])
def test_a_layer_at_a_time_gives_the_gradients_of_the_whole_model(family):
    model, top_k = tiny.make_model(family), 8 if family in tiny.DENSE_FAMILIES else None
    table = _table(model, top_k)
    assert all(weight.grad is None for weight in model.parameters())
    assert table[0, 1:].min() > 1e-3
    tiny.assert_close(table, _table_by_autograd(model, top_k))


def test_runs_of_tokens_the_disk_and_inference_mode_change_nothing(monkeypatch):
    model = tiny.make_model("glm_moe_dsa")
    expected = _table(model)
    monkeypatch.setattr("indexcache.attention.chunks.CHUNK_ELEMENTS", 1)
    monkeypatch.setattr("indexcache.attention.layer.MAX_KEPT_ELEMENTS", 1)
    with torch.inference_mode():
        tiny.assert_close(_table(model.requires_grad_(False), memory=0), expected)


def test_a_streamed_model_gives_its_twins_table_and_holds_few_experts(tmp_path, monkeypatch):
    folder, twin = published.write(tmp_path, "v3.2", "fp8", n_routed_experts=16)
    read, held, each_expert = [], [], Store.each_expert

    def watched(*arguments):
        for matrices in each_expert(*arguments):
            read.append(weakref.ref(matrices[0].codes))
            held.append(sum(codes() is not None for codes in read))
            yield matrices

    monkeypatch.setattr(Store, "each_expert", watched)
    streamed = _table(load(folder, dtype=torch.float32, max_memory=0))
    tiny.assert_close(streamed, _table(load(twin, dtype=torch.float32)))
    assert max(held) <= 6 < 3 * 12 < len(read)


def test_each_pattern_is_the_cheapest_of_its_size():
    seeded, start, pinned = random.Random(0), "FFSFFFFSF", [0, 4]
    table = [[seeded.random() for _ in start] for _ in start]

    def cost(pattern):
        return sum(table[pattern.rindex("F", 0, layer + 1)][layer] for layer in range(len(pattern)))

    choices = ["F" if place in pinned else {letter, "S"} for place, letter in enumerate(start)]
    allowed = ["".join(letters) for letters in itertools.product(*choices)]
    expected = [min((x for x in allowed if x.count("F") == count), key=cost) for count in range(7, 1, -1)]
    assert profile.best_patterns(table, start, pinned) == [(x, pytest.approx(cost(x))) for x in expected]


def _planted(pattern):
    """A model in which only the Full layers of `pattern` attend to any effect."""
    model = tiny.make_model("llama", num_hidden_layers=len(pattern))
    for letter, layer in zip(pattern, model.model.layers, strict=True):
        layer.self_attn.o_proj.weight.data *= 1 if letter == "F" else 0.01
    return model


def test_it_finds_a_planted_pattern_and_one_file_serves_every_size(tmp_path, monkeypatch):
    model, path = _planted("FSSFFSSS"), tmp_path / "search.json"
    result = search(model, [tiny.make_tokens()], keep=3 / 8, method="profile", top_k=8, save=path)
    assert (result.pattern, result.method) == (Pattern("FSSFFSSS"), "profile")
    assert patch(model, path).pattern == result.pattern
    monkeypatch.delattr(profile, "cost_table")
    assert search(model, [tiny.make_tokens()], keep=1 / 8, method="profile", save=path).pattern == Pattern("FSSSSSSS")
    with pytest.raises(ValueError, match="other samples"):
        search(model, [IDS], method="profile", save=path)


@torch.no_grad()
@pytest.mark.filterwarnings("ignore:.*uniform pattern")
def test_the_greedy_method_refines_a_profile_and_never_ends_above_it(tmp_path):
    model, path = tiny.make_model("llama", num_hidden_layers=6), tmp_path / "search.json"
    profiled = search(model, [tiny.make_tokens()], 1 / 3, method="profile", top_k=8, save=path).to_json()
    with pytest.raises(ValueError, match="other k"):
        search(model, [IDS], 1 / 3, top_k=9, save=path)

    def loss(pattern):
        patch(model, pattern, top_k=8)
        return float(model(IDS, labels=IDS).loss)

    best, *_, worst = sorted((f"F{'S' * gap}F{'S' * (4 - gap)}" for gap in range(5)), key=loss)
    # From three Full layers that lack the best second one, only the profile's own pair can reach it.
    trio = next(x for x in ("FFFSSS", "FSSFFS") if x[best.rindex("F")] == "S")
    for pair in (best, worst):
        profiled["path"][3]["pattern"], profiled["path"][4]["pattern"] = trio, pair
        path.write_text(json.dumps(profiled))
        refined = search(model, [IDS], 1 / 3, top_k=8, save=path)
        assert [str(pattern) for pattern, _ in refined.path[:4]] == [step["pattern"] for step in profiled["path"][:4]]
        assert refined.loss == pytest.approx(loss(refined.pattern), abs=1e-5)
        assert str(refined.pattern) == best if pair == best else refined.loss < loss(worst)
    assert search(model, [IDS], 1 / 6, save=path).path[:5] == SearchResult.load(path).path[:5] == refined.path
    with pytest.raises(ValueError, match="other method"):
        search(model, [IDS], method="profile", save=path)


def test_a_greedy_search_that_is_stopped_at_once_leaves_the_file_as_it_was(tmp_path, monkeypatch):
    model, path = tiny.make_model("llama"), tmp_path / "search.json"
    monkeypatch.setattr(PatternEvaluator, "losses", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(KeyboardInterrupt):
        search(model, [IDS], top_k=8, save=path)
    profiled = search(model, [IDS], method="profile", top_k=8, save=path)
    with pytest.raises(KeyboardInterrupt):
        search(model, [IDS], top_k=8, save=path)
    assert SearchResult.load(path).path == profiled.path


def test_bad_arguments_and_weights():
    model = tiny.make_model("glm_moe_dsa")
    with pytest.raises(ValueError, match="one of greedy, profile"):
        search(model, [IDS], method="best")
    with pytest.raises(ValueError, match="greedy method"):
        search(model, [IDS], method="profile", exact=True)
    model.lm_head.weight.data[3] = torch.nan
    with pytest.raises(ValueError, match="not finite"):
        search(model, [IDS], method="profile")
