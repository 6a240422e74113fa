"""Model calls saved at equal error, on CIFAR-10 and the small guided model, on seeds that nothing was fitted on.

The first run takes about an hour on two CPU cores; reference and stock runs are then cached.
"""

import functools
import json
import statistics
from pathlib import Path
from typing import Any

import click
import torch
import workloads
from matplotlib.figure import Figure
from tabulate import tabulate

import expsamplers as es
from expsamplers.evaluation import report
from expsamplers.evaluation.comparison import Benchmark, Comparison
from expsamplers.evaluation.metrics import detail_ratio
from expsamplers.evaluation.samplers import our_samplers

BUDGETS = (5, 7, 10, 14, 20)
SUMMARY = {"calibrated": (5, 10), "default": (7, 10, 14)}


def calibration_for(name: str, pipe: Any, folder: Path) -> es.Calibration:
    """Each budget is fitted alone, at the default cost of one budget. Files in `folder` are reused."""
    parts = []
    for steps in BUDGETS:
        path = folder / f"{name}-{steps}.json"
        if not path.exists():
            es.calibrate(pipe, [steps], workloads.calls_for(name, 10, 1)).save(path)
        parts.append(es.Calibration.load(path))
    return es.Calibration(parts[0].schedule, parts[0].latent_shape, parts[0].guidance, tuple(p.fits[0] for p in parts))


@functools.cache
def dinov2() -> Any:
    from transformers import AutoModel

    return AutoModel.from_pretrained("facebook/dinov2-small")


@torch.no_grad()
def features(images: torch.Tensor) -> torch.Tensor:
    pixels = torch.nn.functional.interpolate(images / 2 + 0.5, size=224, mode="bicubic").clamp(0, 1)
    mean, std = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]]).view(2, 3, 1, 1)
    return dinov2()((pixels - mean) / std).pooler_output


def quality_row(comparison: Comparison, steps: int, images: int = 24) -> list[str]:
    """Fine detail, and the mean cosine distance between DINOv2 features and the reference's."""
    fitted = next(each for each in comparison.ours if (each.sampler, each.steps) == ("calibrated", steps))
    pair, reference = (fitted, comparison.best_stock()[steps]), features(comparison.reference[:images])
    distances = [1 - torch.cosine_similarity(features(each.latents[:images]), reference).mean() for each in pair]
    return [
        *(f"{detail_ratio(each.latents, comparison.reference):.2f}" for each in pair),
        *(f"{d:.4f}" for d in distances),
    ]


def savings_table(comparisons: dict[str, Comparison], sampler: str) -> str:
    rows = []
    for name, comparison in comparisons.items():
        measured = {each.steps: each for each in comparison.ours if each.sampler == sampler}
        row = [name, *(str(comparison.saving(measured[steps])) for steps in BUDGETS)]
        for against in (None, comparison.popular):
            savings = [comparison.saving(measured[steps], against) for steps in SUMMARY[sampler]]
            bounds = "".join(sorted({saving.bound for saving in savings}))
            row.append(f"{bounds}{statistics.geometric_mean(saving.ratio for saving in savings):.2f}")
        rows.append(row)
    headers = [sampler, *map(str, BUDGETS), f"Mean of {SUMMARY[sampler]}", "The same against the popular setting"]
    return tabulate(rows, headers, "github", disable_numparse=True)


@click.command(help=__doc__)
@click.argument("names", nargs=-1, type=click.Choice(workloads.NAMES))
@click.option("--out", default="results", type=click.Path(path_type=Path), show_default=True)
def main(names: tuple[str, ...], out: Path) -> None:
    out.mkdir(parents=True, exist_ok=True)
    comparisons, quality = {}, []
    for name in names or workloads.NAMES:
        workload = workloads.load(name)
        ours = our_samplers(calibration=calibration_for(name, workload.pipe, out))
        comparisons[name] = comparison = Benchmark(workload, ours, BUDGETS).run()
        print(f"\n{name}\n\n{report.table(comparison)}", flush=True)
        (out / f"{name}-results.json").write_text(json.dumps(comparison.to_dict(), indent=1))
        report.side_by_side(comparison, workload, [5]).save(out / f"{name}-sheet.png")
        quality += [[name, steps, *quality_row(comparison, steps)] for steps in SUMMARY["calibrated"]]

    for sampler in SUMMARY:
        print(f"\n{savings_table(comparisons, sampler)}")
    headers = ["", "Calls", "Detail, calibrated", "Detail, stock", "DINOv2, calibrated", "DINOv2, stock"]
    print(f"\n{tabulate(quality, headers, 'github', disable_numparse=True)}")
    figure = Figure(figsize=(15, 7.5), layout="constrained")
    for index, (name, comparison) in enumerate(comparisons.items()):
        report.draw_errors(figure.add_subplot(2, 4, index + 1 + (index > 3), title=name), comparison)
    figure.savefig(out / "errors.png", dpi=80)


if __name__ == "__main__":
    main()
