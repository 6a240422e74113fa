"""The distance from the user's own pictures against compute, on seeds and classes that nothing was tuned on.

The rivals are fewer steps of the same scheduler and, on the trained transformer, diffusers' caches at their best
settings in hindsight. A cache's compute is the share of the transformer's linear layers that it runs.
It takes about ten minutes on one core.
"""

import itertools
import json
import math
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import click
from measures import mean_error
from tabulate import tabulate
from torch import Tensor
from workloads.canvas import as_pictures
from workloads.networks import as_images, to_pixels
from workloads.settings import FIRST_TEST_SEED, Setting, profile_of
from workloads.user_runs import UserRun, results

import expsamplers as es
from expsamplers.calibration.metrics import calls_saved, psnr
from expsamplers.hosts.diffusers import caches
from expsamplers.tools.perception import PerceptualDistance
from expsamplers.tools.pictures import contact_sheet, thumbnail

SPEEDUPS = (2, 3, 5)
FLUX, SDXL = Setting("transformer", "flux", 3.5, 8), Setting("shapes", "sdxl", 5, 8)
RUNS = {
    "flux-50": UserRun(FLUX, "flow Euler", 50),
    "flux-28": UserRun(FLUX, "flow Euler", 28),
    "wan": UserRun(Setting("shapes", "wan", 5, 4), "UniPC", 50),
    "sdxl-euler": UserRun(SDXL, "Euler", 50),
    "sdxl-dpm": UserRun(SDXL, "DPM++ 2M Karras", 30),
    "sdxl-pndm": UserRun(SDXL, "PNDM", 50),
    "sdxl-ancestral": UserRun(SDXL, "Euler a", 30),
    "edit": UserRun(Setting("shapes", "epsilon", 4), "Euler", 50, 0.6),
    "cifar": UserRun(Setting("cifar", "epsilon", 1), "DDIM", 50),
    "cifar-clipping": UserRun(Setting("cifar", "epsilon", 1), "clipping DDIM", 50),
}


def cache_settings(steps: int, ratios: list[float]) -> Iterator[tuple[str, dict[str, Any]]]:
    for threshold in (0.03, 0.06, 0.1, 0.15, 0.25, 0.4):
        yield "FirstBlockCache", {"threshold": threshold}
    for threshold, skips, kept in itertools.product((0.06, 0.5), (2, 4, 7), (0.1, 0.2)):
        options = {"threshold": threshold, "max_skip_steps": skips, "retention_ratio": kept}
        yield "MagCache", options | {"mag_ratios": ratios, "num_inference_steps": steps}
    for interval, first, order in itertools.product((2, 3, 5, 8), (3, 7), (1, 2)):
        options = {"cache_interval": interval, "disable_cache_before_step": first, "max_order": order}
        yield "TaylorSeerCache", options | {"use_lite_mode": True, "taylor_factors_dtype": None}


