"""What `compare` and `match_steps` tell a user, and whether they can act on it."""

import copy

import diffusers
import numpy as np
import pytest
import torch
from support import SD, mixture, noise, rms, toy_calibration
from tiny_pipelines import BUILDERS, FORECAST_ONLY, run, stable_audio
from workloads import small
from workloads.settings import Setting

import expsamplers as es
from expsamplers.calibration.metrics import is_as_accurate
from expsamplers.tools.pipeline_workload import PipelineWorkload

pytestmark = pytest.mark.filterwarnings("ignore::expsamplers.UnusedCalibrationWarning")

QUICK = {"reference_steps": 30, "progress": False}
REVERSED = es.FlowMatching(noise_at_zero=True)


def gaussian_sd(name="sd"):
    """A real pipeline whose network is exact for Gaussian data, and costs nothing."""
    pipe, call = BUILDERS[name]()
    pipe.scheduler, model = (
        diffusers.DDIMScheduler(**SD, clip_sample=False),
        es.toys.Gaussian(es.ExpScheduler(**SD).schedule),
    )
    pipe.unet.forward = lambda x, t, **_: (model(x, t),)
    return pipe, call


def euler_loop(model, x, steps):
    for step in range(steps):
        x = x + model(x, torch.full((len(x),), step / steps)) / steps
    return x


def test_compare_gives_both_distances_and_a_line_that_does_what_it_says():
    pipe = small.load("flow")
    call = {"class_labels": [0, 1, 2], "guidance_scale": 2.0}
    comparison = es.compare(pipe, [6], [call], baseline_steps=20, speedups=[1, 2], **QUICK)
    results, (same, faster) = comparison.results, comparison.results.forecasts
    own = run(pipe, call, seed=1000, num_inference_steps=20, output_type="latent")
    assert torch.equal(results.own, own)
    assert (results.closeness[same.key], same.calls, faster.calls) == ((0, 99, 99), 20, 10)
    assert results.closeness[faster.key].psnr > results.closeness[results.ours[0].key].psnr
    assert str(comparison).endswith(comparison.recommendation)
    exec(comparison.recommendation.splitlines()[-1], {"es": es, "pipe": pipe})
    (recommended,) = (row for row in (faster, *results.ours) if f"in {row.calls:g} calls" in comparison.recommendation)
    assert torch.equal(
        run(pipe, call, 1000, num_inference_steps=recommended.steps, output_type="latent"), recommended.latents
    )


def test_the_sheet_starts_with_the_users_own_noisy_picture_and_one_image_has_no_interval():
    pipe, call = gaussian_sd()
    call |= {"eta": 1.0}
    comparison = es.compare(pipe, 3, [call], baseline_steps=8, **QUICK)
    own = pipe(**call | {"num_inference_steps": 8, "output_type": "pil"}, generator=torch.Generator().manual_seed(1000))
    assert comparison.sheet.getpixel((4, 26)) == own.images[0].getpixel((0, 0))
    assert comparison.results.baseline.sampler.endswith("(without its noise)")
    assert ("interval" in str(comparison), " ms" in str(comparison)) == (False, True)


def test_diffusers_caches_are_compared_with_their_partial_passes_counted(tmp_path):
    setting = Setting("transformer", "flux", 3.5, 1)
    pipe, calls = setting.pipeline(), setting.calls(1, 1, for_test=False)
    options = {"baseline_steps": 12, "speedups": [2], "reference_steps": 10, "progress": False}
    results = es.compare(pipe, 2, calls, **options).results
    assert (len(results.caches), results.failures) == (6, {})
    assert all(2 < each.calls <= 12 for each in results.caches)
    assert min(each.calls for each in results.caches) < 8


def test_a_pipeline_with_two_experts_is_compared():
    pipe, call = BUILDERS["wan"]()
    pipe.transformer_2 = copy.deepcopy(pipe.transformer)
    pipe.register_to_config(boundary_ratio=0.8)
    results = es.compare(pipe, 2, [call], baseline_steps=10, speedups=[2], reference_steps=6, progress=False).results
    assert (results.forecasts[0].calls, len(results.caches) > 0) == (5, True)


