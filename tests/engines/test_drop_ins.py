import math

import pytest
import torch

from indexcache import write_cache
from indexcache.cache.formats import FORMATS
from indexcache.contract import formulas
from indexcache.engines import deep_gemm, flash_mla

E4M3 = torch.float8_e4m3fn


def _cache(format, size, width):
    pages = torch.zeros(6, 4, width, dtype=torch.uint8)
    write_cache(pages, torch.arange(24), torch.randn(24, size), format=format)
    return pages[:, :, None], FORMATS[format].decode(*FORMATS[format].split(pages))


def _assert_close(found, exact, tolerance=1e-4):
    torch.testing.assert_close(found.double(), exact, rtol=tolerance, atol=tolerance)


def test_fp8_mqa_logits():
    q, k, scales, weights = (
        torch.randn(3, 4, 16).to(E4M3),
        torch.randn(9, 16).to(E4M3),
        torch.rand(9),
        torch.randn(3, 4),
    )
    bounds = {"starts": torch.tensor([0, 2, 6]).int(), "ends": torch.tensor([4, 5, 9]).int()}
    exact = formulas.scores(q[None], (k.float() * scales[:, None])[None], weights[None], **bounds)[0][0]
    _assert_close(deep_gemm.fp8_mqa_logits(q, (k, scales), weights, *bounds.values()), exact)
    shifted = deep_gemm.fp8_mqa_logits(q, (k, scales), weights, *bounds.values(), False, max_seqlen_k=4)
    _assert_close(shifted, torch.stack([exact[0, :4], exact[1, 2:6], exact[2, [6, 7, 8, 0]]]))
    with pytest.raises(TypeError, match="float8_e4m3fn"):
        deep_gemm.fp8_mqa_logits(q.float(), (k, scales), weights, *bounds.values())


@pytest.mark.parametrize("width", [11, 20])
def test_fp8_paged_mqa_logits(width):
    (cache, rows), table = _cache("fp8", 16, 20), torch.tensor([[4, 0, 2], [5, 1, 3]]).int()
    q, weights, ends = torch.randn(2, 2, 4, 16).to(E4M3), torch.randn(4, 4), torch.tensor([[10, 11], [-1, 0]]).int()
    keys = torch.cat([rows[table].flatten(1, 2), torch.zeros(2, 8, 16)], 1)[:, :width]
    exact = formulas.scores(q, keys, weights.view(2, 2, 4), ends=ends)[0].flatten(0, 1)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(ends, 4, 8)
    for lengths in (ends, ends[:, 1]):
        _assert_close(deep_gemm.fp8_paged_mqa_logits(q, cache, weights, lengths, table, schedule, width), exact)


def test_flash_mla_sparse_fwd():
    q, kv, sink = torch.randn(3, 2, 8), torch.randn(9, 1, 8), torch.tensor([0.5, math.inf])
    indices, counted = (
        torch.tensor([[1, 9, 4, 2], [-1, 3, 5, 7], [0, 1, 2, 3]]).int(),
        torch.tensor([[1, 4], [3, 5], [-1, -1]]),
    )
    out, most, lse = flash_mla.flash_mla_sparse_fwd(q, kv, indices[:, None], 0.3, 6, sink, torch.tensor([3, 3, 0]))
    exact = formulas.attention(q[None], kv.transpose(0, 1), counted[None], 0.3, 6, sink)
    _assert_close(out, exact[0][0])
    _assert_close(lse, exact[1][0].nan_to_num(neginf=math.inf))
    _assert_close(most[:2], (q[:2] @ kv[counted[:2], 0].mT * 0.3).amax(-1).double())
    assert most[2].tolist() == [-math.inf] * 2


@pytest.mark.parametrize("joined", [False, True])
@pytest.mark.parametrize(
    ("size", "layout", "extra_layout"),
    [
        (576, ("fp8_ds_mla", 656), ("fp8_ds_mla", 656)),
        (512, ("fp8_v4", 584), ("fp8_v4", 584)),
        (512, ("fp8_v41", 528), ("nvfp4_v41", 288)),
    ],
)
def test_flash_mla_with_kvcache(size, layout, extra_layout, joined):
    (cache, rows), (second, more) = (_cache(format, size, width) for format, width in (layout, extra_layout))
    q, sink, (slots, extra) = torch.randn(2, 3, 4, size), torch.randn(4), torch.randint(24, (2, 2, 3, 5)).int()
    slots[0, 0] = extra[0, :2] = -1
    options = {"indices": slots, "attn_sink": sink, "is_fp8_kvcache": True}
    if joined:
        options |= {
            "extra_k_cache": second,
            "extra_indices_in_kvcache": extra,
            "extra_topk_length": torch.tensor([2, 2]),
        }
    out, lse = flash_mla.flash_mla_with_kvcache(
        q, cache.view(E4M3), None, None, 512, *flash_mla.get_mla_metadata(), **options
    )
    every = torch.cat([slots, (extra + 24).where(extra >= 0, -1)[..., : 2 * joined]], -1)
    exact = formulas.attention(
        q, torch.cat([rows, more]).view(1, 48, size).expand(2, -1, -1), every, size**-0.5, 512, sink
    )
    _assert_close(out, exact[0])
    _assert_close(lse, exact[1].nan_to_num(neginf=math.inf).mT)
    with pytest.raises(ValueError, match="sparse form"):
        flash_mla.flash_mla_with_kvcache(q, cache, None, None, 512)


