"""k-diffusion's calling convention, guidance on real conditions, and the hooks for other solvers and models."""

import types
from dataclasses import replace

import numpy as np
import pytest
import torch
from support import SD, mixture, noise, rms, toy_calibration
from tiny_pipelines import BUILDERS, run

import expsamplers as es
from expsamplers.solvers import methods, names

VP = es.ContinuousVP()
LABELS, NULL = torch.arange(4), torch.tensor(-1)


def sample(model, x=None, **options):
    return es.sample(model, noise(4, 3, 4, 4) if x is None else x, **{"schedule": VP, "steps": 12, **options})


@pytest.mark.parametrize("method", [None, "euler", "heun", "dpm_3", "plms", "unipc_2"])
@pytest.mark.parametrize("flow", [False, True])
def test_two_stages_in_sigma_space_meet_the_closed_form(flow, method):
    schedule = es.FlowMatching() if flow else es.EDM(0.02, 15)
    model, sigmas, sampler = (
        es.toys.Gaussian(schedule, "x0"),
        es.k_sigmas(60, flow=flow),
        es.k_sampler(method, flow=flow),
    )
    top, middle = schedule.levels(sigmas[[0, 35]].numpy())
    x, steps, tolerance = noise() * top.sigma, [], 0.04 if method in ("euler", "plms") else 0.005
    handed_over = sampler(model, x, sigmas[:36], callback=steps.append)
    assert [step["i"] for step in steps] == list(range(35))
    assert rms(handed_over - model.solution(x, top, middle)) < tolerance * middle.norm
    assert rms(sampler(model, handed_over, sigmas[35:]) - model.solution(x, top, schedule.clean)) < tolerance


@pytest.mark.parametrize("steps", [6, 8])
def test_a_derived_and_a_fitted_plan_carry_over_to_sigma_space(steps):
    schedule, x = es.ExpScheduler(**SD).schedule, noise(4, 3, 4, 4)
    sigmas = es.k_sigmas(steps, calibration=toy_calibration())
    result = es.k_sampler(calibration=toy_calibration())(
        mixture(es.EDM(), "x0"), x * (1 + sigmas[0] ** 2).sqrt(), sigmas
    )
    assert (
        rms(result - sample(mixture(schedule), x, schedule=schedule, steps=steps, calibration=toy_calibration())) < 1e-3
    )


def test_the_scale_is_found_where_the_front_ends_keep_it():
    def denoiser(x, sigma, cond_scale=None):
        return x.tanh()

    x, sigmas = noise(), es.k_sigmas(12)
    told = es.k_sampler(guidance=1.5)(denoiser, x, sigmas)
    assert not torch.equal(es.k_sampler()(denoiser, x, sigmas), told)
    assert torch.equal(es.k_sampler()(denoiser, x, sigmas, extra_args={"cond_scale": 1.5}), told)
    denoiser.inner_model = types.SimpleNamespace(cfg=1.5)
    assert torch.equal(es.k_sampler()(denoiser, x, sigmas), told)


@pytest.mark.parametrize("flow", [False, True])
def test_sigmas_run_from_any_first_level_to_any_last(flow):
    sigmas = es.k_sigmas(5, flow=flow, first=0.8, last=0.2)
    assert (len(sigmas), sigmas[0].item(), sigmas[-1].item()) == pytest.approx((6, 0.8, 0.2))
    assert (sigmas.diff() < 0).all()


@pytest.mark.parametrize(
    ("action", "cause"),
    [
        (lambda: es.k_sampler("DPM++ 2M Karras"), r"k_sampler\('dpmpp_2m'\) with k_sigmas\(steps, grid='karras'\)"),
        (lambda: es.k_sampler(calibration=toy_calibration(), flow=True), "flow=False"),
        (lambda: es.k_sampler(flow=True)(None, noise(), [14.6, 0]), "at most 1"),
        (lambda: es.k_sampler()(None, noise(), [1, 2, 0]), "decreasing"),
        (lambda: sample(mixture(VP), churn=5), "without history"),
        (lambda: sample(mixture(VP), grid="beta", rho=3), "rho"),
        (lambda: sample(mixture(VP), grid=lambda schedule, count: [1.0]), "1 times for 12"),
        (lambda: sample(mixture(VP), start=0.2, end=0.5), "above its end"),
        (lambda: sample(mixture(VP), start=2), "range"),
        (lambda: sample(mixture(VP), noise_fn=torch.randn_like, seed=0), "one or the other"),
        (lambda: sample(es.Guidance(mixture(VP), LABELS, NULL, [1, 2])), "2 guidance scales"),
        (lambda: es.register_method("Euler a", es.METHODS["heun"]), "taken"),
    ],
)
def test_a_mistake_names_its_cause(action, cause):
    with pytest.raises(ValueError, match=cause):
        action()


