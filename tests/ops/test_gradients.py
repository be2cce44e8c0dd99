"""How the backward kernels are reached. The contract checks their values."""

import pytest
import torch
from torch.func import functionalize, grad, jacrev, vjp, vmap

import indexcache
from indexcache.backends import cpu_backward, gates
from indexcache.backends.interface import BuildError
from indexcache.ops.teacher import attention_weights
from manual import code_blocks

BACKWARD = ["index_scores_backward", "sparse_attention_backward"]
INDICES = torch.tensor([[0, 3, 4], [5, -1, -1], [1, 1, 2]])
CANDIDATES = torch.tensor([[0, 3, 4], [2, 5, 6], [0, 1, 2]])


def inputs(*batch):
    shapes = {"q": (3, 4, 8), "k": (7, 2, 8), "v": (7, 2, 5), "weights": (3, 4), "bias": (3, 4), "sink": (4,)}
    return {name: torch.randn(*batch, *shape) for name, shape in shapes.items()}


def loss(x, backend=None):
    """Every differentiable op, and both overloads of each backward."""
    q, k, latent = indexcache.hadamard(x["q"]), x["k"], x["k"][:, 0]
    results = [
        *indexcache.sparse_attention(q, k, INDICES, v=x["v"], sink=x["sink"], scale=0.3, backend=backend),
        *indexcache.sparse_attention(q, latent, indexcache.select(q, k, x["weights"], 2), scale=0.3, backend=backend),
        indexcache.index_scores(q, k, x["weights"], bias=x["bias"], candidates=CANDIDATES, backend=backend),
        indexcache.index_scores(q, latent, x["weights"], backend=backend),
    ]
    return sum(result.sin().sum() for result in results)


def by_autograd(x, backend=None):
    leaves = {name: value.detach().requires_grad_() for name, value in x.items()}
    return dict(zip(x, torch.autograd.grad(loss(leaves, backend), list(leaves.values())), strict=True))


def backward_calls(native_calls):
    return sorted(name for name in native_calls if name in BACKWARD)


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_func_grad_and_vjp(backend, native_calls):
    x = inputs()
    found = grad(loss)(x, backend)
    assert backward_calls(native_calls) == (sorted(2 * BACKWARD) if backend == "cpu" else [])
    torch.testing.assert_close(found, by_autograd(x, backend))
    _, pull_back = vjp(lambda x: loss(x, backend), x)
    torch.testing.assert_close(pull_back(torch.tensor(1.0))[0], found)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_gradient_for_each_sample():
    batch = inputs(3)
    found = vmap(grad(loss))(batch)
    for sample in range(3):
        expected = by_autograd({name: x[sample] for name, x in batch.items()})
        torch.testing.assert_close({name: x[sample] for name, x in found.items()}, expected)
    torch.testing.assert_close(grad(lambda x: vmap(loss)(x).sum())(batch), found)


@pytest.mark.filterwarnings("ignore:There is a performance drop")
def test_a_jacobian_and_a_functionalised_gradient():
    x = inputs()

    def attend(q):
        return indexcache.sparse_attention(q, x["k"], INDICES, scale=0.3)[1]

    expected = torch.autograd.functional.jacobian(attend, x["q"])
    torch.testing.assert_close(jacrev(attend)(x["q"]), expected)
    torch.testing.assert_close(functionalize(grad(lambda q: attend(q).sum()))(x["q"]), expected.sum((0, 1)))


def test_a_value_from_a_transform_is_differentiable_outside_it():
    x = inputs()
    leaves = {name: value.clone().requires_grad_() for name, value in x.items()}
    vjp(loss, leaves)[0].backward()
    torch.testing.assert_close({name: leaf.grad for name, leaf in leaves.items()}, by_autograd(x))


def test_a_second_derivative_is_refused_by_a_transform_too():
    with pytest.raises(RuntimeError, match="no second derivative"):
        grad(lambda x: grad(loss)(x)["k"].sum())(inputs())


