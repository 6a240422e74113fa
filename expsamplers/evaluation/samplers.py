"""The samplers that take part in a comparison."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from expsamplers.planning.calibration import Calibration
from expsamplers.planning.names import resolve_names

Config = Mapping[str, Any]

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


@dataclass(frozen=True)
class Sampler:
    """Our options, or those of the diffusers scheduler class that `stock` names.

    `grid` names one of our grids on which a stock class is to run. `is_usual` puts a rival on the short list.
    """

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)
    stock: str | None = None
    grid: str | None = None
    is_usual: bool = False


def our_samplers(methods: Sequence[str] = (), calibration: Calibration | None = None) -> list[Sampler]:
    """The default, the calibrated sampler if there is one, and the named methods."""
    for method in methods:
        resolve_names(method, None)
    calibrated = [Sampler("calibrated", {"method": None, "calibration": calibration})] if calibration else []
    return [Sampler("default", {"method": None}), *calibrated, *(Sampler(each, {"method": each}) for each in methods)]


def reference_sampler(config: Config) -> Sampler:
    """The sampler that, given enough calls, stands for the exact solution. Its grid reaches as high as any picture."""
    options: dict[str, Any] = {"method": "unipc_2", "grid": "logistic", "denoise_final": True}
    if config.get("noise_schedule") == "flow":  # these would raise the lowest level
        options |= {"shift": 1.0, "flow_shift": 1.0, "use_dynamic_shifting": False, "shift_terminal": None}
    return Sampler("reference", options)


def textbook_samplers(baseline: str) -> list[Sampler]:
    """For a bare model, which has no diffusers scheduler: the user's method, and the usual ones."""
    names = dict.fromkeys([baseline, "DPM++ 2M Karras", "DPM++ 2M Uniform", "unipc_2 Exponential", "Euler Simple"])
    return [Sampler(name, {"method": name}, is_usual=True) for name in names]


def own_sampler(scheduler: Any) -> Sampler:
    """The user's diffusers scheduler. Fresh noise or clipping would make another picture, and so flatter us."""
    kind = type(scheduler).__name__
    options = {
        key: value for key, value in scheduler.config.items() if key in inspect.signature(type(scheduler)).parameters
    }
    changes: dict[str, Any] = {key: False for key in ("clip_sample", "stochastic_sampling") if options.get(key)}
    if kind == "SASolverScheduler" or str(options.get("algorithm_type")).startswith("sde-"):
        changes |= {"algorithm_type": "dpmsolver++"}
    stock = _WITHOUT_NOISE.get(kind, kind)
    notes = ["without its noise"] * (stock != kind or bool(changes.keys() - {"clip_sample"})) + ["unclipped"] * (
        "clip_sample" in changes
    )
    name = f"your {kind}" + (f" ({', '.join(notes)})" if notes else "")
    return Sampler(name, options | changes, stock, is_usual=True)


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
