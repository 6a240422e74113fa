"""Any count on any grid, the caller's own grids, and the errors for bad ones."""

import math

import numpy as np
import pytest
import stress
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from support import SD, denoise, gaussian_for, noise, rms

import expsamplers as es

configs = st.sampled_from(list(stress.CONFIGS.values()))
grids = st.sampled_from([None, *es.GRIDS])
methods = st.sampled_from([None, *es.METHODS])


@settings(max_examples=300)
@given(configs, grids, st.integers(1, 12) | st.sampled_from([20, 50, 600, 999, 1000]), st.booleans(), st.booleans())
def test_any_count_gives_that_many_distinct_timesteps_from_high_noise(config, grid, steps, denoise_final, integer):
    integer = integer and "sigma_data" not in config and steps < 999
    options = {"grid": grid, "denoise_final": denoise_final, "integer_timesteps": integer, "steps_offset": 1}
    scheduler = es.ExpScheduler.from_config(config, method="ddim", **options)
    scheduler.set_timesteps(steps)
    times, schedule = scheduler.timesteps.double(), scheduler.schedule
    assert scheduler.timesteps.dtype == (torch.int64 if integer else torch.float32)
    assert len(times) == steps
    assert (times.diff() < 0).all()
    assert (scheduler.sigmas.diff() < 0).all()
    assert schedule.t_min - 1e-6 <= times[-1] <= times[0] <= schedule.t_max + 1e-6
    assert times[0] - schedule.t_min > 0.74 * (schedule.t_max - schedule.t_min)
    assert list(scheduler.plan.levels[:-1]) == schedule.levels(times)  # the model and the solver agree
    assert (scheduler.sigmas[-1] == 0) == denoise_final


@settings(max_examples=200)
@given(configs, grids, methods, st.sampled_from([1, 2, 3, 4, 7, 10]), st.sampled_from(stress.DTYPES))
def test_no_setting_crashes_or_gives_nan(config, grid, method, steps, dtype):
    scheduler = es.ExpScheduler.from_config(config, method=method, grid=grid, seed=0)
    assert math.isfinite(stress.run(scheduler, config, steps, dtype).error)


@settings(max_examples=60)
@given(configs, grids, methods, st.sampled_from(stress.DTYPES))
def test_error_falls_with_steps(config, grid, method, dtype):
    scheduler = es.ExpScheduler.from_config(config, method=method, grid=grid)
    stochastic = method is not None and es.METHODS[method].stochastic
    *coarse, fine = (stress.run(scheduler, config, steps, dtype, stochastic).error for steps in (8, 10, 150))
    assert fine < max(*coarse, stress.floor(dtype, stochastic))
    assert fine < 0.15


def test_the_largest_run_keeps_its_float32_timesteps_distinct():
    scheduler = es.ExpScheduler(beta_schedule="squaredcos_cap_v2", method="ddim", grid="logsnr")
    scheduler.set_timesteps(100_000)
    assert (scheduler.timesteps.diff() < 0).all()


@pytest.mark.parametrize("method", es.METHODS)
def test_the_callers_levels_are_used_by_every_method(method):
    scheduler = es.ExpScheduler(**SD, method=method, seed=0)
    sigmas = [14.615, 6.475, 3.861, 2.697, 1.886, 1.396, 0.963, 0.652, 0.399, 0.152, 0.0]
    scheduler.set_timesteps(sigmas=sigmas)
    assert scheduler.sigmas.tolist() == pytest.approx(sigmas, rel=1e-4)
    timesteps = (np.linspace(999**0.5, 1.5, 61) ** 2).astype(np.float32).tolist()
    scheduler.set_timesteps(timesteps=timesteps)
    assert scheduler.timesteps.tolist() == timesteps
    assert rms(denoise(scheduler, gaussian_for(scheduler), noise(1, 4000)) - 0.3) == pytest.approx(0.5, abs=0.06)


def test_sigmas_that_end_above_zero_end_the_run_there():
    scheduler = es.ExpScheduler(**SD)
    scheduler.set_timesteps(sigmas=[10.0, 3.0, 1.0])
    assert len(scheduler.timesteps) == 2
    assert scheduler.plan.levels[-1].ratio == pytest.approx(1.0)


@pytest.mark.parametrize("steps", [0, -3, 2.5, 10.0, True, "10", None, 100_001])
def test_a_bad_number_of_steps_is_refused(steps):
    with pytest.raises(ValueError, match="integer from 1 to 100,000"):
        es.ExpScheduler().set_timesteps(steps)


@pytest.mark.parametrize(
    ("request_", "cause"),
    [
        ({"timesteps": [10, 500]}, "strictly decreasing"),
        ({"timesteps": [500, math.nan]}, "finite"),
        ({"timesteps": [1200, 10]}, "range"),
        ({"timesteps": []}, "flat list"),
        ({"timesteps": [[900, 10]]}, "flat list"),
        ({"sigmas": [math.inf, 1, 0]}, "finite"),
        ({"sigmas": [900, 1, 0]}, "range"),
        ({"sigmas": [3, -1]}, "range"),
        ({"sigmas": [0]}, "at least one level"),
        ({"sigmas": [3, 0], "timesteps": [500]}, "not both"),
        ({"timesteps": [500, 10], "num_inference_steps": 3}, "make 2 model calls"),
    ],
)
def test_a_bad_custom_grid_is_refused(request_, cause):
    with pytest.raises(ValueError, match=cause):
        es.ExpScheduler().set_timesteps(**request_)


def test_more_levels_than_integer_timesteps_are_refused():
    with pytest.raises(ValueError, match="1000 integer timesteps"):
        es.ExpScheduler(integer_timesteps=True).set_timesteps(1001)
