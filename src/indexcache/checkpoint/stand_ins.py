"""The modules that stand in for stock ones whose weights are quantised or streamed. Those weights are frozen."""

import bisect
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn
from torch.nn import functional

from indexcache.checkpoint.store import Expert, Store
from indexcache.checkpoint.stored_weights import StoredWeight, Weight, multiply, values_of

_EXPERT_TOKENS = 4096  # that go through one expert at a time
_FROZEN = (
    "a quantised or streamed weight is frozen, so it cannot be replaced, and an adapter cannot be merged into it; "
    "keep the adapter apart"
)


class _EmptyWeight(Tensor):
    """Tools that edit a weight, as PEFT does to merge an adapter, go through `data`."""

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @property
    def data(self) -> NoReturn:  # type: ignore[override]
        raise ValueError(_FROZEN)


class StoredModule(nn.Module):
    """Its `weight` has no rows, but has the width, the dtype and the device that other code expects of one."""

    sources: list[StoredWeight]  # of a module with a single matrix: its rows, in one part or several
    _is_hf_initialized = True  # or transformers would try to fill it at random

    def __init__(self, store: Store, block: int, like: Tensor) -> None:
        nn.Module.__init__(self)  # a stock class beside this one would allocate its weight
        self.store, self.block = store, block
        self.register_buffer("weight", like, persistent=False)

    @property
    def like(self) -> Tensor:
        """`weight`, as a plain tensor."""
        return vars(self)["_buffers"]["weight"]

    def __getattr__(self, name: str) -> Any:
        found: Any = super().__getattr__(name)
        return found.as_subclass(_EmptyWeight) if name == "weight" else found

    def __setattr__(self, name: str, value: Any) -> None:
        if name == "weight" and value.numel():
            raise ValueError(_FROZEN)
        super().__setattr__(name, value.as_subclass(Tensor) if name == "weight" else value)

    def stored(self) -> dict[str, list[StoredWeight]]:
        """For each parameter of the stock module that it lacks, the matrices whose rows make it up."""
        return {"weight": self.sources}

    def stock_shape(self, matrices: list[StoredWeight]) -> tuple[int, ...]:
        """Of the parameter that these make up."""
        return sum(weight.shape[0] for weight in matrices), matrices[0].shape[1]

    @property
    def is_streamed(self) -> bool:
        return not all(self.store.is_resident(weight) for weights in self.stored().values() for weight in weights)


class StoredLinear(StoredModule, nn.Linear):
    def __init__(self, stock: nn.Linear, parts: list[StoredWeight], store: Store, block: int, like: Tensor) -> None:
        super().__init__(store, block, like)
        self.in_features, self.out_features, self.bias = stock.in_features, stock.out_features, stock.bias
        self.sources = parts
        self._matrix: Tensor | None = None

    def forward(self, input: Tensor) -> Tensor:
        parts = self._fetch()
        if len(parts) == 1:
            return multiply(input, parts[0], self.bias)
        product = torch.cat([multiply(input, part) for part in parts], -1)
        return product if self.bias is None else product + self.bias

    def matrix(self) -> Tensor:
        """[out,in], for latent attention to absorb. It is kept if the weight is resident."""
        matrix, like = self._matrix, self.like
        if matrix is None or (matrix.dtype, matrix.device) != (like.dtype, like.device):
            with torch.inference_mode(False):
                matrix = self._values(like.dtype)
            self._matrix = None if self.is_streamed else matrix
        return matrix

    def as_plain(self, matrix: Tensor) -> nn.Linear:
        """A stock layer, which can be trained. `matrix` is a copy of this one's values."""
        plain = nn.Linear(self.in_features, self.out_features, bias=False, device="meta")
        plain.weight, plain.bias = nn.Parameter(matrix), self.bias
        return plain.train(self.training)

    def _fetch(self) -> list[Weight]:
        return [self.store.fetch(part, self.block, self.like.device) for part in self.sources]

    def _values(self, dtype: torch.dtype) -> Tensor:
        parts = [values_of(part, dtype) for part in self._fetch()]
        return parts[0] if len(parts) == 1 else torch.cat(parts)


class StoredGroupedLinear(StoredLinear):
    """DeepSeek-V4's block-diagonal output projection, for inputs [...,groups,in]."""

    def forward(self, input: Tensor) -> Tensor:
        groups = input.shape[-2]
        matrices = self._values(input.dtype).unflatten(0, (groups, -1))
        by_group = input.reshape(-1, groups, self.in_features).transpose(0, 1)
        return torch.bmm(by_group, matrices.mT).transpose(0, 1).reshape(*input.shape[:-1], -1)


