"""`sample()`, `invert()`, guidance and thresholding."""

import guided_toy
import pytest
import torch
from support import DETERMINISTIC, Operations, mixture, noise, rms

import expsamplers as es

VP = es.ContinuousVP()
SCHEDULES = [VP, es.DiscreteVP.named("cosine"), es.EDM(), es.FlowMatching(shift=3.0)]
LABELS, NULL = torch.tensor([0, 1, 2, 3]), torch.tensor(-1)


def run(model, x=None, **options):
    x = noise(4, 3, 4, 4, dtype=torch.float64) if x is None else x
    return es.sample(model, x, **{"schedule": VP, "steps": 12, **options})


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: type(schedule).__name__)
@pytest.mark.parametrize("prediction", ["v", "x0", "flow"])
def test_every_output_type_reaches_the_closed_form(schedule, prediction):
    model, x, top = es.toys.Gaussian(schedule, prediction), noise(), schedule.level(schedule.t_max)
    result = run(model, x, schedule=schedule, prediction=prediction, steps=80)
    assert rms(result - model.solution(x * schedule.noise_scale(top), top, schedule.clean)) < 0.003


def test_the_callback_sees_each_call_and_may_replace_the_state(capsys):
    steps = []
    result = run(mixture(VP), method="ddim", callback=steps.append, progress=True)
    assert [step.call for step in steps] == list(range(12))
    torch.testing.assert_close(steps[-1].x0, result)
    assert "12/12" in capsys.readouterr().err
    assert run(mixture(VP), callback=lambda step: torch.zeros_like(step.x)).count_nonzero() == 0


@pytest.mark.parametrize("method", [None, "dpm_2", "deis_3", "dpmpp_2m_sde"])
def test_gradients_flow_when_asked(method):
    x, weight = (
        noise(1, 3, dtype=torch.float64).requires_grad_(),
        torch.tensor(0.7, dtype=torch.float64).requires_grad_(),
    )

    def solve(x, weight, grad=True):
        return run(lambda x, t: torch.tanh(weight * x), x, method=method, prediction="v", steps=6, grad=grad, seed=0)

    assert torch.autograd.gradcheck(solve, (x, weight))
    assert not solve(x, weight, grad=False).requires_grad
    (half,) = torch.autograd.grad(solve(x.half(), weight).sum(), x)
    torch.testing.assert_close(half, torch.autograd.grad(solve(x, weight).sum(), x)[0], atol=0.02, rtol=0.02)


def test_bad_arguments_name_their_cause():
    with pytest.raises(ValueError, match="zero SNR"):
        run(mixture(VP), schedule=es.FlowMatching())
    with pytest.raises(ValueError, match="unknown prediction"):
        run(mixture(VP), prediction="logits")
    with pytest.raises(TypeError, match="must return a tensor"):
        run(lambda x, t: (x,))
    with pytest.raises(TypeError, match="floating-point"):
        run(mixture(VP), torch.zeros(2, 3, dtype=torch.int64))
    with pytest.raises(ValueError, match="place of a grid"):
        run(mixture(VP), steps=None, grid="karras", timesteps=[1.0, 0.5])
    with pytest.raises(ValueError, match="deterministic"):
        es.invert(mixture(VP), noise(), schedule=VP, steps=5, method="Euler a")
    with pytest.raises(ValueError, match="no seed="):
        es.capture(mixture(VP), noise(), schedule=VP, steps=5, seed=0)
    with pytest.raises(ValueError, match="CUDA device"):
        es.capture(mixture(VP), noise(), schedule=VP, steps=5)


@pytest.mark.parametrize("schedule", SCHEDULES, ids=lambda schedule: type(schedule).__name__)
@pytest.mark.parametrize("method", [None, *DETERMINISTIC])
def test_inversion_finds_the_noise(schedule, method):
    model, top = es.toys.Gaussian(schedule, "v"), schedule.level(schedule.t_max)
    x = noise(dtype=torch.float64)
    image = model.solution(x * schedule.noise_scale(top), top, schedule.clean)
    found = es.invert(model, image, schedule=schedule, steps=120, method=method, prediction="v")
    assert rms(found - x) < (0.05 if method in ("ddim", "euler", "euler_t") else 0.01)


def test_the_default_inversion_is_of_second_order_or_better():
    model = mixture(VP, std=0.6)
    image = run(model)
    coarse, fine, finest = (es.invert(model, image, schedule=VP, steps=steps) for steps in (40, 80, 640))
    assert rms(coarse - finest) / rms(fine - finest) > 2**1.75


def counted(model, batches):
    return lambda x, t, labels: batches.append(len(x)) or model(x, t, labels)


