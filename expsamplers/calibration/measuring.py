"""The order of a calibration's runs at one guidance scale.

Every run both fits and checks: it is judged under a plan that was made from the other runs alone. A fit is then
confirmed on as many fresh runs, which chose nothing.
"""

import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from expsamplers.calibration.checks import Check
from expsamplers.calibration.profiling import Observation, make_profile
from expsamplers.calibration.progress import Progress
from expsamplers.calibration.reference import Trajectory, typical
from expsamplers.calibration.rows import RowFit
from expsamplers.calibration.runner import Runner
from expsamplers.calibration.scales import Group
from expsamplers.core.plan import Plan
from expsamplers.core.schedules import Array, FlowMatching
from expsamplers.runtime.engine import RowSource
from expsamplers.runtime.trial import Trial
from expsamplers.solvers.default import default_for
from expsamplers.solvers.derivation import ASSUMED, Assumptions, derive_levels, derive_plan
from expsamplers.solvers.fits import Fit
from expsamplers.solvers.planner import Solver, choose_plan
from expsamplers.solvers.profile import Profile
from expsamplers.solvers.request import Request

PROFILE_CALLS = 500
_REFERENCE_STEPS = 32
_SHORT_STEPS: tuple[int, ...] = (6, 12)
_FEWER_SHORT_STEPS = (8,)  # where large batches would leave too few runs to check each other
_GRID_TRIALS = (ASSUMED, ASSUMED._replace(caution=0.0, leap=0.0, softness=0.05))  # the safe grid and the bold one
_FIT_PASSES = len(_GRID_TRIALS) + 2  # then the better one kept out, and the default
_PILOTS = 4  # tries at the references' grid
_FAR = 7.0  # a grid that lies off the model's levels by more than this factor is moved

_default_plan = partial(choose_plan, solver=Solver())


