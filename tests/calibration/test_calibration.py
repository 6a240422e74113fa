"""Measuring a model: what it gains, what it costs, and what it refuses."""

import functools
import statistics
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import SD, denoise, mixture, noise, rms, small_error, toy_calibration, watched
from tiny_pipelines import BUILDERS, UNUSUAL, run
from workloads import small

import expsamplers as es
from expsamplers.calibration import checks, measuring, rows
from expsamplers.calibration.reference import subset

SCHEDULE = es.ExpScheduler(**SD).schedule
LABELS, NULL = torch.arange(6), torch.tensor(-1)


def calibrate(pipe, call, steps=4, **options):
    return es.calibrate(pipe, steps, [call], **{"images": 2, "progress": False, **options})


@functools.cache
def two_scales():
    guided = es.Guidance(mixture(SCHEDULE, std=0.6), LABELS, NULL, 1.0)
    calls = [{"scale": scale, "condition": LABELS.roll(shift)} for shift, scale in enumerate((2.0, 4.0, 2.0))]
    return guided, es.calibrate(guided, (), calls, schedule=SCHEDULE, like=noise(6, 3, 4, 4), progress=False)


def counted(pipe):
    images = []
    pipe.unet.register_forward_hook(lambda module, inputs, output: images.append(len(inputs[0])))
    return images


def test_a_profile_alone_serves_other_counts_within_its_cost():
    pipe = small.load("flow")
    stock, images = pipe.scheduler, counted(pipe)
    calls = [{"class_labels": [label], "guidance_scale": 1.0} for label in range(10)]
    calibration = es.calibrate(pipe, steps=(), calls=calls, progress=False)
    assert pipe.scheduler is stock
    assert sum(images) <= 500
    assert (calibration.latent_shape, calibration.guidance, calibration.fits) == ((3, 16, 16), (1.0,), ())
    for steps in (6, 9):
        assert small_error("flow", 1.0, steps, calibration=calibration) < 0.85 * small_error("flow", 1.0, steps)
    with pytest.warns(es.UnusedCalibrationWarning):
        assert small_error("flow", 7.5, 5, calibration=calibration) == small_error("flow", 7.5, 5)


def test_a_guided_fit_from_two_batches_beats_the_default_on_unseen_seeds():
    pipe = small.load("epsilon")
    images = counted(pipe)
    calls = [{"class_labels": labels, "guidance_scale": 7.5} for labels in ([0, 2, 4, 6], [1, 3, 5, 7])]
    calibration = es.calibrate(pipe, steps=[5], calls=calls, progress=False)
    assert sum(images) <= 2 * 1500  # two branches
    assert calibration.fits[0].rows
    assert small_error("epsilon", 7.5, 5, calibration=calibration) < 0.8 * small_error("epsilon", 7.5, 5)


@pytest.mark.parametrize(
    "request_",
    [
        {"steps": 7},
        {"steps": 4, "start": 500.0},
        {"steps": 5, "end": 200.0},
        {"timesteps": [999, 800, 600, 400, 200, 50]},
        {"steps": 6, "integer_timesteps": True},
    ],
    ids=str,
)
def test_a_derived_plan_beats_the_default_on_any_request_between_the_scales(request_):
    guided, calibration = two_scales()
    guided, x = replace(guided, scale=3.0, condition=LABELS.repeat(8)), noise(48, 3, 4, 4, seed=77)
    ends = {name: request_[name] for name in ("start", "end") if name in request_}
    reference = es.sample(guided, x, schedule=SCHEDULE, steps=150, **ends)
    ours, default = (
        es.sample(guided, x, schedule=SCHEDULE, calibration=each, **request_) for each in (calibration, None)
    )
    assert rms(ours - reference) < rms(default - reference)


