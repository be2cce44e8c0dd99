"""The plug-in inside real llama.cpp, against the same library without it."""

import ctypes
from functools import partial

import numpy as np
import pytest

from indexcache import Pattern, SearchResult
from indexcache.engines.llama_cpp import patch
from indexcache.pattern.gguf_file import GgufModel
from llama import ggufs
from llama.ggufs import ARCHITECTURES

pytestmark = pytest.mark.llama
llama = pytest.importorskip("llama_cpp")

from indexcache.bench.models.llama_context import GgufContext, op_of  # noqa: E402
from llama import scenes  # noqa: E402
from llama.scenes import assert_same_but_for_ties, errors, play, tokens  # noqa: E402

# Stock rounds its queries to a bf16 or q8_0 cache's type. One wrong key of 16 moves a row by several hundredths.
TOLERANCES = {"f16": 1e-4, "bf16": 1e-2, "q8_0": 1e-2}


def short(context, seed=0):
    """Two batches, and then single tokens."""
    text = tokens(158, seed)
    return [context.decode(text[:148], logits=148), *(context.decode([token]) for token in text[148:])]


def assert_follows_stock(scene, path, cache="f16", **parameters):
    stock = play(scene, path, cache, **parameters)
    with patch() as handle:
        ours = play(scene, path, cache, **parameters)
    assert min(handle.calls.values()) > 0
    assert errors(ours, stock).max() < TOLERANCES[cache]


def assert_short_follows_stock(ours_and_stock):
    """Each batch of `short`, and its single tokens, must also meet the cache's tolerance in most rows."""
    for rows in np.split(assert_same_but_for_ties(ours_and_stock), [128, 148]):
        assert np.quantile(rows, 0.8) < TOLERANCES["f16"]


def ggml(name, result):
    return ctypes.CFUNCTYPE(result, ctypes.c_void_p)((f"ggml_{name}", llama.llama_cpp._lib))


def sharing(letters):
    """An eval callback that makes stock llama.cpp share, by copying a Full layer's top-k over the next ones'."""
    data, size, seen = ggml("get_data", ctypes.c_void_p), ggml("nbytes", ctypes.c_size_t), []

    def see(node, is_asking, _):
        if not is_asking:
            is_full = letters[len(seen) % len(letters)] == "F"
            seen.append(ctypes.string_at(data(node), size(node)) if is_full else seen[-1])
            ctypes.memmove(data(node), seen[-1], size(node))
        return op_of(node) == "TOP_K"

    return llama.ggml_backend_sched_eval_callback(see)


@pytest.mark.parametrize(
    ("architecture", "scene"), [(name, scene) for name in ARCHITECTURES for scene in scenes.scenes_for(name)]
)
def test_logits_follow_stock(model, architecture, scene):
    assert_follows_stock(scene, model(architecture))


@pytest.mark.parametrize("cache", ["bf16", "q8_0"])
@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_other_caches_with_a_stream_for_each_sequence(model, architecture, cache):
    assert_follows_stock(scenes.several_sequences, model(architecture), cache, kv_unified=False, n_ctx=768)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_threads_do_not_change_a_bit(model, architecture):
    with patch("FSF"):
        one, *more = (play(scenes.several_sequences, model(architecture, 3), threads=count) for count in (1, 2, 3))
    assert all(np.array_equal(one, other) for other in more)


def test_every_instruction_set(model, instruction_set):
    assert_follows_stock(short, model("qwen4exp"), "q8_0")


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_pattern_is_stock_with_copied_indices(model, architecture):
    path = model(architecture, 4)

    def ours_and_stock(seed):
        scene = partial(short, seed=seed)
        with patch("fs fs") as handle:
            ours = play(scene, path)
        assert 0 < 2 * handle.calls["select"] <= handle.calls["sparse_attention"]
        assert np.median(errors(ours, play(scene, path))) > 30 * TOLERANCES["f16"]
        return ours, play(scene, path, cb_eval=sharing("FSFS"))

    assert_short_follows_stock(ours_and_stock)


