"""Adam on fp32 copies of the weights that are trained."""

import math
from dataclasses import dataclass, field

import torch
from torch import Tensor

from indexcache.calibrate.ranks import Ranks


@dataclass
class TrainingState:
    """All that a run needs in order to go on, by the name of each weight."""

    weights: dict[str, Tensor]
    rates: dict[str, float]
    adam: dict[str, dict[str, Tensor]] = field(default_factory=dict)  # torch's own state
    losses: list[float] = field(default_factory=list)  # of the steps so far


class Optimizer:
    def __init__(self, weights: dict[str, Tensor], start: TrainingState, steps: int, ranks: Ranks) -> None:
        """Sets `weights` to those of `start`."""
        self._weights, self._rates, self._ranks = weights, start.rates, ranks
        self._masters = {
            name: start.weights[name].detach().to(weight.device, torch.float32, copy=True)
            for name, weight in weights.items()
        }
        self.losses = list(start.losses)
        self.is_between_steps = True

        groups = [{"params": [master], "initial_lr": self._rates[name]} for name, master in self._masters.items()]
        self._adam = torch.optim.Adam(groups, betas=(0.9, 0.99), eps=1e-20)
        numbered = {number: start.adam[name] for number, name in enumerate(weights) if name in start.adam}
        self._adam.load_state_dict({**self._adam.state_dict(), "state": numbered})

        def rate_factor(step: int) -> float:
            """A short rise, while Adam's estimates settle, and then a straight fall."""
            return min((step + 1) / math.ceil(steps / 10), 1 - step / steps)

        self._schedule = torch.optim.lr_scheduler.LambdaLR(self._adam, rate_factor, last_epoch=len(self.losses) - 1)
        self._publish()

    @torch.no_grad()
    def step(self, loss: float) -> None:
        """Moves the weights by the mean of their gradients over the ranks, and notes the mean of `loss`."""
        mean_loss = float(self._ranks.sum(torch.tensor(loss))) / self._ranks.count
        is_finite = True
        for name, weight in self._weights.items():
            master = self._masters[name]
            gradient = torch.zeros_like(master) if weight.grad is None else weight.grad.float()
            master.grad, weight.grad = self._ranks.sum(gradient) / self._ranks.count, None
            is_finite &= bool(master.grad.isfinite().all())
        if not is_finite:
            raise ValueError("a gradient is not finite; the weights are those of the step before")

        self.is_between_steps = False
        self._adam.step()
        self._schedule.step()
        self._adam.zero_grad()
        self._publish()
        self.losses.append(mean_loss)
        self.is_between_steps = True

    def state(self) -> TrainingState:
        names = list(self._masters)
        adam = {names[number]: state for number, state in self._adam.state_dict()["state"].items()}
        return TrainingState(self._masters, self._rates, adam, self.losses)

    @torch.no_grad()
    def _publish(self) -> None:
        for name, weight in self._weights.items():
            weight.copy_(self._masters[name])