class StoredEmbedding(StoredModule, nn.Embedding):
    """It reads and widens only the rows that it is asked for."""

    def __init__(self, stock: nn.Embedding, parts: list[StoredWeight], store: Store, block: int, like: Tensor) -> None:
        super().__init__(store, block, like)
        vars(self).update({name: getattr(stock, name) for name in nn.Embedding.__constants__})
        self.sources = parts

    def forward(self, input: Tensor) -> Tensor:
        unique, places = input.cpu().unique(return_inverse=True)
        tokens, like = unique.tolist(), self.like
        if tokens and not 0 <= tokens[0] <= tokens[-1] < self.num_embeddings:
            raise IndexError(f"a token id is outside the vocabulary of {self.num_embeddings}")
        rows, first = [like], 0
        for part in self.sources:
            end = first + part.shape[0]
            if own := tokens[bisect.bisect_left(tokens, first) : bisect.bisect_left(tokens, end)]:
                rows.append(values_of(self.store.fetch_rows(part, [x - first for x in own], like.device), like.dtype))
            first = end
        return functional.embedding(places.to(like.device), torch.cat(rows))


class Routed(NamedTuple):
    """The arguments of a layer's experts."""

    hidden: Tensor  # [N,D]
    experts: Tensor  # [N,k]
    shares: Tensor  # [N,k]


class StoredExperts(StoredModule):
    def __init__(self, stock: Any, experts: list[Expert], store: Store, block: int, like: Tensor) -> None:
        super().__init__(store, block, like)
        self.num_experts = len(experts)
        self._experts = experts
        self._gate: Callable[[Tensor], Tensor] = stock._apply_gate  # the family's activation

    def stored(self) -> dict[str, list[StoredWeight]]:
        return {
            "gate_up_proj": [weight for expert in self._experts for weight in expert[:-1]],
            "down_proj": [expert[-1] for expert in self._experts],
        }

    def stock_shape(self, matrices: list[StoredWeight]) -> tuple[int, ...]:
        return self.num_experts, sum(weight.shape[0] for weight in matrices) // self.num_experts, matrices[0].shape[1]

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        return self.run([Routed(hidden_states, top_k_index, top_k_weights)])[0]

    def run(self, calls: Sequence[Routed]) -> list[Tensor]:
        """Reads each expert once for all the calls. A call's result does not depend on the others."""
        choices = [self._choices_by_expert(call) for call in calls]
        chosen = sorted(set().union(*choices))
        sums = [torch.zeros_like(call.hidden, dtype=torch.float32) for call in calls]
        matrices = self.store.each_expert((self._experts[x] for x in chosen), self.block, self.like.device)
        for number, (*gate_up, down) in zip(chosen, matrices, strict=True):
            for call, by_expert, total in zip(calls, choices, sums, strict=True):
                for places in by_expert.get(number, ()):
                    tokens = places // call.experts.shape[1]
                    x = call.hidden.index_select(0, tokens)
                    out = multiply(self._gate(torch.cat([multiply(x, weight) for weight in gate_up], -1)), down)
                    total.index_add_(0, tokens, out * call.shares.flatten()[places, None].float())
        return [total.to(call.hidden.dtype) for call, total in zip(calls, sums, strict=True)]

    def _choices_by_expert(self, call: Routed) -> dict[int, tuple[Tensor, ...]]:
        """For each expert that is chosen, its places in the flattened `call.experts`, in runs."""
        numbers, places = call.experts.flatten().sort(stable=True)
        chosen, counts = numbers.unique_consecutive(return_counts=True)
        by_expert = zip(chosen.tolist(), places.split(counts.tolist()), strict=True)
        return {number: own.split(_EXPERT_TOKENS) for number, own in by_expert if number < self.num_experts}


def stored_modules(model: nn.Module) -> dict[str, StoredModule]:
    return {name: module for name, module in model.named_modules() if isinstance(module, StoredModule)}


def is_streamed(model: nn.Module) -> bool:
    return any(module.is_streamed for module in stored_modules(model).values())


def make_trainable(root: nn.Module) -> None:
    """Replaces the stored linear layers under `root` with stock ones."""
    for name, module in stored_modules(root).items():
        if type(module) is StoredLinear:
            matrix = torch.cat([part.read_values(module.like.dtype) for part in module.sources])
            root.set_submodule(name, module.as_plain(matrix.to(module.like.device)))
            for part in module.sources:
                module.store.forget(part)
