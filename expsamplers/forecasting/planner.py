"""`choose_forecast`: from the user's run to a plan that calls the model at few of its steps.

The default sampler is a damped interpolant of its predictions, integrated over each step. A forecast reads the same
interpolant at the user's levels, and leaves the integration to the user's sampler. So it keeps that sampler's own
error, and with it the user's picture.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from numbers import Integral, Real

from expsamplers.core.host_run import FEW_STEPS, HostRun
from expsamplers.forecasting import habits
from expsamplers.forecasting.patterns import has_pure_noise_top, own_request, pattern
from expsamplers.forecasting.plan import UNTOUCHED, ForecastPlan, ForecastRow
from expsamplers.forecasting.rows import default_rows
from expsamplers.solvers.calibration import Calibration, CalibrationSource, as_calibration
from expsamplers.solvers.default import SMALL_LATENT
from expsamplers.solvers.fitted_forecast import FittedForecast, Setting

MAX_SPEEDUP = 100.0
_TOO_SHORT = (
    f"a run of at most {FEW_STEPS} steps could be a few-step model's, which has nothing to skip. "
    "If the model is an ordinary one, more steps or calibrate_forecast bring the gain"
)


def check_speedup(speedup: object) -> float:
    if isinstance(speedup, bool) or not isinstance(speedup, Real) or not 1 <= float(speedup) <= MAX_SPEEDUP:
        raise ValueError(f"speedup must be a number from 1 to {MAX_SPEEDUP:g}, not {speedup!r}")
    return float(speedup)


@dataclass(frozen=True)
class Options:
    """The user's choices, which outlast a run."""

    speedup: float
    calibration: Calibration | None = None
    real_steps: tuple[int, ...] = ()

    @classmethod
    def read(cls, speedup: float, calibration: CalibrationSource, real_steps: Iterable[int]) -> Options:
        steps = tuple(real_steps) if isinstance(real_steps, Iterable) else (None,)
        if not all(isinstance(each, Integral) and not isinstance(each, bool) for each in steps):
            raise ValueError(f"real_steps must be a list of step numbers, such as (0, 1, -1), not {real_steps!r}")
        return cls(
            check_speedup(speedup), as_calibration(calibration), tuple(each for each in steps if each is not None)
        )

    def budget(self, run: HostRun) -> int:
        return math.ceil(run.steps / self.speedup - 1e-9)

    def named_calls(self, run: HostRun) -> set[int]:
        """The calls of `real_steps`. A negative number counts from the end."""
        named = {step if step >= 0 else max(run.step_numbers) + 1 + step for step in self.real_steps}
        return {call for call, step in enumerate(run.step_numbers) if step in named}


@lru_cache(maxsize=32)  # a pipeline makes the same run for every image
def choose_forecast(run: HostRun, options: Options) -> ForecastPlan:
    """The calibration's plan where it has one for such a run, and else the default forecast."""
    if options.speedup == 1:
        return every_call(run, "every step calls the model")
    if obstacle := run.skipping_obstacle:
        return replace(every_call(run, obstacle), unused_calibration=obstacle if options.calibration else None)
    verdict = _fit_for(run, options, options.calibration.forecasts) if options.calibration else None
    if isinstance(verdict, FittedForecast):
        plan = _stored_plan(run, verdict) if verdict.rows else _budgeted_plan(run, options)
        promise = f"When it was checked, nine pictures in ten were to reach {verdict.promised_psnr:.1f} dB"
        return replace(plan, reason=f"{plan.reason}{'' if verdict.rows else ', which no fit beat'}. {promise}")
    if run.is_short:
        return replace(every_call(run, _TOO_SHORT), unused_calibration=verdict)
    plan = _budgeted_plan(run, options)
    return replace(plan, reason=f"{plan.reason}, as {verdict}", unused_calibration=verdict) if verdict else plan


def _budgeted_plan(run: HostRun, options: Options) -> ForecastPlan:
    return default_plan(run, sorted({*pattern(run, options.budget(run), default_tilt(run)), *options.named_calls(run)}))


def every_call(run: HostRun, reason: str) -> ForecastPlan:
    """The plan that leaves a run as it is."""
    return ForecastPlan((UNTOUCHED,) * run.calls, run.step_numbers, reason)


def default_plan(run: HostRun, calls: Sequence[int]) -> ForecastPlan:
    reason = f"the default forecast, with {len(calls)} model calls in {run.steps} steps"
    return ForecastPlan(tuple(rows_for(run, calls)), run.step_numbers, reason)


def _is_large(run: HostRun) -> bool:
    return (run.size or 0) > SMALL_LATENT


def default_tilt(run: HostRun) -> float:
    tuned = habits.HABITS
    if has_pure_noise_top(run):
        return tuned.large_flow_tilt if _is_large(run) else tuned.small_flow_tilt
    return tuned.large_tilt if _is_large(run) else tuned.small_tilt


def rows_for(run: HostRun, calls: Sequence[int]) -> Iterator[ForecastRow]:
    """The default's rows from `calls[0]` on. They are worked out as they are taken, since an event may end them."""
    damping, tuned = own_request(run, len(calls)).default.damping, habits.HABITS
    is_too_stiff = run.is_guided and not _is_large(run) and not calls[0] and len(calls) <= tuned.few_calls
    # Under fresh noise x0 is nearly a martingale, which is best held, and best revised by a line.
    if run.adds_noise or is_too_stiff:
        return default_rows(run, calls, replace(damping, corrector_length=math.inf), depth=1)
    damping = replace(
        damping,
        second_high=min(damping.second_high, tuned.curvature),
        corrector_length=tuned.correction * damping.corrector_length,
    )
    return default_rows(run, calls, damping, damping.nodes)


def _fit_for(run: HostRun, options: Options, fits: Sequence[FittedForecast]) -> FittedForecast | str:
    """The fit that serves this run, or the reason why none does."""
    if not fits:
        return (
            "the calibration has no fitted forecast; es.calibrate_forecast or `expsamplers calibrate-forecast` fits one"
        )
    setting = Setting.of(run)
    if not (alike := [fit for fit in fits if not fit.setting.difference(setting)]):
        return f"the calibration's forecasts are {fits[0].setting.difference(setting)}"
    for fit in alike:
        if options.budget(run) == Options(fit.speedup).budget(run):
            is_covered = not fit.rows or options.named_calls(run) <= set(fit.calls)
            return fit if is_covered else "real_steps names steps that the calibration's forecast skips"
    speedups = ", ".join(f"{fit.speedup:g}" for fit in alike)
    return f"the calibration's forecasts are for speedup {speedups}, not {options.speedup:g}"


def _stored_plan(run: HostRun, fit: FittedForecast) -> ForecastPlan:
    rows = tuple(ForecastRow(index in fit.calls, row[2:], *row[:2]) for index, row in enumerate(fit.rows))
    return ForecastPlan(
        rows, run.step_numbers, f"the fitted forecast, with {len(fit.calls)} model calls in {run.steps} steps"
    )
