"""How long a forecast lasts, and what it holds on to."""

import copy
import functools
import gc
import pickle

import diffusers
import pytest
import torch
from support import denoise, noise
from tiny_pipelines import BUILDERS, run

import expsamplers as es


def calls_made(pipe, call):
    calls = []
    with pipe.unet.register_forward_pre_hook(lambda *_: calls.append(1)):
        run(pipe, call, num_inference_steps=12)
    return len(calls)


@pytest.mark.parametrize(
    "duplicate",
    [copy.copy, copy.deepcopy, lambda pipe: type(pipe).from_pipe(pipe), lambda pipe: pickle.loads(pickle.dumps(pipe))],
)
def test_a_copy_is_plain_and_takes_a_forecast_of_its_own(duplicate):
    pipe, call = BUILDERS["ddim"]()
    es.forecast(pipe, 3)
    twin = duplicate(pipe)
    assert calls_made(twin, call) == 12
    with es.forecast(twin, 2):
        assert (calls_made(twin, call), calls_made(pipe, call)) == (6, 4)
    assert (calls_made(twin, call), calls_made(pipe, call)) == (12, 4)


def test_an_inner_block_gives_the_outer_forecast_back():
    pipe, call = BUILDERS["ddim"]()
    with es.forecast(pipe, 2):
        with es.forecast(pipe, 4):
            assert calls_made(pipe, call) == 3
        assert calls_made(pipe, call) == 6
    assert (calls_made(pipe, call), type(pipe)) == (12, diffusers.DDIMPipeline)


def test_a_forecast_replaces_an_earlier_one_for_good():
    pipe, call = BUILDERS["ddim"]()
    es.forecast(pipe, 2)
    es.forecast(pipe, 4).remove()
    assert calls_made(pipe, call) == 12


def test_a_cache_is_refused_whichever_came_first():
    pipe, call = BUILDERS["flux"]()
    es.forecast(pipe)
    pipe.transformer.enable_cache(diffusers.FirstBlockCacheConfig())
    for attempt in (lambda: run(pipe, call), lambda: es.forecast(pipe)):
        with pytest.raises(ValueError, match="disable_cache"):
            attempt()


def test_a_loop_of_ones_own_is_told_of_the_forecaster():
    pipe, _ = BUILDERS["ddim"]()

    def loop():
        with es.forecast(pipe) as handle:
            pipe.scheduler.set_timesteps(12)
            denoise(pipe.scheduler, lambda x, t: pipe.unet(x, t).sample, noise(1, 3, 8, 8))
        return handle

    with pytest.warns(UserWarning, match=r"es\.Forecaster"):
        assert "es.Forecaster" in loop().reason


def test_outputs_that_the_next_call_overwrites_are_copied():
    """As under `torch.compile(mode="reduce-overhead")`."""
    pipe, call = BUILDERS["ddim"]()
    es.forecast(pipe, 3)
    expected, buffer = run(pipe, call, num_inference_steps=12), torch.empty(1, 3, 8, 8)
    pipe.unet.register_forward_hook(lambda _, args, output: type(output)(buffer.copy_(output.sample)))
    plain_step = pipe.scheduler.step

    def step(*args, **keywords):
        result = plain_step(*args, **keywords)
        buffer.fill_(torch.nan)
        return result

    pipe.scheduler.step = functools.wraps(plain_step)(step)
    assert torch.equal(run(pipe, call, num_inference_steps=12), expected)


def test_memory_stays_flat_over_many_calls():
    pipe, call = BUILDERS["ddim"]()
    pipe.unet.forward = lambda sample, timestep: diffusers.models.unets.unet_2d.UNet2DOutput(sample / 2)
    es.forecast(pipe, 3)

    def objects_after(calls):
        for index in range(calls):
            run(pipe, call, num_inference_steps=10 + index % 3)
        gc.collect()
        return len(gc.get_objects())

    before = objects_after(30)
    assert objects_after(300) - before < 100
