"""Signals reach a running C++ op."""

import contextlib
import signal
import threading

import pytest
import torch

import indexcache
from indexcache.backends import cpu
from indexcache.contract.target import threads

# Each would run for many seconds. Expanded tensors keep them small.
_KEYS = torch.ones(1, 2048).expand(1 << 20, -1)
_Q = torch.ones(1, 1, 2048).expand(64, 256, -1)
_INDICES = torch.zeros(1, 1, dtype=torch.int32).expand(64, 1 << 16)
_ENDLESS = {
    "index_scores": lambda: indexcache.index_scores(_Q[:16], _KEYS, _Q[:16, :, 0]),
    "select": lambda: indexcache.select(_Q, _KEYS, _Q[..., 0], 8),
    "certified select": lambda: _certified(_Q[:1, :128, :1024].expand(8192, -1, -1), _KEYS[:, :1024]),
    "topk": lambda: indexcache.topk(_KEYS[:, 0].expand(1 << 18, -1), 1),
    "latent attention": lambda: indexcache.sparse_attention(_Q, _KEYS, _INDICES, scale=1.0, v_dim=1),
    "grouped attention": lambda: indexcache.sparse_attention(_Q, _KEYS, _INDICES, scale=1.0, v=_KEYS[:, :1]),
}


def _certified(q, k):
    with cpu.certifying("always"):
        indexcache.select(q, k, q[..., 0], 8)


@contextlib.contextmanager
def _signalled(handler):
    """Runs `handler` for a SIGINT, which another thread sends while the body runs. That needs the GIL to be free."""
    before = signal.signal(signal.SIGINT, handler)
    timer = threading.Timer(0.03, signal.raise_signal, [signal.SIGINT])
    timer.start()
    try:
        yield
    finally:
        timer.join()
        signal.signal(signal.SIGINT, before)


@pytest.mark.parametrize("count", [1, 2])
@pytest.mark.parametrize("name", _ENDLESS)
def test_ctrl_c_stops_an_op(name, count):
    with threads(count), pytest.raises(KeyboardInterrupt), _signalled(signal.default_int_handler):
        _ENDLESS[name]()
    assert indexcache.topk(torch.tensor([[1.0, 3, 2]]), 1).item() == 1


def test_an_interrupted_op_leaves_its_work_undone():
    out = torch.full((1, 1 << 15, 1), -7, dtype=torch.int32)
    with pytest.raises(KeyboardInterrupt), _signalled(signal.default_int_handler):
        cpu.topk(_KEYS[:, 0].expand(1, 1 << 15, -1), None, None, False, 0, out)
    assert out[0, -1] == -7


def test_an_op_goes_on_after_a_handler_that_returns_even_if_that_calls_an_op():
    scores = torch.randn(1, 1, 1 << 17).bfloat16()
    best = indexcache.topk(scores, 4)
    out, rows_done = torch.full((1, 16_384, 4), -7, dtype=torch.int32), []

    def handler(number, frame):
        rows_done.append(int((out[0, :, 0] >= 0).sum()))
        indexcache.topk(-scores, 4)

    with threads(1), _signalled(handler):
        cpu.topk(scores.expand(1, 16_384, -1), None, None, False, 0, out)
    assert rows_done[0] < 16_384
    assert out.equal(best.expand_as(out))
