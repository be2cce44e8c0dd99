"""Building a model from shards that are quantised or too big.

The stock model is made without weights. Its linear layers, experts and embeddings are replaced where they are quantised
or do not fit, and transformers then loads the rest as it would have.
"""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from indexcache.checkpoint import accounting, budget
from indexcache.checkpoint.accounting import Sources
from indexcache.checkpoint.budget import Kind, Need
from indexcache.checkpoint.bulk import BulkReader
from indexcache.checkpoint.names import Place, find_places
from indexcache.checkpoint.schemes import is_of_activations
from indexcache.checkpoint.stand_ins import StoredEmbedding, StoredExperts, StoredGroupedLinear, StoredLinear
from indexcache.checkpoint.store import Store
from indexcache.checkpoint.stored_weights import StoredWeight, on_device
from indexcache.progress import bar

_EXPERT_PARAMETERS = ["gate_up_proj", "down_proj"]
_LAYER = re.compile(r".*?\blayers\.\d+")


@dataclass
class _Candidate:
    """A module that can be replaced."""

    name: str
    stock: Any
    kind: Kind
    dtype: torch.dtype
    matrices: list[list[StoredWeight]]  # of each expert; another module is like one expert, with its matrix in parts
    block: int = 0

    @property
    def weights(self) -> list[StoredWeight]:
        return [weight for expert in self.matrices for weight in expert]

    @property
    def is_quantized(self) -> bool:
        return any(weight.is_quantized for weight in self.weights)

    @property
    def need(self) -> Need:
        stored = sum(weight.nbytes for weight in self.weights)
        widened = sum(math.prod(weight.shape) for weight in self.weights) * self.dtype.itemsize
        return budget.need_of(
            self.name,
            self.kind,
            self.block,
            stored,
            widened,
            experts=len(self.matrices),
            is_quantized=self.is_quantized,
        )


def assemble(
    model: Any, weights: Mapping[str, StoredWeight], dtype: torch.dtype, device: torch.device, max_memory: float
) -> set[str]:
    """Fills a model that is on the meta device. Returns the names of the weights that the checkpoint lacks."""
    places = find_places(model, weights)
    weights = {name: x for name, x in weights.items() if name in places or not is_of_activations(name)}
    accounting.require_none_missing(model, places, model.name_or_path)
    accounting.require_none_left_over(model, places, weights, model.name_or_path)
    candidates = _find_candidates(model, accounting.find_sources(model, places, weights), dtype)
    needs = [candidate.need for candidate in candidates]
    resident, holds_experts = budget.divide(max_memory, fixed_bytes(model, [x.stock for x in candidates]), needs)

    streamed = [x for x, stays in zip(candidates, resident, strict=True) if not stays]
    tied = {weight for candidate in streamed for weight in candidate.weights}  # a head streams with its embedding
    streamed = [x for x in candidates if x.weights[0] in tied]
    kept = [x for x in candidates if x.is_quantized and x.weights[0] not in tied]
    replaced = _put_in_stand_ins(model, streamed, kept, device, holds_experts)
    # transformers reads none of those that have no place, and reports the ones that it does not expect.
    rest = {
        name: _Unread(x) for name, x in weights.items() if name not in places or places[name].target not in replaced
    }
    return _load_rest(model, rest, dtype, device)


def fixed_bytes(model: nn.Module, streamable: list[nn.Module]) -> int:
    """Of the weights that are always resident, as if all were fp32, which the largest of them are."""
    matrices = {id(weight) for module in streamable for weight in module.parameters() if weight.dim() > 1}
    return sum(4 * weight.numel() for weight in model.parameters() if id(weight) not in matrices)


def _find_candidates(model: Any, sources: Sources, dtype: torch.dtype) -> list[_Candidate]:
    candidates: list[_Candidate] = []
    blocks: dict[str, int] = {}
    exceptions = model._get_dtype_plan(dtype)
    for name, module in model.named_modules():
        kind = kind_of(name, module)
        targets = [f"{name}.{x}" for x in (_EXPERT_PARAMETERS if kind == Kind.EXPERTS else ["weight"])]
        if kind is None or not all(x in sources and _can_stay_stored(sources[x][0][0], kind) for x in targets):
            continue
        if kind == Kind.EXPERTS:
            matrices = _by_expert([sources[target] for target in targets], len(module.down_proj))
        else:
            matrices = [[weight for _, weight in sources[targets[0]]]]
        own_dtype = next((x for part, x in exceptions.items() if re.search(part, targets[0])), None)
        block = blocks.setdefault(layer[0] if (layer := _LAYER.match(name)) else name, len(blocks))
        candidate = _Candidate(name, module, kind, own_dtype or next(module.parameters()).dtype, matrices, block)
        if kind != Kind.EMBEDDING or all(weight.has_separate_rows for weight in candidate.weights):
            candidates.append(candidate)
    return candidates


