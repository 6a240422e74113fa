"""Patterns and rows, with no host."""

from dataclasses import replace

import numpy as np
import pytest

import expsamplers as es
from expsamplers.core.host_run import HostRun
from expsamplers.core.levels import DATA
from expsamplers.core.stepping import Stepping
from expsamplers.forecasting.patterns import pattern
from expsamplers.forecasting.planner import Options, choose_forecast, default_tilt, rows_for


def euler_run(steps=30, size=48):
    levels = tuple(es.EDM().levels(es.k_sigmas(steps, grid="simple").double().numpy()))
    fields = {"forms": (DATA,) * steps, "step_numbers": tuple(range(steps)), "stepping": Stepping.of_euler(levels)}
    return HostRun(steps, guidance=4, size=size, levels=levels, top=14.6, **fields)


def test_a_tilt_moves_the_calls_forward_and_a_large_latent_has_one():
    run = euler_run(50, size=65536)
    late, plain, early = (sum(pattern(run, 10, tilt)) for tilt in (-1, 0, 1))
    assert late - 15 > plain > early + 15
    assert sum(choose_forecast(run, Options(5)).calls) == sum(pattern(run, 10, default_tilt(run))) < plain - 15


@pytest.mark.parametrize("speedup", [2, 3, 5])
def test_a_break_gets_a_call_and_nothing_is_drawn_across_it(speedup):
    run = replace(euler_run(), breaks=(17,))
    plan = choose_forecast(run, Options(speedup))
    assert (17 in plan.calls, len(plan.calls)) == (True, 30 // speedup)
    for step in range(17, 30):
        assert len(plan.rows[step].weights) <= sum(17 <= call <= step for call in plan.calls)


@pytest.mark.parametrize("speedup", [2, 3, 10])
def test_every_row_keeps_a_constant_x0(speedup):
    assert [sum(row.weights) for row in choose_forecast(euler_run(), Options(speedup)).rows] == pytest.approx([1] * 30)


def test_a_real_call_takes_back_the_error_of_the_skipped_ones():
    run, calls = euler_run(), (0, 4, 8, 12, 16, 20, 24, 29)
    x0 = np.array([np.log(level.ratio + 0.3) for level in run.levels[:-1]])
    given = [
        np.dot(row.weights, x0[[each for each in calls if each <= index][::-1][: len(row.weights)]])
        for index, row in enumerate(rows_for(run, calls))
    ]
    errors = np.abs(run.measured.weights @ (given - x0))
    assert errors[[8, 12, 16]].sum() < 0.8 * errors[[7, 11, 15]].sum()


def test_under_fresh_noise_a_skipped_step_holds_the_latest_prediction():
    plain = euler_run()
    sigmas = np.array([level.sigma for level in plain.levels])
    noise = sigmas[1:] * np.sqrt(1 - (sigmas[1:] / sigmas[:-1]) ** 2)  # an ancestral step's
    noisy = replace(plain, stepping=replace(plain.stepping, noise=noise))

    def holds(run):
        return all(
            row.weights == pytest.approx((1,)) for row in choose_forecast(run, Options(3)).rows if not row.is_real
        )

    assert (holds(noisy), holds(plain)) == (True, False)
