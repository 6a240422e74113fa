"""Fitting, its cost and safety, and the file."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import small_model
import torch
from support import SD, Operations, denoise, mixture, noise, rms, small_error, toy_calibration
from tiny_pipelines import BUILDERS, run

import expsamplers as es
from expsamplers.calibration import fitter
from expsamplers.calibration.reference import subset
from expsamplers.core.plan import Plan

SCHEDULE = es.ExpScheduler(**SD).schedule
STORED = Path(__file__).parent / "stored"


def calibrate(pipe, call, steps=4, **options):
    return es.calibrate(pipe, [steps], [call], **{"images": 2, "progress": False, **options})


def always_keep(monkeypatch):
    """Two runs of a random network need not beat the default; these tests are about the plumbing."""
    monkeypatch.setattr(fitter, "is_improvement", lambda error, default_error: True)


@pytest.mark.parametrize("kind", ["epsilon", "flow"])
def test_a_real_network_gets_better_on_other_seeds_within_the_cost(kind):
    pipe, images = small_model.load(kind), []
    stock = pipe.scheduler
    hook = pipe.unet.register_forward_hook(lambda module, inputs, output: images.append(len(inputs[0])))
    calls = [{"class_labels": [label, label + 5], "guidance_scale": 1.0} for label in range(5)]
    calibration = es.calibrate(pipe, steps=[5], calls=calls, progress=False)
    hook.remove()
    assert pipe.scheduler is stock
    assert sum(images) <= 50 * 20
    assert (calibration.latent_shape, calibration.guidance) == ((3, 16, 16), (1.0,))
    assert calibration.fits[0].gain > 1

    def result(steps, **options):
        pipe.scheduler = es.ExpScheduler.from_config(stock.config, **options)
        call = {"class_labels": list(range(10)), "guidance_scale": 1.0, "output_type": "latent"}
        return run(pipe, call, seed=900, num_inference_steps=steps)

    reference = result(50)
    assert rms(result(5, calibration=calibration) - reference) < 0.85 * rms(result(5) - reference)


def test_a_guided_calibration_beats_the_default_on_unseen_seeds():
    pipe = small_model.load("epsilon")
    calls = [{"class_labels": [label], "guidance_scale": 7.5} for label in range(10)]
    calibration = es.calibrate(pipe, steps=[5], calls=calls, progress=False)
    assert small_error("epsilon", 7.5, 5, calibration=calibration) < 0.6 * small_error("epsilon", 7.5, 5)


def test_the_same_fit_serves_sample_and_the_scheduler():
    model, x = mixture(SCHEDULE), noise(16, 3, 4, 4, seed=77)
    scheduler = es.ExpScheduler(**SD, calibration=toy_calibration())
    scheduler.set_timesteps(8)
    fitted = es.sample(model, x, schedule=SCHEDULE, steps=8, calibration=toy_calibration())
    torch.testing.assert_close(denoise(scheduler, model, x), fitted)
    reference = es.sample(model, x, schedule=SCHEDULE, steps=100)
    errors = [
        (each - reference).flatten(1).norm(dim=1).median()
        for each in (fitted, es.sample(model, x, schedule=SCHEDULE, steps=8))
    ]
    assert errors[0] < errors[1]


def test_a_long_row_is_one_product_and_equals_the_plain_sum():
    def ready():
        scheduler = es.ExpScheduler(**SD, calibration=toy_calibration())
        scheduler.set_timesteps(8)
        return scheduler

    model, x, scheduler = mixture(SCHEDULE), noise(2, 3, 4, 4), ready()
    with torch.autocast("cpu", torch.bfloat16):
        product = denoise(ready(), model, x)
    torch.testing.assert_close(product, denoise(ready(), model, x.to(memory_format=torch.channels_last)))
    torch.testing.assert_close(product, denoise(ready(), model, x.clone().requires_grad_()))
    denoise(scheduler, model, x, scheduler.timesteps[:6])
    with Operations() as operations:
        scheduler.step(x, scheduler.timesteps[6], x)
    assert len(operations.names) <= 4


@pytest.mark.parametrize("name", ["sd", "sdxl_modular", "dit", "deepfloyd_if", "flux", "wan"])
def test_other_pipelines_calibrate_and_use_the_plan(name, monkeypatch):
    always_keep(monkeypatch)
    pipe, call = BUILDERS[name]()
    stock = pipe.scheduler
    calibration = calibrate(pipe, call)
    assert pipe.scheduler is stock
    pipe.scheduler = es.ExpScheduler.from_config(stock.config, calibration=calibration)
    assert run(pipe, call, num_inference_steps=4).isfinite().all()
    assert tuple(pipe.scheduler.timesteps.tolist()) == calibration.fits[0].timesteps


def test_a_bfloat16_flow_gets_timesteps_that_survive_its_rounding(monkeypatch):
    always_keep(monkeypatch)
    pipe, call = BUILDERS["flux"]()
    call = {name: value.bfloat16() if torch.is_tensor(value) else value for name, value in call.items()}
    timesteps = torch.tensor(calibrate(pipe.to(torch.bfloat16), call).fits[0].timesteps)
    assert torch.equal(timesteps.bfloat16().float(), timesteps)


@pytest.mark.parametrize("error", [KeyboardInterrupt, RuntimeError])
def test_the_scheduler_is_restored_after_an_interruption(error):
    pipe, call = BUILDERS["sd"]()
    stock = pipe.scheduler

    def interrupt(*_):
        raise error

    with pytest.raises(error):
        calibrate(pipe, call | {"callback_on_step_end": interrupt})
    assert pipe.scheduler is stock


def test_a_fit_that_is_no_better_is_not_used(monkeypatch):
    fit = fitter.Fitter._fit

    def spoiled(*arguments):
        plan = fit(*arguments)
        return Plan(plan.levels, (*plan.rows[:-1], replace(plan.rows[-1], a=5.0)))

    monkeypatch.setattr(fitter.Fitter, "_fit", spoiled)
    model, x = mixture(SCHEDULE), noise(8, 3, 4, 4)
    calibration = es.calibrate(model, 5, schedule=SCHEDULE, like=x, progress=False)
    assert calibration.fits[0].gain == 1
    options = {"schedule": SCHEDULE, "steps": 5}
    assert torch.equal(es.sample(model, x, calibration=calibration, **options), es.sample(model, x, **options))


def test_other_budgets_and_later_starts_use_analytic_rows():
    model, x = mixture(SCHEDULE), noise(2, 3, 4, 4)
    calibrated, plain = es.ExpScheduler(**SD, calibration=toy_calibration()), es.ExpScheduler(**SD)
    for scheduler in (calibrated, plain):
        scheduler.set_timesteps(9)
    assert torch.equal(denoise(calibrated, model, x), denoise(plain, model, x))
    calibrated.set_timesteps(8)
    plain.set_timesteps(timesteps=calibrated.timesteps)
    results = [denoise(scheduler, model, x, scheduler.timesteps[3:]) for scheduler in (calibrated, plain)]
    assert torch.equal(*results)


def test_what_is_recorded_does_not_grow_with_the_latent():
    assert subset(noise(1, 16, 21, 60, 104)).nbytes == subset(noise(1, 4, 64, 64)).nbytes


@pytest.mark.parametrize(
    ("name", "change", "cause"),
    [
        ("sd", {"steps": 51}, "at most 50"),
        ("sd", {"steps": 0}, "integer from 1"),
        ("sd", {"images": 1}, "at least 2"),
    ],
)
def test_a_bad_request_names_its_cause(name, change, cause):
    with pytest.raises(ValueError, match=cause):
        calibrate(*BUILDERS[name](), **change)


def test_it_travels_in_a_file_and_in_save_pretrained(tmp_path):
    toy_calibration().save(tmp_path / "toy.json")
    assert es.Calibration.load(tmp_path / "toy.json") == toy_calibration()
    assert [path.name for path in tmp_path.iterdir()] == ["toy.json"]
    es.ExpScheduler(**SD, calibration=toy_calibration()).save_pretrained(tmp_path)
    loaded = es.ExpScheduler.from_pretrained(tmp_path)
    loaded.set_timesteps(8)
    assert loaded.plan.rows == toy_calibration().plan(SCHEDULE, 8).rows


@pytest.mark.parametrize(
    "resave",
    [
        lambda text: text.replace("\n", "\r\n\r\n").encode("utf-8-sig"),
        lambda text: text.encode("utf-16"),
        lambda text: json.dumps(json.loads(text), sort_keys=True).replace(".0,", ",").encode(),
    ],
)
def test_a_file_saved_again_by_an_editor_is_the_same(resave, tmp_path):
    (tmp_path / "again.json").write_bytes(resave(json.dumps(toy_calibration().to_dict(), indent=1)))
    assert es.Calibration.load(tmp_path / "again.json") == toy_calibration()


@pytest.mark.parametrize(
    ("damage", "cause"),
    [
        (lambda text: text[:300], "truncated"),
        (lambda text: "", "truncated"),
        (lambda text: "[" * 100_000, "not JSON"),
        (lambda text: "[1]", "not an expsamplers calibration"),
        (lambda text: text.replace('"steps": 8', '"steps": 7'), "edited"),
        (lambda text: text.replace('"version": 1', '"version": 2'), "upgrade"),
        (lambda text: text + " " * 5_000_000, "too large"),
    ],
)
def test_a_bad_file_names_its_cause(damage, cause, tmp_path):
    (tmp_path / "bad.json").write_text(damage(json.dumps(toy_calibration().to_dict())))
    with pytest.raises(ValueError, match=cause):
        es.Calibration.load(tmp_path / "bad.json")


@pytest.mark.parametrize(
    "config", [{}, {"shift": 3.0}, SD | {"rescale_betas_zero_snr": True, "prediction_type": "sample"}]
)
def test_another_noise_schedule_is_refused(config):
    with pytest.raises(ValueError, match="another noise schedule"):
        es.ExpScheduler(**config, calibration=toy_calibration())


def test_files_of_format_version_1_open_whole():
    """Users hold files like these. Add new ones for a new version, and never change these."""
    stored = json.loads((STORED / "calibration-v1.json").read_text())
    assert es.Calibration.load(STORED / "calibration-v1.json").to_dict() == stored
    scheduler = es.ExpScheduler.from_pretrained(STORED / "scheduler-v1")
    assert (scheduler.config.method, scheduler.config.grid, scheduler.config.seed) == ("dpmpp_2m_sde", "karras", 3)
    scheduler.set_timesteps(8)
    assert [[row.a, *row.b] for row in scheduler.plan.rows] == stored["fits"][0]["rows"]


@pytest.mark.parametrize(
    "schedule", [es.EDM(), es.FlowMatching(), es.DiscreteVP.named("cosine")], ids=lambda each: type(each).__name__
)
def test_the_smallest_and_a_long_budget_fit_on_any_schedule(schedule):
    model, x = es.toys.Gaussian(schedule, "x0"), noise(8, 16)
    options = {"schedule": schedule, "prediction": "x0"}
    calibration = es.calibrate(model, [1, 2, 14], like=x, images=16, progress=False, **options)
    top = schedule.level(schedule.t_max)
    exact = model.solution(x * schedule.noise_scale(top), top, schedule.clean)
    for steps in (1, 2, 14):  # the exact map is affine, so even one row can be exact
        assert rms(es.sample(model, x, steps=steps, calibration=calibration, **options) - exact) < 0.01
