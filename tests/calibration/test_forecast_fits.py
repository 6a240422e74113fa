"""`calibrate_forecast`: what it gains, costs and promises, and which runs its fits serve."""

import functools
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from measures import mean_error
from support import command, toy_calibration
from tiny_pipelines import BUILDERS, FORECAST_ONLY, ltx2, run, stable_audio
from workloads.settings import Setting
from workloads.user_runs import UserRun, results

import expsamplers as es
from expsamplers.calibration.metrics import image_errors
from expsamplers.calibration.promises import decibels, promised
from expsamplers.calibration.replay import Replay

USER = UserRun(Setting("latents", "flux", 3.5, 2), "flow Euler", 20)


@functools.cache
def calibrated():
    """With the number of model calls that it took."""
    pipe, calls = USER.pipeline(), []
    with pipe.transformer.register_forward_pre_hook(lambda *_: calls.append(1)):
        return es.calibrate_forecast(pipe, USER.calls(14, 1, for_test=False), (2, 3), progress=False), len(calls)


def test_a_fit_gains_and_keeps_its_promise_on_new_prompts_within_its_cost():
    (calibration, cost), pipe = calibrated(), USER.pipeline()
    call = USER.calls(2, 16, for_test=False)[1]
    own, fit = results(pipe, call, 900), calibration.forecasts[0]
    with es.forecast(pipe, 2):
        default = results(pipe, call, 900)
    with es.forecast(pipe, 2, es.Calibration.from_dict(calibration.to_dict())) as handle:
        fitted = results(pipe, call, 900)
    assert (handle.reason.startswith("the fitted forecast"), handle.model_calls) == (True, 10)
    assert mean_error(fitted, own) < 0.85 * mean_error(default, own)
    assert np.mean(decibels(image_errors(fitted, own), 4 * float(own.std())) < fit.promised_psnr) < 0.2
    assert cost <= (35 + 15) * 20


def test_it_recommends_the_greatest_speedup_whose_promise_is_enough():
    calibration, _ = calibrated()
    slow, fast = (fit.promised_psnr for fit in calibration.forecasts)
    advice = [replace(calibration, least_psnr=each) for each in (fast, slow, slow + 1)]
    assert [each.recommended_speedup for each in advice] == [3, 2, 1]
    assert f"nine new pictures in ten reach {fast:.1f} dB" in str(calibration)


@pytest.mark.parametrize(
    ("speedup", "changes", "cause"),
    [
        (5, {}, "for speedup 2, 3, not 5"),
        (2, {"num_inference_steps": 30}, "for 20 steps"),
        (2, {"guidance_scale": 9.0}, "not guidance 9"),
        (2, {"height": 512, "width": 512}, "for samples of"),
        (2, {"sigmas": np.linspace(1, 0.1, 20) ** 2}, "other noise levels"),
    ],
)
def test_another_request_gets_the_default_and_the_reason(speedup, changes, cause):
    pipe, call = USER.pipeline(), USER.calls(1, 1, for_test=False)[0] | changes
    with es.forecast(pipe, speedup):
        expected = results(pipe, call, 900)
    with es.forecast(pipe, speedup, calibrated()[0]), pytest.warns(es.UnusedCalibrationWarning, match=cause):
        assert torch.equal(results(pipe, call, 900), expected)


def test_a_file_with_no_fitted_forecast_says_how_to_fit_one():
    pipe, call = BUILDERS["sd"]()
    with es.forecast(pipe, 3, toy_calibration()), pytest.warns(es.UnusedCalibrationWarning, match="calibrate_forecast"):
        run(pipe, call, num_inference_steps=12)


def test_each_run_is_checked_under_rows_from_other_prompts_and_a_fit_that_loses_is_dropped():
    pipe, sizes, fitted = USER.pipeline(), [], Replay.fitted

    def spoilt(replay, default):
        sizes.append(replay._states.shape[1])
        return tuple(row._replace(of_state=0.2) for row in fitted(replay, default))

    with mock.patch.object(Replay, "fitted", spoilt):
        calibration = es.calibrate_forecast(pipe, USER.calls(2, 1, for_test=False), 3, images=6, progress=False)
    assert ([each for each in sizes if each < 6], calibration.forecasts[0].rows) == ([3, 3], ())


@pytest.mark.parametrize("draw", ["normal", "gumbel", "exponential"])
@pytest.mark.parametrize("count", [4, 14, 64])
def test_a_promise_fails_for_about_one_picture_in_ten(draw, count):
    psnrs = 50 - 5 * getattr(np.random.default_rng(0), draw)(size=(1000, count + 1))
    assert 0.03 < np.mean([new < promised(np.array(seen), count) for *seen, new in psnrs]) < 0.15


@pytest.mark.parametrize(
    "build",
    [
        ltx2,
        stable_audio,
        *map((BUILDERS | FORECAST_ONLY).get, ("cogvideox_dpm", "hidream", "ddpm", "sd_inpaint", "sdxl_modular")),
    ],
)
def test_it_serves_what_forecast_serves(build, always_keep):
    pipe, call = build()
    call |= {"num_inference_steps": 16}
    calibration = es.calibrate_forecast(pipe, [call], 3, images=2, progress=False)
    with es.forecast(pipe, 3, calibration) as handle:
        assert run(pipe, call).isfinite().all()
    assert handle.reason.startswith("the fitted forecast")


def test_a_short_run_is_forecast_once_a_calibration_has_checked_it():
    pipe, call = BUILDERS["wan"]()
    with es.forecast(pipe, 2, es.calibrate_forecast(pipe, [call], 2, images=2, progress=False)) as handle:
        run(pipe, call)
    assert handle.model_calls == 3


@pytest.mark.parametrize(
    ("options", "cause"),
    [({"speedups": 1}, "above 1"), ({"speedups": []}, "speedups"), ({"psnr": -3}, "psnr"), ({"calls": []}, "calls")],
)
def test_bad_input_names_its_cause(options, cause):
    with pytest.raises(ValueError, match=cause):
        es.calibrate_forecast(BUILDERS["sd"]()[0], **options)


def test_the_command_states_its_promise_and_saves_a_file_that_generate_uses(image_model, tmp_path, capsys, always_keep):
    model, path = ["--model", image_model, "--steps", 12], tmp_path / "fit.json"
    assert command("calibrate-forecast", *model, "--speedup", 3, "--num-images", 4, "--out", path) == 0
    assert "nine new pictures in ten" in capsys.readouterr().out
    assert command("generate", *model, "--speedup", 3, "--calibration", path, "--out", tmp_path / "pictures") == 0
    assert "the fitted forecast" in capsys.readouterr().err
