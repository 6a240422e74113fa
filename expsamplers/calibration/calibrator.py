"""A whole calibration: a profile at each guidance scale, and fitted plans for the named budgets."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from itertools import starmap
from numbers import Integral

import numpy as np

from expsamplers.calibration.checks import Check, passes, proven_gain
from expsamplers.calibration.measuring import PROFILE_CALLS, Measurer
from expsamplers.calibration.progress import Progress
from expsamplers.calibration.runner import Arguments, Runner
from expsamplers.calibration.scales import group_by_scale
from expsamplers.core.grids import check_steps
from expsamplers.solvers.calibration import Calibration
from expsamplers.solvers.fits import ScheduleRecord

CALLS_PER_BUDGET = 1000  # what 50 images of 20 steps take
MAX_STEPS, MAX_BUDGETS, MAX_IMAGES = 50, 16, 10_000


def distinct_steps(steps: int | Sequence[int]) -> list[int]:
    return sorted({check_steps(count) for count in np.array(steps, dtype=object).flatten()})


def read_budgets(steps: int | Sequence[int], images: int | None) -> list[int]:
    """The budgets to fit, if they and the number of images are within the limits."""
    budgets = distinct_steps(steps)
    if len(budgets) > MAX_BUDGETS or max(budgets, default=0) > MAX_STEPS:
        raise ValueError(
            f"steps must hold at most {MAX_BUDGETS} budgets of at most {MAX_STEPS} calls each, not {steps}"
        )
    if images is not None and not (isinstance(images, Integral) and 2 <= images <= MAX_IMAGES):
        raise ValueError(
            f"images must be at least 2, so that each checks the other, and at most {MAX_IMAGES:,}; not {images!r}"
        )
    return budgets


class Calibrator:
    """It measures the profiles when it is made, with room for `budgets`. `fit` then adds them.

    `later_calls` says, for the size of a batch, how many calls its user will make afterwards.
    """

    def __init__(
        self,
        runner: Runner,
        calls: Sequence[Arguments],
        budgets: Sequence[int],
        images: int | None,
        seed: int,
        progress: Progress,
        later_calls: Callable[[int], int] = lambda batch: 0,
    ) -> None:
        groups = group_by_scale(runner, calls)
        allowance = max(
            CALLS_PER_BUDGET * len(budgets) // len(groups), PROFILE_CALLS + CALLS_PER_BUDGET // 4 * len(budgets)
        )
        self._measurers = [Measurer(runner, group, seed, max(budgets, default=0), progress) for group in groups]
        remaining = sum(measurer.prepare(allowance, budgets, images) for measurer in self._measurers)
        self.batch = self._measurers[0].references[0].shape[0]
        progress.announce(remaining + later_calls(self.batch))
        measured = [measurer.profile() for measurer in self._measurers]

        def gain(steps: int, check: Check) -> tuple[int, float]:
            return steps, proven_gain(check, [checks[steps] for _, checks in measured if steps in checks])

        profiles = tuple(replace(profile, gains=tuple(starmap(gain, checks.items()))) for profile, checks in measured)
        shapes = tuple(dict.fromkeys(run.shape[1:] for measurer in self._measurers for run in measurer.references))
        scales = tuple(group.scale for group in groups if group.scale is not None)
        shifts = tuple(sorted(set().union(*(measurer.shifts for measurer in self._measurers))))
        self.calibration = Calibration(
            ScheduleRecord.of(runner.schedule),
            shapes[0],
            scales,
            (),
            profiles,
            shapes,
            runner.architecture,
            shifts=shifts,
        )

    def fit(self, *budgets: int) -> Calibration:
        """The calibration, now with these budgets fitted at each scale."""
        for steps in sorted({*budgets} - {fit.steps for fit in self.calibration.fits}):
            pairs = zip(self._measurers, self.calibration.profiles, strict=True)
            fitted = [measurer.fit(profile, steps) for measurer, profile in pairs]
            checks = [check for _, check in fitted]
            fits = (
                fit if passes(check, checks) else replace(fit, timesteps=(), rows=(), levels=())
                for fit, check in fitted
            )
            self.calibration = replace(self.calibration, fits=(*self.calibration.fits, *fits))
        return self.calibration
