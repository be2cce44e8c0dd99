from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import tiny
from indexcache import mtp_indices, patch, run_layers
from ranks import run_two_ranks


def in_stages(model, edges, input_ids, **kwargs):
    stage = None, None
    for start, stop in zip(edges, [*edges[1:], model.config.get_text_config().num_hidden_layers], strict=True):
        stage = run_layers(model, range(start, stop), input_ids, *stage, **kwargs)
    assert stage.indices is None
    return stage.hidden_states


@torch.no_grad()
@pytest.mark.parametrize("edges", [(0, 2), (0, 1, 2)])
@pytest.mark.parametrize("family", tiny.FAMILIES)
def test_stages_equal_the_whole(family, edges):
    model, inputs = tiny.make_model(family), tiny.left_padded(tiny.make_tokens())
    patch(model, "FSSS")
    expected, ids, mask = model.model(**inputs)[0], *inputs.values()
    tiny.assert_close(in_stages(model, edges, **inputs), expected, mask)
    cache = tiny.new_cache(model)
    for part in (slice(0, 30), slice(30, 31), slice(31, 40)):
        found = in_stages(model, edges, ids[:, part], attention_mask=mask[:, : part.stop], cache=cache)
        tiny.assert_close(found, expected[:, part], mask[:, part])


@pytest.mark.parametrize("family", tiny.MAIN_FAMILIES)
def test_gradients_through_single_layers(family):
    model, ids = tiny.make_model(family), tiny.make_tokens()
    patch(model, "FSFS")
    outputs = in_stages(model, range(model.config.num_hidden_layers), ids), model.model(ids)[0]
    torch.testing.assert_close(*(tiny.gradients(model, hidden[..., 0].mean()) for hidden in outputs))


def test_bad_stages():
    model, ids = tiny.make_model("glm_moe_dsa"), tiny.make_tokens()
    with pytest.raises(ValueError, match="not patched"):
        run_layers(model, 0, ids)
    patch(model, "FSSS")
    hidden, indices = run_layers(model, 0, ids)
    for arguments, cause in [
        ((1, ids, hidden), "indices is missing: layer 1"),
        ((1, ids, hidden, indices[:, :5]), "layer 1 needs indices of shape"),
        ((1, ids), "hidden_states"),
        ((range(1, 5), ids, hidden, indices), "layers"),
    ]:
        with pytest.raises(ValueError, match=cause):
            run_layers(model, *arguments)


@pytest.mark.slow
def test_two_gloo_ranks_with_a_stage_that_starts_on_s(tmp_path):
    run_two_ranks(Path(__file__).with_name("pipeline_rank.py"), tmp_path)
    expected = tiny.share_by_hooks(tiny.make_model("glm_moe_dsa"), "FSSS")(tiny.make_tokens()).logits
    tiny.assert_close(load_file(tmp_path / "out.safetensors")["logits"], expected)


@torch.no_grad()
def test_a_prediction_layer_runs_its_own_indexer():
    model, ids = tiny.make_model("glm_moe_dsa"), tiny.make_tokens()
    layer = model.model.layers[3]
    model.mtp = tiny.make_model("glm_moe_dsa").model.layers[3]
    seen = {}
    with layer.register_forward_pre_hook(lambda _, args, kwargs: seen.update(kwargs, x=args[0]), with_kwargs=True):
        model(ids, use_cache=False)
    hidden = seen.pop("x")
    expected = model.mtp(hidden, **seen)
    patch(model, "FSSS")
    calls = tiny.watch_indexers(model.mtp)
    found = model.mtp(hidden, **seen)
    tiny.assert_close(found[0], expected[0])
    assert len(calls) == 1
    tiny.assert_close(model.mtp(hidden, **seen, topk_indices=found[1])[0], expected[0])
    assert len(calls) == 1


def test_mtp_rows():
    rows = torch.arange(6).view(2, 3, 1)
    assert mtp_indices(rows).tolist() == [[2], [5]]
    assert mtp_indices(rows, [1, 3]).tolist() == [[0], [5]]
    assert mtp_indices(rows.view(6, 1), torch.tensor([2, 1]), lengths=[2, 4]).tolist() == [[1], [2]]
    for accepted in ([0, 1], [1, 4], [1], [1.0, 2.0]):
        with pytest.raises(ValueError, match="accepted"):
            mtp_indices(rows, accepted)