@pytest.mark.parametrize(
    ("options", "steps", "shape", "reason"),
    [
        ({"guidance": 9.0}, 6, (3, 4, 4), "guidance 9 is outside"),
        ({"guidance": 1.0}, 6, (3, 4, 4), "guidance 1 is outside"),
        ({}, 6, (3, 4, 4), "pass guidance="),
        ({"guidance": 3.0}, 40, (3, 4, 4), "at most 16 calls"),
        ({"guidance": 3.0}, 6, (3, 16, 16), "far from the size"),
    ],
)
def test_a_request_outside_what_was_measured_gets_the_default_and_the_reason(options, steps, shape, reason):
    def picture(scheduler):
        scheduler.set_timesteps(steps)
        return denoise(scheduler, lambda x, t: x.sin(), noise(2, *shape))

    scheduler = es.ExpScheduler(**SD, **options, calibration=two_scales()[1])
    with pytest.warns(es.UnusedCalibrationWarning, match=reason):
        assert torch.equal(picture(scheduler), picture(es.ExpScheduler(**SD, **options)))
    picture(scheduler)  # a second warning would be an error
    assert reason in scheduler.plan.reason


def test_a_profile_whose_plans_lost_their_check_is_not_used():
    profiles = tuple(replace(each, gains=((6, 0.9), (12, 1.0))) for each in toy_calibration().profiles)
    scheduler = es.ExpScheduler(**SD, calibration=(lost := replace(toy_calibration(), profiles=profiles)))
    scheduler.set_timesteps(6)
    assert "did not beat" in scheduler.plan.reason
    assert "the default is kept" in str(lost)


def test_a_fit_that_is_no_better_is_dropped_and_reported(monkeypatch):
    monkeypatch.setattr(rows, "regress_robustly", lambda products: 1.2 * rows.regress(products.sum(0)))
    calibration = es.calibrate(mixture(SCHEDULE), 5, schedule=SCHEDULE, like=noise(8, 3, 4, 4), progress=False)
    assert (calibration.fits[0].gain, calibration.fits[0].rows) == (1, ())
    assert "fitted for 5 calls: dropped" in str(calibration)


def test_the_same_fit_serves_sample_and_the_scheduler():
    model, x = mixture(SCHEDULE), noise(16, 3, 4, 4, seed=77)
    scheduler = es.ExpScheduler(**SD, calibration=toy_calibration())
    scheduler.set_timesteps(8)
    assert "the fitted plan" in scheduler.plan.reason
    fitted = es.sample(model, x, schedule=SCHEDULE, steps=8, calibration=toy_calibration())
    with torch.autocast("cpu", torch.bfloat16):
        torch.testing.assert_close(denoise(scheduler, model, x), fitted)


@pytest.mark.usefixtures("always_keep")
@pytest.mark.parametrize("name", [*BUILDERS, "self_attention_guidance", "animatediff", "cogview4"])
def test_a_calibration_made_through_a_pipeline_is_used_by_it(name, monkeypatch):
    monkeypatch.setattr(measuring, "_REFERENCE_STEPS", 10)
    monkeypatch.setattr(measuring, "_SHORT_STEPS", (3,))
    pipe, call = (BUILDERS | UNUSUAL)[name]()
    stock, whole = pipe.scheduler, {"strength": 1.0} if "strength" in call else {}
    calibration = calibrate(pipe, call, 2)
    assert pipe.scheduler is stock
    scheduler = es.attach(pipe, calibration=calibration)
    assert run(pipe, call, num_inference_steps=2, **whole).isfinite().all()
    assert scheduler.plan.reason.startswith("the fitted plan")
    assert [level.t for level in scheduler.plan.levels[:-1]] == pytest.approx(calibration.fits[0].timesteps, rel=1e-7)
    assert run(pipe, call, num_inference_steps=5).isfinite().all()
    assert scheduler.plan.reason.startswith("a plan derived")


