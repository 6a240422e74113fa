"""`forecast`: the user's own picture, in fewer model calls."""

import copy
import inspect
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import diffusers
import peft
import pytest
import torch
from diffusers.models.unets.unet_2d_condition import UNet2DConditionOutput
from measures import mean_error
from scipy.stats import spearmanr
from support import SD, Operations, mixture, noise, rms, seeded, toy_calibration
from tiny_pipelines import BUILDERS, FORECAST_ONLY, UNUSUAL, ltx2, run
from workloads.settings import Setting
from workloads.user_runs import UserRun, results

import expsamplers as es
from expsamplers.calibration.metrics import image_errors
from expsamplers.hosts.diffusers.gates import networks_of
from expsamplers.hosts.diffusers.reading import read_run
from expsamplers.hosts.diffusers.stock import STOCK_CLASSES

SERVED = BUILDERS | FORECAST_ONLY | {name: UNUSUAL[name] for name in ("animatediff", "cogview4")}


def passes_of(*networks):
    passes = []
    for network in networks:
        network.register_forward_pre_hook(lambda *_: passes.append(1))
    return passes


def state_of(pipe):
    return type(pipe), [set(vars(each)) for each in (pipe.scheduler, *networks_of(pipe))]


@pytest.mark.parametrize("name", SERVED)
def test_each_pipeline_runs_its_networks_at_a_third_of_its_steps_and_is_left_as_it_was(name):
    pipe, call = SERVED[name]()
    call |= {"num_inference_steps": 18}
    passes = passes_of(*networks_of(pipe))
    own, own_passes, before = run(pipe, call), len(passes), state_of(pipe)
    with es.forecast(pipe, speedup=1) as handle:
        assert torch.equal(run(pipe, call), own)
        steps = handle.model_calls
        handle.speedup = 3
        passes.clear()
        assert run(pipe, call).isfinite().all()
        assert len(passes) * steps == own_passes * handle.model_calls
        assert 4 <= handle.model_calls <= math.ceil(steps / 3)
        assert handle.reason.startswith("the default forecast")
    assert state_of(pipe) == before


@pytest.mark.parametrize(
    ("name", "options"),
    [
        *((name, {}) for name in STOCK_CLASSES if not any(word in name for word in ("Inverse", "SDE", "MatchHeun"))),
        ("EulerDiscreteScheduler", {"prediction_type": "v_prediction", "use_karras_sigmas": True}),
        ("EDMEulerScheduler", {"prediction_type": "v_prediction"}),
        ("UniPCMultistepScheduler", {"prediction_type": "flow_prediction", "use_flow_sigmas": True}),
        ("CogVideoXDDIMScheduler", {"prediction_type": "v_prediction", "snr_shift_scale": 3.0}),
    ],
)
def test_a_schedulers_levels_and_outputs_are_read_rightly(name, options):
    """Told that x0 is 1 at every step, it must end on 1."""
    scheduler = getattr(diffusers, name).from_config(SD | {"clip_sample": False, "skip_prk_steps": True} | options)
    scheduler.set_timesteps(30)
    stock = read_run(scheduler, noise()).run
    assert stock.skipping_obstacle is None
    assert stock.adds_noise == any(word in name for word in ("Ancestral", "DDPM", "SASolver"))
    x = stock.levels[0].alpha + stock.levels[0].sigma * noise()
    for t, level, form in zip(scheduler.timesteps, stock.levels, stock.forms, strict=False):
        epsilon = (x - level.alpha) / level.sigma
        assert stock.adds_noise or rms(epsilon - noise()) < 0.25
        getattr(scheduler, "scale_model_input", lambda *_: None)(x, t)  # some warn without it
        x = scheduler.step(form.p + form.q * epsilon, t, x)[0]
    assert rms(x - 1) < 0.06


