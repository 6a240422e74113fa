"""k-diffusion's hosts, and the ComfyUI nodes against a stand-in. test_real_comfyui.py runs them in ComfyUI itself."""

import itertools
import math
import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from support import mixture, noise, rms, toy_calibration

import expsamplers as es
from expsamplers.comfyui import NODE_CLASS_MAPPINGS
from expsamplers.hosts.kdiffusion.host import read_host

SAMPLER, FORECAST, CALIBRATE = (NODE_CLASS_MAPPINGS[name]() for name in ("ExpSampler", "ExpForecast", "ExpCalibrate"))


class CONST:
    """ComfyUI's class for a flow, which is known by its name."""

    sigma_min, sigma_max = 1e-3, 1.0

    def __init__(self, shift):
        self.schedule = es.FlowMatching(shift)

    def percent_to_sigma(self, percent):
        return self.schedule.warp(np.array([1 - percent]))[0]


class Denoiser:
    """As ComfyUI nests them: a denoiser holds a guider, which holds the model."""

    def __init__(self, sampling, cfg):
        self.inner_model = SimpleNamespace(cfg=cfg, inner_model=SimpleNamespace(model_sampling=sampling))
        self.model, self.sigmas = mixture(sampling.schedule, "x0", std=0.6), []

    def __call__(self, x, sigma, seed=None, denoise_mask=None):
        self.sigmas.append(float(sigma[0]))
        return self.model(x, sigma) * (1 if denoise_mask is None else denoise_mask)


def sample_euler(model, x, sigmas, extra_args=None, callback=None, disable=None):
    for sigma, following in itertools.pairwise(sigmas):
        x = torch.lerp(model(x, sigma.expand(len(x)), **extra_args or {}), x, following / sigma)
    return x


def sample_heun(model, x, sigmas):
    for sigma, following in itertools.pairwise(sigmas):
        slope = (x - model(x, sigma.expand(len(x)))) / sigma
        if following:
            trial = x + (following - sigma) * slope
            slope = (slope + (trial - model(trial, following.expand(len(x)))) / following) / 2
        x = x + (following - sigma) * slope
    return x


def simple_sigmas(sampling, name, steps):
    return es.k_sigmas(steps, flow=True, shift=sampling.schedule.shift, grid=name)


@pytest.fixture
def host(monkeypatch, tmp_path):
    shown = []

    def sample_custom(model, x, cfg, sampler, sigmas, *_, **__):
        return sampler.sampler_function(Denoiser(model.get_model_object(""), cfg), x, sigmas, extra_args={})

    parts = {
        "samplers": {
            "calculate_sigmas": simple_sigmas,
            "KSAMPLER": lambda function, *_: SimpleNamespace(
                sampler_function=function, extra_options={}, inpaint_options={}
            ),
        },
        "sample": {"sample_custom": sample_custom, "fix_empty_latent_channels": lambda model, latent: latent},
        "utils": {"ProgressBar": lambda total: SimpleNamespace(update_absolute=lambda *_: None)},
        "model_management": {"throw_exception_if_processing_interrupted": lambda: None},
    }
    modules = {f"comfy.{name}": SimpleNamespace(**part) for name, part in parts.items()}
    server = SimpleNamespace(instance=SimpleNamespace(send_progress_text=lambda text, node: shown.append(text)))
    modules["comfy"] = SimpleNamespace(**{name: modules[f"comfy.{name}"] for name in parts})
    modules |= {"folder_paths": SimpleNamespace(models_dir=tmp_path), "server": SimpleNamespace(PromptServer=server)}
    for name, module in modules.items():
        monkeypatch.setitem(sys.modules, name, module)
    return shown


def model_with(shift):
    return SimpleNamespace(get_model_object=lambda name: CONST(shift))


def sampled(sampler, sigmas, shift=3.0, cfg=4.0, **extra):
    denoiser = Denoiser(CONST(shift), cfg)
    return sampler.sampler_function(denoiser, noise(2, 3, 4, 4), sigmas, extra_args=extra), denoiser.sigmas


def test_the_sampler_node_reads_the_shift_and_follows_the_rule_for_few_steps(host):
    _, sigmas = sampled(*SAMPLER.build(model_with(8.0), 4, node_id=1), shift=8.0)
    assert sigmas == pytest.approx(es.k_sigmas(4, flow=True, shift=8.0, guidance=4.0)[:-1].tolist())
    sampler, offered = SAMPLER.build(model_with(1.0), 4, node_id=1)
    result, sigmas = sampled(sampler, offered, shift=1.0, cfg=1.0)
    assert (sigmas, "distilled" in host[-1]) == ([1, 0.75, 0.5, 0.25], True)
    torch.testing.assert_close(result, sample_euler(Denoiser(CONST(1.0), 1.0), noise(2, 3, 4, 4), offered))
    assert sampled(sampler, torch.tensor([1, 0.875, 0.5, 0]))[1] == [1, 0.875, 0.5]


def test_a_calibration_is_saved_listed_and_run_and_keeps_a_masked_region(host, always_keep):
    for _ in range(2):
        CALIBRATE.calibrate(model_with(3.0), [], [], {"samples": torch.zeros(2, 3, 4, 4)}, 4.0, "mine", 5, 4, node_id=1)
    assert SAMPLER.INPUT_TYPES()["required"]["calibration"] == (["none", "mine-2.json", "mine.json"],)
    mask = torch.tensor([0.0, 0.0, 1.0, 1.0])
    result, _ = sampled(*SAMPLER.build(model_with(3.0), 5, 1.0, "mine.json", node_id=1), denoise_mask=mask)
    assert (host[-1].startswith("Ran the fitted plan"), rms(result[..., :2])) == (True, 0)
    stock = sys.modules["comfy.samplers"].KSAMPLER(sample_euler)
    _, sigmas = sampled(*FORECAST.build(stock, 3.0, "mine.json", 1), simple_sigmas(CONST(3.0), "simple", 24))
    assert (len(sigmas), "derived from the profile" in host[-1]) == (8, True)


