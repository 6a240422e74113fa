"""Stock diffusers schedulers, made to run in any pipeline of their family, so that none drops out of a comparison."""

import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import diffusers
from torch import Tensor

from expsamplers.calibration.samplers import Sampler
from expsamplers.core.grids import GRIDS, snap
from expsamplers.core.schedules import FlowMatching
from expsamplers.hosts.diffusers.protocol import ExpScheduler

_SOLVER_KEYS = ("solver_type", "algorithm_type", "final_sigmas_type", "timestep_spacing", "use_lu_lambdas")


def build(sampler: Sampler, ours: ExpScheduler | None, on_step: Callable[[Tensor], None]) -> Any:
    """The sampler's scheduler for the model that `ours` describes. `on_step` is shown each new state."""
    if ours is None:  # only the user's own scheduler can run
        _watch_steps(scheduler := stock_scheduler(sampler, {}), on_step)
        return scheduler
    if sampler.stock is None:
        scheduler = ExpScheduler.from_config(ours.config, **sampler.options)
        scheduler.on_step, scheduler.edit_start = on_step, sampler.start
        return scheduler
    stock = stock_scheduler(sampler, {key: value for key, value in ours.config.items() if key not in _SOLVER_KEYS})
    _watch_steps(stock, on_step)
    if sampler.grid or (
        stock.config.get("use_flow_sigmas") and not sampler.name.startswith("your") and not sampler.is_own
    ):
        _keep_own_grid(stock, sampler.grid, ours)
    return stock


def stock_scheduler(sampler: Sampler, inherited: Mapping[str, Any]) -> Any:
    stock_class, config = getattr(diffusers, str(sampler.stock)), {**inherited, **sampler.options}
    parameters = inspect.signature(stock_class).parameters
    stock = stock_class(**{key: value for key, value in config.items() if key in parameters})
    # Pipelines read some keys that the class does not have, such as those from which they compute mu.
    stock.register_to_config(**{key: value for key, value in config.items() if key not in parameters and key[0] != "_"})
    return stock


@contextmanager
def watching_steps(scheduler: Any, on_step: Callable[[Tensor], None]) -> Iterator[None]:
    """While this lasts, `on_step` is shown each new state of a stock scheduler."""
    _watch_steps(scheduler, on_step)
    try:
        yield
    finally:
        del scheduler.step


def _watch_steps(scheduler: Any, on_step: Callable[[Tensor], None]) -> None:
    """The signature stays, as pipelines inspect it."""
    step = scheduler.step
    # DDPMPipeline and DDIMPipeline send these to any scheduler, which would rule out stock UniPC and DEIS.
    refused = {"generator", "eta", "use_clipped_model_output"} - inspect.signature(step).parameters.keys()

    @functools.wraps(step)
    def watched(*args: Any, **keywords: Any) -> Any:
        result = step(*args, **{name: value for name, value in keywords.items() if name not in refused})
        on_step(result[0])
        return result

    scheduler.step = watched


def _keep_own_grid(scheduler: Any, grid: str | None, ours: ExpScheduler) -> None:
    """The multistep classes refuse the sigmas and the mu that FLUX and its kin send, so take only their meaning."""
    set_timesteps, is_dynamic = scheduler.set_timesteps, scheduler.config.get("use_dynamic_shifting")

    def tolerant(
        num_inference_steps: int | None = None,
        device: Any = None,
        timesteps: Any = None,
        sigmas: Any = None,
        mu: float | None = None,
    ) -> None:
        steps = num_inference_steps or len(sigmas)
        if grid:
            times = snap(ours.schedule, GRIDS[grid](ours.schedule, steps), "int64")
            return set_timesteps(timesteps=times.astype(int).tolist(), device=device)
        if is_dynamic and isinstance(shifted := ours.settings.schedule_at(mu), FlowMatching):
            scheduler.register_to_config(flow_shift=shifted.shift, use_dynamic_shifting=False)
        return set_timesteps(steps, device=device)

    scheduler.set_timesteps = tolerant