@pytest.mark.parametrize("factor", [1 / 30, 30])
def test_the_size_of_a_flows_data_does_not_matter(factor):
    schedule, errors = es.FlowMatching(3.0, t_min=1e-5), []
    options = {"schedule": schedule, "prediction": "flow"}
    for scale in (1, factor):
        model = es.toys.GaussianMixture(schedule, scale * 0.6 * noise(6, 3, 4, 4, seed=7), "flow", scale * 0.6)
        calibration = es.calibrate(model, 6, like=noise(6, 3, 4, 4), progress=False, **options)
        sample = functools.partial(es.sample, model, noise(64, 3, 4, 4, seed=77), **options)
        reference = sample(steps=300, method="unipc_2", grid="logistic")
        errors.append(
            [rms(sample(steps=steps, calibration=calibration) - reference) / scale for steps in (5, 6, 7, 9, 12)]
        )
    assert statistics.geometric_mean(errors[1]) < 1.3 * statistics.geometric_mean(errors[0])


@pytest.mark.usefixtures("always_keep")
@pytest.mark.parametrize("name", ["sdxl_img2img", "flux_inpaint", "wan_video2video"])
def test_edits_calibrate_and_keep_their_strength(name):
    pipe, call = BUILDERS[name]()
    call |= {"num_inference_steps": 8, "strength": 0.3}
    with watched(pipe.scheduler) as stock:
        run(pipe, call)
    with watched(es.attach(pipe, calibration=calibrate(pipe, call, ()))) as ours:
        run(pipe, call)
    assert (ours[0], len(ours)) == (pytest.approx(stock[0], abs=1), len(stock))
    assert "derived" in pipe.scheduler.plan.reason


@pytest.mark.usefixtures("always_keep")
def test_levels_that_a_pipeline_dictates_are_kept():
    pipe, call = UNUSUAL["cogview4"]()
    run(pipe, call, num_inference_steps=4)
    sigmas = pipe.scheduler.sigmas
    scheduler = es.attach(pipe, calibration=calibrate(pipe, call))
    run(pipe, call, num_inference_steps=4)
    torch.testing.assert_close(scheduler.sigmas, sigmas)
    assert "the fitted plan" in scheduler.plan.reason


@pytest.mark.usefixtures("always_keep")
@pytest.mark.parametrize("name", ["flux", "qwen_image"])
def test_a_bfloat16_flow_is_told_exactly_the_levels_of_its_fit(name):
    pipe, call = BUILDERS[name]()
    call = {
        key: value.bfloat16() if torch.is_tensor(value) and "mask" not in key else value for key, value in call.items()
    }
    calibration, seen = calibrate(pipe.to(torch.bfloat16), call), set()
    pipe.transformer.time_text_embed.time_proj.register_forward_hook(
        lambda layer, inputs, _: seen.add(inputs[0].item() * layer.scale)
    )
    es.attach(pipe, calibration=calibration)
    run(pipe, call, num_inference_steps=4)
    assert seen == set(calibration.fits[0].timesteps)


@pytest.mark.parametrize(
    ("scales", "measured"), [([2, 7.5] * 24, (2, 7.5)), ([1 + n / 17 for n in range(120)], (1, 2, 4, 8))]
)
def test_the_scales_are_all_measured_or_spanned(scales, measured):
    guided, calls = two_scales()[0], [{"scale": scale} for scale in scales]
    calibration = es.calibrate(guided, (), calls, schedule=SCHEDULE, like=noise(6, 3, 4, 4), progress=False)
    assert calibration.guidance == tuple(each.guidance for each in calibration.profiles) == pytest.approx(measured)


def test_every_size_is_stored():
    calls = [{"class_labels": [0], "guidance_scale": 1.0, "size": size} for size in (8, 16)]
    calibration = es.calibrate(small.load("epsilon"), 3, calls, images=2, progress=False)
    assert calibration.latent_shapes == ((3, 8, 8), (3, 16, 16))


