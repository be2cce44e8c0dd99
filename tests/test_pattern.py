import copy
import json
import random

import pytest
import transformers

from indexcache import Pattern

GLM = {"model_type": "glm_moe_dsa", "num_hidden_layers": 4}
HYBRID = ["linear_attention", "indexed_attention"] * 2
V41 = {"num_hidden_layers": 7, "compress_ratios": [0, 0, 2, 2, 2, 1, 1, 0], "index_source_layer_ids": [2, 5]}


def test_is_an_immutable_value():
    pattern = Pattern(" fs\tS\r\nf ")
    assert (str(pattern), len(pattern)) == ("FSSF", 4)
    assert {pattern, copy.deepcopy(pattern), Pattern(pattern)} == {Pattern("FSSF")}
    assert pattern != Pattern("FSSS")
    with pytest.raises(AttributeError):
        pattern._letters = "F"


@pytest.mark.parametrize(("letters", "cause"), [("sF", "position 0"), ("FS X", "'X' at position 2"), (" ", "empty")])
def test_bad_letters(letters, cause):
    with pytest.raises(ValueError, match=cause):
        Pattern(letters)


@pytest.mark.parametrize(
    ("freq", "offset", "letters"),
    [(2, 2, "FFSFSFSFSFSF"), (4, 2, "FFSSSFSSSFSS"), (4, 1, "FSSSFSSSFSSS"), (4, 3, "FFFSSSFSSSFS"), (1, 0, "F" * 12)],
)
def test_uniform(freq, offset, letters):
    keys = {"num_hidden_layers": 12, "index_topk_freq": freq, "index_skip_topk_offset": offset}
    assert Pattern.uniform(12, freq, offset) == Pattern.from_config(keys) == Pattern(letters)
    assert transformers.GlmMoeDsaConfig(**keys).indexer_types == Pattern(letters).to_config()["indexer_types"]


@pytest.mark.parametrize(
    ("keys", "letters"),
    [
        ({}, "FFFF"),
        ({"index_topk_freq": None, "index_topk_pattern": None, "indexer_types": None}, "FFFF"),
        ({"index_topk_freq": 2, "index_skip_topk_offset": None}, "FFSF"),
        ({"index_topk_freq": 2, "index_topk_pattern": "fsss"}, "FSSS"),
        ({"index_topk_pattern": ["full", "Shared", "full", "full"]}, "FSFF"),
        ({"model_type": "deepseek_v4", "compress_ratios": [0, 4, 128, 4, 4]}, "FF"),
        ({"text_config": {"num_hidden_layers": 2, "index_topk_pattern": "FS"}}, "FS"),
        ({"num_hidden_layers": 2, **Pattern("FSFS").to_config()}, "FS"),
        ({"model_type": "deepseek_v4", "compress_ratios": [0, 4, 128, 4, 4], **Pattern("FSF").to_config()}, "FS"),
        ({"model_type": "glm5_next", "layer_types": HYBRID, "index_topk_pattern": "FS"}, "FS"),
        ({"model_type": "glm5_next", "layer_types": HYBRID, "index_topk_pattern": "FFFS"}, "FFFS"),
        ({"model_type": "deepseek_v41", "text_config": V41}, "FSSFS"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_from_config(keys, letters):
    assert Pattern.from_config(GLM | keys) == Pattern(letters)


def test_indexer_types_win_and_a_differing_engine_is_named():
    with pytest.warns(UserWarning, match=r"FFSS.*vLLM 0\.35 on CUDA follow, but vLLM 0\.32 ignores.*FSSS"):
        found = Pattern.from_config(GLM | Pattern("FFSS").to_config() | {"index_topk_pattern": "FSSS"})
    assert found == Pattern("FFSS")


@pytest.mark.parametrize(
    ("keys", "cause"),
    [
        ({"index_topk_pattern": "FSF"}, "position 3 is missing"),
        ({"index_topk_pattern": "FSFSF"}, "position 4 is past the end"),
        ({"indexer_types": ["full", "half", "full", "full"]}, "'half' at position 1"),
        ({"index_topk_freq": 4, "index_skip_topk_offset": 0}, "position 0"),
        ({"index_topk_freq": 0}, "index_topk_freq"),
        ({"index_topk_freq": True}, "index_topk_freq"),
        ({"num_hidden_layers": 10**12}, "num_hidden_layers"),
        ({"model_type": "llama"}, "no DSA indexer"),
    ],
)
def test_bad_configs(keys, cause):
    with pytest.raises(ValueError, match=cause):
        Pattern.from_config(GLM | keys)


@pytest.mark.filterwarnings("error")
def test_any_pattern_survives_a_config_of_transformers():
    rng = random.Random(0)
    for layers in range(1, 30):
        pattern = Pattern("F" + "".join(rng.choices("FS", k=layers - 1)))
        config = transformers.GlmMoeDsaConfig(num_hidden_layers=layers, index_topk_freq=3, **pattern.to_config())
        assert Pattern.from_config(config) == pattern


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_files_as_editors_save_them(encoding, tmp_path):
    text = "\n\n" + json.dumps(GLM | {"index_topk_pattern": "FSFS"}, indent=1) + "\n\n"
    (tmp_path / "config.json").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    assert Pattern.from_config(tmp_path) == Pattern.from_config(str(tmp_path / "config.json")) == Pattern("FSFS")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "not valid JSON"),
        (b"[1]", "JSON object"),
        (b"\xff\xd8\xff\xe0", "not Unicode"),
        (b"[" * 10**5, "not valid JSON"),
    ],
    ids=["empty", "list", "binary", "deep"],
)
def test_bad_files(content, cause, tmp_path):
    (tmp_path / "config.json").write_bytes(content)
    with pytest.raises(ValueError, match=f"config.json.*{cause}"):
        Pattern.from_config(tmp_path)
