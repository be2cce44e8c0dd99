"""`indexcache.testing` passes right kernels, and says what is wrong with wrong ones."""

import pytest
import torch

import indexcache
from indexcache import testing
from indexcache.contract import CASES
from indexcache.testing import assert_same_selection, check_kernels
from manual import code_blocks


def only(monkeypatch, *names):
    monkeypatch.setattr(testing.kernels, "CASES", {name: CASES[name] for name in names})


def test_the_manuals_examples_run(monkeypatch):
    only(monkeypatch, "selection.only_finite_scores_are_chosen", "selection.clustered_scores", "selection.empty_inputs")
    blocks = code_blocks("docs/reference/oracle.md")
    assert len(blocks) == 2
    for block in blocks:
        exec(block, {})


@pytest.mark.builds
def test_the_librarys_own_kernels_pass_the_whole_suite():
    passed = check_kernels(index_scores=indexcache.index_scores, sparse_attention=indexcache.sparse_attention, trials=2)
    assert 0 not in passed.values()
    assert passed["scores.random_inputs"] == passed["backward.attention_of_random_inputs"] == 2
    assert "selection.random_rows" not in passed


def careless_topk(scores, top_k, **options):
    return indexcache.topk(scores.flip(-1), top_k, **options).flip(-1).neg().add(scores.shape[-1] - 1)


def scores_with_rounded_weights(q, k, weights, **options):
    return indexcache.index_scores(q, k, weights.bfloat16(), **options)


def select_without_bounds(q, k, weights, top_k, starts=None, ends=None, **options):
    return indexcache.select(q, k, weights, top_k, **options)


def attention_that_clamps(q, kv, indices, **options):
    return indexcache.sparse_attention(q, kv, indices.clamp_min(0), **options)


def attention_that_writes_to_q(q, kv, indices, *, scale, **options):
    return indexcache.sparse_attention(q.mul_(scale), kv, indices, scale=1.0, **options)


def attention_with_a_constant_lse(q, kv, indices, **options):
    out, lse = indexcache.sparse_attention(q, kv, indices, **options)
    return out, lse.detach() + 0 * lse.nan_to_num(0, 0, 0)


def attention_with_a_racing_backward(q, kv, indices, **options):
    kv = kv.clone()
    kv.register_hook(lambda grad: grad * (1 + 2.0**-23 * torch.get_num_threads()))
    return indexcache.sparse_attention(q, kv, indices, **options)


@pytest.mark.parametrize(
    ("functions", "case", "cause"),
    [
        ({"topk": careless_topk}, "selection.ties_go_to_the_lower_index", "not equal"),
        ({"index_scores": scores_with_rounded_weights}, "scores.random_inputs", "times its margin"),
        ({"select": select_without_bounds, "index_scores": indexcache.index_scores}, "scores.random_inputs", "s=int"),
        ({"sparse_attention": attention_that_clamps}, "attention.empty_first_tile", r"float32 \[2, 1, 1\]"),
        ({"sparse_attention": attention_that_writes_to_q}, "attention.random_inputs", "an input after the call"),
        ({"sparse_attention": attention_with_a_constant_lse}, "backward.attention_of_random_inputs", "gradient of"),
        ({"sparse_attention": attention_with_a_racing_backward}, "backward.attention_keeps_its_bits", "threads"),
        ({"topk": lambda scores, top_k: 1 / 0}, "selection.many_rows", "ZeroDivisionError"),
    ],
)
def test_a_wrong_kernel_fails_and_a_right_one_passes(functions, case, cause, monkeypatch):
    only(monkeypatch, case)
    with pytest.raises(AssertionError, match=rf"(?s){case}, trial \d.*{cause}"):
        check_kernels(**functions, trials=3)
    assert check_kernels(**{name: getattr(indexcache, name) for name in functions}, trials=2)[case] > 0


