"""Other projects' kernels as contenders, where they are installed."""

import functools
import importlib
import importlib.util
from typing import Any

import torch
from torch import Tensor

from indexcache import ops
from indexcache.bench.harness import Contenders, Setting
from indexcache.bench.random_inputs import PAGE, OpInputs

_MODULES = {
    "cpu": {"vLLM": "vllm"},
    "cuda": {"DeepGEMM": "deep_gemm", "FlashMLA": "flash_mla", "FlashInfer": "flashinfer"},
}


def score_peers(setting: Setting) -> Contenders:
    """Each scores in FP8. For one query, DeepGEMM runs its decode kernel."""

    def vllm(x: OpInputs) -> Tensor:
        rows, keys = len(x.q), len(x.k)
        lengths, table = torch.full((rows,), keys, dtype=torch.int32), x.fp8.block_table.repeat(rows, 1)
        score = _vllm_ops().fp8_paged_mqa_logits_cpu
        return score(x.q_e4m3, x.fp8.pages.flatten(1), x.weights, lengths, table, PAGE, keys)

    def deep_gemm(x: OpInputs) -> Tensor:
        library, rows, keys = importlib.import_module("deep_gemm"), len(x.q), len(x.k)
        if rows > 1:
            starts, ends = (_filled(rows, value, setting.device) for value in (0, keys))
            return library.fp8_mqa_logits(x.q_e4m3, x.k_e4m3, x.weights, starts, ends, clean_logits=False)
        lengths, pages = _filled(1, keys, setting.device)[None], x.fp8.pages[:, :, None]
        inputs = x.q_e4m3[None], pages, x.weights, lengths, x.fp8.block_table
        return library.fp8_paged_mqa_logits(*inputs, schedule(keys), keys, clean_logits=False)

    @functools.cache
    def schedule(keys: int) -> Tensor:
        """An engine makes it once for all of a step's layers."""
        library, lengths = importlib.import_module("deep_gemm"), _filled(1, keys, setting.device)[None]
        return library.get_paged_mqa_logits_metadata(lengths, PAGE, library.get_num_sms())

    return _installed(setting, {"vLLM": vllm, "DeepGEMM": deep_gemm})


def select_peers(setting: Setting, top_k: int) -> Contenders:
    """vLLM's CPU build selects with torch. DeepGEMM has no top-k, and is given ours, since torch's would slow it."""
    scorers = score_peers(setting)
    peers: Contenders = {}
    if "vLLM" in scorers:
        peers["vLLM"] = lambda x: scorers["vLLM"](x).topk(top_k, sorted=False).indices
    if "DeepGEMM" in scorers:
        peers["DeepGEMM + our top-k"] = lambda x: ops.topk(scorers["DeepGEMM"](x), top_k)
    return peers


def topk_peers(setting: Setting, top_k: int) -> Contenders:
    def vllm(x: Tensor) -> Tensor:
        rows, keys = x.shape
        lengths, out = torch.full((rows,), keys, dtype=torch.int32), torch.empty(rows, top_k, dtype=torch.int32)
        one_page = torch.zeros(rows, 1, dtype=torch.int32)
        _vllm_ops().topk_transform_512_cpu(x, lengths, one_page, out, keys, None)
        return out

    peers: Contenders = {"FlashInfer": lambda x: importlib.import_module("flashinfer").top_k(x, top_k)[1]}
    return _installed(setting, peers | ({"vLLM": vllm} if top_k == 512 else {}))


def attention_peers(setting: Setting, size: int, scale: float) -> Contenders:
    def vllm(x: OpInputs) -> Tensor:
        out, pages, slots = torch.empty_like(x.q), x.fp8.pages.flatten(1), x.slots.long()
        no_sink = torch.full(x.q.shape[1:2], -torch.inf)
        window, selected = slots[:, :128].contiguous(), slots[:, 128:].contiguous()
        _vllm_ops().flash_mla_with_kvcache_cpu(out, x.q, pages, window, PAGE, pages, selected, PAGE, no_sink, scale)
        return out

    def flash_mla(x: OpInputs) -> Tensor:
        """For one query, its decode kernel, which reads only FP8 pages."""
        library = importlib.import_module("flash_mla")
        if len(x.q) > 1:
            return library.flash_mla_sparse_fwd(x.q, x.k[:, None], x.indices[:, None], scale, 512)[0]
        options = {"softmax_scale": scale, "is_fp8_kvcache": True, "indices": x.slots[None]}
        pages = x.fp8.pages[:, :, None]
        return library.flash_mla_with_kvcache(x.q[None], pages, None, None, 512, schedule(), **options)[0][0]

    @functools.cache
    def schedule() -> Any:
        """FlashMLA fills it at the first call, and an engine keeps it for a step's other layers."""
        return importlib.import_module("flash_mla").get_mla_metadata()[0]

    return _installed(setting, {"FlashMLA": flash_mla, **({"vLLM": vllm} if size == 512 else {})})


def _installed(setting: Setting, peers: Contenders) -> Contenders:
    modules = _MODULES.get(setting.device.type, {})
    return {name: run for name, run in peers.items() if name in modules and importlib.util.find_spec(modules[name])}


@functools.cache
def _filled(count: int, value: int, device: torch.device) -> Tensor:
    return torch.full((count,), value, dtype=torch.int32, device=device)


@functools.cache
def _vllm_ops() -> Any:
    importlib.import_module("vllm.platforms").current_platform.import_kernels()  # the build for this CPU
    return torch.ops._C
