"""`expsamplers calibrate`."""

import inspect
from pathlib import Path
from typing import Any

import click

from expsamplers.cli import options
from expsamplers.cli.prompts import CALIBRATION_PROMPTS

_GUIDANCE_SPREAD = (1.0, 0.7, 1.25, 0.85, 1.1)  # times the pipeline's own default


@click.command()
@options.model_options
@options.list_option("--guidance", options.NUMBER, None, "Scales to fit over. [default: 0.7 to 1.25 times the model's]")
@options.list_option("--steps", options.COUNT, "5,10", "The budgets of model calls to fit.")
@click.option("--num-images", type=options.COUNT, help="Reference images. [default: what 1,000 calls a budget buy]")
@click.option("--seed", type=options.SEED, default=0, help="The first seed of the reference runs.")
@click.option("--out", type=click.Path(dir_okay=False, path_type=Path), required=True, help="The JSON file to write.")
def calibrate(
    guidance: list[float], steps: list[int], num_images: int | None, seed: int, out: Path, **model: Any
) -> None:
    """Fit samplers to one model, for `generate --calibration` and `ExpScheduler`."""
    options.refuse_existing(out)
    options.prepare_folder(out.parent)

    from tabulate import tabulate

    from expsamplers import api
    from expsamplers.cli.model import ModelOptions, memory_advice

    chosen = ModelOptions(**model)
    texts = chosen.texts_or(CALIBRATION_PROMPTS)
    scales = guidance or _spread_guidance(chosen.pipe)
    count = max(len(texts), len(scales))
    calls = [chosen.call([texts[i % len(texts)]], scales[i % len(scales)]) for i in range(count)]
    with memory_advice():
        calibration = api.calibrate(chosen.pipe, steps=steps, calls=calls, images=num_images, seed=seed)
    calibration.save(out)
    rows = [
        (fit.steps, fit.default_error, fit.error, f"{fit.gain:.2f}× less error" if fit.rows else "the default is kept")
        for fit in calibration.fits
    ]
    click.echo(tabulate(rows, ["Calls", "Default's error", "Fit's error", "On unfitted runs"], "github", ".4f"))
    click.echo(f"Wrote {out}")


def _spread_guidance(pipe: Any) -> list[Any]:
    """Scales around the pipeline's default, or just the default if that is not to guide."""
    parameter = inspect.signature(pipe.__call__).parameters.get("guidance_scale")
    usual = parameter.default if parameter else None
    return [usual * factor for factor in _GUIDANCE_SPREAD] if isinstance(usual, int | float) and usual > 1 else [None]
