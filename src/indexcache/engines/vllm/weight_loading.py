"""A DSA model's weights: which module each of a checkpoint's tensors goes to, and whether all of them have come."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from vllm.distributed import get_tensor_model_parallel_rank, get_tensor_model_parallel_world_size
from vllm.model_executor.layers import linear as vllm_linear
from vllm.model_executor.model_loader.reload.layerwise import get_layerwise_info

from indexcache.checkpoint.schemes import is_of_activations, scheme_of
from indexcache.engines.vllm import settings
from indexcache.engines.vllm.inventory import Inventory
from indexcache.engines.vllm.stored import Context, ShardedLinear, Split, Stored

NamedTensors = Iterable[tuple[str, Tensor]]
Projection = Callable[[Tensor], Tensor]

_S = TypeVar("_S", bound=Stored)
_MATRICES = (".weight", "_packed", "w13_weight", "w2_weight")  # how the names of vLLM's end


class Weights:
    def __init__(self, vllm_config: Any) -> None:
        model = vllm_config.model_config
        scheme = scheme_of(getattr(model.hf_config, "quantization_config", None))
        self.context = Context(scheme, Path(model.model), model.dtype, torch.get_default_device())
        self.uses_our_layers = settings.uses_our_layers(vllm_config)
        self._quant_config = vllm_config.quant_config
        self._is_dummy = vllm_config.load_config.load_format == "dummy"
        self._by_name: dict[str, Stored] = {}
        self._changed: dict[str, Stored] = {}  # since they were prepared
        self._awaited: set[str] = set()  # the names of vLLM's matrices that have not come yet
        has_all_experts = not vllm_config.parallel_config.enable_expert_parallel  # or a rank may read only its own
        self._inventory = Inventory(has_all_experts * (getattr(model.hf_config, "n_routed_experts", 0) or 0))
        self._stale_heads: list[Any] = []
        self._has_started = False

    # Building the model.

    def add(self, module: _S) -> _S:
        self._by_name[module.name] = self._changed[module.name] = module
        if self._is_dummy:
            module.fill_at_random()
        return module

    def split(self, axis: int | None) -> Split:
        """This rank's part along an axis, or the whole for None."""
        if axis is None:
            return Split()
        return Split(axis, get_tensor_model_parallel_rank(), get_tensor_model_parallel_world_size())

    def linear(
        self, name: str, shape: tuple[int, int], *, axis: int | None = None, bias: bool = False
    ) -> ShardedLinear:
        """`shape` is [out,in], and ranks divide `axis`."""
        return self.add(ShardedLinear(name, self.context, shape, self.split(axis), bias=bias))

    def projection(self, name: str, shape: tuple[int, int], *, axis: int | None, bias: bool = False) -> Projection:
        """As `linear`, but vLLM's where it has the kernels."""
        if self.uses_our_layers:
            return self.linear(name, shape, axis=axis, bias=bias)
        options = {"bias": bias, "quant_config": self._quant_config, "prefix": name, "return_bias": False}
        if axis == 1:
            layer = vllm_linear.RowParallelLinear(shape[1], shape[0], **options)
            layer.reduce_results = False  # as an argument, it would forbid the bias, which only rank 0 adds
            return layer
        kind = vllm_linear.ReplicatedLinear if axis is None else vllm_linear.ColumnParallelLinear
        return kind(shape[1], shape[0], **options)

    # Filling it.

    def require(self, model: nn.Module) -> None:
        """vLLM does not miss a matrix of its own, such as the output head, and would serve what the memory held."""
        if not self._is_dummy:
            self._awaited = {name for name, _ in model.named_parameters() if name.endswith(_MATRICES)}

    def load(self, model: nn.Module, tensors: NamedTensors, load_rest: Callable[[NamedTensors], set[str]]) -> set[str]:
        """Any of the checkpoint's tensors. `load_rest` is vLLM's loader, for those that are not ours."""
        # For the length of its own reload, vLLM puts the parameters back as they were before it packed them.
        is_direct_update = self._has_started and not get_layerwise_info(model).can_load()
        if self._has_started and not self.uses_our_layers:
            self._check_update_of_vllms_layers(is_direct_update)
        taken: set[str] = set()
        loaded = load_rest(self._take_ours(tensors, taken))
        if is_direct_update:  # on a CPU, vLLM multiplies by a packed copy of the output head
            heads = (name.removesuffix(".weight") for name in loaded if name.endswith("head.weight"))
            self._stale_heads += map(model.get_submodule, heads)
        self._awaited -= loaded
        return loaded | taken

    def prepare(self) -> None:
        """Before a forward pass: catches up with the tensors that have come since the last."""
        if not self._has_started:
            if lacking := next(self._inventory.missing(), None) or min(self._awaited, default=None):
                raise ValueError(_lacks(lacking))
            self._has_started = True
        while self._stale_heads:
            head = self._stale_heads.pop()
            head.quant_method.process_weights_after_loading(head)
        for name, module in list(self._changed.items()):
            if missing := module.missing():
                raise ValueError(_lacks(missing[0]))
            module.prepare()
            del self._changed[name]

    def _check_update_of_vllms_layers(self, is_direct: bool) -> None:
        if self.context.device.type == "cpu":  # even its own reload leaves experts unpacked, and then misreads them
            raise ValueError(f"vLLM's CPU layers cannot be updated; start with {settings.LAYERS_SWITCH}=indexcache")
        if is_direct and self._quant_config is not None:
            raise ValueError("vLLM has repacked this model's weights, so update them with reload_weights")

    def _take_ours(self, tensors: NamedTensors, taken: set[str]) -> Iterator[tuple[str, Tensor]]:
        for name, tensor in tensors:
            module_name, _, role = name.rpartition(".")
            if (module := self._by_name.get(module_name)) is not None:
                module.receive(role, tensor)
                self._changed[module_name] = module
                taken.add(name)
            elif self.uses_our_layers and is_of_activations(name):
                continue  # such as the KV cache's scales, for which none of vLLM's modules is left
            elif ".indexer." not in name:  # any other indexer is a Shared layer's, or another stage's
                if not self.uses_our_layers:
                    self._inventory.note(module_name, role, tensor)
                yield name, tensor


def _lacks(name: str) -> str:
    if ".indexer." not in name:
        return f"the checkpoint lacks {name}"
    return f"layer {name.split('.')[2]} cannot be Full: the checkpoint lacks {name}; make it S"
