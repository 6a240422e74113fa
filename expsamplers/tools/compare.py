"""`expsamplers compare`."""

from pathlib import Path
from typing import Any

import click
lazy import platformdirs

from expsamplers.tools import options
from expsamplers.tools.prompts import COMPARISON_PROMPTS
lazy from expsamplers.calibration.samplers import our_samplers
lazy from expsamplers.solvers.calibration import as_calibration
lazy from expsamplers.tools import api
lazy from expsamplers.tools.model_options import ModelOptions, memory_advice


@click.command()
@options.model_options
@click.option("--guidance", type=options.NUMBER, help="The guidance scale. [default: the model's]")
@options.list_option("--steps", options.COUNT, "5,10", "The budgets of model calls.")
@options.list_option("--method", click.STRING, None, 'More samplers of ours to run, such as "DPM++ 3M Karras".')
@options.list_option("--speedup", options.NUMBER, None, "The forecasts to run. [default: 2,3]")
@options.CALIBRATION
@click.option("--baseline-steps", type=options.COUNT, default=30, help="The steps of the model's own scheduler.")
@click.option("--full", is_flag=True, help="Run every stock setting, not only a short list.")
@click.option("--perceptual", is_flag=True, help="Also give the DINOv2 distance between the decoded pictures.")
@options.FRAMES
@click.option("--seed", type=options.SEED, default=1000, help="The first seed. Calibration uses seeds from 0.")
@click.option(
    "--num-images", type=click.IntRange(1, 10_000), default=8, help="Images per setting; they share the prompts."
)
@click.option("--batch-size", type=options.COUNT, help="Images per model call. [default: 1 with text, else 8]")
@click.option("--reference-steps", type=options.COUNT, default=200, help="Model calls for the converged reference.")
@click.option("--cache", type=options.FOLDER, help="For reference and stock runs. [default: the user's cache folder]")
@click.option("--out", type=options.FOLDER, default="comparison", help="The folder for the JSON file and the pictures.")
def compare(
    guidance: float | None,
    steps: list[int],
    method: list[str],
    speedup: list[float],
    calibration: str | None,
    baseline_steps: int,
    full: bool,
    perceptual: bool,
    num_frames: int | None,
    seed: int,
    num_images: int,
    batch_size: int | None,
    reference_steps: int,
    cache: Path | None,
    out: Path,
    **model: Any,
) -> None:
    """Measure our samplers, the model's own scheduler and some rivals against a converged reference."""

    as_calibration(calibration)  # a bad file fails here, before the model loads
    our_samplers(method)
    cache = cache or platformdirs.user_cache_path("expsamplers")
    for folder in (out, cache):
        options.prepare_folder(folder)

    chosen = ModelOptions(**model, inputs={"num_frames": ("--num-frames", num_frames)})
    texts = chosen.texts_or(COMPARISON_PROMPTS)
    prompts = [texts[index % len(texts)] for index in range(num_images)]
    size = batch_size or (8 if texts[0] is None else 1)
    calls = [chosen.call(prompts[start : start + size], guidance) for start in range(0, num_images, size)]
    chosen.declare_distilled()
    chosen.move_to_device()
    with memory_advice("a smaller --batch-size"):
        comparison = api.compare(
            chosen.pipe,
            steps,
            calls,
            calibration=calibration or (None if model["distilled"] else chosen.own_calibration()),
            speedups=speedup or None,
            baseline_steps=baseline_steps,
            methods=method,
            full=full,
            perceptual=perceptual,
            reference_steps=reference_steps,
            seed=seed,
            cache=cache,
        )
    comparison.about = {"model": click.format_filename(chosen.name), "calls": calls, "seed": seed}
    click.echo(f"Wrote {', '.join(map(str, comparison.save(out)))}\n")
    click.echo(comparison)
