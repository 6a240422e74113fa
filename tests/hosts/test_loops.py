"""`Forecaster`, in the loops that people write."""

from itertools import pairwise

import diffusers
import pytest
import torch
from support import SD, mixture, noise, rms
from workloads.settings import Setting
from workloads.user_runs import UserRun, results

import expsamplers as es
from expsamplers.runtime.noise import seeded_globally

FLOW = mixture(es.FlowMatching(), "flow", std=0.6)


def unforecast(function, x):
    return x, function(x)


def flow_loop(sigmas, forecaster=unforecast, x=None, edit_at=None):
    """As in DiffSynth and Wan's own scripts."""
    x = noise(8, 3, 4, 4) if x is None else x
    for step, (sigma, following) in enumerate(pairwise(sigmas)):
        x, velocity = forecaster(lambda x, sigma=sigma: FLOW(x, sigma.expand(len(x))), x)
        x = x + (following - sigma) * velocity + 0.5 * (step == edit_at)
    return x


def sigmas_for(steps):
    return es.k_sigmas(steps, flow=True, grid="simple")


@pytest.mark.parametrize("name", ["Euler", "UniPC", "Heun", "clipping DDIM", "Euler a"])
def test_with_a_scheduler_it_gives_what_forecast_gives(name):
    user = UserRun(Setting("photos", "epsilon", 3), name, 20)
    pipe, (call,) = user.pipeline(), user.calls(1, 2, for_test=False)
    with es.forecast(pipe, 3) as handle:
        expected = results(pipe, call, seed=0)

    scheduler, guided = pipe.scheduler, es.Guidance(pipe.model, torch.tensor(call["class_labels"]), torch.tensor(10), 3)
    scheduler.set_timesteps(20)
    forecaster = es.Forecaster(scheduler, speedup=3, guidance=3)
    x = noise(2, 3, 16, 16) / scheduler.scale_model_input(torch.ones(()), scheduler.timesteps[0])
    with seeded_globally(0), torch.no_grad():
        for t in scheduler.timesteps:
            x, output = forecaster(lambda x, t=t: guided(scheduler.scale_model_input(x, t), t.expand(2)), x)
            x = scheduler.step(output, t, x).prev_sample
    assert (forecaster.model_calls, forecaster.reason) == (7, handle.reason)
    torch.testing.assert_close(x, expected, atol=1e-3, rtol=0)
    assert forecaster.miss == pytest.approx(handle.miss, rel=1e-2)


