"""What a k-diffusion host tells our sampler, and the sigmas that it is given."""

from types import SimpleNamespace

import pytest
import torch
from k_hosts import sampled
from support import noise, rms, toy_calibration

import expsamplers as es
from expsamplers.hosts.kdiffusion.host import read_host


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
