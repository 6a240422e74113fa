"""Whatever happens during a run gives what it gives in the user's own run. The network is a trained one."""

import copy
import functools
import itertools

import diffusers
import pytest
import torch
from diffusers.callbacks import SDXLCFGCutoffCallback
from support import noise, rms, share_arrived
from tiny_pipelines import BUILDERS, run
from workloads.settings import Setting
from workloads.user_runs import UserRun, results

import expsamplers as es


class Job:
    def __init__(self, scheduler="Euler"):
        user = UserRun(Setting("latents", "sdxl", 2, 1), scheduler, 30)
        self.pipe, (self.call,) = user.pipeline(), user.calls(1, 3, for_test=False)
        self.call["callback_on_step_end_tensor_inputs"] = ["latents", "prompt_embeds"]

    def __call__(self, act=None, steps=()):
        def callback(pipe, index, timestep, tensors):
            return (act(pipe, tensors) if index in steps else None) or tensors

        return results(self.pipe, self.call | {"callback_on_step_end": callback}, 900)

    def check(self, act, steps, cause):
        """The change that `act` makes arrives to within 15%, beside the forecast's usual distance."""
        own, own_acted = self(), self(act, steps)
        with es.forecast(self.pipe, 3) as handle:
            plain, acted = self(), self(act, steps)
        assert rms(acted - own_acted) < 0.15 * rms(own_acted - own) + 1.3 * rms(plain - own)
        # UniPC steps on from a sample of its own, so an edit hardly moves its picture.
        if not isinstance(self.pipe.scheduler, diffusers.UniPCMultistepScheduler):
            assert rms(acted - plain - (own_acted - own)) < 0.15 * rms(own_acted - own)
        assert (cause in handle.reason, len(handle.plan.calls)) == (True, handle.model_calls)
        assert {step + 1 for step in steps} <= {*handle.plan.calls}


@pytest.mark.parametrize(
    ("steps", "scheduler"),
    [([3], "Euler"), *itertools.product([[14], [22], [27], [28], [8, 16, 24], range(29)], ["Euler", "UniPC"])],
    ids=str,
)
def test_an_edit_of_the_latents_arrives(steps, scheduler):
    Job(scheduler).check(lambda _, tensors: {"latents": tensors["latents"] + 0.5 / len(steps)}, steps, "edited")


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_an_edit_in_place_arrives(mode):
    def edit(_, tensors):
        tensors["latents"][..., :4] += 0.5

    with mode():
        Job().check(edit, [22], "edited")


@pytest.mark.parametrize("steps", [[14], [22], [8, 16, 24], range(29)], ids=str)
@pytest.mark.parametrize("is_in_place", [False, True])
def test_a_changed_prompt_arrives(steps, is_in_place):
    def swap(_, tensors):
        prompts = tensors["prompt_embeds"] if is_in_place else tensors["prompt_embeds"].clone()
        prompts[3:] = (prompts[3:] + 14) % 72
        return {"prompt_embeds": prompts}

    Job().check(swap, steps, "prompt_embeds")


def test_a_changed_scale_arrives():
    Job().check(lambda pipe, _: setattr(pipe, "_guidance_scale", 4.0), [14], "guidance_scale")


def test_diffusers_own_cutoff_of_guidance_arrives():
    job = Job()
    call = job.call | {"callback_on_step_end": SDXLCFGCutoffCallback(cutoff_step_ratio=0.4)}
    call |= {name: call[name][:1] for name in call if "embeds" in name}  # that callback serves one picture
    own, plain = results(job.pipe, call, 900), results(job.pipe, call | {"callback_on_step_end": None}, 900)
    with es.forecast(job.pipe, 3):
        assert share_arrived(results(job.pipe, call, 900) - plain, own - plain) == pytest.approx(1, abs=0.15)


