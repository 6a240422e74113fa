"""Order, exactness and moments of every method."""

import functools
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.integrate import quad
from support import DETERMINISTIC, STOCHASTIC, noise, rms

import expsamplers as es
from expsamplers.core.levels import DATA, NOISE
from expsamplers.core.plan import Plan, Row
from expsamplers.solvers import averages
from expsamplers.solvers.planner import Solver, choose_plan
from expsamplers.solvers.quadrature import mean_weights, phi_functions
from expsamplers.solvers.request import Request

VP, FLOW = es.ContinuousVP(), es.FlowMatching(shift=3.0)
SCHEDULES = {"vp": VP, "flow": FLOW, "edm": es.EDM(), "zero_snr": es.DiscreteVP.named(zero_terminal_snr=True)}


def solve(model, x, method, steps, schedule=VP, **options):
    options = {"grid": "logsnr", "denoise_final": False, **options}
    return es.sample(model, x, schedule=schedule, steps=steps, method=method, **options)


@functools.cache
def two_humps():
    model, x = es.toys.GaussianMixture(VP, torch.tensor([[-1.0], [1.2]]), std=0.5), noise(64, 1, dtype=torch.float64)
    return model, x, solve(model, x, "unipc_3", 1500)


@pytest.mark.parametrize("method", DETERMINISTIC)
def test_the_declared_order_is_measured_on_a_nonlinear_toy(method):
    model, x, reference = two_humps()
    coarse, fine = (rms(solve(model, x, method, steps) - reference) for steps in (120, 240))
    assert math.log2(coarse / fine) == pytest.approx(es.METHODS[method].order, abs=0.25)


def test_the_default_converges_at_its_declared_order():
    model, x, reference = two_humps()
    coarse, fine = (rms(solve(model, x, None, steps) - reference) for steps in (120, 240))
    assert math.log2(coarse / fine) == pytest.approx(Solver().method_for(Request(VP, 1)).order, abs=0.25)


def moment_errors(schedule, method, steps, **options):
    """On Gaussian data each state is affine in the noise draws, so its mean and deviation follow exactly."""
    data = es.toys.Gaussian(schedule)
    request = replace(Request.read(schedule, steps, **options), time_format="float64")
    plan = choose_plan(request, Solver(method, "logsnr"))
    one, *draws = np.eye(steps + 2)
    mean, std = data.marginal(plan.levels[0])
    x, history = mean * one + std * draws[0], []
    for level, row, draw in zip(plan.levels, plan.rows, draws[1:], strict=False):
        mean, std = data.marginal(level)
        pull = (x - mean * one) / std**2
        history.insert(
            0, row.form.p * (data.mean * one + level.alpha * data.std**2 * pull) + row.form.q * level.sigma * pull
        )
        x = row.a * x + sum(b * m for b, m in zip(row.b, history, strict=False)) + row.c * draw
    mean, std = data.marginal(plan.levels[-1])
    return abs(x[0] - mean), abs(np.linalg.norm(x[1:]) - std)


# ER-SDE adds so little noise that its third-order ODE part leads until the error is down to 1e-7.
STEP_PAIRS = {"er_sde": (50, 100)}


@pytest.mark.parametrize("method", STOCHASTIC)
def test_the_declared_order_of_a_stochastic_method_is_that_of_its_variance(method):
    coarse, fine = (
        moment_errors(VP, method, steps, denoise_final=False)[1] for steps in STEP_PAIRS.get(method, (400, 800))
    )
    assert math.log2(coarse / fine) == pytest.approx(es.METHODS[method].order, abs=0.25)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("method", STOCHASTIC)
def test_stochastic_methods_reach_the_datas_mean_and_deviation(method, schedule):
    mean_error, std_error = moment_errors(SCHEDULES[schedule], method, 300)
    assert mean_error < 1e-12
    assert std_error < (0.012 if es.METHODS[method].order == 1 else 0.001)


@pytest.mark.parametrize("method", STOCHASTIC)
def test_the_engine_draws_the_noise_that_the_plan_asks_for(method):
    model, x = es.toys.Gaussian(FLOW, "flow"), noise(1, 40_000)
    result = es.sample(model, x, schedule=FLOW, steps=12, method=method, grid="logsnr", prediction="flow", seed=0)
    assert abs(result.std().item() - model.std) == pytest.approx(moment_errors(FLOW, method, 12)[1], abs=0.01)