@pytest.mark.parametrize("name", ["../outside", "/absolute", "a\\b", "..", "C:x", ""])
def test_no_typed_name_leaves_the_folder(host, name, tmp_path):
    toy_calibration().save(tmp_path / "outside.json")
    with pytest.raises(ValueError, match="name"):
        CALIBRATE.calibrate(model_with(3.0), [], [], {}, 4.0, name)
    with pytest.raises(ValueError, match="no calibration named"):
        SAMPLER.build(model_with(3.0), 5, 1.0, f"{name}.json")


@pytest.mark.parametrize("sampler", [sample_euler, sample_heun])
@pytest.mark.parametrize("flow", [False, True])
def test_k_forecast_is_nearer_than_fewer_steps(sampler, flow):
    model, calls = mixture(es.FlowMatching() if flow else es.EDM(), "x0", std=0.6), []
    sigmas, fewer = (
        es.k_sigmas(steps, flow=flow, grid="simple") for steps in (36, 12 if sampler is sample_euler else 6)
    )
    x = noise(8, 3, 4, 4) * sigmas[0]
    own, start = sampler(model, x, sigmas), x.clone()
    assert torch.equal(es.k_forecast(sampler, 1, flow=flow)(model, x, sigmas), own)
    ours = es.k_forecast(sampler, 3, flow=flow)(lambda *args: calls.append(1) or model(*args), x, sigmas)
    assert (len(calls), torch.equal(x, start)) == (12, True)
    assert rms(ours - own) < 0.6 * rms(sampler(model, x, fewer) - own)


def test_the_hosts_seed_and_kind_are_read():
    sampler, sigmas = SimpleNamespace(sampler_function=es.k_sampler("Euler a")), es.k_sigmas(12, flow=True)
    first, again, other = (sampled(sampler, sigmas, seed=seed)[0] for seed in (1, 1, 5))
    assert (torch.equal(first, again), torch.equal(first, other)) == (True, False)
    assert torch.equal(
        first, sampled(SimpleNamespace(sampler_function=es.k_sampler("Euler a", flow=True)), sigmas, seed=1)[0]
    )


@pytest.mark.parametrize(
    ("model", "scale"),
    [
        (SimpleNamespace(inner_model=SimpleNamespace(cfg=1.0, cfg1=6.0, cfg2=1.5, nested=False)), 6),
        (SimpleNamespace(inner_model=SimpleNamespace(cfg=1.0, cfg1=3.0, cfg2=2.0, nested=True)), 6),
        (SimpleNamespace(p=SimpleNamespace(is_hr_pass=True, hr_cfg=3.0)), 3),
        (SimpleNamespace(p=SimpleNamespace(is_hr_pass=False, hr_cfg=3.0)), 7),
    ],
)
def test_the_scale_of_a_dual_guider_and_of_a_second_pass(model, scale):
    assert read_host(model, {"cond_scale": 7.0}, flow=False).guidance == scale


def test_rising_sigmas_invert():
    model, sigmas, sampler = es.toys.Gaussian(es.EDM(), "x0"), es.k_sigmas(40), es.k_sampler()
    picture = 0.3 + 0.5 * noise()
    assert rms(sampler(model, sampler(model, picture, sigmas.flip(0)), sigmas) - picture) < 0.01


def test_k_sigmas_follows_its_arguments_or_refuses_them():
    assert es.k_sigmas(10, grid="simple")[5] == pytest.approx(1.61, abs=0.01)
    assert es.k_sigmas(10, flow=True, latent_shape=(16, 128, 128))[5] > es.k_sigmas(10, flow=True)[5] + 0.2
    for options, cause in (
        ({"sigma_max": 80, "grid": "normal"}, "host's scheduler"),
        ({"sigma_max": 80, "calibration": toy_calibration()}, "reach 14.61"),
        ({"grid": "karras", "calibration": toy_calibration()}, "not both"),
    ):
        with pytest.raises(ValueError, match=cause):
            es.k_sigmas(10, **options)


@pytest.mark.parametrize("flow", [False, True])
@pytest.mark.parametrize("size", [4, 512])
@pytest.mark.parametrize("steps", [2, 3, 11, 28, 150])
def test_a_forecast_spends_all_of_its_calls_on_distinct_steps(flow, size, steps):
    plans, sigmas = [], es.k_sigmas(steps, flow=flow, grid="simple")
    for speedup in (1.05, 1.5, 2, 3, 7, 100):
        sampler = es.k_forecast(lambda model, x, sigmas: x, speedup, flow=flow, on_plan=plans.append)
        sampler(None, torch.zeros(1, 1, size, size), sigmas)
        assert (len(plans[-1].rows), len(plans[-1].calls), plans[-1].calls[0]) == (steps, math.ceil(steps / speedup), 0)


def test_a_sampler_that_returns_to_only_some_levels_gets_all_of_its_calls():
    def sampler(model, x, sigmas):
        for step, sigma in enumerate(sigmas[:-1]):
            for _ in range(2 if step < 8 else 1):
                model(x, sigma[None])
        return x

    calls = []
    es.k_forecast(sampler, 2)(lambda x, sigma: calls.append(sigma) or x, noise(), es.k_sigmas(30, grid="simple"))
    assert len(calls) == 15
