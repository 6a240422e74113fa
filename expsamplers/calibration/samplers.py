"""The samplers that take part in a comparison."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from expsamplers.solvers.calibration import Calibration
from expsamplers.solvers.names import resolve_names

Config = Mapping[str, Any]


@dataclass(frozen=True)
class Sampler:
    """Our options, or those of the diffusers scheduler class that `stock` names.

    `grid` names one of our grids on which a stock class is to run. `is_usual` puts a rival on the short list.
    `is_own` marks the user's scheduler as it is, which may run under a forecast with `speedup` and `calibration`,
    or under one of diffusers' caches, given by name and options. `start` is the level at which an edit is to begin.
    """

    name: str
    options: Mapping[str, Any] = field(default_factory=dict)
    stock: str | None = None
    grid: str | None = None
    is_usual: bool = False
    is_own: bool = False
    speedup: float | None = None
    calibration: Calibration | None = None
    cache: tuple[str, Config] | None = None
    start: float | None = None

    def starting_at(self, start: float | None) -> Sampler:
        return replace(self, start=start)


def our_samplers(methods: Sequence[str] = (), calibration: Calibration | None = None) -> list[Sampler]:
    """The default, the calibrated sampler if there is one, and the named methods."""
    for method in methods:
        resolve_names(method, None)
    calibrated = [Sampler("calibrated", {"method": None, "calibration": calibration})] if calibration else []
    return [Sampler("default", {"method": None}), *calibrated, *(Sampler(each, {"method": each}) for each in methods)]


def forecast_samplers(own: Sampler, speedups: Sequence[float], calibration: Calibration | None) -> list[Sampler]:
    name = "calibrated forecast" if calibration else "forecast"
    return [replace(own, name=f"{name}, {each:g}×", speedup=each, calibration=calibration) for each in speedups]


def reference_sampler(config: Config) -> Sampler:
    """The sampler that, given enough calls, stands for the exact solution. Its grid reaches as high as any picture."""
    options: dict[str, Any] = {"method": "unipc_2", "grid": "logistic", "denoise_final": True}
    if config.get("noise_schedule") == "flow":  # these would raise the lowest level
        options |= {"shift": 1.0, "flow_shift": 1.0, "use_dynamic_shifting": False, "shift_terminal": None}
    return Sampler("reference", options)


def textbook_samplers() -> list[Sampler]:
    """The usual methods, for a bare model, which has no diffusers scheduler."""
    names = ("DPM++ 2M Karras", "DPM++ 2M Uniform", "unipc_2 Exponential", "Euler Simple")
    return [Sampler(name, {"method": name}, is_usual=True) for name in names]
