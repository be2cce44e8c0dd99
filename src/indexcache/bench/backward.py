"""The backward passes at the shapes of the published models, each measured in its own forward passes."""

import itertools
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from indexcache import ops
from indexcache.bench import machine
from indexcache.bench.inputs import GroupedInputs, GroupedShape
from indexcache.bench.timing import OURS, Case, Contenders, Result, Setting

_COPIES = 2  # sets of inputs to rotate
_FORWARD, _PYTORCH = "the forward pass", "PyTorch backward"
_TINY = GroupedShape(heads=4, groups=2, head_dim=32, keys=256, top_k=32)
_SMOLLM2 = GroupedShape(heads=9, groups=3, head_dim=64, keys=8192, top_k=256)
_FLASH_NEXT = GroupedShape(heads=24, groups=2, head_dim=256, keys=8192, top_k=2048)


class Step:
    """One call of an op, whose backward pass can be run again and again."""

    def __init__(self, op: Callable[..., Tensor], leaves: Sequence[Tensor]) -> None:
        self._op, self._leaves = op, [x.detach().requires_grad_() for x in leaves]
        self._output = op(*self._leaves)
        self._upstream = torch.randn_like(self._output)

    def forward(self) -> Tensor:
        return self._op(*self._leaves)

    def backward(self) -> tuple[Tensor, ...]:
        return torch.autograd.grad(self._output, self._leaves, self._upstream, retain_graph=True)

    def in_pytorch(self) -> "Step":
        """The same call on the reference back end."""
        step = Step(partial(self._op, backend="reference"), self._leaves)
        step._upstream = self._upstream
        return step


class LatentShape(NamedTuple):
    queries: int
    heads: int
    keys: int
    top_k: int | None  # an indexer without one scores every key


def cases(setting: Setting) -> list[Case]:
    if setting.quick:
        tiny = LatentShape(queries=4, heads=16, keys=256, top_k=32)
        return [
            partial(_attention, setting, tiny),
            partial(_scores, setting, tiny),
            partial(_grouped, setting, 4, _TINY),
        ]
    queries, lengths = 128 if setting.device.type == "cpu" else 2048, (4096, 32768)
    return [
        *(partial(_attention, setting, LatentShape(queries, 64, keys, 2048)) for keys in lengths),
        *(
            partial(_scores, setting, LatentShape(queries, heads, keys, top_k))
            for keys, (heads, top_k) in itertools.product(lengths, ((64, None), (32, None), (64, 2048)))
        ),
        *(partial(_grouped, setting, 4 * queries, shape) for shape in (_SMOLLM2, _FLASH_NEXT)),
    ]


def _attention(setting: Setting, shape: LatentShape) -> list[Result]:
    def step() -> Step:
        indices = _random_lists(setting, shape)

        def attend(q: Tensor, kv: Tensor, backend: str | None = None) -> Tensor:
            return ops.sparse_attention(q, kv, indices, scale=192**-0.5, v_dim=512, backend=backend)[0]

        return Step(attend, [setting.randn(shape.queries, shape.heads, 576), setting.randn(shape.keys, 576)])

    described = f"{shape.queries} x {shape.heads} heads x 576, {shape.keys} keys, k={shape.top_k}"
    return _race(setting, Result("sparse_attention backward", described), step)


def _scores(setting: Setting, shape: LatentShape) -> list[Result]:
    def step() -> Step:
        candidates = None if shape.top_k is None else _random_lists(setting, shape)
        q, k = setting.randn(shape.queries, shape.heads, 128), setting.randn(shape.keys, 128)
        weights = torch.randn(shape.queries, shape.heads, device=setting.device)
        return Step(partial(ops.index_scores, candidates=candidates), [q, k, weights])

    scored = "" if shape.top_k is None else f", {shape.top_k} candidates"
    described = f"{shape.queries} x {shape.heads} heads x 128, {shape.keys} keys{scored}"
    return _race(setting, Result("index_scores backward", described), step)


def _grouped(setting: Setting, queries: int, shape: GroupedShape) -> list[Result]:
    def step() -> Step:
        inputs = GroupedInputs.random(setting, queries, shape)

        def attend(q: Tensor, k: Tensor, v: Tensor, backend: str | None = None) -> Tensor:
            return ops.sparse_attention(q, k, inputs.indices, v=v, scale=shape.head_dim**-0.5, backend=backend)[0]

        return Step(attend, [inputs.q, inputs.k, inputs.v])

    return _race(setting, Result("sparse_attention backward", shape.describe(queries)), step)


def _random_lists(setting: Setting, shape: LatentShape) -> Tensor:
    """Scattered evenly, which is the worst case for the caches."""
    return ops.topk(torch.rand(shape.queries, shape.keys, device=setting.device), shape.top_k or shape.keys)


def _race(setting: Setting, result: Result, make_step: Callable[[], Step]) -> list[Result]:
    steps = [make_step() for _ in range(_COPIES)]
    in_pytorch = steps[0].in_pytorch()
    contenders: Contenders = {OURS: Step.backward, _FORWARD: Step.forward, _PYTORCH: lambda _: in_pytorch.backward()}
    variants = [""]
    if "avx2" in machine.instruction_sets(setting)[:-1]:
        variants.append(", AVX2")
        for name in (OURS, _FORWARD):
            contenders[f"{name}, AVX2"] = partial(machine.on_instruction_set, "avx2", contenders[name])

    pairs = zip(steps[0].backward(), in_pytorch.backward(), strict=True)
    result.errors[OURS] = max(float((ours - exact).float().norm() / exact.float().norm()) for ours, exact in pairs)
    seconds = setting.race(contenders, steps)
    result.figures = {f"forward passes{x}": seconds[OURS + x] / seconds[_FORWARD + x] for x in variants}
    result.seconds = {name: time for name, time in seconds.items() if not name.startswith(_FORWARD)}
    return [result]
