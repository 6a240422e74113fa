"""One call of a pipeline under a forecast: it follows the scheduler's steps, and decides which run the networks."""

import functools
import inspect
import math
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from expsamplers.forecasting.forecaster import Forecaster
from expsamplers.forecasting.plan import ForecastPlan
from expsamplers.forecasting.planner import NOISY_ETA, ForecastRequest, choose_forecast, every_call
from expsamplers.hosts.diffusers.calls import Call
from expsamplers.hosts.diffusers.reading import FEW_STEP_CLASSES, StockRun, class_name, read_run
from expsamplers.hosts.diffusers.traits import Traits
from expsamplers.solvers import students
from expsamplers.solvers.calibration import Calibration


class _Run:
    """The steps from one `set_timesteps` on.

    Attributes:
        step: The position of the next step, among the scheduler's timesteps.
        origin: The position of the plan's first row.
    """

    def __init__(self, stock: StockRun, request: ForecastRequest, plan: ForecastPlan, start: int) -> None:
        self.stock, self.request, self.forecaster = stock, request, Forecaster(plan, stock.threshold)
        self.step = self.origin = start
        self.end, self.calls = start + request.steps, 0

    @property
    def skips(self) -> bool:
        return self.step < self.end and self.forecaster.plan.rows[self.step - self.origin].forecast is not None

    def begin_afresh(self, calibration: Calibration | None) -> None:
        """The networks were called in another way, so no slope through the earlier outputs is true."""
        if self.forecaster.plan.depth and self.step < self.end:
            levels = self.stock.levels[self.step : self.end + 1]
            rest = replace(self.request, levels=levels, calls=max(1, self.request.calls - self.calls))
            self.forecaster, self.origin = (
                Forecaster(choose_forecast(rest, calibration), self.stock.threshold),
                self.step,
            )


