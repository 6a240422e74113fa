"""`expsamplers compare`."""

import json
import time
from pathlib import Path
from typing import Any

import click

from expsamplers.cli import options
from expsamplers.cli.prompts import COMPARISON_PROMPTS


@click.command()
@options.model_options
@click.option("--guidance", type=options.NUMBER, help="The guidance scale. [default: the model's]")
@options.list_option("--steps", options.COUNT, "5,10", "The budgets of model calls.")
@options.list_option("--method", click.STRING, None, 'More samplers of ours to run, such as "DPM++ 3M Karras".')
@click.option("--calibration", type=options.EXISTING_FILE, help="Run this calibration too.")
@click.option("--seed", type=options.SEED, default=1000, help="The first seed. Calibration uses seeds from 0.")
@click.option("--num-images", type=options.COUNT, default=8, help="Images per setting; they share the prompts.")
@click.option("--batch-size", type=options.COUNT, help="Images per model call. [default: 1 with text, else 8]")
@click.option("--reference-steps", type=options.COUNT, default=200, help="Model calls for the converged reference.")
@click.option("--cache", type=options.FOLDER, help="For reference and stock runs. [default: the user's cache folder]")
@click.option("--out", type=options.FOLDER, default="comparison", help="The folder for the JSON file and the pictures.")
def compare(
    guidance: float | None,
    steps: list[int],
    method: list[str],
    calibration: Path | None,
    seed: int,
    num_images: int,
    batch_size: int | None,
    reference_steps: int,
    cache: Path | None,
    out: Path,
    **model: Any,
) -> None:
    """Measure our samplers and the stock diffusers ones against a converged reference."""
    import platformdirs

    from expsamplers.cli.model import ModelOptions, memory_advice
    from expsamplers.core.files import write_atomically
    from expsamplers.evaluation import report
    from expsamplers.evaluation.comparison import Benchmark
    from expsamplers.evaluation.pictures import png_bytes
    from expsamplers.evaluation.samplers import our_samplers
    from expsamplers.evaluation.workload import Workload
    from expsamplers.planning.calibration import Calibration

    ours = our_samplers(method, Calibration.load(calibration) if calibration else None)
    cache = cache or platformdirs.user_cache_path("expsamplers")
    for folder in (out, cache):
        options.prepare_folder(folder)
    chosen = ModelOptions(**model)
    texts = chosen.texts_or(COMPARISON_PROMPTS)
    prompts = [texts[index % len(texts)] for index in range(num_images)]
    size = batch_size or (8 if texts[0] is None else 1)
    calls = [chosen.call(prompts[start : start + size], guidance) for start in range(0, num_images, size)]
    benchmark = Benchmark(Workload(chosen.pipe, calls, seed, cache), ours, sorted(steps), reference_steps)

    with memory_advice("a smaller --batch-size"):
        cost = benchmark.cost()
        minutes = cost * benchmark.seconds_per_call() / 60
        click.echo(f"This takes {cost:,} model calls at batch size {min(size, num_images)}: about {minutes:.1f} min.")
        comparison = benchmark.run()
        click.echo(report.table(comparison))
        if comparison.failures:
            click.echo(f"{len(comparison.failures)} stock runs failed and were left out; the JSON file says why.")
        stem = time.strftime("%Y%m%d-%H%M%S")
        results = {"model": chosen.name, "calls": calls, "seed": seed, **comparison.to_dict()}
        write_atomically(out / f"{stem}-results.json", json.dumps(results, indent=1).encode())
        write_atomically(out / f"{stem}-errors.png", report.plot(comparison))
        sheet = report.side_by_side(comparison, benchmark.workload, sorted(steps))
        write_atomically(out / f"{stem}-contact-sheet.png", png_bytes(sheet))
    click.echo(f"Wrote {out / stem}-results.json, -errors.png and -contact-sheet.png")
