"""What only a CUDA device can show. Run with `pytest -m cuda`."""

from contextlib import contextmanager

import pytest
import torch
from support import SD, denoise, noise, toy_calibration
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
def no_syncs():
    torch.cuda.set_sync_debug_mode("error")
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
