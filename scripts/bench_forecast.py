"""The distance from the user's own pictures against compute, on seeds and classes that nothing was tuned or fitted on.

Our rows are the default forecast, and one from `calibrate_forecast` at its usual cost. The rivals are fewer steps of
the same scheduler, and the caches of `workloads/peers.py` at their best settings in hindsight. On one core, ours take
about three quarters of an hour, and so do the rivals.
"""

import functools
import json
import math
import statistics
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click
import numpy as np
import torch
from measures import worst_tenth
from scipy.stats import spearmanr
from tabulate import tabulate
from torch import Tensor
from workloads import peers
from workloads.canvas import as_pictures
from workloads.networks import as_images, to_pixels
from workloads.settings import FIRST_TEST_SEED, Setting
from workloads.user_runs import UserRun, results

import expsamplers as es
from expsamplers.calibration.metrics import calls_saved, image_errors
from expsamplers.calibration.promises import decibels
from expsamplers.tools.pictures import contact_sheet, thumbnail

SPEEDUPS, PICTURES, PROMPTS = (2, 3, 5), 24, 14
FLUX, SDXL = Setting("transformer", "flux", 3.5, 8), Setting("shapes", "sdxl", 5, 8)
RUNS = {
    "flux-50": UserRun(FLUX, "flow Euler", 50),
    "flux-28": UserRun(FLUX, "flow Euler", 28),
    "rough": UserRun(FLUX._replace(network="rough"), "flow Euler", 50),
    "wan": UserRun(Setting("shapes", "wan", 5, 4), "UniPC", 50),
    "heavy-tail": UserRun(Setting("latents", "wan", 5, 4), "UniPC", 30),
    "sdxl-euler": UserRun(SDXL, "Euler", 50),
    "sdxl-dpm": UserRun(SDXL, "DPM++ 2M Karras", 30),
    "sdxl-ancestral": UserRun(SDXL, "Euler a", 30),
    "edit": UserRun(Setting("shapes", "epsilon", 4), "Euler", 50, 0.6),
    "cifar": UserRun(Setting("cifar", "epsilon", 1), "DDIM", 50),
}
RACED = ("flux-50", "flux-28", "rough", "sdxl-euler", "sdxl-dpm", "cifar")  # no peer serves the others

type Point = dict[str, Any]


class Test:
    """One run's test pictures."""

    def __init__(self, run: UserRun) -> None:
        self.run, self.pipe, self.steps = run, run.pipeline(), int(run.steps * run.strength)
        (call,) = run.calls(1, PICTURES, for_test=True)
        self.sample = functools.partial(results, self.pipe, call, FIRST_TEST_SEED)
        with peers.counting_work(peers.trained_part(self.pipe)) as work:
            self.own = self.sample()
        self.work = sum(work)

    def point(self, sampler: str, calls: float, latents: Tensor, **more: Any) -> Point:
        """Decibels are of what the pipeline returns, as a promise's are: a canvas's latents, or pixels."""
        if self.run.setting.is_canvas:
            psnrs = decibels(image_errors(latents, self.own), 4 * float(self.own.std()))
        else:
            pixels = (torch.tensor(np.array(as_images(to_pixels(each)))).float() for each in (latents, self.own))
            psnrs = decibels(image_errors(*pixels), 255)
        errors = image_errors(latents, self.own)
        return {"sampler": sampler, "calls": calls, "errors": errors.tolist(), "psnrs": psnrs.tolist(), **more}


def ours(test: Test, sheet: Path) -> list[Point]:
    calls = test.run.calls(PROMPTS, 1 if test.run.setting.is_canvas else 2, for_test=False)
    calibration = es.calibrate_forecast(test.pipe, calls, SPEEDUPS, progress=False)
    points, shown = [], {"own": test.own, "a third of the steps": test.sample(math.ceil(test.run.steps / 3))}
    for name, source in (("default", None), ("fitted", calibration)):
        for fit in calibration.forecasts:
            with es.forecast(test.pipe, fit.speedup, source) as handle:
                latents = test.sample()
            expected = "the fitted forecast" if source and fit.rows else "the default forecast"
            if not handle.reason.startswith(expected) or handle.plan.unused_calibration:
                raise RuntimeError(f"{test.run} ran {handle.reason}")
            promise = {"promise": fit.promised_psnr, "is_kept": bool(fit.rows)} if source else {}
            points.append(test.point(name, handle.model_calls, latents, miss=handle.miss, **promise))
            shown |= {f"{name} forecast, speedup=3": latents} if fit.speedup == 3 else {}
    pictures = (each for latents in shown.values() for each in as_images(to_pixels(as_pictures(latents[:8]))))
    contact_sheet([thumbnail(each) for each in pictures], list(shown)).save(sheet)
    return points


def rivals(test: Test, has_peers: bool, spectrum: Path | None) -> list[Point]:
    points = []
    for speedup in (*SPEEDUPS, 1.4, 1.1):
        steps = math.ceil(test.run.steps / speedup)
        points.append(test.point("fewer steps", int(steps * test.run.strength), test.sample(steps)))
    for peer in peers.peers_of(test.pipe, test.steps, test.sample, spectrum) if has_peers else ():
        with peer.switched_on(), peers.counting_work(peers.trained_part(test.pipe)) as work:
            latents = test.sample()
        options = {name: value for name, value in peer.options.items() if name != "mag_ratios"}
        points.append(test.point(peer.name, test.steps * sum(work) / test.work, latents, options=options))
    return points


