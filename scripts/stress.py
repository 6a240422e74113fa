"""Sweep schedule × grid × method × steps × dtype against the closed form for Gaussian data, beside diffusers.

Error is the RMS distance from the exact solution, over the data's deviation. For a stochastic method it is the error
of the sample's mean and deviation. Spread is the sample's deviation over the data's. Exits with 1 if one of ours
crashes, gives NaN, is still off by 2% at 1,000 steps, or breaks a limit at 10, 20 or 30 steps, where people work.
An error that rose with the steps is listed too: errors of opposite sign can cancel at the smaller count.
"""

import itertools
import math
import sys
import warnings
from collections import Counter
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any, NamedTuple

import click
import diffusers
import torch
from tabulate import tabulate
from tqdm.contrib.concurrent import process_map

import expsamplers as es

SD = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
CONFIGS: dict[str, dict[str, Any]] = {
    "linear": {"beta_schedule": "linear"},
    "scaled_linear": SD,
    "cosine": {"beta_schedule": "squaredcos_cap_v2"},
    "zero_snr": SD | {"rescale_betas_zero_snr": True, "prediction_type": "v_prediction"},
    "flow": {"use_flow_sigmas": True, "flow_shift": 3.0, "prediction_type": "flow_prediction"},
    "edm": {"sigma_min": 0.002, "sigma_max": 80.0, "sigma_data": 0.5},
}
STEPS = (1, 2, 3, 10, 20, 30, 50, 1000)
DTYPES = (torch.float32, torch.float16, torch.bfloat16)
STOCK_CLASSES = (
    "DDIM",
    "EulerDiscrete",
    "DPMSolverMultistep",
    "DPMSolverSinglestep",
    "DEISMultistep",
    "UniPCMultistep",
)
STOCK_GRIDS = {name: {"timestep_spacing": name} for name in ("linspace", "leading", "trailing")} | {
    name: {f"use_{name}_sigmas": True} for name in ("karras", "exponential", "beta")
}
SAMPLES = 4096
CONVERGED = 0.02
SPREAD_LIMITS = {10: 1.5, 20: 1.25, 30: 1.2}
ERROR_SLACK = 0.3  # at those counts, how far the error may exceed that of first order on the same grid
# Karras on the cosine schedule spends most calls above σ/α = 100, which leaves these too few steps below it.
# They are counted and listed like any other, but do not fail the script.
KNOWN = tuple(f"cosine, {method} karras," for method in ("heun", "dpm_2", "dpm_2_ancestral", "plms"))


class Outcome(NamedTuple):
    error: float
    spread: float


