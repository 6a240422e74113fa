"""The work of `generate`: which pictures to make, which process makes each, and their files."""

import hashlib
import json
import os
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any

import click
import torch
from PIL import Image
from tqdm import tqdm

from expsamplers.cli.model import ModelOptions, memory_advice
from expsamplers.core.files import write_atomically
from expsamplers.evaluation.pictures import contact_sheet, png_bytes, thumbnail
from expsamplers.scheduler import ExpScheduler
from expsamplers.scheduler.borrowing import accepts

SHEET_LIMIT = 64


def _short_hash(value: Any) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:10]


@dataclass
class PictureJob:
    """A picture's settings decide its pixels and its file name. So processes need not talk, and resuming is safe."""

    options: ModelOptions
    solver: dict[str, Any]
    steps: int
    guidance: float | None
    seed: int
    per_prompt: int
    out: Path

    def __post_init__(self) -> None:
        self.total = self.per_prompt * (len(self.options.texts) or 1)
        self.rank, self.processes = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
        calibration = self.solver.get("calibration")
        self._shared_settings = {
            "model": self.options.name,
            "negative_prompt": self.options.negative_prompt,
            "guidance": self.guidance,
            "steps": self.steps,
            "method": self.solver.get("method", "default"),
            "grid": self.solver.get("grid", "default"),
            "calibration": calibration and calibration.to_dict()["sha256"],
            "width": self.options.width,
            "height": self.options.height,
            "dtype": self.options.dtype,
        }

    def _prompt(self, index: int) -> str | None:
        return self.options.texts[index // self.per_prompt] if self.options.texts else None

    def _settings(self, index: int) -> dict[str, str]:
        settings = {"prompt": self._prompt(index), "seed": self.seed + index, **self._shared_settings}
        return {name: str(value) for name, value in settings.items() if value is not None}

    def _path(self, index: int) -> Path:
        return self.out / f"{index:05d}-{_short_hash(self._settings(index))}.png"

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
        if missing:
            self._make_missing(missing, batch_size, compile_network)
        self._write_sheet()
        click.echo(f"Made {missing} picture{'s' * (missing != 1)} in {self.out}")

    def _make_missing(self, count: int, batch_size: int, compile_network: bool) -> None:
        pipe = self.options.pipe
        self.options.call([self._prompt(0)], self.guidance)  # a bad option fails here, before the progress bar
        scheduler = ExpScheduler.from_config(pipe.scheduler.config, **self.solver)
        if (calibration := self.solver.get("calibration")) and self.steps not in [
            fit.steps for fit in calibration.fits
        ]:
            click.echo(f"The calibration has no plan for {self.steps} steps, so the ordinary sampler runs.", err=True)
        for name in ("unet", "transformer", "transformer_2") if compile_network else ():
            if network := pipe.components.get(name):
                network.compile()

        indices = self._missing()
        # The delay keeps the bar away from a pipeline's own complaints about its arguments.
        bar = tqdm(total=count * self.steps, unit="call", delay=1, position=self.rank)
        with bar, memory_advice("a smaller --batch-size"):
            while batch := list(islice(indices, batch_size)):
                for index, picture in zip(batch, self._sample(scheduler.config, batch, bar), strict=True):
                    write_atomically(self._path(index), png_bytes(picture, self._settings(index)), writer="generate")

    def _sample(self, config: Any, batch: list[int], bar: tqdm) -> list[Image.Image]:
        pipe, seeds = self.options.pipe, [self.seed + index for index in batch]
        pipe.scheduler = scheduler = ExpScheduler.from_config(config, seed=seeds)
        scheduler.on_step = lambda state: bar.update(len(batch))
        call = self.options.call([self._prompt(index) for index in batch], self.guidance)
        if accepts(pipe, "output_type"):
            call["output_type"] = "pil"
        # Generators on the CPU give the same noise on every kind of device.
        generators = [torch.Generator().manual_seed(seed) for seed in seeds]
        result = pipe(**call, num_inference_steps=self.steps, generator=generators)
        if not hasattr(result, "images"):
            raise ValueError(f"a {type(pipe).__name__} does not make still pictures; use the Python API")
        return result.images

    def _write_sheet(self) -> None:
        """Whichever process finds the first pictures complete makes their sheet."""
        paths = [self._path(index) for index in range(min(self.total, SHEET_LIMIT))]
        sheet = self.out / f"contact-sheet-{_short_hash([path.name for path in paths])}.png"
        if all(path.exists() for path in paths) and not sheet.exists():
            pictures = [thumbnail(Image.open(path)) for path in paths]
            write_atomically(sheet, png_bytes(contact_sheet(pictures)), writer=str(self.rank))
