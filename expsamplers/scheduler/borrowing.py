"""Running somebody's pipeline with a scheduler of our choice, and leaving it as it was."""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch

from expsamplers.calibration.runner import Arguments
from expsamplers.core.schedules import FlowMatching
from expsamplers.runtime.trial import Trial
from expsamplers.scheduler.attaching import assign
from expsamplers.scheduler.protocol import ExpScheduler


def accepts(pipe: Any, name: str) -> bool:
    """Whether a call of the pipeline takes this keyword."""
    return name in inspect.signature(pipe.__call__).parameters


@contextmanager
def _borrowed(pipe: Any, scheduler: Any) -> Iterator[None]:
    original, progress_bar = pipe.scheduler, getattr(pipe, "_progress_bar_config", {})
    try:
        assign(pipe, scheduler)
        pipe._progress_bar_config = {"disable": True}
        yield
    finally:
        assign(pipe, original)
        pipe._progress_bar_config = progress_bar


def run_pipeline(
    pipe: Any, scheduler: Any, arguments: Arguments, steps: int, seed: int, output_type: str = "latent"
) -> Any:
    """Call the pipeline once with `scheduler`, and return its result."""
    keywords = {**arguments, "num_inference_steps": steps, "generator": torch.Generator().manual_seed(seed)}
    if accepts(pipe, "output_type"):
        keywords["output_type"] = output_type
    # Some pipelines also draw from the global generator, and every run of a seed must see the same values.
    with _borrowed(pipe, scheduler), torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.default_generator.manual_seed(seed + 2**32)
        return pipe(**keywords)


class PipelineRunner:
    """A calibration's `Runner`, for which a run is one call of the pipeline."""

    def __init__(self, pipe: Any, integer_timesteps: bool) -> None:
        config = pipe.scheduler.config
        integers = integer_timesteps or config.get("integer_timesteps", False)
        self._pipe = pipe
        self._scheduler = ExpScheduler.from_config(config, method=None, denoise_final=True, integer_timesteps=integers)
        self.schedule = self._scheduler.schedule
        # FLUX and its kin round each timestep to the latents' dtype before the model sees it.
        rounds = isinstance(self.schedule, FlowMatching) and getattr(pipe, "dtype", None) == torch.bfloat16
        self.time_format = "int64" if integers else "bfloat16" if rounds else "float32"

    def run(self, arguments: Arguments, seed: int, trial: Trial) -> None:
        scheduler = self._scheduler.fork()
        scheduler.trial = trial
        run_pipeline(self._pipe, scheduler, arguments, trial.steps, seed)
        if scheduler.step_index != trial.steps:
            kind = type(self._pipe).__name__
            raise ValueError(f"this {kind} call did not take all {trial.steps} steps of its scheduler")
