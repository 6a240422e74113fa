"""What only a CUDA device can show. Run with `pytest -m cuda`."""

import warnings
from contextlib import contextmanager, nullcontext
from itertools import pairwise

import pytest
import torch
from support import SD, denoise, noise, rms, toy_calibration
from tiny_pipelines import BUILDERS, run

import expsamplers as es

pytestmark = pytest.mark.cuda


def wobble(x, t):
    return torch.sin(x)


def ready(device="cuda", **options):
    if options.get("method") == "calibrated":
        options |= {"method": None, "calibration": toy_calibration()}
    scheduler = es.ExpScheduler(**SD, **options)
    scheduler.set_timesteps(8, device=device)
    return scheduler


@contextmanager
def no_syncs(mode="error"):
    torch.cuda.set_sync_debug_mode(mode)
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("method", [None, "calibrated", *es.METHODS])
def test_a_run_never_syncs(method):
    scheduler, x = ready(method=method, seed=0), noise(2, 3, 4, 4).cuda().half()
    with no_syncs():
        result = denoise(scheduler, wobble, x)
    assert result.is_cuda
    assert result.dtype == torch.float16


def test_a_float16_step_launches_at_most_six_kernels():
    scheduler, x = ready(method="dpmpp_2m"), noise().cuda().half()
    denoise(scheduler, wobble, x, scheduler.timesteps[:3])
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        scheduler.step(x, scheduler.timesteps[3], x)
        torch.cuda.synchronize()
    assert 0 < sum(event.device_type == torch.autograd.DeviceType.CUDA for event in profile.events()) <= 6


@pytest.mark.parametrize("method", [None, "calibrated"])
def test_autocast_and_tf32_do_not_reach_the_sums(method, monkeypatch):
    x = noise(2, 3, 4, 4)
    expected = denoise(ready("cpu", method=method), wobble, x)
    monkeypatch.setattr(torch.backends.cuda.matmul, "allow_tf32", True)
    with torch.autocast("cuda"), torch.inference_mode():
        result = denoise(ready(method=method), wobble, x.cuda())
    torch.testing.assert_close(result.cpu(), expected, rtol=1e-5, atol=1e-4)


def test_cpu_offload_changes_nothing():
    pipe, call = BUILDERS["sd"]()
    pipe.scheduler = es.ExpScheduler.from_config(pipe.scheduler.config)
    call = {name: value.cuda() if torch.is_tensor(value) else value for name, value in call.items()}
    expected = run(pipe.to("cuda"), call)
    pipe.enable_model_cpu_offload()
    torch.testing.assert_close(run(pipe, call), expected)


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
def test_a_compiled_step_equals_the_eager_one(mode):
    scheduler, x = ready(), noise().cuda()
    advance = torch.compile(lambda x, t: scheduler.step(wobble(x, t), t, x)[0], fullgraph=True, mode=mode)
    for t in scheduler.timesteps:
        x = advance(x, t).clone()
    torch.testing.assert_close(x, denoise(ready(), wobble, noise().cuda()), rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("options", [{}, {"method": "heun"}, {"threshold": es.DynamicThreshold()}], ids=str)
def test_a_graph_replays_on_new_noise(options, dtype):
    options = options | {"schedule": es.ContinuousVP(), "steps": 9, "prediction": "v"}
    replay = es.capture(wobble, noise().to("cuda", dtype), **options)
    for seed in (1, 2):
        x = noise(seed=seed).to("cuda", dtype)
        assert torch.equal(replay(x), es.sample(wobble, x, **options))


def test_a_graph_outlives_our_caches():
    options, x = {"schedule": es.ContinuousVP(), "prediction": "v"}, noise().cuda()
    replay, expected = es.capture(wobble, x, steps=9, **options), es.sample(wobble, x, steps=9, **options)
    for steps in range(10, 80):
        es.sample(wobble, x, steps=steps, **options)
    assert torch.equal(replay(x), expected)


def on_cuda(name, dtype=torch.float32):
    pipe, call = BUILDERS[name]()
    call = {key: value.to("cuda", dtype) if torch.is_tensor(value) else value for key, value in call.items()}
    return pipe.to("cuda", dtype), call | {"num_inference_steps": 18}


@pytest.mark.parametrize("name", ["sd", "sdxl_inpaint", "sd3", "flux", "wan"])
def test_a_forecast_gives_the_cpus_picture_and_adds_no_sync_to_a_step(name, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    pipe, call = BUILDERS[name]()
    with es.forecast(pipe, 3):
        expected = run(pipe, call, num_inference_steps=18)
    (pipe, call), syncs = on_cuda(name), []
    with es.forecast(pipe, 3):
        assert rms(run(pipe, call).cpu() - expected) < 1e-3 * rms(expected)
    for steps in (18, 36):
        for forecast in (nullcontext, lambda: es.forecast(pipe, 3)):
            with forecast(), warnings.catch_warnings(record=True, action="always") as caught:
                run(pipe, call, num_inference_steps=steps)  # which measures the scheduler
                with no_syncs("warn"):
                    run(pipe, call, num_inference_steps=steps)
            syncs.append(len(caught))
    assert syncs[3] - syncs[2] <= syncs[1] - syncs[0] + 1


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_a_forecast_in_half_precision_survives_offloading_and_cuda_graphs(dtype):
    pipe, call = on_cuda("sd3", dtype)
    with es.forecast(pipe, 3) as handle:
        expected = run(pipe, call)
        pipe.transformer.compile(backend="cudagraphs")
        assert rms(run(pipe, call) - expected) < 0.02 * rms(expected)
    pipe, call = on_cuda("sd3", dtype)
    pipe.enable_model_cpu_offload()
    with es.forecast(pipe, 3) as handle:
        assert torch.equal(run(pipe, call), expected)
    assert (expected.dtype, handle.model_calls) == (dtype, 6)


def test_a_forecast_is_fitted_on_the_device_and_leaves_nothing_there(always_keep):
    pipe, call = on_cuda("flux")
    run(pipe, call)
    before = torch.cuda.memory_allocated()
    calibration = es.calibrate_forecast(pipe, [call], 3, images=3, progress=False)
    with es.forecast(pipe, 3, calibration) as handle:
        run(pipe, call)
    assert handle.reason.startswith("the fitted forecast")
    assert torch.cuda.memory_allocated() - before < 1 << 14


def test_k_forecast_leaves_the_devices_random_numbers_alone():
    def sampler(model, x, sigmas):
        for sigma, following in pairwise(sigmas):
            x = torch.lerp(model(x, sigma.expand(len(x))), x, following / sigma) + 0.3 * following * torch.randn_like(x)
        return x

    draws, forecast = [], es.k_forecast(sampler)
    for function in (sampler, forecast):
        torch.manual_seed(0)
        function(wobble, noise().cuda(), es.k_sigmas(30).cuda())
        draws.append(torch.rand(1, device="cuda").item())
    assert (draws[1], forecast.model_calls) == (draws[0], 10)