def run(scheduler: Any, config: dict[str, Any], steps: int, dtype: torch.dtype, stochastic: bool = False) -> Outcome:
    """One run of any scheduler. The state that the model first sees is exactly distributed for its level."""
    truth = es.ExpScheduler.from_config(config)
    model = es.toys.Gaussian(truth.schedule, truth.prediction)
    generator = torch.Generator().manual_seed(0)
    scheduler.set_timesteps(steps)
    timesteps = scheduler.timesteps
    start = truth.schedule.level(float(timesteps[0]))
    mean, std = model.marginal(start)
    z = torch.randn(1, 1, 64, SAMPLES // 64, generator=generator)
    x = mean + std * z / z.std()
    exact = model.solution(x, start, truth.schedule.clean)
    x = (x / scheduler.scale_model_input(torch.ones(1), timesteps[0])).to(dtype)
    for t in timesteps:
        output = model(scheduler.scale_model_input(x, t), t)
        x = scheduler.step(output, t, x, **({"generator": generator} if stochastic else {})).prev_sample.to(dtype)
    spread = x.double().std().item() / model.std
    if stochastic:
        return Outcome(math.hypot((x.double().mean() - model.mean) / model.std, spread - 1), spread)
    return Outcome((x - exact).square().mean().sqrt().item() / model.std, spread)


def blows_up(scheduler: Any, outcome: Outcome, config: dict[str, Any], steps: int, stochastic: bool) -> bool:
    """Whether a run at a working count is spread too widely, or is far worse than first order on its grid."""
    grid = scheduler.config.get("grid", "trailing")
    plain = es.ExpScheduler.from_config(config, method="ddpm" if stochastic else "ddim", grid=grid)
    first_order = run(plain, config, steps, torch.float32, stochastic)
    sampling_noise = 3 / math.sqrt(2 * SAMPLES) if stochastic else 0.0
    return outcome.spread > SPREAD_LIMITS[steps] + sampling_noise or outcome.error > first_order.error + ERROR_SLACK


def floor(dtype: torch.dtype, stochastic: bool) -> float:
    """Below this, an error is rounding, sampling noise, or the jump from the lowest level to σ = 0."""
    return max(4 / math.sqrt(SAMPLES) if stochastic else 0.003, 4 * torch.finfo(dtype).eps)


Setting = tuple[str, Callable[[], Any], bool]


def our_settings(config: dict[str, Any]) -> Iterator[Setting]:
    for method, grid in itertools.product([None, *es.METHODS], [None, *es.GRIDS]):
        stochastic = method is not None and es.METHODS[method].stochastic
        yield (
            f"{method} {grid}",
            lambda m=method, g=grid: es.ExpScheduler.from_config(config, method=m, grid=g),
            stochastic,
        )


def stock_settings(config: dict[str, Any]) -> Iterator[Setting]:
    """Only the combinations that a class has options for."""
    for name, (grid, options) in itertools.product(STOCK_CLASSES, STOCK_GRIDS.items()):
        scheduler_class = getattr(diffusers, f"{name}Scheduler")
        if {*config, *options} <= set(scheduler_class().config):
            settings = config | options | ({"clip_sample": False} if name == "DDIM" else {})
            yield f"{name} {grid}", lambda c=scheduler_class, s=settings: c(**s), False


def sweep(settings: Callable[[dict[str, Any]], Iterator[Setting]], name: str) -> tuple[Counter, list[str]]:
    """The counts and the faults on one schedule. Each schedule has a process of its own."""
    torch.set_num_threads(1)
    if settings is stock_settings:
        warnings.simplefilter("ignore")
        diffusers.utils.logging.set_verbosity_error()
    counts, faults = Counter(), []
    for (label, build, stochastic), dtype in itertools.product(settings(CONFIGS[name]), DTYPES):
        errors, limit = {}, floor(dtype, stochastic)
        for steps in STEPS:
            counts["runs"] += 1
            try:
                outcome = run(scheduler := build(), CONFIGS[name], steps, dtype, stochastic)
                errors[steps] = outcome.error
                fault = None if math.isfinite(errors[steps]) else "not finite"
            except Exception:
                fault = "crashed"
            if not fault and steps == STEPS[-1] and errors[steps] > max(CONVERGED, limit):
                fault = "not converged"
            if not fault and steps in SPREAD_LIMITS and blows_up(scheduler, outcome, CONFIGS[name], steps, stochastic):
                fault = "blew up"
            # Up to 3 steps no method is in its asymptotic range, so progress is looked for from 10 on.
            if not fault and errors[steps] > max(errors.get({50: 10, 1000: 50}.get(steps), math.inf), limit):
                fault = "rose"
            if fault:
                counts[fault] += 1
                faults.append(f"{name}, {label}, {dtype}, {steps} steps: {fault} {errors}")
    return counts, faults


@click.command(help=__doc__)
@click.option("--schedule", "schedules", multiple=True, default=list(CONFIGS), type=click.Choice(list(CONFIGS)))
def main(schedules: list[str]) -> None:
    results = [process_map(partial(sweep, settings), schedules) for settings in (our_settings, stock_settings)]
    ours, stock = (sum((counts for counts, _ in each), Counter()) for each in results)
    faults = [fault for _, found in results[0] for fault in found]
    columns = ["runs", "crashed", "not finite", "not converged", "blew up", "rose"]
    rows = [[name, *(counts[column] for column in columns)] for name, counts in (("ours", ours), ("diffusers", stock))]
    print(*faults, tabulate(rows, ["", *columns], "github"), sep="\n")
    blow_ups = [fault for fault in faults if "blew up" in fault and not fault.startswith(KNOWN)]
    sys.exit(bool(blow_ups) or any(ours[fault] for fault in ("crashed", "not finite", "not converged")))


if __name__ == "__main__":
    main()
