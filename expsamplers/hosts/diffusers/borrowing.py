"""Running somebody's pipeline with a scheduler of our choice, and leaving it as it was."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from expsamplers.calibration.runner import Arguments
from expsamplers.core.plan import Plan
from expsamplers.hosts.diffusers.attaching import assign, scheduler_for
from expsamplers.hosts.diffusers.calls import read_call
from expsamplers.hosts.diffusers.traits import accepts, traits_of
from expsamplers.runtime.noise import hashed_seed
from expsamplers.runtime.trial import Trial
from expsamplers.solvers import students
from expsamplers.solvers.request import Request


@contextmanager
def borrowed(pipe: Any, scheduler: Any) -> Iterator[None]:
    """While this lasts, the pipeline has that scheduler and no progress bar."""
    original, progress_bar = pipe.scheduler, getattr(pipe, "_progress_bar_config", {})
    try:
        assign(pipe, scheduler)
        pipe._progress_bar_config = {"disable": True}
        yield
    finally:
        assign(pipe, original)
        pipe._progress_bar_config = progress_bar


@contextmanager
def _seeded_globally(seed: int) -> Iterator[None]:
    """Some pipelines also draw from torch's global generators, and every run of a seed must see the same values."""
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    devices = range(torch.accelerator.device_count()) if accelerator else ()
    with torch.random.fork_rng(devices, device_type=accelerator.type if accelerator else "cuda"):
        torch.manual_seed(hashed_seed(seed))  # another stream than the initial noise's
        yield


def run_pipeline(
    pipe: Any, scheduler: Any, arguments: Arguments, steps: int, seed: int, output_type: str = "latent"
) -> Any:
    """Call the pipeline once with `scheduler`, and return its result."""
    keywords = {**arguments, "num_inference_steps": steps, "generator": torch.Generator().manual_seed(seed)}
    if accepts(pipe, "output_type"):
        keywords["output_type"] = output_type
    with borrowed(pipe, scheduler), _seeded_globally(seed), torch.no_grad():
        return pipe(**keywords)


class PipelineRunner:
    """A calibration's `Runner`, for which a run is one call of the pipeline. An edit runs at full strength."""

    scale_keywords = ("guidance_scale", "guidance_scale_2", "true_cfg_scale", "pag_scale")

    def __init__(self, pipe: Any, integer_timesteps: bool) -> None:
        traits = traits_of(pipe)
        if traits.is_distilled or pipe.scheduler.config.get("distilled"):
            raise ValueError("this model is distilled: it predicts whole steps, which a calibration cannot improve")
        self._may_be_student = traits.takes_prompt and pipe.scheduler.config.get("distilled") is None
        traits.check_measurable()
        options = {"integer_timesteps": True} if integer_timesteps else {}
        self._pipe, self.architecture = pipe, traits.architecture
        self._scheduler = scheduler_for(
            pipe, method=None, guidance=None, distilled=False, denoise_final=True, **options
        )
        self.schedule = self._scheduler.schedule

    def _checked_choice(self, trial: Trial, request: Request) -> Plan:
        """Only a call tells its guidance, and so whether the model is like schnell or Turbo."""
        config = self._scheduler.config
        is_like_turbo = config.get("timestep_spacing") == "trailing" and students.could_be_student(0, request.guidance)
        is_like_schnell = students.is_like_schnell(request.schedule, request.guidance)
        if self._may_be_student and (is_like_turbo or (is_like_schnell and not config.get("use_dynamic_shifting"))):
            raise ValueError(
                f"{students.NOT_CALIBRATED}. If it is an ordinary one, attach(pipe, distilled=False) first"
            )
        return trial.choose(request)

    def run(self, arguments: Arguments, seed: int, trial: Trial) -> None:
        scheduler = self._scheduler.fork()
        scheduler.trial = trial._replace(choose=functools.partial(self._checked_choice, trial))
        whole = {"strength": 1.0} if read_call(self._pipe, arguments).strength < 1 else {}
        run_pipeline(self._pipe, scheduler, {**arguments, **whole}, trial.steps, seed)
        if scheduler.step_index != trial.steps:
            kind = type(self._pipe).__name__
            raise ValueError(f"this {kind} call did not take all {trial.steps} steps of its scheduler")
