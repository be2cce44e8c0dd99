"""From a checkpoint's names for its weights to the model's, by transformers' own table of conversions."""

import re
from collections.abc import Iterable
from typing import NamedTuple

from torch import Tensor

from indexcache.protocols import LanguageModel

TABLE_SHARD = re.compile(r"\.shard_(\d+)(?=\.weight)")  # in the name of one part of a large embedding

_EXPERT = re.compile(r"\bexperts\.(\d+)\.")
_STACKING = (["MergeModulelist"], ["MergeModulelist", "Concatenate"])


class Place(NamedTuple):
    """Where a stored weight goes."""

    target: str  # in the model's state dict
    # Experts are stored one by one, and the model stacks them, with each one's gate above its up projection.
    expert: int | None = None
    part: int = 0
    parts: int = 1
    is_converted: bool = False  # whether transformers rearranges it in some other way
    is_joined: bool = False  # that way is to put the rows of the parts one under another

    def within(self, target: Tensor) -> Tensor:
        """A view of this weight's share of the model's tensor."""
        return target if self.expert is None else target[self.expert].chunk(self.parts)[self.part]


def find_places(model: LanguageModel, names: Iterable[str]) -> dict[str, Place]:
    """For a model with stock modules. Weights that it has no use for, such as an MTP layer's, are left out."""
    from transformers.conversion_mapping import get_model_conversion_mapping
    from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

    conversions, state = get_model_conversion_mapping(model), model.state_dict()
    renamings = [x for x in conversions if isinstance(x, WeightRenaming)]
    converters = [x for x in conversions if isinstance(x, WeightConverter)]
    converter_of = {pattern: converter for converter in converters for pattern in converter.source_patterns}

    places = {}
    for name in names:
        target, pattern = rename_source_key(name, renamings, converters, model.base_model_prefix, state)
        if target not in state:
            if name in state:
                places[name] = Place(name)
        elif pattern is None:
            places[name] = Place(target)
        else:
            converter, expert = converter_of[pattern], _EXPERT.search(name)
            patterns, steps = converter.source_patterns, [type(step).__name__ for step in converter.operations]
            if expert and steps in _STACKING:
                places[name] = Place(target, int(expert[1]), part=patterns.index(pattern), parts=len(patterns))
            elif steps == ["Concatenate"] and vars(converter.operations[0])["dim"] == 0:
                part = int(shard[1]) if (shard := TABLE_SHARD.search(name)) else patterns.index(pattern)
                places[name] = Place(target, part=part, is_converted=True, is_joined=True)
            else:
                places[name] = Place(target, is_converted=True)
    return places


def splits_weights(model: LanguageModel) -> bool:
    """Whether a stored weight may make several of the model's, of which its place names only the first."""
    from transformers.conversion_mapping import get_model_conversion_mapping

    return any(len(conversion.target_patterns) > 1 for conversion in get_model_conversion_mapping(model))