def test_a_declined_call_ends_only_its_own_trial(monkeypatch):
    def fp32_only(q, k, weights, starts=None, ends=None):
        if q.dtype != torch.float32:
            raise NotImplementedError
        return indexcache.index_scores(q, k, weights, starts=starts, ends=ends).detach()

    names = "scores.random_inputs", "scores.gradients", "grouped.candidates_are_columns_of_the_keys"
    only(monkeypatch, *names, "selection.left_padding")
    state = torch.get_rng_state()
    passed = check_kernels(index_scores=fp32_only, trials=8)
    assert 0 < passed.pop(names[0]) < 8
    assert passed == dict.fromkeys(names[1:], 0)
    assert torch.equal(torch.get_rng_state(), state)


def test_a_function_that_declines_everything_does_not_pass(monkeypatch):
    only(monkeypatch, "selection.left_padding")
    with pytest.raises(AssertionError, match="nothing about it was checked"):
        check_kernels(topk=lambda scores, top_k: None)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({}, ValueError, "at least one"),
        ({"select": indexcache.select}, ValueError, "index_scores"),
        ({"topk": "mine"}, TypeError, "topk must be a function"),
        ({"topk": indexcache.topk, "trials": 0}, ValueError, "trials"),
    ],
)
def test_bad_arguments(arguments, error, message):
    with pytest.raises(error, match=message):
        check_kernels(**arguments)


def compare(actual, expected, **options):
    """Key 2 beats key 1 by one step of fp32, and key 3 by a thousandth. Key 4 has no score."""
    k = torch.tensor([[5.0], [1], [1 + 2.0**-23], [0.999], [torch.nan], [1]])
    inputs = torch.ones(1, 1, 1), k, torch.ones(1, 1)
    return assert_same_selection(torch.tensor([actual]), torch.tensor([expected]), *inputs, **options)


def test_order_padding_and_near_ties_are_tolerated():
    assert compare([2, -1, 0], [0, 2]) == 0
    assert compare([0, 1], [0, 2]) == compare([0, 5], [0, 1]) == compare([0, 3], [0, 2], atol=0.002) == 1


@pytest.mark.parametrize(
    ("actual", "expected", "options", "message"),
    [
        ([0, 3], [0, 2], {}, "actual holds key 3, .* but not key 2"),
        ([0, 2], [0, 3], {"atol": 0.0009}, "expected holds key 3"),
        ([3, 1], [3, 2], {}, "actual holds key 3"),  # a tie, but not at the boundary
        ([0, 0], [0, 2], {}, "key 0 twice"),
        ([0, -1], [0, 2], {}, "1 keys in actual, but 2"),
        ([0, 5], [0, 1], {"ends": torch.tensor([5])}, "key 5, which it cannot see"),
        ([0, 6], [0, 6], {}, "cannot see"),
        ([0, 4], [0, 2], {}, "key 4, with no score"),
    ],
)
def test_any_other_difference_is_not(actual, expected, options, message):
    with pytest.raises(AssertionError, match=message):
        compare(actual, expected, **options)


def test_a_rounded_kernel_is_told_from_a_reordered_one():
    q, weights, bias = torch.randn(2, 6, 8, 32), torch.randn(2, 6, 8), torch.randn(2, 6, 8)
    k = torch.randn(2, 300, 2, 32).repeat(1, 4, 1, 1) * (1 + 2.0**-23 * torch.randn(2, 1200, 2, 32))
    exact = indexcache.select(q, k, weights, 50, bias=bias, backend="reference")
    reordered = indexcache.select(q.flip(-1), k.flip(-1), weights, 50, bias=bias)
    assert assert_same_selection(reordered, exact, q, k, weights, bias=bias) > 0
    with pytest.raises(AssertionError, match="rounding explains"):
        assert_same_selection(
            indexcache.select(q, k, weights, 50, int8=True, bias=bias), exact, q, k, weights, bias=bias
        )
