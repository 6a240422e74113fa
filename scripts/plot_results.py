"""Draw the plots and shrink the sheet in docs/, from what bench_calls.py and bench_forecast.py wrote."""

import json
from pathlib import Path
from statistics import mean

import click
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import NullFormatter
from PIL import Image
from workloads import curves
from workloads.settings import SETTINGS

DOCS = Path(__file__).parent.parent / "docs"
WORKLOADS = {
    "transformer-flux-3.5-x8": "FluxPipeline, guidance 3.5",
    "latents-sdxl-5-x8": "StableDiffusionXLPipeline, guidance 5",
    "cifar-epsilon-1": "CIFAR-10",
}
FORECASTS = {"flux-50": "FLUX, Euler at 50", "flux-28": "FLUX, Euler at 28", "rough": "FLUX, rough, at 50"}
OURS = {"default": "our default", "profile": "calibrated", "fitted": "calibrated for the step count"}


def draw_calls(axes: Axes, name: str, results: Path) -> None:
    for curve, label, style in (("own", "the pipeline's own scheduler", "k.:"), ("best", "diffusers' best", "k.-")):
        points = [each for each in curves.load(SETTINGS[name], curve) if 5 <= each.calls <= 56]
        axes.loglog([each.calls for each in points], [each.error for each in points], style, label=label)
    for row, errors in json.loads((results / f"{name}.json").read_bytes())["errors"].items():
        axes.loglog([*map(int, errors)], [*errors.values()], "o-", label=OURS[row])


def draw_forecasts(axes: Axes, name: str, results: Path) -> None:
    files = (results / f"{part}-{name}.json" for part in ("forecast", "rivals"))
    points = sorted((each for file in files for each in json.loads(file.read_bytes())), key=lambda each: each["calls"])
    lines = {"fewer steps": "k.:", "default": "C0o-", "fitted": "C1o-"}
    marks = {
        "FirstBlockCache": "C2x",
        "MagCache": "C3+",
        "TaylorSeerCache": "C4*",
        "cache-dit": "C5.",
        "Spectrum": "C6v",
    }
    for sampler, style in (lines | marks).items():
        shown = [each for each in points if each["sampler"] == sampler and any(each["errors"])]
        label = f"{sampler} forecast" if sampler in ("default", "fitted") else sampler
        axes.loglog([each["calls"] for each in shown], [mean(each["errors"]) for each in shown], style, label=label)


@click.command(help=__doc__)
@click.option("--results", default="results", type=click.Path(exists=True, path_type=Path), show_default=True)
def main(results: Path) -> None:
    plots = (
        ("calls", WORKLOADS, draw_calls, "RMS distance from the converged picture"),
        ("forecasts", FORECASTS, draw_forecasts, "RMS distance from your own picture"),
    )
    for file, titles, draw, distance in plots:
        figure = Figure((11, 3.8), layout="constrained")
        for axes, (name, title) in zip(figure.subplots(1, len(titles)), titles.items(), strict=True):
            axes.set(title=title, xlabel="model calls")
            draw(axes, name, results)
            axes.set_xticks([5, 10, 20, 40], ["5", "10", "20", "40"])
            axes.xaxis.set_minor_formatter(NullFormatter())
            axes.grid(alpha=0.3)
        figure.axes[0].set_ylabel(distance)
        figure.legend(*figure.axes[0].get_legend_handles_labels(), loc="outside lower center", ncols=5)
        figure.savefig(DOCS / f"{file}.png", dpi=100)
    Image.open(results / "forecast-flux-50.png").convert("RGB").reduce(2).save(DOCS / "forecast-sheet.jpg", quality=92)


if __name__ == "__main__":
    main()