def test_a_callback_that_changes_nothing_costs_nothing():
    job = Job()
    with es.forecast(job.pipe, 3) as handle:
        plain = job()
        same = job(lambda _, tensors: {name: each.clone() for name, each in tensors.items()}, range(30))
    assert (torch.equal(same, plain), handle.model_calls) == (True, 10)


def test_a_callbacks_own_calls_of_the_network_and_of_a_sibling_are_answered():
    job, answers = Job(), []
    sibling = copy.copy(job.pipe)
    sibling.scheduler = copy.deepcopy(job.pipe.scheduler)
    ask = functools.partial(job.pipe.unet, noise(6, 4, 16, 16), torch.tensor(500.0), torch.ones(6, 1, 1))

    def look(*_):
        answers.append(torch.cat([ask()[0], results(sibling, job.call, 1, steps=3)]))

    look()
    with es.forecast(job.pipe, 3) as handle:
        assert torch.equal(job(), job(look, range(5, 12)))
    assert (len(answers), handle.model_calls) == (8, 10)
    assert all(torch.equal(each, answers[0]) for each in answers)


class CustomPipeline(diffusers.DiffusionPipeline):
    """A loop that does things which no callback shows."""

    def __init__(self, unet, scheduler):
        super().__init__()
        self.register_modules(unet=unet, scheduler=scheduler)

    def __call__(self, edit_at=None, swap_at=None, probe_at=None, stop_at=None):
        self.scheduler.set_timesteps(30)
        x, prompt, probed = noise(3, 4, 16, 16), torch.zeros(3, 1, 1), None
        for index, t in enumerate(self.scheduler.timesteps[:stop_at]):
            output = self.unet(x, t, prompt + 14 * (swap_at is not None and index >= swap_at))[0]
            if index == probe_at:
                probed = self.unet(noise(3, 4, 16, 16, seed=1), torch.tensor(300), prompt)[0]
            x = self.scheduler.step(output, t, x)[0] + 0.5 * (index == edit_at)
        return x if probed is None else probed


@pytest.mark.parametrize("step", [17, 22, 28])
@pytest.mark.parametrize("event", ["edit_at", "swap_at", "probe_at"])
@torch.no_grad()
def test_a_custom_loops_own_events_arrive(event, step):
    parts = Job("DDIM").pipe
    pipe = CustomPipeline(parts.unet, parts.scheduler)
    own, plain = pipe(**{event: step}), pipe()
    with es.forecast(pipe, 3):
        change = pipe(**{event: step}) - pipe()
    assert rms(change - (own - plain)) < 0.15 * rms(own - plain)


@torch.no_grad()
def test_a_skipped_step_does_not_undo_an_edit_that_only_the_scheduler_sees():
    parts = Job("DDIM").pipe
    pipe = CustomPipeline(parts.unet, parts.scheduler)
    with es.forecast(pipe, 3) as handle:
        pipe()
        skipped = max({*range(30)} - {*handle.plan.calls})
        change = pipe(edit_at=skipped - 1, stop_at=skipped + 1) - pipe(stop_at=skipped + 1)
    assert 0.5 <= change.min() <= change.max() < 0.55


@pytest.mark.parametrize("name", ["sd_inpaint", "sdxl_inpaint", "flux_inpaint"])
def test_inpainting_is_no_event(name):
    pipe, call = BUILDERS[name]()
    with es.forecast(pipe, 3) as handle:
        run(pipe, call, num_inference_steps=30, strength=1.0, callback_on_step_end=lambda *args: args[-1])
    assert handle.model_calls == 10


def test_guidance_with_momentum_is_left_as_it_is():
    pipe, call = BUILDERS["sdxl_modular"]()
    pipe.update_components(guider=diffusers.AdaptiveProjectedGuidance(adaptive_projected_guidance_momentum=-0.5))
    own = run(pipe, call, num_inference_steps=12)
    with es.forecast(pipe, 3) as handle:
        assert torch.equal(run(pipe, call, num_inference_steps=12), own)
    assert "momentum" in handle.reason