@pytest.mark.parametrize("architecture", ARCHITECTURES)
def test_a_shared_layer_skips_its_indexer_queries(model, architecture):
    def computed_nodes(pattern):
        nodes = []
        count = llama.ggml_abort_callback(lambda _: bool(nodes.append(1)))  # ggml asks after each node
        with patch(pattern), GgufContext(model(architecture, 4), n_ctx=256, abort_callback=count) as context:
            context.decode(tokens(100))
        return len(nodes)

    # At the least a projection, RoPE, the heads' weights and the scores.
    assert computed_nodes("FFFF") - computed_nodes("FSSS") >= 3 * 4


def test_a_frequency_and_a_search_give_their_letters(model, tmp_path):
    search = SearchResult(keep=2, identity={"k": 8}, path=[(Pattern("FFSS"), 1.0)])
    search.save(tmp_path / "search.json")

    def logits(*pattern, **options):
        with patch(*pattern, **options):
            return play(short, model("deepseek32", 4))

    expected = logits("FFSS", top_k=8)
    assert np.array_equal(logits(freq=3, top_k=8), expected)
    assert np.array_equal(logits(tmp_path / "search.json"), expected)
    assert np.array_equal(logits(search), expected)
    assert not np.array_equal(logits("FFSS"), expected)


@pytest.mark.parametrize(("pattern", "letters"), [(None, "FSFS"), ("FSSS", "FSSS")])
def test_a_file_that_shares_is_served_and_can_share_more(tmp_path, pattern, letters):
    paths = {x: ggufs.write(tmp_path / f"{x}.gguf", "glm-dsa", 4, ggufs.with_types(x)) for x in ("FSFS", "FSSS")}

    def ours_and_stock(seed):
        scene = partial(short, seed=seed)
        with patch(pattern) as handle:
            ours = play(scene, paths["FSFS"])
        assert handle.calls == {"select": 12 * letters.count("F"), "sparse_attention": 12 * 4}
        return ours, play(scene, paths[letters])

    assert_short_follows_stock(ours_and_stock)


def test_glm_5_2_shares_with_no_key_in_its_file(tmp_path, capfd):
    path = ggufs.write(tmp_path / "model.gguf", "glm-dsa", 12, {"context_length": 1 << 20})
    for freq, letters in ((None, GgufModel.read(path).stored), (8, "FFFSSSSSSSFS")):
        with patch(freq=freq):
            llama.Llama(str(path), flash_attn=True, verbose=False).eval([1])
        assert f"pattern {letters}\n" in capfd.readouterr().err


@pytest.mark.parametrize("stop", ["MUL_MAT", "FLASH_ATTN_EXT"])
def test_picks_outlast_a_cut_between_layers(model, stop):
    cut = llama.ggml_backend_sched_eval_callback(lambda node, is_asking, _: op_of(node) == stop)
    with patch("FS"):
        assert np.array_equal(play(short, model("glm-dsa", 2), cb_eval=cut), play(short, model("glm-dsa", 2)))


@pytest.mark.parametrize("top_k", [8, 40])
@pytest.mark.parametrize("architecture", ["glm-dsa", "deepseek4", "qwen4exp"])
def test_top_k_is_that_of_another_file(model, tmp_path, architecture, top_k):
    stock = play(short, ggufs.write(tmp_path / "k.gguf", architecture, keys={"attention.indexer.top_k": top_k}))
    with patch(top_k=top_k):
        assert errors(play(short, model(architecture)), stock).max() < TOLERANCES["f16"]


@pytest.mark.parametrize("stops", [("MUL_MAT",), ("TOP_K",), ("TOP_K_MASK",), ("LIGHTNING_INDEXER",), ("CONCAT",)])
@pytest.mark.parametrize("architecture", ["glm-dsa", "deepseek4", "qwen4exp"])
def test_a_graph_that_a_callback_cuts_is_still_right(model, architecture, stops):
    """The scheduler cuts graphs in the same way between devices."""
    cut = llama.ggml_backend_sched_eval_callback(lambda node, is_asking, _: op_of(node) in stops)

    def ours_and_stock(seed):
        scene = partial(short, seed=seed)
        with patch() as handle:
            ours = play(scene, model(architecture, 2), cb_eval=cut)
        assert handle.calls["sparse_attention"] or stops != ("MUL_MAT",)
        return ours, play(scene, model(architecture, 2))

    assert_short_follows_stock(ours_and_stock)


