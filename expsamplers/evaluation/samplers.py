"""The schedulers that take part in a comparison."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import diffusers

from expsamplers.planning.calibration import Calibration
from expsamplers.planning.names import resolve_names
from expsamplers.scheduler import ExpScheduler


@dataclass(frozen=True)
class Sampler:
    """A scheduler class, and the options that its `from_config` gets."""

    name: str
    scheduler_class: Any = ExpScheduler
    options: Mapping[str, Any] = field(default_factory=dict)

    def build(self, config: Mapping[str, Any]) -> Any:
        return self.scheduler_class.from_config(config, **self.options)


def _family(config: Mapping[str, Any]) -> str:
    return ExpScheduler.from_config(config).config["noise_schedule"]


def popular_stock(config: Mapping[str, Any]) -> str:
    """The name of the stock setting that most people use on this kind of model."""
    flow = "Euler dynamic shift" if config.get("use_dynamic_shifting") else "Euler shift 3"
    return {"betas": "DPM++ 2M Karras", "flow": flow, "edm": "DPM++ 2M"}[_family(config)]


def our_samplers(methods: Sequence[str] = (), calibration: Calibration | None = None) -> list[Sampler]:
    """The default, the calibrated sampler if there is one, and the named methods."""
    for method in methods:
        resolve_names(method, None)
    calibrated = [Sampler("calibrated", options={"method": None, "calibration": calibration})] if calibration else []
    named = [Sampler(method, options={"method": method}) for method in methods]
    return [Sampler("default", options={"method": None}), *calibrated, *named]


def reference_sampler(config: Mapping[str, Any]) -> Sampler:
    """The sampler that, given enough calls, stands for the exact solution."""
    options: dict[str, Any] = {"method": "unipc_3", "grid": "logsnr", "calibration": None, "denoise_final": True}
    if _family(config) == "flow":  # a shift would raise the lowest level
        options |= {"shift": 1.0, "flow_shift": 1.0, "use_dynamic_shifting": False}
    return Sampler("reference", options=options)


def stock_samplers(config: Mapping[str, Any]) -> list[Sampler]:
    """The diffusers settings among which the best is picked, in hindsight, at each budget."""
    dpmpp = {"algorithm_type": "dpmsolver++", "solver_type": "midpoint"}
    solvers: dict[str, tuple[Any, dict[str, Any]]] = {
        "DPM++ {}M": (diffusers.DPMSolverMultistepScheduler, dpmpp),
        "UniPC-{}": (diffusers.UniPCMultistepScheduler, {"solver_type": "bh2"}),
    }
    plain = {"use_karras_sigmas": False, "use_exponential_sigmas": False, "use_beta_sigmas": False}
    grids: dict[str, dict[str, Any]]
    match _family(config):
        case "betas":
            solvers["DEIS-{}"] = diffusers.DEISMultistepScheduler, {"algorithm_type": "deis", "solver_type": "logrho"}
            grids = {
                "": plain,
                " Karras": plain | {"use_karras_sigmas": True},
                " exponential": plain | {"use_exponential_sigmas": True},
            }
            first_order = []
        case "flow":
            plain["use_dynamic_shifting"] = False
            flow = plain | {"use_flow_sigmas": True, "prediction_type": "flow_prediction"}
            grids = {f" shift {shift}": flow | {"flow_shift": shift} for shift in (1, 3)}
            euler = diffusers.FlowMatchEulerDiscreteScheduler
            first_order = [Sampler(f"Euler shift {shift}", euler, plain | {"shift": shift}) for shift in (1, 3)]
            if config.get("use_dynamic_shifting"):
                first_order.append(Sampler("Euler dynamic shift", euler))
        case _:
            solvers, grids = {"DPM++ {}M": (diffusers.EDMDPMSolverMultistepScheduler, dpmpp)}, {"": {}}
            first_order = [Sampler("Euler", diffusers.EDMEulerScheduler)]
    return first_order + [
        Sampler(name.format(order) + suffix, scheduler_class, {**options, **grid, "solver_order": order})
        for name, (scheduler_class, options) in solvers.items()
        for order in (2, 3)
        for suffix, grid in grids.items()
    ]
