"""Pipelines, trainers and servers that use a scheduler in ways of their own."""

import copy
import itertools
import pickle
import sys
import types
from concurrent.futures import ThreadPoolExecutor

import diffusers
import pytest
import survey_pipelines
import tiny_pipelines
import torch
from support import SD, denoise, gaussian_for, noise, rms
from tiny_pipelines import BUILDERS, UNUSUAL, run

import expsamplers as es


def test_every_pipeline_in_diffusers_is_tested_alike_or_refused():
    groups = survey_pipelines.sort(survey_pipelines.pipelines(), tiny_pipelines.tested_classes())
    assert groups["unknown"] == []
    assert len(groups["same usage"]) > 150
    assert survey_pipelines.sort({"New": {"sigmas"}}, [])["unknown"] == ["New (sigmas)"]


@pytest.mark.parametrize(("name", "cause"), [("latent_upscale", "Euler's scaling"), ("ltx_condition", "each token")])
def test_a_pipeline_that_cannot_work_is_refused_by_both_routes(name, cause):
    pipe, call = UNUSUAL[name]()
    stock = pipe.scheduler
    with pytest.raises(ValueError, match=f"{type(pipe).__name__} .*{cause}"):
        es.attach(pipe)
    assert pipe.scheduler is stock
    pipe.scheduler = es.ExpScheduler.from_config(stock.config)
    with pytest.raises(ValueError, match=cause):
        run(pipe, call)


@pytest.mark.parametrize("method", [None, "heun"])
def test_a_panorama_equals_the_untiled_picture_for_a_pointwise_model(method):
    pipe, call = UNUSUAL["panorama"]()
    scheduler = es.attach(pipe, method=method, guidance=7.5)
    model, x = gaussian_for(scheduler), noise(1, 4, 8, 16)
    pipe.unet.forward = lambda x, t, **_: types.SimpleNamespace(sample=model(x, t))
    tiled, whole = run(pipe, call, latents=x), scheduler.fork()
    whole.set_timesteps(6)
    torch.testing.assert_close(tiled, denoise(whole, model, x))


@pytest.mark.parametrize("name", ["cogview4", "animatediff"])
def test_first_order_matches_stock(name):
    pipe, call = UNUSUAL[name]()
    if name == "animatediff":
        pipe.scheduler = diffusers.DDIMScheduler(**SD, clip_sample=False, steps_offset=1)
        pipe.enable_free_init(num_iters=2)
    call["num_inference_steps"] = 5
    expected = run(pipe, call)
    es.attach(pipe, method="ddim", grid="leading")
    assert rms(run(pipe, call) - expected) < 1e-4 * rms(expected)


def test_a_pipeline_that_indexes_with_its_timesteps_gets_whole_ones():
    pipe, call = UNUSUAL["self_attention_guidance"]()
    es.attach(pipe)
    assert run(pipe, call).isfinite().all()
    assert pipe.scheduler.timesteps.dtype == torch.int64


def test_a_flow_whose_time_runs_from_0_to_1_matches_stock():
    stock = diffusers.FlowMatchEulerDiscreteScheduler(num_train_timesteps=1)
    ours = es.ExpScheduler.from_config(stock.config, method="euler")
    for scheduler in (stock, ours):
        scheduler.set_timesteps(sigmas=[1.0, 0.9, 0.6, 0.3, 0.02])
    torch.testing.assert_close(*(denoise(each, lambda x, t: (x + t).sin(), noise()) for each in (ours, stock)))


def restored(snapshot):
    def keep(scheduler):
        kept = snapshot(scheduler.__dict__)
        return lambda: scheduler.__dict__.update(kept) or scheduler

    return keep


