"""include/indexcache.h gives the bits of the Python ops, and refuses bad arguments."""

import ctypes
import functools
import subprocess
from concurrent.futures import ThreadPoolExecutor

import gguf
import pytest
import torch

import indexcache
from indexcache.engines.llama_cpp import plug_in_path
from indexcache.ops.pooled import pooled_scores
from manual import code_blocks

FOLDER = plug_in_path().parent
TYPES = {torch.float32: 0, torch.bfloat16: 1, torch.float16: 2, torch.int32: 3, torch.uint8: 4}
TASK = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_void_p)
PARALLEL_FOR = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_int64, TASK, ctypes.c_void_p)


def struct(**fields):
    return type("Struct", (ctypes.Structure,), {"_fields_": list(fields.items())})


Tensor = struct(data=ctypes.c_void_p, type=ctypes.c_int32, shape=ctypes.c_int64 * 4, strides=ctypes.c_int64 * 3)
Cache = struct(keys=Tensor, block_table=Tensor, requests=Tensor)
Range = struct(starts=Tensor, ends=Tensor)
Attention = struct(
    q=Tensor, cache=Cache, values=Tensor, indices=Tensor, scale=ctypes.c_float, sinks=Tensor, out=Tensor, lse=Tensor
)


def view(x):
    columns = x.shape[-1] // 34 * 32 if x.dtype == torch.uint8 else x.shape[-1]
    strides = tuple(stride * x.itemsize for stride in x.stride()[:-1])
    return Tensor(x.data_ptr(), TYPES[x.dtype], (*x.shape[:-1], columns), strides)


def stored(x, kind):
    """The cache, and the numbers that it holds."""
    if kind != "q8_0":
        return x.to(getattr(torch, kind)), x.to(getattr(torch, kind)).float()
    blocks = gguf.quantize(x.numpy(), gguf.GGMLQuantizationType.Q8_0)
    return torch.from_numpy(blocks), torch.from_numpy(gguf.dequantize(blocks, gguf.GGMLQuantizationType.Q8_0))


@PARALLEL_FOR
def on_new_threads(pool, count, task, argument):
    with ThreadPoolExecutor() as threads:
        list(threads.map(lambda i: task(i, argument), reversed(range(count))))


class Context:
    def __init__(self):
        self.library = ctypes.CDLL(str(FOLDER / "libindexcache.so"))
        self.library.indexcache_create.restype = ctypes.c_void_p
        self.library.indexcache_error.restype = ctypes.c_char_p
        self.pointer = ctypes.c_void_p(self.library.indexcache_create())

    def __getattr__(self, name):
        return functools.partial(self.call, getattr(self.library, f"indexcache_{name}"))

    def call(self, function, *arguments):
        values = [view(x) if isinstance(x, torch.Tensor) else x for x in arguments]
        if function(self.pointer, *(ctypes.byref(x) if isinstance(x, ctypes.Structure) else x for x in values)):
            raise ValueError(self.library.indexcache_error(self.pointer).decode())


@pytest.fixture
def c():
    context = Context()
    context.set_threads(ctypes.c_int64(3), on_new_threads, None)
    yield context
    context.library.indexcache_destroy(context.pointer)


@pytest.mark.parametrize("kind", ["float32", "bfloat16", "float16", "q8_0"])
@pytest.mark.parametrize(("queries", "heads", "groups"), [(1, 32, 1), (9, 32, 1), (1, 6, 2), (9, 6, 2), (5, 4, 1)])
def test_the_ops_give_the_bits_of_the_python_ones(c, instruction_set, kind, queries, heads, groups):
    c.set_instruction_set(instruction_set.encode())
    q, weights = torch.randn(2, heads, queries, 64).transpose(1, 2), torch.randn(2, queries, heads)
    (keys, k), (values, v) = (stored(torch.randn(2, 300, groups, size), kind) for size in (64, 96))
    ends, sinks = torch.randint(301, (2, queries), dtype=torch.int32), torch.randn(heads)
    cache, seen = Cache(view(keys)), Range(ends=view(ends))
    scores, indices = torch.empty(2, queries, 300), torch.empty(2, queries, 40, dtype=torch.int32)

    c.pooled_scores(q, cache, ctypes.c_float(0.2), seen, scores)
    assert torch.equal(scores, pooled_scores(q, k, 0.2, ends=ends))
    c.index_scores(q, cache, weights, seen, scores)
    assert torch.equal(scores, indexcache.index_scores(q, k, weights, ends=ends))
    expected = indexcache.topk(scores, 40)
    for fill in (lambda: c.topk(scores, None, indices), lambda: c.select(q, cache, weights, seen, indices)):
        indices.fill_(-7)
        fill()
        assert torch.equal(indices, expected)

    for width, own, keywords in ((96, view(values), {"v": v}), (40, Tensor(), {"v_dim": 40})):
        out = torch.empty(2, queries, heads, width)
        c.sparse_attention(Attention(view(q), cache, own, view(indices), 0.2, view(sinks), view(out)))
        assert torch.equal(out, indexcache.sparse_attention(q, k, indices, scale=0.2, sink=sinks, **keywords)[0])


