"""One forward pass of distillation, in which each Full layer's indexer meets the layers that it serves."""

from collections.abc import Callable

import torch
from torch import Tensor

from indexcache import ops
from indexcache.attention.call import AttentionCall
from indexcache.attention.hooks import Hook
from indexcache.attention.indexing import Indexing
from indexcache.backends.tiles import spans
from indexcache.calibrate.distill import student as students
from indexcache.calibrate.distill.student import Student, Teacher


class DistillationStep(Hook):
    trains_indexers = True

    def __init__(self, teach: Callable[[Student], None], *, dense: bool, multi_layer: bool) -> None:
        """`teach` gets each student once its last teacher has run. With `dense`, layers attend to every key."""
        self._teach, self._dense, self._multi_layer = teach, dense, multi_layer
        self._student: Student | None = None

    def select(self, indexing: Indexing) -> Tensor:
        self.finish()
        selected = indexing.run()
        self._student = Student(indexing, None if self._dense else selected.clone())
        return selected

    def attend(self, call: AttentionCall) -> Tensor:
        if self._student is None or call.plan.source is None:
            return super().attend(call)
        tokens_per_key, teachers = self._student.indexing.tokens_per_key, self._student.teachers
        out, lse = _attend_densely(call, tokens_per_key) if self._dense else call.run()
        if self._multi_layer or call.plan.is_full:
            if call.plan.layer not in teachers:
                teachers[call.plan.layer] = Teacher(call, tokens_per_key)
            teachers[call.plan.layer].add(call, lse)
        return out

    def finish(self) -> None:
        student, self._student = self._student, None
        if student is not None:
            with torch.enable_grad():
                self._teach(student)


def _attend_densely(call: AttentionCall, tokens_per_key: int) -> tuple[Tensor, Tensor]:
    kv, (batch, length), device = call.kv, call.q.shape[:2], call.q.device
    assert isinstance(kv.keys, Tensor)
    tokens_per_row = tokens_per_key if kv.window else 1
    outs, lses = [], []
    for local in spans(length, max(1, students.MAX_ELEMENTS // (batch * kv.keys.shape[1]))):
        start, stop = call.span.start + local.start, call.span.start + local.stop
        ends = ops.causal_ends(stop - start, start_pos=start, ratio=tokens_per_row, device=device)
        every = torch.arange(stop // tokens_per_row, dtype=torch.int32, device=device)
        indices = (every + kv.window_rows).where(every < ends[:, None], -1).expand(batch, -1, -1)
        if kv.window:
            indices = torch.cat([call.indices[:, local, : kv.window], indices], -1)
        out, lse = call._replace(q=call.q[:, local], indices=indices).run()
        outs.append(out)
        lses.append(lse)
    return torch.cat(outs, 1), torch.cat(lses, 1)