def test_guidance_is_one_batched_call_and_one_branch_at_scale_one():
    model, x, t, batches = mixture(VP), noise(4, 3, 4, 4), torch.full((4,), 0.5), []
    conditional, unconditional = model(x, t, LABELS), model(x, t)
    guided = es.Guidance(counted(model, batches), LABELS, NULL, 7.5)(x, t)
    torch.testing.assert_close(guided, unconditional + 7.5 * (conditional - unconditional))
    assert torch.equal(es.Guidance(counted(model, batches), LABELS, NULL, 1)(x, t), conditional)
    assert batches == [8, 4]


def test_an_interval_skips_the_unconditional_branch_and_reads_nothing():
    batches = []
    guided = es.Guidance(counted(lambda x, t, labels: x, batches), LABELS, NULL, 3.0, interval=(0.25, 0.65))
    with Operations() as operations:
        run(guided, steps=None, timesteps=[1.0, 0.8, 0.6, 0.4, 0.2])
    assert batches == [4, 4, 8, 8, 4]
    assert operations.reads == 0


def test_rescaling_restores_the_conditional_deviation():
    model, x, t = mixture(VP), noise(4, 3, 4, 4), torch.full((4,), 0.3)
    guided = es.Guidance(model, LABELS, NULL, 12.0, rescale=1.0)(x, t)
    torch.testing.assert_close(guided.flatten(1).std(1), model(x, t, LABELS).flatten(1).std(1))


def test_projected_guidance_pushes_x0_sideways_only():
    model, x, steps = mixture(VP), noise(4, 3, 4, 4, dtype=torch.float64), []
    run(es.ProjectedGuidance(model, LABELS, NULL, 6.0, max_norm=0.5), grid="logistic", callback=steps.append)
    x0 = mixture(VP, "x0")(x, 1.0, LABELS).flatten(1)
    push = steps[0].x0.flatten(1) - x0
    assert (push * x0).sum(1).abs().max() < 1e-9
    assert 0.5 < push.norm(dim=1).min() <= push.norm(dim=1).max() <= 5 * 0.5
    plain = run(es.Guidance(model, LABELS, NULL, 6.0))
    torch.testing.assert_close(run(es.ProjectedGuidance(model, LABELS, NULL, 6.0, parallel=1.0)), plain)


def test_momentum_acts_within_a_run_only():
    guided = es.ProjectedGuidance(mixture(VP), LABELS, NULL, 6.0, parallel=1.0, momentum=-0.5)
    assert torch.equal(run(guided), run(guided))
    assert rms(run(guided) - run(es.Guidance(mixture(VP), LABELS, NULL, 6.0))) > 0.01


def test_cfg_plus_plus_renoises_with_the_unconditional_noise():
    model, x = mixture(VP), noise(4, 3, 4, 4, dtype=torch.float64)
    times = [1.0, 0.7, 0.45, 0.2, 0.05]
    result = run(es.CFGPlusPlus(model, LABELS, NULL, 0.6), steps=None, method="ddim", timesteps=times)
    for start, end in zip(VP.levels(times), [*VP.levels(times[1:]), VP.clean], strict=True):
        unconditional = model(x, start.t)
        x0 = (x - start.sigma * unconditional.lerp(model(x, start.t, LABELS), 0.6)) / start.alpha
        x = end.alpha * x0 + end.sigma * unconditional
    torch.testing.assert_close(result, x)


@pytest.mark.parametrize("ratio", [0.0, 0.5, 0.995, 1.0])
def test_dynamic_thresholding_uses_each_samples_quantile(ratio):
    x0 = noise(3, 2, 50) * torch.tensor([0.1, 2, 9]).view(3, 1, 1)
    s = x0.flatten(1).abs().quantile(ratio, dim=1).clamp(min=1).view(3, 1, 1)
    torch.testing.assert_close(es.DynamicThreshold(ratio)(x0), x0.clamp(-s, s) / s)


def test_dynamic_thresholding_has_no_size_limit():
    x0 = torch.ones(1, 2**24 + 8)
    x0[0, :100_000] = 4
    assert es.DynamicThreshold()(x0)[0, -1] == 0.25


@pytest.mark.parametrize("method", es.METHODS)
def test_every_method_follows_the_clamped_x0(method):
    def far(x, t):
        return torch.full_like(x, 5.0)

    options = {"method": method, "prediction": "x0", "denoise_final": False, "seed": 0}
    torch.testing.assert_close(
        run(far, threshold=es.StaticClamp(2.5), **options), run(lambda x, t: far(x, t) / 2, **options)
    )


def test_the_result_respects_the_clamp_although_the_default_extrapolates():
    assert run(es.toys.Gaussian(VP, std=1.0), steps=5, threshold=es.StaticClamp(1.0)).abs().max() == 1


def test_thresholded_x0_survives_guidance_that_breaks_the_noise_form():
    _, noise_form, _, thresholded = (guided_toy.error_and_peak(15, 7, **each) for each in guided_toy.SAMPLERS.values())
    assert thresholded[0] < noise_form[0] / 5
    assert thresholded[1] <= 1 < noise_form[1]
