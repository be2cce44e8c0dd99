import dataclasses

import pytest
import torch

from indexcache import PagedCache, hadamard, index_scores, select, sparse_attention, write_cache
from indexcache.backends import gates
from indexcache.cache.formats import FORMATS
from indexcache.cache.numbers import E2M1, E4M3

Q, W = torch.ones(1, 2, 8), torch.ones(1, 2)
CACHE = PagedCache(torch.zeros(3, 4, 12, dtype=torch.uint8), torch.tensor([[2, 0]]), "fp8")


def test_e4m3_rounds_as_torch_does():
    codes = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn).float()
    values = torch.cat([codes, (codes[1:] + codes[:-1]) / 2, torch.randn(5000).exp2() * torch.randn(5000)])
    values = torch.cat([values, -values]).clamp(-448, 448)
    assert torch.equal(E4M3.encode(values), values.to(torch.float8_e4m3fn).view(torch.uint8))


def test_e2m1_rounds_ties_to_even():
    values = torch.tensor([0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 7, -0.3])
    assert E2M1.decode(E2M1.encode(values)).tolist() == [0, 1, 1, 2, 2, 4, 4, 6, -0.5]


@pytest.mark.parametrize(("ue8m0", "scales"), [(True, [2.0**-7, 2.0**-22]), (False, [3 / 448, 1e-4 / 448])])
def test_the_indexers_fp8_scale(ue8m0, scales):
    pages = torch.zeros(1, 2, 8, dtype=torch.uint8)
    write_cache(pages, torch.arange(2), torch.tensor([[3.0, 1, 0, -2], [0] * 4]), format="fp8", ue8m0=ue8m0)
    assert pages.flatten()[8:].view(torch.float32).tolist() == pytest.approx(scales)


def test_only_the_named_slots_are_written():
    for slots, written in (([-1, 5, -1], [5]), ([-1, -1, -1], [])):
        pages = torch.full((3, 4, 12), 7, dtype=torch.uint8)
        write_cache(pages, torch.tensor(slots), torch.randn(3, 8), format="int8")
        changed = (torch.cat(FORMATS["int8"].split(pages), -1) != 7).any(-1)
        assert changed.flatten().nonzero().flatten().tolist() == written


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"slots": torch.tensor([12])}, "slots holds 12"),
        ({"slots": torch.tensor([1.0])}, "slots"),
        ({"values": torch.ones(1, 9)}, "values"),
        ({"values": torch.ones(1, 8, requires_grad=True)}, "gradient"),
        ({"format": "fp4"}, "format"),
        ({"format": "fp8_v4"}, "584"),
        ({"format": None}, "pages"),
        ({"pages": CACHE.pages[:1].expand(3, 4, 12)}, "share memory"),
        ({"pages": CACHE.pages[:, :, None]}, "'fp8' cannot hold groups"),
    ],
)
def test_a_bad_write_changes_nothing(change, cause):
    good = {"pages": CACHE.pages, "slots": torch.tensor([0]), "values": torch.ones(1, 8), "format": "fp8"}
    with pytest.raises((ValueError, TypeError), match=cause):
        write_cache(**good | change)
    assert not CACHE.pages.any()


@pytest.mark.parametrize(
    ("field", "values"),
    [
        ("pages", [None, CACHE.pages[0], CACHE.pages.float(), CACHE.pages[..., :11], CACHE.pages.transpose(0, 1)]),
        ("block_table", [None, torch.ones(1, 2), torch.tensor([1]), torch.tensor([[1], [2]])]),
        ("format", ["fp4", 8]),
        ("requests", [[0], torch.zeros(1), torch.tensor([0, 0])]),
    ],
)
def test_a_bad_cache_is_named_before_any_kernel_runs(field, values, native_calls):
    for value in values:
        with pytest.raises((ValueError, TypeError), match=field):
            select(Q, dataclasses.replace(CACHE, **{field: value}), W, 2)
    assert not native_calls


def test_each_format_serves_its_own_ops():
    with pytest.raises(ValueError, match="not for attention"):
        sparse_attention(Q, CACHE, torch.tensor([[0]]), scale=1.0)
    with pytest.raises(ValueError, match="int8 needs"):
        index_scores(Q, CACHE, W, int8=True)


