"""The ops at the shapes of the published models, against what one would write in PyTorch."""

import itertools
from collections.abc import Iterator
from functools import partial

import torch
from torch import Tensor

from indexcache import ops
from indexcache.bench.charts import CONTEXT_WORK, OVERTAKES, crossover
from indexcache.bench.harness import OURS, Case, Contenders, Result, Setting
from indexcache.bench.kernels import ceilings, op_cases, pytorch_peers
from indexcache.bench.random_inputs import OpShape
from indexcache.contract.target import threads

TOY_GROUPS = OpShape(8, 4, 32, keys=1024, top_k=64, groups=2)
SMOLLM2 = OpShape(1, 9, 64, keys=8192, top_k=256, groups=3)
QWEN3 = OpShape(1, 16, 128, keys=32768, top_k=1024, groups=8)  # 0.6B
FLASH_NEXT = OpShape(1, 24, 256, keys=32768, top_k=2048, groups=2)  # Qwen3.8-Flash-Next
_DENSE = "dense attention, our kernel"
_HARD_ROWS: Contenders = {
    "ascending": lambda x: x.sort().values,
    "descending": lambda x: x.sort(descending=True).values,
    "constant": torch.ones_like,
    "clustered": lambda x: 1 + x * 2.0**-16,
}


def select(setting: Setting) -> Iterator[Result]:
    rows = 1 if setting.device.type == "cpu" else 32
    sizes = (64 * rows, 32768), (32 * rows, 131072), (1, 32768), (1, 131072)
    shapes = [OpShape(queries, heads, 128, keys, 2048) for queries, keys in sizes for heads in (64, 32)]
    shapes += [shape._replace(queries=queries) for queries in (256 * rows, 1) for shape in (SMOLLM2, QWEN3)]
    for shape in (OpShape(8, 8, 128, 1024, 64), TOY_GROUPS) if setting.quick else shapes:
        yield setting.measure(_select(setting, shape))


def attention(setting: Setting) -> Iterator[Result]:
    sizes = [*itertools.product((128, 64), (576, 512)), (16, 576), (8, 576)]  # the last are tensor-parallel ranks
    prefill = 64 if setting.device.type == "cpu" else 2048
    shapes = [OpShape(queries, heads, width, 32768, 2048) for queries in (prefill, 1) for heads, width in sizes]
    shapes += [shape._replace(queries=queries) for queries in (512, 1) for shape in (SMOLLM2, QWEN3, FLASH_NEXT)]
    for shape in (OpShape(8, 8, 512, 1024, 64), TOY_GROUPS) if setting.quick else shapes:
        yield setting.measure(_attention(setting, shape))


def topk(setting: Setting) -> Iterator[Result]:
    sizes = (64, 32768), (16, 131072), (4, 1 << 20), (1, 32768), (1, 1 << 20)
    for (rows, keys), top_k in [((4, 2048), 64)] if setting.quick else itertools.product(sizes, (512, 1024, 2048)):
        yield _topk(setting, rows, keys, top_k)


def context(setting: Setting) -> Iterator[Result]:
    """One decode step of GLM-5's attention against the length of its context, sparse beside dense."""
    top_k, lengths = (64, [32, 2048]) if setting.quick else (2048, [1024 << n for n in range(11)])
    results = [_decode_step(setting, keys, top_k) for keys in lengths]
    if crossing := crossover(lengths, [result.seconds[_DENSE] / result.seconds[OURS] for result in results]):
        results[-1].figures[OVERTAKES] = crossing
    yield from results


def _select(setting: Setting, shape: OpShape) -> Case:
    case, top_k = op_cases.select(setting, shape), shape.top_k
    if shape.groups:
        in_tiles = pytorch_peers.select_grouped_in_tiles
        case.contenders["tiled PyTorch"] = lambda x: in_tiles(x.q, x.k, x.weights, x.bias, top_k)
        return case
    _add_ours_on_less(setting, shape, case.contenders)
    case.contenders["transformers formula"] = lambda x: pytorch_peers.select_as_transformers(x.q, x.k, x.weights, top_k)
    case.contenders["tiled PyTorch"] = lambda x: pytorch_peers.select_in_tiles(x.q, x.k, x.weights, top_k)
    if not setting.quick:
        torch.compiler.reset()
        compiled = torch.compile(pytorch_peers.select_for_the_compiler, dynamic=False)
        case.contenders["torch.compile"] = lambda x: compiled(x.q, x.k, x.weights, top_k)
    return case


