"""Letting the replaced scheduler take a run's steps, where a call must give that scheduler's very picture."""

import copy
import inspect
from typing import Any, NamedTuple

import torch
from torch import Tensor


class StockRun(NamedTuple):
    """A stock scheduler at some position. A step gives a new one, and leaves this as it is.

    Attributes:
        cause: Why it runs in our sampler's place.
    """

    scheduler: Any
    position: int
    cause: str

    @classmethod
    def of(cls, scheduler: Any, start: int, cause: str) -> StockRun:
        """From a scheduler whose timesteps are set."""
        getattr(scheduler, "set_begin_index", lambda _: None)(start)
        scheduler.is_scale_input_called = True  # some warn without it
        return cls(scheduler, start, cause)

    @property
    def scale(self) -> float:
        """Our sample over the scheduler's, at this position. Euler and its kin carry x0 + σ·ε."""
        twin = copy.copy(self.scheduler)
        if self.position == len(twin.timesteps) or not hasattr(twin, "scale_model_input"):
            return 1.0
        return float(twin.scale_model_input(torch.ones(()), twin.timesteps[self.position]))

    @property
    def noise_scale(self) -> float:
        """What turns unit noise into the scheduler's first sample, at our scale."""
        return float(getattr(self.scheduler, "init_noise_sigma", 1.0)) * self.scale

    def step(self, output: Tensor, x: Tensor, eta: float, generator: Any) -> tuple[Tensor, StockRun]:
        """The next sample, and the scheduler after it."""
        scheduler = copy.copy(self.scheduler)
        vars(scheduler).update({name: list(value) for name, value in vars(scheduler).items() if type(value) is list})
        parameters = inspect.signature(scheduler.step).parameters
        options = {name: value for name, value in (("eta", eta), ("generator", generator)) if name in parameters}
        result = scheduler.step(output, scheduler.timesteps[self.position], x / self.scale, **options)
        following = self._replace(scheduler=scheduler, position=self.position + 1)
        return (result[0] * following.scale).to(x.dtype), following