def test_paged_values_are_floats_under_the_table_of_the_keys():
    keys, indices = PagedCache(torch.ones(3, 4, 2, 8), CACHE.block_table), torch.tensor([[0]])
    values = PagedCache(keys.pages * 2, keys.block_table.clone())
    assert sparse_attention(Q, keys, indices, v=values, scale=1.0)[0].unique() == 2
    for v, cause in (
        (keys.pages, "PagedCache"),
        (CACHE, "'fp8' cannot hold values"),
        (dataclasses.replace(values, block_table=torch.tensor([[0, 2]])), "block_table"),
        (dataclasses.replace(values, requests=torch.tensor([0])), "requests"),
        (dataclasses.replace(values, pages=keys.pages[:2]), "v must have shape"),
    ):
        with pytest.raises((ValueError, TypeError), match=cause):
            sparse_attention(Q, keys, indices, v=v, scale=1.0)
    latents = PagedCache(torch.zeros(3, 4, 584, dtype=torch.uint8), keys.block_table, "fp8_v4")
    with pytest.raises(ValueError, match="v cannot go with format 'fp8_v4'"):
        sparse_attention(torch.ones(1, 2, 512), latents, indices, v=values, scale=1.0)


def test_gradients_are_refused_rather_than_dropped():
    q = Q.clone().requires_grad_()
    for scores in (index_scores(q, CACHE, W), index_scores(q, torch.ones(3, 8), W, int8=True)):
        with pytest.raises(RuntimeError, match="no gradient"):
            scores.sum().backward()


def test_pages_past_32_bits(target):
    stride = 1_002_240
    pages = torch.empty(2144 * stride, dtype=torch.uint8).as_strided((2144, 64, 132), (stride, 132, 1))
    write_cache(
        pages, torch.tensor([[0], [2143 * 64]]) + torch.arange(64), torch.randn(64, 128).expand(2, -1, -1), format="fp8"
    )
    cache = PagedCache(pages, torch.tensor([[0, 2143]]), "fp8")
    near, far = index_scores(torch.randn(1, 8, 128), cache, torch.randn(1, 8), backend=target.backend).view(2, 64)
    assert near.std() > 1
    assert torch.equal(near, far)


def test_hadamard():
    assert hadamard(torch.eye(4)).mul(2).tolist() == [[1, 1, 1, 1], [1, -1, 1, -1], [1, 1, -1, -1], [1, -1, -1, 1]]
    q, k = torch.randn(2, 5, 128)
    torch.testing.assert_close(hadamard(q) @ hadamard(k).T, q @ k.T, atol=1e-4, rtol=0)
    with pytest.raises(ValueError, match="power of two"):
        hadamard(torch.ones(12))


def test_the_kernels_fill_a_cache_unless_they_are_switched_off(native_calls, monkeypatch, recwarn):
    def fill():
        pages = torch.zeros_like(CACHE.pages)
        write_cache(pages, torch.tensor([5]), hadamard(torch.arange(8.0)[None]), format="fp8")
        return pages

    by_kernels = fill()
    monkeypatch.setenv(gates.DISABLE_VARIABLE, "cpu.write_cache, cpu.hadamard")
    assert torch.equal(fill(), by_kernels)
    assert native_calls == ["hadamard", "write_cache"]
    assert not recwarn


def test_rows_may_come_from_the_cache_itself_and_autograd_notices_a_write():
    pages, x = torch.arange(4.0).view(1, 4, 1), torch.ones(1, requires_grad=True)
    loss = (pages * x).sum()
    write_cache(pages, torch.tensor([1, 2, 3]), pages[0, :3])
    assert pages.flatten().tolist() == [0, 0, 1, 2]
    with pytest.raises(RuntimeError, match="inplace"):
        loss.backward()


def test_hadamard_is_an_op_and_has_a_gradient():
    x = torch.randn(3, 8, requires_grad=True)
    torch.library.opcheck(torch.ops.indexcache.hadamard.default, (x.detach(),))
    torch.testing.assert_close(torch.autograd.grad(hadamard(x), x, x)[0], hadamard(x))
