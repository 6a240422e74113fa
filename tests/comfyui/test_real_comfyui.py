"""The nodes inside ComfyUI itself, on tiny random models. Run with `COMFYUI=<a checkout> pytest -m comfyui`."""

import importlib
import json
import os
import sys
import types
from pathlib import Path

import pytest
import torch
from k_hosts import readable
from support import noise, rms
from tiny_pipelines import BUILDERS, run
from workloads.comfy_jobs import Job, TrainedJob, import_comfy

import expsamplers as es
from expsamplers.comfyui import NODE_CLASS_MAPPINGS

pytestmark = [pytest.mark.comfyui, pytest.mark.filterwarnings("ignore:Should have t[ab]:UserWarning:torchsde")]

SAMPLER, CALIBRATE = (NODE_CLASS_MAPPINGS[name]() for name in ("ExpSampler", "ExpCalibrate"))
MODEL, FIT = (NODE_CLASS_MAPPINGS[name]() for name in ("ExpForecastModel", "ExpCalibrateForecast"))
KINDS = pytest.mark.parametrize("kind", ["sd", "flux"])


@pytest.fixture(scope="module")
def comfy(tmp_path_factory):
    return import_comfy(os.environ["COMFYUI"], tmp_path_factory.mktemp("models"))


@pytest.fixture
def shown(monkeypatch):
    texts = []
    server = types.SimpleNamespace(send_progress_text=lambda text, node: texts.append(readable(text)))
    monkeypatch.setitem(
        sys.modules, "server", types.SimpleNamespace(PromptServer=types.SimpleNamespace(instance=server))
    )
    return texts


@KINDS
@pytest.mark.parametrize("denoise", [1.0, 0.5])
def test_text_to_image_and_img2img_are_nearer_the_converged_picture_than_euler(comfy, kind, denoise, shown):
    job = Job(comfy, kind)
    sampler, sigmas = SAMPLER.build(job.model, 14, denoise, node_id="1")
    latent = None if denoise == 1 else noise(*job.empty.shape)
    converged = job("dpmpp_2m", es.k_sigmas(150, flow=kind == "flux", first=float(sigmas[0])), latent)
    assert rms(job(sampler, sigmas, latent) - converged) < 0.7 * rms(job("euler", sigmas, latent) - converged)
    assert (len(job.sigmas), shown) == (14, ["Ran the default method on the given levels."])


@KINDS
def test_two_stages_meet(comfy, kind):
    job = Job(comfy, kind)
    sampler, sigmas = SAMPLER.build(job.model, 40)
    high, low = comfy.nodes.SplitSigmas().get_sigmas(sigmas, 20)
    whole = job(sampler, sigmas)
    assert rms(job(sampler, low, job(sampler, high), add_noise=False) - whole) < 0.02 * rms(whole)


def test_schnell_gets_its_own_levels_and_first_order(comfy, shown):
    job = Job(comfy, "schnell")
    result = job(*SAMPLER.build(job.model, 4, node_id="1"))
    assert job.sigmas == [1, 0.75, 0.5, 0.25]
    torch.testing.assert_close(result, job("euler", job.simple(4)), atol=1e-4, rtol=1e-4)
    assert "distilled" in shown[0]


def test_the_models_own_shift_counts(comfy):
    job, middles = Job(comfy, "flux"), []
    for mu in (1.15, 2.08):
        job.model.model.model_sampling.set_parameters(shift=mu)
        job(*SAMPLER.build(job.model, 12))
        middles.append(job.sigmas[6])
    assert middles == pytest.approx(
        [float(es.k_sigmas(12, flow=True, shift=s, guidance=1)[6]) for s in (3.158, 8.004)], abs=1e-3
    )


def k_sampled(job, model, name, steps=30, **options):
    """Through the node that nearly every workflow has."""
    job.sigmas.clear()
    arguments = model, 7, steps, job.cfg, name, "simple", *job.prompts, {"samples": job.empty}
    return job.comfy.core.KSampler().sample(*arguments, **options)[0]["samples"]


