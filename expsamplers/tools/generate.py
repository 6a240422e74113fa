"""`expsamplers generate`."""

from pathlib import Path
from typing import Any

import click

from expsamplers.tools import options
from expsamplers.tools.options import COUNT, EXISTING_FILE, FOLDER, MAX_PICTURES, NUMBER, SEED
lazy from expsamplers.core.grids import check_steps
lazy from expsamplers.forecasting.planner import check_speedup
lazy from expsamplers.solvers.calibration import as_calibration
lazy from expsamplers.solvers.names import resolve_names
lazy from expsamplers.tools.editing import prepare_edit, read_picture
lazy from expsamplers.tools.model_options import ModelOptions
lazy from expsamplers.tools.picture_job import PictureJob


@click.command()
@options.model_options
@click.option("--guidance", type=NUMBER, help="The guidance scale. [default: the model's]")
@click.option(
    "--steps",
    type=COUNT,
    help="Model calls per image; with --speedup, steps. [default: what a calibration recommends, else 20]",
)
@click.option("--method", help='Such as dpmpp_2m or "DPM++ 2M Karras". [default: chosen for the model]')
@click.option("--grid", help="Such as karras or trailing. [default: chosen for the model]")
@click.option("--speedup", type=NUMBER, help="Keep the model's own scheduler and steps, and forecast its model calls.")
@options.CALIBRATION
@click.option("--image", type=EXISTING_FILE, help="A picture to edit.")
@click.option("--mask", type=EXISTING_FILE, help="White where --image is to be repainted.")
@click.option(
    "--strength",
    type=click.FloatRange(0, 1, min_open=True),
    help="How much of --image to change. [default: the model's]",
)
@click.option("--seed", type=SEED, default=0, help="Image i uses seed + i.")
@click.option("--num-images", type=click.IntRange(1, MAX_PICTURES), default=1, help="Images per prompt.")
@click.option("--batch-size", type=COUNT, help="Images per model call. [default: 1 with a prompt, else 8]")
@click.option("--compile", "compile_network", is_flag=True, help="Run the network through torch.compile.")
@click.option("--resume", is_flag=True, help="Make only the pictures that are missing from the folder.")
@click.option("--out", type=FOLDER, required=True, help="The folder for the pictures.")
def generate(
    guidance: float | None,
    steps: int | None,
    method: str | None,
    grid: str | None,
    speedup: float | None,
    calibration: str | None,
    image: Path | None,
    mask: Path | None,
    strength: float | None,
    seed: int,
    num_images: int,
    batch_size: int | None,
    compile_network: bool,
    resume: bool,
    out: Path,
    **model: Any,
) -> None:
    """Make pictures: one PNG each, and a contact sheet."""

    if calibration and (method or grid):
        raise ValueError("a calibration chooses its own method and grid; give --calibration, or --method and --grid")
    if not image and (mask or strength):
        raise ValueError("--mask and --strength need an --image to edit")
    if speedup is not None and (method or grid or model["distilled"]):
        raise ValueError("--speedup keeps the model's own scheduler, so it takes no --method, --grid or --distilled")
    check_speedup(1 if speedup is None else speedup)
    check_steps(steps or 1)
    method, grid = resolve_names(method, grid)
    choices = {"method": method, "grid": grid, "calibration": as_calibration(calibration)}
    options.prepare_folder(out)

    chosen = ModelOptions(**model)
    if num_images * len(chosen.texts) > MAX_PICTURES:
        raise ValueError(f"one job makes at most {MAX_PICTURES:,} pictures; split the prompts")
    if image:
        prepare_edit(chosen, read_picture(image), read_picture(mask) if mask else None, strength)
    if not (any(choices.values()) or chosen.distilled):
        choices["calibration"] = chosen.own_calibration()
    solver = {name: value for name, value in (choices | {"distilled": chosen.distilled}).items() if value is not None}
    job = PictureJob(chosen, solver, speedup, steps, guidance, seed, num_images, out)
    job.run(batch_size or (1 if chosen.texts else 8), resume, compile_network)
