"""A swap may change the error, never what a call means."""

import gc
import itertools
import weakref

import diffusers
import pytest
import stress
import torch
from support import SD, denoise, gaussian_for, noise, rms, told
from tiny_pipelines import BUILDERS, run

import expsamplers as es

EDITORS = ["sd_img2img", "sd_inpaint", "sdxl_img2img", "sdxl_inpaint", "sd3_img2img", "flux_inpaint", "wan_video2video"]


def by_config(pipe, **options):
    pipe.scheduler = es.ExpScheduler.from_config(pipe.scheduler.config, **options)


@pytest.mark.parametrize("swap", [es.attach, by_config])
@pytest.mark.parametrize("name", EDITORS)
def test_an_edit_starts_where_it_did_under_stock(name, swap):
    pipe, call = BUILDERS[name]()
    requests = [{"strength": strength, "num_inference_steps": steps} for strength, steps in ((0.2, 20), (0.55, 7))]
    expected = [told(pipe, call, **request) for request in requests]
    swap(pipe)
    for request, stock in zip(requests, expected, strict=True):
        ours = told(pipe, call, **request)
        assert ours[0] == pytest.approx(stock[0], abs=1)
        assert len(ours) == len(stock) - name.startswith("sd_")  # PNDM makes one call more than it is asked for


@pytest.mark.parametrize(
    "stock",
    [
        diffusers.DPMSolverMultistepScheduler.from_config(diffusers.PNDMScheduler(**SD).config, use_karras_sigmas=True),
        diffusers.HeunDiscreteScheduler(**SD),
        diffusers.DDIMScheduler(**SD, clip_sample=False),
    ],
    ids=lambda stock: type(stock).__name__,
)
def test_strength_follows_whichever_scheduler_was_replaced_also_after_saving(stock, tmp_path):
    pipe, call = BUILDERS["sd_img2img"]()
    pipe.scheduler, call = stock, call | {"strength": 0.3, "num_inference_steps": 20}
    expected = told(pipe, call)[0]
    es.ExpScheduler.from_config(stock.config, method="heun").save_pretrained(tmp_path)
    pipe.scheduler = es.ExpScheduler.from_pretrained(tmp_path)
    assert told(pipe, call)[0] == pytest.approx(expected, abs=0.1)


def test_a_scheduler_shared_through_from_pipe_serves_each_pipeline():
    (pipe, call), (_, edit) = BUILDERS["sd"](), BUILDERS["sd_img2img"]()
    es.attach(pipe)
    editor = diffusers.StableDiffusionImg2ImgPipeline.from_pipe(pipe)
    assert told(editor, edit, strength=0.3, num_inference_steps=20)[0] == 301
    fresh = es.ExpScheduler(**SD)
    fresh.set_timesteps(20)
    assert told(pipe, call, num_inference_steps=20) == fresh.timesteps.tolist()


def test_a_loop_of_ones_own_keeps_its_strength_too():
    scheduler = es.ExpScheduler.from_config(diffusers.DDIMScheduler(**SD, steps_offset=1).config)
    scheduler.set_timesteps(20)
    timesteps, model, image = scheduler.timesteps[14:], gaussian_for(scheduler), 0.3 + 0.5 * noise(1, 5000)
    scheduler.set_begin_index(14)
    stale = timesteps.tolist()
    x = scheduler.add_noise(image, noise(1, 5000, seed=1), timesteps[:1].repeat(1))
    assert timesteps[0] == 251
    with pytest.raises(ValueError, match="moved the timesteps"):
        scheduler.step(x, stale[0], x)
    exact = model.solution(x, scheduler.schedule.level(251), scheduler.schedule.clean)
    assert rms(denoise(scheduler, model, x, timesteps) - exact) < 0.01
    assert x.std() == pytest.approx(model.marginal(scheduler.schedule.level(251))[1], rel=0.03)


@pytest.mark.parametrize(("strength", "fraction"), [(0.5, 0.8), (0.9, 0.5), (0.35, 0.9)])
def test_an_img2img_base_hands_over_where_its_refiner_starts(strength, fraction):
    (base, call), (refiner, _) = BUILDERS["sdxl_img2img"](), BUILDERS["sdxl_img2img"]()
    call |= {"num_inference_steps": 20, "strength": strength}
    stock_start = told(base, call, denoising_end=fraction)[0]
    es.attach(base), by_config(refiner)
    assert told(base, call, denoising_end=fraction)[0] == stock_start
    stopped_at = base.scheduler.timesteps[base.scheduler.step_index]
    assert told(refiner, call, image=noise(1, 4, 8, 8), denoising_start=fraction, guidance_scale=2)[0] == stopped_at