@pytest.mark.parametrize(
    ("name", "fewer_steps", "share"),
    [
        ("euler", 10, 0.3),
        ("heun", 6, 0.3),
        ("dpmpp_2m", 10, 0.5),
        ("uni_pc", 10, 0.6),
        ("euler_ancestral", 10, 0.7),
        ("sa_solver", 10, 0.7),
        ("euler_cfg_pp", 10, 0.5),
    ],
)
@torch.inference_mode()
def test_the_model_node_keeps_ksamplers_picture_better_than_fewer_steps(comfy, name, fewer_steps, share, shown):
    job = TrainedJob(comfy, "sd")
    job.cfg = 1.0 if "cfg_pp" in name else job.cfg
    (same,) = MODEL.build(job.model, 1.0)
    (faster,) = MODEL.build(same, 3.0, node_id="1")
    own = k_sampled(job, job.model, name)
    assert torch.equal(k_sampled(job, same, name), own)
    forecast = k_sampled(job, faster, name)
    assert (len(job.sigmas), "Plan: the default" in shown[0], "Miss: " in shown[0]) == (10, True, True)
    assert rms(forecast - own) < share * rms(k_sampled(job, job.model, name, fewer_steps) - own)


@KINDS
@torch.inference_mode()
def test_inpainting_and_stages_keep_to_their_budgets(comfy, kind):
    job = Job(comfy, kind)
    (job.model,), mask = MODEL.build(job.model, 3.0), torch.zeros(8, 8)
    mask[:, 4:] = 1
    result = job("euler", job.simple(30), picture := noise(*job.empty.shape), noise_mask=mask)
    torch.testing.assert_close(result[..., :4], picture[..., :4], atol=1e-4, rtol=1e-4)
    calls, latent = [len(job.sigmas)], {"samples": job.empty}
    for adds_noise, start, end in (("enable", 0, 9), ("disable", 9, 18)):
        job.sigmas.clear()
        arguments = job.model, adds_noise, 7, 18, job.cfg, "euler", "simple", *job.prompts, latent, start, end
        (latent,) = comfy.core.KSamplerAdvanced().sample(*arguments, "enable")
        calls.append(len(job.sigmas))
    assert calls == [10, 3, 3]


@torch.inference_mode()
def test_a_conditioning_that_begins_during_the_run_arrives(comfy):
    job = TrainedJob(comfy, "sd")
    plain, ((prompt, options),) = k_sampled(job, job.model, "euler"), job.prompts[0]
    job.prompts[0] = [[prompt, options | {"end_percent": 0.6}], [prompt + 20, options | {"start_percent": 0.6}]]
    own = k_sampled(job, job.model, "euler")
    assert rms(k_sampled(job, *MODEL.build(job.model, 3.0), "euler") - own) < 0.15 * rms(own - plain)


@torch.inference_mode()
def test_comfyuis_own_guidance_with_momentum_is_left_as_it_is(comfy, shown):
    job, node = TrainedJob(comfy, "sd", 2), importlib.import_module("comfy_extras.nodes_apg").APG
    model = node.execute(job.model, 1.0, 5.0, -0.5)[0]
    own = k_sampled(job, model, "euler")
    assert torch.equal(k_sampled(job, *MODEL.build(model, 3.0, node_id="1"), "euler"), own)
    assert "momentum" in shown[0]


@torch.inference_mode()
def test_a_forecast_that_is_fitted_here_serves_ksampler(comfy, shown):
    job = TrainedJob(comfy, "sd", 2)
    inputs = comfy.samplers.sampler_object("dpmpp_2m"), job.simple(20), {"samples": job.empty}, job.cfg
    FIT.calibrate(*MODEL.build(job.model, 5.0), *job.prompts, *inputs, 2.0, "fit", node_id="1")
    assert (len(job.sigmas) <= 35 * 20, "dB" in shown[-1]) == (True, True)
    k_sampled(job, *MODEL.build(job.model, 2.0, "fit.json", "1"), "dpmpp_2m", 20)
    assert (len(job.sigmas), "Plan: the fitted forecast" in shown[-1]) == (10, True)


def test_a_latent_of_several_parts_is_fitted_or_refused_by_name(comfy):
    job = Job(comfy, "sd")
    job.model.model.apply_model = lambda x, sigma, **_: x.tanh()
    latent = {"samples": comfy.nested_tensor.NestedTensor([job.empty, torch.zeros(1, 4, 5)])}
    inputs = comfy.samplers.sampler_object("euler"), job.simple(12), latent, job.cfg
    assert "dB" in FIT.calibrate(job.model, *job.prompts, *inputs, 2.0, "parts", 2)["result"][0]
    with pytest.raises(ValueError, match="several parts"):
        CALIBRATE.calibrate(job.model, *job.prompts, latent, job.cfg, "parts")


