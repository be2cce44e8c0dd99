"""The one way to watch or steer a forward pass. Record, replay, distillation and the benchmark are all hooks."""

from torch import Tensor

from indexcache.attention.call import AttentionCall
from indexcache.attention.indexing import Indexing


class Hook:
    """Serves one forward pass. This class changes nothing, and a subclass overrides the steps that concern it."""

    trains_indexers = False  # indices have no gradient, so otherwise an indexer's keys keep no graph

    def select(self, indexing: Indexing) -> Tensor:
        """Makes a Full layer's selection. Gradient checkpointing may ask again after `finish`."""
        return indexing.run()

    def attend(self, call: AttentionCall) -> Tensor:
        """Attends, for each run of tokens of each patched layer."""
        return call.run()[0]

    def finish(self) -> None:
        """Called when the whole pass has succeeded."""
