import pytest
import torch

from indexcache.backends import gates
from indexcache.backends.row_steps import RowSteps
from indexcache.ops.rows import append_rows, norm_rope

X = torch.arange(48.0).view(2, 3, 8)
STEPS = RowSteps(torch.ones(4), None, 1e-6, torch.full((1, 3, 4), 0.6), torch.full((1, 3, 4), 0.8), 4, 4, True)


def test_the_kernel_serves_only_where_torch_is_not_needed(native_calls, monkeypatch):
    wanted = norm_rope(X, STEPS)
    torch.testing.assert_close(wanted[0, 0, 4:], torch.tensor([-1.6, -2.0, 6.2, 9.0]))
    assert norm_rope(X.clone().requires_grad_(), STEPS).requires_grad
    assert norm_rope(X.bfloat16(), STEPS).dtype == torch.float32  # as torch promotes it
    torch.testing.assert_close(norm_rope(X, STEPS, backend="reference"), wanted)
    monkeypatch.setenv(gates.DISABLE_VARIABLE, "cpu.layer")
    torch.testing.assert_close(norm_rope(X, STEPS), wanted)
    assert native_calls == ["norm_rope"]


def test_the_ops_are_registered():
    torch.library.opcheck(torch.ops.indexcache.norm_rope.default, (X, *STEPS))
    torch.library.opcheck(torch.ops.indexcache.append_rows.default, (torch.zeros(2, 5, 8), X, None, 1, *STEPS))


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"cache": torch.zeros(2, 5, 7)}, "cache"),
        ({"cache": torch.zeros(2, 2, 5, 8)}, "cache"),
        ({"cache": torch.zeros(2, 5, 8).bfloat16()}, "dtype"),
        ({"starts": torch.zeros(1).long()}, "starts"),
        ({"steps": STEPS._replace(weight=torch.ones(9))}, "weight"),
        ({"steps": STEPS._replace(rope_start=6)}, "RoPE"),
        ({"steps": STEPS._replace(sin=torch.ones(1, 2, 4))}, "sin"),
    ],
)
def test_tensors_that_do_not_fit_are_refused(change, cause):
    with pytest.raises(ValueError, match=cause):
        append_rows(**{"cache": torch.zeros(2, 5, 8), "x": X, "steps": STEPS} | change)