class Session:
    """Use `keep` as the networks' gatekeeper, inside `following`."""

    def __init__(self, scheduler: Any, traits: Traits, call: Call, speedup: float, calibration: Calibration | None):
        self._scheduler, self._traits, self._call = scheduler, traits, call
        self._speedup, self._calibration = speedup, calibration
        self._thread, self._signature = threading.get_ident(), inspect.signature(scheduler.step)
        self._is_few_step = class_name(scheduler) in FEW_STEP_CLASSES or scheduler.config.get("stochastic_sampling")
        self._stock: StockRun | None = None
        self._run: _Run | None = None
        self._results: dict[tuple[Any, ...], Any] = {}  # of the latest step that ran the networks, by kind of call
        self._kinds: dict[tuple[Any, ...], Any] = {}  # of this step's calls
        self._is_skipping = self._is_changed = False
        self.model_calls = 0
        self.plan: ForecastPlan | None = None

    @contextmanager
    def following(self) -> Iterator[None]:
        """While this lasts, the scheduler's own methods are wrapped. Pipelines inspect their signatures, which stay."""
        attributes, wrappers = vars(self._scheduler), {"step": self._step, "set_timesteps": self._set_timesteps}
        before = {name: attributes[name] for name in wrappers if name in attributes}
        for name, wrapper in wrappers.items():
            method = getattr(self._scheduler, name)
            attributes[name] = functools.wraps(method)(functools.partial(self._in_this_thread, wrapper, method))
        try:
            yield
        finally:
            for name in wrappers:
                del attributes[name]
            attributes.update(before)

    def _in_this_thread(self, wrapper: Callable[..., Any], method: Any, /, *args: Any, **keywords: Any) -> Any:
        if threading.get_ident() != self._thread:
            raise RuntimeError("a forecast is running on this scheduler in another thread; give each its own")
        return wrapper(method, *args, **keywords)

    def _set_timesteps(self, set_timesteps: Any, /, *args: Any, **keywords: Any) -> Any:
        result = set_timesteps(*args, **keywords)
        self._stock, self._run = None if self._is_few_step else read_run(self._scheduler), None
        return result

    def keep(self, kind: tuple[Any, ...], run_network: Callable[[], Any]) -> Any:
        """A skipped call gets the latest result of its kind, which only fills the place until `step` replaces it."""
        if not self._kinds:
            self._is_skipping = bool(self._run and self._run.skips and kind in self._results) and not self._is_changed
        is_skipped = self._is_skipping and kind in self._results
        self._kinds[kind] = result = self._results[kind] if is_skipped else run_network()
        return result

    def _step(self, step: Any, /, *args: Any, **keywords: Any) -> Any:
        kinds, self._kinds = self._kinds, {}
        if not kinds:  # Cosmos steps twice on one output
            return step(*args, **keywords)
        bound = self._signature.bind(*args, **keywords)
        given, is_skipping = bound.arguments, self._is_skipping
        self.model_calls += not is_skipping
        if self._stock is None:
            self.plan = every_call((), "the scheduler is for a few-step model, so there is nothing to skip")
            return step(*args, **keywords)
        if self._run is None or self._run.step == len(self._stock.levels) - 1:  # some loops rewind their scheduler
            self._run = self._begin(self._stock, given["timestep"], given["sample"], given.get("eta"))
        elif is_skipping:
            self._is_changed = kinds.keys() != self._results.keys()  # so the next step runs the networks
        elif self._is_changed or kinds.keys() != self._results.keys():
            self._run.begin_afresh(self._calibration)
            self._is_changed = False
        if not is_skipping:
            self._results = kinds
        return self._forecast_step(self._run, step, bound, is_skipping)

    def _forecast_step(self, run: _Run, step: Any, bound: inspect.BoundArguments, is_skipping: bool) -> Any:
        position, run.step = run.step, run.step + 1
        if position >= run.end:
            return step(*bound.args, **bound.kwargs)
        x, output = bound.arguments["sample"], bound.arguments["model_output"]
        row, form, channels = position - run.origin, run.stock.output_forms[position], x.shape[1]
        has_variance = output.shape[1] == 2 * channels  # a learned variance is held
        if is_skipping:
            forecast = run.forecaster.output(row, x, form).to(output.dtype)
            bound.arguments["model_output"] = (
                torch.cat([forecast, output[:, channels:]], 1) if has_variance else forecast
            )
            return step(*bound.args, **bound.kwargs)
        run.calls += 1
        correction = run.forecaster.record(row, x, output[:, :channels] if has_variance else output, form)
        result = step(*bound.args, **bound.kwargs)
        if correction is not None:
            result[0].add_(correction, alpha=run.forecaster.plan.rows[row].carried)
            # UniPC and SA-Solver redo this step from their own copy of its sample.
            if (last_sample := getattr(self._scheduler, "last_sample", None)) is not None:
                self._scheduler.last_sample = (last_sample + correction).to(last_sample.dtype)
        return result

    def _begin(self, stock: StockRun, timestep: Any, sample: Tensor, eta: float | None) -> _Run:
        scheduler, call, timesteps = self._scheduler, self._call, self._scheduler.timesteps
        start, end = self._position_of(timestep), len(timesteps)
        if call.denoising_end:  # a base stops where SDXL's pipelines cut its timesteps
            cutoff = round(scheduler.config.num_train_timesteps * (1 - call.denoising_end))
            end = max(start + 1, sum(t >= cutoff for t in stock.timesteps))
        # PNDM makes a call more than it has steps.
        steps = end - start - (end - start > 2 and class_name(scheduler) == "PNDMScheduler")
        request = ForecastRequest(
            stock.levels[start : end + 1],
            top=stock.levels[0].ratio,
            calls=end - start if self._speedup == 1 else math.ceil(steps / self._speedup - 1e-9),
            guidance=call.guidance,
            size=math.prod(sample.shape[1:]),
            adds_noise=stock.adds_noise or ((eta or 0) >= NOISY_ETA and class_name(scheduler).startswith("DDIM")),
        )
        is_likely = self._traits.takes_prompt or scheduler.config.get("timestep_spacing") == "trailing"
        if self._traits.is_distilled:
            self.plan = every_call(request.levels, f"{students.DECLARED}, so there is nothing to skip")
        elif is_likely and not self._calibration and students.could_be_student(steps, call.guidance):
            self.plan = every_call(request.levels, students.NOTHING_TO_SKIP)
        else:
            self.plan = choose_forecast(request, self._calibration)
        self._is_changed = False
        return _Run(stock, request, self.plan, start)

    def _position_of(self, timestep: Any) -> int:
        """Where a run starts. An element of the scheduler's timesteps tells by its address."""
        timesteps, stock = self._scheduler.timesteps, self._stock
        if (begin_index := getattr(self._scheduler, "begin_index", None)) is not None:
            return int(begin_index)
        offset = (timestep.data_ptr() - timesteps.data_ptr()) // timesteps.itemsize if torch.is_tensor(timestep) else -1
        if 0 <= offset < len(timesteps):
            return int(offset)
        value, published = float(torch.as_tensor(timestep).flatten()[0]), stock.timesteps if stock else ()
        return min(range(len(published)), key=lambda position: abs(published[position] - value))