@pytest.mark.parametrize("backend", [None, "cpu"])
def test_switching_the_kernels_off_leaves_the_pytorch_backward(backend, native_calls, monkeypatch):
    x = inputs()
    expected = by_autograd(x), attention_weights(x["q"], x["k"], INDICES, 0.3)
    assert {*BACKWARD, "attention_weights"} <= set(native_calls)
    native_calls.clear()
    monkeypatch.setenv(gates.DISABLE_VARIABLE, "cpu.backward")
    found = by_autograd(x, backend), attention_weights(x["q"], x["k"], INDICES, 0.3, backend=backend)
    assert "sparse_attention" in native_calls
    assert not {*BACKWARD, "attention_weights"} & set(native_calls)
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-4)


def test_a_kernel_that_will_not_build_raises_only_if_its_back_end_was_named(monkeypatch):
    def unbuilt(*arguments):
        raise BuildError("no compiler for the backward pass")

    x = inputs()
    expected = by_autograd(x, "reference")
    monkeypatch.setattr(cpu_backward, "index_scores", unbuilt)
    monkeypatch.setattr(cpu_backward, "sparse_attention", unbuilt)
    with pytest.warns(UserWarning, match="no compiler for the backward pass"):
        torch.testing.assert_close(by_autograd(x), expected, rtol=1e-4, atol=1e-4)
    with pytest.raises(BuildError):
        by_autograd(x, "cpu")


def test_the_backward_ops_check_what_they_are_given():
    x, ops = inputs(), torch.ops.indexcache
    q, k, weights, scores = x["q"], x["k"], x["weights"], torch.ones(3, 7)
    with pytest.raises(ValueError, match=r"grad must have shape \[3, 7\]"):
        ops.index_scores_backward(scores[:, :2], scores, q, k, weights)
    with pytest.raises(TypeError, match="scores must have dtype"):
        ops.index_scores_backward(scores, scores.half(), q, k, weights)
    with pytest.raises(ValueError, match=r"^out must have shape \[3, 4, 8\]"):
        ops.sparse_attention_backward(q, weights, q, k, INDICES, 1.0, None, q[:1], weights)
    with pytest.raises(ValueError, match="indices must have shape"):
        ops.sparse_attention_backward(q, weights, q, k, INDICES[:1], 1.0, None, q, weights)
    outside = torch.tensor([[7, -5, 2**40]] * 3)
    assert not any(x.any() for x in ops.index_scores_backward(scores[:, :3], scores[:, :3], q, k, weights, outside))


def test_the_teacher_has_no_gradient_and_can_be_traced():
    x = inputs()
    assert not attention_weights(x["q"].requires_grad_(), x["k"], INDICES, 0.3).requires_grad
    arguments = x["q"].detach(), x["k"], INDICES, 0.3, x["sink"], None
    assert set(torch.library.opcheck(torch.ops.indexcache.attention_weights.default, arguments).values()) == {"SUCCESS"}
    with pytest.raises(ValueError, match="kv must have shape"):
        attention_weights(x["q"], x["v"], INDICES, 0.3)


def test_the_manuals_example_runs(native_calls):
    (block,) = code_blocks("docs/reference/gradients.md")
    exec(block, {})
    assert backward_calls(native_calls) == BACKWARD


def test_attentions_output_may_be_changed_in_place():
    q, kv, indices = torch.randn(1, 3, 2, 8), torch.randn(1, 9, 8), torch.randint(9, (1, 3, 4))
    gradients = []
    for double in (torch.mul, torch.Tensor.mul_):
        leaf = q.clone().requires_grad_()
        double(indexcache.sparse_attention(leaf, kv, indices, scale=0.3, v_dim=4)[0], 2).square().sum().backward()
        gradients.append(leaf.grad)
    assert torch.equal(*gradients)