def copied(duplicate):
    def keep(scheduler):
        kept = duplicate(scheduler)
        return lambda: copy.copy(kept)

    return keep


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("method", [None, "dpmpp_2m_sde"])
@pytest.mark.parametrize(
    "keep",
    [
        restored(dict),
        restored(copy.deepcopy),
        *map(copied, [copy.copy, copy.deepcopy, lambda x: pickle.loads(pickle.dumps(x))]),
    ],
)
def test_a_run_survives_every_way_of_copying_its_scheduler(keep, method, dtype):
    scheduler = es.attach(BUILDERS["sd"]()[0], method=method, seed=0) if method else es.ExpScheduler(**SD)
    scheduler.set_timesteps(12)
    timesteps, model = scheduler.timesteps, gaussian_for(scheduler)
    x = denoise(scheduler, model, noise(dtype=dtype), timesteps[:5])
    resume = keep(scheduler)
    expected = denoise(scheduler, model, x, timesteps[5:])
    for _ in range(2):
        assert torch.equal(denoise(resume(), model, x, timesteps[5:]), expected)


def test_two_threads_on_one_pipeline_get_the_right_latents_or_the_advice_to_fork():
    pipe, call = BUILDERS["sd"]()
    es.attach(pipe)
    pipe.unet.forward = lambda x, t, **_: (x.sin(),)
    expected = [run(pipe, call, seed) for seed in range(60)]

    def outcome(seed):
        try:
            return "right" if torch.equal(run(pipe, call, seed), expected[seed]) else "wrong"
        except RuntimeError as error:
            return "refused" if "fork()" in str(error) else repr(error)

    interval = sys.getswitchinterval()
    sys.setswitchinterval(1e-5)
    try:
        with ThreadPoolExecutor(2) as pool:
            assert set(pool.map(outcome, range(60))) <= {"right", "refused"}
            assert [pool.submit(outcome, seed).result() for seed in range(4)] == ["right"] * 4
    finally:
        sys.setswitchinterval(interval)


@pytest.mark.parametrize("form", [lambda t: t, torch.clone, float])
@pytest.mark.parametrize(("ahead", "other_ahead"), [(0, 0), (0, 2), (3, 3), (2, 3), (3, 1), (3, 6)])
def test_two_interleaved_runs_in_one_thread_are_right_or_get_the_advice_to_fork(ahead, other_ahead, form):
    def steps_of(scheduler, x):
        scheduler.set_timesteps(6)
        timesteps = scheduler.timesteps
        yield x
        for t in timesteps:
            yield (x := scheduler.step(x.sin(), form(t), x).prev_sample)

    scheduler, starts = es.ExpScheduler(**SD), (noise(), noise(seed=1))
    expected = [[*steps_of(scheduler.fork(), x)][-1] for x in starts]
    runs, states = [steps_of(scheduler, x) for x in starts], [[], []]
    for index in [0] * (1 + ahead) + [1] * (1 + other_ahead) + [0, 1] * 6:
        try:
            states[index] += itertools.islice(runs[index], 1)
        except RuntimeError as error:
            assert "fork()" in str(error)  # noqa: PT017
    finished = [index for index in (0, 1) if len(states[index]) == 7]
    assert len(finished) == 1 or (form is torch.clone and not finished)  # a copy's value is not read, so both may fail
    assert all(torch.equal(states[index][-1], expected[index]) for index in finished)


def test_a_different_timestep_for_each_sample_is_refused():
    scheduler, x = es.ExpScheduler(**SD), noise(3, 4)
    scheduler.set_timesteps(timesteps=[900, 500, 100])
    for timesteps in (scheduler.timesteps, torch.tensor([900, 500, 100])):
        with pytest.raises(ValueError, match="different timestep for each sample"):
            scheduler.step(x, timesteps, x)


def test_a_run_that_another_thread_replaced_cannot_go_on_but_one_may_be_handed_over():
    scheduler, x = es.ExpScheduler(**SD), noise()
    with ThreadPoolExecutor(1) as other:
        scheduler.set_timesteps(4)
        other.submit(denoise, scheduler, gaussian_for(scheduler), x).result()
        scheduler.set_timesteps(4)
        other.submit(scheduler.set_timesteps, 4).result()
    with pytest.raises(RuntimeError, match="fork"):
        scheduler.step(x, scheduler.timesteps[0], x)