@pytest.mark.parametrize("name", ["sd_img2img", "wan_video2video"])
def test_a_strength_that_leaves_no_step_says_so(name):
    pipe, call = BUILDERS[name]()
    es.attach(pipe)
    with pytest.raises(ValueError, match="strength"):
        run(pipe, call, strength=0.05)


@pytest.mark.parametrize(
    "change",
    [
        lambda scheduler, **values: scheduler.register_to_config(**values),
        lambda scheduler, **values: [setattr(scheduler.config, *item) for item in values.items()],
    ],
)
def test_the_next_run_follows_a_changed_config(change):
    scheduler, changed = es.ExpScheduler(**SD), {"rescale_betas_zero_snr": False}
    scheduler.register_to_config(**changed)
    scheduler.set_timesteps(5)
    change(scheduler, rescale_betas_zero_snr=True)
    change(scheduler, prediction_type="v_prediction", method="DPM++ 2M")
    fresh = es.ExpScheduler(**SD, rescale_betas_zero_snr=True, prediction_type="v_prediction", method="dpmpp_2m")
    results = []
    for each in (fresh, es.ExpScheduler.from_config(scheduler.config), scheduler):
        each.set_timesteps(20)
        results.append(denoise(each, gaussian_for(fresh), noise()))
    assert torch.equal(results[0], results[1])
    assert torch.equal(results[0], results[2])
    assert scheduler.alphas_cumprod[-1] == 0


@pytest.mark.parametrize("config", [{"shift": 3.0}, {"shift": 3.0, "use_dynamic_shifting": True}])
def test_an_explicit_shift_has_an_effect(config):
    middles = []
    for shift in (1.0, 2.0, 3.0, 5.0):
        scheduler = es.ExpScheduler.from_config(config, shift=shift)
        scheduler.set_timesteps(10, mu=1.0)
        middles.append(scheduler.timesteps[5])
    assert all(low + 5 < high for low, high in itertools.pairwise(middles))


@pytest.mark.parametrize("sigmas", [[1.0, 0.9, 0.5, 0.1], [1.0, 0.75, 0.5, 0.25]])
def test_a_users_sigmas_are_followed_whatever_the_grid(sigmas):
    pipe, call = BUILDERS["sd3"]()
    expected = told(pipe, call, sigmas=sigmas)
    es.attach(pipe, grid="karras")
    assert told(pipe, call, sigmas=sigmas) == pytest.approx(expected)


@pytest.mark.parametrize("method", [None, *es.METHODS])
@pytest.mark.parametrize("schedule", ["scaled_linear", "flow"])
def test_no_method_blows_up_on_the_long_last_step_of_a_grid_even_in_t(schedule, method):
    config = stress.CONFIGS[schedule]
    for grid in ("linspace", "leading"):
        scheduler = es.ExpScheduler.from_config(config, method=method, grid=grid)
        stochastic = method is not None and es.METHODS[method].stochastic
        outcome = stress.run(scheduler, config, 20, torch.float32, stochastic)
        assert outcome.spread < 1.2
        first_order = es.ExpScheduler.from_config(config, method="ddpm" if stochastic else "ddim", grid=grid)
        assert outcome.error < 1.5 * stress.run(first_order, config, 20, torch.float32, stochastic).error


@pytest.mark.parametrize("steps", [5, 20, 100])
def test_the_default_avoids_the_cosine_schedules_top_on_whole_timesteps_too(steps):
    scheduler = es.ExpScheduler(beta_schedule="squaredcos_cap_v2", integer_timesteps=True)
    scheduler.set_timesteps(steps)
    assert scheduler.sigmas[0] < 1000


@pytest.mark.parametrize("name", BUILDERS)
def test_attach_swaps_and_does_not_keep_the_pipeline_alive(name):
    pipe, call = BUILDERS[name]()
    scheduler = es.attach(pipe, method="unipc_2")
    assert pipe.scheduler is scheduler
    assert run(pipe, call).isfinite().all()
    assert scheduler.step_index == 6
    if name == "sd":
        reference = weakref.ref(pipe)
        del pipe
        gc.collect()
        assert reference() is None


@pytest.mark.parametrize(
    ("schedule", "method", "grid", "steps"), [("cosine", "plms", "linspace", 20), ("edm", "lms", "beta", 1000)]
)
def test_rounding_is_not_magnified_at_either_end(schedule, method, grid, steps):
    config = stress.CONFIGS[schedule]
    scheduler = es.ExpScheduler.from_config(config, method=method, grid=grid)
    assert stress.run(scheduler, config, steps, torch.bfloat16).error < 0.1
