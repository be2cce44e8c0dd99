"""The backward passes at the shapes of the published models, each measured in its own forward passes."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from indexcache import ops
from indexcache.bench.harness import OURS, Contenders, Result, Setting, relative_error
from indexcache.bench.kernels import ceilings
from indexcache.bench.kernels.forward_passes import FLASH_NEXT, SMOLLM2
from indexcache.bench.random_inputs import OpInputs, OpShape

_FORWARD = "the forward pass"


def backward(setting: Setting) -> Iterator[Result]:
    queries, lengths = 128 if setting.device.type == "cpu" else 2048, (4096, 32768)
    latent = [OpShape(queries, 64, 576, keys, 2048) for keys in lengths]
    indexers = [
        OpShape(queries, heads, 128, keys, k) for keys in lengths for heads, k in ((64, 0), (32, 0), (64, 2048))
    ]
    grouped = [shape._replace(queries=4 * queries, keys=8192) for shape in (SMOLLM2, FLASH_NEXT)]
    if setting.quick:
        latent, indexers = ([OpShape(4, 16, width, 256, 32)] for width in (576, 128))
        grouped = [OpShape(4, 4, 32, 256, 32, groups=2)]
    for shape in (*latent, *indexers, *grouped):
        if shape in indexers:
            described = str(shape).replace(f"k={shape.top_k}", f"{shape.top_k} candidates")
            yield _race(setting, Result("index_scores backward", described), _scores, shape)
        else:
            yield _race(setting, Result("sparse_attention backward", str(shape)), _attention, shape)


def _scores(x: OpInputs, backend: str | None = None) -> tuple[Tensor, list[Tensor]]:
    """The output, and the inputs that get a gradient."""
    q, k, weights = leaves = [leaf.detach().requires_grad_() for leaf in (x.q, x.k, x.weights)]
    return ops.index_scores(q, k, weights, candidates=x.indices if x.indices.numel() else None, backend=backend), leaves


def _attention(x: OpInputs, backend: str | None = None) -> tuple[Tensor, list[Tensor]]:
    q, k, *values = leaves = [leaf.detach().requires_grad_() for leaf in (x.q, x.k, x.v) if leaf is not None]
    v, v_dim, scale = (values[0], None, q.shape[-1] ** -0.5) if values else (None, 512, 192**-0.5)
    return ops.sparse_attention(q, k, x.indices, scale=scale, v=v, v_dim=v_dim, backend=backend)[0], leaves


def _race(setting: Setting, result: Result, op: Callable[..., tuple[Tensor, list[Tensor]]], shape: OpShape) -> Result:
    inputs = [OpInputs.random(setting, shape) for _ in range(2)]
    graphs = [op(x) for x in inputs]
    upstream = [torch.randn_like(output) for output, _ in graphs]
    gradients = partial(torch.autograd.grad, retain_graph=True)
    in_pytorch = partial(gradients, *op(inputs[0], "reference"), upstream[0])
    contenders: Contenders = {
        OURS: lambda number: gradients(*graphs[number], upstream[number]),
        _FORWARD: lambda number: op(inputs[number]),
        "PyTorch backward": lambda _: in_pytorch(),
    }
    variants = [""]
    if "avx2" in ceilings.instruction_sets(setting)[:-1]:
        variants.append(", AVX2")
        for name in (OURS, _FORWARD):
            contenders[f"{name}, AVX2"] = ceilings.on_instruction_set("avx2", contenders[name])

    result.errors[OURS] = max(map(relative_error, in_pytorch(), contenders[OURS](0)))
    seconds = setting.race(contenders, range(len(inputs)))
    result.figures = {f"forward passes{x}": seconds[OURS + x] / seconds[_FORWARD + x] for x in variants}
    result.seconds = {name: time for name, time in seconds.items() if not name.startswith(_FORWARD)}
    return result
