"""The same numbers as diffusers, on the same timesteps."""

import diffusers
import numpy as np
import pytest
import torch
from support import SD, denoise, mixture, noise, seeded
from tiny_pipelines import BUILDERS, run

import expsamplers as es

STOCK = {
    "ddim": (diffusers.DDIMScheduler, {"clip_sample": False}),
    "dpmpp_2m": (diffusers.DPMSolverMultistepScheduler, {}),
    "res_multistep": (diffusers.DPMSolverMultistepScheduler, {"solver_type": "heun"}),
    "deis_2": (diffusers.DEISMultistepScheduler, {"lower_order_final": False}),
    "deis_3": (diffusers.DEISMultistepScheduler, {"lower_order_final": False, "solver_order": 3}),
    "unipc_2": (diffusers.UniPCMultistepScheduler, {}),
    "dpmpp_2m_sde": (diffusers.DPMSolverMultistepScheduler, {"algorithm_type": "sde-dpmsolver++"}),
    "ddpm": (diffusers.DDPMScheduler, {"clip_sample": False}),
}


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, atol=1e-4, rtol=0)


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction", "sample"])
@pytest.mark.parametrize("steps", [10, 25])
@pytest.mark.parametrize("method", STOCK)
def test_methods_match(method, steps, prediction):
    stock_class, options = STOCK[method]
    stock = stock_class(**SD, **options, prediction_type=prediction)
    stock.set_timesteps(steps)
    ours = es.ExpScheduler.from_config(stock.config, method=method, denoise_final="deis" not in method)
    ours.set_timesteps(timesteps=stock.timesteps)
    model, x = mixture(ours.schedule, ours.prediction), noise(4, 3, 4, 4)
    draws = [{"generator": seeded(3)} if es.METHODS[method].stochastic else {} for _ in range(2)]
    assert_close(denoise(ours, model, x, **draws[0]), denoise(stock, model, x, **draws[1]))


def test_dynamic_thresholding_matches():
    stock = diffusers.DPMSolverMultistepScheduler(thresholding=True, sample_max_value=2, dynamic_thresholding_ratio=0.9)
    stock.set_timesteps(10)
    ours = es.ExpScheduler.from_config(stock.config, method="dpmpp_2m")
    ours.set_timesteps(timesteps=stock.timesteps)
    model, x = es.toys.Gaussian(ours.schedule, std=1.5), noise()
    assert_close(denoise(ours, model, x), denoise(stock, model, x))


@pytest.mark.parametrize("sigmas", [None, np.linspace(1, 1 / 7, 7).tolist()])
@pytest.mark.parametrize(
    "config",
    [
        {"shift": 3.0},
        {"use_dynamic_shifting": True},
        {"use_dynamic_shifting": True, "time_shift_type": "linear"},
        {"use_dynamic_shifting": True, "shift_terminal": 0.02},
        {"shift": 2.0, "invert_sigmas": True},
    ],
    ids=str,
)
def test_flow_schedules_match(config, sigmas):
    stock = diffusers.FlowMatchEulerDiscreteScheduler(**config)
    ours = es.ExpScheduler.from_config(stock.config, method="ddim", grid=None if sigmas else "linspace")
    for scheduler in (stock, ours):
        scheduler.set_timesteps(7, sigmas=sigmas, mu=0.8)
    torch.testing.assert_close(ours.timesteps, stock.timesteps, atol=1e-3, rtol=0)
    assert_close(ours.sigmas, stock.sigmas)

    def model(x, t):
        return torch.sin(x + t / 500)

    assert_close(denoise(ours, model, noise()), denoise(stock, model, noise()))


@pytest.mark.parametrize("prediction", ["epsilon", "v_prediction"])
def test_edm_preconditioning_matches(prediction):
    stock = diffusers.EDMEulerScheduler(prediction_type=prediction)
    ours = es.ExpScheduler.from_config(stock.config, method="ddim", grid="karras")
    for scheduler in (stock, ours):
        scheduler.set_timesteps(12)
    assert_close(ours.timesteps, stock.timesteps)
    model, x = mixture(ours.schedule, ours.prediction), noise(4, 3, 4, 4)
    assert_close(denoise(ours, model, x), denoise(stock, model, x * np.hypot(80, 0.5)))


@pytest.mark.parametrize("betas", [{}, SD, {"beta_schedule": "squaredcos_cap_v2"}, {"trained_betas": [0.01] * 1000}])
@pytest.mark.parametrize("zero_snr", [False, True])
def test_training_helpers_match(betas, zero_snr):
    stock = diffusers.DDIMScheduler(**betas, rescale_betas_zero_snr=zero_snr, prediction_type="v_prediction")
    ours = es.ExpScheduler.from_config(stock.config)
    x, z, t = noise(3, 2), noise(3, 2, seed=1), torch.tensor([0, 417, 999])
    assert_close(ours.alphas_cumprod, stock.alphas_cumprod)
    assert_close(ours.add_noise(x, z, t), stock.add_noise(x, z, t))
    assert_close(ours.get_velocity(x, z, t), stock.get_velocity(x, z, t))


@pytest.mark.parametrize(
    ("grid", "options"),
    [
        ("linspace", {"timestep_spacing": "linspace"}),
        ("leading", {"timestep_spacing": "leading", "steps_offset": 1}),
        ("trailing", {"timestep_spacing": "trailing"}),
        ("karras", {"use_karras_sigmas": True}),
        ("logsnr", {"use_exponential_sigmas": True}),
    ],
)
def test_grids_match_stock_eulers(grid, options):
    stock = diffusers.EulerDiscreteScheduler(**SD, **options)
    ours = es.ExpScheduler.from_config(stock.config, grid=grid)
    for scheduler in (stock, ours):
        scheduler.set_timesteps(20)
    torch.testing.assert_close(ours.timesteps, stock.timesteps, atol=0.01, rtol=0)
    torch.testing.assert_close(ours.sigmas, stock.sigmas, atol=0, rtol=1e-3)


def test_plms_matches_pndm():
    stock = diffusers.PNDMScheduler(**SD, skip_prk_steps=True, set_alpha_to_one=True)
    stock.set_timesteps(10)
    schedule, x, states = es.ExpScheduler(**SD).schedule, noise(4, 3, 4, 4), []
    times = np.arange(900.0, -1, -100)
    es.sample(
        mixture(schedule),
        x,
        schedule=schedule,
        steps=11,
        method="plms",
        grid=lambda *_: np.linspace(900, 0, 11),
        callback=states.append,
    )
    assert [step.level.t for step in states[:-1]] == pytest.approx(stock.timesteps[1:].tolist())
    assert_close(states[-2].x, denoise(stock, mixture(schedule), x, stock.timesteps[: len(times)]))


@pytest.mark.parametrize(("name", "table"), [("sd", "StableDiffusionSigmas"), ("sdxl", "StableDiffusionXLSigmas")])
def test_align_your_steps_gives_each_model_its_published_grid(name, table):
    pipe, call = BUILDERS[name]()
    scheduler = es.attach(pipe, grid="Align Your Steps")
    run(pipe, call, num_inference_steps=10)
    assert scheduler.sigmas.tolist() == pytest.approx(diffusers.schedulers.AysSchedules[table], rel=0.01)
