"""The parity table of docs/pipelines.md, against the real package. Run with `pytest -m k_diffusion`."""

import importlib
import importlib.util
import inspect
import sys
import types

import pytest
import torch
from support import SD, mixture, noise, rms, seeded, toy_calibration

import expsamplers as es

pytestmark = pytest.mark.k_diffusion

EDM = es.EDM(0.03, 14.6)
STEPS = 20


@pytest.fixture(scope="module")
def k():
    """The package without its `__init__`, which imports its training tools, and without torchvision, which only
    its picture helpers use.
    """
    package = sys.modules["k_diffusion"] = importlib.util.module_from_spec(importlib.util.find_spec("k_diffusion"))
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "torchvision.transforms", types.SimpleNamespace(functional=None))
        importlib.import_module("k_diffusion.external")
    return package


def karras_sigmas():
    return torch.tensor([*es.GRIDS["karras"](EDM, STEPS), 0.0], dtype=torch.float64)


def independent_noise(x):
    generator = seeded(3)
    return lambda *_: torch.randn(x.shape, generator=generator, dtype=x.dtype)


def their_sample(k, name, model, x):
    draws = {"noise_sampler": independent_noise(x)}
    draws = draws if "sde" in name or "ancestral" in name else {}
    return getattr(k.sampling, f"sample_{name}")(model, x * 14.6, karras_sigmas(), disable=True, **draws)


def our_sample(typed, model, x, calls):
    return es.sample(
        model, x, schedule=EDM, steps=calls, method=f"{typed} Karras", prediction="x0", generator=seeded(3)
    )


@pytest.mark.parametrize(
    ("typed", "name", "calls"),
    [
        ("Euler", "euler", STEPS),
        ("Euler a", "euler_ancestral", STEPS),
        ("Heun", "heun", 2 * STEPS - 1),
        ("DPM2", "dpm_2", 2 * STEPS - 1),
        ("DPM2 a", "dpm_2_ancestral", 2 * STEPS - 1),
        ("LMS", "lms", STEPS),
        ("DPM++ 2M", "dpmpp_2m", STEPS),
        ("DPM++ 2M SDE", "dpmpp_2m_sde", STEPS),
        ("DPM++ 2S a", "dpmpp_2s_ancestral", 2 * STEPS - 1),
    ],
)
def test_a_sampler_equals_its_namesake(k, typed, name, calls):
    model, x = mixture(EDM, "x0"), noise(4, 3, 4, 4, dtype=torch.float64)
    expected, tolerance = their_sample(k, name, model, x), 1e-13
    assert rms(our_sample(typed, model, x, calls) - expected) < tolerance
    assert (
        rms(es.k_sampler(typed)(model, x * 14.6, karras_sigmas(), noise_sampler=independent_noise(x)) - expected)
        < tolerance
    )


def test_3m_sde_equals_its_namesake_with_the_second_difference_doubled(k):
    source = inspect.getsource(k.sampling.sample_dpmpp_3m_sde)
    assert source.count("phi_3 * d2") == 1
    exec(source.replace("phi_3 * d2", "2 * phi_3 * d2").replace("dpmpp_3m_sde", "doubled_sde"), vars(k.sampling))
    model, x = mixture(EDM, "x0"), noise(4, 3, 4, 4, dtype=torch.float64)
    ours = our_sample("DPM++ 3M SDE", model, x, STEPS)
    assert rms(ours - their_sample(k, "doubled_sde", model, x)) < 1e-13
    assert rms(ours - their_sample(k, "dpmpp_3m_sde", model, x)) > 1e-3


def test_dpmpp_sde_equals_its_namesake_on_one_brownian_path(k):
    """Theirs draws twice from the step's start, and ours once for each half. A half's noise decays by σ² after it."""
    model, x, halves = mixture(EDM, "x0"), noise(4, 3, 4, 4, dtype=torch.float64), []
    draw = independent_noise(x)

    def from_the_start(start, end):
        halves.append(draw())
        if len(halves) % 2:
            return halves[-1]
        kept = (end / start).sqrt()
        return (kept * halves[-2] + halves[-1]) / (1 + kept**2).sqrt()

    expected = k.sampling.sample_dpmpp_sde(model, x * 14.6, karras_sigmas(), disable=True, noise_sampler=from_the_start)
    assert rms(our_sample("DPM++ SDE", model, x, 2 * STEPS - 1) - expected) < 1e-12


@pytest.mark.parametrize(("name", "calls"), [("euler", STEPS), ("heun", 2 * STEPS - 1)])
def test_churn_is_karrass_algorithm(k, name, calls, monkeypatch):
    model, x = mixture(EDM, "x0"), noise(4, 3, 4, 4, dtype=torch.float64)
    monkeypatch.setattr(torch, "randn_like", torch.ones_like)
    expected = getattr(k.sampling, f"sample_{name}")(
        model, x * 14.6, karras_sigmas(), disable=True, s_churn=4, s_tmin=0.05, s_tmax=10
    )
    options = {"method": name, "grid": "karras", "churn": es.Churn(4, 0.05, 10), "noise_fn": torch.ones_like}
    assert rms(es.sample(model, x, schedule=EDM, steps=calls, prediction="x0", **options) - expected) < 1e-13


@pytest.mark.parametrize("name", ["heun", "dpmpp_2m", "dpmpp_2s_ancestral"])
@pytest.mark.parametrize("part", [slice(None), slice(4, 15)])
def test_its_denoiser_wrappers_arguments_callback_and_noise_sampler_work_as_there(k, name, part):
    scheduler = es.ExpScheduler(**SD)
    network = mixture(scheduler.schedule)
    denoiser = k.external.DiscreteEpsDDPMDenoiser(network, scheduler.alphas_cumprod, quantize=False)
    sigmas, x, records = karras_sigmas().float()[part], noise(4, 3, 4, 4), []
    for sampler in (getattr(k.sampling, f"sample_{name}"), es.k_sampler(name)):
        steps, intervals = [], []
        draws = {"noise_sampler": lambda *ends, seen=intervals: seen.append(ends) or x} if "ancestral" in name else {}
        result = sampler(denoiser, x * sigmas[0], sigmas, {"label": torch.arange(4)}, steps.append, True, **draws)
        records.append((result, steps, intervals))
    torch.testing.assert_close(*records, atol=2e-4, rtol=1e-4)


def test_a_calibration_made_on_timesteps_gives_the_same_picture_through_a_wrapper(k):
    scheduler, x = es.ExpScheduler(**SD), noise(4, 3, 4, 4)
    network = mixture(scheduler.schedule)
    denoiser = k.external.DiscreteEpsDDPMDenoiser(network, scheduler.alphas_cumprod, quantize=False)
    sigmas = es.k_sigmas(8, denoiser.sigma_min, denoiser.sigma_max, calibration=toy_calibration())
    result = es.k_sampler(calibration=toy_calibration())(denoiser, x * (1 + sigmas[0] ** 2).sqrt(), sigmas)
    assert (
        rms(result - es.sample(network, x, schedule=scheduler.schedule, steps=8, calibration=toy_calibration())) < 1e-3
    )
