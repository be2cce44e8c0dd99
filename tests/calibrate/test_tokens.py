import random

import pytest
from tokenizers import Tokenizer, models, normalizers, pre_tokenizers, processors, trainers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

import tiny
from indexcache.calibrate import data
from indexcache.sample import sample_text

CHAT = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Yo"}]


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return AutoTokenizer.from_pretrained(tiny.save_llama(tmp_path_factory.mktemp("llama")))


def trained(kind, text):
    """A tokenizer with merges, which marks both ends of a text."""
    core, marks = Tokenizer(models.BPE()), ["<s>", "</s>"]
    if kind == "bytes":
        core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    else:
        core.normalizer, core.pre_tokenizer = normalizers.NFKC(), pre_tokenizers.Metaspace(prepend_scheme="first")
    core.train_from_iterator([text], trainers.BpeTrainer(vocab_size=600, special_tokens=marks, show_progress=False))
    core.post_processor = processors.TemplateProcessing("<s> $A </s>", special_tokens=[("<s>", 0), ("</s>", 1)])
    return PreTrainedTokenizerFast(tokenizer_object=core, bos_token="<s>", eos_token="</s>")


@pytest.mark.parametrize("kind", ["bytes", "sentencepiece"])
def test_pieces_give_the_tokens_of_the_whole(kind, monkeypatch):
    parts = ["注意力", "e\u0301", " ", "\n\n", "    ", "1234567", "</s>", "\U0001f600", "don't", "=" * 40]
    text = sample_text()[:10_000] + "".join(random.Random(0).choices(parts, k=2000))
    tokenizer = trained(kind, text)
    monkeypatch.setattr(data, "_PIECE", 331)
    for content in (text, text[:50], ""):
        assert list(data.tokenized(content, tokenizer)) == tokenizer(content).input_ids


def test_the_tokenizer_never_sees_much_of_a_long_text(tokenizer, monkeypatch):
    lengths, call = [], type(tokenizer).__call__
    monkeypatch.setattr(type(tokenizer), "__call__", lambda s, x, **k: lengths.append(len(x)) or call(s, x, **k))
    text = "a" * 200_000
    assert len(data.tokenized(text, tokenizer)) == len(text)
    assert len(data.windows(text, tokenizer, 1000, 100)) == 200
    assert max(lengths) < 70_000


def test_windows(tokenizer, monkeypatch):
    assert [tokenizer.decode(run) for run in data.windows(data.joined(["abc", CHAT], tokenizer), tokenizer, 9, 5)] == [
        "abc\n\nuser",
        ": Hi\n\nass",
        "istant: Y",
    ]
    monkeypatch.setattr(tokenizer, "chat_template", "{% for m in messages %}<{{ m.content }}>{% endfor %}")
    assert [tokenizer.decode(run) for run in data.windows(data.joined([CHAT], tokenizer), tokenizer, 4, 5)] == [
        "<Hi>",
        "<Yo>",
    ]
    assert len(data.windows("a" * 10**6, tokenizer, 4, 5)) == 5 * 16
