"""Model calls saved at equal error, on every workload, on seeds and classes that nothing was fitted on.

The stock schedulers' errors are stored; see bench_rivals.py. On one core a small workload or a canvas takes one or two
minutes, and CIFAR-10 half an hour. The first run also makes the references, which are then cached.
"""

import json
import statistics
import warnings
from pathlib import Path
from typing import Any

import click
import numpy as np
from measures import fine_amplitude, worst_tenth
from tabulate import tabulate
from torch import Tensor
from workloads import curves
from workloads.canvas import as_pictures
from workloads.networks import as_images, to_pixels
from workloads.settings import GROUPS, SETTINGS, Setting, named, profile_of

import expsamplers as es
from expsamplers.calibration.metrics import calls_saved, image_errors, interval, resamples
from expsamplers.calibration.samplers import Sampler
from expsamplers.tools.perception import PerceptualDistance
from expsamplers.tools.pictures import contact_sheet, thumbnail
from expsamplers.tools.results import Measurement

PICTURES, QUALITY_STEPS = 8, 10
EXPECTED = {"default": "the default method on the tuned", "profile": "a plan derived", "fitted": "the fitted plan"}


def measure(setting: Setting) -> tuple[dict[str, list[Measurement]], list[str]]:
    """Our rows, and those in which a calibration's plan lost its check, so that another ran."""
    workload, reference = setting.workload(), setting.reference()
    budgets = (10, 14) if setting.is_canvas else (7, 10, 14)  # a text pipeline keeps stock for fewer steps
    fitted = es.calibrate(setting.pipeline(), budgets, setting.calls(36, 1, for_test=False), progress=False)
    rows: dict[str, list[Measurement]] = {name: [] for name in EXPECTED}
    declined = []
    for name, calibration in (("default", None), ("profile", profile_of(setting)), ("fitted", fitted)):
        for steps in budgets:
            latents, seconds, calls = workload.run(Sampler(name, {"method": None, "calibration": calibration}), steps)
            rows[name].append(Measurement(name, steps, calls, image_errors(latents, reference), seconds, latents))
            reason = workload.latest_scheduler.plan.reason
            if not reason.startswith(EXPECTED[name]):
                has_lost = "did not beat" in reason or (name == "fitted" and reason.startswith(EXPECTED["profile"]))
                if not has_lost:
                    raise RuntimeError(f"{setting} at {steps} steps ran {reason}")
                declined.append(f"{name} at {steps}")
    return rows, declined


def saving(rows: list[Measurement], curve: list[Measurement]) -> dict[str, Any]:
    """The geometric mean over the rows, with its 95% interval. A bound says that the curve's range ran out."""

    def savings(images: np.ndarray | slice) -> list[Any]:
        errors = {point.calls: point.errors[images].mean() for point in curve}
        return [calls_saved(row.errors[images].mean(), row.calls, errors) for row in rows]

    def mean(images: np.ndarray | slice) -> float:
        return statistics.geometric_mean(each.ratio for each in savings(images))

    resampled = np.array([mean(images) for images in resamples(len(rows[0].errors))])
    bound = "".join(sorted({each.bound for each in savings(slice(None))}))
    return {"mean": mean(slice(None)), "bound": bound, "interval": interval(resampled)}


def quality(
    setting: Setting, rows: dict[str, list[Measurement]], distance: PerceptualDistance, sheet: Path
) -> dict[str, Any]:
    """Fine detail and the DINOv2 distance at 10 calls. The best rival runs again, which checks the stored curve."""
    workload, reference = setting.workload(), setting.reference()
    (stored,) = (point for point in curves.load(setting, "best") if point.steps == QUALITY_STEPS)
    rival = workload.run(next(each for each in workload.rivals if each.name == stored.sampler), QUALITY_STEPS).latents
    if not np.isclose(image_errors(rival, reference).mean(), stored.error, rtol=0.02):
        raise RuntimeError(f"the stored curves of {setting} are out of date; run bench_rivals.py")
    shown = {"best stock": rival} | {
        name: row.latents for name in ("default", "fitted") for row in rows[name] if row.steps == QUALITY_STEPS
    }

    def pixels(latents: Tensor) -> Tensor:
        return to_pixels(as_pictures(latents))

    pictures = {name: as_images(pixels(each[:PICTURES])) for name, each in {"converged": reference, **shown}.items()}
    contact_sheet([thumbnail(each) for row in pictures.values() for each in row], list(pictures)).save(sheet)
    features = distance.features(pictures["converged"])
    return {
        "detail": {
            name: float(fine_amplitude(pixels(each)) / fine_amplitude(pixels(reference)))
            for name, each in shown.items()
        },
        "DINOv2": {name: float(distance(pictures[name], features).mean()) for name in shown},
    }


