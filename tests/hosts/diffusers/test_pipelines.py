"""The one-line swap, in real pipeline classes with tiny random networks."""

import copy
import functools
import json
import subprocess
import sys

import diffusers
import pytest
import torch
from support import rms
from tiny_pipelines import BUILDERS, run

import expsamplers as es


@functools.cache
def _built(name):
    pipe, call = BUILDERS[name]()
    return pipe, call, pipe.scheduler


def build(name):
    pipe, call, stock = _built(name)
    use(pipe, stock)
    return pipe, call


def use(pipe, scheduler):
    if hasattr(pipe, "update_components"):
        pipe.update_components(scheduler=scheduler)
    else:
        pipe.scheduler = scheduler


def swap(pipe, **options):
    use(pipe, es.ExpScheduler.from_config(pipe.scheduler.config, **options))


def assert_same(ours, theirs, tolerance=1e-4):
    assert rms(ours - theirs) <= tolerance * rms(theirs)


@pytest.mark.parametrize("name", BUILDERS)
def test_ddim_on_the_stock_timesteps_is_the_stock_first_order_scheduler(name):
    pipe, call = build(name)
    config = pipe.scheduler.config
    ours = es.ExpScheduler.from_config(config, method="ddim")
    if ours.config.noise_schedule == "flow":
        stock = diffusers.FlowMatchEulerDiscreteScheduler.from_config(config, shift=ours.schedule.shift)
    elif name in ("ddim", "deepfloyd_if"):  # one sends keywords that only DDIM takes; the other thresholds
        stock = diffusers.DDIMScheduler.from_config(config, clip_sample=False, variance_type=None)
    else:
        stock = diffusers.DPMSolverMultistepScheduler.from_config(config, solver_order=1)
    if name == "deepfloyd_if":
        stock = diffusers.DPMSolverMultistepScheduler.from_config(config, solver_order=1, lambda_min_clipped=-5.1)
        stock.register_to_config(variance_type="fixed_small")  # so that the pipeline drops the variance for it
    use(pipe, stock)
    expected = run(pipe, call, num_inference_steps=5)

    set_timesteps, timesteps = ours.set_timesteps, stock.timesteps.tolist()
    ours.set_timesteps = functools.wraps(set_timesteps)(lambda *_, **__: set_timesteps(timesteps=timesteps))
    use(pipe, ours)
    assert_same(run(pipe, call, num_inference_steps=5), expected)


@pytest.mark.parametrize("method", [None, "heun", "dpmpp_2m_sde"])
@pytest.mark.parametrize("name", BUILDERS)
def test_the_swap_makes_as_many_calls_as_a_first_order_scheduler(name, method):
    pipe, call = build(name)
    swap(pipe, method=method, seed=0)
    states = []
    pipe.scheduler.on_step = states.append
    assert run(pipe, call, num_inference_steps=10).isfinite().all()
    assert len(states) == (7 if "strength" in call else 10)


def test_flux_in_bfloat16_stays_close_to_float32():
    pipe, call = BUILDERS["flux"]()
    swap(pipe)
    call |= {"latents": torch.randn(1, 16, 16, generator=torch.Generator().manual_seed(0)), "num_inference_steps": 30}
    expected = run(pipe, call)
    halved = {name: value.bfloat16() if torch.is_tensor(value) else value for name, value in call.items()}
    result = run(pipe.to(torch.bfloat16), halved)
    assert result.dtype == torch.bfloat16
    assert_same(result.float(), expected, tolerance=0.05)


@pytest.mark.parametrize(("method", "tolerance"), [("ddim", 1e-5), ("heun", 0.05), (None, 0.05)])
def test_a_base_and_refiner_split_meets_at_one_level(method, tolerance):
    (base, call), (refiner, _) = build("sdxl"), build("sdxl_img2img")
    swap(base, method=method)
    swap(refiner, method=method)
    call = call | {"num_inference_steps": 21}
    whole = run(base, call)
    handed_over = run(base, call, denoising_end=0.6)
    stopped_at = base.scheduler.step_index
    split = run(refiner, call, image=handed_over, denoising_start=0.6)
    assert refiner.scheduler.begin_index == stopped_at
    assert_same(split, whole, tolerance)


