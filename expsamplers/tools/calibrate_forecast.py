"""`expsamplers calibrate-forecast`."""

from pathlib import Path
from typing import Any

import click

from expsamplers.tools import options
from expsamplers.tools.prompts import CALIBRATION_PROMPTS
lazy from expsamplers.calibration.forecasts import check_psnr, read_speedups
lazy from expsamplers.tools import forecast_api
lazy from expsamplers.tools.model_options import ModelOptions, memory_advice


@click.command("calibrate-forecast")
@options.model_options
@click.option("--guidance", type=options.NUMBER, help="The guidance scale. [default: the model's]")
@click.option("--steps", type=options.COUNT, help="The steps that you use. [default: the model's]")
@options.list_option("--speedup", options.NUMBER, "2,3,5", "The speed-ups to fit.")
@click.option("--psnr", type=options.NUMBER, default=30.0, help="What nine pictures in ten must reach, in dB.")
@options.FRAMES
@options.calibration_runs
def calibrate_forecast(
    guidance: float | None,
    steps: int | None,
    speedup: list[float],
    psnr: float,
    num_frames: int | None,
    num_images: int | None,
    seed: int,
    out: Path,
    **model: Any,
) -> None:
    """Fit forecasts on the model's own scheduler, and say how near they keep its pictures."""
    if model["distilled"] is not None:
        raise ValueError("a forecast keeps the model's own scheduler, so it takes no --distilled or --not-distilled")
    read_speedups(speedup)
    check_psnr(psnr)
    options.prepare_file(out)
    inputs = {"num_frames": ("--num-frames", num_frames), "num_inference_steps": ("--steps", steps)}
    chosen = ModelOptions(**model, inputs=inputs)
    calls = [chosen.call([text], guidance) for text in chosen.texts_or(CALIBRATION_PROMPTS)]
    chosen.move_to_device()
    with memory_advice():
        calibration = forecast_api.calibrate_forecast(chosen.pipe, calls, speedup, psnr, num_images, seed)
    options.save_and_show(calibration, out)
