"""`Forecaster`: a forecast in a sampling loop of one's own."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from functools import lru_cache
from typing import Any

import numpy as np
from torch import Tensor

from expsamplers.core.grids import descending
from expsamplers.core.host_run import MOST_CALLS, HostRun
from expsamplers.core.levels import Level
from expsamplers.core.schedules import EDM, FlowMatching
from expsamplers.core.stepping import Stepping
from expsamplers.forecasting.forecaster import Reporting, RunForecaster
from expsamplers.forecasting.plan import ForecastPlan
from expsamplers.forecasting.planner import Options
from expsamplers.hosts.diffusers.reading import check_readable, read_run
from expsamplers.runtime.thresholding import Threshold
from expsamplers.solvers.calibration import CalibrationSource
from expsamplers.solvers.request import check_guidance

_SD_TOP = 14.6  # the lowest top in common use; a run that starts below it is a part of one


class Forecaster(Reporting):
    """A forecast for one run of a loop of your own. At each step, write `x, output = forecaster(function, x)`.

    Args:
        scheduler: A diffusers scheduler whose timesteps are set. Or falling sigmas, which end with the final level.
        speedup: A run of N steps makes at most ⌈N / speedup⌉ model calls. With 1, nothing changes at all.
        guidance: The scale of classifier-free guidance, where 1 is none.
        calibration: What `calibrate_forecast` made of this loop, or its path.
        real_steps: Steps that always call the model. A negative number counts from the end.
        start: The position of the loop's first step, for an edit. By default the scheduler's `begin_index`, or 0.
        eta: With a scheduler: what your loop passes to its `step`.
        flow: With sigmas: whether the state is (1 − σ)·x0 + σ·ε, and not x0 + σ·ε.
        prediction: With sigmas: what the output is, as for `sample()`. By default "flow" for a flow, and else "x0".
    """

    def __init__(
        self,
        scheduler: Any,
        speedup: float = 3,
        guidance: float | None = None,
        calibration: CalibrationSource = None,
        real_steps: Iterable[int] = (),
        *,
        start: int | None = None,
        eta: float = 0.0,
        flow: bool = False,
        prediction: str | None = None,
    ) -> None:
        super().__init__()
        check_guidance(guidance)
        self._options = Options.read(speedup, calibration, real_steps)
        self._guidance, self._start, self._eta = guidance, start, eta
        self._forecaster: RunForecaster | None = None
        self._scheduler = scheduler if hasattr(scheduler, "step") else None
        if self._scheduler is None:
            self._run = _run_over(scheduler, start or 0, flow, prediction or ("flow" if flow else "x0"))
        elif flow or prediction:
            raise ValueError("flow and prediction describe plain sigmas; a scheduler's config says both")
        else:
            check_readable(scheduler)

    def __call__(self, function: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
        """The state to go on from, and the output for your sampler. `function(x)` runs at some steps only."""
        if not isinstance(x, Tensor) or not x.is_floating_point() or not x.ndim:
            raise TypeError("x must be a floating-point tensor with a batch dimension")
        forecaster = self._forecaster or self._begin(x)
        if forecaster.is_done or (self._scheduler and self._scheduler.timesteps is not self._timesteps):
            raise RuntimeError(
                f"this forecaster is for one run of {forecaster.run.calls} steps; make a new one for each run"
            )
        if x.shape != self._shape:
            raise ValueError(f"this run began with the shape {tuple(self._shape)}, and x has {tuple(x.shape)}")

        def run_model() -> list[Tensor]:
            output = function(x)
            if not isinstance(output, Tensor):
                raise TypeError(f"the function must return a tensor, not a {type(output).__name__}")
            if output.shape not in (x.shape, (len(x), *(2 * side for side in x.shape[1:2]), *x.shape[2:])):
                raise ValueError(f"the function returned the shape {tuple(output.shape)} for an x of {tuple(x.shape)}")
            return [output]

        return x, forecaster.step(x, run_model)[0]

    def restart(self) -> None:
        """Say that the prompt, or anything else that your function depends on, has changed since the last step."""
        if self._forecaster:
            self._forecaster.note("the loop asked for a restart")

    def _begin(self, x: Tensor) -> RunForecaster:
        threshold: Threshold | None = None
        if scheduler := self._scheduler:
            start = self._start if self._start is not None else getattr(scheduler, "begin_index", None) or 0
            if _is_unset(scheduler) or not 0 <= start < len(scheduler.timesteps):
                raise ValueError(f"the scheduler has no step {start}; call its set_timesteps before the loop")
            self._run, threshold = read_run(scheduler, x, start, step_options={"eta": self._eta})
            self._timesteps = scheduler.timesteps
        run = replace(self._run, guidance=self._guidance, size=x[0].numel())
        self._shape, self._forecaster = x.shape, RunForecaster(run, self._options)
        self._forecaster.add_track(run, threshold)
        self._report(self._forecaster.planned, 0)
        return self._forecaster

    @property
    def plan(self) -> ForecastPlan | None:
        return self._forecaster.outcome() if self._forecaster else None

    @property
    def model_calls(self) -> int:
        return self._forecaster.model_calls if self._forecaster else 0


def _is_unset(scheduler: Any) -> bool:
    return getattr(scheduler, "timesteps", None) is None


def _run_over(sigmas: Sequence[float], start: int, flow: bool, prediction: str) -> HostRun:
    """The loop's sampler is unknown, so it is taken for Euler. A multistep one then spreads a correction over steps."""
    values = descending(sigmas, "sigmas")
    if not (0 <= start < len(values) - 1 <= MOST_CALLS and values[-1] >= 0):
        raise ValueError(f"sigmas must hold 1 to {MOST_CALLS:,} steps from the start on, and none may be negative")
    if flow and values[0] > 1:
        raise ValueError(f"a flow's sigmas are at most 1, not {values[0]:g}; divide timesteps by their greatest")
    top, values = math.inf if flow else max(_SD_TOP, values[0]), values[start:]
    schedule = FlowMatching() if flow else EDM()
    # Some libraries leave the final 0 out, and take one more step.
    levels = tuple(schedule.levels(np.append(values[values > 0], 0.0)))
    units = (Level(level.t, level.alpha / level.norm, level.sigma / level.norm) for level in levels[:-1])
    schedule.check_prediction(prediction, levels[0])
    return HostRun(
        len(values) - 1,
        levels=levels,
        forms=tuple(
            schedule.output_form(prediction, unit if prediction == "v" else level)
            for unit, level in zip(units, levels, strict=False)
        ),
        step_numbers=tuple(range(len(levels) - 1)),
        top=top,
        stepping=_euler(levels),
    )


_euler = lru_cache(maxsize=8)(Stepping.of_euler)  # the same object finds the same plan again
