"""`k_forecast` knows a sampler by what it does, and follows what happens in its run."""

import functools
import itertools
import math
import random
import statistics

import pytest
import torch
from k_hosts import CONST, Denoiser, sample_euler, sample_heun
from support import mixture, noise, rms, seeded, share_arrived

import expsamplers as es

SIGMAS = es.k_sigmas(30, grid="simple")
X = noise(8, 3, 4, 4) * SIGMAS[0]
HOOKS = "sampler_post_cfg_function"


class Model:
    """A toy whose data move by `shift`. It offers its unconditional output as ComfyUI does."""

    def __init__(self, schedule=None):
        self._toy, self._calls = mixture(schedule or es.EDM(), "x0", shape=(3, 4, 4), std=0.6), []

    def __len__(self):
        return len(self._calls)

    def __call__(self, x, sigma, shift=0.0, model_options=None):
        self._calls.append(1)
        denoised = self._toy(x - shift, sigma) + shift
        for hook in (model_options or {}).get(HOOKS, ()):
            denoised = hook({"denoised": denoised, "uncond_denoised": 0.7 * denoised + 0.2, "cond_denoised": denoised})
        return denoised


def stepping(update):
    """A sampler of one call a step, from `update(x, denoised, sigma, following)`."""

    def sampler(model, x, sigmas, extra_args=None, callback=None):
        for index, (sigma, following) in enumerate(itertools.pairwise(sigmas)):
            denoised = model(x, sigma.expand(len(x)), **extra_args or {})
            x = update(x, denoised, sigma, following)
            if callback:
                callback({"i": index, "x": x})
        return x

    return sampler


def ancestral(x, denoised, sigma, following):
    down = following**2 / sigma
    return torch.lerp(denoised, x, down / sigma) + (following**2 - down**2).sqrt() * torch.randn_like(x)


euler = stepping(lambda x, denoised, sigma, following: torch.lerp(denoised, x, following / sigma))


def keeps_its_own_state(model, x, sigmas):
    """As SA-Solver does, it steps from another tensor than the one that the model sees."""
    for sigma, following in itertools.pairwise(sigmas):
        x = torch.lerp(model(x.clone(), sigma.expand(len(x))), x, following / sigma)
    return x


def takes_from_inside(model, x, sigmas, key="uncond_denoised"):
    taken = {}
    options = {HOOKS: [lambda outputs: taken.update(output=outputs[key]) or outputs["denoised"]]}
    for sigma, following in itertools.pairwise(sigmas):
        denoised = model(x, sigma.expand(len(x)), model_options=options)
        x = denoised + following * (x - taken["output"]) / sigma
    return x


def in_tiles(model, x, sigmas):
    for sigma, following in itertools.pairwise(sigmas):
        denoised = sum(model(x.roll(offset, -1), sigma.expand(len(x))).roll(-offset, -1) for offset in (0, 2)) / 2
        x = torch.lerp(denoised, x, following / sigma)
    return x


def in_halves(model, x, sigmas):
    return torch.cat([euler(model, half, sigmas) for half in x.chunk(2)])


@pytest.mark.parametrize(
    ("sampler", "flow"),
    [*itertools.product([sample_euler, sample_heun, keeps_its_own_state], [False, True]), (takes_from_inside, False)],
)
def test_it_is_much_nearer_than_fewer_steps(sampler, flow):
    schedule = es.FlowMatching() if flow else es.EDM()
    sigmas, fewer = (es.k_sigmas(n, flow=flow, grid="simple") for n in (36, 6 if sampler is sample_heun else 12))
    x, model, forecast = noise(8, 3, 4, 4) * sigmas[0], Model(schedule), es.k_forecast(sampler, 3, flow=flow)
    own, start = sampler(Model(schedule), x, sigmas), x.clone()
    assert torch.equal(es.k_forecast(sampler, 1, flow=flow)(Model(schedule), x, sigmas), own)
    ours = forecast(model, x, sigmas)
    assert (len(model), forecast.model_calls, len(forecast.miss), torch.equal(x, start)) == (12, 12, 8, True)
    assert rms(ours - own) < 0.3 * rms(sampler(model, x, fewer) - own)


def test_noise_is_told_from_what_a_sampler_does_and_its_draws_are_not_disturbed():
    def run(sampler, name):
        sampler = functools.wraps(sampler)(lambda *args, sampler=sampler, **keywords: sampler(*args, **keywords))
        sampler.__name__, steps = name, []
        torch.manual_seed(0), random.seed(0)
        result = (forecast := es.k_forecast(sampler))(Model(), X, SIGMAS, callback=steps.append)
        assert [each["i"] for each in steps] == list(range(30))
        return result, torch.get_rng_state(), forecast.plan.rows

    noisy, renamed = run(stepping(ancestral), "sample_euler_ancestral"), run(stepping(ancestral), "sample_euler")
    plain, misnamed = run(euler, "sample_euler"), run(euler, "sample_ancestral_sde")
    assert (torch.equal(noisy[0], renamed[0]), torch.equal(plain[0], misnamed[0])) == (True, True)
    torch.manual_seed(0)
    own = stepping(ancestral)(Model(), X, SIGMAS)
    assert (torch.equal(noisy[1], torch.get_rng_state()), rms(noisy[0] - own) < 0.5 * rms(own - plain[0])) == (
        True,
        True,
    )
    # Under fresh noise a skipped step holds the latest x0, and otherwise it follows a slope.
    slopes = [max(abs(row.weights[0] - 1) for row in rows if not row.is_real) for *_, rows in (noisy, plain)]
    assert slopes[0] < 0.3 * slopes[1]


