import re
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoTokenizer

import tiny
from indexcache import patch
from indexcache.calibrate import comparison, copying, intervals, retrieval, text_loss, verdict
from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.comparison import compare_retrieval
from indexcache.calibrate.tasks import KINDS
from indexcache.checkpoint.fingerprint import digest_of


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
        codes = {question.depth: tokenizer.decode(sample.tokens[0, question.answer]) for question in sample.questions}
        assert all(re.fullmatch(r" \d{5}", code) and content.count(code) == 2 for code in codes.values())
        assert [codes[depth] for depth in sorted(codes)] == sorted(codes.values(), key=content.index)


def test_the_samples_of_a_search_are_those_that_saved_searches_know(tokenizer):
    sample = retrieval.hide_codes(tokenizer("Filler words. " * 200).input_ids, tokenizer, 16, "search 0")
    assert digest_of([sample.tokens, sample.answers]) == "70e7563ae4dbc7fb"


def _solve(kind, context, asked):
    """The answer, by the rule that the kind states, from the text before the questions."""
    if kind == "values":
        *given, thing = re.match(r"Besides (\d+) and (\d+), one lucky number of the (\w+)", asked).groups()
        (value,) = set(re.findall(rf"number of the {thing} is (\d+)", context)) - set(given)
        return f" {value}"
    if kind == "chains":
        sources, path = dict(re.findall(r"let (\w+) = (\w+)", context)), [asked.split()[1]]
        while path[-1] in sources:
            path.append(sources[path[-1]])
        assert context.index(f"let {path[2]}") < context.index(f"let {path[1]}") < context.index(f"let {path[0]}")
        return " " + " ".join(path[1:])
    (answer,) = re.findall(rf"{asked}( \S+)\.", context)
    return answer


@pytest.mark.parametrize("kind", KINDS)
def test_each_answer_follows_from_the_context(tokenizer, kind):
    (sample,) = retrieval.make_samples(tokenizer("Filler words. ").input_ids, tokenizer, 4000, 6, 0, kind)
    content = tokenizer.decode(sample.tokens[0])
    starts = [content.rindex("\n", 0, question.answer[0]) + 1 for question in sample.questions]
    assert (len(content), len(starts), "Filler" in content) == (4000, 6, kind not in ("crowd", "uuids"))
    for question, start in zip(sample.questions, starts, strict=True):
        answer = "".join(content[place] for place in question.answer)
        assert _solve(kind, content[: starts[0]], content[start : question.answer[0]]) == answer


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
    with pytest.warns(UserWarning, match="uniform"):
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
    assert verdict.on_standing(report["standing"]["patched"], "dense").endswith(
        "under 95% as many answers as the dense model."
    )
    assert verdict.retrieval_rows(report)[3] == ["unpatched", "4,000", "16/16", "4/4", "4/4", "4/4", "4/4"]


def test_margins():
    assert intervals.of_losses([2, 4, 6], [1, 2, 3]) == pytest.approx({"mean": 2, "margin": 4.30 / 3**0.5})
    assert intervals.of_losses([2], [1]) == {"mean": 1, "margin": None}
    assert intervals.of_shares([True] * 98, [True] * 98) == pytest.approx({"mean": 0, "margin": 0.0196})


def test_the_questions_that_are_said_to_settle_a_doubt_do():
    def standing(both, lost, gained, times=1):
        pairs = ([(True, True)] * both + [(False, True)] * lost + [(True, False)] * gained) * times
        return intervals.standing(*zip(*pairs, strict=True), share=0.95)

    doubt = standing(36, 2, 2)
    assert (doubt["is_reached"], doubt["lost"], doubt["gained"]) == (None, 2, 2)
    times = 1 + doubt["more_questions"] / 40
    assert (standing(36, 2, 2, int(times * 0.9))["is_reached"], standing(36, 2, 2, int(times) + 1)["is_reached"]) == (
        None,
        True,
    )
    assert f"about {doubt['more_questions']} more" in verdict.on_standing(doubt, "dense")
    assert standing(20, 20, 0)["is_reached"] is False
    assert standing(19, 1, 0)["more_questions"] is None  # exactly 95%


def test_the_added_loss_is_paired_by_blocks():
    baseline, added = 10 * torch.rand(80), torch.arange(8.0).repeat_interleave(10)
    difference = text_loss.added_loss(text_loss.Evaluation(baseline + added, 0), text_loss.Evaluation(baseline, 0))
    assert difference == pytest.approx({"mean": 3.5, "margin": 2.365 * (6 / 8) ** 0.5}, rel=2e-3)


def test_a_copy_is_marked_past_its_first_error():
    passage = list(range(30))
    assert copying.mark_copy(passage, passage) == {"copied": 30, "before_error": 30}
    assert copying.mark_copy([*range(10), *range(15, 30), 0, 1, 2, 9, 9], passage) == {"copied": 25, "before_error": 10}


@pytest.mark.filterwarnings("ignore:.*uniform pattern")
def test_a_copy_is_generated_by_each_model(tokenizer, monkeypatch):
    model, text = tiny.make_model("llama", vocab_size=256), list(range(1, 200))
    prompt, passage = copying.copying_task(text, tokenizer, 200, 10)
    assert (len(prompt + passage), prompt[-16:] + passage) == (200, list(range(passage[0] - 16, passage[0] + 10)))
    assert bytes(prompt[-16:] + passage) in bytes(prompt)

    monkeypatch.setattr(copying, "mark_copy", lambda generated, passage: generated)
    report = copying.compare_copying(CalibrationModel(model, 8), "FSFS", text, tokenizer, length=200, tokens=10)
    assert report["baseline"] == model.generate(torch.tensor([prompt]), max_new_tokens=10)[0, -10:].tolist()
    patch(model, "FSFS", top_k=8)
    assert report["patched"] == model.generate(torch.tensor([prompt]), max_new_tokens=10)[0, -10:].tolist()
    assert report["patched"] != report["baseline"]