class Measurer:
    """Run i is the same call and seed every time.

    Args:
        largest: The largest budget that will be fitted, which sets the length of the references.
    """

    def __init__(self, runner: Runner, group: Group, seed: int, largest: int, progress: Progress) -> None:
        self._runner, self._seed, self._progress = runner, seed, progress
        self._scale, self._calls = group
        self._reference_steps = max(_REFERENCE_STEPS, 3 * largest)
        self._data_scale = 1.0
        self._fresh: list[Trajectory] = []
        self.shifts: set[float] = set()
        self.references: list[Trajectory] = []

    def _run(
        self, run: int, steps: int, choose: Callable[[Request], Plan], rows: RowSource | None = None
    ) -> Trajectory:
        trajectory = Trajectory(self._progress.count, self._data_scale)

        def recorded(request: Request) -> Plan:
            self._request = request
            if isinstance(request.schedule, FlowMatching):
                self.shifts.add(request.schedule.shift)
            return trajectory.follow(choose(request))

        self._runner.run(
            self._calls[run % len(self._calls)], self._seed + run, Trial(steps, recorded, trajectory, rows)
        )
        return trajectory

    def _located_plan(self, request: Request) -> Plan:
        """The default's, for data of the scale that the pilot runs found."""
        default = default_for(request.schedule, request.guidance, request.size, self._data_scale)
        times = request.dictated_times if request.is_dictated else default.grid(request.schedule, request.steps)
        return default.method.compile(request.schedule, request.levels(times))

    def _pilot(self) -> int:
        """Make the first reference, again and again until its grid lies where x0 moves. Return the tries."""
        for tries in range(1, _PILOTS + 1):
            self.references = [self._run(0, self._reference_steps, self._located_plan)]
            factor = self.references[0].scale_against_grid()
            top = self._request.schedule.level(self._request.schedule.t_max)
            if factor > 1 and not top.is_pure_noise:
                # At high noise, an ε model's x0 moves by its magnified error. So the data must be that large too.
                factor = max(1.0, min(factor, self.references[0].result_size / self._data_scale))
            is_stuck = self._request.is_dictated or (factor > 1 and self._data_scale > top.ratio / 10)
            if is_stuck or tries == _PILOTS or abs(math.log(factor)) < math.log(_FAR):
                break
            self._data_scale *= factor
        return tries

    def _reference(self, run: int) -> Trajectory:
        """All share the first one's levels, although a flow's shift may differ from call to call."""
        return self._run(run, self._reference_steps, lambda _: self.references[0].plan)

    def prepare(self, allowance: int, budgets: Sequence[int], images: int | None) -> int:
        """Make the pilot run, and settle on as many runs as `allowance` pays for. Return the calls that are to come."""
        spare_calls = (self._pilot() - 1) * self._reference_steps
        batch, short_steps = self.references[0].shape[0], _SHORT_STEPS
        short_passes = 2 if self._data_scale == 1 else 3

        def cost(short_steps: Sequence[int]) -> int:
            return self._reference_steps + short_passes * sum(short_steps) + _FIT_PASSES * sum(budgets)

        if not images and 3 * batch * cost(short_steps) > allowance:
            short_steps = _FEWER_SHORT_STEPS
        runs = max(2, (images or (allowance - batch * spare_calls) // cost(short_steps)) // batch)
        # Many calls are thinned out evenly, and the fresh runs take those in between.
        count = len(self._calls)
        if 2 * runs <= count:
            self._calls = [
                self._calls[(2 * run + half) * count // (2 * runs)] for half in (0, 1) for run in range(runs)
            ]
        confirming = self._reference_steps + 2 * sum(budgets) if budgets else 0
        self._runs, self._short_steps = runs, short_steps
        return runs * (cost(short_steps) + confirming) - self._reference_steps

    def profile(self) -> tuple[Profile, dict[int, Check]]:
        """Measure a profile, and check it at some budgets."""
        runs, short_steps = self._runs, self._short_steps
        self.references += [self._reference(run) for run in range(1, runs)]

        short_plans: dict[int, Plan] = {}

        def probe(request: Request) -> Plan:
            return short_plans.setdefault(request.steps, self._located_plan(request))

        observations = [
            Observation.of(reference, [self._run(run, steps, probe) for steps in short_steps])
            for run, reference in enumerate(self.references)
        ]
        short_angles = np.array([level.angle for plan in short_plans.values() for level in plan.levels[1:-1]])
        profile_of = partial(make_profile, self.references[0].angles, short_angles)
        others = [profile_of(observations[:run] + observations[run + 1 :]) for run in range(runs)]
        checks = {}
        for column, steps in enumerate(short_steps):
            derived = [self._errors(run, steps, partial(derive_plan, others[run])) for run in range(runs)]
            if self._data_scale == 1:  # the probes were the default's runs
                default = np.concatenate([each.errors[:, column] for each in observations])
            else:
                default = self._errors_of(range(runs), steps, _default_plan)
            checks[steps] = Check(self._scale, default, np.concatenate(derived))
        return replace(profile_of(observations), guidance=self._scale), checks

    def _errors(self, run: int, steps: int, choose: Callable[[Request], Plan], rows: RowSource | None = None) -> Array:
        return self._run(run, steps, choose, rows).errors([*self.references, *self._fresh][run])

    def _errors_of(self, runs: range, steps: int, choose: Callable[[Request], Plan]) -> Array:
        return np.concatenate([self._errors(run, steps, choose) for run in runs])

    def fit(self, profile: Profile, steps: int) -> tuple[Fit, Check]:
        """Fit rows in real runs, on the better of two grids that the profile suggests, and check them."""
        count = len(self.references)
        runs, fresh_runs = range(count), range(count, 2 * count)
        self._fresh = self._fresh or [self._reference(run) for run in fresh_runs]
        default = self._errors_of(range(2 * count), steps, _default_plan)
        request = self._request

        def trial(assumed: Assumptions) -> tuple[RowFit, float]:
            fit = RowFit(derive_levels(profile, request, assumed))
            blank = fit.plan()
            errors = (
                self._errors(run, steps, lambda _: blank, fit.rows_for(run, self.references[run])) for run in runs
            )
            return fit, typical(errors)

        best, _ = min(map(trial, _GRID_TRIALS), key=lambda result: result[1])

        def without(run: int, _: Request) -> Plan:
            return best.plan(without=run)

        plan = best.plan()
        kept_out = [self._errors(run, steps, partial(without, run)) for run in runs]
        check = Check(
            self._scale, default, np.concatenate([*kept_out, self._errors_of(fresh_runs, steps, lambda _: plan)])
        )
        times, alphas, sigmas = zip(*plan.levels[:-1], strict=True)
        rows, levels = tuple((row.a, *row.b) for row in plan.rows), tuple(zip(alphas, sigmas, strict=True))
        return Fit(steps, times, rows, typical([check.ours]), typical([default]), self._scale, levels), check
