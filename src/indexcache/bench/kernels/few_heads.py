"""The kernels of a dense model, and latent attention as a tensor-parallel rank has it, on each instruction set."""

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from indexcache import ops, patch, record
from indexcache.attention import dense
from indexcache.attention.own_keys import Kept
from indexcache.bench.harness import OURS, Case, Result, Setting
from indexcache.bench.kernels import ceilings, op_cases
from indexcache.bench.models.dense_prompts import SMOLLM2
from indexcache.bench.random_inputs import OpInputs, OpShape

_PREFILL = OpShape(1024, 9, 64, keys=8192, top_k=512, groups=3)
_HEADS = [(9, 3, 64), (16, 4, 64), (32, 8, 128), (8, 2, 256)]  # with their groups and size
_TOY = OpShape(8, 4, 32, keys=1024, top_k=64, groups=2)
_READ = "reading as many bytes"


def few_heads(setting: Setting) -> Iterator[Result]:
    for case in _cases(setting):
        ours, sets = case.contenders[OURS], ceilings.instruction_sets(setting)
        lesser = {f"{OURS}, {x}": ceilings.on_instruction_set(x, ours) for x in sets[:-1] if x in ("avx2", "avx512")}
        case.contenders = {OURS: ours, **lesser}
        result = dataclasses.replace(setting, dtype=torch.float32).measure(case)  # so that mm is in fp32
        if result.moved_bytes:
            readers = case.contenders | {_READ: lambda x: x.k.transpose(0, 1).view(torch.float32).sum()}
            result.seconds = setting.race(readers, case.inputs)
        yield result


def _cases(setting: Setting) -> Iterator[Case]:
    if setting.quick:
        yield from (op_cases.attention(setting, _TOY), _selection(setting, _TOY._replace(queries=1)))
        return
    lists = _real_lists(setting)
    for heads, groups, head_dim in _HEADS:
        case = op_cases.attention(setting, _PREFILL._replace(heads=heads, groups=groups, head_dim=head_dim), lists)
        case.result.work += ", SmolLM2's lists"
        yield case
    yield _selection(setting, _PREFILL._replace(queries=256))
    yield _selection(setting, OpShape(256, 16, 64, keys=32768, top_k=1024, groups=4))
    yield _selection(setting, OpShape(1, 16, 64, keys=32768, top_k=1024, groups=4))
    for heads in (8, 16):
        yield op_cases.attention(setting, OpShape(64, heads, 576, keys=32768, top_k=2048))


@torch.no_grad()
def _real_lists(setting: Setting) -> list[Tensor]:
    """What each Full layer selects for the last tokens of a prompt."""
    model, tokens = SMOLLM2.load(setting.dtype)
    patch(model.to(setting.device), SMOLLM2.pattern, top_k=_PREFILL.top_k)
    with record(model) as trace:
        model(tokens[:, : _PREFILL.keys].to(setting.device), logits_to_keep=1)
    full = (layer for layer, letter in enumerate(SMOLLM2.pattern) if letter == "F")
    return [trace.indices(layer)[0][-_PREFILL.queries :].to(setting.device) for layer in full]


def _selection(setting: Setting, shape: OpShape) -> Case:
    ends = ops.causal_ends(shape.queries, start_pos=shape.keys - shape.queries, device=setting.device)[None]
    options = dense.checked_options(shape.top_k)
    kept = Kept.of(torch.zeros_like(ends), ends, options.sink_tokens, options.local_tokens)

    def select(x: OpInputs, backend: str | None = None) -> Tensor:
        chosen = dataclasses.replace(options, backend=backend)
        return dense.select(x.q[None], x.k[None], shape.head_dim**-0.5, kept, chosen)[0]

    inputs = op_cases.copies(setting, shape)
    result = Result("dense selection", str(shape), flops=2 * inputs[0].q.numel() * shape.keys)
    result.moved_bytes = inputs[0].k.nbytes if shape.queries == 1 else None
    exact = select(inputs[0], "reference")
    return Case(result, inputs, {OURS: select}, lambda answer: op_cases.missed(exact, answer))
