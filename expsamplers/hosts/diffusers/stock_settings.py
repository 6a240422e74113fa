"""The settings of diffusers' schedulers and caches that take part in a comparison."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from expsamplers.calibration.samplers import Config, Sampler

_PLAIN_GRID = {"use_karras_sigmas": False, "use_exponential_sigmas": False, "use_beta_sigmas": False}
_KARRAS = _PLAIN_GRID | {"use_karras_sigmas": True}
_DPMPP = "DPMSolverMultistepScheduler", {"algorithm_type": "dpmsolver++", "solver_type": "midpoint"}
_UNIPC = "UniPCMultistepScheduler", {"solver_type": "bh2"}
_DEIS = "DEISMultistepScheduler", {"algorithm_type": "deis", "solver_type": "logrho"}
_WITHOUT_NOISE = {
    "DDPMScheduler": "DDIMScheduler",
    "DDPMParallelScheduler": "DDIMScheduler",
    "EulerAncestralDiscreteScheduler": "EulerDiscreteScheduler",
    "KDPM2AncestralDiscreteScheduler": "KDPM2DiscreteScheduler",
    "DPMSolverSDEScheduler": "KDPM2DiscreteScheduler",
    "SASolverScheduler": "UniPCMultistepScheduler",
}


def cache_samplers(own: Sampler, steps: int, magnitude_ratios: list[float]) -> list[Sampler]:
    """Each of diffusers' caches, at a mild setting and at a bold one."""
    magnitudes = {"mag_ratios": magnitude_ratios, "num_inference_steps": steps}
    settings: list[tuple[str, str, float, Config]] = [
        *(("FirstBlockCache", "threshold", value, {}) for value in (0.1, 0.3)),
        *(("MagCache", "threshold", value, magnitudes) for value in (0.06, 0.24) if magnitude_ratios),
        *(("TaylorSeerCache", "cache_interval", value, {"use_lite_mode": True}) for value in (3, 5)),
    ]
    return [
        replace(own, name=f"{cache}, {option}={value}", cache=(cache, {option: value, **fixed}))
        for cache, option, value, fixed in settings
    ]


def own_samplers(scheduler: Any, has_eta: bool = False) -> tuple[Sampler, Sampler]:
    """The user's diffusers scheduler as it is, and without fresh noise or clipping.

    Those make another picture than the converged one, and so would flatter us.
    """
    kind = type(scheduler).__name__
    options = {
        key: value for key, value in scheduler.config.items() if key in inspect.signature(type(scheduler)).parameters
    }
    changes: dict[str, Any] = {key: False for key in ("clip_sample", "stochastic_sampling") if options.get(key)}
    if kind == "SASolverScheduler" or str(options.get("algorithm_type")).startswith("sde-"):
        changes |= {"algorithm_type": "dpmsolver++"}
    stock = _WITHOUT_NOISE.get(kind, kind)
    is_noisy = stock != kind or changes.keys() - {"clip_sample"} or (has_eta and kind.startswith("DDIM"))
    notes = [
        note for note, holds in (("without its noise", is_noisy), ("unclipped", "clip_sample" in changes)) if holds
    ]
    own = Sampler(f"your {kind}", options, kind, is_usual=True, is_own=True)
    return own, Sampler(f"{own.name} ({', '.join(notes)})", options | changes, stock, is_usual=True) if notes else own


def stock_samplers(config: Config) -> list[Sampler]:
    """The diffusers settings among which the best is picked, in hindsight. The most popular comes first."""
    if config["noise_schedule"] == "edm":
        dpmpp = _multistep({"DPM++ {}M": ("EDMDPMSolverMultistepScheduler", _DPMPP[1])}, {"": {}})
        return [*dpmpp, Sampler("Euler", {}, "EDMEulerScheduler", is_usual=True)]
    return _flow_samplers(config) if config["noise_schedule"] == "flow" else _beta_samplers()


def _beta_samplers() -> list[Sampler]:
    grids = {" Karras": _KARRAS, "": _PLAIN_GRID, " exponential": _PLAIN_GRID | {"use_exponential_sigmas": True}}
    euler_grids = {"trailing": _PLAIN_GRID, "Karras": _KARRAS, "beta": _PLAIN_GRID | {"use_beta_sigmas": True}}
    return [
        *_multistep({"DPM++ {}M": _DPMPP, "UniPC-{}": _UNIPC, "DEIS-{}": _DEIS}, grids),
        *(
            Sampler(
                f"Euler {name}",
                grid | {"timestep_spacing": "trailing"},
                "EulerDiscreteScheduler",
                is_usual=name == "trailing",
            )
            for name, grid in euler_grids.items()
        ),
        *(
            Sampler(
                f"{name} AYS", _PLAIN_GRID | _DPMPP[1] | {"solver_order": order}, _DPMPP[0], "ays", is_usual=order == 2
            )
            for name, order in (("Euler", 1), ("DPM++ 2M", 2))
        ),
    ]


def _flow_samplers(config: Config) -> list[Sampler]:
    def fixed(shift: float) -> dict[str, Any]:
        return _PLAIN_GRID | {"shift": shift, "flow_shift": shift, "use_dynamic_shifting": False}

    own = config["flow_shift"] if config.get("use_flow_sigmas") and "flow_shift" in config else config.get("shift", 1.0)
    grids = {" dynamic shift": _PLAIN_GRID} if config.get("use_dynamic_shifting") else {f" shift {own:g}": fixed(own)}
    grids |= {f" shift {shift}": fixed(shift) for shift in (3, 1, 6, 12)}
    euler_grids = grids | {" beta": next(iter(grids.values())) | {"use_beta_sigmas": True}}
    flow = {"use_flow_sigmas": True, "prediction_type": "flow_prediction", "shift_terminal": None}
    return [
        *(
            Sampler(f"Euler{name}", grid, "FlowMatchEulerDiscreteScheduler", is_usual=index == 0)
            for index, (name, grid) in enumerate(euler_grids.items())
        ),
        *_multistep({"DPM++ {}M": _DPMPP, "UniPC-{}": _UNIPC}, {name: grid | flow for name, grid in grids.items()}),
    ]


def _multistep(solvers: Mapping[str, tuple[str, Config]], grids: Mapping[str, Config]) -> list[Sampler]:
    """Each solver at orders 2 and 3 on each grid. The first two solvers are usual at order 2 on the first grid."""
    return [
        Sampler(
            name.format(order) + suffix,
            {**options, **grid, "solver_order": order},
            stock,
            None,
            rank < 2 and order == 2 and not place,
        )
        for rank, (name, (stock, options)) in enumerate(solvers.items())
        for order in (2, 3)
        for place, (suffix, grid) in enumerate(grids.items())
    ]
