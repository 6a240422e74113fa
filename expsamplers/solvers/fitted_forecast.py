"""The record of a forecast that was fitted and checked on one model, and the runs that it serves."""

import math
from dataclasses import dataclass
from itertools import chain
from numbers import Real

import numpy as np

from expsamplers.core.host_run import HostRun

MOST_PREDICTIONS = 6  # that a row may weigh
# How far a run may be from those of the fit. scripts/bench_carry.py measures what is lost within and beyond these.
_SCALE_FACTOR, _SIZE_FACTOR, _LEVEL_FACTOR, _PIVOT_FACTOR = 1.15, 1.5, 1.1, 1.15


@dataclass(frozen=True)
class Setting:
    """What a forecast's rows depend on.

    Attributes:
        angles: atan(σ/α) at each call of the user's sampler.
        pivots: The weight of each call's x0 in the next unit state. These tell one sampler from another.
        scales: The least and the greatest guidance scale, or nothing if they are unknown.
        size: The number of values in one sample.
    """

    steps: int
    angles: tuple[float, ...]
    pivots: tuple[float, ...]
    scales: tuple[float, ...]
    size: int
    is_clamped: bool
    is_masked: bool

    @classmethod
    def of(cls, run: HostRun) -> Setting:
        angles = tuple(level.angle for level in run.levels[:-1])
        pivots = tuple((run.measured.pivots / [level.norm for level in run.levels[1:]]).tolist())
        scales = (run.scale, run.scale) if run.scale else ()
        return cls(run.steps, angles, pivots, scales, run.size or 1, run.clamp is not None, run.is_masked)

    def difference(self, other: Setting) -> str | None:
        """How `other` lies outside the range that a fit for this setting serves, in words."""
        if other.steps != self.steps:
            return f"for {self.steps} steps, not {other.steps}"
        if not 1 / _SIZE_FACTOR <= other.size / self.size <= _SIZE_FACTOR:
            return f"for samples of {self.size:,} values, not {other.size:,}"
        if len(other.angles) != len(self.angles) or other.is_clamped != self.is_clamped:
            return "for another sampler"
        ours, theirs = (np.log(np.tan(each.angles).clip(1e-6, 1e3)) for each in (self, other))
        if np.abs(ours - theirs).max() > math.log(_LEVEL_FACTOR):
            return "for other noise levels"
        if not np.allclose(other.pivots, self.pivots, rtol=_PIVOT_FACTOR - 1, atol=1e-4):
            return "for another sampler"
        if other.is_masked != self.is_masked:
            return f"for runs {'with' if self.is_masked else 'without'} a mask"
        if self.scales and other.scales:
            low, high = self.scales[0] / _SCALE_FACTOR, self.scales[1] * _SCALE_FACTOR
            if not low <= other.scales[0] <= high:
                return f"for guidance from {max(low, 1):.3g} to {high:.3g}, not guidance {other.scales[0]:g}"
        return None


@dataclass(frozen=True)
class FittedForecast:
    """What `calibrate_forecast` found for one speed-up. Each figure is from pictures that the rows were not fitted on.

    Attributes:
        setting: The runs that it serves.
        calls: Which of the sampler's calls reach the model.
        rows: For each of the sampler's calls, the weights of x0: those of the unit state, of the unit state at the
            real call before, and then of the real predictions, newest first. Empty if the fit did not beat the
            default forecast, which then runs.
        gain: The default forecast's typical distance from your pictures, over that of these rows.
        median_psnr: In decibels.
        promised_psnr: What nine new pictures in ten will reach.
        pictures: How many pictures those figures are from.
        prompts: How many entries of `calls` made them.
    """

    speedup: float
    setting: Setting
    calls: tuple[int, ...]
    rows: tuple[tuple[float, ...], ...]
    gain: float
    median_psnr: float
    promised_psnr: float
    pictures: int
    prompts: int

    def __post_init__(self) -> None:
        setting = self.setting
        figures = [self.speedup, self.gain, self.median_psnr, self.promised_psnr, self.pictures, self.prompts]
        numbers = chain(
            figures, [setting.steps, setting.size], setting.angles, setting.pivots, setting.scales, *self.rows
        )
        if not all(isinstance(each, Real) and math.isfinite(each) for each in numbers):
            raise ValueError("a fitted forecast must hold only finite numbers")
        object.__setattr__(self, "calls", tuple(map(int, self.calls)))  # some JSON tools write 8 as 8.0
        made = np.cumsum(np.isin(range(len(self.rows)), self.calls))
        is_whole = (
            len(self.rows) in (0, len(setting.angles))
            and len(setting.angles) == len(setting.pivots)
            and len(setting.scales) in (0, 2)
        )
        if not (is_whole and all(1 <= len(row) - 2 <= count for row, count in zip(self.rows, made, strict=True))):
            raise ValueError("a fitted forecast needs a row for each call, which weighs predictions made by then")

    def __str__(self) -> str:
        rows = f"fitted, at {1 / self.gain:.2f} of the default's distance" if self.rows else "the default"
        prompts = (
            f"{self.prompts:g} prompts, each kept out in turn"
            if self.prompts > 1
            else "one prompt, for which alone it holds"
        )
        return (
            f"speedup={self.speedup:g}, {len(self.calls)} calls in {self.setting.steps:g} steps ({rows}): "
            f"median {self.median_psnr:.1f} dB; nine new pictures in ten reach {self.promised_psnr:.1f} dB. "
            f"From {self.pictures:g} pictures of {prompts}."
        )
