"""Calling one back end as a case needs it: on its device, with junk in all fresh memory, and watched."""

import contextlib
import random
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from indexcache.backends import native
from indexcache.ops import PagedCache


@dataclass(frozen=True)
class Target:
    backend: str
    device: torch.device
    emulated: bool = False  # an interpreter or a simulator, on which cases repeat less
    brief: bool = False  # full sizes, but few random trials

    def __call__(self, op: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Runs an op on CPU tensors, and returns CPU tensors. Fails if an input changes."""
        args = tuple(map(self.place, args))
        kwargs = {name: value if name == "out" else self.place(value) for name, value in kwargs.items()}
        inputs = [x for name, x in (*enumerate(args), *kwargs.items()) if name != "out" and isinstance(x, Tensor)]
        inputs += [x.pages for x in (*args, *kwargs.values()) if isinstance(x, PagedCache)]
        before = [x.detach().clone() for x in inputs]
        with _junk_in_fresh_memory():
            result = op(*args, **kwargs, backend=self.backend)
        for x, copy in zip(inputs, before, strict=True):
            expect_same(x, copy, "an input after the call")
        return result.cpu() if isinstance(result, Tensor) else tuple(x.cpu() for x in result)

    def place(self, value: Any) -> Any:
        """A tensor on the device, with the strides that it had."""
        if isinstance(value, PagedCache):
            return PagedCache(*map(self.place, vars(value).values()))
        if not isinstance(value, Tensor) or value.device.type == self.device.type:
            return value
        if value.is_contiguous():
            return value.to(self.device)
        extent = 1 + sum((size - 1) * stride for size, stride in zip(value.shape, value.stride(), strict=True))
        return value.as_strided((extent,), (1,)).to(self.device).as_strided(value.shape, value.stride())

    def trials(self, count: int) -> Iterator[random.Random]:
        """Seeds torch and a generator for each trial of a property."""
        for seed in range(3 if self.brief else max(3, count // 8) if self.emulated else count):
            torch.manual_seed(seed)
            yield random.Random(seed)


Case = Callable[[Target], None]
CASES: dict[str, Case] = {}


def case(function: Case) -> Case:
    def seeded(target: Target) -> None:
        torch.manual_seed(0)
        function(target)

    topic = function.__module__.rpartition(".")[2].removesuffix("_cases")
    CASES[f"{topic}.{function.__name__}"] = seeded
    return function


def expect(actual: Tensor, expected: Any) -> None:
    """Equal values of an equal dtype. NaN equals NaN. Python's floats stand for fp32, and its integers for int32."""
    if not isinstance(expected, Tensor):
        dtype = torch.tensor(expected).dtype
        narrow = torch.float32 if dtype.is_floating_point else torch.int32
        expected = torch.tensor(expected, dtype=dtype if dtype == torch.bool else narrow)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def expect_dtype(actual: Tensor, dtype: torch.dtype) -> None:
    if actual.dtype != dtype:
        raise AssertionError(f"the result has dtype {actual.dtype}, not {dtype}")


def expect_same(actual: Tensor, expected: Tensor, what: str = "the result") -> None:
    """Equal bits."""
    bits = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}[actual.element_size()]
    if actual.dtype != expected.dtype or not torch.equal(actual.detach().view(bits), expected.detach().view(bits)):
        raise AssertionError(f"{what} has different bits")


def expect_within(actual: Tensor, expected: Tensor, margin: Tensor) -> None:
    """NaN and infinities in the same places, and each other value within its own margin."""
    actual, finite = actual.double(), expected.isfinite()
    expect(actual.where(~actual.isfinite(), 0), expected.double().where(~finite, 0))
    excess = ((actual - expected).abs() / (margin + 1e-30)).where(finite, 0)
    if excess.numel() and excess.max() > 1:
        raise AssertionError(f"an error is {excess.max():.3g} times its margin")


@contextlib.contextmanager
def threads(count: int) -> Iterator[None]:
    before = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(before)


@contextlib.contextmanager
def _junk_in_fresh_memory() -> Iterator[None]:
    """In its deterministic mode, torch fills every new tensor with NaN or the largest integer."""
    before = torch.are_deterministic_algorithms_enabled(), torch.is_deterministic_algorithms_warn_only_enabled()
    native.drop_scratch()
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(before[0], warn_only=before[1])
