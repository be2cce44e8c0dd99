"""The attention weights that an indexer learns from. The op is internal."""

from typing import NamedTuple

import torch
from torch import Tensor

from indexcache import backends
from indexcache.backends import cpu_backward, gradients
from indexcache.backends.gates import Work
from indexcache.backends.interface import Attention
from indexcache.cache.keys import Keys
from indexcache.ops import arguments, shapes
from indexcache.ops.attention import SparseAttention
from indexcache.ops.library import op

_INPUTS = "Tensor q, Tensor kv, Tensor indices, float scale, Tensor? sink"


def attention_weights(
    q: Tensor, kv: Tensor, indices: Tensor, scale: float, *, sink: Tensor | None = None, backend: str | None = None
) -> Tensor:
    """The mean over heads of each head's softmax over the listed keys: fp32, in the shape of `indices`.

    The arguments are those of `sparse_attention`. With a list for each group, [B,T,G,K], the mean is over that group's
    heads. An index outside [0, S) gets 0. A `sink` takes its share, so that a row adds up to less than 1.
    The result has no gradient. Its C++ kernel is behind the gate `cpu.backward`, and other back ends use PyTorch.

    >>> q, kv = torch.zeros(1, 4, 8), torch.ones(3, 8)
    >>> attention_weights(q, kv, torch.tensor([[0, 2, -1]]), 1.0)
    tensor([[0.5000, 0.5000, 0.0000]])
    """
    arguments.tensors(q=q, kv=kv, indices=indices)
    if sink is not None:
        arguments.tensors(sink=sink)
        sink = sink.detach()
    scale, backend = arguments.real("scale", scale), arguments.choice("backend", backend)
    return torch.ops.indexcache.attention_weights.default(q.detach(), kv.detach(), indices, scale, sink, backend)


@op(f"attention_weights({_INPUTS}, str? backend) -> Tensor", no_grad=True)
class AttentionWeights(NamedTuple):
    q: Tensor
    kv: Tensor
    indices: Tensor
    scale: float
    sink: Tensor | None
    backend: str | None

    def allocate(self) -> Tensor:
        shapes.check_attention(Attention(self.q, Keys(self.kv), self.indices, self.scale, self.sink), None)
        return shapes.new_output("a weight for each index", self.q, tuple(self.indices.shape), torch.float32)

    def run(self) -> Tensor:
        out = self.allocate()
        attention = SparseAttention(self.q, self.kv, self.indices, self.scale, None, self.sink, None).for_backend()
        name, work = self.backend or "cpu", Work(("backward",), out.shape[-1], self.q.shape[-3])
        kernels = gradients if backends.refusal(name, out.device, work) or name != "cpu" else cpu_backward
        if not out.numel() or attention.keys.is_empty:
            return out.zero_()
        kernels.attention_weights(attention, out.view(attention.indices.shape))
        return out
