"""`k_sigmas`: our levels, for a host's sampler."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from expsamplers.core.grids import Grid, check_steps
from expsamplers.core.schedules import Schedule
from expsamplers.hosts.kdiffusion.host import SD_BETAS, SD_RANGE, Sampling, check_range, usable
from expsamplers.solvers.calibration import CalibrationSource, warn_if_unused
from expsamplers.solvers.names import resolve_names
from expsamplers.solvers.planner import Solver, choose_plan
from expsamplers.solvers.request import Request, check_guidance

_EVEN_IN_TIME = ("linspace", "leading", "trailing", "beta")


def k_sigmas(
    steps: int,
    sigma_min: float | None = None,
    sigma_max: float | None = None,
    *,
    calibration: CalibrationSource = None,
    flow: bool = False,
    shift: float = 3.0,
    grid: str | Grid | None = None,
    guidance: float | None = None,
    latent_shape: Sequence[int] | None = None,
    first: float | None = None,
    last: float = 0.0,
) -> Tensor:
    """The `steps` + 1 sigmas that the default sampler, or the calibration, would choose.

    Args:
        steps: The number of steps.
        sigma_min: The model's lowest sigma. By default the calibration's, or Stable Diffusion's. Not for a flow.
        sigma_max: The same for its highest, which must be the calibration's.
        calibration: As for `k_sampler`.
        flow: Whether the model is a flow.
        shift: A flow's shift. For FLUX, that is e^μ.
        grid: A key of `GRIDS`, in place of our choice. One that is even in t needs a flow or Stable Diffusion's range.
        guidance: The guidance scale, which a calibration of several scales needs.
        latent_shape: The shape of one sample. A large latent gets higher levels. By default the calibration's.
        first: The sigma to start from, for img2img or a second stage.
        last: The sigma to stop at.
    """
    check_guidance(guidance)
    measured = usable(calibration, flow)
    low, high = measured.schedule.ratio_range if measured and measured.schedule and not flow else SD_RANGE
    sampling = Sampling(flow, float(sigma_min or low), float(sigma_max or min(high, 1e4)), shift)
    check_range(measured, sampling)
    schedule = _schedule_for(sampling, grid)

    def time(sigma: float | None) -> float | None:
        return float(sigma if flow else schedule.time(np.array(float(sigma)))) if sigma else None

    is_top = math.isclose(first or 0, 1.0 if flow else sampling.highest, rel_tol=1e-5)
    request = Request.read(schedule, check_steps(steps), start=None if is_top else time(first), end=time(last))
    shape = latent_shape or (measured.latent_shape if measured else None)
    request = replace(request, guidance=guidance, size=math.prod(shape) if shape else None)
    plan = choose_plan(request, Solver(None, grid, measured))
    warn_if_unused(plan.unused_calibration)
    return torch.tensor([level.sigma if flow else level.ratio for level in plan.levels], dtype=torch.float32)


def _schedule_for(sampling: Sampling, grid: str | Grid | None) -> Schedule:
    """Hosts space `normal`, `simple` and `beta` in the model's timesteps, which a range of sigmas does not tell."""
    if sampling.is_flow or not isinstance(grid, str) or resolve_names(None, grid)[1] not in _EVEN_IN_TIME:
        return sampling.schedule()
    if not np.allclose((sampling.lowest, sampling.highest), SD_RANGE, rtol=0.03):
        raise ValueError(f"the grid {grid!r} is spaced in the model's own timesteps; take it from the host's scheduler")
    return SD_BETAS
