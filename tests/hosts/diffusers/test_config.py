"""What `from_config` inherits, refuses and stores."""

import json

import diffusers
import pytest
import torch
from support import SD, denoise, gaussian_for, noise

import expsamplers as es
from expsamplers.hosts.diffusers.stock import STOCK_CLASSES


def from_memory_and_disk(stock, folder):
    in_memory = es.ExpScheduler.from_config(dict(stock.config))
    stock.save_pretrained(folder)
    return in_memory, es.ExpScheduler.from_pretrained(folder)


def result(scheduler, steps=6):
    scheduler.set_timesteps(steps)
    return denoise(scheduler, gaussian_for(scheduler), noise())


@pytest.mark.parametrize("name", [name for name in STOCK_CLASSES if name != "DPMSolverSDEScheduler"])  # needs torchsde
def test_every_listed_class_converts_alike_from_memory_and_disk(name, tmp_path):
    stock = getattr(diffusers, name)()
    in_memory, from_disk = from_memory_and_disk(stock, tmp_path)
    assert torch.equal(result(in_memory), result(from_disk))
    assert in_memory.config.noise_schedule == {"Flo": "flow", "EDM": "edm"}.get(name[:3], "betas")
    if hasattr(stock, "alphas_cumprod"):
        torch.testing.assert_close(in_memory.alphas_cumprod, stock.alphas_cumprod)


def test_nothing_of_the_old_solver_leaks_in():
    stock = diffusers.DDIMScheduler(**SD, clip_sample=True, clip_sample_range=0.1, timestep_spacing="leading")
    karras = diffusers.UniPCMultistepScheduler(**SD, use_karras_sigmas=True, solver_order=3)
    for config in (stock.config, karras.config):
        assert torch.equal(result(es.ExpScheduler.from_config(config)), result(es.ExpScheduler(**SD)))


def test_a_flow_config_that_passed_through_another_class_is_still_a_flow(tmp_path):
    hopped = diffusers.DDIMScheduler.from_config(diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0).config)
    for scheduler in from_memory_and_disk(hopped, tmp_path):
        assert (scheduler.prediction, scheduler.schedule.shift) == ("flow", 3.0)


def test_an_ambiguous_config_asks_which_schedule_is_meant():
    config = {**SD, "shift": 1.0}
    with pytest.raises(ValueError, match="noise_schedule="):
        es.ExpScheduler.from_config(config)
    assert es.ExpScheduler.from_config(config, noise_schedule="flow").prediction == "flow"


@pytest.mark.parametrize(
    "name",
    [
        "LCM",
        "TCD",
        "CogVideoXDDIM",
        "CMStochasticIterative",
        "ScoreSdeVe",
        "IPNDM",
        "SCM",
        "DDPMWuerstchen",
        "FlowMatchLCM",
        "KarrasVe",
    ],
)
def test_a_config_for_another_kind_of_model_is_refused(name):
    with pytest.raises(ValueError, match=r"not supported|cannot tell"):
        es.ExpScheduler.from_config(getattr(diffusers, f"{name}Scheduler")().config)


@pytest.mark.parametrize(
    ("options", "error", "cause"),
    [
        ({"methd": "ddim"}, TypeError, "use method="),
        ({"use_karras_sigmas": True}, TypeError, "grid='karras'"),
        ({"method": "dpmpp_2n"}, ValueError, "nearest are dpmpp_2"),
        ({"method": "LCM Karras"}, ValueError, "consistency-distilled"),
        ({"method": "DPM adaptive"}, ValueError, "as it runs"),
        ({"grid": "karas"}, ValueError, "nearest are karras"),
        ({"method": "DPM++ 2M Karras", "grid": "beta"}, ValueError, "names the grid"),
        ({"prediction_type": "noise"}, ValueError, "prediction_type"),
        ({"beta_schedule": "quadratic"}, ValueError, "unknown beta schedule"),
        ({"trained_betas": [0.1, 2.0]}, ValueError, "between 0 and 1"),
        ({"seed": -1}, ValueError, "seed"),
        ({"denoise_final": "no"}, TypeError, "True or False"),
        ({"calibration": 5}, TypeError, "path of its file"),
        ({"guidance": "high"}, ValueError, "finite number"),
        ({"tuning": 1}, TypeError, "unknown scheduler option"),
        ({"latent_shape": 64}, TypeError, "shape of one sample"),
        ({"shift": 3.0}, ValueError, "no effect"),
    ],
)
def test_a_bad_option_is_refused_at_construction(options, error, cause):
    with pytest.raises(error, match=cause):
        es.ExpScheduler.from_config(diffusers.DDIMScheduler().config, **options)


@pytest.mark.parametrize(
    ("typed", "method", "grid"),
    [
        ("DPM++ 2M Karras", "dpmpp_2m", "karras"),
        ("dpm++ 3m sde EXPONENTIAL", "dpmpp_3m_sde", "logsnr"),
        ("Euler a", "euler_ancestral", None),
        ("euler", "euler", None),
        ("Euler SGM Uniform", "euler", "trailing"),
        ("uni_pc", "unipc_3", None),
        ("DPM2 Karras", "dpm_2", "karras"),
        ("DPM++ 2S a", "dpmpp_2s_ancestral", None),
        ("DPM++ SDE Karras", "dpmpp_sde", "karras"),
        ("DPM++ 2M SDE Heun Automatic", "dpmpp_2m_sde_heun", "logsnr"),
        ("DPM2 a KL Optimal", "dpm_2_ancestral", "kl_optimal"),
        ("k_lms", "lms", None),
        ("PLMS Automatic", "plms", "linspace"),
        ("DPM-Solver-2", "dpm_2", None),
        ("DPM-Solver++ Align Your Steps", "dpmpp_2m", "ays"),
    ],
)
def test_names_are_accepted_as_typed(typed, method, grid):
    config = es.ExpScheduler(method=typed).config
    assert (config.method, config.grid) == (method, grid)


def test_a_new_choice_of_solver_replaces_an_inherited_one():
    config = es.ExpScheduler(method="DPM++ 2M Karras").config
    assert es.ExpScheduler.from_config(config).config.method == "dpmpp_2m"
    assert es.ExpScheduler.from_config(config, method="heun").config.grid is None
    assert es.ExpUniPCScheduler.from_config(config).config.method == "unipc_2"
    assert es.ExpScheduler.from_config(es.ExpHeunScheduler().config).config.method is None


def test_every_option_survives_saving(tmp_path):
    options = {"method": "er_sde", "grid": "beta", "seed": 4, "denoise_final": False, "clamp_x0": 0.6}
    scheduler = es.ExpDEISScheduler(trained_betas=torch.linspace(0.001, 0.2, 50), integer_timesteps=True, **options)
    scheduler.save_pretrained(tmp_path)
    assert torch.equal(result(es.ExpDEISScheduler.from_pretrained(tmp_path)), result(scheduler))
    assert torch.equal(result(es.ExpScheduler.from_pretrained(tmp_path)), result(scheduler))


def test_a_config_from_a_newer_release_is_refused():
    config = json.loads(es.ExpScheduler().to_json_string()) | {"_expsamplers_version": 3}
    with pytest.raises(ValueError, match="upgrade"):
        es.ExpScheduler.from_config(config)
