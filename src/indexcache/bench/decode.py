"""A decode step of one GLM-5 layer, against the time that reading its bytes takes; and its bf16 prefill."""

import importlib.util
import itertools
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from indexcache.bench.layers import glm5_model
from indexcache.bench.timing import OURS, Case, Result, Setting
from indexcache.cache.weights import QuantizedWeight
from indexcache.hf.compat import require_transformers
from indexcache.hf.patch import patch
from indexcache.ops.linear import linear
from indexcache.ops.quantized import quantized_linear

_ROUNDS, _BLOCK = 25, 128
_READING = "reading as many bytes"


def cases(setting: Setting) -> list[Case]:
    require_transformers()
    in_bf16 = Setting(setting.device, torch.bfloat16, setting.quick, setting.tokens)
    return [partial(_measure, in_bf16), partial(_prompt_linear, in_bf16)]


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


@torch.no_grad()
def _measure(setting: Setting) -> list[Result]:
    from transformers.initialization import no_init_weights

    with no_init_weights():
        model = glm5_model(setting)
    for weight in model.parameters():
        if weight.dim() == 2:  # drawing 400 million numbers would take longer than all the rest
            weight.copy_(0.02 * setting.randn(weight.shape[1]) * setting.randn(len(weight), 1))
    patch(model)
    layer = _Layer(setting, model, length=96 if setting.quick else setting.tokens or 8192)
    results = [layer.against_memory("bf16 weights"), layer.with_other_kv_b_proj()]
    for name, module in list(model.layers.named_modules()):
        if type(module) is nn.Linear and not name.endswith(("kv_b_proj", "weights_proj")):
            model.layers.set_submodule(name, _Fp8Linear(module))
    return [*results, layer.against_memory("FP8 weights")]


@torch.no_grad()
def _prompt_linear(setting: Setting) -> list[Result]:
    """The run of tokens that a patched layer takes at a time, through a matrix as large as `q_b_proj`."""
    tokens, inputs, outputs = (32, 256, 256) if setting.quick else (320, 2048, 16384)
    x, weight = setting.randn(tokens, inputs), setting.randn(outputs, inputs)
    wide_x, wide_weight = x.float(), weight.float()
    contenders = {OURS: lambda _: linear(x, weight), "torch.mm in fp32": lambda _: wide_x @ wide_weight.T}
    seconds = setting.race(contenders, [None])
    return [
        Result("bf16 linear layer", f"{tokens} tokens, {inputs} to {outputs}", seconds, 2 * tokens * weight.numel())
    ]


class _Layer:
    """A patched model of one layer, with a cache of random tokens."""

    def __init__(self, setting: Setting, model: Any, length: int) -> None:
        from transformers import DynamicCache

        config = model.config
        self._setting, self._model, self._length = setting, model, length
        self._token, self._cache = setting.randn(1, 1, config.hidden_size), DynamicCache(config=config)
        widths = config.kv_lora_rank, config.qk_rope_head_dim
        latent, rope = (setting.randn(1, 1, length, width) for width in widths)
        self._cache.update(latent, rope, 0)
        stored: Any = self._cache.layers[0]
        stored.compressed_states["indexer"] = setting.randn(1, length, config.index_head_dim)
        self._cache_bytes = 2 * (length * config.index_head_dim + min(length, config.index_topk) * sum(widths))

    def step(self) -> object:
        return self._model(inputs_embeds=self._token, cache=self._cache, use_cache=True)

    def against_memory(self, weights: str) -> Result:
        size = self._cache_bytes + sum(x.nbytes for x in self._model.layers.state_dict().values())
        matrix = torch.ones(size // 16384, 4096, device=self._setting.device)
        readers: dict[str, Callable[[], object]] = {"sum": matrix.sum, "product": lambda: linear(matrix[0], matrix)}
        seconds = self._in_turn({OURS: self.step, **readers})
        reading = min(seconds[name] for name in readers)
        figures = {
            "share of the memory's rate": reading / seconds[OURS],
            "ops dispatched in attention": len(attention_ops(self._model, self.step)[0]),
        }
        times = {OURS: seconds[OURS], _READING: reading}
        return Result(
            "GLM-5 layer decode", f"{self._length} tokens, {weights}", times, moved_bytes=size, figures=figures
        )

    def with_other_kv_b_proj(self) -> Result:
        """Each kind has its own model, which shares all weights, so that it keeps the matrix that it has found."""
        steps: dict[str, Callable[[], object]] = {OURS: self.step}
        for kind, change in _CHANGES.items():
            with torch.device("meta"):
                twin = type(self._model)(self._model.config).eval()
            twin.load_state_dict(self._model.state_dict(), assign=True)
            twin.rotary_emb, attention = self._model.rotary_emb, twin.layers[0].self_attn
            attention.kv_b_proj = change(attention.kv_b_proj)
            patch(twin)
            steps[kind] = _Layer(self._setting, twin, self._length).step
        return Result(
            "GLM-5 layer decode", f"{self._length} tokens, a plain kv_b_proj or another", self._in_turn(steps)
        )

    def _in_turn(self, contenders: dict[str, Callable[[], object]]) -> dict[str, float]:
        times: dict[str, list[float]] = {name: [] for name in contenders}
        for _, (name, run) in itertools.product(range(3 if self._setting.quick else _ROUNDS), contenders.items()):
            started = self._setting.clock()
            run()
            times[name].append(self._setting.clock() - started)
        return {name: statistics.median(values[2:]) for name, values in times.items()}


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
