"""The reader of a running call, and the table of families that it follows."""

import copy
import gc
import itertools
import types
import weakref

import diffusers
import numpy as np
import pytest
import survey_pipelines
import torch
from diffusers.callbacks import SDCFGCutoffCallback
from support import SD, denoise, gaussian_for, noise, rms, told, toy_calibration
from tiny_pipelines import BUILDERS, run

import expsamplers as es
from expsamplers.hosts.diffusers import families
from expsamplers.hosts.diffusers.calls import read_call
from expsamplers.hosts.diffusers.traits import traits_of
from expsamplers.runtime.trial import Trial
from expsamplers.solvers.planner import Solver, choose_plan


def request_of(pipe, call, **overrides):
    requests = []
    scheduler = es.attach(pipe, distilled=False)
    scheduler.trial = Trial(6, lambda request: requests.append(request) or choose_plan(request, Solver()))
    scheduler.on_step = (states := []).append
    run(pipe, call, **overrides)
    return requests[0], states[0]


def hollow(name, **parts):
    """A pipeline of that class, with only these attributes."""
    pipe = object.__new__(getattr(diffusers, name))
    vars(pipe).update(parts)
    return pipe


def test_the_table_agrees_with_diffusers_source():
    assert survey_pipelines.table_errors() == []


@pytest.mark.parametrize(
    ("name", "wrong", "complaint"),
    [
        ("Kandinsky3", families.Family(), "guides as FROM_ZERO_ABOVE_ONE"),
        ("ZImage", families.Family(), "guides as FROM_ZERO"),
        ("Flux", families.Family(), "guides as BY_TRUE_SCALE"),
        ("FluxFill", families.Family(), "guides as BY_INPUT"),
        ("Wan", families.Family(families.Guides.BY_INPUT), "guides as USUALLY"),
        ("Chroma", families.Family(time_format="float32"), "rounds its timesteps"),
        ("LTX2", families.Family(steps_copies=True), "needs its own sigmas"),
        ("LTX2", families.Family(keeps_sigmas=True), "steps copies"),
    ],
)
def test_the_survey_notices_a_wrong_record(name, wrong, complaint, monkeypatch):
    monkeypatch.setattr("survey_families.family_named", lambda _: wrong)
    (pipeline,) = (each for each in survey_pipelines.stepping_classes() if each.name == f"{name}Pipeline")
    assert [each for each in survey_pipelines.differences(pipeline) if each.startswith(complaint)]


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
    assert request_of(*BUILDERS[name](), **overrides)[0].guidance == scale


@pytest.mark.parametrize(
    ("name", "network", "arguments", "scale"),
    [
        ("Kandinsky3Pipeline", {}, {"guidance_scale": 3}, 4),
        ("Kandinsky3Pipeline", {}, {"guidance_scale": 0.5}, 1),
        ("ChromaInpaintPipeline", {}, {"guidance_scale": 7, "true_cfg_scale": 2}, 7),
        ("FluxFillPipeline", {}, {"guidance_scale": 30}, 1),
        ("StableDiffusionPipeline", {"time_cond_proj_dim": 8}, {"guidance_scale": 7}, 1),
        ("StableDiffusionPAGPipeline", {}, {"guidance_scale": 5, "pag_scale": 3}, 8),
        ("Ideogram4Pipeline", {}, {}, 7),
    ],
)
def test_each_way_of_stating_guidance_is_read(name, network, arguments, scale):
    assert read_call(hollow(name, unet=types.SimpleNamespace(config=network)), arguments).guidance == scale


def test_sigmas_that_also_step_a_sound_are_kept():
    assert read_call(hollow("FluxPipeline"), {}).makes_sigmas
    assert not read_call(hollow("LTX2Pipeline"), {}).makes_sigmas


@pytest.mark.parametrize(("name", "time_format"), [("FluxPipeline", "bfloat16"), ("WanPipeline", "float32")])
def test_only_some_flows_round_their_timesteps(name, time_format):
    assert (
        traits_of(hollow(name, transformer=types.SimpleNamespace(dtype=torch.bfloat16))).flow_time_format == time_format
    )


@pytest.mark.parametrize("name", BUILDERS)
def test_the_latents_size_is_known_before_the_first_step(name):
    request, state = request_of(*BUILDERS[name]())
    assert request.size == state[0].numel()