@pytest.mark.parametrize(
    ("kind", "scheduler", "steps", "strength", "share"),
    [
        ("epsilon", "Euler", 30, 1, 0.25),
        ("epsilon", "clipping DDIM", 30, 1, 0.5),
        ("epsilon", "DDPM", 30, 1, 0.5),
        ("epsilon", "Euler", 40, 0.6, 0.25),
        ("epsilon", "DPM++ 2M Karras", 30, 1, 0.7),
        ("epsilon", "DEIS-3", 20, 1, 0.7),
        ("epsilon", "LMS", 20, 1, 0.7),
        ("epsilon", "UniPC", 30, 1, 0.5),
        ("epsilon", "PNDM", 30, 1, 0.25),
        ("epsilon", "Euler a", 30, 1, 0.5),
        ("flow", "flow Euler", 30, 1, 0.5),
    ],
)
def test_on_a_trained_network_it_is_nearer_than_fewer_steps(kind, scheduler, steps, strength, share):
    user = UserRun(Setting("photos", kind, 2), scheduler, steps, strength)
    pipe, (call,) = user.pipeline(), user.calls(1, 16, for_test=False)
    own, fewer = (results(pipe, call, 900, each) for each in (steps, math.ceil(steps / 3)))
    with es.forecast(pipe, 3):
        assert mean_error(results(pipe, call, 900), own) < share * mean_error(fewer, own)


def test_the_miss_ranks_the_pictures_and_is_zero_where_nothing_is_skipped():
    user = UserRun(Setting("latents", "wan", 5, 2), "UniPC", 30)
    pipe, (call,) = user.pipeline(), user.calls(1, 20, for_test=False)
    with es.forecast(pipe, 1) as handle:
        own = results(pipe, call, 900)
    assert handle.miss == (0,) * 20
    with es.forecast(pipe, 3) as handle:
        distances = image_errors(results(pipe, call, 900), own)
    assert spearmanr(handle.miss, distances).statistic > 0.6


@pytest.mark.parametrize("name", ["HeunDiscreteScheduler", "KDPM2DiscreteScheduler"])
def test_the_budget_counts_the_steps_that_were_asked_for(name):
    pipe, call = BUILDERS["sd"]()
    pipe.scheduler = getattr(diffusers, name).from_config(pipe.scheduler.config)
    with es.forecast(pipe, 3) as handle:
        run(pipe, call, num_inference_steps=18)
    assert handle.model_calls == 6


def test_real_steps_call_the_model():
    pipe, call = BUILDERS["flux"]()
    with es.forecast(pipe, 5) as plain:
        run(pipe, call, num_inference_steps=30)
    with es.forecast(pipe, 5, real_steps=[11, 12, -2]) as handle:
        run(pipe, call, num_inference_steps=30)
    assert set(handle.plan.calls) == {*plain.plan.calls, 11, 12, 28} != set(plain.plan.calls)


def test_ltx2s_video_and_sound_each_have_their_own_history():
    pipe, call = ltx2()
    own, fewer = (pipe(**call, num_inference_steps=steps, generator=seeded(0)) for steps in (30, 10))
    with es.forecast(pipe, 1) as handle:
        same = pipe(**call, num_inference_steps=30, generator=seeded(0))
        handle.speedup = 3
        ours = pipe(**call, num_inference_steps=30, generator=seeded(0))
    assert (handle.model_calls, len(handle.miss)) == (10, 1)
    for part in (0, 1):
        assert torch.equal(same[part], own[part])
        assert rms(ours[part] - own[part]) < 0.5 * rms(fewer[part] - own[part])


@pytest.mark.parametrize("view_batch_size", [1, 2])
@pytest.mark.parametrize("scheduler", ["DDIMScheduler", "DPMSolverMultistepScheduler"])
def test_each_view_of_a_panorama_has_its_own_history(scheduler, view_batch_size):
    pipe, call = UNUSUAL["panorama"]()
    pipe.scheduler = getattr(diffusers, scheduler).from_config(pipe.scheduler.config)
    model = mixture(es.ExpScheduler(**SD).schedule, shape=(4, 8, 8), std=0.6)
    pipe.unet.forward = lambda sample, timestep, **_: UNet2DConditionOutput(model(sample, timestep))
    call |= {"view_batch_size": view_batch_size, "num_inference_steps": 30}
    own, fewer = run(pipe, call), run(pipe, call, num_inference_steps=10)
    with es.forecast(pipe, 3) as handle:
        assert rms(run(pipe, call) - own) < 0.5 * rms(fewer - own)
    assert (handle.model_calls, len(handle.miss)) == (10, 1)


