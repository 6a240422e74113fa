"""`k_forecast`: a forecast around any k-diffusion sampler, which is given a denoiser that mostly does not run."""

import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np
from torch import Tensor

from expsamplers.core.grids import as_array
from expsamplers.core.host_run import HostRun
from expsamplers.core.levels import DATA
from expsamplers.core.schedules import Array
from expsamplers.forecasting.forecaster import Reporting, RunForecaster, trial_in_force
from expsamplers.forecasting.plan import ForecastPlan
from expsamplers.forecasting.planner import Options, choose_forecast
from expsamplers.forecasting.probe import UnservedError
from expsamplers.hosts.kdiffusion.denoiser import Calls, Denoiser
from expsamplers.hosts.kdiffusion.host import check_range, read_host, usable
from expsamplers.hosts.kdiffusion.measuring import Behaviour, measure
from expsamplers.solvers.calibration import CalibrationSource
from expsamplers.solvers.default import STIFF_GUIDANCE

_COUNTED = (
    "the host counts its denoiser's calls to time prompt edits and refiners, as A1111 and Forge do, "
    "and a skipped call would stop that clock"
)


def k_forecast(
    sampler: Callable[..., Tensor],
    speedup: float = 3,
    calibration: CalibrationSource = None,
    flow: bool = False,
    on_plan: Callable[[ForecastPlan], object] | None = None,
    real_steps: Iterable[int] = (),
) -> KForecast:
    """The same sampler function, which now gives nearly its own picture in fewer model calls.

    After a run, the result has `model_calls`, `reason`, `miss` and `plan`, as a `Forecast` does.

    Args:
        sampler: A function `sampler(denoiser, x, sigmas, …)`, such as k-diffusion's `sample_euler`. Before each run,
            it is run once on a few numbers, without your model, callback or noise, to find out what it does.
        speedup: As for `forecast`. Each interval of the sigmas is one step.
        calibration: What `calibrate_forecast` made of this model, or its path.
        flow: As for `k_sampler`.
        on_plan: Is shown each run's plan once it has run, with its `reason`, `calls` and `miss`.
        real_steps: As for `forecast`.
    """
    if "sigma_max" in list(inspect.signature(sampler).parameters)[2:4]:
        raise ValueError("this sampler chooses its own sigmas, so its model calls cannot be forecast")
    return KForecast(sampler, Options.read(speedup, usable(calibration, flow or None), real_steps), flow, on_plan)


class KForecast(Reporting):
    """What `k_forecast` returns."""

    def __init__(
        self,
        sampler: Callable[..., Tensor],
        options: Options,
        flow: bool,
        on_plan: Callable[[ForecastPlan], object] | None,
    ) -> None:
        super().__init__()
        functools.update_wrapper(self, sampler, updated=())
        self.sampler, self._options, self._flow, self._on_plan = sampler, options, flow, on_plan

    def __call__(self, model: Any, x: Tensor, sigmas: Any, *args: Any, **keywords: Any) -> Tensor:
        if len(sigmas) < 2:
            return self.sampler(model, x, sigmas, *args, **keywords)
        options = dict(zip(list(inspect.signature(self.sampler).parameters)[3:], args, strict=False)) | keywords
        run, behaviour = self._read(model, x, sigmas, options)
        if behaviour is None:
            if trial := trial_in_force.get():
                trial.choose(run)  # which names the obstacle
            calls = itertools.count()

            def counted(*args: Any, **keywords: Any) -> Tensor:
                next(calls)
                return model(*args, **keywords)

            result = self.sampler(Denoiser(model, counted), x, sigmas, *args, **keywords)
            self._report(replace(choose_forecast(run, self._options), miss=(0.0,) * len(x)), next(calls))
        else:
            forecaster = RunForecaster(run, self._options)
            denoiser = Denoiser(model, Calls(model, forecaster, behaviour, x.shape).answer)
            result = self.sampler(denoiser, x, sigmas, *args, **keywords)
            if not forecaster.is_done:
                forecaster.abandon("the sampler made other calls than when it was measured")
            self._report(forecaster.outcome(), forecaster.model_calls)
        if self._on_plan and self.plan:
            self._on_plan(self.plan)
        return result

    def _read(self, model: Any, x: Tensor, sigmas: Any, options: Mapping[str, Any]) -> tuple[HostRun, Behaviour | None]:
        """The run, with no behaviour if it has an obstacle."""
        values, calibration = as_array(sigmas), self._options.calibration
        host = read_host(model, options.get("extra_args") or {}, self._flow)
        usable(calibration, host.sampling.is_flow)
        check_range(calibration if host.is_known else None, host.sampling)
        schedule = host.sampling.schedule(values)
        run = replace(
            host.run(values, x),
            levels=tuple(schedule.levels(values)),
            step_numbers=tuple(range(len(values) - 1)),
            top=schedule.level(schedule.t_max).ratio,
        )
        try:
            if isinstance(getattr(model, "step", None), int):  # measuring would use up such a host's noise, too
                raise UnservedError(_COUNTED)
            if (np.diff(values) >= 0).any():
                raise UnservedError("the sigmas do not strictly fall, so every step calls the model")
            behaviour = measure(self.sampler, model, x, sigmas, options)
        except UnservedError as error:
            return replace(run, obstacle=str(error)), None
        visited = np.array([visit.sigma for visit in behaviour.visits if visit.is_own]).clip(1e-6)
        guidance = STIFF_GUIDANCE if behaviour.unconditional else run.guidance  # CFG++ guides more than its scale says
        return replace(
            run,
            levels=(*schedule.levels(visited), run.levels[-1]),
            forms=(DATA,) * len(visited),
            step_numbers=_step_numbers(visited, values),
            stepping=behaviour.stepping,
            guidance=guidance,
        ), behaviour


def _step_numbers(visited: Array, sigmas: Array) -> tuple[int, ...]:
    if len(visited) == len(sigmas) - 1:
        return tuple(range(len(visited)))
    return tuple((np.searchsorted(-sigmas[:-1], -visited * (1 - 1e-4), "right") - 1).clip(0).tolist())
