"""A swap may change the error, never what a call means."""

import gc
import itertools
import weakref

import diffusers
import pytest
import stress
import torch
from support import SD, denoise, gaussian_for, noise, rms, watched
from tiny_pipelines import BUILDERS, run

import expsamplers as es
from expsamplers.planning.planner import Solver, choose_plan
from expsamplers.runtime.trial import Trial

EDITORS = ["sd_img2img", "sd_inpaint", "sdxl_img2img", "sdxl_inpaint", "sd3_img2img", "flux_inpaint", "wan_video2video"]
TURBO = SD | {"timestep_spacing": "trailing"}


def by_config(pipe, **options):
    pipe.scheduler = es.ExpScheduler.from_config(pipe.scheduler.config, **options)


def told(pipe, call, **overrides):
    """The timesteps that the scheduler's steps were given."""
    with watched(pipe.scheduler) as timesteps:
        run(pipe, call, **overrides)
    return timesteps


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


@pytest.mark.parametrize("method", [None, "ddim"])
@pytest.mark.parametrize("steps", [1, 2, 4, 8])
def test_a_few_step_student_is_reproduced_exactly(steps, method):
    stock = diffusers.EulerDiscreteScheduler(**TURBO)
    stock.set_timesteps(steps)
    scheduler = es.ExpScheduler.from_config(stock.config, method=method)
    schedule, teacher, trained = scheduler.schedule, gaussian_for(scheduler), stock.timesteps.tolist()
    levels = [*schedule.levels(trained), schedule.clean]

    def student(x, t):
        """The ε with which one first-order step lands on the teacher's path. It knows no other timesteps."""
        start, end = levels[trained.index(t)], levels[trained.index(t) + 1]
        return (teacher.solution(x, start, end) / end.alpha - x / start.alpha) / (end.ratio - start.ratio)

    scheduler.set_timesteps(steps)
    x = noise(dtype=torch.float64)
    assert rms(denoise(scheduler, student, x) - teacher.solution(x, levels[0], schedule.clean)) < 1e-10


@pytest.mark.parametrize(
    ("options", "steps", "is_first_order"),
    [(TURBO, 9, False), (TURBO | {"distilled": False}, 4, False), (SD | {"distilled": True}, 12, True), (SD, 4, False)],
)
def test_what_counts_as_distilled(options, steps, is_first_order):
    scheduler = es.ExpScheduler.from_config(options | {"distilled": None}, distilled=options.get("distilled"))
    scheduler.set_timesteps(steps)
    assert (scheduler.plan.depth == 1) == is_first_order == ("distilled" in scheduler.plan.reason)


def schnell(pipe, call):
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler()
    call["num_inference_steps"] = 4


def mean_flow(pipe, call):
    pipe.transformer.register_to_config(use_meanflow=True)
    call["num_inference_steps"] = 12


def renoising(pipe, call):
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, stochastic_sampling=True)


@pytest.mark.parametrize(
    ("name", "distil"),
    [
        ("flux", schnell),
        ("flux", mean_flow),
        ("sd3", renoising),
        ("sd3", lambda pipe, call: call.update(guidance_scale=0, num_inference_steps=4)),
        ("z_image", lambda pipe, call: call.update(num_inference_steps=9)),
    ],
)
def test_a_distilled_flow_gives_stocks_picture(name, distil):
    pipe, call = BUILDERS[name]()
    distil(pipe, call)
    torch.manual_seed(0)
    expected = run(pipe, call)
    es.attach(pipe)
    torch.manual_seed(0)
    torch.testing.assert_close(run(pipe, call), expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(("name", "scale"), [("flux", 3.5), ("z_image", 4.0), ("sd3", 7.0)])
def test_an_ordinary_flow_is_extrapolated(name, scale):
    pipe, call = BUILDERS[name]()
    es.attach(pipe)
    run(
        pipe,
        call | ({"negative_prompt_embeds": call["prompt_embeds"]} if name == "z_image" else {}),
        guidance_scale=scale,
    )
    assert pipe.scheduler.plan.depth > 1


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
        assert outcome.error < 0.05 or (schedule, method) != ("flow", "dpmpp_2m")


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
    ("name", "overrides", "scale"),
    [
        ("sd", {"guidance_scale": 6}, 6),
        ("sd", {"guidance_scale": 0}, 1),
        ("sdxl_modular", {}, 7.5),
        ("pixart", {}, 4.5),
        ("dit", {"guidance_scale": 3}, 3),
        ("ddpm", {}, 1),
        ("flux", {"guidance_scale": 3.5, "true_cfg_scale": 4}, 1),
        ("qwen_image", {}, 4),
        ("z_image", {"guidance_scale": 3, "negative_prompt_embeds": [torch.zeros(5, 16)]}, 4),
    ],
)
def test_the_scale_that_stiffens_the_ode_reaches_the_request(name, overrides, scale):
    pipe, call = BUILDERS[name]()
    requests = []
    es.attach(pipe).trial = Trial(6, lambda request: requests.append(request) or choose_plan(request, Solver()))
    run(pipe, call, **overrides)
    assert requests[0].guidance == scale


@pytest.mark.parametrize(
    ("schedule", "method", "grid", "steps"), [("cosine", "plms", "linspace", 20), ("edm", "lms", "beta", 1000)]
)
def test_rounding_is_not_magnified_at_either_end(schedule, method, grid, steps):
    config = stress.CONFIGS[schedule]
    scheduler = es.ExpScheduler.from_config(config, method=method, grid=grid)
    assert stress.run(scheduler, config, steps, torch.bfloat16).error < 0.1
