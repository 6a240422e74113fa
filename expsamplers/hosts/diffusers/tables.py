"""What training scripts and editing pipelines use of a scheduler: its tables, and the forward process."""

from typing import Any

import diffusers
import numpy as np
import torch
from torch import Tensor

from expsamplers.core.grids import within
from expsamplers.core.schedules import FlowMatching
from expsamplers.hosts.diffusers.settings import Settings


class Table:
    """An attribute that is read from the scheduler's `tables`, and that callers may assign."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, scheduler: Any, owner: type) -> Any:
        if scheduler is None:
            return self
        if self._name not in (tables := scheduler.tables(self._name)):
            raise AttributeError(self._name)
        return tables[self._name]

    def __set__(self, scheduler: Any, value: Tensor) -> None:
        scheduler.assign_table(self._name, value)


def training_tables(settings: Settings) -> dict[str, Tensor]:
    """The tables of a scheduler that has not begun a run, with one entry for each training timestep."""
    config = settings.config
    if settings.betas is not None:
        zero_snr = bool(config.get("rescale_betas_zero_snr"))
        ddpm = diffusers.DDPMScheduler(
            len(settings.betas), trained_betas=settings.betas, rescale_betas_zero_snr=zero_snr
        )
        tables = {name: getattr(ddpm, name) for name in ("betas", "alphas", "alphas_cumprod", "timesteps")}
        return tables | {"sigmas": (1 / ddpm.alphas_cumprod.clamp(min=1e-24) - 1).sqrt().flip(0)}
    schedule, count = settings.schedule, config["num_train_timesteps"]
    if isinstance(schedule, FlowMatching):
        times = FlowMatching(schedule.shift, t_max=schedule.t_max).warp(np.linspace(schedule.t_max, 1, count))
        sigmas = times / schedule.t_max
    else:
        times = np.linspace(schedule.t_max, schedule.t_min, count)
        sigmas = settings.sigmas_of(schedule.levels(times)).numpy()
    return {"timesteps": torch.tensor(times, dtype=torch.float32), "sigmas": torch.tensor(sigmas, dtype=torch.float32)}


def alpha_sigma(
    settings: Settings, alphas_cumprod: Tensor | None, timesteps: Tensor, like: Tensor, noise: Tensor
) -> Tensor:
    """α and σ at one timestep or at one per sample, shaped to multiply `like`."""
    try:
        batch = torch.broadcast_shapes(like.shape, noise.shape)[0]
    except RuntimeError as error:
        raise ValueError(f"noise of shape {tuple(noise.shape)} does not fit samples of {tuple(like.shape)}") from error
    if not timesteps.numel():
        raise ValueError("the strength is too low to leave a single step; raise it, or num_inference_steps")
    if timesteps.numel() != 1 and batch not in (1, timesteps.numel()):
        raise ValueError(f"{timesteps.numel()} timesteps do not match a batch of {batch}")
    dtype, times = torch.promote_types(like.dtype, torch.float32), np.array(timesteps.flatten().tolist())
    if alphas_cumprod is not None and not timesteps.is_floating_point():
        within(times, -len(alphas_cumprod), len(alphas_cumprod) - 1, "timesteps")
        signal = alphas_cumprod[times].to(like.device, dtype)
        columns = torch.stack([signal, 1 - signal]).sqrt()
    else:
        times = settings.model_time(times.astype(np.float64))
        times = within(times, *settings.schedule.domain, "timesteps", slack=0.005)  # bfloat16 rounds 999 to 1000
        columns = torch.tensor(np.array(settings.schedule.alpha_sigma(times)), dtype=dtype, device=like.device)
    return columns.view(2, -1, *[1] * (like.ndim - 1))
