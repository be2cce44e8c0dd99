"""GLM-5 layers over a long cache: a decode step against reading its bytes, and what IndexCache gains."""

import dataclasses
import importlib.util
import statistics
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode
from transformers.initialization import no_init_weights

from indexcache import patch
from indexcache.bench.harness import OURS, Contenders, Result, Setting, Turns
from indexcache.bench.models.random_models import advance, filled_cache, glm5, twin
from indexcache.cache.weights import QuantizedWeight
from indexcache.ops.linear import linear
from indexcache.ops.quantized import quantized_linear

_BLOCK = 128
_DECODE, _ALL = "GLM-5 layer decode", "all Full"


@torch.no_grad()
def decode(setting: Setting) -> Iterator[Result]:
    setting = dataclasses.replace(setting, dtype=torch.bfloat16)
    with no_init_weights():
        stock = glm5(setting)
    for weight in stock.parameters():
        if weight.dim() == 2:  # drawing 400 million numbers would take longer than all the rest
            weight.copy_(0.02 * setting.randn(weight.shape[1]) * setting.randn(len(weight), 1))
    config, length = stock.config, 96 if setting.quick else setting.tokens or 8192
    token, turns = setting.randn(1, 1, config.hidden_size), Turns(1 if setting.quick else 23, warm_ups=2)
    selected = min(length, config.index_topk) * (config.kv_lora_rank + config.qk_rope_head_dim)
    cache_bytes = 2 * (length * config.index_head_dim + selected)

    model = twin(stock)
    steps = {OURS: _patched_step(setting, model, "F", length)}

    def against_memory(weights: str) -> Result:
        size = cache_bytes + sum(x.nbytes for x in model.layers.state_dict().values())
        matrix = torch.ones(size // 16384, 4096, device=setting.device)
        readers: Contenders = {"sum": lambda _: matrix.sum(), "product": lambda _: linear(matrix[0], matrix)}
        ours, *reading = setting.race({OURS: steps[OURS], **readers}, [token], turns).values()
        figures = {
            "share of the memory's rate": min(reading) / ours,
            "ops dispatched in attention": len(attention_ops(model, lambda: steps[OURS](token))[0]),
        }
        seconds = {OURS: ours, "reading as many bytes": min(reading)}
        return Result(_DECODE, f"{length} tokens, {weights}", seconds, moved_bytes=size, figures=figures)

    yield against_memory("bf16 weights")
    for kind, change in _CHANGES.items():
        changed = twin(stock)  # each kind has its own model, so that it keeps the matrix that it has found
        attention = changed.layers[0].self_attn
        attention.kv_b_proj = change(attention.kv_b_proj)
        steps[kind] = _patched_step(setting, changed, "F", length)
    yield Result(_DECODE, f"{length} tokens, a plain kv_b_proj or another", setting.race(steps, [token], turns))
    for name, module in list(model.layers.named_modules()):
        if type(module) is nn.Linear and not name.endswith(("kv_b_proj", "weights_proj")):
            model.layers.set_submodule(name, _Fp8Linear(module))
    yield against_memory("FP8 weights")
    yield _prompt_linear(setting)


def sharing(setting: Setting) -> Iterator[Result]:
    """Four attention layers, as FSSS and as FFFF."""
    past, chunk = (300, 16) if setting.quick else (200_000, 256)
    stock = glm5(setting, layers=4, intermediate_size=8)
    for layer in stock.layers:
        layer.mlp = nn.Identity()
    models = {OURS: twin(stock), _ALL: twin(stock)}
    indexing = {name: _indexers_seconds(setting, model) for name, model in models.items()}
    steps = {name: _patched_step(setting, models[name], x, past) for name, x in ((OURS, "FSSS"), (_ALL, "FFFF"))}

    for phase, tokens, rounds in (("prefill", chunk, 5), ("decode", 1, 15)):
        turns = Turns(1 if setting.quick else rounds, warm_ups=1)
        times = setting.times(steps, [setting.randn(1, tokens, stock.config.hidden_size)], turns)
        seconds = {name: statistics.median(values) for name, values in times.items()}
        passes = zip(indexing[_ALL][-turns.rounds :], times[_ALL], strict=True)
        share = statistics.median(part / whole for part, whole in passes)
        figures = {"the indexers' share of all Full": share, "ceiling of the speed-up": 1 / (1 - 0.75 * share)}
        shape = f"{tokens} tokens after {past}"
        yield Result(f"four GLM-5 attention layers as FSSS, {phase}", shape, seconds, figures=figures)


def attention_ops(decoder: Any, run: Callable[[], object]) -> list[list[str]]:
    """For each layer, the names of the ops that its attention dispatches during `run`. Views count."""
    log, starts, ends = _OpLog(), [], []
    attentions = [layer.self_attn for layer in decoder.layers]
    handles = [x.register_forward_pre_hook(lambda *_: starts.append(len(log.names))) for x in attentions]
    handles += [x.register_forward_hook(lambda *_: ends.append(len(log.names))) for x in attentions]
    with log:
        run()
    for handle in handles:
        handle.remove()
    return [log.names[start:end] for start, end in zip(starts, ends, strict=True)]


def _patched_step(setting: Setting, model: Any, pattern: str, length: int) -> Callable[[Tensor], Any]:
    patch(model, pattern)
    return partial(advance, model, filled_cache(setting, model, length))


def _indexers_seconds(setting: Setting, model: Any) -> list[float]:
    """A list that gains an entry in each pass of the model: the time spent in its indexers."""
    passes: list[float] = []

    def add(sign: int, *_: Any) -> None:
        passes[-1] += sign * setting.clock()

    model.register_forward_pre_hook(lambda *_: passes.append(0.0))
    for layer in model.layers:
        layer.self_attn.indexer.register_forward_pre_hook(partial(add, -1))
        layer.self_attn.indexer.register_forward_hook(partial(add, 1))
    return passes


def _prompt_linear(setting: Setting) -> Result:
    """The run of tokens that a patched layer takes at a time, through a matrix as large as `q_b_proj`."""
    tokens, inputs, outputs = (32, 256, 256) if setting.quick else (320, 2048, 16384)
    x, weight = setting.randn(tokens, inputs), setting.randn(outputs, inputs)
    wide_x, wide_weight = x.float(), weight.float()
    seconds = setting.race({OURS: lambda _: linear(x, weight), "torch.mm in fp32": lambda _: wide_x @ wide_weight.T})
    return Result("bf16 linear layer", f"{tokens} tokens, {inputs} to {outputs}", seconds, 2 * tokens * weight.numel())


class _Fp8Linear(nn.Module):
    """Random weights in the format of the published FP8 checkpoints."""

    codes: Tensor
    scales: Tensor

    def __init__(self, plain: nn.Linear) -> None:
        super().__init__()
        rows, columns = plain.weight.shape
        self.codes = nn.Buffer(plain.weight.view(torch.uint8)[:, ::2] & 0xBF)  # no NaN, and below 2
        self.scales = nn.Buffer(torch.full((-(-rows // _BLOCK), -(-columns // _BLOCK)), 0.03, device=self.codes.device))

    def forward(self, x: Tensor) -> Tensor:
        weight = QuantizedWeight(self.codes, "e4m3", x.shape[-1], self.scales, (_BLOCK, _BLOCK))
        return quantized_linear(x, weight)


class _OpLog(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.names: list[str] = []

    def __torch_dispatch__(self, func: Any, types: object, args: Any = (), kwargs: Any = None) -> Any:
        self.names.append(func.overloadpacket.__name__)
        return func(*args, **kwargs or {})


def _hooked(module: nn.Module, factor: float | None) -> nn.Module:
    module.register_forward_hook(lambda _, inputs, output: None if factor is None else factor * output)
    return module


def _offloaded(module: nn.Module) -> nn.Module:
    import accelerate

    offloaded: nn.Module = accelerate.cpu_offload(module, next(module.parameters()).device)
    return offloaded


_CHANGES: dict[str, Callable[[nn.Module], nn.Module]] = {
    "a hook that watches": partial(_hooked, factor=None),
    "a hook that scales": partial(_hooked, factor=0.5),
    "a wrapper": nn.Sequential,
}
if importlib.util.find_spec("accelerate"):
    _CHANGES["offloaded"] = _offloaded
