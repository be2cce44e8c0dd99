"""Checking that a checkpoint's tensors are the model's: by their names, which an index lists, and then by shape."""

import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import Any

from torch import nn

from indexcache.checkpoint.names import TABLE_SHARD, Place, splits_weights
from indexcache.checkpoint.stored_weights import StoredWeight

Sources = dict[str, list[tuple[Place, StoredWeight]]]  # by the model's name for what they make up, in order


def require_none_missing(model: Any, places: Mapping[str, Place], source: object) -> None:
    """An indexer may be missing; `patch` decides whether it is needed."""
    state = model.state_dict(keep_vars=True)
    stacks = Counter((place.target, place.parts) for place in places.values() if place.expert is not None)
    for (name, parts), found in stacks.items():
        if found != (count := len(state[name]) * parts):
            raise ValueError(f"{source} has {found} of the {count} matrices that make up {name}")
    if not splits_weights(model):
        present = {id(state[place.target]) for place in places.values()}  # a tied weight is stored once
        optional = model._keys_to_ignore_on_load_missing or ()
        absent = (name for name, tensor in state.items() if id(tensor) not in present)
        refuse_missing((name for name in absent if not any(re.search(x, name) for x in optional)), source)


def refuse_missing(names: Iterable[str], source: object) -> None:
    if needed := sorted(name for name in names if ".indexer." not in name):
        raise ValueError(f"{source} lacks {len(needed)} of its weights, among them {needed[0]}")


def require_none_left_over(model: nn.Module, places: Mapping[str, Place], names: Iterable[str], source: object) -> None:
    """A tensor that lies with a layer's matrix, and that nothing reads, would have changed what the layer computes."""
    kinds = (nn.Linear, nn.Embedding)
    layers = {name for name, x in model.named_modules() if isinstance(x, kinds) or name.endswith(".experts")}
    owners = {_parent(TABLE_SHARD.sub("", name)) for name, place in places.items() if _parent(place.target) in layers}
    for name in names:
        if name not in places and owners & {_parent(name), _parent(_parent(name))}:
            raise ValueError(f"{source} holds {name}, for which neither its config nor its quantisation has a place")


def find_sources(model: nn.Module, places: Mapping[str, Place], weights: Mapping[str, StoredWeight]) -> Sources:
    """Raises if a weight has the wrong shape."""
    state = model.state_dict(keep_vars=True)
    sources: Sources = defaultdict(list)
    for name, place in sorted(places.items(), key=lambda item: (item[1].expert or 0, item[1].part)):
        weight, target = weights[name], state[place.target]
        shape = target.shape if place.expert is None else (target.shape[1] // place.parts, target.shape[2])
        if not place.is_converted and weight.shape != tuple(shape):
            raise ValueError(
                f"{weight.main.path} holds {name} as {list(weight.shape)}, but the config makes it {list(shape)}"
            )
        sources[place.target].append((place, weight))

    for name, found in sources.items():
        if found[0][0].is_joined:
            _require_all_rows(name, tuple(state[name].shape), [weight for _, weight in found])
    for name, target in state.items():  # a tied weight is stored once
        if name not in sources and (twin := next((x for x in sources if state[x] is target), None)):
            sources[name] = sources[twin]
    return dict(sources)


def _require_all_rows(name: str, shape: tuple[int, ...], parts: list[StoredWeight]) -> None:
    if sum(part.shape[0] for part in parts) != shape[0] or any(part.shape[1:] != shape[1:] for part in parts):
        folder = parts[0].main.path.parent
        raise ValueError(f"{folder} has {len(parts)} parts of {name}, which do not make up the config's {list(shape)}")


def _parent(name: str) -> str:
    return name.rpartition(".")[0]
