"""How much it matters to each layer whose indices it attends to, from one forward and one backward pass.

Let J be the summed log probability of some of a sample's tokens, and g = dJ/do for a layer's attention output o. If
layer j attended to layer i's indices, the query before such a token would change J, to first order, by

    d[i,j] = sum_h g[h] . (o[h] with the indices of layer i - o[h])

Both passes take a layer at a time, and the backward one runs each layer again, so only one layer's graph is held.
"""

import contextlib
import copy
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from indexcache.attention.call import AttentionCall
from indexcache.attention.hooks import Hook
from indexcache.attention.indexing import consecutive
from indexcache.attention.sharing import PASS, ForwardPass
from indexcache.calibrate.calibration_model import CalibrationModel
from indexcache.calibrate.data import spread
from indexcache.calibrate.search.expert_gradients import with_experts_in_turn
from indexcache.calibrate.sweep.stash import Stash
from indexcache.hf.partial import LayerCall

QUERIES = 256  # of a sample. Up to half come before tokens of answers.

_SHARED_ROWS = "shared_kv_states"  # the keyword under which some families' layers leave keys and values for later ones


class Probe(NamedTuple):
    """A sample, and the queries whose predictions make up J."""

    tokens: Tensor  # [1,T]
    queries: Tensor  # [Q], ascending
    before_answer: Tensor  # bool [Q]

    @classmethod
    def of(cls, tokens: Tensor, answers: Tensor, dense_length: int) -> "Probe":
        """`tokens` and `answers` are [T]. The other queries are spread over the later half, where selection bites."""
        before_answer = answers[1:].tolist()
        asked = spread([query for query, is_asked in enumerate(before_answer) if is_asked], QUERIES // 2)
        first = min(max(len(tokens) // 2, dense_length), len(tokens) - 2)
        others = [query for query in range(first, len(before_answer)) if not before_answer[query]]
        queries = torch.tensor(sorted(asked + spread(others, QUERIES - len(asked))))
        return cls(tokens[None], queries, answers.cpu()[queries + 1])


def summed_changes(model: CalibrationModel, probe: Probe, memory: int, advance: Callable[[], object]) -> Tensor:
    """float64 [N,N] for the N indexer layers: the sum of |d| over the queries. `advance` is called after each layer.

    The model must be patched with its fullest pattern. `memory` bounds the layers' inputs; more go to disk.
    """
    layers, watcher = model.layout.decoder_layers, _Watcher(model, probe.queries)
    with contextlib.closing(Stash(memory)) as stash:
        with torch.no_grad():
            hidden, calls = model.runner.layer_calls(probe.tokens)
            current, inputs = ForwardPass(watcher), []
            for number, (layer, call) in enumerate(zip(layers, calls, strict=True)):
                saved, device = {"hidden": hidden}, hidden.device
                hidden = _run(layer, hidden, call, current)
                if number in model.indexed_layers:
                    saved["topk_indices"] = current.indices[max(current.indices)]
                inputs.append((stash.put(saved), device))
                advance()

        with torch.enable_grad():
            gradient = _objective_gradient(model, probe, hidden)
            for layer, call in zip(layers[::-1], calls[::-1], strict=True):
                saved = stash.get(*inputs.pop())
                hidden = saved.pop("hidden")
                gradient = _backward(layer, hidden, LayerCall(call.args, call.kwargs | saved), watcher, gradient)
                advance()
    return watcher.changes


def _run(layer: Any, hidden: Tensor, call: LayerCall, current: ForwardPass) -> Tensor:
    output = layer(hidden, *call.args, **call.kwargs | {PASS: current})
    return output[0] if isinstance(output, tuple) else output


def _objective_gradient(model: CalibrationModel, probe: Probe, hidden: Tensor) -> Tensor:
    """Of J, by the last layer's output. An answer counts by its log odds, which do not saturate once it is found."""
    hidden = hidden.detach().requires_grad_()
    logits = model.logits(model.runner.final_states(probe.tokens, hidden)[0, probe.queries])
    targets = probe.tokens[0, probe.queries + 1, None].to(logits.device)
    right = logits.gather(1, targets)
    rivals = logits.scatter(1, targets, right.masked_fill(probe.before_answer[:, None].to(logits.device), -torch.inf))
    return torch.autograd.grad(right.sum() - rivals.logsumexp(1).sum(), hidden)[0]


def _backward(layer: Any, hidden: Tensor, call: LayerCall, watcher: Hook, gradient: Tensor) -> Tensor:
    """The gradient of a layer's input, from that of its output. Those of shared rows gather in their own `grad`."""
    hidden = hidden.detach().requires_grad_()
    shared = call.kwargs.get(_SHARED_ROWS) or {}
    leaves = [rows.requires_grad_() for entry in shared.values() for rows in entry]
    rewritten = copy.copy(shared)
    if shared:
        call = LayerCall(call.args, call.kwargs | {_SHARED_ROWS: rewritten})

    outputs, gradients = [_run(with_experts_in_turn(layer), hidden, call, ForwardPass(watcher))], [gradient]
    for leaf, rows in zip(leaves, (rows for entry in rewritten.values() for rows in entry), strict=True):
        if rows is not leaf and leaf.grad is not None:  # this layer made them, and later ones have read them
            outputs.append(rows)
            gradients.append(leaf.grad)
    torch.autograd.backward(outputs, gradients, inputs=[hidden, *leaves])
    assert hidden.grad is not None
    return hidden.grad


class _Watcher(Hook):
    """Notes each Full layer's indices for the queries in the forward pass, and tries them all in the backward one."""

    def __init__(self, model: CalibrationModel, queries: Tensor) -> None:
        self._queries, self._is_dense = queries, model.family.is_dense
        self._place_of = {layer: place for place, layer in enumerate(model.indexed_layers)}
        self._indices: dict[int, Tensor] = {}  # [1,Q,...], by the place of a Full layer
        self.changes = torch.zeros(len(self._place_of), len(self._place_of), dtype=torch.float64)

    def attend(self, call: AttentionCall) -> Tensor:
        out, place = call.run()[0], self._place_of.get(call.plan.layer)
        in_run = (self._queries >= call.span.start) & (self._queries < call.span.stop)
        if place is None or not in_run.any():
            return out
        rows = self._queries[in_run] - call.span.start
        own = call._replace(q=call.q.detach()[:, rows], indices=call.indices[:, rows])
        if out.requires_grad:
            out.register_hook(functools.partial(self._compare, place, own, in_run, rows))
        elif call.plan.is_full:
            empty = own.indices.new_empty(1, len(in_run), *own.indices.shape[2:])
            self._indices.setdefault(place, empty)[:, in_run] = own.indices
        return out

    def _compare(self, place: int, own: AttentionCall, in_run: Tensor, rows: Tensor, gradient: Tensor) -> None:
        def attended(indices: Tensor) -> Tensor:
            return own._replace(indices=indices.to(own.q.device)).run()[0].float()

        ends = self._queries[None, in_run] + 1
        # A dense model was trained on every key, so even a layer's own indices cost it something.
        trained_on = consecutive(torch.zeros_like(ends), ends, int(ends.max())) if self._is_dense else own.indices
        exact, gradient = attended(trained_on), gradient[:, rows].float()
        for source, indices in self._indices.items():
            if source <= place:
                changes = (gradient * (attended(indices[:, in_run]) - exact)).sum((2, 3))
                self.changes[source, place] += float(changes.abs().sum())
