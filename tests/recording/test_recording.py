import concurrent.futures
import json

import pytest
import torch
from safetensors.torch import save_file

import tiny
from indexcache import Trace, patch, record, replay, run_layers


def patched(family="glm_moe_dsa", pattern="FSFS", **overrides):
    model = tiny.make_model(family, **overrides)
    patch(model, pattern)
    return model


def spoil_indexers(model):
    for indexer in tiny.indexers(model):
        for parameter in indexer.parameters():
            parameter.data.normal_()
        if not list(indexer.parameters()):  # it selects with the layer's own heads
            indexer.num_heads = 1


def recorded(model, ids):
    with record(model) as trace:
        model(ids)
    return trace


@torch.no_grad()
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_generation_drives_a_later_forward(family, tmp_path):
    model, inputs = patched(family), tiny.left_padded(tiny.make_tokens(length=30))
    with record(model) as trace:
        output = model.generate(**inputs, max_new_tokens=8, output_logits=True, return_dict_in_generate=True)
    trace.save(tmp_path / "trace.safetensors")
    spoil_indexers(model)
    whole, expected = tiny.left_padded(output.sequences), torch.stack(output.logits, 1)
    whole["position_ids"] = (whole["attention_mask"].cumsum(1) - 1).clamp_min(0)  # as generate makes them
    assert (model(**whole).logits[:, 29:-1] - expected).abs().max() > 0.01
    with replay(model, Trace.load(tmp_path / "trace.safetensors")):
        tiny.assert_close(model(**whole).logits[:, 29:-1], expected)
        tiny.assert_close(model(output.sequences[1:, 7:]).logits[:, 22:-1], expected[1:])


@pytest.mark.parametrize("options", [{"cache_implementation": "static"}, {"prompt_lookup_num_tokens": 3}])
@pytest.mark.parametrize("family", tiny.MAIN_FAMILIES)
def test_static_caches_and_rejected_drafts(family, options):
    model, ids = patched(family), tiny.make_tokens(1, 200)
    with record(model) as trace:
        tokens = model.generate(ids, max_new_tokens=9, **options)[:, :-1]
    expected = recorded(model, tokens)
    layer = tiny.indexers(model)[2].layer_idx
    assert torch.equal(trace.tokens[0][: tokens.shape[1]], tokens[0])
    assert torch.equal(trace.indices(layer)[0][: tokens.shape[1]], expected.indices(layer)[0])


def test_training_under_replay_with_a_backward_after_the_block():
    model, ids = patched().train(), tiny.make_tokens()
    with record(model) as trace:
        expected = tiny.gradients(model, model(ids, labels=ids).loss)
    spoil_indexers(model)
    model.gradient_checkpointing_enable()
    with replay(model, trace):
        loss = model(ids, labels=ids).loss
    torch.testing.assert_close(tiny.gradients(model, loss), expected)


def test_what_does_not_fit_is_refused():
    model, ids = patched(), tiny.make_tokens()
    trace = recorded(model, ids[:, :30])
    others = {"pattern": patched(pattern="FFFS"), "index_topk": patched(index_topk=9), "model_type": patched("axk2")}
    for cause, other in others.items():
        with pytest.raises(ValueError, match=cause), replay(other, trace):
            pass
    changed = ids[:, :30].index_fill(1, torch.tensor(11), 3)
    for tokens, cause in ((changed, "differs at token 11"), (ids, "has only 30")):
        with replay(model, trace), pytest.raises(ValueError, match=cause):
            model(tokens)
    with record(model), pytest.raises(ValueError, match="beam search"):
        model.generate(ids, num_beams=2, max_new_tokens=3)
    with pytest.raises(ValueError, match="not patched"):
        recorded(tiny.make_model("glm_moe_dsa"), ids)


def test_only_the_recording_thread_is_kept_from_run_layers():
    model, ids = patched(), tiny.make_tokens()
    with record(model) as trace, concurrent.futures.ThreadPoolExecutor(1) as pool:
        assert pool.submit(run_layers, model, 0, ids).result().indices.shape == (2, 40, tiny.TOP_K)
        with pytest.raises(ValueError, match="not run_layers"):
            run_layers(model, 0, ids)
    assert not trace.tokens


@torch.no_grad()
def test_matching_rows_takes_a_few_comparisons_for_each(monkeypatch):
    model, ids, equal, comparisons = patched(), tiny.make_tokens(300, 16), torch.equal, []
    ids[:, :8] = ids[0, :8]  # one prompt, as in reinforcement learning
    expected, trace = model(ids).logits, recorded(model, ids[:, :15])
    spoil_indexers(model)
    monkeypatch.setattr(torch, "equal", lambda *pair: comparisons.append(1) or equal(*pair))
    for length in (12, 15, 16):
        with replay(model, trace):
            tiny.assert_close(model(ids.flip(0)[:, :length]).logits[:, :15], expected.flip(0)[:, : min(length, 15)])
    assert 3 * 300 <= len(comparisons) <= 3 * 300 * 6


def write_version_1(path, version="1", **changes):
    """Spelt out, so that a change to the format cannot pass unnoticed."""
    model = {
        **{"model_type": "glm_moe_dsa", "layers": 4, "vocab_size": 96, "hidden_size": 48},
        **{"index_topk": 2, "keys_selected": 2, "pattern": "FSSS", "full_layers": [0]},
    }
    indices = torch.tensor([[0, -1], [0, 1], [0, 2], [0, -1]], dtype=torch.int32)
    tensors = {"tokens": torch.tensor([5, 6, 7, 9]), "lengths": torch.tensor([3, 1]), "indices.0": indices}
    save_file(tensors | changes, path, {"format": "indexcache.trace", "version": version, "model": json.dumps(model)})
    return path


def test_a_version_1_file_replays(tmp_path):
    trace, model = Trace.load(write_version_1(tmp_path / "t")), patched(pattern="FSSS", index_topk=2)
    assert [tokens.tolist() for tokens in trace.tokens] == [[5, 6, 7], [9]]
    calls = tiny.watch_indexers(model)
    with replay(model, trace):
        model(torch.tensor([[5, 6, 7]]))
    assert calls == [(0, [[[0], [0, 1], [0, 2]]])]


def test_bad_files(tmp_path):
    path = tmp_path / "t"
    with pytest.raises(ValueError, match="version 2"):
        Trace.load(write_version_1(path, version="2"))
    with pytest.raises(ValueError, match="damaged"):
        Trace.load(write_version_1(path, lengths=torch.tensor([9])))
    future = Trace.load(write_version_1(path, **{"indices.0": torch.ones(4, 2, dtype=torch.int32)}))
    model = patched(pattern="FSSS", index_topk=2)
    with replay(model, future), pytest.raises(ValueError, match="cannot see"):
        model(torch.tensor([[5, 6, 7]]))
    path.write_bytes(path.read_bytes()[:-5])
    with pytest.raises(ValueError, match="cut short"):
        Trace.load(path)


def test_saving_replaces_only_a_trace(tmp_path):
    trace, weights = Trace.load(write_version_1(tmp_path / "t")), tmp_path / "model.safetensors"
    trace.save(tmp_path / "t")
    save_file({"w": torch.ones(1)}, weights)
    with pytest.raises(FileExistsError):
        trace.save(weights)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["model.safetensors", "t"]
