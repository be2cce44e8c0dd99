import random

import pytest
import torch
from torch.nn import functional

from indexcache.backends import gates, widened
from indexcache.cache.weights import QuantizedWeight
from indexcache.contract.linear_cases import random_weight
from indexcache.ops.quantized import dequantize, quantized_linear


def make_weight(rows=70, columns=96, block=(32, 32)):
    codes = torch.randint(0x7F, (rows, columns), dtype=torch.uint8)
    return QuantizedWeight(
        codes, "e4m3", columns, torch.rand(-(-rows // block[0]), -(-columns // block[1])) / 99, block
    )


@pytest.mark.parametrize(("tokens", "calls"), [(3, ["quantized_linear"]), (40, ["dequantize"] * 3), (0, [])])
def test_a_few_tokens_read_the_codes_and_many_widen_tiles(tokens, calls, native_calls, monkeypatch):
    monkeypatch.setattr(widened, "TILE_ELEMENTS", 40 * 96)
    x, weight = torch.randn(1, 1, 1, tokens, 96), make_weight()
    torch.testing.assert_close(quantized_linear(x, weight), functional.linear(x, weight.decode()))
    assert native_calls == calls


@pytest.mark.parametrize("seed", range(20))
def test_tiles_are_bounded_and_make_up_the_matrix(seed):
    weight = random_weight(random.Random(seed))
    tiles = list(weight.tiles(7 * weight.columns))
    assert all(rows.stop - rows.start == len(tile.codes) <= len(tiles[0][1].codes) <= 7 for rows, tile in tiles)
    assert torch.equal(torch.cat([dequantize(tile, torch.float32) for _, tile in tiles]), weight.decode())


@pytest.mark.parametrize("tokens", [2, 40])
def test_gradients_keep_no_widened_matrix(tokens, monkeypatch):
    monkeypatch.setattr(widened, "TILE_ELEMENTS", 20 * 96)
    weight, saved = make_weight(), []
    x, bias = torch.randn(1, tokens, 96, requires_grad=True), torch.randn(70, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        out = quantized_linear(x, weight, bias)
    assert {x.data_ptr() for x in saved} == {weight.codes.data_ptr(), weight.scales.data_ptr()}
    grad, exact = torch.randn_like(out), functional.linear(x, weight.decode(), bias)
    torch.testing.assert_close(torch.autograd.grad(out, (x, bias), grad), torch.autograd.grad(exact, (x, bias), grad))


def test_it_follows_autocast_and_runs_on_any_device():
    x, weight = torch.randn(2, 96), make_weight()
    with torch.autocast("cpu"):
        assert torch.equal(quantized_linear(x, weight), quantized_linear(x.bfloat16(), weight))
    elsewhere = weight._replace(codes=weight.codes.to("meta"), scales=weight.scales.to("meta"))
    assert quantized_linear(x.to("meta"), elsewhere).shape == (2, 70)
    torch.testing.assert_close(quantized_linear(x.double(), weight), x.double() @ weight.decode().double().T)


def test_it_can_be_switched_off(monkeypatch, native_calls, recwarn):
    monkeypatch.setenv(gates.DISABLE_VARIABLE, "cpu.linear")
    x, weight = torch.randn(2, 96), make_weight()
    assert torch.equal(quantized_linear(x, weight), functional.linear(x, dequantize(weight, torch.float32)))
    with pytest.raises(RuntimeError, match="switched off"):
        quantized_linear(x, weight, backend="cpu")
    assert not native_calls
    assert not recwarn


def test_the_ops_are_registered_and_compile():
    x, weight, ops = torch.randn(2, 96, requires_grad=True), make_weight(), torch.ops.indexcache
    torch.library.opcheck(ops.quantized_linear.default, (x, None, None, *weight))
    torch.library.opcheck(ops.dequantize.default, (torch.bfloat16, None, *weight))
    compiled = torch.compile(quantized_linear, backend="eager", fullgraph=True)
    assert torch.equal(compiled(x, weight), quantized_linear(x, weight))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"number": "int3"}, "number"),
        ({"columns": 97}, "97 bytes"),
        ({"block": (0, 32)}, "block"),
        ({"block": (16, 32)}, r"shape \[5, 3\]"),
        ({"scale_number": "ue8m0"}, "uint8"),
        ({"codes": torch.zeros(96, 70, dtype=torch.uint8).T}, "contiguous"),
        ({"columns": 95}, "x must"),
    ],
)
def test_a_malformed_weight_is_refused(change, cause):
    with pytest.raises((TypeError, ValueError), match=cause):
        quantized_linear(torch.ones(96), make_weight()._replace(**change))