def measure(run: UserRun, distance: PerceptualDistance, sheet: Path) -> list[dict[str, Any]]:
    pipe, is_cifar = run.pipeline(), run.setting.network == "cifar"
    call = run.call(pipe, 16 if is_cifar or run.setting.is_canvas else 24, for_test=True)
    points, shown = [], {}

    def sample(steps: int = run.steps) -> Tensor:
        return results(pipe, call, steps, FIRST_TEST_SEED)

    def pixels(latents: Tensor) -> Tensor:
        return to_pixels(as_pictures(latents)).clamp(-1, 1)

    def record(
        name: str, make: Callable[[], Tensor], calls: Callable[[], float], plan: Callable[[], str] = str
    ) -> None:
        start, latents = time.perf_counter(), make()
        point = {
            "sampler": name,
            "seconds": (time.perf_counter() - start) / len(latents),
            "calls": calls(),
            "plan": plan(),
        }
        own = shown.setdefault("own", latents)
        points.append(point | {"rms": mean_error(latents, own), "psnr": psnr(pixels(latents), pixels(own), 2.0)})
        shown[len(points) - 1] = latents

    whole = int(run.steps * run.strength)
    record("own", sample, lambda: whole)
    speedups = SPEEDUPS[-1:] if is_cifar else SPEEDUPS
    for (name, calibration), speedup in itertools.product(
        (("forecast", None), ("calibrated", profile_of(run.setting))), speedups
    ):
        with es.forecast(pipe, speedup, calibration) as handle:
            record(name, sample, lambda: handle.model_calls, lambda: handle.reason)
    for speedup in (*speedups, *([] if is_cifar else [1.4, 1.1])):
        steps = math.ceil(run.steps / speedup)
        record("fewer steps", lambda steps=steps: sample(steps), lambda steps=steps: int(steps * run.strength))
    if networks := caches.cacheable_networks(pipe):
        with caches.counting_work(networks) as full:
            sample()
        for name, options in cache_settings(run.steps, caches.magnitude_ratios(pipe, run.steps, sample)):
            configs = dict.fromkeys(networks, caches.cache_config(name, options))
            with caches.with_caches(pipe, configs), caches.counting_work(networks) as work:
                record(name, sample, lambda: whole * sum(work) / sum(full), lambda options=options: str(options)[:90])

    rows = {
        f"{points[n]['sampler']}, {points[n]['calls']:.3g} calls": n
        for n in nearest_to(points, whole / speedups[len(speedups) // 2])
    }
    pictures = {name: as_images(pixels(shown[index][:8])) for name, index in rows.items()}
    features = distance.features(next(iter(pictures.values())))
    for name, index in rows.items():
        points[index]["DINOv2"] = float(distance(pictures[name], features).mean())
    contact_sheet([thumbnail(each) for row in pictures.values() for each in row], list(rows)).save(sheet)
    return points


def nearest_to(points: list[dict[str, Any]], calls: float) -> list[int]:
    """The user's run, and each sampler's best point that costs at most a fifth more than `calls`."""
    best = {"own": 0}
    for index, point in enumerate(points):
        rival = points[best.get(point["sampler"], index)]
        if point["calls"] <= 1.2 * calls and point["rms"] <= rival["rms"]:
            best[point["sampler"]] = index
    return list(best.values())


def frontier(points: list[dict[str, Any]], whole: float) -> dict[float, float]:
    """The least distance at each cost. The user's own run ends it, a hundred times nearer than any other."""
    curve, least = {}, math.inf
    for point in sorted(points, key=lambda each: each["calls"]):
        if 0 < point["rms"] < least and point["calls"] < whole:
            curve[point["calls"]] = least = point["rms"]
    return curve | {whole: least / 100}


def summary(points: list[dict[str, Any]]) -> dict[str, str]:
    """A rival's compute over ours at equal distance, as a geometric mean over the speed-ups."""
    cells = {}
    rivals = {"fewer steps": ("fewer steps",), "best cache": ("FirstBlockCache", "MagCache", "TaylorSeerCache")}
    for ours in ("forecast", "calibrated"):
        rows = [each for each in points if each["sampler"] == ours]
        cells[f"{ours}: dB"] = " / ".join(f"{each['psnr']:.1f}" for each in rows)
        for rival, names in rivals.items():
            if theirs := [each for each in points if each["sampler"] in names]:
                ratios = [
                    calls_saved(each["rms"], each["calls"], frontier(theirs, points[0]["calls"])).ratio for each in rows
                ]
                cells[f"{ours}: {rival}"] = f"{statistics.geometric_mean(ratios):.2f} (least {min(ratios):.2f})"
    cells["fewer steps: dB"] = " / ".join(
        [f"{each['psnr']:.1f}" for each in points if each["sampler"] == "fewer steps"][:3]
    )
    return cells | {"derived": str(sum(each["plan"].startswith("a forecast derived") for each in points))}


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(RUNS)))
@click.option("--out", default="results", type=click.Path(path_type=Path), show_default=True)
@click.option("--resume", is_flag=True, help="Keep the runs whose results are in the folder already.")
def main(names: tuple[str, ...], out: Path, resume: bool) -> None:
    warnings.simplefilter("ignore", es.UnusedCalibrationWarning)  # the last column counts the plans that were derived
    out.mkdir(parents=True, exist_ok=True)
    distance, table, details = PerceptualDistance(), [], []
    for name in names or RUNS:
        if not ((path := out / f"forecast-{name}.json").exists() and resume):
            path.write_text(json.dumps(measure(RUNS[name], distance, path.with_suffix(".png")), indent=1))
        points = json.loads(path.read_bytes())
        table.append({"Run": str(RUNS[name]), **summary(points)})
        details += [{"run": name, **each} for each in points if "DINOv2" in each]
    print(tabulate(table, "keys", "github"), tabulate(details, "keys", "github", ".3g"), sep="\n\n")


if __name__ == "__main__":
    main()
