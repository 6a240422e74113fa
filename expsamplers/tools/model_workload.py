"""A bare model as a workload."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from expsamplers.calibration.runner import Arguments, ModelRunner
from expsamplers.calibration.samplers import Sampler, reference_sampler, textbook_samplers
from expsamplers.core.schedules import FlowMatching
from expsamplers.hosts.diffusers.stock_settings import own_samplers
from expsamplers.runtime.guidance import Model
from expsamplers.runtime.trial import Trial
from expsamplers.solvers.calibration import Calibration, warn_if_unused
from expsamplers.solvers.planner import Solver, choose_plan
from expsamplers.tools.workloads import Workload
lazy from expsamplers.hosts.diffusers.rivals import stock_scheduler

Loop = Callable[[Model, Tensor, int], Tensor]
"""The user's own sampler: `loop(model, noise, steps)` returns the samples."""


class ModelWorkload(Workload):
    """Its rivals are the textbook methods, as we implement them."""

    def __init__(self, runner: ModelRunner, baseline: Any, calls: Sequence[Arguments], first_seed: int) -> None:
        super().__init__(calls, first_seed, None)
        self._runner, self._baseline, self.reference = runner, baseline, reference_sampler({})
        self.is_baseline_foreign = not isinstance(baseline, str)
        if isinstance(baseline, str):
            self.own = quiet = Sampler(baseline, {"method": baseline}, is_usual=True)
            if (solver := Solver(baseline)).is_stochastic:
                quiet = replace(
                    quiet, name=f"{baseline} (without its noise)", options={"method": "euler", "grid": solver.grid}
                )
        elif hasattr(baseline, "set_timesteps"):
            self.own, quiet = own_samplers(baseline)
        elif callable(baseline):
            self.own = quiet = Sampler("your loop", is_usual=True)
        else:
            raise TypeError(f"baseline must be a method's name, a diffusers scheduler or a function, not {baseline!r}")
        self.rivals = [quiet, *(each for each in textbook_samplers() if each.name != quiet.name)]

    def check(self, calibration: Calibration) -> None:
        calibration.check(self._runner.schedule)

    def run_one(self, sampler: Sampler, steps: int, index: int, on_step: Callable[[Tensor], None]) -> float | None:
        arguments, seed = self.calls[index], self.first_seed + index
        if "method" in sampler.options:
            solver = Solver(sampler.options["method"], sampler.options.get("grid"), sampler.options.get("calibration"))

            def choose(request: Any) -> Any:
                warn_if_unused((plan := choose_plan(request, solver)).unused_calibration)
                return plan

            self._runner.run(arguments, seed, Trial(steps, choose, lambda call, x, x0, result: on_step(result)))
            return None
        model, calls = self._runner.model_for(arguments), 0

        def counted(x: Tensor, t: Any) -> Tensor:
            nonlocal calls
            calls += 1
            on_step(x)
            return model(x, t)

        loop = self._stock_loop(sampler) if sampler.stock else self._baseline
        with torch.no_grad(), torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(seed + 1)
            on_step(loop(counted, self._runner.noise_for(arguments, seed), steps))
        return calls

    def _stock_loop(self, sampler: Sampler) -> Loop:

        schedule, scheduler = self._runner.schedule, stock_scheduler(sampler, {})
        is_flow = isinstance(schedule, FlowMatching)
        time_unit = schedule.t_max / scheduler.config.num_train_timesteps if is_flow else 1
        sign = -1 if schedule.model_time(0) else 1  # diffusers' flows run from the data to the noise

        def loop(model: Model, noise: Tensor, steps: int) -> Tensor:
            scheduler.set_timesteps(steps, device=noise.device)
            x = noise * getattr(scheduler, "init_noise_sigma", 1)
            for t in scheduler.timesteps:
                scaled = scheduler.scale_model_input(x, t) if hasattr(scheduler, "scale_model_input") else x
                x = scheduler.step(sign * model(scaled, schedule.model_time(t * time_unit).expand(len(x))), t, x)[0]
            return x

        return loop
