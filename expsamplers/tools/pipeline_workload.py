"""A diffusers pipeline as a workload."""

import math
from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from PIL.Image import Image
from torch import Tensor

from expsamplers.calibration.runner import Arguments
from expsamplers.calibration.samplers import Sampler, reference_sampler
from expsamplers.hosts.diffusers import caches, rivals
from expsamplers.hosts.diffusers.attaching import can_swap, own_scheduler, scheduler_for
from expsamplers.hosts.diffusers.borrowing import borrowed, can_decode, run_pipeline
from expsamplers.hosts.diffusers.calls import read_call
from expsamplers.hosts.diffusers.handle import check_calibration, forecast
from expsamplers.hosts.diffusers.protocol import ExpScheduler
from expsamplers.hosts.diffusers.stock_settings import cache_samplers, own_samplers, stock_samplers
from expsamplers.hosts.diffusers.traits import traits_of
from expsamplers.hosts.diffusers.wrapping import suspended
from expsamplers.solvers.calibration import Calibration
from expsamplers.tools.workloads import Workload


class _StartedError(Exception):
    """Ends a run after its first step."""


class PipelineWorkload(Workload):
    """The pipeline's scheduler, cache and forecast are put back after each run."""

    def __init__(self, pipe: Any, calls: Sequence[Arguments], first_seed: int, cache: Path | None = None) -> None:
        super().__init__(calls, first_seed, cache)
        traits = traits_of(pipe)
        traits.check_measurable()
        self.pipe, self.can_swap, self.can_forecast = pipe, can_swap(pipe), not traits.family.forecast_refusal
        strengths = {read_call(pipe, call).strength for call in calls}
        if len(strengths) > 1:
            raise ValueError("the calls have different strengths; compare one at a time")
        (self.strength,) = strengths
        self.calibration = (
            pipe.scheduler.settings.solver.calibration if isinstance(pipe.scheduler, ExpScheduler) else None
        )
        self.own, quiet = own_samplers(own_scheduler(pipe), any(call.get("eta") for call in calls))
        self._ours, self.rivals, self.reference = None, [self.own], self.own
        if self.can_swap:
            self._ours = scheduler_for(pipe, method=None)
            # Under another scheduler an edit starts at another level, and so is another edit.
            self.rivals = [quiet, *(stock_samplers(self._ours.config) if self.strength == 1 else ())]
            self.reference = reference_sampler(self._ours.config)
            if traits.family.keeps_sigmas or self.strength < 1:  # its network learnt the shift, or the start is set
                self.reference = Sampler("reference", {"method": "unipc_2", "grid": None, "distilled": False})
        self._users_caches = caches.enabled_caches(pipe)
        self._full_work: dict[int, float] = {}

    def check(self, calibration: Calibration) -> None:
        check_calibration(self.pipe, calibration)

    def identity(self) -> object:
        networks = [part for part in self.pipe.components.values() if hasattr(part, "device")]
        return [self.pipe, [part.device.type for part in networks]]

    def cache_samplers(self, steps: int) -> list[Sampler]:
        if not caches.cacheable_networks(self.pipe) or self.strength < 1:
            return []
        ratios = caches.magnitude_ratios(
            self.pipe, steps, lambda: self._call(self._build(self.own), self.own, steps, 0)
        )
        return cache_samplers(self.own, steps, ratios)

    def start_of(self, steps: int) -> float | None:
        if self.strength == 1 or not self.can_swap:
            return None

        def stop(_: Tensor) -> None:
            raise _StartedError

        sampler = Sampler("start", {"method": None})
        with suppress(_StartedError):
            self._call(scheduler := self._build(sampler, stop), sampler, steps, 0)
        return float(scheduler.plan.levels[0].t)

    def _build(self, sampler: Sampler, on_step: Callable[[Tensor], None] = lambda _: None) -> Any:
        if (
            self._ours and sampler.start is not None and sampler.start <= self._ours.schedule.t_min
        ):  # there is no step left to take
            sampler = replace(sampler, options={**sampler.options, "method": "euler"})
        self.latest_scheduler = rivals.build(sampler, self._ours, on_step)  # whose plan says what ran
        return self.latest_scheduler

    def _call(self, scheduler: Any, sampler: Sampler, steps: int, index: int) -> int | None:
        """Return a forecast's model calls."""
        call = {name: value for name, value in self.calls[index].items() if name != "eta" or sampler.is_own}
        with ExitStack() as context:
            context.enter_context(suspended(self.pipe))
            context.enter_context(borrowed(self.pipe, scheduler))
            handle = sampler.speedup and context.enter_context(
                forecast(self.pipe, sampler.speedup, sampler.calibration)
            )
            run_pipeline(self.pipe, scheduler, call, steps, self.first_seed + index)
            self.ignored_calibration = bool(handle and handle.plan and handle.plan.unused_calibration)
            return handle.model_calls if handle else None

    def run_one(self, sampler: Sampler, steps: int, index: int, on_step: Callable[[Tensor], None]) -> float | None:
        """A cache that the user has on belongs to their own setting alone."""
        configs = self._users_caches if sampler.stock and sampler.name.startswith("your") else {}
        if sampler.cache:
            configs = dict.fromkeys(caches.cacheable_networks(self.pipe), caches.cache_config(*sampler.cache))
        if not configs and not self._users_caches:
            return self._call(self._build(sampler, on_step), sampler, steps, index)
        with caches.with_caches(self.pipe, configs), caches.counting_work(list(configs)) as work:
            calls = self._call(self._build(sampler, on_step), sampler, steps, index)
        return sum(work) / self._work_of_a_call(list(configs), index) if configs else calls

    def _work_of_a_call(self, networks: list[Any], index: int) -> float:
        if index not in self._full_work:
            sampler, states = Sampler("count", {"method": "euler"}) if self._ours else self.own, list[Tensor]()
            with caches.with_caches(self.pipe, {}), caches.counting_work(networks) as work:
                self._call(self._build(sampler, states.append), sampler, math.ceil(2 / self.strength), index)
            self._full_work[index] = sum(work) / len(states)
        return self._full_work[index]

    def pictures(self, latents: Tensor, limit: int) -> list[Image]:
        """Only the pipeline knows how to decode, so it runs two steps that end on these latents.

        After a single step, PixArt would decode the predicted x0.
        """
        pictures: list[Image] = []

        def overwrite(state: Tensor) -> None:
            wanted = latents[len(pictures) : len(pictures) + len(state)]
            if wanted.shape == state.shape:
                state.copy_(wanted)

        sampler = Sampler("decoding", {"method": None, "distilled": False}) if self._ours else self.own
        scheduler, steps = rivals.build(sampler, self._ours, overwrite), math.ceil(2 / self.strength)
        for call in self.calls if can_decode(self.pipe) else ():
            if len(pictures) < limit:
                with suspended(self.pipe):
                    made = run_pipeline(self.pipe, scheduler, call, steps, self.first_seed, output_type="pil")[0]
                if not isinstance(made[0], Image | list):
                    return []
                pictures += [item if isinstance(item, Image) else item[len(item) // 2] for item in made]  # mid-video
        return pictures[:limit]
