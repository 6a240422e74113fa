"""A run that could be a distilled student's is the replaced scheduler's, which is safe for both kinds of model."""

import contextlib
import functools
from unittest import mock

import diffusers
import pytest
import torch
from support import SD, denoise, gaussian_for, noise, rms, seeded, told, toy_calibration
from tiny_pipelines import BUILDERS, run
from workloads import small
from workloads.networks import pack, unpack

import expsamplers as es
from expsamplers.hosts.diffusers.stock import STOCK_CLASSES

TURBO = SD | {"timestep_spacing": "trailing"}
UNGUIDED = {"guidance_scale": 1.0}
SHORT_CALLS = {
    **dict.fromkeys(["sd", "sdxl", "sd3", "wan"], UNGUIDED | {"num_inference_steps": 4}),
    "flux": {"num_inference_steps": 8, "guidance_scale": 3.5},
    "qwen_image": {"num_inference_steps": 8, "true_cfg_scale": 1.0},
    "z_image": {"num_inference_steps": 9},
    **dict.fromkeys(
        ["sd_img2img", "sd_inpaint", "sdxl_img2img", "sd3_img2img", "flux_inpaint", "wan_video2video"],
        UNGUIDED | {"num_inference_steps": 10, "strength": 0.35},
    ),
}


@contextlib.contextmanager
def answered_by(scheduler, model):
    """`step` gets the output of `model(x, t)`, and not that of the pipeline's random network."""
    step = scheduler.step

    @functools.wraps(step)
    def answered(_, timestep, sample, *args, **keywords):
        x = scheduler.scale_model_input(sample, timestep) if hasattr(scheduler, "scale_model_input") else sample
        return step(model(x, timestep), timestep, sample, *args, **keywords)

    with mock.patch.object(scheduler, "step", answered):
        yield


def student_of(schedule, prediction, trained):
    """The output with which one first-order step lands on a Gaussian teacher's path. It knows no other timesteps."""
    teacher, levels = es.toys.Gaussian(schedule), [*schedule.levels(trained), schedule.clean]

    def student(x, t):
        index = trained.index(pytest.approx(float(t), abs=1e-3))
        start, end = levels[index : index + 2]
        kept = end.sigma / start.sigma
        x0 = (teacher.solution(x, start, end) - kept * x) / (end.alpha - kept * start.alpha)
        epsilon = (x - start.alpha * x0) / start.sigma
        return (epsilon - x0 if prediction == "flow" else epsilon).to(x.dtype)

    return student


def trained_network(prediction):
    pipe = small.load(prediction, "latents")

    def model(x, t):
        pictures = unpack(x) if x.ndim == 3 else x[0].transpose(0, 1) if x.ndim == 5 else x
        output = pipe.model(pictures, t.view(1), torch.zeros(len(pictures), dtype=torch.long))
        return pack(output) if x.ndim == 3 else output.transpose(0, 1)[None] if x.ndim == 5 else output

    return model


def stock_and_ours(pipe, call, model):
    results = []
    for _ in range(2):
        with answered_by(pipe.scheduler, model):
            results.append(run(pipe, call))
        reason, _ = getattr(getattr(pipe.scheduler, "plan", None), "reason", None), es.attach(pipe)
    assert "distilled=False or a calibration" in reason
    return results


@pytest.mark.parametrize("name", SHORT_CALLS)
def test_a_student_gives_stocks_picture(name):
    pipe, call = BUILDERS[name]()
    presented, call = es.ExpScheduler.from_config(pipe.scheduler.config), call | SHORT_CALLS[name]
    if presented.prediction == "epsilon":
        pipe.scheduler = diffusers.EulerDiscreteScheduler(**TURBO)
    elif name.startswith("wan"):
        pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=5.0)
    student = student_of(presented.schedule, presented.prediction, told(pipe, call))
    stock, ours = stock_and_ours(pipe, call, student)
    assert rms(ours - stock) < 1e-4 * rms(stock)


