"""Samples that share a row never see each other, however they are marked."""

import pytest
import torch

import tiny
from indexcache import patch
from indexcache.hf.packing import find_packing

LENGTHS = [9, 1, 1, 12, 17]
REFUSING = ["deepseek_v4", "glm5_next", "qwen4_moe", "kolibri1_1", "minimax_m3_vl"]


def marks(lengths):
    edges = torch.tensor([0, *lengths]).cumsum(0).int()
    return {
        "position_ids": torch.cat([torch.arange(length) for length in lengths])[None],
        "seq_idx": torch.arange(len(lengths)).repeat_interleave(torch.tensor(lengths))[None].int(),
        "cu_seq_lens_q": edges,
    }


def patched(family):
    model = tiny.make_model(family)
    patch(model, "FSFS", top_k=8 if family in tiny.DENSE_FAMILIES else None)
    return model


def alone(model, row, lengths):
    return torch.cat([model(part[None]).logits[0] for part in row.split(lengths)])


@torch.no_grad()
@pytest.mark.parametrize("family", [*tiny.FAMILIES, "hy_v4_vl", "llama", "qwen2"])
def test_every_mark_keeps_samples_apart_or_is_refused(family):
    model, ids = patched(family), tiny.make_tokens(1)
    expected = None if family in REFUSING else alone(model, ids[0], LENGTHS)
    for name, mark in marks(LENGTHS).items():
        for extra in ({}, {"attention_mask": torch.ones_like(ids)}):
            if family in REFUSING:
                with pytest.raises(ValueError, match="cannot keep packed sequences apart"):
                    model(ids, **{name: mark}, **extra)
            else:
                tiny.assert_close(model(ids, **{name: mark}, **extra).logits[0], expected)


@torch.no_grad()
@pytest.mark.parametrize("name", ["position_ids", "seq_idx"])
@pytest.mark.parametrize("family", ["glm_moe_dsa", "dots3_note"])
def test_several_rows_with_padding(family, name):
    model, ids, mask = patched(family), tiny.make_tokens(), torch.ones(2, 40, dtype=torch.long)
    mask[1, :3] = mask[1, 35:] = 0
    given = torch.cat([marks(LENGTHS)[name], marks([3, 20, 12, 5])[name]])
    logits = model(ids, attention_mask=mask, **{name: given}).logits
    tiny.assert_close(logits[0], alone(model, ids[0], LENGTHS))
    tiny.assert_close(logits[1, 3:35], alone(model, ids[1, 3:35], [20, 12]))


@torch.no_grad()
@pytest.mark.parametrize("name", ["position_ids", "seq_idx", "cu_seq_lens_q"])
def test_padding_on_either_side_of_an_edge(name):
    model, ids, mask = patched("glm_moe_dsa"), tiny.make_tokens(1), torch.ones(1, 40, dtype=torch.long)
    mask[0, 18:23] = 0
    given = marks([18, 5, 17] if name == "position_ids" else [20, 20])[name]
    logits, is_valid = model(ids, attention_mask=mask, **{name: given}).logits, mask.bool()
    tiny.assert_close(logits[is_valid], alone(model, ids[is_valid], [18, 17]))


@torch.no_grad()
def test_positions_on_three_axes():
    ids, positions = tiny.make_tokens(1), marks(LENGTHS)["position_ids"].expand(3, 1, -1)
    model = patched("hy_v4_vl")
    tiny.assert_close(model(ids, position_ids=positions).logits[0], alone(model, ids[0], LENGTHS))
    with pytest.raises(ValueError, match="cannot keep packed sequences apart"):
        patched("qwen4_moe")(ids, position_ids=positions)
    with_an_image = torch.arange(40).repeat(3, 1, 1)
    with_an_image[:, 0, :4] = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1], [0, 1, 0, 1]])
    assert patched("qwen4_moe")(ids, position_ids=with_an_image).logits.isfinite().all()


@torch.no_grad()
def test_marks_of_one_sample_are_no_packing():
    model, inputs = patched("deepseek_v4"), tiny.left_padded(tiny.make_tokens())
    mask, row = inputs["attention_mask"], inputs["input_ids"][:1]
    position_ids = (mask.cumsum(1) - 1).where(mask > 0, 1)
    tiny.assert_close(model(**inputs, position_ids=position_ids).logits, model(**inputs).logits, mask)
    tiny.assert_close(model(row, **marks([40])).logits, model(row).logits)


@torch.no_grad()
def test_a_cache_and_bad_edges():
    model, ids = patched("glm_moe_dsa"), tiny.make_tokens(1)
    logits = model(ids, **marks(LENGTHS), cache=tiny.new_cache(model)).logits
    tiny.assert_close(logits[0], alone(model, ids[0], LENGTHS))
    with pytest.raises(ValueError, match="continue a cache"):
        model(ids, position_ids=marks(LENGTHS)["position_ids"], cache=model(ids).cache)
    with pytest.raises(ValueError, match="end at its length of 40"):
        model(ids, cu_seq_lens_q=torch.tensor([0, 9, 30]))


@pytest.mark.parametrize(("after_padding", "samples"), [(0, [0, 0, 0, 0, 1, 1]), (1, None)])
def test_a_position_that_falls_after_padding_starts_a_sample_only_at_zero(after_padding, samples):
    position_ids = torch.tensor([[0, 1, 2, 0, after_padding, after_padding + 1]])
    mask = torch.tensor([[1, 1, 1, 0, 1, 1]])
    packing = find_packing(mask, {"position_ids": position_ids, "attention_mask": mask})
    assert (packing and packing.sequences[0].tolist()) == samples
