import math

import numpy as np
import pytest
import torch
from torch.autograd import forward_ad

from indexcache import PagedCache, causal_ends, hadamard, index_scores, select, sparse_attention, topk, write_cache
from indexcache.engines import deep_gemm, flash_mla
from indexcache.ops.pooled import pooled_scores

Q, K, W = torch.ones(2, 3, 4, 8), torch.ones(2, 5, 8), torch.ones(2, 3, 4)
INTS = torch.zeros(2, 3, 2, dtype=torch.int32)
GOOD = {
    index_scores: {"q": Q, "k": K, "weights": W},
    select: {"q": Q, "k": K, "weights": W, "top_k": 2},
    pooled_scores: {"q": Q, "k": K, "scale": 1.0},
    topk: {"scores": W, "top_k": 2},
    sparse_attention: {"q": Q, "kv": K, "indices": INTS, "scale": 1.0},
    causal_ends: {"query_len": 3},
}
HUGE = 2**55  # the size of an expanded axis
BAD_GROUPS = [torch.ones(2, 5, groups, 8) for groups in (0, 3, 8)]
BAD_Q = [
    Q[:, :, :1].expand(2, 3, 2**40, 8),
    None,
    Q.numpy(),
    Q.double(),
    Q.int(),
    Q[0, 0],
    Q[..., :0],
    Q[:, :, :0],
    Q.to_sparse(),
]
BAD_KEYS = [None, K.double(), K[0], K[:1], K[..., :7], K.to("meta"), *BAD_GROUPS, K[:, :1].expand(2, HUGE, 8)]
BAD_BOUNDS = [3, [1, 2, 3], torch.ones(3), torch.ones(2, dtype=torch.int32), INTS, torch.tensor(1), W[0, :, 0].bool()]
BAD_SCALES = [None, "1", math.nan, math.inf, 1e300]
QUANTISED = PagedCache(torch.zeros(2, 5, 12, dtype=torch.uint8), INTS[:, 0], "fp8")
INDEXER = {"q": BAD_Q, "k": BAD_KEYS, "weights": [None, W.double(), W[0], W[..., :3]]}
INDEXER["bias"] = [1.0, W.double(), W[0], W[..., :3]]
INDEXER["candidates"] = [[0], INTS.float(), INTS[0], INTS[..., :1].expand(2, 3, HUGE)]
INDEXER["candidates"] += [torch.tensor(row).expand(2, 3, 2) for row in ([1, 0], [1, 1], [-1, 0], [0, 5], [0, -2])]
COMMON = {"starts": BAD_BOUNDS, "ends": BAD_BOUNDS, "backend": ["cuda", 1]}
SELECTION = {
    "top_k": [0, -1, 2.0, True, None, 2**31],
    "order": ["best", None],
    "offset": [-1, 0.5, 2**31 - 2],
    "out": [
        INTS.long(),
        INTS[0],
        INTS[:1].expand(2, 3, 2),
        [0],
        INTS.to("meta"),
        INTS.as_strided((2, 3, 2), (6, 1, 1)),
    ],
}
BAD = {
    index_scores: INDEXER | COMMON,
    pooled_scores: {"q": [*BAD_Q, Q.to(torch.float8_e4m3fn)], "k": [*BAD_KEYS, QUANTISED], "scale": BAD_SCALES}
    | COMMON,
    select: INDEXER | COMMON | SELECTION,
    topk: {"scores": [None, W.double(), W.long(), W[0, 0], Q, W[..., :1].expand(2, 3, HUGE)]} | COMMON | SELECTION,
    sparse_attention: {
        "q": BAD_Q,
        "kv": BAD_KEYS,
        "indices": [
            None,
            INTS.float(),
            INTS[0],
            INTS[:, :2],
            torch.stack([INTS] * 2, 2),
            INTS[..., :1].expand(2, 3, HUGE),
        ],
        "v": [1.0, K.double(), K[0], K[:, :4], K[..., :0], K[:, :, None], PagedCache(K, INTS[:, 0])],
        "scale": BAD_SCALES,
        "v_dim": [0, 9, 1.5],
        "sink": [1.0, torch.ones(3), torch.ones(4, 1), torch.ones(4).long()],
        "backend": ["cuda"],
    },
    causal_ends: {"query_len": [-1, 1.5], "start_pos": [-1, 2**31 - 2], "ratio": [0]},
}


