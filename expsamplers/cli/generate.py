"""`expsamplers generate`."""

from pathlib import Path
from typing import Any

import click

from expsamplers.cli.options import COUNT, EXISTING_FILE, FOLDER, NUMBER, SEED, model_options, prepare_folder


@click.command()
@model_options
@click.option("--guidance", type=NUMBER, help="The guidance scale. [default: the model's]")
@click.option("--steps", type=COUNT, help="Model calls per image. [default: a calibration's most, else 20]")
@click.option("--method", help='Such as dpmpp_2m or "DPM++ 2M Karras". [default: chosen for the model]')
@click.option("--grid", help="Such as karras or trailing. [default: chosen for the model]")
@click.option("--calibration", type=EXISTING_FILE, help="A file from `expsamplers calibrate`.")
@click.option("--seed", type=SEED, default=0, help="Image i uses seed + i.")
@click.option("--num-images", type=COUNT, default=1, help="Images per prompt.")
@click.option("--batch-size", type=COUNT, help="Images per model call. [default: 1 with a prompt, else 8]")
@click.option("--compile", "compile_network", is_flag=True, help="Run the network through torch.compile.")
@click.option("--resume", is_flag=True, help="Make only the pictures that are missing from the folder.")
@click.option("--out", type=FOLDER, required=True, help="The folder for the pictures.")
def generate(
    guidance: float | None,
    steps: int | None,
    method: str | None,
    grid: str | None,
    calibration: Path | None,
    seed: int,
    num_images: int,
    batch_size: int | None,
    compile_network: bool,
    resume: bool,
    out: Path,
    **model: Any,
) -> None:
    """Make pictures: one PNG each, and a contact sheet."""
    from expsamplers.core.grids import check_steps
    from expsamplers.planning.calibration import Calibration
    from expsamplers.planning.names import resolve_names

    method, grid = resolve_names(method, grid)
    fitted = Calibration.load(calibration) if calibration else None
    steps = check_steps(steps or (max(fit.steps for fit in fitted.fits) if fitted else 20))
    choices = {"method": method, "grid": grid, "calibration": fitted}
    solver = {name: value for name, value in choices.items() if value}
    prepare_folder(out)

    from expsamplers.cli.model import ModelOptions
    from expsamplers.cli.picture_job import PictureJob

    job = PictureJob(ModelOptions(**model), solver, steps, guidance, seed, num_images, out)
    job.run(batch_size or (1 if job.options.texts else 8), resume, compile_network)