def _attention(setting: Setting, shape: OpShape) -> Case:
    case, scale = op_cases.attention(setting, shape), shape.head_dim**-0.5
    if shape.groups:
        with_sdpa = pytorch_peers.attend_grouped_by_gathering
        case.contenders["gather + SDPA"] = lambda x: with_sdpa(x.q, x.k, x.v, x.indices, scale)
        return case
    _add_ours_on_less(setting, shape, case.contenders)
    gather = partial(pytorch_peers.attend_by_gathering, scale=scale, v_dim=512)
    case.contenders["gather + matmul"] = lambda x: gather(x.q, x.k, x.indices, tile=shape.queries)
    if shape.queries > 4:
        case.contenders["gather + matmul, tiled"] = lambda x: gather(x.q, x.k, x.indices, tile=4)
    return case


def _add_ours_on_less(setting: Setting, shape: OpShape, contenders: Contenders) -> None:
    """Our prefill on one thread, and on the instruction set that most x86 machines have."""
    sets = ceilings.instruction_sets(setting)
    if shape.queries > 1 and sets and torch.get_num_threads() > 1:
        contenders[f"{OURS}, one thread"] = threads(1)(contenders[OURS])
    if shape.queries > 1 and "avx2" in sets[:-1]:
        contenders[f"{OURS}, AVX2"] = ceilings.on_instruction_set("avx2", contenders[OURS])


def _topk(setting: Setting, rows: int, keys: int, top_k: int) -> Result:
    case = op_cases.topk(setting, rows, keys, top_k)
    case.contenders["torch.topk, unsorted"] = case.contenders["torch.topk"]
    case.contenders["torch.topk"] = lambda x: x.topk(top_k).indices
    if setting.device.type == "cpu":
        case.contenders["numpy.argpartition"] = lambda x: x.numpy().argpartition(-top_k)[:, -top_k:]
    result = setting.measure(case)

    inputs = [{"random": x} | {kind: make(x) for kind, make in _HARD_ROWS.items()} for x in case.inputs]
    seconds = setting.race({kind: lambda x, kind=kind: ops.topk(x[kind], top_k) for kind in inputs[0]}, inputs)
    result.figures = {f"{kind} rows against random": seconds[kind] / seconds["random"] for kind in _HARD_ROWS}
    return result


def _decode_step(setting: Setting, keys: int, top_k: int) -> Result:
    q, index_q, weights = setting.randn(1, 64, 576), setting.randn(1, 32, 128), setting.randn(1, 32).float()
    every = torch.arange(keys, dtype=torch.int32, device=setting.device)[None]
    attend = partial(ops.sparse_attention, q, scale=576**-0.5, v_dim=512)
    inputs = []
    for _ in range(1 if setting.quick else min(16, max(1, (1 << 18) // keys))):
        k, kv = setting.randn(keys, 128), setting.randn(min(keys, 4096), 576).repeat(max(1, keys // 4096), 1)
        inputs.append((k, kv, ops.select(index_q, k, weights, top_k)))

    def in_pytorch(x: tuple[Tensor, ...]) -> Tensor:
        indices = pytorch_peers.select_in_tiles(index_q, x[0], weights, min(top_k, keys))
        return pytorch_peers.attend_by_gathering(q, x[1], indices, 576**-0.5, 512, 1)

    contenders: Contenders = {
        OURS: lambda x: attend(x[1], ops.select(index_q, x[0], weights, top_k)),
        f"{OURS}, Shared layer": lambda x: attend(x[1], x[2]),
        "sparse, tiled PyTorch": in_pytorch,
        _DENSE: lambda x: attend(x[1], every),
    }
    return Result(CONTEXT_WORK, f"{keys} keys, k={top_k}", setting.race(contenders, inputs), figures={"keys": keys})