class CustomPipeline:
    def __init__(self, **options):
        self.scheduler = es.ExpScheduler(**(options or SD))

    def __call__(self, image=None, strength=0.8, guidance_scale=5.0):
        self.scheduler.set_timesteps(12)
        return self.scheduler.timesteps.tolist()


def test_a_strength_counts_only_with_something_to_edit():
    pipe = CustomPipeline()
    assert pipe() == pipe(strength=1.0) != pipe(noise())


def test_a_local_variable_has_no_effect():
    class WithLocals(CustomPipeline):
        def __call__(self, image=None, guidance_scale=5.0):
            strength, denoising_end, true_cfg_scale = 0.3, 0.5, 1.0  # noqa: F841
            self.scheduler.set_timesteps(12)
            return self.scheduler.plan

    pipe = CustomPipeline()
    pipe(strength=1.0)
    assert WithLocals()(noise()).rows == pipe.scheduler.plan.rows


@pytest.mark.parametrize("decorate", [torch.no_grad(), lambda call: call])
def test_a_users_even_sigmas_are_followed_in_a_custom_pipeline(decorate):
    class Flow(CustomPipeline):
        @decorate
        def __call__(self, sigmas):
            n_sigmas = len(sigmas)  # noqa: F841
            self.scheduler.set_timesteps(sigmas=sigmas)
            return self.scheduler.timesteps.tolist()

    assert Flow(shift=1.0)([1.0, 0.75, 0.5, 0.25]) == [1000, 750, 500, 250]


@pytest.mark.parametrize("name", ["flux", "flux_inpaint", "qwen_image", "z_image"])
def test_the_default_replaces_a_pipelines_sigmas_but_not_the_same_ones_from_its_user(name):
    pipe, call = BUILDERS[name]()
    call |= {"num_inference_steps": 16}
    stock = told(pipe, call)
    es.attach(pipe)
    ours = told(pipe, call)
    assert (len(ours), ours[0]) == (len(stock), pytest.approx(stock[0]))
    assert ours != pytest.approx(stock, abs=5)
    assert told(pipe, call, sigmas=np.linspace(1, 1 / 16, 16)) == pytest.approx(stock)
    es.attach(pipe, method="euler")
    assert told(pipe, call) == pytest.approx(stock)


def test_a_loop_of_ones_own_is_independent_of_earlier_calls():
    pipe, call = BUILDERS["sd"]()
    scheduler, plans = es.attach(pipe), []
    for scale in (12, 1):
        run(pipe, call, guidance_scale=scale)
        scheduler.set_timesteps(12)
        plans.append(scheduler.plan.rows)
    assert plans[0] == plans[1]


def test_the_locals_of_another_call_can_be_freed_or_kept():
    class Service:
        def __call__(self, scheduler):
            large = noise()
            reference = weakref.ref(large)
            scheduler.set_timesteps(3)
            del large
            gc.collect()
            is_freed, kept = reference() is None, locals()
            scheduler.set_timesteps(3)
            return is_freed, kept["scheduler"] is scheduler

    assert Service()(es.ExpScheduler()) == (True, True)


@pytest.mark.parametrize("calibration", [None, toy_calibration])
@pytest.mark.parametrize(("start", "end"), [(0.0, 0.5), (0.25, 0.72)])
def test_control_starts_and_stops_at_stocks_levels(start, end, calibration):
    pipe, call = BUILDERS["sd_controlnet"]()
    pipe.scheduler = diffusers.DDIMScheduler.from_config(pipe.scheduler.config)
    call |= {"num_inference_steps": 10, "control_guidance_start": start, "control_guidance_end": end}
    call |= {"image": torch.zeros(1, 3, 8, 8)}
    seen = []
    pipe.controlnet.register_forward_pre_hook(
        lambda _, args, keywords: seen.append((float(args[1]), keywords["conditioning_scale"])), with_kwargs=True
    )

    def switches():
        seen.clear()
        run(pipe, call)
        return [t for (_, before), (t, now) in itertools.pairwise(seen) if now != before]

    expected = switches()
    es.attach(pipe, **({"calibration": calibration(), "guidance": 1.0} if calibration else {}))
    assert switches() == expected != []
    assert ("derived" in pipe.scheduler.plan.reason) == bool(calibration)


