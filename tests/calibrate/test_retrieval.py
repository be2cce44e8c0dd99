import re
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

import tiny
from indexcache import patch
from indexcache.calibrate import comparison, intervals, retrieval, verdict
from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.comparison import compare_retrieval


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return AutoTokenizer.from_pretrained(tiny.save_llama(tmp_path_factory.mktemp("llama")))


class Reader:
    """Stands in for a model: it copies each code from the text, if that was at most `reach` tokens ago."""

    device = torch.device("cpu")

    def __init__(self, tokenizer, reach):
        self.tokenizer, self.reach = tokenizer, reach

    def __call__(self, input_ids, logits_to_keep, use_cache):
        logits = torch.zeros(1, len(logits_to_keep), 256)
        for row, place in enumerate(logits_to_keep.tolist()):
            seen = self.tokenizer.decode(input_ids[0, max(0, place - self.reach) : place + 1])
            earlier, _, sentence = seen.rpartition("\n")
            following = earlier.partition(sentence)[2][:1] or "?"
            logits[0, row, self.tokenizer(following).input_ids[0]] = 1
        return SimpleNamespace(logits=logits)


@pytest.mark.parametrize(("length", "questions"), [(3000, 20), (400, 5), (200, 1)])
def test_samples_are_seeded_and_hide_each_code_once(tokenizer, length, questions):
    text = tokenizer("Filler words. ").input_ids
    samples, again, other = (retrieval.make_samples(text, tokenizer, length, questions, seed) for seed in (0, 0, 1))
    assert sum(len(sample.questions) for sample in samples) == questions
    assert torch.equal(samples[0].tokens, again[0].tokens)
    assert not torch.equal(samples[0].tokens, other[0].tokens)
    for sample in samples:
        content = tokenizer.decode(sample.tokens[0])
        assert len(content) == length
        for question in sample.questions:
            assert re.fullmatch(r" \d{5}", content[question.answer])
            assert content.count(content[question.answer]) == 2
        by_depth = sorted(sample.questions, key=lambda question: question.depth)
        assert by_depth == sorted(sample.questions, key=lambda question: content.index(content[question.answer]))


def test_no_code_fits_a_short_sample(tokenizer):
    assert retrieval.make_samples([5, 6], tokenizer, 100, 4, seed=0) == []


def _marks(model, samples):
    marks = []
    for sample in samples:
        logits = model(input_ids=sample.tokens, logits_to_keep=sample.answers[0].nonzero()[:, 0] - 1, use_cache=False)
        marks += retrieval.mark(sample, logits.logits[0].argmax(-1))
    return marks


@torch.no_grad()
def test_questions_are_put_to_the_patched_model_and_to_the_unpatched_one(tokenizer, monkeypatch):
    model = tiny.make_model("llama", vocab_size=256)
    samples = retrieval.make_samples(tokenizer("Filler words. ").input_ids, tokenizer, 400, 2, seed=0)
    monkeypatch.setattr(retrieval, "mark", lambda sample, predictions: predictions.tolist())
    expected = {None: _marks(model, samples)}
    patch(model, "FSFS", top_k=8)
    expected["FSFS"] = _marks(model, samples)
    assert expected[None] != expected["FSFS"]
    assert comparison.ask(CalibrationModel(model), samples, [None, "FSFS"]) == expected


def test_a_reader_finds_what_is_within_its_reach(tokenizer, monkeypatch):
    model = CalibrationModel(tiny.make_model("llama"), top_k=8)

    def ask_a_reader(model, samples, patterns, memory):
        return {x: _marks(Reader(tokenizer, 10**6 if x is None else 2200), samples) for x in patterns}

    monkeypatch.setattr(comparison, "ask", ask_a_reader)
    text = tokenizer("Filler words. ").input_ids
    report = compare_retrieval(model, {"patched": "FSSS"}, text, tokenizer, lengths=[2000, 4000], questions=16)
    short, long = report["lengths"]
    assert short["found"] == {"baseline": 16, "patched": 16}
    assert [band["found"]["patched"] for band in long["depths"]][::3] == [0, 4]
    assert verdict.on_retrieval(report, "patched").endswith("retrieval is worse.")
    assert verdict.retrieval_rows(report)[3] == ["unpatched", "4,000", "16/16", "4/4", "4/4", "4/4", "4/4"]


def test_margins():
    assert intervals.of_losses([2, 4, 6], [1, 2, 3]) == pytest.approx({"mean": 2, "margin": 4.30 / 3**0.5})
    assert intervals.of_losses([2], [1]) == {"mean": 1, "margin": None}
    assert intervals.of_shares([True] * 98, [True] * 98) == pytest.approx({"mean": 0, "margin": 0.0196})