@pytest.mark.parametrize("build", [FORECAST_ONLY["cogvideox"], FORECAST_ONLY["hidream"], stable_audio])
def test_a_pipeline_that_attach_refuses_has_its_forecasts_measured(build):
    pipe, call = build()
    comparison = es.compare(pipe, calls=[call], baseline_steps=12, speedups=[2], progress=False)
    assert ([each.calls for each in comparison.results.forecasts], "forecast" in str(comparison)) == ([6], True)
    calibration = es.calibrate(pipe, calls=[call], match_steps=12, psnr=1, images=2, progress=False)
    assert {fit.speedup for fit in calibration.forecasts} >= {calibration.match.forecast.speedup}
    assert "forecast" in str(calibration.match)


def test_a_forecast_that_does_not_use_the_calibration_is_not_called_calibrated():
    pipe, call = gaussian_sd()
    results = es.compare(pipe, 3, [call], calibration=toy_calibration(), baseline_steps=12, **QUICK).results
    assert results.forecasts
    assert not any("calibrated" in each.sampler or "fitted" in each.sampler for each in results.forecasts)


def test_a_cache_that_is_on_counts_for_the_users_row_alone_and_is_not_calibrated(tmp_path):
    pipe, call = BUILDERS["flux"]()
    options = {"baseline_steps": 6, "speedups": [], "reference_steps": 8, "progress": False, "cache": tmp_path}
    before = es.compare(pipe, 2, [call], **options).results
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig(threshold=100.0))
    after = es.compare(pipe, 2, [call], **options).results
    assert torch.equal(after.reference, before.reference)
    assert (after.baseline.calls < 6, torch.equal(after.own, before.own)) == (True, False)
    with pytest.raises(ValueError, match="disable_cache"):
        es.calibrate(pipe, match_steps=6, calls=[call])


@pytest.mark.parametrize("name", ["sd_img2img", "flux_inpaint"])
def test_an_edit_is_compared_with_the_converged_edit_from_its_own_start(name):
    pipe, call = BUILDERS[name]()
    workload = PipelineWorkload(pipe, [call | {"strength": 0.55}], 0)
    start = workload.start_of(10)
    workload.run(workload.reference.starting_at(start), 31)
    assert workload.latest_scheduler.plan.levels[0].t == pytest.approx(start, abs=0.01)
    assert start < 900


