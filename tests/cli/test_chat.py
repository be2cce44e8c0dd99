import io
import shutil

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from indexcache import patch
from indexcache.cli import model_options

TEMPLATE = "{% for m in messages %}<{{ m.role }}>{{ m.content }}|\n{% endfor %}<assistant>"


@pytest.mark.filterwarnings("ignore:.*uniform pattern")
@pytest.mark.parametrize("kind", ["source", "converted"])
@torch.no_grad()
def test_each_reply_is_that_to_the_whole_conversation_and_no_token_is_read_twice(
    cli, kind, request, tmp_path, monkeypatch
):
    folder = shutil.copytree(request.getfixturevalue(kind), tmp_path / "model")
    (folder / "chat_template.jinja").write_text(TEMPLATE)
    (tmp_path / "notes.txt").write_bytes("Some notes.\r\nMore notes.\r\n".encode("utf-8-sig"))
    model, tokenizer = AutoModelForCausalLM.from_pretrained(folder), AutoTokenizer.from_pretrained(folder)
    patch(model, "FSFF", top_k=8)

    def reply_to(tokens):
        return model.generate(torch.tensor([tokens]), max_new_tokens=6)[0, len(tokens) :].tolist()

    history = tokenizer("<system>Be brief|\n<user>Some notes.\nMore notes.\n\nWhy?|\n<assistant>").input_ids
    end = model.generation_config.eos_token_id = reply_to(history)[3]  # so the first reply ends by itself
    model.generation_config.save_pretrained(folder)
    replies = []
    for message in ("How?", "When?", None):
        replies.append(reply := reply_to(history))
        total = len(history + reply) - 1
        history += [x for x in reply if x != end] + tokenizer(f"|\n<user>{message}|\n<assistant>").input_ids

    read, load = [], model_options.load_patched

    def watched(*arguments):
        loaded, report = load(*arguments)
        loaded.get_input_embeddings().register_forward_hook(lambda module, args, out: read.append(out.shape[1]))
        return loaded, report

    monkeypatch.setattr(model_options, "load_patched", watched)
    monkeypatch.setattr("sys.stdin", io.StringIO("\ufeffWhy?\r\n\r\nHow?\nWhen?"))
    options = "--pattern", "FSFF", "--top-k", 8, "--dtype", "float32", "--max-new-tokens", 6, "--system", "Be brief"
    turns = cli.json("chat", folder, "--file", tmp_path / "notes.txt", *options)["turns"]
    assert [(turn["text"], turn["new_tokens"]) for turn in turns] == [(tokenizer.decode(x), len(x)) for x in replies]
    assert sum(read) == total
