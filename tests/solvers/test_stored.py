"""What users store: calibration files and scheduler configs."""

import json
import math
from pathlib import Path

import huggingface_hub
import pytest
import torch
from support import SD, denoise, noise, toy_calibration

import expsamplers as es
from expsamplers.solvers import codec

SCHEDULE = es.ExpScheduler(**SD).schedule
STORED = Path(__file__).parents[1] / "stored"  # users hold files like these: add new ones, and never change these


def test_it_travels_in_a_file_and_in_save_pretrained(tmp_path):
    toy_calibration().save(tmp_path / "toy.json")
    assert es.Calibration.load(tmp_path / "toy.json") == toy_calibration()
    assert [path.name for path in tmp_path.iterdir()] == ["toy.json"]
    es.ExpScheduler(**SD, calibration=str(tmp_path / "toy.json")).save_pretrained(tmp_path)
    (tmp_path / "toy.json").unlink()
    assert es.ExpScheduler.from_pretrained(tmp_path).settings.solver.calibration == toy_calibration()


def test_it_comes_from_a_folder_or_the_hub_and_a_mistyped_path_stays_here(tmp_path, monkeypatch):
    toy_calibration().save(tmp_path / "calibration.json")
    asked = []
    monkeypatch.setattr(
        huggingface_hub, "hf_hub_download", lambda *names: asked.append(names) or tmp_path / "calibration.json"
    )
    for source in (tmp_path, "someone/sd1.5-calibration", "someone/fits/sd/v2.json"):
        assert es.Calibration.load(source) == toy_calibration()
    for mistyped in ("fits/missing.json", "models/sd15/mine.json", "runs/sd15/calibration.json"):
        with pytest.raises(FileNotFoundError, match=mistyped):
            es.Calibration.load(mistyped)
    assert asked == [("someone/sd1.5-calibration", "calibration.json"), ("someone/fits", "sd/v2.json")]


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
        (lambda text: text.replace('"version": 3', '"version": 4'), "upgrade"),
        (lambda text: text.replace('"version": 3', '"version": 2'), "edited"),
        (lambda text: text.replace('"version": 3', '"version": 1'), "edited"),
        (lambda text: text + " " * 5_000_000, "too large"),
    ],
)
def test_a_bad_file_names_its_cause(damage, cause, tmp_path):
    (tmp_path / "bad.json").write_text(damage(json.dumps(toy_calibration().to_dict())))
    with pytest.raises(ValueError, match=cause):
        es.Calibration.load(tmp_path / "bad.json")


@pytest.mark.parametrize(
    "spoil",
    [
        lambda content: content["fits"][0]["rows"][0].__setitem__(0, "1.5"),
        lambda content: content["fits"][0]["rows"][2].clear(),
        lambda content: content["fits"][0].update(steps=math.inf),
        lambda content: content["schedule"].update(times=[1]),
        lambda content: content.update(profiles=[]),
        lambda content: content["profiles"][0].update(paths="AAAA"),
        lambda content: content["profiles"][0].update(responses=[[1, math.nan, 1]]),
        lambda content: content.update(architecture=3),
    ],
)
def test_a_validly_hashed_file_with_bad_content_gets_one_line(spoil):
    stored = toy_calibration().to_dict()
    content = {key: stored[key] for key in stored.keys() - {"format", "version", "sha256"}}
    spoil(content)
    with pytest.raises(ValueError, match=r"^this calibration is malformed: .*$"):
        es.Calibration.from_dict(stored | content | {"sha256": codec._digest(content)})


@pytest.mark.parametrize("version", [1, 2])
def test_a_calibration_of_each_version_opens_whole(version):
    stored = json.loads((STORED / f"calibration-v{version}.json").read_text())
    calibration = es.Calibration.load(STORED / f"calibration-v{version}.json")
    assert calibration.to_dict() == stored
    scheduler = es.ExpScheduler(**SD, calibration=calibration)
    scheduler.set_timesteps(8)
    assert [[row.a, *row.b] for row in scheduler.plan.rows] == stored["fits"][0]["rows"]


def test_a_version_3_file_opens_whole_and_runs_its_forecast():
    stored = json.loads((STORED / "calibration-v3.json").read_text())
    calibration = es.Calibration.load(STORED / "calibration-v3.json")
    assert calibration.to_dict() == stored
    sampler = es.k_forecast(es.k_sampler("euler"), 2, calibration)
    sampler(es.toys.TwoPoints(es.EDM(), "x0", 0.5), noise(2, 8), es.k_sigmas(12, grid="karras"))
    rows = [[row.of_state, row.of_called_state, *row.weights] for row in sampler.plan.rows]
    assert rows == stored["forecasts"][0]["rows"]


def test_a_version_1_config_keeps_its_solver_and_its_calibration():
    scheduler = es.ExpScheduler.from_pretrained(STORED / "scheduler-v1")
    assert (scheduler.config.method, scheduler.config.grid, scheduler.config.seed) == ("dpmpp_2m_sde", "karras", 3)
    scheduler.set_timesteps(8)
    assert scheduler.timesteps.tolist() == scheduler.config.calibration["fits"][0]["timesteps"]


@pytest.mark.parametrize(
    "stored", json.loads((STORED / "default-runs.json").read_text()), ids=lambda each: each["name"]
)
def test_a_saved_default_of_any_version_runs_todays_default(stored, tmp_path):
    es.ExpScheduler.from_config(stored["config"]).save_pretrained(tmp_path)
    scheduler = es.ExpScheduler.from_pretrained(tmp_path)
    scheduler.set_timesteps(9)
    model, x = es.toys.TwoPoints(scheduler.schedule, scheduler.prediction, 0.1), torch.linspace(-2, 2, 6)
    expected = es.sample(model, x, schedule=scheduler.schedule, prediction=scheduler.prediction, steps=9)
    torch.testing.assert_close(denoise(scheduler, model, x), expected)
    kept = {key: value for key, value in stored["config"].items() if key != "tuning" and not key.startswith("_")}
    assert {key: scheduler.config[key] for key in kept} == kept
    assert "tuning" not in scheduler.config


def version_1(**changes):
    stored = json.loads((STORED / "calibration-v1.json").read_text()) | changes
    content = {key: stored[key] for key in stored.keys() - {"format", "version", "sha256"}}
    return es.Calibration.from_dict(stored | {"sha256": codec._digest(content)})


def test_a_version_1_file_of_flux_holds_the_scale_that_was_typed():
    flow = {"flow": True, "times": [0] * 7, "alphas": [0] * 7, "sigmas": [0] * 7}
    packed, plain = (version_1(schedule=flow, guidance=[3.5], latent_shape=shape) for shape in ([64, 64], [16, 8, 8]))
    assert (packed.covers_guidance(1.0), plain.covers_guidance(1.0)) == (True, False)


def test_a_version_1_fit_is_not_used_far_from_its_guidance_and_warns_of_another_shape():
    calibration = version_1(guidance=[7.5])
    for guidance, reason in ((7.0, "the fitted plan"), (1.0, "outside")):
        scheduler = es.ExpScheduler(**SD, calibration=calibration, guidance=guidance)
        scheduler.set_timesteps(8)
        assert reason in scheduler.plan.reason
    with pytest.warns(UserWarning, match="fitted on latents of shape"):
        es.sample(lambda x, t: x, noise(), schedule=SCHEDULE, steps=8, calibration=calibration)
