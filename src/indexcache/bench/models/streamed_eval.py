"""`eval` over GLM-5's MoE layers in block FP8, streamed from shards that are several times the memory limit."""

import json
import math
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import psutil
import torch
from torch import Tensor

from indexcache import load
from indexcache.bench.harness import MM, OURS, Result, Setting
from indexcache.bench.memory import peak_memory
from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.sweep.run import DEFAULT_MEMORY
from indexcache.calibrate.text_loss import evaluate_pattern
from indexcache.checkpoint.bulk import BulkReader
from indexcache.checkpoint.pretrained import empty_model, load_config
from indexcache.checkpoint.shards import INDEX_FILE, read_entries, write_shard
from indexcache.checkpoint.stand_ins import stored_modules

_LAYERS = 2
_BLOCK = 128
_MAX_MEMORY = 2 << 30
_DISK_BYTES = 21 << 30
_QUICK = {"hidden_size": 256, "moe_intermediate_size": 64, "q_lora_rank": 64, "index_topk": 32, "n_routed_experts": 16}


def streaming(setting: Setting) -> Iterator[Result]:
    with tempfile.TemporaryDirectory(prefix="indexcache-bench-") as name:
        folder = Path(name)
        if not setting.quick and shutil.disk_usage(folder).free < _DISK_BYTES:
            yield Result("streamed eval", "", skipped={OURS: f"needs {_DISK_BYTES >> 30} GiB in {folder.parent}"})
        else:
            _write_checkpoint(folder, setting.quick)
            yield from _evaluate(setting, folder)


def _evaluate(setting: Setting, folder: Path) -> Iterator[Result]:
    """A window that is bound by reading, and one that is bound by multiplying."""
    limit = 0 if setting.quick else _MAX_MEMORY
    model = CalibrationModel(load(folder, dtype=setting.dtype, device=setting.device, max_memory=limit))
    store = next(iter(stored_modules(model.model).values())).store
    read_rate = _read_rate(setting, folder, store.reader)
    product, product_flops = setting.matmul()
    for length in (48, 96) if setting.quick else (256, setting.tokens or 8192):
        tokens = torch.randint(model.config.vocab_size, (1, length))
        _evict(folder)
        resident, read_before = psutil.Process().memory_info().rss, store.bytes_read
        with peak_memory(setting.device) as peak:
            seconds = evaluate_pattern(model, "F" * _LAYERS, [tokens], DEFAULT_MEMORY).seconds
        read, flops = store.bytes_read - read_before, _flops(model.config, length)
        mm_rate = product_flops / setting.race({MM: product})[MM]
        figures = {
            "GiB read": read / 2**30,
            "seconds to read them alone": read / read_rate,
            "seconds to multiply alone": flops / mm_rate,
            "of the greater": seconds / max(read / read_rate, flops / mm_rate),
            "GiB in the process at most": (resident + peak.bytes) / 2**30,
        }
        shape = f"{_LAYERS} GLM-5 MoE layers in FP8, {length} tokens, at most {limit >> 30} GiB of weights"
        yield Result("streamed eval", shape, {OURS: seconds}, flops, read, mm_rate, figures=figures)


def _write_checkpoint(folder: Path, quick: bool) -> None:
    """A small vocabulary keeps the head's product, which is an easy one, out of the figures."""
    keys: dict[str, Any] = {"model_type": "glm_moe_dsa", "num_hidden_layers": _LAYERS, "first_k_dense_replace": 0}
    keys["vocab_size"] = 4096
    keys["quantization_config"] = {"quant_method": "fp8", "weight_block_size": [_BLOCK, _BLOCK]}
    (folder / "config.json").write_text(json.dumps(keys | (_QUICK if quick else {})))

    weight_map: dict[str, str] = {}
    for number, (name, blank) in enumerate(empty_model(load_config(str(folder)), torch.bfloat16).state_dict().items()):
        tensors, file = _stored(name, blank.shape), f"model-{number:05d}.safetensors"
        write_shard(folder / file, tensors)
        weight_map |= dict.fromkeys(tensors, file)
    (folder / INDEX_FILE).write_text(json.dumps({"weight_map": weight_map}))


def _stored(name: str, shape: torch.Size) -> dict[str, Tensor]:
    """The published tensors for one of the model's. Its experts are all alike, which changes no time."""
    if len(shape) == 1:
        return {name: torch.zeros(shape) if name.endswith("bias") else torch.ones(shape)}
    if "embed" in name:
        return {name: torch.randn(shape).bfloat16()}
    if any(word in name for word in ("lm_head", "gate.weight", "weights_proj")):
        return {name: (0.02 * torch.randn(shape)).bfloat16()}

    names, (*_, rows, columns) = [name], shape
    if len(shape) == 3:
        stem, _, stack = name.rpartition(".")
        parts = ["gate_proj", "up_proj"] if stack == "gate_up_proj" else [stack]
        names, rows = [f"{stem}.{n}.{part}.weight" for n in range(shape[0]) for part in parts], rows // len(parts)
    codes = torch.randn(rows, columns).to(torch.float8_e4m3fn)
    scales = torch.full((math.ceil(rows / _BLOCK), math.ceil(columns / _BLOCK)), 0.01)
    return {each + suffix: x for each in names for suffix, x in (("", codes), ("_scale_inv", scales))}


def _flops(config: Any, length: int) -> float:
    """Of the linear layers, the indexer's scores and attention."""
    hidden, heads, latent = config.hidden_size, config.num_attention_heads, config.kv_lora_rank
    row, index_width = latent + config.qk_rope_head_dim, config.index_n_heads * config.index_head_dim
    query_width = heads * (config.qk_nope_head_dim + config.qk_rope_head_dim)
    weights = hidden * (config.q_lora_rank + row + heads * config.v_head_dim) + config.q_lora_rank * query_width
    weights += heads * latent * (config.qk_nope_head_dim + config.v_head_dim)
    weights += 3 * hidden * config.moe_intermediate_size * (config.num_experts_per_tok + 1)
    attended = sum(min(seen, config.index_topk) for seen in range(1, length + 1))
    scored = sum(seen + config.q_lora_rank for seen in range(config.index_topk + 1, length + 1))
    return 2.0 * _LAYERS * (length * weights + attended * heads * (row + latent) + scored * index_width)


def _read_rate(setting: Setting, folder: Path, reader: BulkReader) -> float:
    """Bytes a second from the disk, with the tensors read in turn as the model reads them, and nothing else to do."""
    entries = read_entries(folder).values()
    _evict(folder)
    started = setting.clock()
    return sum(reader.read(entry, recycle=True).nbytes for entry in entries) / (setting.clock() - started)


def _evict(folder: Path) -> None:
    """From the system's file cache, where it allows that."""
    for path in folder.glob("*.safetensors") if hasattr(os, "posix_fadvise") else ():
        with path.open("rb") as file:
            os.fsync(file.fileno())
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
