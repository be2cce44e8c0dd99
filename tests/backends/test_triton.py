"""What is particular to Triton's kernels and launchers, under its interpreter or with no kernel run at all."""

import functools
import random

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from indexcache import PagedCache, index_scores, sparse_attention, topk, write_cache
from indexcache.backends import gates, triton
from indexcache.backends.interface import Attention, Indexer, Pooling
from indexcache.cache import keys
from indexcache.cache.formats import FORMATS
from indexcache.cache.keys import Keys
from indexcache.contract import formulas
from indexcache.contract.target import expect_same

pytest.importorskip("triton")
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

import decode_step
from indexcache.backends.triton import launch, runtime, tile_sizes, topk_kernels
from indexcache.backends.triton.runtime import Plan


@pytest.fixture
def launches(monkeypatch):
    """Each launch's kernel and number of programs."""
    seen, run = [], Plan.launch

    def watched(plan, programs, *rest):
        seen.append((plan.kernel.__name__, programs))
        run(plan, programs, *rest)

    monkeypatch.setattr(Plan, "launch", watched)
    return seen


@pytest.mark.parametrize(("off", "is_split"), [("triton.topk_split", False), ("triton.topk_row", True)])
def test_both_schedules_at_k_1024_with_one_speculative_token(off, is_split, triton_target, launches, monkeypatch):
    monkeypatch.setenv(gates.DISABLE_VARIABLE, off)
    scores, ends = torch.randn(2, 2, 20_000).mul(50).round(), torch.tensor([[19_999, 20_000], [-1, 0]])
    assert torch.equal(triton_target(topk, scores, 1024, ends=ends), formulas.topk(scores, 1024, ends=ends))
    [(_, programs)] = launches
    assert (programs > 4) == is_split


@pytest.mark.parametrize(
    ("make", "k", "ways"),
    [
        (lambda columns: torch.randn(columns.shape), 2048, []),
        (lambda columns: columns.float(), 2048, []),
        (lambda columns: torch.ones(columns.shape), 2048, []),
        (lambda columns: torch.rand(columns.shape) + (columns % 32 < 8), 2048, ["_lane_floor"]),
        (lambda columns: torch.randn(columns.shape).round(), 5000, ["_select_by_radix"]),
    ],
    ids=["random", "ascending", "constant", "only the sample is high", "a large k"],
)
def test_only_a_hard_row_takes_a_slow_way(make, k, ways, triton_target, monkeypatch):
    if not triton_target.emulated:
        pytest.skip("only the interpreter shows which functions run")
    taken = []
    for name in ("_lane_floor", "_select_by_radix"):
        way = getattr(topk_kernels, name)
        monkeypatch.setattr(topk_kernels, name, lambda *args, name=name, way=way: (taken.append(name), way(*args))[1])
    scores = make(torch.arange(32_768)[None])
    assert torch.equal(triton_target(topk, scores, k), formulas.topk(scores, k))
    assert taken == ways


@pytest.mark.parametrize("groups", [1, 2])
def test_a_few_programs_score_a_whole_row(groups, triton_target, launches, monkeypatch):
    name = triton.architecture(triton_target.device)
    monkeypatch.setitem(tile_sizes.IN_USE, name, tile_sizes.tiles_for(name)._replace(programs=1))
    monkeypatch.setattr(launch.score_launch, "_MIN_LANES", 2)
    q, k, weights = torch.randn(3, 1, 2, 8).half(), torch.randn(3, 3000, groups, 8).half(), torch.randn(3, 1, 2)
    bounds = {"starts": torch.tensor([[600], [0], [9]]), "ends": torch.tensor([[2900], [5], [9]])}
    found = triton_target(index_scores, q, k, weights, **bounds)
    torch.testing.assert_close(found, index_scores(q, k, weights, **bounds, backend="reference"))
    assert [programs for _, programs in launches] == [3 * 2]


def test_one_query_is_pooled_by_many_programs(monkeypatch):
    programs = {}
    monkeypatch.setattr(Plan, "launch", lambda plan, count, *rest: programs.update({plan.kernel.__name__: count}))
    q, k, out = (torch.empty(shape, device="meta") for shape in ((1, 1, 32, 128), (1, 2**17, 8, 128), (1, 1, 2**17)))
    launch.pooled_scores("sm_80", Pooling(q, Keys(k), 0.1, None, None), out)
    assert min(programs["sum_lanes"], programs["score_groups"]) >= tile_sizes.tiles_for("sm_80").programs


@pytest.mark.parametrize("has_requests", [False, True])
def test_a_prefill_decodes_each_row_once_for_all_of_its_blocks(has_requests, triton_target, launches, monkeypatch):
    pages, table = torch.zeros(2, 3, 528, dtype=torch.uint8), torch.tensor([[1], [0]])
    write_cache(pages, torch.arange(6), torch.randn(6, 512), format="fp8_v41")
    cache = PagedCache(pages, table, "fp8_v41", torch.tensor([[1], [0]]) if has_requests else None)
    inputs = torch.randn(2, 1, 2, 512), cache, torch.randint(-1, 3, (2, 1, 60))
    monkeypatch.setattr(runtime, "SCRATCH_BYTES", 6 * 512 * 2)
    found = triton_target(sparse_attention, *inputs, scale=0.05, v_dim=64)
    torch.testing.assert_close(found, sparse_attention(*inputs, scale=0.05, v_dim=64, backend="reference"))
    assert [kernel for kernel, _ in launches] == ["decode_cache", *2 * ["weigh", "combine"]]


