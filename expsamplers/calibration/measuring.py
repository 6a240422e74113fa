"""The order of a calibration's runs at one guidance scale, and the checks that its plans are worth using.

Every run both fits and checks: it is judged under a plan that was made from the other runs alone.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

import numpy as np
from tqdm.auto import tqdm

from expsamplers.calibration.profiling import Observation, make_profile
from expsamplers.calibration.reference import Trajectory, typical
from expsamplers.calibration.rows import RowFit
from expsamplers.calibration.runner import Runner
from expsamplers.calibration.scales import Group
from expsamplers.core.grids import logistic
from expsamplers.core.plan import Plan
from expsamplers.core.schedules import Array, FlowMatching
from expsamplers.planning.derivation import ASSUMED, Assumptions, derive_levels, derive_plan
from expsamplers.planning.fits import Fit
from expsamplers.planning.planner import Solver, choose_plan
from expsamplers.planning.profile import Profile
from expsamplers.planning.request import Request
from expsamplers.runtime.engine import RowSource
from expsamplers.runtime.trial import Trial

PROFILE_CALLS = 500
_REFERENCE_STEPS = 32
_SHORT_STEPS: tuple[int, ...] = (6, 12)
_FEWER_SHORT_STEPS = (8,)  # where large batches would leave too few runs to check each other
_GRID_TRIALS = (ASSUMED, ASSUMED._replace(caution=0.0, softness=0.05))  # the safe grid and the bold one
_FIT_PASSES = len(_GRID_TRIALS) + 2  # then the better one kept out, and the default
_LEAST_FIT_GAIN = 1.02  # a fit is less general than the default, so it must win by more than rounding
_DOUBTFUL_STEPS = (5, 8)  # between these, the doubt about a check grows from none to its standard error

_default_plan = partial(choose_plan, solver=Solver())


def _safe_gain(default: Array, fitted: Array, kept_out: Array, runs: int, steps: int) -> float:
    """The geometric mean gain on images that were kept out, less up to one standard error for luck.

    It is the many weights of a longer fit that can pass on a few images and lose on others; see bench_checks.py.
    """
    default, fitted, kept_out = np.log(np.array([default, fitted, kept_out]) + 1e-30)
    # Overfitting falls as 1 / runs, and the final rows have one run more than those that were checked.
    gains = default - kept_out + (kept_out - fitted).mean() / (2 * runs - 1)
    doubt = np.interp(steps, _DOUBTFUL_STEPS, (0, 1))
    return float(np.exp(gains.mean() - doubt * gains.std(ddof=1) / np.sqrt(len(gains))))


class Measurer:
    """Run i is the same call and seed every time.

    Args:
        largest: The largest budget that will be fitted, which sets the length of the references.
    """

    def __init__(self, runner: Runner, group: Group, seed: int, largest: int, bar: tqdm) -> None:
        self._runner, self._seed, self._bar = runner, seed, bar
        self._scale, self._calls = group
        self._reference_steps = max(_REFERENCE_STEPS, 3 * largest)
        self.shifts: set[float] = set()
        self.references: list[Trajectory] = []

    def _run(
        self, run: int, steps: int, choose: Callable[[Request], Plan], rows: RowSource | None = None
    ) -> Trajectory:
        trajectory = Trajectory()

        def recorded(request: Request) -> Plan:
            self._request = request
            if isinstance(request.schedule, FlowMatching):
                self.shifts.add(request.schedule.shift)
            return trajectory.follow(choose(request))

        self._runner.run(
            self._calls[run % len(self._calls)], self._seed + run, Trial(steps, recorded, trajectory, rows)
        )
        self._bar.update(steps)
        return trajectory

    def _add_reference(self) -> None:
        """All share the first one's levels, although a flow's shift may differ from call to call."""

        def plan(request: Request) -> Plan:
            if self.references:
                return self.references[0].plan
            times = request.dictated_times if request.is_dictated else logistic(request.schedule, request.steps)
            return Solver().method_for(request).compile(request.schedule, request.levels(times))

        self.references.append(self._run(len(self.references), self._reference_steps, plan))

    def profile(self, allowance: int, budgets: Sequence[int], images: int | None) -> Profile:
        """Measure and check a profile, on as many images as leave the calls in `allowance` for fitting `budgets`."""
        self._add_reference()
        batch, short_steps = self.references[0].shape[0], _SHORT_STEPS

        def cost(short_steps: Sequence[int]) -> int:
            return self._reference_steps + 2 * sum(short_steps) + _FIT_PASSES * sum(budgets)

        if not images and 3 * batch * cost(short_steps) > allowance:
            short_steps = _FEWER_SHORT_STEPS
        runs = max(2, (images or allowance // cost(short_steps)) // batch)
        # Many calls are thinned out evenly; the first has run already.
        self._calls = (
            [self._calls[run * len(self._calls) // runs] for run in range(runs)]
            if runs < len(self._calls)
            else self._calls
        )
        self._bar.total = self._bar.n - self._reference_steps + runs * cost(short_steps)
        while len(self.references) < runs:
            self._add_reference()

        short_plans: dict[int, Plan] = {}

        def first_default(request: Request) -> Plan:
            return short_plans.setdefault(request.steps, _default_plan(request))

        observations = [
            Observation.of(reference, [self._run(run, steps, first_default) for steps in short_steps])
            for run, reference in enumerate(self.references)
        ]
        short_angles = np.array([level.angle for plan in short_plans.values() for level in plan.levels[1:-1]])
        profile_of = partial(make_profile, self.references[0].angles, short_angles)
        others = [profile_of(observations[:run] + observations[run + 1 :]) for run in range(runs)]
        gains = []
        for column, steps in enumerate(short_steps):
            errors = (self._errors(run, steps, partial(derive_plan, others[run])) for run in range(runs))
            gains.append((steps, typical(each.errors[:, column] for each in observations) / typical(errors)))
        return replace(profile_of(observations), guidance=self._scale, gains=tuple(gains))

    def _errors(self, run: int, steps: int, choose: Callable[[Request], Plan], rows: RowSource | None = None) -> Array:
        return self._run(run, steps, choose, rows).errors(self.references[run])

    def fit(self, profile: Profile, steps: int) -> Fit:
        """Fit rows in real runs, on the better of two grids that the profile suggests."""
        runs = range(len(self.references))
        default = np.concatenate([self._errors(run, steps, _default_plan) for run in runs])
        request = self._request

        def trial(assumed: Assumptions) -> tuple[RowFit, Array]:
            fit = RowFit(derive_levels(profile, request, assumed))
            blank = fit.plan()
            rows = (fit.rows_for(run, self.references[run]) for run in runs)
            return fit, np.concatenate(
                [self._errors(run, steps, lambda _: blank, each) for run, each in enumerate(rows)]
            )

        best, fitted = min(map(trial, _GRID_TRIALS), key=lambda result: typical([result[1]]))

        def without(run: int, _: Request) -> Plan:
            return best.plan(without=run)

        kept_out = np.concatenate([self._errors(run, steps, partial(without, run)) for run in runs])
        error, default_error = typical([kept_out]), typical([default])
        if _safe_gain(default, fitted, kept_out, len(runs), steps) < _LEAST_FIT_GAIN:
            return Fit(steps, (), (), error, default_error, self._scale)
        times, alphas, sigmas = zip(*best.levels[:-1], strict=True)
        rows = tuple((row.a, *row.b) for row in best.plan().rows)
        return Fit(steps, times, rows, error, default_error, self._scale, tuple(zip(alphas, sigmas, strict=True)))