def over_default(errors: list[float], default: list[float]) -> float:
    return statistics.geometric_mean(np.divide(errors, default))


def figures(setting: Setting, distance: PerceptualDistance, out: Path) -> dict[str, Any]:
    rows, declined = measure(setting)
    against = {
        curve: {name: saving(each, curves.load(setting, curve)) for name, each in rows.items()}
        for curve in ("best", "own")
    }
    errors = {name: {row.steps: row.error for row in each} for name, each in rows.items()}
    tenth = {name: [worst_tenth(row.errors) for row in each] for name, each in rows.items()}
    return {
        **against,
        "error": {
            name: over_default([row.error for row in each], [*errors["default"].values()])
            for name, each in rows.items()
        },
        "worst tenth": {name: over_default(each, tenth["default"]) for name, each in tenth.items()},
        "errors": errors,
        "declined": declined,
        **quality(setting, rows, distance, out / f"{setting}.png"),
    }


def show(results: dict[str, dict[str, Any]]) -> None:
    def cells(result: dict[str, Any]) -> list[str]:
        best = (
            "{bound}{mean:.2f} ({interval[0]:.2f} to {interval[1]:.2f})".format(**each)
            for each in result["best"].values()
        )
        own = " / ".join("{bound}{mean:.1f}".format(**each) for each in result["own"].values())
        return [*best, own, ", ".join(result["declined"])]

    headers = ["Workload", *EXPECTED, "Against its own scheduler", "Lost its check"]
    print(tabulate([[name, *cells(each)] for name, each in results.items()], headers, "github"), end="\n\n")
    summary = []
    for group, settings in GROUPS.items():
        if members := [results[str(each)] for each in settings if str(each) in results]:
            for key, names in (
                ("best", EXPECTED),
                ("own", EXPECTED),
                *((key, members[0][key]) for key in ("error", "worst tenth", "detail", "DINOv2")),
            ):
                columns = [[each[key][name] for each in members] for name in names]
                values = [[value["mean"] if isinstance(value, dict) else value for value in each] for each in columns]
                means = (
                    f"{n} {statistics.geometric_mean(v):.3g} ({min(v):.3g} to {max(v):.3g})"
                    for n, v in zip(names, values, strict=True)
                )
                summary.append([group, key, *means])
    print(tabulate(summary, tablefmt="github"))
    for row in ("profile", "fitted"):
        ratios = {
            f"{name} at {steps}": error / each["errors"]["default"][steps]
            for name, each in results.items()
            for steps, error in each["errors"][row].items()
        }
        losses = {name: round(ratio, 2) for name, ratio in ratios.items() if ratio > 1.05}
        print(f"Of {len(ratios)} {row} rows, these have over 1.05 times the default's error: {losses}")


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice([*GROUPS, *SETTINGS]))
@click.option("--out", default="results", type=click.Path(path_type=Path), show_default=True)
@click.option("--resume", is_flag=True, help="Keep the workloads whose results are in the folder already.")
def main(names: tuple[str, ...], out: Path, resume: bool) -> None:
    warnings.simplefilter("ignore", es.UnusedCalibrationWarning)  # each row says so
    out.mkdir(parents=True, exist_ok=True)
    distance, results = PerceptualDistance(), {}
    for setting in named(names):
        if not ((path := out / f"{setting}.json").exists() and resume):
            path.write_text(json.dumps(figures(setting, distance, out), indent=1))
        results[str(setting)] = json.loads(path.read_bytes())
    show(results)


if __name__ == "__main__":
    main()
