"""A whole calibration: a profile at each guidance scale, and fitted plans for the named budgets."""

from collections.abc import Sequence
from dataclasses import replace

from tqdm.auto import tqdm

from expsamplers.calibration.checks import fit_passes, shared_gain
from expsamplers.calibration.measuring import PROFILE_CALLS, Measurer
from expsamplers.calibration.runner import Arguments, Runner
from expsamplers.calibration.scales import group_by_scale
from expsamplers.planning.calibration import Calibration
from expsamplers.planning.fits import ScheduleRecord

CALLS_PER_BUDGET = 1000  # what 50 images of 20 steps take


class Calibrator:
    """It measures the profiles when it is made, with room for `budgets`. `fit` then adds one budget."""

    def __init__(
        self,
        runner: Runner,
        calls: Sequence[Arguments],
        budgets: Sequence[int],
        images: int | None,
        seed: int,
        bar: tqdm,
    ) -> None:
        groups = group_by_scale(runner, calls)
        allowance = max(
            CALLS_PER_BUDGET * len(budgets) // len(groups), PROFILE_CALLS + CALLS_PER_BUDGET // 4 * len(budgets)
        )
        self._measurers = [Measurer(runner, group, seed, max(budgets, default=0), bar) for group in groups]
        measured = [measurer.profile(allowance, budgets, images) for measurer in self._measurers]

        def gain(steps: int, scale: float | None) -> tuple[int, float]:
            return steps, shared_gain([checks[steps] for _, checks in measured if steps in checks], scale)

        profiles = tuple(
            replace(profile, gains=tuple(gain(steps, profile.guidance) for steps in checks))
            for profile, checks in measured
        )
        shapes = tuple(dict.fromkeys(run.shape[1:] for measurer in self._measurers for run in measurer.references))
        self.batch = self._measurers[0].references[0].shape[0]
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

    def fit(self, steps: int) -> Calibration:
        """The calibration, now with that budget fitted at each scale."""
        if all(fit.steps != steps for fit in self.calibration.fits):
            pairs = zip(self._measurers, self.calibration.profiles, strict=True)
            fitted = [measurer.fit(profile, steps) for measurer, profile in pairs]
            checks = [check for _, check in fitted]
            fits = (
                fit if fit_passes(check, checks, steps) else replace(fit, timesteps=(), rows=(), levels=())
                for fit, check in fitted
            )
            self.calibration = replace(self.calibration, fits=(*self.calibration.fits, *fits))
        return self.calibration
