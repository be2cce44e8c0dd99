"""What a checkpoint lacks for vLLM's own layers, which fuse several tensors into one and count any of them as all."""

import re
from collections.abc import Iterator

from torch import Tensor

from indexcache.engines.vllm.stored import CODES, SCALES, is_plain

_MLP = ("gate_proj", "up_proj", "down_proj")
_EXPERT = re.compile(r"(.*\.experts)\.\d+")


class Inventory:
    def __init__(self, experts: int) -> None:
        """`experts` is how many each mixture must have."""
        self._experts = experts
        self._is_quantised: dict[str, bool] = {}  # by the modules whose matrices have come
        self._scaled: set[str] = set()

    def note(self, module: str, role: str, tensor: Tensor) -> None:
        if role in CODES:
            self._is_quantised[module] = not is_plain(tensor)
        elif role in SCALES:
            self._scaled.add(module)

    def missing(self) -> Iterator[str]:
        """Judged from what has come: codes need scales, a projection its MLP, and an expert its mixture."""
        for module, is_quantised in self._is_quantised.items():
            if is_quantised and module not in self._scaled:
                yield f"the scales of {module}.weight"
        mlps = {module.rpartition(".")[0] for module in self._is_quantised if module.endswith(_MLP)}
        mixtures = {found[1] for found in map(_EXPERT.fullmatch, mlps) if found}
        mlps |= {f"{mixture}.{number}" for mixture in mixtures for number in range(self._experts)}
        for mlp in sorted(mlps):
            yield from (f"{mlp}.{name}.weight" for name in _MLP if f"{mlp}.{name}" not in self._is_quantised)