@pytest.mark.parametrize("method", [None, "deis_2"])
def test_the_result_is_an_honest_pair(method):
    scheduler, x, output = es.ExpScheduler(**SD, method=method), noise(), noise(seed=1)
    scheduler.set_timesteps(9)
    level = scheduler.plan.levels[0]
    x0 = (x - level.sigma * output) / level.alpha
    result = scheduler.step(output, scheduler.timesteps[0], x, return_dict=False)
    x.zero_(), output.zero_()
    denoise(scheduler, lambda x, t: x.sin(), result[0], scheduler.timesteps[1:])
    torch.testing.assert_close(torch.stack(result), torch.stack([result[0], x0]))
    assert torch.equal(pickle.loads(pickle.dumps(result)).pred_original_sample, result[1])


@pytest.mark.parametrize(
    "options",
    [
        SD,
        {"beta_schedule": "sigmoid"},
        {"beta_schedule": "laplace"},
        {"beta_start": 0.0},
        {"rescale_betas_zero_snr": True},
    ],
    ids=str,
)
def test_a_trainer_gets_stocks_tables_and_noise(options):
    stock = diffusers.DDPMScheduler(**options)
    ours = es.ExpScheduler.from_config(stock.config)
    for name in ("betas", "alphas", "alphas_cumprod", "timesteps"):
        torch.testing.assert_close(getattr(ours, name), getattr(stock, name), atol=1e-5, rtol=1e-4)
    x, z, t = noise(4, 2), noise(4, 2, seed=1), torch.tensor([0, 417, 999, -1])
    torch.testing.assert_close(ours.add_noise(x, z, t), stock.add_noise(x, z, t), atol=1e-4, rtol=0)


@pytest.mark.parametrize("options", [{"shift": 3.0}, {"shift": 3.0, "use_dynamic_shifting": True}], ids=str)
def test_a_flow_trainer_gets_stocks_tables_and_noise(options):
    stock = diffusers.FlowMatchEulerDiscreteScheduler(**options)
    ours = es.ExpScheduler.from_config(stock.config)
    torch.testing.assert_close((ours.timesteps, ours.sigmas), (stock.timesteps, stock.sigmas))
    x, z, t = noise(3, 2), noise(3, 2, seed=1), stock.timesteps[[0, 417, 999]]
    torch.testing.assert_close(ours.scale_noise(x, t, z), stock.scale_noise(x, t, z))
    assert not hasattr(ours, "betas")


def test_an_assigned_table_becomes_the_schedule():
    scheduler, other = es.ExpScheduler(**SD), diffusers.DDPMScheduler()
    scheduler.alphas_cumprod = scheduler.alphas_cumprod.double()
    assert (scheduler.alphas_cumprod.dtype, scheduler.config.get("trained_betas")) == (torch.float64, None)
    scheduler.alphas_cumprod = other.alphas_cumprod
    scheduler.set_timesteps(timesteps=[500])
    assert scheduler.plan.levels[0].alpha ** 2 == pytest.approx(other.alphas_cumprod[500].item())


def test_what_step_cannot_do_is_an_error():
    with pytest.raises(ValueError, match="zero SNR"):
        es.ExpScheduler(rescale_betas_zero_snr=True).set_timesteps(10)
    with pytest.raises(ValueError, match="zero SNR"):
        es.attach(BUILDERS["sd"]()[0], rescale_betas_zero_snr=True)
    scheduler, x = es.ExpScheduler(shift=1.0), noise()
    scheduler.set_timesteps(3)
    with pytest.raises(ValueError, match="per_token_timesteps"):
        scheduler.step(x, scheduler.timesteps[0], x, per_token_timesteps=torch.ones(2, 4))


def test_a_copy_made_inside_a_call_lays_out_the_same_run():
    """LTX-2 steps its sound with one, on the timesteps of the original."""

    class TwoStreams:
        config = types.SimpleNamespace()
        scheduler = None

        def __call__(self, prompt, guidance_scale):
            sound = copy.deepcopy(self.scheduler)
            for each in (sound, self.scheduler):
                each.set_timesteps(4)
            return sound.plan, self.scheduler.plan

    pipe = TwoStreams()
    pipe.scheduler = es.ExpScheduler(shift=3.0)
    sound, picture = pipe("a fox", 1.0)
    assert (sound.levels, sound.rows, "distilled" in picture.reason) == (picture.levels, picture.rows, True)
    with pytest.raises(ValueError, match="several copies"):
        es.calibrate(UNUSUAL["panorama"]()[0], steps=5)