def test_a_control_window_keeps_its_steps_and_its_edge_gets_a_call():
    pipe, call = BUILDERS["sd_controlnet"]()
    pipe.scheduler, seen = diffusers.DDIMScheduler.from_config(pipe.scheduler.config), []
    pipe.controlnet.register_forward_pre_hook(
        lambda _, args, keywords: seen.append((int(args[1]), keywords["conditioning_scale"])), with_kwargs=True
    )
    with es.forecast(pipe, 3) as handle:
        run(pipe, call, num_inference_steps=30, control_guidance_end=0.5)
    assert next(t for t, scale in seen if not scale) == pipe.scheduler.timesteps[15]
    assert len(seen) == handle.model_calls <= 10
    assert [t for t, _ in seen] == [pipe.scheduler.timesteps[step] for step in handle.plan.calls]


def test_both_of_wans_experts_are_skipped():
    pipe, call = BUILDERS["wan"]()
    pipe.transformer_2 = copy.deepcopy(pipe.transformer)
    pipe.register_to_config(boundary_ratio=0.8)
    first, second = passes_of(pipe.transformer), passes_of(pipe.transformer_2)
    with es.forecast(pipe, 3):
        run(pipe, call, num_inference_steps=30)
    assert (len(first) + len(second), len(second) >= 4) == (2 * 10, True)


def test_callbacks_see_every_step_and_an_interrupt_or_an_error_leaves_nothing_behind():
    pipe, call = BUILDERS["sd"]()
    call |= {"num_inference_steps": 20}
    handle, seen = es.forecast(pipe, 4), []
    expected, before = run(pipe, call), state_of(pipe)

    def interrupt(pipe, index, timestep, tensors):
        seen.append(index)
        pipe._interrupt = index == 8
        return tensors

    run(pipe, call, callback_on_step_end=interrupt)
    assert (seen, handle.model_calls < 5) == (list(range(9)), True)
    with pytest.raises(ZeroDivisionError):
        run(pipe, call, callback_on_step_end=lambda pipe, index, *_: {} if index < 8 else 1 / 0)
    assert state_of(pipe) == before
    assert torch.equal(run(pipe, call), expected)


def compiled(pipe):
    pipe.unet = torch.compile(pipe.unet, backend="eager")


def compiled_in_place(pipe):
    pipe.unet.compile(backend="eager")


def offloaded(pipe):
    from accelerate import cpu_offload

    cpu_offload(pipe.unet, execution_device=torch.device("cpu"))


def with_lora(pipe):
    peft.inject_adapter_in_model(peft.LoraConfig(r=2, target_modules=["to_q"]), pipe.unet)


@pytest.mark.parametrize("change", [compiled, compiled_in_place, offloaded, with_lora])
def test_the_network_may_be_wrapped_after_the_forecast_began(change):
    pipe, call = BUILDERS["ddpm"]()
    call |= {"num_inference_steps": 12}
    handle = es.forecast(pipe, 3)
    expected = run(pipe, call)
    change(pipe)
    before = dict(vars(pipe.unet))
    torch.testing.assert_close(run(pipe, call), expected)
    assert handle.model_calls == 4
    assert vars(pipe.unet).get("_compiled_call_impl") is before.get("_compiled_call_impl")


def test_a_pipeline_made_by_from_pipe_is_independent_and_it_saves_under_its_own_name(tmp_path):
    (pipe, call), (plain, edit) = BUILDERS["sd"](), BUILDERS["sd_img2img"]()
    signature, edit = inspect.signature(pipe.__call__), edit | {"num_inference_steps": 20}
    es.forecast(pipe, 3)
    run(pipe, call)
    editor = diffusers.AutoPipelineForImage2Image.from_pipe(pipe)
    assert torch.equal(run(editor, edit), run(plain, edit))
    with es.forecast(editor, 2) as handle:
        run(editor, edit)
    assert (handle.model_calls, inspect.signature(pipe.__call__)) == (7, signature)
    pipe.save_pretrained(tmp_path)
    assert '"StableDiffusionPipeline"' in (tmp_path / "model_index.json").read_text()


