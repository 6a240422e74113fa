"""Options that several commands share."""

import math
import re
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

lazy from expsamplers.core.files import write_new
lazy from expsamplers.solvers.calibration import Calibration
lazy from expsamplers.solvers.codec import as_bytes

IMAGE_MODEL = "google/ddpm-cifar10-32"
TEXT_MODEL = "stable-diffusion-v1-5/stable-diffusion-v1-5"

MAX_PICTURES = 1_000_000

COUNT = click.IntRange(min=1)
SEED = click.IntRange(0, 2**62)
EXISTING_FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
FOLDER = click.Path(file_okay=False, path_type=Path)


def _finite(text: str) -> float:
    if not math.isfinite(value := float(text)):
        raise ValueError(f"{text} is not a finite number")
    return value


NUMBER = click.types.FuncParamType(_finite)
NUMBER.name = "number"


def _text(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise ValueError(f"character {error.start + 1} is not UTF-8; set the terminal to UTF-8") from error
    return text


def _lora(text: str) -> tuple[str, float]:
    found = re.fullmatch(r"(.+):([-+]?(?:\d+\.?\d*|\.\d+))", text)
    return (found[1], float(found[2])) if found else (text, 1.0)


TEXT, LORA = click.types.FuncParamType(_text), click.types.FuncParamType(_lora)
TEXT.name, LORA.name = "text", "source[:weight]"
SIDE = click.IntRange(1, 16_384)
FRAMES = click.option("--num-frames", type=click.IntRange(1, 10_000), help="For a video model. [default: the model's]")
CALIBRATION = click.option("--calibration", help="A file from `expsamplers calibrate`, or a Hub repository with one.")


def list_option(name: str, item_type: click.ParamType, default: str | None, help: str) -> Callable[[Any], Any]:
    """An option that takes values with commas between them, and may be repeated."""

    def split(context: click.Context, option: click.Parameter, texts: tuple[str, ...]) -> list[Any]:
        items = (item_type.convert(item.strip(), option, context) for text in texts for item in text.split(","))
        return list(dict.fromkeys(items))

    defaults = [default] if default else []
    return click.option(name, multiple=True, default=defaults, callback=split, metavar="A,B,…", help=help)


def model_options(command: Callable[..., None]) -> Callable[..., None]:
    """The options that say which model runs, where, and on what: the fields of `ModelOptions`."""
    options = [
        click.option(
            "--model", help=f"A Hub id, folder or file. [default: {IMAGE_MODEL}; with a prompt, {TEXT_MODEL}]"
        ),
        click.option("--variant", help="Such as fp16. [default: the plain weights, or else the only variant]"),
        click.option("--config", help="For a single file: a model with its configs. [default: told from the file]"),
        click.option(
            "--lora", type=LORA, multiple=True, help="A LoRA's file or Hub id, and its weight. May be repeated."
        ),
        click.option(
            "--prediction",
            type=click.Choice(["epsilon", "v", "x0"], case_sensitive=False),
            help="What the network predicts. [default: what the model declares]",
        ),
        click.option(
            "--distilled/--not-distilled",
            default=None,
            help="Whether the model or its LoRA is distilled for few steps. [default: a short unguided run may be]",
        ),
        click.option("--prompt", type=TEXT, help="The text to draw."),
        click.option("--prompts", type=EXISTING_FILE, help="A UTF-8 file with one prompt a line."),
        click.option("--negative-prompt", type=TEXT, help="What guidance steers away from."),
        click.option("--width", type=SIDE, help="In pixels. [default: the model's]"),
        click.option("--height", type=SIDE, help="In pixels. [default: the model's]"),
        click.option("--device", help="Such as cuda:1, mps or cpu. [default: the best there is]"),
        click.option(
            "--dtype",
            type=click.Choice(["float32", "float16", "bfloat16"], case_sensitive=False),
            help="[default: half precision for a latent model on a GPU, else float32]",
        ),
        click.option("--offload", is_flag=True, help="Keep only the running network on the GPU."),
    ]
    for option in reversed(options):
        command = option(command)
    return command


def prepare_folder(folder: Path) -> None:
    """Make the folder, and find out now, not after the sampling, whether it can be written."""
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError as error:
        raise ValueError(f"cannot write to the folder {folder}: {error.strerror}") from error


def prepare_file(path: Path) -> None:
    """Find out now, not after the sampling, whether a new file can have this name. Nothing is ever replaced."""
    prepare_folder(path.parent)
    try:
        path.touch(exist_ok=False)
        path.unlink()
    except FileExistsError as error:
        raise ValueError(f"{path} exists already; choose another --out") from error
    except OSError as error:
        raise ValueError(f"cannot write the file {path}: {error.strerror}") from error


def calibration_runs(command: Callable[..., None]) -> Callable[..., None]:
    """The options that both kinds of calibration share."""
    file = click.Path(dir_okay=False, path_type=Path)
    command = click.option("--out", type=file, default="calibration.json", help="The file to write.")(command)
    command = click.option("--seed", type=SEED, default=0, help="The first seed of the runs.")(command)
    return click.option("--num-images", type=COUNT, help="Images to measure on. [default: what the usual cost buys]")(
        command
    )


def save_and_show(calibration: Calibration, out: Path) -> None:
    """Write the file, and print its summary with the lines to paste."""
    written = write_new(out, as_bytes(calibration.to_dict()))
    click.echo(f"Wrote {written}" + f", as {out} appeared meanwhile" * (written != out))
    click.echo(calibration)
    if (match := calibration.match) and match.saves_calls:
        click.echo(f"es.attach(pipe, calibration={str(written)!r})  # then num_inference_steps={match.steps}")
    if calibration.recommended_speedup > 1:
        click.echo(f"es.forecast(pipe, speedup={calibration.recommended_speedup:g}, calibration={str(written)!r})")