@KINDS
def test_a_calibration_is_saved_listed_and_run_and_keeps_what_inpainting_keeps(comfy, kind, shown, always_keep):
    job = Job(comfy, kind)
    CALIBRATE.calibrate(job.model, *job.prompts, {"samples": job.empty}, job.cfg, kind, 6, 2, node_id="1")
    assert (shown[0].startswith("This takes"), f"{kind}.json" in shown[1]) == (True, True)
    assert f"{kind}.json" in SAMPLER.INPUT_TYPES()["required"]["calibration"][0]
    picture, mask = noise(*job.empty.shape), torch.zeros(8, 8)
    mask[:, 4:] = 1
    for steps, plan in ((6, "Ran the fitted plan"), (8, "Ran a plan derived")):
        result = job(*SAMPLER.build(job.model, steps, 1.0, f"{kind}.json", node_id="1"), picture, noise_mask=mask)
        assert shown[-1].startswith(plan)
        torch.testing.assert_close(result[..., :4], picture[..., :4], atol=1e-4, rtol=1e-4)

    # The same file serves in diffusers, where FLUX's latents are packed, and one from there serves here.
    pipe, call = BUILDERS[kind]()
    call |= {"height": 32, "width": 32} if kind == "flux" else {"guidance_scale": job.cfg}
    folder = Path(sys.modules["folder_paths"].models_dir, "expsamplers")
    es.calibrate(pipe, 6, [call], images=2, progress=False).save(folder / "other.json")
    es.attach(pipe, calibration=folder / f"{kind}.json")
    run(pipe, call)
    job(*SAMPLER.build(job.model, 6, 1.0, "other.json", node_id="1"))
    assert (pipe.scheduler.plan.reason[:15], shown[-1][:19]) == ("the fitted plan", "Ran the fitted plan")


def test_a_calibration_can_be_interrupted_and_leaves_no_file(comfy):
    job = Job(comfy, "sd")
    job.model.model.diffusion_model.register_forward_hook(
        lambda *_: comfy.model_management.interrupt_current_processing(len(job.sigmas) == 40)
    )
    with pytest.raises(comfy.model_management.InterruptProcessingException):
        CALIBRATE.calibrate(job.model, *job.prompts, {"samples": job.empty}, 5.0, "stopped")
    assert (len(job.sigmas), "stopped.json" in SAMPLER.INPUT_TYPES()["required"]["calibration"][0]) == (40, False)


def test_the_hosts_seed_and_flipped_sigmas_work_in_a_plain_sampler(comfy):
    job = Job(comfy, "sd")
    noisy, plain = (comfy.samplers.KSAMPLER(es.k_sampler(method)) for method in ("Euler a", "dpmpp_2m"))
    assert torch.equal(job(noisy, job.simple(12)), job(noisy, job.simple(12)))
    (rising,) = comfy.nodes.FlipSigmas().get_sigmas(es.k_sigmas(80))
    picture = noise(*job.empty.shape)
    inverted = job(plain, rising, picture, add_noise=False)
    assert rms(job(plain, es.k_sigmas(80), inverted, add_noise=False) - picture) < 0.1


@pytest.mark.parametrize("grid", ["normal", "simple", "sgm_uniform", "beta"])
def test_k_sigmas_spaces_a_grid_as_the_host_does(comfy, grid):
    theirs = comfy.samplers.calculate_sigmas(Job(comfy, "sd").model.get_model_object("model_sampling"), grid, 10)
    torch.testing.assert_close(es.k_sigmas(10, grid=grid), theirs, atol=0.01, rtol=0.01)


def test_the_example_workflow_has_the_inputs_that_the_nodes_declare(comfy):
    workflow = json.loads((Path(__file__).parents[2] / "docs" / "comfyui-workflow.json").read_text())
    classes = comfy.core.NODE_CLASS_MAPPINGS | NODE_CLASS_MAPPINGS
    for node in workflow["nodes"]:
        inputs = classes[node["type"]].INPUT_TYPES()["required"]
        linked = [each["name"] for each in node["inputs"]]
        # A seed has a second widget, which says whether it changes.
        assert len(linked) + len(node["widgets_values"]) == len(inputs) + ("seed" in inputs)
        assert set(linked) <= inputs.keys()
    own, forecast = (node["widgets_values"] for node in workflow["nodes"] if node["type"] == "KSampler")
    assert (own == forecast, own[1]) == (True, "fixed")
