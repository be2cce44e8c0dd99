import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx

import indexcache
from indexcache.ops.linear import MIN_WEIGHTS, linear
from indexcache.ops.pooled import pooled_scores


def inputs(queries=5, keys=30, batch=(2,)):
    shapes = (queries, 3, 8), (keys, 8), (queries, 3)
    return [torch.randn(*batch, *shape, requires_grad=True) for shape in shapes]


@pytest.mark.parametrize("batch", [(), (2,)])
@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_opcheck(batch, backend):
    ops, (q, k, weights) = torch.ops.indexcache, inputs(batch=batch)
    ends = indexcache.causal_ends(5, start_pos=20)
    indices, sink = indexcache.select(q, k, weights, 4), torch.randn(3, requires_grad=True)
    plain, pages = (None, None, None), torch.zeros(3, 2, 12, dtype=torch.uint8)
    calls = {
        ops.write_cache: (pages, torch.tensor([4, -1]), torch.randn(2, 8), "fp8", True),
        ops.index_scores: (q, k, weights, None, None, backend, *plain, False),
        ops.pooled_scores: (q.detach(), k.detach(), 0.5, ends - 9, ends, backend, None, None),
        ops.topk: (torch.randn(*batch, 5, 30), ends - 9, ends, 4, True, 2, backend),
        ops.select: (q, k, weights, None, ends, 4, False, 0, backend, *plain, True),
        ops.sparse_attention: (q, k, indices, 0.5, 6, sink, backend, *plain),
        ops.causal_ends: (5, 2, 4, None),
    }
    for op, arguments in calls.items():
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


@pytest.mark.parametrize("batch", [(), (2,)])
def test_opcheck_of_grouped_calls(batch):
    ops, (q, _, weights) = torch.ops.indexcache, inputs(batch=batch)
    k, v, bias = (torch.randn(*batch, *shape, requires_grad=True) for shape in ((30, 3, 8), (30, 3, 6), (5, 3)))
    options, candidates = (None, None, None, None), torch.arange(3, 20).expand(*batch, 5, -1)
    for op, arguments in (
        (ops.index_scores, (q, k, weights, None, None, *options, False, bias, candidates)),
        (ops.index_scores, (q, k, weights, None, None, *options, False, None, candidates)),
        (ops.select, (q, k, weights, None, None, 4, False, 0, *options, False, bias, candidates)),
        (ops.sparse_attention, (q, k, torch.randint(30, (*batch, 5, 3, 4)), 0.5, None, None, *options, v)),
    ):
        assert set(torch.library.opcheck(op.default, arguments).values()) == {"SUCCESS"}


def test_pooled_scores_of_pages_are_an_op_with_no_gradient():
    (q, _, _), pages, table = inputs(batch=()), torch.randn(4, 6, 3, 8), torch.tensor([[2, 0], [3, -1]])
    requests = torch.tensor([0, 0, 1, 0, 1])
    arguments = q, pages, 0.5, None, None, None, table, requests
    assert set(torch.library.opcheck(torch.ops.indexcache.pooled_scores.default, arguments).values()) == {"SUCCESS"}
    cache = indexcache.PagedCache(pages, table, requests=requests)
    found = torch.compile(lambda q: pooled_scores(q, cache, 0.5), fullgraph=True, backend="aot_eager")(q)
    assert torch.equal(found, pooled_scores(q.detach(), cache, 0.5))
    assert not pooled_scores(q, cache, 0.5).requires_grad


def test_the_backward_ops_of_exported_graphs_return_three_gradients():
    ops, (q, k, weights) = torch.ops.indexcache, (x.detach() for x in inputs())
    scores, indices = indexcache.index_scores(q, k, weights), indexcache.select(q, k, weights, 4)
    assert [x.shape for x in ops.index_scores_backward(scores, scores, q, k, weights)] == [
        q.shape,
        k.shape,
        weights.shape,
    ]
    assert [x.shape for x in ops.sparse_attention_backward(q, weights, q, k, indices, 1.0, None)] == [
        q.shape,
        k.shape,
        (3,),
    ]


def test_whatever_watches_the_dispatcher_sees_the_ops():
    q, k, weights = (x.detach() for x in inputs())

    @torch.no_grad()
    def step(q, k, weights):
        indices = indexcache.select(q, k, weights, 4)
        wide = linear(q[0, 0], torch.ones(MIN_WEIGHTS // 8, 8))
        return indexcache.sparse_attention(q, k, indices, scale=1.0), indexcache.index_scores(q, k, weights), wide

    with torch.profiler.profile() as profile:
        step(q, k, weights)
    graph = make_fx(step)(q, k, weights).code
    for name in ("select", "sparse_attention", "index_scores", "linear"):
        assert f"indexcache::{name}" in {event.name for event in profile.events()}
        assert f"indexcache.{name}" in graph


def layer(q, k, weights):
    ends = indexcache.causal_ends(q.shape[1], start_pos=k.shape[1] - q.shape[1])
    row = torch.zeros((*q.shape[:2], 9), dtype=torch.int32)
    indexcache.select(q, k, weights, 4, ends=ends, out=row[..., 1:5])
    scores = indexcache.index_scores(q, k, weights)
    indexcache.topk(scores, 4, order="score", offset=1, out=row[..., 5:])
    out, lse = indexcache.sparse_attention(q, k, row, scale=0.3, v_dim=6)
    grouped = torch.stack([k, -k, 2 * k], 1).transpose(1, 2)
    chosen = indexcache.select(q, grouped, weights, 3, bias=weights, candidates=indexcache.topk(scores, 9))
    grouped_out, _ = indexcache.sparse_attention(q, grouped, chosen, v=grouped[..., 2:], scale=0.3)
    biased = indexcache.index_scores(q, grouped, weights, bias=weights, candidates=chosen)
    return out.sum() + lse.sum() + scores.sum() + grouped_out.sum() + biased.sum(), row


@pytest.mark.parametrize(
    ("compiler", "dynamic"), [("aot_eager", True), pytest.param("inductor", False, marks=pytest.mark.slow)]
)
def test_compiles_as_one_graph(compiler, dynamic, native_calls):
    torch.compiler.reset()
    compiled = torch.compile(layer, fullgraph=True, backend=compiler, dynamic=dynamic)
    for sizes in ((5, 30), (7, 41))[: 1 + dynamic]:
        leaves = inputs(*sizes)
        found = compiled(*leaves)
        assert {"select", "topk", "index_scores", "sparse_attention"} <= set(native_calls)
        expected = layer(*leaves)
        torch.testing.assert_close(found, expected)
        torch.testing.assert_close(*(torch.autograd.grad(loss, leaves) for loss, _ in (found, expected)))


@pytest.mark.parametrize("backend", ["cpu", "reference"])
def test_autocast_and_the_default_dtype_change_nothing(backend):
    q, k, weights = inputs()
    expected = indexcache.index_scores(q, k, weights, backend=backend)
    torch.set_default_dtype(torch.float64)
    try:
        with torch.autocast("cpu"):
            assert torch.equal(indexcache.index_scores(q, k, weights, backend=backend), expected)
    finally:
        torch.set_default_dtype(torch.float32)
