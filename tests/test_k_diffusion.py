"""The parity table of docs/pipelines.md, against the real package. Run with `pytest -m k_diffusion`."""

import importlib
import importlib.util
import inspect
import sys
import types

import pytest
import torch
from support import mixture, noise, rms, seeded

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


def their_sample(k, name, model, x):
    generator = seeded(3)
    draws = {"noise_sampler": lambda *_: torch.randn(x.shape, generator=generator, dtype=x.dtype)}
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
        ("DPM++ 2M", "dpmpp_2m", STEPS),
        ("DPM++ 2M SDE", "dpmpp_2m_sde", STEPS),
        ("DPM++ 2S a", "dpmpp_2s_ancestral", 2 * STEPS - 1),
    ],
)
def test_a_sampler_equals_its_namesake(k, typed, name, calls):
    model, x = mixture(EDM, "x0"), noise(4, 3, 4, 4, dtype=torch.float64)
    assert rms(our_sample(typed, model, x, calls) - their_sample(k, name, model, x)) < 1e-13


def test_3m_sde_equals_its_namesake_with_the_second_difference_doubled(k):
    source = inspect.getsource(k.sampling.sample_dpmpp_3m_sde)
    assert source.count("phi_3 * d2") == 1
    exec(source.replace("phi_3 * d2", "2 * phi_3 * d2").replace("dpmpp_3m_sde", "doubled_sde"), vars(k.sampling))
    model, x = mixture(EDM, "x0"), noise(4, 3, 4, 4, dtype=torch.float64)
    ours = our_sample("DPM++ 3M SDE", model, x, STEPS)
    assert rms(ours - their_sample(k, "doubled_sde", model, x)) < 1e-13
    assert rms(ours - their_sample(k, "dpmpp_3m_sde", model, x)) > 1e-3