@pytest.mark.parametrize("shares_scheduler", [False, True])
def test_concurrent_requests_are_right_or_refused(shares_scheduler):
    pipe, call = BUILDERS["sd"]()
    call |= {"num_inference_steps": 12}
    other = pipe if shares_scheduler else type(pipe).from_pipe(pipe, scheduler=copy.deepcopy(pipe.scheduler))
    es.forecast(pipe, 3), es.forecast(other, 3)
    expected, is_inside, is_done = [run(pipe, call, seed) for seed in (0, 1)], threading.Event(), threading.Event()

    def wait(pipe, index, timestep, tensors):
        if index == 6:
            is_inside.set()
            is_done.wait(60)
        return tensors

    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(run, pipe, call, 0, callback_on_step_end=wait)
        is_inside.wait(60)
        try:
            if shares_scheduler:
                with pytest.raises(RuntimeError, match="scheduler of its own"):
                    run(other, call, 1)
            else:
                assert torch.equal(run(other, call, 1), expected[1])
        finally:
            is_done.set()
        assert torch.equal(first.result(), expected[0])


def test_it_adds_no_read_from_the_device_and_keeps_few_predictions():
    pipe, call = BUILDERS["flux"]()
    reads = []
    for speedup in (1, 4):
        with es.forecast(pipe, speedup) as handle, Operations() as operations:
            run(pipe, call, num_inference_steps=60)
        reads.append(operations.reads)
    assert reads[1] <= reads[0] < 10
    assert handle.plan.depth <= 4


@pytest.mark.parametrize(
    ("name", "overrides", "scheduler"),
    [
        ("flux", {"num_inference_steps": 4}, None),
        ("sdxl", {"guidance_scale": 0}, None),
        ("wan", {"num_inference_steps": 4, "guidance_scale": 3}, None),
        ("sdxl", {"num_inference_steps": 8, "guidance_scale": 1}, "PNDMScheduler"),  # which makes 17 calls
        ("sd", {"num_inference_steps": 12}, "LCMScheduler"),
    ],
)
def test_a_few_step_model_has_nothing_to_skip(name, overrides, scheduler):
    pipe, call = BUILDERS[name]()
    if scheduler:
        pipe.scheduler = getattr(diffusers, scheduler).from_config(pipe.scheduler.config, skip_prk_steps=False)
    own = run(pipe, call, **overrides)
    with es.forecast(pipe, 3) as handle:
        assert torch.equal(run(pipe, call, **overrides), own)
    assert "nothing to skip" in handle.reason


def test_a_base_that_stops_early_keeps_to_its_share_of_the_calls():
    pipe, call = BUILDERS["sdxl"]()
    with es.forecast(pipe, 3) as handle:
        run(pipe, call, num_inference_steps=30, denoising_end=0.5)
    assert handle.model_calls == 5


def test_half_precision_stays_half():
    pipe, call = BUILDERS["wan"]()
    with es.forecast(pipe, 3):
        expected = run(pipe, call, num_inference_steps=15)
        pipe.transformer.to(torch.bfloat16)
        assert rms(run(pipe, call, num_inference_steps=15) - expected) < 0.05 * rms(expected)


@pytest.mark.parametrize(
    ("build", "options", "cause"),
    [
        (BUILDERS["sd"], {"real_steps": [1.5]}, "list of step numbers"),
        (UNUSUAL["ltx_condition"], {}, "LTXConditionPipeline steps each token"),
        (BUILDERS["sd"], {"speedup": 0.5}, "from 1 to 100"),
        (BUILDERS["sd"], {"speedup": math.nan}, "from 1 to 100"),
        (BUILDERS["flux"], {"calibration": toy_calibration}, "another noise schedule"),
    ],
)
def test_what_it_cannot_serve_is_refused_by_name(build, options, cause):
    with pytest.raises(ValueError, match=cause):
        es.forecast(build()[0], **{name: value() if callable(value) else value for name, value in options.items()})


def test_another_kind_of_scheduler_is_refused_by_name():
    pipe, _ = BUILDERS["sd"]()
    with es.forecast(pipe), pytest.raises(ValueError, match="use one of the two"):
        es.attach(pipe)
    es.attach(pipe)
    with pytest.raises(ValueError, match="use one of the two"):
        es.forecast(pipe)
    pipe.scheduler = diffusers.IPNDMScheduler()
    with pytest.raises(ValueError, match="IPNDMScheduler"):
        es.forecast(pipe)


def test_the_generators_draws_are_those_of_the_users_run():
    pipe, call = BUILDERS["ddpm"]()
    states = []
    for speedup in (1, 3):
        with es.forecast(pipe, speedup):
            run(pipe, call, generator=(generator := seeded(0)))
        states.append(generator.get_state())
    assert torch.equal(*states)