@pytest.mark.parametrize("method", ["unipc_2", "dpm_2"])
def test_a_callbacks_edit_counts_the_same_in_place_or_not(method):
    pipe, call = build("sd")
    swap(pipe, method=method)

    def edited(edit):
        def callback(pipe, index, timestep, tensors):
            return {"latents": edit(tensors["latents"])} if index == 2 else tensors

        return run(pipe, call, callback_on_step_end=callback)

    assert torch.equal(edited(lambda x: x + 1), edited(lambda x: x.add_(1)))
    assert rms(edited(lambda x: x + 1) - edited(lambda x: x)) > 0.5


def test_pixart_with_one_step_reads_the_predicted_x0():
    pipe, call = build("pixart")
    swap(pipe)
    states = []
    pipe.scheduler.on_step = states.append
    assert_same(run(pipe, call, num_inference_steps=1), states[0])


def test_eta_reproduces_stock_ddim():
    pipe, call = build("sd")
    config = pipe.scheduler.config
    use(pipe, diffusers.DDIMScheduler.from_config(config, clip_sample=False, set_alpha_to_one=True))
    expected = run(pipe, call, eta=0.6, num_inference_steps=5)
    use(pipe, es.ExpDDIMScheduler.from_config(config, grid="leading"))
    assert_same(run(pipe, call, eta=0.6, num_inference_steps=5), expected)


@pytest.mark.parametrize("name", ["sd3", "flux", "wan"])
def test_the_seed_option_governs_pipelines_that_pass_no_generator(name):
    pipe, call = build(name)
    swap(pipe, method="euler_ancestral", seed=1)
    first, again = run(pipe, call), run(pipe, call)
    swap(pipe, seed=2)
    assert torch.equal(first, again)
    assert not torch.allclose(first, run(pipe, call), atol=0.01)


@pytest.mark.parametrize("name", ["sd", "sdxl", "ddpm", "pixart", "deepfloyd_if", "flux", "wan"])
def test_switching_back_to_the_stock_scheduler_changes_nothing(name, tmp_path):
    pipe, call = build(name)
    stock_class, expected = type(pipe.scheduler), run(pipe, call)
    swap(pipe, method="DPM++ 2M Karras")
    ours = pipe.scheduler
    in_memory = stock_class.from_config(ours.config)
    ours.save_pretrained(tmp_path)
    for restored in (in_memory, stock_class.from_pretrained(tmp_path)):
        use(pipe, restored)
        assert torch.equal(run(pipe, call), expected)


def test_a_deep_copy_of_a_pipeline_gives_the_same_result():
    pipe, call = build("sd")
    swap(pipe)
    assert torch.equal(run(pipe, call), run(copy.deepcopy(pipe), call))


def test_a_saved_pipeline_loads_in_a_fresh_process_after_a_plain_import(tmp_path):
    pipe, call = build("ddpm")
    use(pipe, es.ExpHeunScheduler.from_config(pipe.scheduler.config, grid="karras"))
    pipe.save_pretrained(tmp_path)
    assert json.loads((tmp_path / "model_index.json").read_text())["scheduler"] == ["expsamplers", "ExpHeunScheduler"]
    program = f"""
import diffusers, expsamplers, torch
pipe = diffusers.DiffusionPipeline.from_pretrained({str(tmp_path)!r})
images = pipe(**{call!r}, generator=torch.Generator().manual_seed(0)).images
torch.save(torch.as_tensor(images), {str(tmp_path / "images.pt")!r})
"""
    subprocess.run([sys.executable, "-c", program], check=True, capture_output=True)
    assert_same(torch.load(tmp_path / "images.pt"), run(pipe, call))
