"""`expsamplers calibrate`."""

from pathlib import Path
from typing import Any

import click
from click.core import ParameterSource

from expsamplers.tools import options
from expsamplers.tools.prompts import CALIBRATION_PROMPTS
lazy from expsamplers.hosts.diffusers.calls import scale_parameter
lazy from expsamplers.tools import api
lazy from expsamplers.tools.model_options import ModelOptions, memory_advice

_GUIDANCE_SPREAD = (0.6, 1.0, 1.3)  # times the pipeline's own default
_UNPROMPTED_BATCH = 2  # models without text are small, and a batch runs faster for each picture


@click.command()
@options.model_options
@options.list_option(
    "--guidance", options.NUMBER, None, "Scales to measure. [default: 0.6, 1 and 1.3 times the model's]"
)
@options.list_option("--steps", options.COUNT, "5,10", "Numbers of calls that get a fitted plan too.")
@click.option("--profile-only", is_flag=True, help="Fit no plans: the cheapest calibration.")
@click.option(
    "--match-steps",
    type=options.COUNT,
    help="Find the fewest calls that match the model's own scheduler at this many steps.",
)
@click.option("--psnr", type=options.NUMBER, help="How close a forecast must keep your pictures, in dB. [default: 30]")
@options.FRAMES
@options.calibration_runs
def calibrate(
    guidance: list[float],
    steps: list[int],
    profile_only: bool,
    match_steps: int | None,
    psnr: float | None,
    num_frames: int | None,
    num_images: int | None,
    seed: int,
    out: Path,
    **model: Any,
) -> None:
    """Measure one model, so that `generate --calibration` and `attach` need fewer calls."""
    names_steps = click.get_current_context().get_parameter_source("steps") != ParameterSource.DEFAULT
    if profile_only and (names_steps or match_steps):
        raise ValueError("--profile-only fits no plan, so it takes no --steps or --match-steps")
    if psnr is not None and not match_steps:
        raise ValueError("--psnr judges a match, so it needs --match-steps")
    options.prepare_file(out)

    chosen = ModelOptions(**model, inputs={"num_frames": ("--num-frames", num_frames)})
    texts = chosen.texts_or(CALIBRATION_PROMPTS)
    scales: list[Any] = guidance or [None]
    usual = chosen.call(texts[:1], None) if not (guidance or match_steps) else None
    if usual is not None and (chosen.effective_guidance(usual) or 1) > 1:
        name = scale_parameter(chosen.pipe)
        scales = [round(usual.get(name, chosen.default_of(name)) * factor, 2) for factor in _GUIDANCE_SPREAD]
    # Three rounds at least, as --match-steps keeps the last third of the calls out, and each part needs every scale.
    count = max(len(texts), 3 * len(scales))
    batch = _UNPROMPTED_BATCH if texts[0] is None else 1
    calls = [chosen.call([texts[n * len(texts) // count]] * batch, scales[n % len(scales)]) for n in range(count)]
    budgets = steps if names_steps or not (profile_only or match_steps) else ()
    chosen.declare_distilled()
    chosen.move_to_device()
    with memory_advice():
        judging: dict[str, Any] = {"match_steps": match_steps, **({} if psnr is None else {"psnr": psnr})}
        calibration = api.calibrate(chosen.pipe, budgets, calls, images=num_images, seed=seed, **judging)
    options.save_and_show(calibration, out)