def compute_over_ours(rows: list[Point], rivals: list[list[Point]], steps: int) -> float:
    """At equal mean distance. Each of our rows meets the rival that is cheapest there, alone or mixed with others."""
    curves = [frontier(points, steps) for points in (*rivals, [each for points in rivals for each in points])]
    return statistics.geometric_mean(
        min(calls_saved(np.mean(row["errors"]), row["calls"], curve).ratio for curve in curves) for row in rows
    )


def frontier(theirs: list[Point], steps: int) -> dict[float, float]:
    """A rival's least distance at each cost. The user's own run ends that, 100 times nearer."""
    curve, least = {}, math.inf
    for point in sorted(theirs, key=lambda each: each["calls"]):
        if 0 < np.mean(point["errors"]) < least and point["calls"] < steps:
            curve[point["calls"]] = least = float(np.mean(point["errors"]))
    curve[steps] = least / 100
    return curve


def show(points: dict[str, list[Point]]) -> None:
    def rows(name: str, sampler: str) -> list[Point]:
        return [each for each in points[name] if each["sampler"] == sampler][: len(SPEEDUPS)]

    def psnrs(rows: list[Point]) -> str:
        """Of the mean distance, and in brackets of the worst tenth's."""
        distances = [10 ** (-np.array(row["psnrs"]) / 20) for row in rows]
        return " / ".join(f"{-20 * np.log10(d.mean()):.0f} ({-20 * np.log10(worst_tenth(d)):.0f})" for d in distances)

    def ratios(name: str, measure: Callable[[np.ndarray], float]) -> list[float]:
        pairs = zip(rows(name, "fitted"), rows(name, "default"), strict=True)
        return [measure(np.array(fitted["errors"])) / measure(np.array(plain["errors"])) for fitted, plain in pairs]

    def table(rows: list[dict[str, Any]]) -> None:
        columns = {key: [row[key] for row in rows if key in row] for row in rows for key in row}
        means = {key: statistics.geometric_mean(each) for key, each in columns.items() if type(each[0]) is float}
        print(tabulate([*rows, {"Run": "Geometric mean"} | means], "keys", "github", ".2f"), end="\n\n")

    samplers = ("fewer steps", "default", "fitted")
    table([{"Run": name} | {each: psnrs(rows(name, each)) for each in samplers} for name in points])
    checks, races = [], []
    for name, all_points in points.items():
        fitted, steps = rows(name, "fitted"), int(RUNS[name].steps * RUNS[name].strength)
        broken = sum(psnr < row["promise"] for row in fitted for psnr in row["psnrs"])
        checks.append({
            "Run": name,
            "Fitted ÷ default": statistics.geometric_mean(ratios(name, np.mean)),
            "Worst tenth": statistics.geometric_mean(ratios(name, worst_tenth)),
            "At each speed-up": " / ".join(f"{each:.2f}" for each in ratios(name, np.mean)),
            "Promised dB": " / ".join(f"{row['promise']:.0f}" for row in fitted),
            "Below it": broken,
            **{
                f"Miss, {each}": f"{np.mean([spearmanr(r['miss'], r['errors'])[0] for r in rows(name, each)]):.2f}"
                for each in samplers[1:]
            },
        })  # fmt: skip
        others = {each["sampler"] for each in all_points} - {"default", "fitted"}
        groups = {each: {each} for each in sorted(others)} | {"best peer": others - {"fewer steps"}}
        races.append({"Run": name} | {
            f"{group} ÷ {each}": compute_over_ours(
                rows(name, each), [[p for p in all_points if p["sampler"] == member] for member in members], steps
            )
            for group, members in groups.items() if members
            for each in (samplers[1:] if group in ("fewer steps", "best peer") else samplers[1:2])
        })  # fmt: skip
    table(checks)
    print(f"{sum(each['Below it'] for each in checks)} of {len(checks) * len(SPEEDUPS) * PICTURES} were below.\n")
    table(races)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(RUNS)))
@click.option("--out", default="results", type=click.Path(path_type=Path), show_default=True)
@click.option("--spectrum", type=click.Path(exists=True, path_type=Path), help="A checkout of hanjq17/Spectrum.")
@click.option("--resume", is_flag=True, help="Keep the results that are in the folder already.")
def main(names: tuple[str, ...], out: Path, spectrum: Path | None, resume: bool) -> None:
    warnings.filterwarnings("ignore", module="diffusers")
    out.mkdir(parents=True, exist_ok=True)
    points = {}
    for name in names or RUNS:
        test, paths = functools.cache(Test), [out / f"{part}-{name}.json" for part in ("rivals", "forecast")]
        if not (resume and paths[0].exists()):
            paths[0].write_text(json.dumps(rivals(test(RUNS[name]), name in RACED, spectrum)))
        if not (resume and paths[1].exists()):
            paths[1].write_text(json.dumps(ours(test(RUNS[name]), paths[1].with_suffix(".png"))))
        points[name] = [point for path in paths for point in json.loads(path.read_bytes())]
    show(points)


if __name__ == "__main__":
    main()