def test_an_edit_is_compared_and_matched_at_its_strength():
    pipe, call = gaussian_sd("sd_img2img")
    calls = [call | {"strength": 0.5}]
    results = es.compare(pipe, 10, calls, baseline_steps=20, **QUICK).results
    assert (results.baseline.calls, results.ours[0].calls, results.ours[0].error < results.baseline.error) == (
        10,
        5,
        True,
    )
    match = es.calibrate(pipe, calls=calls, match_steps=20, images=2, progress=False).match
    assert (match.baseline_calls, match.calls, match.saves_calls) == (10, match.steps // 2, True)


def test_match_steps_gives_both_answers_for_the_plans_that_then_run_whatever_the_noise():
    pipe, call = gaussian_sd()
    plain, noisy = (
        es.calibrate(pipe, calls=[call | eta], match_steps=20, psnr=35, images=2, progress=False)
        for eta in ({}, {"eta": 1.0})
    )
    assert (noisy.match.steps, noisy.match.baseline_error) == (plain.match.steps, plain.match.baseline_error)
    assert noisy.match.distance > 5 * plain.match.distance
    assert [fit.steps for fit in plain.fits] == [plain.match.steps]
    kept = es.Calibration.from_dict(plain.to_dict()).match.forecast
    with es.forecast(pipe, kept.speedup, plain) as handle:
        run(pipe, call, num_inference_steps=20)
    assert (handle.model_calls, kept.speedup > 1, kept.psnr >= 35) == (kept.calls, True, True)


def test_the_worst_cases_count():
    baseline = np.full(20, 0.1)
    assert is_as_accurate(0.9 * baseline, baseline)
    assert not is_as_accurate(np.array([1.0, *[0.01] * 19]), baseline)


def test_the_users_metric_decides():
    model = es.toys.TwoPoints(REVERSED, "flow", 1.0)

    def off_the_points(samples, reference):
        return (samples.abs() - 1).abs().mean(1)

    options = {"schedule": REVERSED, "like": noise(16, 4), "baseline": euler_loop, "progress": False}
    match = es.calibrate(model, match_steps=10, metric=off_the_points, **options).match
    reached = off_the_points(euler_loop(model, noise(16, 4, seed=600_000), 10), None).mean().item()
    assert match.baseline_error == pytest.approx(reached)
    assert match.error <= match.baseline_error or not match.saves_calls
    with pytest.raises(ValueError, match="one for each of the 16 samples"):
        es.compare(model, 3, metric=lambda samples, reference: samples, **options)


def test_a_flow_that_takes_zero_as_noise_is_one_option():
    forward, x = es.toys.Gaussian(es.FlowMatching(), "flow"), noise(8, 16)

    def policy(x, t):
        return -forward(x, 1 - t)

    for options, flipped in (({"steps": 8}, {"steps": 8}), ({"timesteps": [0, 0.5]}, {"timesteps": [1, 0.5]})):
        expected = es.sample(forward, x, schedule=es.FlowMatching(), prediction="flow", **flipped)
        torch.testing.assert_close(es.sample(policy, x, schedule=REVERSED, **options), expected, atol=1e-4, rtol=0)
    options = {"like": x, "baseline": euler_loop, "match_steps": 10, "progress": False}
    assert es.calibrate(policy, schedule=REVERSED, **options).match.saves_calls
    with pytest.raises(ValueError, match="noise_at_zero=True"):
        es.calibrate(policy, schedule=es.FlowMatching(), prediction="flow", **options)


@pytest.mark.parametrize(
    ("schedule", "prediction", "baseline"),
    [
        (es.ExpScheduler(**SD).schedule, "epsilon", diffusers.EulerAncestralDiscreteScheduler(**SD)),
        (REVERSED, "flow", diffusers.FlowMatchEulerDiscreteScheduler()),
    ],
)
def test_a_diffusers_scheduler_can_be_a_bare_models_baseline_but_not_its_schedule(schedule, prediction, baseline):
    model, x = es.toys.Gaussian(schedule, prediction), noise(4, 16)
    results = es.compare(model, 5, schedule=schedule, like=x, baseline=baseline, baseline_steps=40, **QUICK).results
    assert (results.baseline.calls, results.baseline.error < 0.05) == (40, True)
    with pytest.raises(TypeError, match=r"ExpScheduler\.from_config"):
        es.sample(model, x, schedule=baseline, steps=5)


@pytest.mark.filterwarnings("error")
def test_one_calibration_of_a_bare_model_covers_several_lengths_and_warns_of_another():
    model, options = es.toys.Gaussian(REVERSED, "flow"), {"schedule": REVERSED}
    calibration = es.calibrate(
        model, (), like=[noise(1, 8, length) for length in (100, 1000)], progress=False, **options
    )
    assert calibration.latent_shapes == ((8, 100), (8, 1000))
    es.sample(model, noise(1, 8, 460), steps=5, calibration=calibration, **options)
    with pytest.warns(es.UnusedCalibrationWarning, match="far from the size"):
        es.sample(model, noise(1, 8, 5), steps=5, calibration=calibration, **options)


@pytest.mark.parametrize("name", ["flux", "sdxl"])
def test_a_model_like_schnell_or_turbo_is_not_calibrated_unless_its_user_says_that_it_is_ordinary(name):
    pipe, call = BUILDERS[name]()
    turbo = diffusers.EulerAncestralDiscreteScheduler(**SD, timestep_spacing="trailing")
    pipe.scheduler, calls = (
        turbo if name == "sdxl" else diffusers.FlowMatchEulerDiscreteScheduler(),
        [call | {"guidance_scale": 0}],
    )
    with pytest.raises(ValueError, match="distilled=False"):
        es.calibrate(pipe, 4, calls)
    es.attach(pipe, distilled=True)
    with pytest.raises(ValueError, match="is distilled"):
        es.calibrate(pipe, 4, calls)
    es.attach(pipe, distilled=False)
    assert es.calibrate(pipe, (), calls, images=2, progress=False).profiles


def test_a_calibration_states_its_cost_after_its_first_run(capsys):
    schedule, calls = es.ContinuousVP(), []
    model = mixture(schedule)
    es.calibrate(lambda x, t: calls.append(1) or model(x, t), 5, schedule=schedule, like=noise(2, 3, 4, 4))
    assert capsys.readouterr().out.startswith(f"This takes about {len(calls):,} model calls, and about ")


def test_a_pipelines_own_draws_are_not_its_initial_noise():
    pipe, call = BUILDERS["ddpm"]()
    seen, forward = [], pipe.unet.forward
    pipe.unet.forward = lambda x, t: seen.append(rms(x - torch.randn_like(x))) or forward(x, t)
    workload = PipelineWorkload(pipe, [call], 0)
    workload.run(workload.reference, 1)
    assert seen[0] > 1