def test_a_flow_whose_shift_grew_with_its_size_is_not_covered():
    flow = replace(toy_calibration(), shifts=(3.0,))
    covered = [flow.covers_size(3 * side * side, es.FlowMatching(shift)) for side, shift in ((8, 3), (4, 6), (8, 6))]
    assert covered == [True, True, False]


def test_attach_takes_a_fine_tune_and_refuses_another_architecture():
    pipe, call = BUILDERS["sd"]()
    calibration = calibrate(pipe, call, ())
    tuned, _ = BUILDERS["sd_inpaint"]()
    next(tuned.unet.parameters()).data.mul_(1.1)
    assert es.attach(tuned, calibration=calibration).config.calibration == calibration.to_dict()
    with pytest.raises(ValueError, match="another architecture: a UNet2DConditionModel, not a UNet2DModel"):
        es.attach(small.load("epsilon"), calibration=calibration)
    tuned.unet.register_to_config(cross_attention_dim=2048)
    with pytest.raises(ValueError, match="cross_attention_dim 16, not 2048"):
        es.attach(tuned, calibration=calibration)


def test_a_pipelines_own_draws_are_the_same_in_every_run_of_a_seed():
    pipe, call = BUILDERS["ddpm"]()
    draws, forward = [], pipe.unet.forward

    def noisy(x, t):
        draws.append(torch.rand(()).item())
        return forward(x, t)

    pipe.unet.forward, before = noisy, torch.get_rng_state()
    calibrate(pipe, call, ())
    assert len(set(draws)) == 2 * 32
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_the_scheduler_is_restored_after_an_interruption(error):
    pipe, call = BUILDERS["sd"]()
    stock = pipe.scheduler

    def interrupt(*_):
        raise error

    with pytest.raises(error):
        calibrate(pipe, call | {"callback_on_step_end": interrupt})
    assert pipe.scheduler is stock


def test_what_is_recorded_does_not_grow_with_the_latent():
    assert subset(noise(1, 16, 21, 60, 104)).nbytes == subset(noise(1, 4, 64, 64)).nbytes


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"steps": 51}, "at most 50"),
        ({"steps": 0}, "integer from 1"),
        ({"images": 1}, "at least 2"),
        ({"match_steps": 0}, "integer"),
    ],
)
def test_a_bad_request_names_its_cause(change, cause):
    with pytest.raises(ValueError, match=cause):
        calibrate(*BUILDERS["sd"](), **change)


def test_a_calibration_and_a_method_conflict():
    with pytest.raises(ValueError, match="not both"):
        es.ExpScheduler(**SD, method="Euler a", calibration=toy_calibration())
    assert (
        es.ExpScheduler.from_config(
            es.ExpScheduler(**SD, method="heun").config, calibration=toy_calibration()
        ).config.method
        is None
    )


@pytest.mark.parametrize(
    "config", [{}, {"shift": 3.0}, SD | {"rescale_betas_zero_snr": True, "prediction_type": "sample"}]
)
def test_another_noise_schedule_is_refused(config):
    with pytest.raises(ValueError, match="another noise schedule"):
        es.ExpScheduler(**config, calibration=toy_calibration())


@pytest.mark.parametrize(
    "schedule", [es.EDM(), es.FlowMatching(), es.DiscreteVP.named("cosine")], ids=lambda each: type(each).__name__
)
def test_the_smallest_and_a_long_budget_fit_on_any_schedule(schedule):
    model, x = es.toys.Gaussian(schedule, "x0"), noise(8, 16)
    options = {"schedule": schedule, "prediction": "x0"}
    calibration = es.calibrate(model, [1, 2, 14], like=x, images=16, progress=False, **options)
    top = schedule.level(schedule.t_max)
    exact = model.solution(x * schedule.noise_scale(top), top, schedule.clean)
    for steps in (1, 2, 3, 14):  # the exact map is affine, so even one row can be exact
        assert rms(es.sample(model, x, steps=steps, calibration=calibration, **options) - exact) < 0.01