@pytest.mark.parametrize(
    ("name", "arguments", "windows"),
    [
        ("StableDiffusion3Pipeline", {}, ()),
        ("StableDiffusion3Pipeline", {"skip_guidance_layers": [7]}, (0.01, 0.2)),
        ("Lumina2Pipeline", {"cfg_trunc_ratio": 0.25}, (0.25,)),
        ("StableDiffusionXLAdapterPipeline", {"adapter_conditioning_factor": 0.4}, (0.4,)),
        ("StableDiffusionControlNetPipeline", {"control_guidance_end": [0.3, 1.0, 0.6]}, (0.3, 0.6)),
        ("StableDiffusionPipeline", {"callback_on_step_end": SDCFGCutoffCallback(0.4)}, (0.4,)),
    ],
)
def test_other_windows_are_read(name, arguments, windows):
    assert read_call(hollow(name), arguments).windows == windows


def test_a_guiders_window_is_read():
    assert read_call(hollow("HunyuanImagePipeline", guider=diffusers.ClassifierFreeGuidance(stop=0.6)), {}).windows == (
        0.6,
    )


def test_wans_second_expert_has_its_own_scale_and_none_of_the_firsts_history():
    pipe, call = BUILDERS["wan"]()
    pipe.transformer_2 = copy.deepcopy(pipe.transformer)
    pipe.register_to_config(boundary_ratio=0.875)
    scheduler, rows = es.attach(pipe), []
    for second_scale in (1.5, 7.0):
        switch = sum(t >= 875 for t in told(pipe, call, num_inference_steps=10, guidance_scale_2=second_scale))
        rows.append(scheduler.plan.rows)
    assert [len(row.b) for row in rows[0][switch - 1 : switch + 2]] == [3, 1, 2]
    assert rows[0][:switch] == rows[1][:switch]
    assert rows[0][switch + 1] != rows[1][switch + 1]


@pytest.mark.parametrize("name", ["sd3", "flux", "wan"])
def test_the_calls_generator_gives_the_noise_where_the_pipeline_passes_none(name):
    pipe, call = BUILDERS[name]()
    es.attach(pipe, method="Euler a")
    assert torch.equal(run(pipe, call), run(pipe, call))


@pytest.mark.parametrize(
    "sigmas",
    [
        *(np.linspace(1, 1 / steps, steps) for steps in (12, 28, 50)),
        [1.0, 0.99, 0.989, 0.9, 0.5, 0.499, 0.3, 0.299, 0.1, 0.05],
        [1.0, 0.98, 0.96, 0.94, 0.92, 0.9, 0.88, 0.86, 0.84, 0.4],
        [1.0, 0.9, 0.8, 0.8, 0.6, 0.5, 0.55, 0.3, 0.2, 0.1],
        [1.0, 0.9, 0.8, 0.7, 0.6, 0.5, 0.4, 0.2, 0.0, 0.0],
    ],
)
@pytest.mark.parametrize("size", [16, 128])
def test_dictated_levels_are_no_worse_than_under_stock(sigmas, size):
    stock, errors = diffusers.FlowMatchEulerDiscreteScheduler(shift=3.0), []
    ours = es.ExpScheduler.from_config(stock.config, guidance=1.0, latent_shape=(4, size, size))
    model, x = gaussian_for(ours), noise()
    for scheduler in (stock, ours):
        scheduler.set_timesteps(sigmas=list(sigmas))
        errors.append(
            rms(denoise(scheduler, model, x) - model.solution(x, ours.schedule.level(1000), ours.schedule.clean))
        )
    assert errors[1] <= 1.001 * errors[0]


def test_more_of_a_pipelines_sigmas_give_less_error():
    scheduler, errors = es.ExpScheduler(shift=3.0, guidance=1.0), []
    model, x = gaussian_for(scheduler), noise()
    exact = model.solution(x, scheduler.schedule.level(1000), scheduler.schedule.clean)
    for steps in (12, 20, 28, 50):
        scheduler.set_timesteps(sigmas=np.linspace(1, 1 / steps, steps))
        errors.append(rms(denoise(scheduler, model, x) - exact))
    # The signed error passes through zero near 20 steps.
    assert errors[0] > 4 * max(errors[1:])