def test_only_contexts_made_under_a_handle_are_served_and_only_until_it_is_removed(model):
    with GgufContext(model("glm-dsa"), n_ctx=256) as earlier:
        handle = patch()
        earlier.decode(tokens(50))
        assert not any(handle.calls.values())
        with GgufContext(model("glm-dsa"), n_ctx=256) as later:
            later.decode(tokens(50))
            handle.remove()
            assert errors(later.decode([1]), earlier.decode([1])).max() < TOLERANCES["f16"]
    assert handle.calls == {"select": 1, "sparse_attention": 1}


def test_it_says_once_what_it_serves(model, capfd):
    with patch("FSSS"):
        for _ in range(2):
            play(short, model("deepseek4", 4))
    assert capfd.readouterr().err == "indexcache: serving 4 of 4 sparse layers on the CPU, pattern FSSS\n"


@pytest.mark.parametrize(
    ("architecture", "parameters", "reason"),
    [
        ("glm-dsa", {"flash_attn_type": 0}, "flash attention is off"),
        ("qwen4exp", {"cache": "q4_0"}, "its cache is not f16, bf16 or q8_0"),
        ("llama", {}, "no DSA indexer"),
    ],
)
def test_it_warns_when_it_serves_nothing_and_changes_nothing(model, capfd, architecture, parameters, reason):
    stock = play(short, model(architecture), **parameters)
    with patch() as handle:
        assert np.array_equal(play(short, model(architecture), **parameters), stock)
    (line,) = capfd.readouterr().err.splitlines()
    assert line.startswith("indexcache: warning: nothing is served")
    assert reason in line
    assert not any(handle.calls.values())


@pytest.mark.parametrize(("pattern", "cause"), [("FSS", "length 3"), ("FFSS", "F at position 1")])
def test_a_pattern_that_the_file_cannot_serve_is_refused(tmp_path, capfd, pattern, cause):
    path = ggufs.write(tmp_path / "model.gguf", "glm-dsa", 4, ggufs.with_types("FSFS"))
    with patch(pattern):
        with pytest.raises(ValueError, match=cause):
            llama.Llama(str(path), flash_attn=True, verbose=False)
        with GgufContext(path, n_ctx=256) as context:
            with pytest.raises(RuntimeError, match="llama_decode"):
                context.decode([1])
            assert context.length() == 0
    assert cause in capfd.readouterr().err


def test_a_draft_model_keeps_its_own_pattern(model, capfd):
    stock = play(short, model("llama"))
    with patch("FS"):
        play(short, model("glm-dsa", 2))
        assert np.array_equal(play(short, model("llama")), stock)
        play(short, model("deepseek32"))
    assert "a second model keeps its own pattern" in capfd.readouterr().err


def test_the_mtp_layer_stands_outside_the_pattern(tmp_path):
    path = ggufs.write_qwen4_with_mtp(tmp_path / "mtp.gguf", layers=2)
    stock = scenes.draft(path)
    with patch("FS") as handle:
        assert errors(scenes.draft(path), stock).max() < TOLERANCES["f16"]
        assert handle.calls == {"select": 1, "sparse_attention": 1}
        play(short, path)
    assert handle.calls == {"select": 1 + 12, "sparse_attention": 1 + 24}


def test_the_llama_class_generates_stock_tokens(model):
    def generate():
        llm = llama.Llama(str(model("deepseek32")), n_ctx=256, flash_attn=True, verbose=False)
        llm.eval(tokens(100))
        return [token for _, token in zip(range(8), llm.generate([1], temp=0, reset=False), strict=False)]

    stock = generate()
    with patch() as handle:
        assert generate() == stock
    assert handle.calls["sparse_attention"] >= 8
