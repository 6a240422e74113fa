"""The user's own runs, with or without a forecast, recorded on the host at a fixed subset of coordinates."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from torch import Tensor

from expsamplers.calibration.reference import subset
from expsamplers.calibration.runner import Arguments
from expsamplers.core.host_run import HostRun
from expsamplers.core.schedules import Array
from expsamplers.forecasting.forecaster import trial_in_force
from expsamplers.forecasting.plan import ForecastPlan
from expsamplers.forecasting.planner import Options

STATE_VALUES = 2048  # of each sample
_PICTURE_VALUES = 1 << 16


class Pictures(NamedTuple):
    """A run's results, batch first. `peak` is the range of their values, if they are pixels."""

    values: Tensor
    peak: float | None = None


type Generate = Callable[[Arguments, int], Pictures]
"""Makes the call with that seed, under some forecast. The trial in force takes that forecast over."""


class Recording:
    """One run. `states` and `predictions` have an entry of the shape (samples, coordinates) for each real call."""

    def __init__(
        self, choose: Callable[[HostRun], ForecastPlan], speedup: float, on_call: Callable[[], object]
    ) -> None:
        self._choose, self.options, self._on_call = choose, Options(speedup), on_call
        self.calls: list[int] = []
        self._runs = 0

    def make(self, generate: Generate, arguments: Arguments, seed: int) -> Recording:
        with trial_in_force.set(self):
            pictures, self.peak = generate(arguments, seed)
        if not self.calls:
            raise ValueError("the call made no forecast run; a loop of your own must step through an es.Forecaster")
        self.pictures = subset(pictures, _PICTURE_VALUES).astype(np.float32)
        return self

    def choose(self, run: HostRun) -> ForecastPlan:
        self._runs += 1
        if obstacle := "the call makes several runs" if self._runs > 1 else run.skipping_obstacle:
            raise ValueError(f"no forecast can be fitted, as {obstacle}")
        self.run, self.plan = run, self._choose(run)
        return self.plan

    def observe(self, call: int, x: Tensor, x0: Tensor) -> None:
        self._on_call()
        state = subset(x, STATE_VALUES)
        if not self.calls:  # one block, since small arrays from each step would pin freed latents in the heap
            self.shape = tuple(x.shape[1:])
            self.states, self.predictions = np.zeros((2, self.run.calls, *state.shape), np.float32)
        self.states[call], self.predictions[call] = state, subset(x0, STATE_VALUES)
        self.calls.append(call)

    @property
    def kept_to_its_plan(self) -> bool:
        return tuple(self.calls) == self.plan.real_rows

    def distances(self, own: Recording) -> Array:
        """Each picture's RMS distance from the user's own."""
        distances = np.sqrt(np.mean((self.pictures - own.pictures) ** 2, axis=1, dtype=np.float64))
        return distances + 1e-5 * own.pictures.std()  # equal pictures must have a logarithm
