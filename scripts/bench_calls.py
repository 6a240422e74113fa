"""Model calls saved at equal error, on every workload, on seeds and classes that nothing was fitted on.

The first run takes about three hours on two CPU cores; reference and stock runs are then cached.
"""

import functools
import json
from pathlib import Path

import click
import numpy as np
import workloads
from small_model import to_pixels
from tabulate import tabulate

import expsamplers as es
from expsamplers.evaluation.benchmark import Benchmark, measurement
from expsamplers.evaluation.metrics import detail_ratio, interval
from expsamplers.evaluation.perception import PerceptualDistance
from expsamplers.evaluation.pictures import contact_sheet, thumbnail
from expsamplers.evaluation.results import Results
from expsamplers.evaluation.samplers import Sampler
from expsamplers.evaluation.workloads import Workload

RIVAL_STEPS = (3, 5, 7, 10, 14, 20, 28)
SUMMARY = {"default": (7, 10, 14), "profile": (6, 9, 13), "fitted": (5, 10)}
PICTURES = 24

perceptual_distance = functools.cache(PerceptualDistance)


def measure(setting: workloads.Setting, workload: Workload) -> Results:
    default = Sampler("default", {"method": None})
    budgets = sorted({steps for each in SUMMARY.values() for steps in each})
    results = Benchmark(workload, [default], budgets, RIVAL_STEPS[-1], full=True, rival_steps=RIVAL_STEPS).run(False)
    fitted = es.calibrate(setting.pipeline(), SUMMARY["fitted"], setting.calls(36, 1, for_test=False), progress=False)
    for name, calibration in (("profile", workloads.profile_of(setting)), ("fitted", fitted)):
        sampler = Sampler(name, {"calibration": calibration})
        results.ours += [
            measurement(sampler, steps, workload.run(sampler, steps), results.reference) for steps in SUMMARY[name]
        ]
    return results


def savings(results: Results) -> dict[str, str]:
    """Geometric means, with their 95% intervals. A bound says that a rival's measured range ran out."""
    cells, ours = {}, {(each.sampler, each.steps): each for each in results.ours}
    for name, budgets in SUMMARY.items():
        rows = [ours[name, steps] for steps in budgets]
        low, high = interval(np.exp(np.log([results.resampled_savings(row) for row in rows]).mean(0)))
        for suffix, against in (("", None), (", against the popular", results.popular)):
            found = [results.saving(row, against) for row in rows]
            mean = (
                "".join(sorted({each.bound for each in found}))
                + f"{np.exp(np.log([each.ratio for each in found]).mean()):.2f}"
            )
            cells[name + suffix] = mean if against else f"{mean} ({low:.2f} to {high:.2f})"
        if name != "default":
            cells[f"{name}: error over the default's"] = ", ".join(
                f"{row.error / ours['default', row.steps].error:.2f}" for row in rows
            )
    return cells


def quality(results: Results, workload: Workload) -> dict[str, str]:
    """Fine detail and the DINOv2 distance, each for the fitted plan and for the best rival."""
    distance, cells = perceptual_distance(), {}
    features = distance.features(workload.pictures(results.reference, PICTURES))
    for row in (each for each in results.ours if each.sampler == "fitted"):
        pair = row.latents, results.best_stock()[row.steps].latents
        cells[f"detail, {row.steps}"] = " / ".join(
            f"{detail_ratio(to_pixels(each), to_pixels(results.reference)):.2f}" for each in pair
        )
        cells[f"DINOv2, {row.steps}"] = " / ".join(
            f"{distance(workload.pictures(each, PICTURES), features).mean():.3f}" for each in pair
        )
    return cells


def save_sheet(results: Results, workload: Workload, path: Path, steps: int = 5) -> None:
    best = results.best_stock()[steps]
    rows = {"converged reference": results.reference, f"{steps} calls, best stock: {best.sampler}": best.latents}
    rows |= {f"{steps} calls, {each.sampler}": each.latents for each in results.ours if each.steps == steps}
    pictures = [thumbnail(picture) for latents in rows.values() for picture in workload.pictures(latents, 8)]
    contact_sheet(pictures, list(rows)).save(path)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(list(workloads.SETTINGS)))
@click.option("--out", default="results", type=click.Path(path_type=Path), show_default=True)
def main(names: tuple[str, ...], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    tables: list[list[dict[str, str]]] = [[], []]
    for name in names or workloads.SETTINGS:
        setting = workloads.SETTINGS[name]
        workload = setting.workload()
        results = measure(setting, workload)
        (out / f"{name}.json").write_text(json.dumps(results.to_dict(), indent=1))
        save_sheet(results, workload, out / f"{name}.png")
        for table, cells in zip(tables, (savings(results), quality(results, workload)), strict=True):
            table.append({"Workload": name, **cells})
            print(table[-1], flush=True)
    print(*(tabulate(table, "keys", "github", disable_numparse=True) for table in tables), sep="\n\n")


if __name__ == "__main__":
    main()
