"""The order in which contenders run and what is counted, on a clock that only the contenders move."""

import pytest
import torch

from indexcache.bench import harness, memory
from indexcache.bench.harness import OURS, Case, Result, Setting, Turns
from indexcache.bench.models import random_models

SETTING = Setting(torch.device("cpu"), torch.float32, quick=True)


@pytest.fixture
def calls(monkeypatch):
    """Pairs of a contender and the seconds that it took."""
    made = []
    monkeypatch.setattr(harness, "time", type("Clock", (), {"perf_counter": lambda: sum(x for _, x in made)}))
    return made


def test_contenders_take_turns_on_rotating_inputs(calls):
    contenders = {name: lambda x, name=name: calls.append((name, x)) for name in "ab"}
    times = SETTING.times(contenders, [1, 2, 3], Turns(2, warm_ups=1, in_a_row=2))
    assert "".join(name for name, _ in calls) == "aabb" * 3
    assert times == {"a": [2, 3, 3, 1], "b": [1, 2, 2, 3]}


def test_a_turn_repeats_a_short_call_and_a_slow_contender_stops_early(calls):
    contenders = {"fast": lambda _: calls.append(("fast", 1)), "slow": lambda _: calls.append(("slow", 10))}
    times = SETTING.times(contenders, [None], Turns(5, warm_ups=1, seconds=4, enough=20))
    assert times == {"fast": [1] * 5, "slow": [10] * 3}
    assert calls.count(("fast", 1)) == 4 * 6


def test_a_failing_peer_is_skipped_but_our_failure_is_raised():
    contenders = {OURS: abs, "broken": len, "not finite": lambda _: float("nan")}
    result = SETTING.measure(Case(Result("", ""), [-1], contenders, float))
    assert (result.errors, list(result.seconds), list(result.skipped)) == ({OURS: 1}, [OURS], ["broken", "not finite"])
    with pytest.raises(TypeError):
        SETTING.measure(Case(Result("", ""), [-1], {OURS: len}, float))


@pytest.mark.parametrize("is_sampled", [False, True])
def test_a_single_call_has_its_memory_noted(is_sampled, monkeypatch):
    if is_sampled:
        monkeypatch.setattr(memory, "_reset_high_water_mark", lambda: False)
    result = Result("", "")
    answer = SETTING.once(result, OURS, torch.ones, 1 << 25)
    assert 0.9 < result.peak_bytes[OURS] / answer.nbytes < 1.5


def test_a_twin_shares_weights_but_not_gradients():
    model = torch.nn.Linear(2, 2)
    twin = random_models.twin(model)
    twin(torch.ones(2)).sum().backward()
    assert twin.weight.data_ptr() == model.weight.data_ptr()
    assert model.weight.grad is None