@pytest.mark.parametrize("start", [0, 12])
def test_a_flow_loop_over_sigmas(start):
    forecaster = es.Forecaster(sigmas_for(36), speedup=3, flow=True, guidance=1, start=start)
    own, fewer = flow_loop(sigmas_for(36)[start:]), flow_loop(sigmas_for(12)[start // 3 :])
    assert rms(flow_loop(sigmas_for(36)[start:], forecaster) - own) < 0.2 * rms(fewer - own)
    assert (forecaster.model_calls, len(forecaster.miss)) == ((36 - start) // 3, 8)
    assert torch.equal(
        flow_loop(sigmas_for(36), es.Forecaster(sigmas_for(36), 1, flow=True)), flow_loop(sigmas_for(36))
    )


def test_a_policys_action_sequence():
    """As in LeRobot: DDPM that clips, on a tensor of (batch, horizon, action)."""
    scheduler = diffusers.DDPMScheduler(100, beta_schedule="squaredcos_cap_v2", clip_sample=True)
    policy = mixture(es.ExpScheduler.from_config(scheduler.config).schedule, shape=(16, 7), std=0.2)

    def act(steps, speedup):
        scheduler.set_timesteps(steps)
        forecaster, x = es.Forecaster(scheduler, speedup), noise(4, 16, 7)
        torch.manual_seed(0)
        for t in scheduler.timesteps:
            x, output = forecaster(lambda x, t=t: policy(x, t.expand(4)), x)
            x = scheduler.step(output, t, x).prev_sample
        return x, forecaster.model_calls

    (own, _), (fewer, _), (ours, calls) = act(100, 1), act(20, 1), act(100, 5)
    assert (calls, rms(ours - own) < 0.3 * rms(fewer - own)) == (20, True)


@pytest.mark.parametrize("prediction", ["x0", "epsilon", "v"])
def test_each_kind_of_output_over_plain_sigmas_gives_one_picture(prediction):
    sigmas, model, pictures = es.k_sigmas(30), mixture(es.EDM(), "x0", std=0.6), []
    for kind in ("x0", prediction):
        forecaster, x = es.Forecaster(sigmas, prediction=kind), noise(2, 3, 4, 4) * sigmas[0]
        for s, following in pairwise(sigmas):
            # x0 = of_x·x + of_output·output
            of_x, of_output = {"x0": (0, 1), "epsilon": (1, -s), "v": (1 / (1 + s**2), -s / (1 + s**2) ** 0.5)}[kind]
            x, output = forecaster(lambda x, s=s, a=of_x, b=of_output: (model(x, s.expand(2)) - a * x) / b, x)
            x = torch.lerp(of_x * x + of_output * output, x, following / s)
        pictures.append(x)
    torch.testing.assert_close(*pictures, atol=1e-3, rtol=0)


@pytest.mark.parametrize("step", [10, 22, 28])
def test_an_edit_between_steps_arrives(step):
    sigmas = sigmas_for(30)
    first, second = (es.Forecaster(sigmas, flow=True) for _ in range(2))
    expected = flow_loop(sigmas, edit_at=step) - flow_loop(sigmas)
    change = flow_loop(sigmas, first, edit_at=step) - flow_loop(sigmas, second)
    assert (rms(change - expected) < 0.15 * rms(expected), "edited" in first.reason) == (True, True)


def test_a_restart_calls_the_model_at_once():
    sigmas, x = sigmas_for(30), noise()
    forecaster = es.Forecaster(sigmas, 10, flow=True)
    for step in range(30):
        if step == 20:
            forecaster.restart()
        x, velocity = forecaster(torch.sin, x)
        x = x + (sigmas[step + 1] - sigmas[step]) * velocity
    assert {20, 21, 22} <= set(forecaster.plan.calls)


def test_misuse_names_its_cause():
    flow_loop(sigmas_for(12), used := es.Forecaster(sigmas_for(12), flow=True))
    with pytest.raises(RuntimeError, match="make a new one"):
        used(torch.sin, noise(8, 3, 4, 4))
    (begun := es.Forecaster(sigmas_for(12), flow=True))(torch.sin, noise())
    with pytest.raises(ValueError, match="began with the shape"):
        begun(torch.sin, noise(1, 4))
    with pytest.raises(TypeError, match="must return a tensor"):
        es.Forecaster(sigmas_for(12))(lambda x: (x,), noise())
    with pytest.raises(ValueError, match="at most 1"):
        es.Forecaster(1000 * sigmas_for(12), flow=True)
    with pytest.raises(ValueError, match="set_timesteps"):
        es.Forecaster(diffusers.UniPCMultistepScheduler(**SD), start=1000)(torch.sin, noise())


def test_a_loop_is_calibrated():
    def loop(generator, calibration=None):
        forecaster = es.Forecaster(sigmas_for(30), 5, flow=True, calibration=calibration)
        return flow_loop(sigmas_for(30), forecaster, torch.randn(16, 3, 4, 4, generator=generator))

    calibration = es.calibrate_forecast(loop, speedups=5, progress=False)
    own = flow_loop(sigmas_for(30), x=noise(16, 3, 4, 4, seed=900))
    default, fitted = (rms(loop(torch.Generator().manual_seed(900), each) - own) for each in (None, calibration))
    assert fitted < 0.8 * default


def test_a_learned_variance_is_held_at_skipped_steps():
    scheduler, x = diffusers.DDPMScheduler(variance_type="learned_range", clip_sample=False), noise(2, 3, 4, 4)
    scheduler.set_timesteps(20)
    forecaster, variances = es.Forecaster(scheduler, speedup=3), []

    def model(x):
        variances.append(noise(*x.shape, seed=len(variances)).tanh())
        return torch.cat([x.tanh(), variances[-1]], 1)

    for t in scheduler.timesteps:
        x, output = forecaster(model, x)
        assert torch.equal(output[:, 3:], variances[-1])
        x = scheduler.step(output, t, x, generator=torch.Generator().manual_seed(int(t))).prev_sample
    assert len(variances) < 20
