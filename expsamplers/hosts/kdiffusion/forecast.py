"""`k_forecast`: a forecast around any k-diffusion sampler, which is given a denoiser that mostly does not run."""

import functools
import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
from torch import Tensor

from expsamplers.core.grids import as_array
from expsamplers.core.levels import DATA
from expsamplers.forecasting.forecaster import Forecaster
from expsamplers.forecasting.plan import ForecastPlan
from expsamplers.forecasting.planner import NOISY_ETA, ForecastRequest, check_speedup, choose_forecast, every_call
from expsamplers.hosts.kdiffusion.host import check_range, read_host, usable
from expsamplers.solvers import students
from expsamplers.solvers.calibration import Calibration, CalibrationSource, warn_if_unused

_NOISY = ("ancestral", "sde", "ddpm", "seeds", "sa_solver")
_UNSERVED = {
    "lcm": "the sampler is for a few-step model, so there is nothing to skip",
    "cfg_pp": "the sampler takes the unconditional output from inside each model call, so none can be skipped",
}


def k_forecast(
    sampler: Callable[..., Tensor],
    speedup: float = 3,
    calibration: CalibrationSource = None,
    flow: bool = False,
    on_plan: Callable[[ForecastPlan], object] | None = None,
) -> Callable[..., Tensor]:
    """The same sampler function, which now gives nearly its own picture in fewer model calls.

    Args:
        sampler: A function `sampler(denoiser, x, sigmas, …)`, such as k-diffusion's `sample_euler`.
        speedup: A run of N steps makes at most ⌈N / speedup⌉ model calls. With 1, nothing changes at all.
        calibration: As for `k_sampler`.
        flow: As for `k_sampler`.
        on_plan: Is shown each run's plan, whose `reason` says what runs, and whose `calls` lists the steps that call.
    """
    speedup, measured = check_speedup(speedup), usable(calibration, flow or None)
    parameters = list(inspect.signature(sampler).parameters)
    if "sigma_max" in parameters[2:4]:
        raise ValueError("this sampler chooses its own sigmas, so its model calls cannot be forecast")

    warned: set[str] = set()

    @functools.wraps(sampler)
    def forecasting(model: Any, x: Tensor, sigmas: Any, *args: Any, **keywords: Any) -> Tensor:
        if len(sigmas) < 2:
            return sampler(model, x, sigmas, *args, **keywords)
        options = dict(zip(parameters[3:], args, strict=False)) | keywords
        plan = _plan(sampler, model, x, as_array(sigmas), options, speedup, measured, flow)
        warn_if_unused(plan.unused_calibration, warned)
        if on_plan:
            on_plan(plan)
        return sampler(_Denoiser(model, plan) if plan.depth else model, x, sigmas, *args, **keywords)

    return forecasting


def _plan(
    sampler: Callable[..., Tensor],
    model: Any,
    x: Tensor,
    sigmas: np.ndarray,
    options: Mapping[str, Any],
    speedup: float,
    calibration: Calibration | None,
    flow: bool,
) -> ForecastPlan:
    host, steps = read_host(model, options.get("extra_args") or {}, flow), len(sigmas) - 1
    usable(calibration, host.sampling.is_flow)
    check_range(calibration if host.is_known else None, host.sampling)
    schedule = host.sampling.schedule(sigmas)
    levels = tuple(schedule.levels(sigmas))
    name = getattr(getattr(sampler, "func", sampler), "__name__", "")
    if reason := next((reason for word, reason in _UNSERVED.items() if word in name), None):
        return every_call(levels, reason)
    if (np.diff(sigmas) >= 0).any():
        return every_call(levels, "the sigmas do not strictly fall, so every step calls the model")
    is_told = host.is_known or host.guidance is not None
    if is_told and not calibration and students.could_be_student(steps, host.guidance):
        return every_call(levels, students.NOTHING_TO_SKIP)
    adds_noise = any(word in name for word in _NOISY) and options.get("eta", 1.0) >= NOISY_ETA
    top = schedule.level(schedule.t_max).ratio
    request = ForecastRequest(levels, top, math.ceil(steps / speedup - 1e-9), host.guidance, x[0].numel(), adds_noise)
    return choose_forecast(request, calibration)


class _Denoiser:
    """It tells the step from the sigma that it is given, as a sampler may call it several times in one."""

    def __init__(self, model: Any, plan: ForecastPlan) -> None:
        self._model, self._plan, self._forecaster = model, plan, Forecaster(plan)
        self._sigmas = np.array([level.sigma for level in plan.levels[:-1]])
        self._due = list(plan.calls)
        self._latest, self._was_visited_twice = -1, False  # of the latest call that was on a step's level

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)  # samplers look inside for the model's kind

    def __call__(self, x: Tensor, sigma: Tensor, *args: Any, **keywords: Any) -> Tensor:
        value = float(sigma.flatten()[0])
        step = int(np.abs(self._sigmas - value).argmin())
        is_on_level = math.isclose(value, self._sigmas[step], rel_tol=2e-3)
        # Heun comes to each level first with a trial state, which is passed over. Other samplers do so at some levels.
        is_trial = is_on_level and step != self._latest and self._was_visited_twice
        if is_on_level:
            self._latest, self._was_visited_twice = step, step == self._latest
        is_due = self._due and value <= self._sigmas[self._due[0]] * (1 + 2e-3) and not is_trial
        if is_due or len(self._due) == len(self._plan.calls):
            step, denoised = self._due.pop(0), self._model(x, sigma, *args, **keywords)
            # A sampler has no other place for a correction than its own state, which it goes on with.
            if (correction := self._forecaster.record(step, x, denoised, DATA)) is not None:
                x.add_(correction)
            return denoised
        # The weights of a forecast hold between two calls only.
        made = self._plan.calls[-len(self._due) - 1]
        step = min(max(step, made), self._due[0] - 1 if self._due else step)
        return self._forecaster.output(step, x, DATA).to(x.dtype)