@pytest.mark.parametrize(
    ("condition", "null", "read", "options", "batches"),
    [
        ({"text": (LABELS, None), "mode": "a"}, {"text": (NULL, None), "mode": "a"}, lambda c: c["text"][0], {}, [8]),
        ([LABELS], [NULL], lambda c: c[0], {"batched": False}, [4, 4]),
        (LABELS, None, lambda c: c, {}, [4, 4]),
        (LABELS[:, None].repeat(1, 5), NULL.repeat(1, 2), lambda c: c[:, 0], {}, [4, 4]),
        (list("0123"), ["-1"] * 4, lambda c: torch.tensor([int(each) for each in c]), {}, [4, 4]),
    ],
)
def test_conditions_of_any_nesting_run_in_one_pass_where_they_can(condition, null, read, options, batches):
    model, x, t, seen = mixture(VP), noise(4, 3, 4, 4), torch.full((4,), 0.5), []
    guided = es.Guidance(lambda x, t, c: seen.append(len(x)) or model(x, t, read(c)), condition, null, 5.0, **options)
    torch.testing.assert_close(guided(x, t), es.Guidance(model, LABELS, NULL, 5.0)(x, t))
    assert seen == batches


def test_the_scale_may_differ_by_sample_or_by_level():
    guided, options = es.Guidance(mixture(VP), LABELS, NULL, torch.tensor([1.0, 3.0, 3.0, 7.0])), {"method": "dpmpp_2m"}
    torch.testing.assert_close(sample(guided, **options)[1:3], sample(replace(guided, scale=3.0), **options)[1:3])
    by_level = replace(guided, scale=lambda level: 4.0 if 0.3 <= level.t <= 0.7 else 1.0)
    assert torch.equal(sample(by_level, **options), sample(replace(guided, scale=4.0, interval=(0.3, 0.7)), **options))


def test_a_registered_solver_works_in_the_scheduler_and_in_compare(monkeypatch, request):
    monkeypatch.setattr(names, "_METHOD_KEYS", dict(names._METHOD_KEYS))
    request.addfinalizer(lambda: methods.TABLE.pop("my_2m"))
    es.register_method("my_2m", es.Multistep(order=2, paper="Mine", nodes=2, average=methods.averages.midpoint))
    pipe, call = BUILDERS["ddpm"]()
    options = {"methods": ["my_2m", "dpmpp_2m"], "baseline_steps": 2, "reference_steps": 8, "progress": False}
    _, mine, same = es.compare(pipe, 4, [call], **options).results.ours
    assert mine.error == same.error
    es.attach(pipe, method="My 2M Karras")
    result = run(pipe, call)
    es.attach(pipe, method="DPM++ 2M Karras")
    assert torch.equal(run(pipe, call), result)


def test_a_grid_function_and_rho_place_the_calls():
    def times(**options):
        seen = []
        sample(lambda x, t: seen.append(t[0].item()) or x, schedule=es.EDM(1, 81), steps=3, **options)
        return seen

    assert times(grid=lambda schedule, count: np.geomspace(schedule.t_max, 1, count)) == pytest.approx([81, 9, 1])
    assert times(grid="karras", rho=2) == pytest.approx([81, 25, 1])


def test_a_score_model_gives_the_same_samples():
    epsilon = mixture(VP)
    result = sample(lambda x, t: -epsilon(x, t) / VP.level(t[0].item()).sigma, prediction="score")
    torch.testing.assert_close(result, sample(epsilon), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("schedule", "start", "end"), [(VP, 0.4, None), (es.EDM(), 3.0, 0.5), (es.FlowMatching(), None, 0.3)]
)
def test_a_run_may_start_from_a_partly_noised_sample_and_stop_early(schedule, start, end):
    model, x = es.toys.Gaussian(schedule, "x0"), noise()
    exact = model.solution(x, schedule.level(start or 1.0), schedule.level(end) if end else schedule.clean)
    assert rms(sample(model, x, schedule=schedule, prediction="x0", steps=20, start=start, end=end) - exact) < 0.003


@pytest.mark.parametrize("schedule", [VP, es.EDM()], ids=str)
def test_churn_draws_from_the_noise_function_and_keeps_the_datas_spread(schedule):
    model, x, draws = es.toys.Gaussian(schedule), noise(1, 20_000), []

    def noise_fn(like):
        draws.append(like)
        return noise(*like.shape, seed=len(draws))

    result = sample(model, x, schedule=schedule, steps=119, method="Heun Karras", churn=10, noise_fn=noise_fn)
    assert len(draws) == 59
    assert result.std() == pytest.approx(0.5, rel=0.03)
    assert torch.corrcoef(torch.cat([x, result]))[0, 1] < 0.8