@pytest.mark.parametrize(("op", "name"), [(op, name) for op in BAD for name in BAD[op]])
def test_a_bad_argument_is_named_before_any_kernel_runs(op, name, native_calls):
    for value in BAD[op][name]:
        with pytest.raises((ValueError, TypeError), match=rf"\b{name}\b"):
            op(**GOOD[op] | {name: value})
    assert not native_calls


def test_numpy_scalars_are_numbers():
    assert topk(W, np.int64(2), offset=np.int32(1)).tolist() == [[[1, 2]] * 3] * 2
    assert sparse_attention(Q, K, INTS, scale=np.float32(1), v_dim=np.int64(3))[0].shape == (2, 3, 4, 3)


def test_out_is_returned():
    out = torch.empty_like(INTS)
    assert select(Q, K, W, 2, out=out) is out


def test_out_may_interleave_its_axes_if_no_elements_meet():
    out = torch.zeros(8, dtype=torch.int32).as_strided((3, 2), (2, 3))
    assert topk(torch.eye(3) + torch.arange(3) / 9, 2, out=out).tolist() == [[0, 2], [1, 2], [1, 2]]
    with pytest.raises(ValueError, match="share memory"):
        topk(torch.ones(4, 3), 3, out=torch.zeros(13, dtype=torch.int32).as_strided((4, 3), (2, 3)))


def test_sizes_that_no_memory_could_hold_are_refused():
    one, index, wide = torch.ones(1, 1, 1), torch.zeros(1, 1, dtype=torch.int32), 2**31 - 1
    many = one.expand(wide, 1, 1)
    for call in (
        lambda: torch.ops.indexcache.sparse_attention(one, one[0], index.expand(1, 2**60), 1.0, *[None] * 6),
        lambda: sparse_attention(one, PagedCache(one.expand(1, wide, 1), index.expand(1, wide)), index, scale=1.0),
        lambda: sparse_attention(many, one[0], index.expand(wide, 1), v=one[0].expand(1, wide), scale=1.0),
        lambda: index_scores(many, many[:, 0], many[:, 0]),
        lambda: select(many, one[0], many[:, 0], wide),
        lambda: topk(many, wide),
        lambda: write_cache(one, index.expand(1, 2**60), one.expand(1, 2**60, 1)),
        lambda: hadamard(one.expand(1, 1, 2**60)),
        lambda: flash_mla.flash_mla_sparse_fwd(one, one, index.expand(1, 1, 2**60), 1.0, 1, None, index[0]),
        lambda: deep_gemm.fp8_mqa_logits(
            one.byte().expand(2**60, 1, 1), (index.byte(), one[0, 0]), one[0], *[index[0]] * 2
        ),
    ):
        with pytest.raises(ValueError, match="int32"):
            call()


def test_causal_ends():
    ends = causal_ends(5, start_pos=2, ratio=4)
    assert (ends.tolist(), ends.dtype) == ([0, 1, 1, 1, 1], torch.int32)
    assert causal_ends(0).shape == (0,)


def test_a_lazily_negated_view_is_read_as_its_values():
    negated = torch.tensor([[1j, 3j, 2j]]).conj().imag
    assert negated.is_neg()
    assert topk(negated, 1).tolist() == [[0]]
    assert index_scores(-torch.ones(1, 1, 1), negated.T, torch.ones(1, 1)).tolist() == [[1, 3, 2]]


def test_gradients_that_the_ops_lack_are_refused_rather_than_dropped():
    with forward_ad.dual_level(), pytest.raises(ValueError, match="forward-mode"):
        index_scores(forward_ad.make_dual(Q, Q), K, W)
    q = Q.clone().requires_grad_()
    (first,) = torch.autograd.grad(sparse_attention(q, K, INTS, scale=1.0)[0].sum(), q, create_graph=True)
    with pytest.raises(RuntimeError, match="second derivative"):
        first.sum().backward()
