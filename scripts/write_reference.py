"""Write docs/api.md from the docstrings of the public names."""

import inspect
import re
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import expsamplers as es

PAGE = Path(__file__).parent.parent / "docs" / "api.md"
SECTIONS = {
    "Pipelines": [
        "forecast",
        "Forecast",
        "Forecaster",
        "attach",
        "ExpScheduler",
        *(name for name in es.__all__ if re.fullmatch("Exp.+Scheduler", name)),
        "StepOutput",
    ],
    "Calibrating and comparing": [
        "calibrate_forecast",
        "calibrate",
        "Calibration",
        "FittedForecast",
        "Fit",
        "Match",
        "KeptPictures",
        "UnusedCalibrationWarning",
        "compare",
        "Comparison",
        "Measurement",
    ],
    "Any torch model": ["sample", "invert", "capture", "Step", "Churn", "DynamicThreshold", "StaticClamp"],
    "Guidance": ["Guidance", "ProjectedGuidance", "CFGPlusPlus"],
    "k-diffusion": ["k_forecast", "k_sampler", "k_sigmas", "KSampler"],
    "Schedules": ["ContinuousVP", "DiscreteVP", "EDM", "FlowMatching", "Schedule", "Level"],
    "Solvers and plans": ["register_method", "Method", "Multistep", "RungeKutta", "Plan", "Row"],
    "Toys": [f"toys.{name}" for name in ("Gaussian", "GaussianMixture", "TwoPoints", "WithError")],
}
NEVER_CALLED = ("StepOutput", "KSampler", "Schedule", "Forecast", "UnusedCalibrationWarning")
# Methods that the package's own layers call, and users need not.
PLUMBING = re.compile(
    "_.*|configure|serve|settings|.*tables?|check.*|covers_.*|plan_for|profile_for|take_note|of|is_singular|regular_span|variable"
)


def signature(name: str, value: Any) -> str:
    """Names and defaults only: how types print depends on the version of Python."""
    parameters = [
        each.replace(annotation=each.empty)
        for each in inspect.signature(value).parameters.values()
        if each.name != "self"
    ]
    return re.sub(r"<function (\w+) at \w+>", r"\1", f"{name}{inspect.Signature(parameters)}")


def as_markdown(value: Any) -> str:
    """An `Args:` or `Attributes:` block becomes a list."""
    text = inspect.cleandoc(value.__doc__)
    prose, *blocks = re.split(r"\n\n(?:Args|Attributes):\n", text)
    items = (
        re.sub(r"^    ([\w*, ]+): ", r"- `\1`: ", re.sub(r"\n {8}", " ", block), flags=re.MULTILINE) for block in blocks
    )
    return "\n\n".join([prose, *items])


def members(owner: type, shown: set[Any]) -> Iterator[str]:
    """The documented methods and properties that are ours, each under the first class that has it."""
    for name, member in inspect.getmembers(owner):
        function = getattr(member, "fget", getattr(member, "__func__", member))
        is_ours = inspect.isfunction(function) and function.__module__.startswith("expsamplers")
        if is_ours and function.__doc__ and not PLUMBING.fullmatch(name) and function not in shown:
            shown.add(function)
            title = name if isinstance(member, property) else signature(name, member)
            yield f"- `{title}`: {' '.join(function.__doc__.split())}"


def page() -> str:
    parts = [
        "# API reference",
        "`scripts/write_reference.py` writes this page from the docstrings. Each name is in `expsamplers`.",
    ]
    shown: set[Any] = set()
    for section, names in SECTIONS.items():
        parts.append(f"## {section}")
        for name in names:
            value = getattr(es.toys if "." in name else es, name.removeprefix("toys."))
            parts.append(f"### `{name}`")
            if name not in NEVER_CALLED:
                parts.append(f"`{signature(name, value)}`")
            parts.append(as_markdown(value))
            if inspect.isclass(value) and (listed := "\n".join(members(value, shown))):
                parts += ["Methods and properties:", listed]
    return "\n\n".join(parts) + "\n"


if __name__ == "__main__":
    PAGE.write_text(page(), encoding="utf-8")
