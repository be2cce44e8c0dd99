"""Dense models in real llama.cpp, against stock up to k, and against patched transformers beyond it."""

import copy
import functools

import numpy as np
import pytest
import torch
import transformers

import indexcache
from indexcache.engines.llama_cpp import patch

pytestmark = pytest.mark.llama
llama = pytest.importorskip("llama_cpp")

from indexcache.bench.models import converted_gguf  # noqa: E402
from indexcache.bench.models.llama_context import GgufContext, op_of  # noqa: E402
from llama import scenes  # noqa: E402
from llama.scenes import assert_same_but_for_ties, errors, play, tokens  # noqa: E402

TEXT = tokens(300)


@pytest.mark.parametrize("scene", scenes.SCENES)
@pytest.mark.parametrize(("architecture", "unified"), [("llama", True), ("gpt-oss", True), ("gpt-oss", False)])
def test_up_to_k_the_logits_are_stocks(model, architecture, unified, scene):
    options = {"kv_unified": unified, "n_ctx": 512 if unified else 1536}
    stock = play(scene, model(architecture, 2), **options)
    with patch("FS", top_k=512) as handle:
        assert errors(play(scene, model(architecture, 2), **options), stock).max() < 5e-3  # stock adds in fp16
    assert handle.calls["sparse_attention"]


class Fp16Cache(transformers.DynamicCache):
    def update(self, keys, values, *arguments, **keywords):
        return super().update(keys.half().float(), values.half().float(), *arguments, **keywords)


@pytest.mark.parametrize("family", ["Llama", "Granite"])
def test_beyond_k_they_are_those_of_patched_transformers(tmp_path, family):
    sizes = {"hidden_size": 192, "intermediate_size": 32, "num_attention_heads": 6, "num_key_value_heads": 2}
    sizes |= {"attention_multiplier": 0.1, "logits_scaling": 2.0} if family == "Granite" else {}
    config = getattr(transformers, f"{family}Config")(vocab_size=256, num_hidden_layers=3, **sizes)
    config.initializer_range = 0.1
    source = transformers.AutoModelForCausalLM.from_config(config).eval()
    path = converted_gguf.write(tmp_path / "model.gguf", source, quantized=False)
    patched = copy.deepcopy(source)
    indexcache.patch(patched, "FSS", top_k=32)

    @torch.no_grad()
    def ours_and_transformers(seed):
        text = tokens(300, seed)
        with patch("FSS", top_k=32) as handle:
            ours = play(lambda x: [x.decode(text[:280], logits=280), *(x.decode([new]) for new in text[280:])], path)
        assert handle.calls == {"select": 3 + 20, "sparse_attention": 3 * (3 + 20)}
        assert np.median(errors(ours, source(torch.tensor([text])).logits[0].numpy())) > 0.1
        sparse = patched(torch.tensor([text]), cache=Fp16Cache(config=config), use_cache=True)
        return ours, sparse.logits[0].numpy()

    assert_same_but_for_ties(ours_and_transformers)


def tidy(context):
    """Two batches in neighbouring cells. Each of the others leaves the same tokens elsewhere, and returns their id."""
    context.decode(TEXT[:120]), context.decode(TEXT[120:240])
    return 0


def scattered(context):
    """The later tokens lie in earlier cells."""
    context.decode(tokens(390, 1), [1] * 390)
    context.decode(TEXT[:120])
    context.crop(0, 1)
    context.decode(TEXT[120:240])
    return 0


def interleaved(context):
    for start in (0, 120):
        context.decode(tokens(30, start), [1] * 30)
        context.decode(TEXT[start : start + 120], [2] * 120)
    return 2


def copied(context):
    llama.llama_memory_seq_cp(context.memory, scattered(context), 2, -1, -1)
    return 2


def restored(context):
    state = context.save(scattered(context))
    llama.llama_memory_clear(context.memory, False)
    context.decode(tokens(50, 2), [1] * 50)
    context.restore(state, 2)
    return 2


def rewound(context):
    scattered(context)
    context.decode(tokens(30, 3))
    context.crop(240)
    return 0


def continuing(history, is_shifted=False):
    def scene(context):
        sequence = history(context)
        if is_shifted:  # the first tokens go too
            assert llama.llama_memory_seq_rm(context.memory, sequence, 0, 70)
            llama.llama_memory_seq_add(context.memory, sequence, 70, -1, -70)
        return [context.decode(TEXT[240:290], [sequence] * 50, logits=50), context.decode([1], [sequence])]

    return scene


