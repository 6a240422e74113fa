"""The nodes inside ComfyUI itself, on tiny random models. Run with `COMFYUI=<a checkout> pytest -m comfyui`."""

import json
import os
import sys
import types
from pathlib import Path

import pytest
import torch
from support import noise, rms
from tiny_pipelines import BUILDERS, run
from workloads.comfy_jobs import Job, import_comfy

import expsamplers as es
from expsamplers.comfyui import NODE_CLASS_MAPPINGS

pytestmark = [pytest.mark.comfyui, pytest.mark.filterwarnings("ignore:Should have t[ab]:UserWarning:torchsde")]

SAMPLER, FORECAST, CALIBRATE = (NODE_CLASS_MAPPINGS[name]() for name in ("ExpSampler", "ExpForecast", "ExpCalibrate"))
KINDS = pytest.mark.parametrize("kind", ["sd", "flux"])


@pytest.fixture(scope="module")
def comfy(tmp_path_factory):
    return import_comfy(os.environ["COMFYUI"], tmp_path_factory.mktemp("models"))


@pytest.fixture
def shown(monkeypatch):
    texts = []
    server = types.SimpleNamespace(send_progress_text=lambda text, node: texts.append(text))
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


@KINDS
@pytest.mark.parametrize(
    "name",
    [
        "euler",
        "heun",
        "dpm_2",
        "dpmpp_2m",
        "euler_ancestral",
        "dpmpp_2s_ancestral",
        "dpmpp_2m_sde",
        "res_multistep",
        "uni_pc",
        "ddim",
    ],
)
def test_a_forecast_keeps_the_hosts_picture_better_than_fewer_steps(comfy, kind, name, shown):
    job, stock = Job(comfy, kind), comfy.samplers.sampler_object(name)
    own = job(stock, job.simple(30))
    assert torch.equal(job(*FORECAST.build(stock, 1.0), job.simple(30)), own)
    forecast = job(*FORECAST.build(stock, 2.0, node_id="1"), job.simple(30))
    calls = len(job.sigmas)
    assert (calls, shown) == (15, ["Plan: the default forecast, with 15 model calls in 30 steps."])
    job(stock, job.simple(15))
    fewer = job(stock, job.simple(round(15 * calls / len(job.sigmas))))
    # A Brownian tree keeps the picture under fewer steps too; docs/forecast.md states that limit.
    assert rms(forecast - own) < (2 if name == "dpmpp_2m_sde" else 1) * rms(fewer - own)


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
    job(*FORECAST.build(comfy.samplers.sampler_object("euler"), 3.0, f"{kind}.json", "1"), job.simple(30))
    assert "derived from the profile" in shown[-1]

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
    classes = comfy.nodes.NODE_CLASS_MAPPINGS | NODE_CLASS_MAPPINGS
    checked = [node for node in workflow.values() if node["class_type"] in classes]
    assert {"ExpForecast", "ExpSampler", "SamplerCustom"} <= {node["class_type"] for node in checked}
    for node in checked:
        assert node["inputs"].keys() == classes[node["class_type"]].INPUT_TYPES()["required"].keys()