@pytest.mark.parametrize("format", FORMATS)
def test_every_format_is_written_as_torch_writes_it(format, triton_target, launches, monkeypatch):
    """A long write is cut into launches, of which the later wins a slot."""
    width = next(n for n in range(1000) if FORMATS[format].head_dim(n) >= 96)
    rows = torch.randn(8, FORMATS[format].head_dim(width)) * torch.logspace(-42, 30, 8)[:, None]
    rows[1], rows[2, 5], rows[3, 40] = torch.randint(-24, 25, rows[1].shape) / 4, torch.inf, torch.nan
    slots, wanted = torch.tensor([0, 1, 2, 3, 9, 5, 4, 5]), torch.full((2, 3, width), 7, dtype=torch.uint8)
    found = triton_target.place(wanted.clone())
    monkeypatch.setattr(launch.row_launch, "MAX_WRITES", 6)
    triton.write_cache(found, triton_target.place(slots), triton_target.place(rows), format, False)
    keys.write(wanted, slots, rows, format, False)
    expect_same(found.cpu(), wanted)
    assert len(launches) == 2


class TorchsKernels(TorchDispatchMode):
    """Notes the ops that would launch one."""

    def __init__(self, launched):
        super().__init__()
        self.launched = launched

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not op.is_view and "empty" not in op.name():
            self.launched.append(op.name())
        return op(*args, **kwargs or {})


@pytest.mark.parametrize("fp8", [False, True])
@pytest.mark.parametrize(("length", "requests"), [(100, 1), (20_000, 1), (20_000, 8)])
def test_a_decode_step_is_six_launches(length, requests, fp8, monkeypatch):
    launched = []
    decode_step.pretend(monkeypatch, "sm_80", lambda plan, *rest: launched.append(plan.kernel.__name__))

    def watched(run, *arguments):
        with TorchsKernels(launched):
            run(*arguments)

    for name in launch.__all__:
        monkeypatch.setattr(launch, name, functools.partial(watched, getattr(launch, name)))
    ops = decode_step.make_ops(length, requests, fp8)
    for run in list(ops.values())[:4]:
        run()
    assert launched == [*2 * ["write_codes" if fp8 else "write_floats"], "score", "select", "weigh", "combine"]
    launched.clear()
    ops["hadamard"](), ops["select, int8"]()
    assert launched == ["hadamard", "quantise_queries", "score", "select"]


@pytest.mark.parametrize("layout", ["plain", "grouped", "paged", "FP8", "one page"])
def test_a_growing_context_compiles_nothing_new(layout, monkeypatch):
    backend, variants = make_backend(GPUTarget("cuda", 80, 32)), {}

    @functools.cache
    def binder(kernel):
        kernel = kernel if isinstance(kernel, JITFunction) else JITFunction(kernel.fn, **kernel.kwargs)
        return create_function_from_signature(kernel.signature, kernel.params, backend)

    def record(plan, programs, like, *arguments):
        """The key under which Triton would look for the compiled kernel."""
        key = repr(binder(plan.kernel)(*arguments, **plan.options)[1:])
        variants.setdefault("pool" if plan.options.get("POOLS") else plan.kernel.__name__, set()).add(key)

    def empty(*shape, dtype=torch.bfloat16):
        return torch.empty(shape, dtype=dtype, device="meta")

    ints = functools.partial(empty, dtype=torch.int32)

    def cache(length, head_dim, format, token_bytes):
        if layout in ("plain", "grouped"):
            return Keys(empty(1, 1 + (layout == "grouped"), length, head_dim).transpose(1, 2).squeeze(2))
        if layout == "one page":
            return Keys(empty(1, 300 + length, head_dim), ints(1, 1))
        count = -(-length // 64)
        pages = empty(count, 64, token_bytes, dtype=torch.uint8) if layout == "FP8" else empty(count, 64, head_dim)
        return Keys(pages, ints(1, count), format=format if layout == "FP8" else None)

    monkeypatch.setattr(Plan, "launch", record)
    index_q, q, per_head = empty(1, 1, 8, 128), empty(1, 1, 8, 576), empty(1, 1, 8, dtype=torch.float32)
    rng = random.Random(0)
    for length in [*(2**n for n in range(21)), *(int(2 ** rng.uniform(0, 20)) for _ in range(79))]:
        listed = ints(1, 1, length) if layout == "grouped" else None
        indexer = Indexer(index_q, cache(length, 128, "fp8", 132), per_head, None, ints(1, 1), False, candidates=listed)
        launch.select("sm_80", indexer, True, 0, ints(1, 1, 2048))
        if layout != "FP8":
            pooling = Pooling(index_q, indexer.keys, 0.1, None, indexer.ends)
            launch.pooled_scores("sm_80", pooling, empty(1, 1, indexer.keys.length, dtype=torch.float32))
        rows = cache(length, 576, "fp8_ds_mla", 656)
        launch.sparse_attention("sm_80", Attention(q, rows, ints(1, 1, min(length, 2048)), 0.1, None), q, per_head)
    scorer = "score_groups" if layout == "grouped" else "score"
    poolers = [] if layout == "FP8" else ["sum_lanes", "merge_lanes", "pool"]
    assert {name: len(x) for name, x in variants.items()} == dict.fromkeys(
        [scorer, *poolers, "select", "sort", "weigh", "combine"], 1
    )