@pytest.mark.parametrize("history", [scattered, interleaved, copied, restored, rewound])
@pytest.mark.parametrize(("unified", "is_shifted"), [(True, False), (True, True), (False, False)])
def test_where_cells_lie_changes_no_bit(model, capfd, history, unified, is_shifted):
    options = {"kv_unified": unified, "n_ctx": 512 if unified else 1536}
    with patch("FSF", top_k=32):
        expected = play(continuing(tidy, is_shifted), model("llama", 3), threads=1, **options)
        assert np.array_equal(play(continuing(history, is_shifted), model("llama", 3), **options), expected)
    assert capfd.readouterr().err == "indexcache: serving 3 of 3 dense layers on the CPU, pattern FSF, k=32\n"


@pytest.mark.parametrize("cache", ["f16", "q8_0"])
@pytest.mark.parametrize("unified", [True, False])
def test_sequences_in_one_batch_are_as_they_are_alone(model, unified, cache):
    def scene(sequences):
        def run(context):
            for turn in range(3):
                for sequence in sequences:
                    context.decode(tokens(50, 3 * turn + sequence), [sequence] * 50)
            return [context.decode(sequences, sequences, logits=len(sequences))]

        return play(run, model("gpt-oss", 2), cache, kv_unified=unified, n_ctx=768)

    with patch("FS", top_k=32):
        alone = np.concatenate([scene([sequence]) for sequence in range(3)])
        assert errors(scene([0, 1, 2]), alone).max() < 1e-2
    assert errors(scene([0, 1, 2]), alone).min() > 3e-2


@pytest.mark.parametrize("earlier", [[], [7, 7, 7]])
def test_equal_first_tokens_keep_their_order_when_restored(model, earlier):
    def scene(context, is_moved):
        if earlier:  # as llama-server's probe at its start
            context.decode(earlier)
            context.crop(0)
        context.decode([7] * (1 if earlier else 3) + TEXT[:150])
        if is_moved:
            state = context.save()
            context.crop(0)
            context.decode(tokens(20, 2), [1] * 20)
            context.restore(state)
        return [context.decode([5])]

    with patch("FSF", top_k=32):
        moved, still = (play(functools.partial(scene, is_moved=x), model("llama", 3)) for x in (True, False))
    assert errors(moved, still).max() < 1e-3


def test_a_state_from_another_context_is_attended_to_densely(model, capfd):
    with GgufContext(model("llama", 2), n_ctx=512, n_seq_max=3, kv_unified=True) as context:
        state = context.save(scattered(context))
    scene = continuing(lambda context: context.restore(state) or 0)
    stock = play(scene, model("llama", 2))
    with patch(top_k=32) as handle:
        assert errors(play(scene, model("llama", 2)), stock).max() < 5e-3
    assert handle.calls == {"select": 0, "sparse_attention": 4}
    assert "the order of its cells is unknown" in capfd.readouterr().err


def test_tokens_that_see_later_ones_attend_to_all(model):
    def scene(context):
        llama.llama_set_causal_attn(context.pointer, False)
        return [context.decode(TEXT[:100], logits=100)[:-1]]

    stock = play(scene, model("llama"), n_batch=128)
    with patch(top_k=16):
        assert errors(play(scene, model("llama"), n_batch=128), stock).max() < 5e-3


def test_a_graph_that_is_cut_gives_the_same_bits(model):
    cut = llama.ggml_backend_sched_eval_callback(lambda node, is_asking, _: op_of(node) == "MUL_MAT")
    with patch("FSF", top_k=32):
        whole = play(continuing(scattered), model("llama", 3))
        assert np.array_equal(play(continuing(scattered), model("llama", 3), cb_eval=cut), whole)


def test_sliding_layers_have_no_letter(model, capfd):
    with patch("FSFS"), pytest.raises(RuntimeError, match="llama_decode"):
        play(scenes.prompt, model("gpt-oss", 2))
    assert "length 4, but the model has 2 layers that see the whole context" in capfd.readouterr().err


@pytest.mark.parametrize(
    ("parameters", "reason"),
    [
        ({"flash_attn_type": 0}, "flash attention is off"),
        ({"cache": "q4_0"}, "its cache is not f16, bf16 or q8_0"),
        ({"cache": "f32"}, "its cache is not f16, bf16 or q8_0"),
    ],
)
def test_what_cannot_be_served_stays_stock_with_a_warning(model, capfd, parameters, reason):
    path = model("llama", 2)
    stock = play(scenes.prompt, path, **parameters)
    with patch(top_k=16):
        assert np.array_equal(play(scenes.prompt, path, **parameters), stock)
    assert reason in capfd.readouterr().err