@pytest.mark.parametrize("schedule", SCHEDULES)
@pytest.mark.parametrize("method", [None, *(name for name in DETERMINISTIC if name != "euler_t")])
def test_a_constant_x0_is_followed_exactly(method, schedule):
    schedule, x, states = SCHEDULES[schedule], noise(dtype=torch.float64), []
    solve(lambda x, t: torch.full_like(x, 0.7), x, method, 11, schedule, prediction="x0", callback=states.append)
    top = schedule.level(schedule.t_max)
    epsilon = (x * schedule.noise_scale(top) - 0.7 * top.alpha) / top.sigma
    for state in states:
        torch.testing.assert_close(state.x, 0.7 * state.level.alpha + state.level.sigma * epsilon)


def test_the_two_forms_of_ddim_agree_to_rounding():
    model, x, _ = two_humps()
    noise_form = replace(es.METHODS["ddim"], form=NOISE)
    assert rms(solve(model, x, "ddim", 30) - solve(model, x, noise_form, 30)) < 1e-13


def test_heun_on_18_karras_levels_makes_35_calls():
    schedule, times = es.EDM(), []
    es.sample(lambda x, t: times.append(t[0]) or x, noise(), schedule=schedule, steps=35, method="heun", grid="karras")
    levels = np.linspace(80 ** (1 / 7), 0.002 ** (1 / 7), 18) ** 7
    assert times == pytest.approx(np.repeat(levels, 2)[1:], rel=1e-6)


@pytest.mark.parametrize("z", [-30.0, -0.51, -0.49, -1e-12, 0.0, 1e-7, 0.49, 0.51, 8.0])
def test_phi_functions_equal_their_integrals(z):
    integrals = [quad(lambda u, k=k: math.exp((1 - u) * z) * u**k / math.factorial(k), 0, 1)[0] for k in range(4)]
    assert phi_functions(z, 4) == pytest.approx(integrals, rel=1e-12)


@pytest.mark.parametrize("rate", [-1.0, 0.0, 1.0, 2.0])
@pytest.mark.parametrize("h", [1e-9, 0.3, -0.8, 4.0])
def test_mean_weights_are_exact_on_polynomials(rate, h):
    def cubic(u):
        return np.polyval([1, -2, 0.5, 3], u / h)

    nodes = h * np.array([0.0, -0.7, -1.9, 1.0])
    exact = quad(lambda u: cubic(u) * math.exp(rate * u), 0, h)[0] / quad(lambda u: math.exp(rate * u), 0, h)[0]
    assert np.dot(mean_weights(list(nodes), 0, h, rate), cubic(nodes)) == pytest.approx(exact, rel=1e-10)


def test_er_sde_weights_are_exact_on_quadratics():
    *nodes, end = es.EDM().levels([9.0, 5.0, 3.0, 1.2])

    def density(ratio):
        step = 1e-5
        low, high = (1 / (r * (math.exp(r**0.3) + 10)) for r in (ratio - step, ratio + step))
        return low - high

    exact = quad(lambda r: r**2 * density(r), 1.2, 3)[0] / quad(density, 1.2, 3)[0]
    weights = averages.extended_reverse(DATA, nodes, nodes[-1], end)
    assert np.dot(weights, [81, 25, 9]) == pytest.approx(exact, rel=1e-6)


@pytest.mark.parametrize(
    ("row", "cause"), [(Row(DATA, math.nan, (1.0,)), "not finite"), (Row(DATA, 1.0, (1.0, 1.0)), "2 predictions")]
)
def test_a_plan_refuses_a_bad_row(row, cause):
    with pytest.raises(ValueError, match=cause):
        Plan(tuple(VP.levels([1.0, 0.5])), (row,))


def test_no_solver_gets_under_the_models_own_error():
    model, x, reference = two_humps()
    floors = [rms(solve(es.toys.WithError(model, 0.01), x, m, 200) - reference) for m in ("dpm_3", "unipc_3")]
    assert floors[0] == pytest.approx(floors[1], rel=0.05)
    assert floors[0] > 100 * rms(solve(model, x, "unipc_3", 200) - reference)
