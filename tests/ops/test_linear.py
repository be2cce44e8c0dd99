import pytest
import torch
from torch.autograd import forward_ad
from torch.nn import functional

from indexcache.backends import gates, widened
from indexcache.contract.target import threads
from indexcache.ops.linear import MIN_WEIGHTS, linear, per_head

WEIGHT = torch.randn(MIN_WEIGHTS // 64, 64, generator=torch.Generator().manual_seed(0))
X = torch.ones(1, 2, 64)


@torch.no_grad()
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_few_tokens_go_to_the_kernel(instruction_set, dtype, native_calls):
    weight, bias = WEIGHT.to(dtype), torch.randn(len(WEIGHT)).to(dtype)
    for shape in ((64,), (4, 64), (3, 1, 64), (1, 2, 2, 64)):
        x = torch.randn(shape).to(dtype)
        exact = functional.linear(x.double(), weight.double(), bias.double())
        torch.testing.assert_close(linear(x, weight, bias), exact.to(dtype))
    assert native_calls == ["linear"] * 4


@torch.no_grad()
@pytest.mark.parametrize(("tokens", "calls"), [(3, ["linear"] * 2), (5, [])])
def test_per_head(instruction_set, tokens, calls, native_calls):
    x, matrices = torch.randn(1, tokens, 5, 19), torch.randn(5, 19, MIN_WEIGHTS // 90)
    for layout in (matrices.mT, matrices.mT.contiguous()):
        torch.testing.assert_close(per_head(x, layout), torch.einsum("bthi,hio->btho", x, matrices))
    assert native_calls == calls


@torch.no_grad()
def test_a_token_keeps_its_bits_whatever_its_batch_mates_and_the_threads(instruction_set):
    x = torch.randn(4, 64)
    whole = linear(x, WEIGHT)
    for count in (1, 3):
        with threads(count):
            assert torch.equal(linear(x[1 : 1 + count], WEIGHT), whole[1 : 1 + count])


@torch.no_grad()
def test_the_rest_is_left_to_torch(native_calls):
    for x, weight in (
        (torch.ones(5, 64), WEIGHT),
        (X[:0], WEIGHT),
        (X[None, None], WEIGHT),
        (X, WEIGHT[1:]),
        (X.half(), WEIGHT.half()),
        (X, WEIGHT.repeat(1, 2)[:, ::2]),
    ):
        assert torch.equal(linear(x, weight), functional.linear(x, weight))
    assert linear(X.to("meta"), WEIGHT.to("meta")).is_meta
    assert torch.equal(linear(X, WEIGHT, backend="reference"), functional.linear(X, WEIGHT))
    assert torch.vmap(lambda x: linear(x, WEIGHT))(X).shape == (1, 2, len(WEIGHT))
    with torch.autocast("cpu"):
        assert linear(X, WEIGHT).dtype == torch.bfloat16
    with torch.enable_grad():
        assert linear(X.clone().requires_grad_(), WEIGHT).requires_grad
    with forward_ad.dual_level():
        assert forward_ad.unpack_dual(linear(forward_ad.make_dual(X, X), WEIGHT)).tangent is not None
    with pytest.raises(RuntimeError, match="shapes"):
        linear(X[..., :32], WEIGHT)
    assert not native_calls


@torch.no_grad()
@pytest.mark.parametrize("name", ["cpu", "cpu.linear"])
def test_it_can_be_switched_off(name, monkeypatch, native_calls, recwarn):
    monkeypatch.setenv(gates.DISABLE_VARIABLE, name)
    assert torch.equal(linear(X, WEIGHT), functional.linear(X, WEIGHT))
    with pytest.raises(RuntimeError, match="switched off"):
        torch.ops.indexcache.linear(X, WEIGHT, None)
    assert not native_calls
    assert not recwarn


def test_the_op_checks_its_own_arguments():
    assert set(torch.library.opcheck(torch.ops.indexcache.linear.default, (X, WEIGHT, None)).values()) == {"SUCCESS"}
    for x, bias in ((X[..., :32], None), (X.expand(2**40, 2, 64), None), (X.double(), None), (X, torch.ones(3))):
        with pytest.raises(ValueError, match="must"):
            torch.ops.indexcache.linear(x, WEIGHT, bias)


@torch.no_grad()
@pytest.mark.parametrize(("tokens", "calls"), [(16, ["linear"] * 2), (17, [])])
def test_bf16_without_its_instructions_is_summed_in_fp32(tokens, calls, monkeypatch, native_calls):
    monkeypatch.setenv("INDEXCACHE_CPU_ISA", "portable")
    monkeypatch.setattr(widened, "TILE_ELEMENTS", 200 * 64)
    x, weight, bias = torch.randn(1, tokens, 64).bfloat16(), WEIGHT.bfloat16(), torch.randn(len(WEIGHT)).bfloat16()
    exact = x.double() @ weight.double().T
    torch.testing.assert_close(linear(x, weight, bias), (exact + bias).bfloat16())
    by_head = per_head(x[:, :, None].expand(-1, -1, 4, -1), weight.view(4, -1, 64))
    torch.testing.assert_close(by_head.flatten(2), exact.bfloat16())
    assert native_calls == calls