@pytest.mark.parametrize("name", SHORT_CALLS)
def test_an_ordinary_network_gives_stocks_picture(name):
    pipe, call = BUILDERS[name]()
    model = trained_network(es.ExpScheduler.from_config(pipe.scheduler.config).prediction)
    stock, ours = stock_and_ours(pipe, call | SHORT_CALLS[name], model)
    assert rms(ours - stock) < 1e-4 * rms(stock)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in STOCK_CLASSES if not any(word in name for word in ("Inverse", "Flow", "SDE", "EDM"))),
        ("DPMSolverMultistepScheduler", {"use_karras_sigmas": True, "solver_order": 3}),
        ("DPMSolverMultistepScheduler", {"algorithm_type": "sde-dpmsolver++"}),
        ("EulerDiscreteScheduler", {"prediction_type": "v_prediction", "timestep_spacing": "trailing"}),
        ("DPMSolverSinglestepScheduler", {"algorithm_type": "sde-dpmsolver++"}),
        ("DPMSolverMultistepScheduler", {"thresholding": True, "sample_max_value": 1.5}),
        ("DDPMScheduler", {"clip_sample": True}),
        ("PNDMScheduler", {"skip_prk_steps": True}),
    ],
)
def test_each_stock_scheduler_is_imitated(name, options):
    pipe, call = BUILDERS["sdxl"]()
    pipe.scheduler = getattr(diffusers, name).from_config(SD | {"clip_sample": False} | options)
    call |= UNGUIDED | {"eta": 0.5, "num_inference_steps": 8}
    expected = run(pipe, call)
    es.attach(pipe)
    assert rms(run(pipe, call) - expected) < 2e-4 * rms(expected)


def test_a_learned_variance_and_dynamic_thresholding_are_kept():
    pipe, call = BUILDERS["deepfloyd_if"]()
    expected = run(pipe, call, guidance_scale=1.5)
    es.attach(pipe)
    assert rms(run(pipe, call, guidance_scale=1.5) - expected) < 2e-4 * rms(expected)


@pytest.mark.parametrize(("method", "tolerance"), [(None, 1e-6), ("ddim", 1e-10)])  # stock steps in float32
@pytest.mark.parametrize("steps", [1, 2, 4, 8])
def test_a_student_in_a_loop_of_ones_own_is_reproduced_exactly(steps, method, tolerance):
    stock = diffusers.EulerDiscreteScheduler(**TURBO)
    stock.set_timesteps(steps)
    scheduler = es.ExpScheduler.from_config(stock.config, method=method)
    schedule, x = scheduler.schedule, noise(dtype=torch.float64)
    scheduler.set_timesteps(steps)
    result = denoise(scheduler, student_of(schedule, "epsilon", stock.timesteps.tolist()), x)
    assert rms(result - gaussian_for(scheduler).solution(x, schedule.level(999), schedule.clean)) < tolerance


@pytest.mark.parametrize(
    ("name", "overrides", "options", "is_stocks"),
    [
        ("sd", {"guidance_scale": 2, "num_inference_steps": 9}, {}, True),
        ("sd", {"guidance_scale": 2.1, "num_inference_steps": 9}, {}, False),
        ("sd", {"guidance_scale": 2, "num_inference_steps": 10}, {}, False),
        ("sd", UNGUIDED, {"distilled": False}, False),
        ("sd", UNGUIDED, {"calibration": toy_calibration}, False),
        ("sd", UNGUIDED, {"guidance": 5}, False),
        ("sd_img2img", UNGUIDED | {"num_inference_steps": 20, "strength": 0.5}, {}, False),
        ("dit", UNGUIDED, {}, False),
        ("z_image", {"guidance_scale": 1.5, "negative_prompt_embeds": [torch.zeros(5, 16)]}, {}, False),
    ],
)
@pytest.mark.filterwarnings("ignore::expsamplers.UnusedCalibrationWarning")  # it is for another size
def test_each_part_of_the_rule_counts(name, overrides, options, is_stocks):
    pipe, call = BUILDERS[name]()
    es.attach(pipe, **{key: value() if callable(value) else value for key, value in options.items()})
    run(pipe, call, **overrides)
    assert ("distilled" in pipe.scheduler.plan.reason) == is_stocks