def _fp4(*shape):
    """Pairs of codes, scales packed as DeepGEMM packs them, and the values."""
    nibbles, exponents = torch.randint(16, shape), torch.randint(124, 130, (*shape[:-1], 4))
    grid = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
    values = grid[nibbles] * torch.exp2(exponents - 127.0).repeat_interleave(32, -1)[..., : shape[-1]]
    packed = sum(exponents[..., i] << 8 * i for i in range(4)).int()
    return (nibbles[..., 0::2] + 16 * nibbles[..., 1::2]).to(torch.int8), packed, values


@pytest.mark.parametrize("head_dim", [64, 128])
def test_fp4_mqa_logits(head_dim):
    (*q, q_values), (*k, k_values), weights = _fp4(3, 8, head_dim), _fp4(70, head_dim), torch.randn(3, 8).bfloat16()
    bounds = {"starts": torch.tensor([0, 2, 60]).int(), "ends": torch.tensor([4, 69, 99]).int()}
    exact = formulas.scores(q_values[None], k_values[None], weights[None], **bounds)[0][0]
    _assert_close(deep_gemm.fp8_fp4_mqa_logits(q, k, weights, *bounds.values()), exact, 1e-3)
    narrow = deep_gemm.fp8_fp4_mqa_logits(q, k, weights, *bounds.values(), False, 12, torch.bfloat16)
    assert narrow.dtype == torch.bfloat16
    _assert_close(narrow[2], torch.cat([exact[2, 60:], exact[2, :2]]), 2**-8)
    with pytest.raises(ValueError, match=r"kv\[1\] must hold 70 int32"):
        deep_gemm.fp8_fp4_mqa_logits(q, (k[0], k[1].float()), weights, *bounds.values())
    with pytest.raises(TypeError, match="q must be a pair"):
        deep_gemm.fp8_fp4_mqa_logits(q[0], k, weights, *bounds.values())


@pytest.mark.parametrize("head_dim", [64, 128])
def test_fp4_paged_mqa_logits(head_dim):
    (*q, q_values), (codes, scales, rows) = _fp4(2, 2, 8, head_dim), _fp4(6, 4, head_dim)
    cache = torch.cat([codes.flatten(1).view(torch.uint8), scales.view(torch.uint8)], 1).view(6, 4, 1, -1)
    table, ends = torch.tensor([[4, 0, 2], [5, 1, 3]]).int(), torch.tensor([[10, 11], [0, 1]]).int()
    weights = torch.randn(4, 8)
    exact = formulas.scores(q_values, rows[table].flatten(1, 2), weights.view(2, 2, 8), ends=ends)[0].flatten(0, 1)
    schedule = deep_gemm.get_paged_mqa_logits_metadata(ends, 4, deep_gemm.get_num_sms())
    assert schedule.shape == (deep_gemm.get_num_sms() + 1, 2)
    _assert_close(deep_gemm.fp8_fp4_paged_mqa_logits(q, cache, weights, ends, table, schedule, 12), exact, 1e-3)
    with pytest.raises(ValueError, match=f"kv_cache must be .*{head_dim // 2 + 4}"):
        deep_gemm.fp8_fp4_paged_mqa_logits(q, cache[..., 1:], weights, ends, table, schedule, 12)


def test_flash_mla_sparse_fwd_makes_one_pass_unless_it_needs_gradients(native_calls):
    q, kv, indices = torch.randn(3, 2, 8), torch.randn(9, 1, 8), torch.randint(9, (3, 1, 4))
    plain = flash_mla.flash_mla_sparse_fwd(q, kv, indices, 0.3, 6)
    assert native_calls == ["sparse_attention"]
    tracked = flash_mla.flash_mla_sparse_fwd(q.requires_grad_(), kv, indices, 0.3, 6)
    assert all(x.requires_grad for x in tracked)
    torch.testing.assert_close(tracked, plain)
    torch.library.opcheck(torch.ops.indexcache.attention_with_max_logits, (q.detach(), kv, indices, 0.3, 6, None, None))
