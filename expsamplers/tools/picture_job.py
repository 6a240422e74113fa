"""The work of `generate`: which pictures to make, which process makes each, and their files."""

import os
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import click
import torch
from PIL import Image
from tqdm import tqdm

from expsamplers.core.files import write_atomically
from expsamplers.hosts.diffusers.attaching import attach
from expsamplers.hosts.diffusers.calls import read_call
from expsamplers.hosts.diffusers.handle import forecast
from expsamplers.hosts.diffusers.rivals import watching_steps
from expsamplers.hosts.diffusers.traits import accepts
from expsamplers.tools.fingerprint import fingerprint
from expsamplers.tools.model_options import ModelOptions, memory_advice
from expsamplers.tools.picture_check import PictureCheck
from expsamplers.tools.pictures import contact_sheet, png_bytes, thumbnail

SHEET_LIMIT = 64
_USUAL_STEPS = 20
_NOT_STILL = ("num_frames", "video_length", "audio_length_in_s", "audio_duration", "audio_end_in_s", "duration")


@dataclass
class PictureJob:
    """A picture's settings decide its pixels and its file name. So processes need not talk, and resuming is safe."""

    options: ModelOptions
    solver: dict[str, Any]
    speedup: float | None
    steps: int | None
    guidance: float | None
    seed: int
    per_prompt: int
    out: Path

    def __post_init__(self) -> None:
        options, pipe = self.options, self.options.pipe
        if any(accepts(pipe, name) for name in _NOT_STILL):
            raise ValueError(f"a {type(pipe).__name__} does not make still pictures; use the Python API")
        self.total = self.per_prompt * (len(options.texts) or 1)
        self.rank, self.processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        call = options.call([self._prompt(0)], self.guidance)  # a bad option fails here, before any work
        sampler: dict[str, Any]
        if self.speedup is None:
            solver = attach(pipe, **self.solver).settings.solver
            calibration, self._forecast = solver.calibration, None
            self._steps = self.steps or (calibration and calibration.recommended_steps) or _USUAL_STEPS
            sampler = {
                "method": solver.method or ("calibrated" if calibration else "default"),
                "grid": solver.grid or "default",
            }
        else:
            calibration, sampler = self.solver.get("calibration"), {"speedup": self.speedup}
            self._forecast = forecast(pipe, self.speedup, calibration)
            matched = calibration and calibration.forecasts and int(calibration.forecasts[0].setting.steps)
            matched = matched or (calibration and calibration.match and calibration.match.baseline_calls)
            self._steps = self.steps or matched or options.default_of("num_inference_steps") or _USUAL_STEPS
        self._calls = max(1, int(self._steps * read_call(pipe, call).strength))
        edit = [call.get(name) for name in ("image", "mask_image")]
        self._shared_settings = {
            "model_digest": fingerprint(pipe),
            "negative_prompt": options.negative_prompt,
            "guidance": self.guidance,
            "steps": self._steps,
            **sampler,
            "calibration": calibration and calibration.to_dict()["sha256"],
            "width": options.width,
            "height": options.height,
            "dtype": options.dtype,
            "image_digest": fingerprint(edit) if edit[0] else None,
            "strength": call.get("strength"),
        }
        self._shared_digest = fingerprint(self._shared_settings)

    @property
    def _reason(self) -> str:
        return self._forecast.reason if self._forecast else self.options.pipe.scheduler.plan.reason

    def _prompt(self, index: int) -> str | None:
        return self.options.texts[index // self.per_prompt] if self.options.texts else None

    def _metadata(self, index: int) -> dict[str, str]:
        """The model's name and the plan only describe the picture: they are no part of its file name."""
        loras = ", ".join(f"{name}:{weight:g}" for name, weight in self.options.lora)
        notes = {"model": self.options.name, "lora": loras or None, "plan": self._reason}
        settings = {"prompt": self._prompt(index), "seed": self.seed + index, **self._shared_settings, **notes}
        return {
            name: str(value).encode(errors="replace").decode() for name, value in settings.items() if value is not None
        }

    def _path(self, index: int) -> Path:
        digest = fingerprint(repr((self._shared_digest, self._prompt(index), self.seed + index)))
        return self.out / f"{index:05d}-{digest[:10]}.png"

    def _missing(self) -> Iterator[int]:
        """This process's share of the pictures that do not exist yet."""
        return (index for index in range(self.rank, self.total, self.processes) if not self._path(index).exists())

    def run(self, batch_size: int, resume: bool, compile_network: bool) -> None:
        share, missing = len(range(self.rank, self.total, self.processes)), sum(1 for _ in self._missing())
        if missing < share and not resume:
            raise ValueError(
                f"{self.out} already holds {share - missing} of these pictures; "
                "add --resume to make only the rest, or change --seed or --out"
            )
        faults = self._make_missing(missing, batch_size, compile_network) if missing else Counter[str]()
        self._write_sheet()
        made = missing - faults.total()
        click.echo(f"Made {made} picture{'s' * (made != 1)} in {self.out}")
        if faults:
            raise ValueError("; ".join(f"{count} not saved, as {cause}" for cause, count in faults.items()))

    def _make_missing(self, count: int, batch_size: int, compile_network: bool) -> Counter[str]:
        """Return how many pictures failed, by cause."""
        self.options.move_to_device()
        for name in ("unet", "transformer", "transformer_2") if compile_network else ():
            if network := self.options.pipe.components.get(name):
                network.compile()

        indices, faults = self._missing(), Counter[str]()
        # The delay keeps the bar away from a pipeline's own complaints about its arguments.
        bar = tqdm(total=count * self._calls, unit="call", delay=1, position=self.rank)
        with bar, memory_advice("a smaller --batch-size"):
            while batch := list(islice(indices, batch_size)):
                for index, picture in zip(batch, self._sample(batch, bar), strict=True):
                    if isinstance(picture, str):
                        faults[picture] += 1
                    else:
                        write_atomically(
                            self._path(index), png_bytes(picture, self._metadata(index)), writer="generate"
                        )
        if self._shared_settings["calibration"] or self._forecast or "distilled" in self._reason:
            click.echo(f"Plan: {self._reason}.", err=True)
        return faults

    def _sample(self, batch: list[int], bar: tqdm) -> list[Image.Image | str]:
        """Each picture, or why there is none."""
        pipe, seeds = self.options.pipe, [self.seed + index for index in batch]
        call = self.options.call([self._prompt(index) for index in batch], self.guidance)
        call |= {name: [call[name]] * len(batch) for name in ("image", "mask_image") if name in call}
        if accepts(pipe, "output_type"):
            call["output_type"] = "pil"
        with PictureCheck(pipe, len(batch)) as check, ExitStack() as context:

            def on_step(state: torch.Tensor) -> None:
                check.latents = state
                bar.update(len(batch))

            if self._forecast:
                context.enter_context(watching_steps(pipe.scheduler, on_step))
            else:
                attach(pipe, seed=seeds).on_step = on_step
            # Generators on the CPU give the same noise on every kind of device.
            generators = [torch.Generator().manual_seed(seed) for seed in seeds]
            return check.judge(pipe(**call, num_inference_steps=self._steps, generator=generators))

    def _write_sheet(self) -> None:
        """Whichever process finds the first pictures complete makes their sheet."""
        paths = [self._path(index) for index in range(min(self.total, SHEET_LIMIT))]
        sheet = self.out / f"contact-sheet-{fingerprint([path.name for path in paths])[:10]}.png"
        if all(path.exists() for path in paths) and not sheet.exists():
            pictures = [thumbnail(Image.open(path)) for path in paths]
            write_atomically(sheet, png_bytes(contact_sheet(pictures)), writer=str(self.rank))
