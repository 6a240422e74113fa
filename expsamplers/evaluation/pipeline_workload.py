"""A diffusers pipeline as a workload."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from PIL.Image import Image
from torch import Tensor

from expsamplers.calibration.runner import Arguments
from expsamplers.evaluation import rivals
from expsamplers.evaluation.samplers import Sampler, own_sampler, reference_sampler, stock_samplers
from expsamplers.evaluation.workloads import Workload
from expsamplers.pipelines.calls import read_call
from expsamplers.pipelines.traits import accepts, traits_of
from expsamplers.planning.calibration import Calibration
from expsamplers.scheduler.attaching import scheduler_for
from expsamplers.scheduler.borrowing import run_pipeline
from expsamplers.scheduler.protocol import ExpScheduler
from expsamplers.scheduler.stock import replaced_scheduler


class PipelineWorkload(Workload):
    """The pipeline's scheduler is put back after each run."""

    def __init__(self, pipe: Any, calls: Sequence[Arguments], first_seed: int, cache: Path | None = None) -> None:
        super().__init__(calls, first_seed, cache)
        traits_of(pipe).check_measurable()
        self.pipe, self._ours = pipe, scheduler_for(pipe, method=None)
        if any(read_call(pipe, call).strength < 1 for call in calls):
            raise ValueError("an edit starts at another level for each number of steps; compare at strength=1")
        config = self._ours.config
        own = replaced_scheduler(config) if isinstance(pipe.scheduler, ExpScheduler) else pipe.scheduler
        if isinstance(pipe.scheduler, ExpScheduler):
            self.calibration = pipe.scheduler.settings.solver.calibration
        self.reference, self.rivals = reference_sampler(config), [own_sampler(own), *stock_samplers(config)]
        if traits_of(pipe).family.keeps_sigmas:  # its network learnt the shift, which must stay
            self.reference = Sampler("reference", {"method": "unipc_2"})

    def check(self, calibration: Calibration) -> None:
        scheduler_for(self.pipe, calibration=calibration)

    def identity(self) -> object:
        networks = [part for part in self.pipe.components.values() if hasattr(part, "device")]
        return [self.pipe, [part.device.type for part in networks]]

    def run_one(self, sampler: Sampler, steps: int, index: int, on_step: Callable[[Tensor], None]) -> None:
        scheduler = rivals.build(sampler, self._ours, on_step)
        run_pipeline(self.pipe, scheduler, self.calls[index], steps, self.first_seed + index)

    def pictures(self, latents: Tensor, limit: int) -> list[Image]:
        """Only the pipeline knows how to decode, so it runs two steps that end on these latents.

        After a single step, PixArt would decode the predicted x0.
        """
        pictures: list[Image] = []
        scheduler = ExpScheduler.from_config(self._ours.config, distilled=False)

        def overwrite(state: Tensor) -> None:
            if scheduler.step_index == 2:
                state.copy_(latents[len(pictures) : len(pictures) + len(state)])

        scheduler.on_step = overwrite
        for call in self.calls if accepts(self.pipe, "output_type") else ():
            if len(pictures) < limit:
                made = run_pipeline(self.pipe, scheduler, call, 2, self.first_seed, output_type="pil")[0]
                if not isinstance(made[0], Image | list):
                    return []
                pictures += [item if isinstance(item, Image) else item[len(item) // 2] for item in made]  # mid-video
        return pictures[:limit]
