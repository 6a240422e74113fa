"""Running somebody's pipeline with a scheduler of our choice, and leaving it as it was."""

import functools
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch

from expsamplers.calibration.recordings import Pictures
from expsamplers.calibration.runner import Arguments
from expsamplers.core.host_run import NOT_CALIBRATED, HostRun
from expsamplers.core.plan import Plan
from expsamplers.hosts.diffusers.attaching import assign, scheduler_for
from expsamplers.hosts.diffusers.calls import read_call
from expsamplers.hosts.diffusers.handle import forecast
from expsamplers.hosts.diffusers.traits import accepts, is_modular, traits_of
from expsamplers.hosts.diffusers.wrapping import suspended
from expsamplers.runtime.noise import seeded_globally
from expsamplers.runtime.trial import Trial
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


def run_pipeline(
    pipe: Any, scheduler: Any, arguments: Arguments, steps: int | None, seed: int, output_type: str = "latent"
) -> Any:
    """Call the pipeline once with `scheduler`, and return its result. Without `steps`, the arguments say them."""
    keywords: dict[str, Any] = {**arguments, "generator": torch.Generator().manual_seed(seed)}
    keywords |= {"num_inference_steps": steps} if steps else {}
    if accepts(pipe, "output_type"):
        keywords["output_type"] = output_type
    with borrowed(pipe, scheduler), seeded_globally(seed), torch.no_grad():
        return pipe(**keywords)


def can_decode(pipe: Any) -> bool:
    return accepts(pipe, "output_type") and vars(pipe).get("vae", True) is not None


def generate_pictures(pipe: Any, arguments: Arguments, seed: int) -> Pictures:
    """A forecast calibration's `Generate`. The results are decoded, where the pipeline can do that."""
    with suspended(pipe), forecast(pipe):
        result = run_pipeline(pipe, pipe.scheduler, arguments, None, seed, "pil" if can_decode(pipe) else "latent")
    if is_modular(pipe) and not isinstance(result, torch.Tensor | list):
        result = result.get("latents")
    samples = result if isinstance(result, torch.Tensor | list) else result[0]
    if isinstance(samples, torch.Tensor):
        return Pictures(samples)
    values = torch.from_numpy(np.array(samples))  # pictures, or lists of frames
    return Pictures(values, 255.0 if values.dtype == torch.uint8 else None)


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
        config, run = self._scheduler.config, HostRun(request.steps, guidance=request.guidance)
        is_like_turbo = config.get("timestep_spacing") == "trailing" and not run.is_guided
        is_like_schnell = run.is_like_schnell(request.schedule) and not config.get("use_dynamic_shifting")
        if self._may_be_student and (is_like_turbo or is_like_schnell):
            raise ValueError(f"{NOT_CALIBRATED}. If it is an ordinary one, attach(pipe, distilled=False) first")
        return trial.choose(request)

    def run(self, arguments: Arguments, seed: int, trial: Trial) -> None:
        scheduler = self._scheduler.fork()
        scheduler.trial = trial._replace(choose=functools.partial(self._checked_choice, trial))
        whole = {"strength": 1.0} if read_call(self._pipe, arguments).strength < 1 else {}
        run_pipeline(self._pipe, scheduler, {**arguments, **whole}, trial.steps, seed)
        if scheduler.step_index != trial.steps:
            kind = type(self._pipe).__name__
            raise ValueError(f"this {kind} call did not take all {trial.steps} steps of its scheduler")