@pytest.mark.parametrize(("baseline", "match_steps", "saves"), [("Euler Karras", 30, True), ("unipc_2", 1, False)])
def test_match_steps_finds_a_count_that_holds_on_other_seeds_or_says_that_none_does(baseline, match_steps, saves):
    model, x = mixture(SCHEDULE, std=0.6), noise(32, 3, 4, 4, seed=77)
    calibration = es.calibrate(
        model, match_steps=match_steps, schedule=SCHEDULE, like=x, baseline=baseline, progress=False
    )
    assert calibration.match.saves_calls == saves == ("Nothing is saved" not in str(calibration))
    if saves:
        steps = calibration.recommended_steps
        reference, ours, theirs = (
            es.sample(model, x, schedule=SCHEDULE, **options)
            for options in (
                {"steps": 200},
                {"steps": steps, "calibration": calibration},
                {"steps": 30, "method": baseline},
            )
        )
        assert steps < 12
        assert steps in [fit.steps for fit in calibration.fits]
        assert rms(ours - reference) < 1.1 * rms(theirs - reference)
        assert es.Calibration.from_dict(calibration.to_dict()).match == calibration.match


def test_a_plan_needs_more_than_one_lucky_image():
    lucky = checks.Check(7.5, np.array([0.9, *[0.1] * 9]), np.full(10, 0.11))
    assert (lucky.gain > 1.2, checks.passes(lucky, [lucky])) == (True, False)


def test_a_profile_is_checked_on_runs_that_it_was_not_made_from(monkeypatch):
    sizes, make = [], measuring.make_profile
    monkeypatch.setattr(measuring, "make_profile", lambda *args: sizes.append(len(args[-1])) or make(*args))
    es.calibrate(mixture(SCHEDULE), (), images=3, schedule=SCHEDULE, like=noise(1, 3, 4, 4), progress=False)
    assert sizes == [2, 2, 2, 3]


def test_neighbouring_scales_share_their_evidence():
    ours = np.full(10, 0.11)
    lucky, lost = checks.Check(7.5, np.array([0.9, *[0.1] * 9]), ours), checks.Check(7.5, 0.95 * ours, ours)
    neighbour = checks.Check(5.0, 1.5 * ours, ours)
    assert checks.passes(lucky, [neighbour, lucky])
    assert not checks.passes(lost, [neighbour, lost])
    near, far = (checks.proven_gain(lucky, [neighbour._replace(guidance=scale), lucky]) for scale in (5.0, 1.0))
    assert far < 1.05 < near


def test_a_fit_from_few_batches_is_not_spoilt_by_its_own_check(always_keep):
    pipe, labels = small.load("epsilon", "latents"), torch.arange(0, 60, 2)
    calls = [{"class_labels": batch.tolist(), "guidance_scale": 1.0} for batch in labels[:15].view(3, 5)]
    calibration = es.calibrate(pipe, [10], calls, images=15, seed=100, progress=False)
    model, x = functools.partial(pipe.model, labels=labels[15:]), noise(15, 4, 16, 16)
    reference, ours, default = (
        es.sample(model, x, schedule=pipe.schedule, steps=steps, calibration=each, guidance=1.0)
        for steps, each in ((60, None), (10, calibration), (10, None))
    )
    assert rms(ours - reference) < rms(default - reference)


def test_an_epsilon_models_error_at_high_noise_does_not_move_the_references():
    schedule = es.DiscreteVP.named()
    exact = mixture(schedule)

    def flawed(x, t):
        return exact(x, t) + 0.05 * (7 * x + t.view(-1, 1, 1, 1).to(x)).sin()

    options = {"schedule": schedule, "like": noise(4, 3, 4, 4), "progress": False}
    profiles = [es.calibrate(model, (), **options).profiles[0] for model in (exact, flawed)]
    assert np.array_equal(profiles[0].angles, profiles[1].angles)