def test_the_users_generator_and_noise_sampler_are_used_once():
    def sampler(model, x, sigmas, noise_sampler, generator):
        def update(x, denoised, sigma, following):
            fresh = noise_sampler(sigma, following) + torch.randn(x.shape, generator=generator)
            return torch.lerp(denoised, x, following / sigma) + 0.1 * following * fresh

        return stepping(update)(model, x, sigmas)

    states = []
    for function in (sampler, es.k_forecast(sampler)):
        first, second = seeded(1, 2)
        function(Model(), X, SIGMAS, lambda *_, first=first: torch.randn(X.shape, generator=first), generator=second)
        states.append(torch.cat([first.get_state(), second.get_state()]))
    assert (torch.equal(*states), function.model_calls) == (True, 10)


@pytest.mark.parametrize(
    ("sampler", "cause"),
    [
        (in_tiles, "sampler"),
        (in_halves, "sampler"),
        (functools.partial(takes_from_inside, key="cond_denoised"), "could not be measured"),
        (stepping(lambda x, x0, sigma, following: torch.lerp(x0.clamp(-1, 1), x, following / sigma)), "not linear"),
        (stepping(lambda x, denoised, sigma, following: denoised + following * torch.ones_like(x)), "few-step"),
    ],
)
def test_what_it_cannot_follow_runs_untouched(sampler, cause):
    forecast, model = es.k_forecast(sampler), Model()
    assert torch.equal(forecast(model, X, SIGMAS), sampler(Model(), X, SIGMAS))
    assert (cause in forecast.reason, forecast.model_calls) == (True, len(model))


def test_a_call_that_is_not_the_steps_own_reaches_the_model():
    previews, model = [], Model()

    def sampler(model, x, sigmas):
        def update(x, denoised, sigma, following):
            previews.append(model(torch.ones_like(x), sigma.expand(len(x))))
            return torch.lerp(denoised, x, following / sigma)

        return stepping(update)(model, x, sigmas)

    forecast = es.k_forecast(sampler)
    assert torch.equal(forecast(model, X, SIGMAS), es.k_forecast(euler)(Model(), X, SIGMAS))
    assert (forecast.model_calls, len(model)) == (40, 40)
    for preview, sigma in zip(previews[-30:], SIGMAS, strict=False):
        assert torch.equal(preview, model(torch.ones_like(X), sigma.expand(8)))


@pytest.mark.parametrize("steps", [[5], [14], [22], [28], [8, 16, 24], range(29)], ids=str)
@pytest.mark.parametrize("event", ["edit", "argument", "in place"])
@pytest.mark.parametrize("sampler", [euler, stepping(ancestral)], ids=["euler", "ancestral"])
def test_an_event_arrives(sampler, event, steps):
    def picture(function, steps):
        extra_args = {"shift": torch.zeros(())}

        def callback(state):
            if state["i"] in steps and event == "argument":
                extra_args["shift"] = extra_args["shift"] + 0.5
            elif state["i"] in steps:
                (state["x"] if event == "edit" else extra_args["shift"]).add_(0.5 * (1 + SIGMAS[state["i"]]))

        torch.manual_seed(0)
        return function(Model(), X, SIGMAS, extra_args=extra_args, callback=callback)

    forecast = es.k_forecast(sampler)
    expected, change = (-picture(each, ()) + picture(each, steps) for each in (sampler, forecast))
    # The median, since a picture near a border of the mixture may go to another component in any of the four runs.
    assert statistics.median(map(share_arrived, change, expected, strict=True)) == pytest.approx(1, abs=0.15)
    assert ("edited" if event == "edit" else "shift changed") in forecast.reason


def test_guidance_with_momentum_is_left_as_it_is():
    class WithMomentum(Model):
        average = 0.0

        def __call__(self, x, sigma):
            self.average = super().__call__(x, sigma) - 0.5 * self.average
            return 1.5 * self.average

    forecast = es.k_forecast(euler)
    assert torch.equal(forecast(WithMomentum(), X, SIGMAS), euler(WithMomentum(), X, SIGMAS))
    assert "momentum" in forecast.reason


def test_a_host_that_counts_its_denoisers_calls_keeps_its_clock():
    class Counting(Model):
        step = 0

        def __call__(self, x, sigma):
            self.step += 1
            return super().__call__(x, sigma, shift=float(self.step > 20))

    forecast = es.k_forecast(euler)
    assert torch.equal(forecast(Counting(), X, SIGMAS), euler(Counting(), X, SIGMAS))
    assert "A1111" in forecast.reason


def test_two_stages_of_nine_steps_are_no_few_step_run():
    sigmas, forecast = es.k_sigmas(18, flow=True, grid="simple"), es.k_forecast(sample_euler)
    for stage, calls in ((sigmas[:10], 3), (sigmas[9:], 3), (es.k_sigmas(9, flow=True, grid="simple"), 9)):
        forecast(Denoiser(CONST(3.0), 4.0), noise(2, 3, 4, 4), stage)
        assert forecast.model_calls == calls


@pytest.mark.parametrize("flow", [False, True])
@pytest.mark.parametrize("size", [4, 256])
@pytest.mark.parametrize("steps", [11, 28, 150])
def test_it_spends_all_of_its_calls_on_distinct_steps(flow, size, steps):
    sigmas = es.k_sigmas(steps, flow=flow, grid="simple")
    for speedup in (1.05, 1.5, 2, 3, 7, 100):
        sampler = es.k_forecast(euler, speedup, flow=flow)
        sampler(lambda x, sigma: x / 2, torch.ones(1, 1, size, size), sigmas)
        assert (len({*sampler.plan.calls}), sampler.plan.calls[0]) == (math.ceil(steps / speedup), 0)