def test_a_block_table_finds_each_requests_pages(c):
    q, weights, pages = torch.randn(1, 3, 4, 32), torch.randn(1, 3, 4), torch.randn(6, 8, 1, 32)
    table, requests = torch.tensor([[4, 0], [1, -1]], dtype=torch.int32), torch.tensor([[1, 0, 5]], dtype=torch.int32)
    scores = torch.empty(1, 3, 16)
    c.index_scores(q, Cache(view(pages), view(table), view(requests)), weights, None, scores)
    assert torch.equal(
        scores[:, 1:2], indexcache.index_scores(q[:, 1:2], pages[[4, 0]].view(1, 16, 32), weights[:, 1:2])
    )
    assert scores.isfinite().sum(-1).tolist() == [[8, 16, 0]]


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("q", {"data": None}, "q is null"),
        ("q", {"type": 3}, "q cannot have type 3"),
        ("q", {"shape": (1, 2, 4, 0)}, "q must have 4 axes"),
        ("q", {"shape": (1, -2, 4, 32)}, "axis 1 of q has size -2"),
        ("q", {"strides": (0, 2, 128)}, "splits an element"),
        ("keys", {"shape": (1, 9, 1, 16)}, "axis 3 of keys must have size 32, not 16"),
        ("keys", {"shape": (1, 3, 3, 32)}, "3 groups of keys cannot share"),
        ("keys", {"data": 1}, "keys is not aligned"),
        ("weights", {"shape": (1, 2, 5, 0)}, "axis 2 of weights must have size 4, not 5"),
        ("indices", {"strides": (48, 24, 0)}, "indices must be contiguous"),
    ],
)
def test_a_bad_argument_is_named_and_nothing_is_written(c, name, change, message):
    tensors = {"q": torch.randn(1, 2, 4, 32), "keys": torch.randn(1, 9, 1, 32), "weights": torch.randn(1, 2, 4)}
    tensors["indices"] = torch.full((1, 2, 3), 77, dtype=torch.int32)
    views = {key: view(x) for key, x in tensors.items()}
    for field, value in change.items():
        setattr(views[name], field, value)
    with pytest.raises(ValueError, match=message):
        c.select(views["q"], Cache(views["keys"]), views["weights"], None, views["indices"])
    assert (tensors["indices"] == 77).all()


def test_other_misuse_is_an_error(c):
    with pytest.raises(ValueError, match="no instruction set named 'mmx'"):
        c.set_instruction_set(b"mmx")
    with pytest.raises(ValueError, match="need a parallel_for"):
        c.set_threads(ctypes.c_int64(2), None, None)
    with pytest.raises(ValueError, match="is null"):
        c.sparse_attention(None)
    assert c.library.indexcache_topk(None, None, None, None) == 1


def test_the_manuals_example_is_c_and_prints_what_it_says(tmp_path):
    source, printed = (code_blocks("docs/reference/c.md", language)[0] for language in ("c", "text"))
    linking = [f"-I{FOLDER}/include", f"-L{FOLDER}", "-lindexcache", f"-Wl,-rpath,{FOLDER}"]
    command = ["cc", "-std=c99", "-Wall", "-Werror", "-pedantic", "-o", tmp_path / "example", "-x", "c", "-", *linking]
    subprocess.run(command, input=source, text=True, check=True)
    assert subprocess.check_output([tmp_path / "example"], text=True) == printed