def _can_stay_stored(place: Place, kind: Kind) -> bool:
    return not place.is_converted or (place.is_joined and kind != Kind.EXPERTS)


def kind_of(name: str, module: nn.Module) -> Kind | None:
    if name.endswith(".dt_proj"):  # Mamba reads this one's weight, and never calls it
        return None
    if type(module) is nn.Linear or _is_grouped_linear(module):
        return Kind.INDEXER if ".indexer." in name else Kind.LINEAR
    if type(module) is nn.Embedding:
        return Kind.EMBEDDING
    is_stack = [name for name, _ in module.named_parameters(recurse=False)] == _EXPERT_PARAMETERS
    is_plain = getattr(module, "has_gate", False) and not (module.is_transposed or module.has_post_expert_norm)
    return Kind.EXPERTS if is_stack and is_plain else None


def _is_grouped_linear(module: nn.Module) -> bool:
    return isinstance(module, nn.Linear) and hasattr(module, "n_groups")


def _by_expert(stacks: list[list[tuple[Place, StoredWeight]]], count: int) -> list[list[StoredWeight]]:
    experts: list[list[StoredWeight]] = [[] for _ in range(count)]
    for place, weight in (pair for stack in stacks for pair in stack):
        if place.expert is not None:
            experts[place.expert].append(weight)
            continue
        for number, expert in enumerate(experts):  # the checkpoint stacks them too
            expert.append(weight.at(number))
    return experts


def _put_in_stand_ins(
    model: Any, streamed: list[_Candidate], kept: list[_Candidate], device: torch.device, holds_experts: bool
) -> set[str]:
    """Returns the names that the state dict has lost."""
    blocks: list[list[StoredWeight]] = [[] for _ in range(1 + max((x.block for x in streamed + kept), default=0))]
    for candidate in streamed:
        if candidate.kind in (Kind.INDEXER, Kind.LINEAR):
            blocks[candidate.block] += candidate.weights
    to_read = [weight for candidate in kept for weight in candidate.weights]
    resident = {weight: on_device(weight.read(), device) for weight in bar(to_read, "Loading", "matrix")}
    reader = BulkReader(sum(weight.nbytes for candidate in streamed for weight in candidate.weights))
    store, before = Store(blocks, resident, reader, holds_experts), set(model.state_dict())

    for candidate in streamed + kept:
        stock, width = candidate.stock, candidate.weights[0].shape[-1]
        like = torch.empty(0, width, dtype=candidate.dtype, device=device)
        if candidate.kind == Kind.EXPERTS:
            module: nn.Module = StoredExperts(stock, [*candidate.matrices], store, candidate.block, like)
        else:
            linear = StoredGroupedLinear if _is_grouped_linear(stock) else StoredLinear
            stand_in = StoredEmbedding if candidate.kind == Kind.EMBEDDING else linear
            module = stand_in(stock, candidate.weights, store, candidate.block, like)
        model.set_submodule(candidate.name, module)
    replaced = before - set(model.state_dict())
    model.all_tied_weights_keys = {a: b for a, b in model.all_tied_weights_keys.items() if not {a, b} & replaced}
    return replaced


class _Unread:
    """What transformers takes for a slice of a safetensors file."""

    def __init__(self, weight: StoredWeight) -> None:
        self._weight = weight

    def __getitem__(self, everything: object) -> Tensor:
        return self._weight.read_values()


def _load_rest(model: Any, weights: Mapping[str, _Unread], dtype: torch.dtype, device: torch.device) -> set[str]:
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import convert_and_load_state_dict_in_model
    from transformers.modeling_utils import LoadStateDictConfig

    options = LoadStateDictConfig(
        pretrained_model_name_or_path=model.name_or_path,
        device_map={"": device},
        dtype=dtype,
        dtype_plan=model._get_dtype_plan(dtype),
        weight_mapping=get_model_conversion_mapping(model),  # type: ignore[arg-type]
    )
    report, _ = convert_and_load_state_dict_in_model(model, dict(weights), options)
    return model._finalize_model_loading(model, options, report).missing_keys