@pytest.mark.parametrize(("guidance", "is_stocks"), [(None, True), (1, True), (5, False)])
def test_a_trailing_config_counts_only_without_real_guidance(guidance, is_stocks):
    scheduler = es.ExpScheduler.from_config(diffusers.DPMSolverMultistepScheduler(**TURBO).config, guidance=guidance)
    scheduler.set_timesteps(8)
    assert ("DPMSolverMultistepScheduler" in scheduler.plan.reason) == is_stocks


def test_an_edit_in_a_loop_of_ones_own_is_judged_by_its_calls():
    results = []
    for scheduler in (
        stock := diffusers.DDIMScheduler(**TURBO, clip_sample=False),
        es.ExpScheduler.from_config(stock.config),
    ):
        scheduler.set_timesteps(20)
        timesteps = scheduler.timesteps[16:]
        if hasattr(scheduler, "set_begin_index"):
            scheduler.set_begin_index(16)
        x = scheduler.add_noise(noise(), noise(seed=1), timesteps[:1])
        results.append(denoise(scheduler, lambda x, t: x.sin(), x, timesteps))
    torch.testing.assert_close(*results, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("steps", [1, 4, 12])
def test_a_student_over_its_teachers_config_starts_at_the_top_and_is_first_order(steps):
    scheduler = es.ExpScheduler.from_config(diffusers.PNDMScheduler(**SD, skip_prk_steps=True).config, distilled=True)
    scheduler.set_timesteps(steps)
    assert (scheduler.timesteps[0], len(scheduler.timesteps), scheduler.plan.depth) == (999, steps, 1)


@pytest.mark.parametrize("options", [{}, {"distilled": True}])
def test_turbos_ancestral_noise_is_kept(options):
    stock, results = diffusers.EulerAncestralDiscreteScheduler(**TURBO), []
    for scheduler in (stock, es.ExpScheduler.from_config(stock.config, **options)):
        scheduler.set_timesteps(4)
        results.append(
            denoise(scheduler, lambda x, t: x.sin(), noise() * scheduler.init_noise_sigma, generator=seeded(1))
        )
    assert rms(results[0] - results[1]) < 1e-4 * rms(results[0])


def mean_flow(pipe):
    pipe.transformer.register_to_config(use_meanflow=True)


def declared(pipe):
    pipe.register_to_config(is_distilled=True)
    pipe._get_signature_keys = lambda _: (set(BUILDERS["sd3"]()[0].components), {"is_distilled"})  # as FLUX.2 has it


def named_so(pipe):
    pipe.__class__ = type("SomeTurboPipeline", (type(pipe),), {"__module__": "diffusers.pipelines"})


def renoising(pipe):
    pipe.scheduler = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0, stochastic_sampling=True)


@pytest.mark.parametrize("declare", [mean_flow, declared, named_so, renoising])
def test_what_a_checkpoint_declares_counts_at_any_steps_and_guidance(declare):
    pipe, call = BUILDERS["sd3"]()
    declare(pipe)
    torch.manual_seed(0)
    expected = run(pipe, call, num_inference_steps=12)
    es.attach(pipe)
    torch.manual_seed(0)
    torch.testing.assert_close(run(pipe, call, num_inference_steps=12), expected, atol=1e-4, rtol=1e-4)


def test_a_short_base_and_its_refiner_meet_although_only_one_is_guided():
    (base, call), (refiner, _) = BUILDERS["sdxl"](), BUILDERS["sdxl_img2img"]()
    es.attach(base), es.attach(refiner)
    latents = run(base, call, denoising_end=0.6, guidance_scale=1.0)
    stopped_at = base.scheduler.timesteps[base.scheduler.step_index]
    assert told(refiner, call, image=latents, denoising_start=0.6, guidance_scale=7.0)[0] == stopped_at
