"""The fewest calls that match the user's own setting."""

import bisect
from collections.abc import Callable, Sequence
from dataclasses import replace

from expsamplers.calibration.calibrator import Calibrator
from expsamplers.evaluation.benchmark import converged, measurement
from expsamplers.evaluation.results import Measurement
from expsamplers.evaluation.samplers import our_samplers
from expsamplers.evaluation.workloads import Workload
from expsamplers.planning.calibration import Calibration
from expsamplers.planning.fits import Match


class _Judge:
    """Errors on one workload, which no plan was fitted on."""

    def __init__(self, workload: Workload, baseline_steps: int, on_call: Callable[[], object]) -> None:
        self._workload, self._on_call = workload, on_call
        self._reference = converged(workload, max(80, 3 * baseline_steps), on_call)
        own = workload.rivals[0]
        self.baseline = measurement(own, baseline_steps, workload.run(own, baseline_steps, on_call), self._reference)

    def measure(self, calibration: Calibration, steps: int) -> Measurement:
        sampler = our_samplers(calibration=calibration)[-1]
        return measurement(sampler, steps, self._workload.run(sampler, steps, self._on_call), self._reference)

    def accepts(self, calibration: Calibration, steps: int) -> bool:
        return self.measure(calibration, steps).error <= self.baseline.error


def match(
    calibrator: Calibrator, workloads: Sequence[Workload], baseline_steps: int, on_call: Callable[[], object]
) -> Calibration:
    """Search on the first workload, fit the count that is found, and confirm it on the second."""
    search, confirm = (_Judge(workload, baseline_steps, on_call) for workload in workloads)
    baseline, calibration = confirm.baseline, calibrator.calibration
    steps = bisect.bisect(range(1, baseline.calls), False, key=lambda steps: search.accepts(calibration, steps)) + 1
    most_fitted = min(profile.most_calls for profile in calibration.profiles)
    # A fit does better than a derived plan, so it may match with one call fewer.
    if 1 < steps <= most_fitted + 1 and search.accepts(calibrator.fit(steps - 1), steps - 1):
        steps -= 1
    if steps <= min(most_fitted, baseline.calls - 1):
        calibrator.fit(steps)
    while (ours := confirm.measure(calibrator.calibration, steps)).error > baseline.error and steps < baseline.calls:
        steps = min(baseline.calls, steps + 1 + steps // 10)
    found = Match(steps, ours.error, baseline.sampler, baseline.calls, baseline.error, ours.seconds, baseline.seconds)
    return replace(calibrator.calibration, match=found)
